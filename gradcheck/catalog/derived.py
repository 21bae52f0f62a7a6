"""Each operator in the situations that break engines, derived from its own cases. See docs/cases.md.

This only rewrites records, so listing them is quick. Ids and values follow from the tables here.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache

import numpy as np

from gradcheck.catalog.case import DERIVED, STATIC, Case, Tensor, Wiring
from gradcheck.catalog.sizes import sources
from gradcheck.catalog.sizes.growth import Growth, axes_of, resized
from gradcheck.catalog.values import DOMAINS

ADDED = 3
"""The edition that first had these cases."""

OFFSET = 100.0
"""Past where exp overflows in float32, while a backward such as exp(x - y) keeps its digits."""

NORMALIZATION_OFFSET = 1e3
"""The mean of the squares less the squared mean keeps one digit, and the deviations keep four."""

LONE_OFFSET = 1e6
"""A lone element has no differences to keep, so this one leaves float32 hardly a digit of them."""

_WIRINGS: Mapping[Wiring, str] = {
    "shared": "inputs that other nodes read too, directly and through Transpose, so none may be overwritten",
    "summed": "outputs that are summed, so that their cotangents are broadcasts",
    "twice": "each value returned twice, so that two cotangents must be added",
}

_NO_OFFSET = {
    "it overflows": "Cosh Exp Expm1 Sinh",
    "it saturates": "Erf Function GRU HardSigmoid LSTM RNN Scan Sigmoid Tanh ai.onnx.ml.SVMClassifier",
    "on a query it saturates, and on a key or a value any backward loses digits in cancelling it": (
        "Attention com.microsoft.Attention com.microsoft.GroupQueryAttention com.microsoft.MultiHeadAttention"
    ),
    "its input is an angle": "Cos Sin If SequenceAt SequenceConstruct SequenceErase SplitToSequence",
}
_WITHOUT_OFFSET = frozenset(op for ops in _NO_OFFSET.values() for op in ops.split())

_OFFSET_INPUTS = {
    "BatchNormalization": ("x", "mean"),
    "Clip": ("x", "low", "high"),
    "Max": ("a", "b"),
    "Min": ("a", "b"),
    "Range": ("start", "limit"),
    "Sub": ("a", "b"),
}
"""The inputs that share the offset, where that is not the first variable alone."""

_CENTRING = frozenset(
    ("LayerNormalization", "LogSoftmax", "ReduceLogSumExp", "Softmax", "SoftmaxCrossEntropyLoss")
)
"""By definition they take a mean or a maximum from each element, which leaves nothing of a lone one."""


@cache
def derived_cases(op: str | None = None) -> tuple[Case, ...]:
    """The small cases that are derived from `bundled_cases(op)`."""
    return tuple(derived for case, growth in sources(op) for derived in _derive(case, growth))


def _derive(case: Case, growth: Growth) -> Iterator[Case]:
    stem = "-".join(filter(None, (DERIVED, growth.label)))
    usual, changes = axes_of(case, growth.shrinks or growth.changes)
    shortest = {axis: growth.shortest.get(axis, 1) for axis in usual}
    for axis, length in shortest.items():
        if length == 1 or length < usual[axis]:
            short = resized(case, changes(**usual | {axis: length}))
            yield _named(short, f"{stem}-{axis}-{length}", f"{axis} = {length}, the least that it can be")
    offset = NORMALIZATION_OFFSET if case.op.endswith("Normalization") else OFFSET
    if growth.label in ("", "training") and (shifted := _shifted(case, offset)):
        yield _named(shifted, f"{stem}-offset", f"a common offset of {offset:,.0f}")
    if case.op in _CENTRING and (lone := _shifted(resized(case, changes(**shortest)), LONE_OFFSET)):
        yield _named(lone, f"{stem}-lone-offset", f"a lone element near {LONE_OFFSET:,.0f}")
    if transposed := _transposed(case):
        yield _named(transposed, f"{stem}-transposed", "inputs that come through Transpose, as strided views")
    if not growth.label:
        for wiring, words in _WIRINGS.items():
            yield _named(replace(case, wiring=wiring), f"{stem}-{wiring}", words)


def _named(case: Case, name: str, difference: str) -> Case:
    return replace(
        case,
        name=name,
        why=f"The case {case.name} with {difference}.",
        dtypes=case.dtypes[:1],
        pose_kinds=(STATIC,),
        stored=(),
        tags=case.tags - {"second-order"} | {DERIVED},
        added=max(ADDED, case.added),
    )


def _transposed(case: Case) -> Case | None:
    """Its variables are fed with the channels last, or a matrix by columns. None if all are vectors."""
    inputs, nodes, fed = {}, [], {}
    for name, tensor in case.inputs.items():
        shape = tensor.shape or ()
        if name not in case.scored(native=True) or not tensor.is_drawn or len(shape) < 2:
            inputs[name] = tensor
            continue
        order = [1, 0] if len(shape) == 2 else [0, *range(2, len(shape)), 1]
        fed[name] = f"{name}_transposed"
        inputs[fed[name]] = replace(tensor, shape=tuple(shape[axis] for axis in order), symbolic=None)
        nodes.append(f"{name} = Transpose<perm = {np.argsort(order).tolist()}>({fed[name]})")
    if not (nodes and case.graph):
        return None
    wrt = tuple(fed.get(name, name) for name in case.wrt)
    return replace(case, graph="\n".join([*nodes, case.graph]), inputs=inputs, wrt=wrt)


def _shifted(case: Case, offset: float) -> Case | None:
    """None if the offset would take an input out of its domain, or leave no gradient to measure."""
    tensors = {name: case.inputs[name] for name in _OFFSET_INPUTS.get(case.op, case.wrt[:1])}
    is_bounded = any(tensor.domain in ("unit", "probability", "invertible") for tensor in tensors.values())
    if is_bounded or case.op in _WITHOUT_OFFSET:
        return None
    return replace(case, inputs={**case.inputs, **{name: _plus(x, offset) for name, x in tensors.items()}})


def _plus(tensor: Tensor, offset: float) -> Tensor:
    if not tensor.is_drawn:
        return replace(tensor, values=np.add(tensor.values, offset).tolist())
    intervals = [tensor.range] if tensor.range else DOMAINS[tensor.domain or "any"]
    low, high = intervals[0][0] * tensor.scale, intervals[-1][1] * tensor.scale
    return replace(tensor, domain=None, range=(low + offset, high + offset), scale=1.0)
