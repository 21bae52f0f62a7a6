"""Einsum."""

from functools import reduce
from typing import NamedTuple

from gradcheck.graph import ELLIPSIS, Label, broadcast, einsum_labels, einsum_terms
from gradcheck.rules import Builder, Gradients, Op, Value, rule


class _Operand(NamedTuple):
    value: Value
    term: str
    labels: list[Label]


@rule("Einsum")
def einsum(b: Builder, op: Op) -> Gradients:
    """An operand's gradient is the Einsum of dY with the other operands, onto its own labels.

    It is repeated along a label that nothing else has, summed back over broadcast axes, and placed on the
    diagonal of a repeated label.
    """
    terms, result = einsum_terms(op.attr("equation"))
    operands = [
        _operand(x, term, x.rank - len(term) + 1 if ELLIPSIS in term else 0)
        for x, term in zip(op.inputs, terms, strict=True)
    ]
    cotangent = _operand(op.cotangent, result, _width(operands))
    # Runtimes contract from left to right. In this order they retrace the forward pass's partial results.
    return [
        _gradient(b, own, [cotangent, *operands[:i:-1], *operands[:i]]) if op.wants(i) else None
        for i, own in enumerate(operands)
    ]


def _operand(value: Value, term: str, width: int) -> _Operand:
    """An operand whose ellipsis, if it has one, stands for `width` axes."""
    return _Operand(value, term if width else term.replace(ELLIPSIS, ""), einsum_labels(term, width))


def _width(operands: list[_Operand]) -> int:
    """The number of axes to which the ellipses broadcast."""
    return max(sum(isinstance(label, int) for label in operand.labels) for operand in operands)


def _gradient(b: Builder, own: _Operand, others: list[_Operand]) -> Value:
    g, labels = _contract(b, others, own.term)
    g = b.sum(g, [axis for axis, label in enumerate(labels) if label not in own.labels])
    distinct = list(dict.fromkeys(own.labels))
    if alone := [axis for axis, label in enumerate(distinct) if label not in labels]:
        g = b.Unsqueeze(g, alone)
    x = own.value if own.value.shape is not None else b.hint(b.alias(own.value), [None] * len(own.labels))
    # From here on g has an axis for each of x's, of size 1 where a label occurs again.
    first = [own.labels.index(label) for label in own.labels]
    if again := [axis for axis, earlier in enumerate(first) if earlier != axis]:
        g = b.Unsqueeze(g, again)
        diagonals = (b.Equal(_index(b, x, axis), _index(b, x, first[axis])) for axis in again)
        g = b.Where(reduce(Value.__and__, diagonals), g, 0)
    if g.shape != x.shape or None in (x.shape or ()):  # Either may have been broadcast against the other.
        g = b.hint(b.Expand(g, b.shape(x)), broadcast(g.shape, x.shape))
    return b.collapse_sum_like(g, x)


def _contract(b: Builder, operands: list[_Operand], wanted: str) -> tuple[Value, list[Label]]:
    """The product of `operands`, summed over every letter that is not wanted, and the labels of its axes."""
    present = "".join(operand.term for operand in operands)
    # An ellipsis cannot be summed within an Einsum, so it is kept whether it is wanted or not.
    term = "".join(label for label in dict.fromkeys(wanted + ELLIPSIS) if label in present)
    labels = einsum_labels(term, _width(operands))
    # Runtimes disagree on how an equation spells a scalar, so scalars are multiplied in afterwards.
    factors = [operand.value for operand in operands if not operand.term]
    if tensors := [operand for operand in operands if operand.term]:
        equation = ",".join(tensor.term for tensor in tensors) + "->" + term
        values = (tensor.value for tensor in tensors)
        factors.append(b.Einsum(*values, equation=equation.replace(ELLIPSIS, "...")))
    return reduce(Value.__mul__, factors), labels


def _index(b: Builder, x: Value, axis: int) -> Value:
    """0, 1, ... along one axis, in a shape that broadcasts against `x`."""
    size = b.dim(x, axis)
    return b.reshape(b.arange(size), [size] + [1] * (x.rank - axis - 1))
