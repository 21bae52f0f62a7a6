"""Each operator in the situations that break engines, derived from its own cases. See docs/cases.md.

This only rewrites records, so listing them is quick.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from gradcheck.catalog.case import DERIVED, SIZED, STATIC, Case, TensorSpec, Wiring
from gradcheck.catalog.sizes import bundled_sizes
from gradcheck.catalog.sizes.table import Sizes
from gradcheck.catalog.values import DOMAINS

ADDED = 3
"""The edition that first had these cases."""

LONE_OFFSET = 1e6
"""A lone element has no differences to keep, so this one leaves float32 hardly a digit of them."""

_WIRINGS: Mapping[Wiring, str] = {
    "shared": "inputs that other nodes read too, directly and through Transpose, so none may be overwritten",
    "summed": "outputs that are summed, so that their cotangents are broadcasts",
    "twice": "each value returned twice, so that two cotangents must be added",
}


@cache
def derived_cases(op: str | None = None) -> tuple[Case, ...]:
    """The small cases that are derived from `bundled_cases(op)`."""
    return tuple(case for sizes in bundled_sizes(op) if sizes.only != SIZED for case in _derive(sizes))


def _derive(sizes: Sizes) -> Iterator[Case]:
    case = sizes.case
    stem = "-".join(filter(None, (DERIVED, sizes.label)))
    shortest = {axis: sizes.shortest.get(axis, 1) for axis in sizes.axes}
    for axis, length in shortest.items():
        if length == 1 or length < sizes.axes[axis]:
            short = sizes.at({axis: length})
            yield _named(short, f"{stem}-{axis}-{length}", f"{axis} = {length}, the least that it can be")
    if shifted := _shifted(case, sizes.offset, sizes.offset_by):
        yield _named(shifted, f"{stem}-offset", f"a common offset of {sizes.offset_by:,.0f}")
    if sizes.lone_offset and (lone := _shifted(sizes.at(shortest), sizes.offset, LONE_OFFSET)):
        yield _named(lone, f"{stem}-lone-offset", f"a lone element near {LONE_OFFSET:,.0f}")
    if transposed := _transposed(case):
        yield _named(transposed, f"{stem}-transposed", "inputs that come through Transpose, as strided views")
    if not sizes.label:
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


def _shifted(case: Case, names: Sequence[str], offset: float) -> Case | None:
    """None if no input is named, or the offset would take one out of its domain."""
    tensors = {name: case.inputs[name] for name in names}
    is_bounded = any(tensor.domain in ("unit", "probability", "invertible") for tensor in tensors.values())
    if is_bounded or not tensors:
        return None
    return replace(case, inputs={**case.inputs, **{name: _plus(x, offset) for name, x in tensors.items()}})


def _plus(tensor: TensorSpec, offset: float) -> TensorSpec:
    if not tensor.is_drawn:
        return replace(tensor, values=np.add(tensor.values, float(offset)).tolist())
    intervals = [tensor.range] if tensor.range else DOMAINS[tensor.domain or "any"]
    low, high = intervals[0][0] * tensor.scale, intervals[-1][1] * tensor.scale
    return replace(tensor, domain=None, range=(low + offset, high + offset), scale=1.0)
