"""The edits of the tensors that hold data: their forms and their values."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

import numpy as np
import onnx

from gradcheck.catalog import Array
from gradcheck.protos import find_schema
from gradcheck.suite.causes import shapes
from gradcheck.suite.causes.candidate import Candidate, Edit
from gradcheck.suite.causes.requirements import Kind, Requirement

LARGE, TINY = 10.0, 1e-3
"""Drawn values lie between 0.05 and 3, so a value beyond these was put there for its size."""

_CLASSES: dict[Kind, Callable[[Array], Array]] = {
    Kind.NOT_FINITE: lambda x: ~np.isfinite(x),
    Kind.LARGE: lambda x: np.isfinite(x) & (np.abs(x) > LARGE),
    Kind.TINY: lambda x: (x != 0) & (np.abs(x) < TINY),
    Kind.ZERO: lambda x: x == 0,
}


def edits(candidate: Candidate) -> Iterator[Edit]:
    yield from _forms(candidate)
    floats = _wide(candidate)
    if any(node.op_type == "Det" for node in candidate.nodes) and any(map(_is_singular, floats.values())):
        yield Edit(Requirement(Kind.SINGULAR), partial(_shaken, candidate))
    for kind, select in _CLASSES.items():
        if masks := {name: mask for name, x in floats.items() if (mask := select(x)).any()}:
            yield Edit(Requirement(kind), partial(_replaced, candidate, masks))
    if any(mask.any() for mask in _ties(floats).values()):
        yield Edit(Requirement(Kind.PARTICULAR), partial(_bent, candidate))
        yield Edit(Requirement(Kind.TIE), partial(_untied, candidate))
    if negative := {name: np.abs(x) for name, x in floats.items() if (x < 0).any()}:
        yield Edit(Requirement(Kind.NEGATIVE_INPUTS), lambda: [shapes.with_values(candidate, negative)])


def probes(candidate: Candidate) -> Iterator[Edit]:
    floats = candidate.floats
    if floats and not any(x.ndim for x in floats.values()):
        vectors = {name: x.reshape(1) for name, x in floats.items()}
        yield Edit(Requirement(Kind.SCALAR), lambda: [shapes.with_values(candidate, vectors)])
    if unit := [axis for axis, size in shapes.axes_of(candidate).items() if size == 1]:
        groups = [unit, *(group for group in shapes.linked_axes(candidate) if group[0] in unit)]
        yield Edit(
            Requirement(Kind.UNIT_AXIS),
            lambda: (next(shapes.resized(candidate, dict.fromkeys(group, 2))) for group in groups),
        )
    vectors = {name: x for name, x in floats.items() if x.ndim == 1 and len(floats) > 1}
    for name, x in vectors.items():
        matrices = [{name: x[None]}, {name: x[:, None]}]
        if len(vectors) == 2 == len(floats):  # A product of two vectors.
            matrices.append({other: y[None] if other == name else y[:, None] for other, y in vectors.items()})
        lifted = partial(map, partial(shapes.with_values, candidate), matrices)
        yield Edit(Requirement(Kind.VECTOR, value=candidate.formal_name(name)), lifted)


def last_resorts(candidate: Candidate) -> Iterator[Edit]:
    yield Edit(Requirement(Kind.PARTICULAR), partial(_shaken, candidate))


def rounded(candidate: Candidate) -> Iterator[Candidate]:
    """With numbers that are short to write."""
    for digits in (0, 1, 2):
        short = {name: np.where(np.abs(x) < TINY, x, x.round(digits)) for name, x in _wide(candidate).items()}
        yield shapes.with_values(candidate, short)


def _wide(candidate: Candidate) -> dict[str, Array]:
    return {name: x.astype(np.float64) for name, x in candidate.floats.items()}


def _forms(candidate: Candidate) -> Iterator[Edit]:
    if empty := [axis for axis, size in shapes.axes_of(candidate).items() if not size]:
        yield Edit(
            Requirement(Kind.EMPTY),
            lambda: (
                grown for size in (2, 1) for grown in shapes.resized(candidate, dict.fromkeys(empty, size))
            ),
            refit=True,
        )
    schema = find_schema(candidate.nodes[0].op_type, candidate.opset) if len(candidate.nodes) == 1 else None
    if schema and _may_broadcast(schema):
        yield from _broadcasts(candidate)


def _may_broadcast(schema: onnx.defs.OpSchema) -> bool:
    """A product's text speaks of numpy.matmul, which broadcasts."""
    text = " ".join([schema.doc or "", *(formal.description for formal in schema.inputs)]).lower()
    return "broadcast" in text or "matmul" in text


def _broadcasts(candidate: Candidate) -> Iterator[Edit]:
    floats = candidate.floats
    is_product = candidate.nodes[0].op_type == "MatMul"
    if is_product and any(x.ndim < 2 for x in floats.values()):
        return
    kept = 2 if is_product else 0  # A product's last two axes are not broadcast.
    leading = {name: x.shape[: x.ndim - kept] for name, x in floats.items()}
    with suppress(ValueError):
        common = np.broadcast_shapes(*leading.values())
        full = {name: np.broadcast_to(x, common + x.shape[x.ndim - kept :]) for name, x in floats.items()}
        if len(set(leading.values())) > 1 and (expanded := shapes.with_values(candidate, full)).check:
            yield Edit(Requirement(Kind.BROADCAST), partial(list, [expanded]))


def _is_singular(x: Array) -> bool:
    is_square = x.ndim > 1 and x.size and x.shape[-1] == x.shape[-2] and np.isfinite(x).all()
    return bool(is_square and (np.linalg.matrix_rank(x) < x.shape[-1]).any())


def _replaced(candidate: Candidate, masks: dict[str, Array]) -> Iterator[Candidate]:
    """Equal values stay equal, so that a tie among them is not undone as well."""
    old = np.unique(np.concatenate([_wide(candidate)[name][mask] for name, mask in masks.items()]))
    new = np.sort(shapes.ordinary(old.shape))
    for offset in (0, 1):  # Some operators need values below 1, and some above.
        values = {}
        for name, mask in masks.items():
            values[name] = x = _wide(candidate)[name]
            x[mask] = new[np.searchsorted(old, x[mask])] + offset
        yield shapes.with_values(candidate, values)


def _ties(floats: dict[str, Array]) -> dict[str, Array]:
    """Marks each element that an earlier one equals, in whichever input."""
    joined = np.concatenate([np.zeros(0), *(x.ravel() for x in floats.values())])
    repeated = np.isfinite(joined) & (joined != 0)
    repeated[np.unique(joined, return_index=True)[1]] = False
    parts = np.split(repeated, np.cumsum([x.size for x in floats.values()], dtype=int))
    return {name: part.reshape(x.shape) for (name, x), part in zip(floats.items(), parts, strict=False)}


def _untied(candidate: Candidate) -> Iterator[Candidate]:
    floats = _wide(candidate)
    masks, shares = _ties(floats), shapes.ordinary((sum(x.size for x in floats.values()),))
    parts = np.split(shares, np.cumsum([x.size for x in floats.values()]))
    yield shapes.with_values(
        candidate,
        {
            name: np.where(masks[name], x * (1 - part.reshape(x.shape) / 4), x)
            for (name, x), part in zip(floats.items(), parts, strict=False)
        },
    )


def _bent(candidate: Candidate) -> Iterator[Candidate]:
    """Each value a little smaller, in a way that keeps their order and their ties."""
    with np.errstate(invalid="ignore"):
        bent = {name: x * (1 - np.tanh(np.abs(x)) / LARGE) for name, x in _wide(candidate).items()}
    yield shapes.with_values(candidate, bent)


def _shaken(candidate: Candidate) -> Iterator[Candidate]:
    """Each value moved by a few per cent, and a zero by as much."""
    moved = {
        name: x + np.where(x == 0, 1, x) * shapes.ordinary(x.shape) / LARGE
        for name, x in _wide(candidate).items()
    }
    yield shapes.with_values(candidate, moved)
