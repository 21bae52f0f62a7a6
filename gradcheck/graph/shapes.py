"""Arithmetic on shapes that are partly symbolic, and the right shapes where onnx infers false ones."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

from gradcheck.graph.convert import CACHED, INVENTED
from gradcheck.graph.values import Dim, Shape, Type

# Separates the parts of a broadcast size's name, of which there are few, so that names stay short.
_JOINT = "\x1f"
_MAX_JOINT = 8

# In a parsed Einsum an ellipsis is one character, like any other label.
ELLIPSIS = "."

# An Einsum's axis is named by its letter, or under the ellipsis by its place from the right: -1, -2, ...
Label: TypeAlias = str | int
Attributes: TypeAlias = Mapping[str, Any]
Shapes: TypeAlias = Sequence[Shape | None]

# The inputs and axes from which an Attention output takes its last size.
_ATTENTION_SOURCES = {0: [(2, -1)], 3: [(1, -2), (2, -2), (4, -2)]}


@lru_cache(CACHED)
def broadcast(*shapes: Shape | None) -> Shape | None:
    """The shape to which these broadcast."""
    known = [shape for shape in shapes if shape is not None]
    if len(known) < len(shapes):
        return None
    rank = max(map(len, known))
    return tuple(
        _joint_size({shape[axis] for shape in known if len(shape) >= -axis}) for axis in range(-rank, 0)
    )


def _joint_size(sizes: set[Dim]) -> Dim:
    """What sizes broadcast to. A new name lists them, so that meeting one of them again changes nothing."""
    if len(sizes := sizes - {1} or {1}) == 1:
        return sizes.pop()
    names = [size for size in sizes if isinstance(size, str)]
    if len(names) < len(sizes):
        return next((size for size in sizes if type(size) is int), None)
    parts = {part for name in names for part in name.split(_JOINT)} - {INVENTED}
    return _JOINT.join([INVENTED, *sorted(parts)]) if len(parts) <= _MAX_JOINT else None


def einsum_terms(equation: str) -> tuple[list[str], str]:
    """The operands' terms, and the result's."""
    left, arrow, result = equation.replace(" ", "").replace("...", ELLIPSIS).partition("->")
    if not arrow:
        once = sorted(label for label, count in Counter(left).items() if label.isalpha() and count == 1)
        result = ELLIPSIS + "".join(once)
    return left.split(","), result


def einsum_labels(term: str, width: int) -> list[Label]:
    """The label of each axis, where an ellipsis stands for `width` axes."""
    before, ellipsis, after = term.partition(ELLIPSIS)
    return [*before, *(range(-width, 0) if ellipsis else ()), *after]


def _einsum(attrs: Attributes, inputs: Shapes, index: int, inferred: Shape | None) -> Shape | None:
    """onnx takes a label's size from the first operand that has it, although that one may stretch."""
    terms, result = einsum_terms(attrs["equation"])
    sizes: dict[Label, set[Dim]] = {}
    for term, shape in zip(terms, inputs, strict=False):
        if shape is None and ELLIPSIS in term:
            return None
        shape = (None,) * len(term) if shape is None else shape
        for label, size in zip(einsum_labels(term, len(shape) - len(term) + 1), shape, strict=False):
            sizes.setdefault(label, set()).add(size)
    width = sum(isinstance(label, int) for label in sizes)
    return tuple(_joint_size(sizes.get(label, {None})) for label in einsum_labels(result, width))


def _attention(attrs: Attributes, inputs: Shapes, index: int, inferred: Shape | None) -> Shape | None:
    """onnx reads a symbolic size as 0 where it computes a last size."""
    sources = [
        (x, axis) for i, axis in _ATTENTION_SOURCES.get(index, ()) for x in inputs[i : i + 1] if x != ()
    ]
    static = all(x is not None and len(x) > 2 and type(x[axis]) is int for x, axis in sources)
    return inferred if static or not inferred else (*inferred[:-1], None)


def _pool(attrs: Attributes, inputs: Shapes, index: int, inferred: Shape | None) -> Shape | None:
    """Before opset 22, onnx counts a last window that starts in the pads, which runtimes drop.

    They disagree on ceil_mode beside auto_pad, so only run time knows those sizes.
    """
    if not inferred or not inputs[0]:
        return inferred
    counts = list(inferred[2:])
    strides, pads = attrs.get("strides") or [1] * len(counts), attrs.get("pads") or [0] * len(counts)
    for axis, (size, count, stride, pad) in enumerate(
        zip(inputs[0][2:], counts, strides, pads, strict=False)
    ):
        if attrs.get("auto_pad", "NOTSET") != "NOTSET" and stride > 1:
            counts[axis] = None
        elif type(size) is int and type(count) is int:
            counts[axis] = count - ((count - 1) * stride >= size + pad)
    return (*inferred[:2], *counts)


def _conv_transpose(attrs: Attributes, inputs: Shapes, index: int, inferred: Shape | None) -> Shape | None:
    """SAME multiplies each size by its stride, and onnx adds output_padding to that.

    Runtimes disagree where it would take negative pads, so only run time knows those sizes.
    """
    if not inferred or not inputs[0] or "SAME" not in attrs["auto_pad"] or "output_shape" in attrs:
        return inferred
    axes = zip(inputs[0][2:], inferred[2:], attrs.get("strides") or [1] * len(inferred), strict=False)
    sizes = (n * step if type(n) is int and type(m) is int and m >= n * step else None for n, m, step in axes)
    return (*inferred[:2], *sizes)


def _squeeze(attrs: Attributes, inputs: Shapes, index: int, inferred: Shape | None) -> Shape | None:
    """Before opset 11, onnx overlooks axes that are negative or out of order."""
    if not (shape := inputs[0]):
        return inferred
    return tuple(size for i, size in enumerate(shape) if {i, i - len(shape)}.isdisjoint(attrs["axes"]))


def _unsqueeze(attrs: Attributes, inputs: Shapes, index: int, inferred: Shape | None) -> Shape | None:
    """Before opset 11, onnx overlooks negative axes."""
    if (shape := inputs[0]) is None:
        return inferred
    sizes, rank = iter(shape), len(shape) + len(attrs["axes"])
    return tuple(next(sizes, None) if {i, i - rank}.isdisjoint(attrs["axes"]) else 1 for i in range(rank))


# onnx infers these from function bodies that need float32 and explicit axes, or not at all.
LIKE_FIRST_INPUT = ("GroupNormalization", "MeanVarianceNormalization")

# The attribute, if any, without which onnx is right about an operator, and the correction.
CORRECTED: dict[str, tuple[str, Callable[[Attributes, Shapes, int, Shape | None], Shape | None]]] = {
    "Attention": ("", _attention),
    "ConvTranspose": ("auto_pad", _conv_transpose),
    "Einsum": ("equation", _einsum),
    "Squeeze": ("axes", _squeeze),
    "Unsqueeze": ("axes", _unsqueeze),
    **dict.fromkeys(("AveragePool", "LpPool", "MaxPool"), ("ceil_mode", _pool)),
}


def corrected(op_type: str, attrs: Attributes, inputs: Shapes, index: int, inferred: Type) -> Type:
    """The type of a node's output, given what onnx inferred for it. An omitted input has the shape ()."""
    if op_type not in CORRECTED:
        return inferred
    cause, correct = CORRECTED[op_type]
    if cause and not attrs.get(cause):
        return inferred
    return inferred._replace(shape=correct(attrs, inputs, index, inferred.shape))
