"""Candidates with other shapes. Which of them are valid is left to the checker and the oracle."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
import onnx

from gradcheck.catalog import Array
from gradcheck.numeric import is_float_dtype
from gradcheck.protos import all_graphs
from gradcheck.suite.causes.candidate import Candidate, edited

InputAxis = tuple[str, int]
"""A value's name, and one of its axes."""

_MOST_GROWTH = 8
"""An axis that is refitted grows by this factor at most, as a kernel's does when its groups are joined."""

_NUDGE = 1 / 64
"""Repeated floats differ by this share, which every float type holds, so that growing makes no ties."""


def axes_of(candidate: Candidate) -> dict[InputAxis, int]:
    """The length of each axis of the data, longest first."""
    settings = candidate.settings
    found = {
        (name, axis): size
        for name, value in candidate.values.items()
        if name not in settings
        for axis, size in enumerate(value.shape)
    }
    return dict(sorted(found.items(), key=lambda item: -item[1]))


def linked_axes(candidate: Candidate) -> list[tuple[InputAxis, ...]]:
    """Sets of axes that an operator may need to be equally long, the larger sets first."""
    sizes, groups = axes_of(candidate), []
    for (name, axis), size in sizes.items():
        equal = [other for other in sizes if sizes[other] == size]
        from_end = axis - candidate.values[name].ndim
        groups += [
            tuple(equal),
            tuple(other for other in equal if other[1] - candidate.values[other[0]].ndim == from_end),
            tuple(other for other in equal if other[1] == axis),
            *(((name, axis), other) for other in equal if other[0] > name),
            ((name, axis),),
        ]
    return sorted(dict.fromkeys(groups), key=lambda group: (-sizes[group[0]], -len(group)))


def resized(
    candidate: Candidate, sizes: Mapping[InputAxis, int], *, tail: bool = False
) -> Iterator[Candidate]:
    """With some axes cut or repeated: as it is, then with indices and stated sizes made to fit."""
    values, changes = dict(candidate.values), {}
    for (name, axis), size in sizes.items():
        changes[values[name].shape[axis]] = size
        values[name] = _along(values[name], axis, size, tail)
    plain = with_values(candidate, values)
    yield plain
    restated, _ = edited(plain)
    for attribute in (attribute for node in restated.model.graph.node for attribute in node.attribute):
        if attribute.name.endswith(("_shape", "_size")):
            attribute.ints[:] = [changes.get(size, size) for size in attribute.ints]
            if attribute.type == onnx.AttributeProto.INT:
                attribute.i = changes.get(attribute.i, attribute.i)
    if restated.model != plain.model:
        yield restated
    integers = {name: value for name, value in values.items() if value.dtype.kind in "iu" and value.size}
    least = max(min(sizes.values(), default=1), 1)
    for fitted in (
        {name: np.fmod(value, np.int64(least)) for name, value in integers.items()},
        {
            name: np.vectorize(lambda n: changes.get(n, n))(array)
            for name, array in integers.items()
            if name in candidate.settings
        },
    ):
        if changed := {
            name: array for name, array in fitted.items() if not np.array_equal(array, values[name])
        }:
            yield with_values(plain, changed)


def capped(candidate: Candidate, most: int) -> Iterator[Candidate]:
    """With no axis longer than `most`."""
    if sizes := {axis: most for axis, size in axes_of(candidate).items() if size > most}:
        yield from resized(candidate, sizes)


def refitted(candidate: Candidate) -> Iterator[Candidate]:
    """For a candidate that an edit has made invalid: with one set of axes as long as some other axis."""
    sizes = axes_of(candidate)
    for group in linked_axes(candidate):
        own = sizes[group[0]]
        for size in sorted({1, *sizes.values()} - {own, 0}, reverse=True):
            if size <= _MOST_GROWTH * max(own, 1):
                yield next(resized(candidate, dict.fromkeys(group, size)))


def with_values(candidate: Candidate, values: Mapping[str, Array]) -> Candidate:
    """Values keep their types. Where a shape changes, subgraphs no longer declare their sizes."""
    typed = {name: np.asarray(value).astype(candidate.values[name].dtype) for name, value in values.items()}
    result, _ = edited(replace(candidate, values={**candidate.values, **typed}))
    if any(value.shape != candidate.values[name].shape for name, value in typed.items()):
        for graph in all_graphs(result.model.graph):
            del graph.value_info[:]
            for info in (*graph.input, *graph.output):
                for dimension in info.type.tensor_type.shape.dim:
                    dimension.Clear()
    return result


def ordinary(shape: tuple[int, ...]) -> Array:
    """Distinct values in no order, from 0.2 to 0.8: inside the domain of nearly every operator."""
    count = int(np.prod(shape))
    return np.random.default_rng(count).permutation(np.linspace(0.2, 0.8, count + 2)[1:-1]).reshape(shape)


def _along(value: Array, axis: int, size: int, tail: bool) -> Array:
    present = value.shape[axis]
    if size <= present:
        return np.take(value, np.arange(size) + (present - size if tail else 0), axis)
    shape = (*value.shape[:axis], size, *value.shape[axis + 1 :])
    if not present:
        return (ordinary(shape) if is_float_dtype(value.dtype) else np.zeros(shape)).astype(value.dtype)
    grown = np.take(value, np.arange(size), axis, mode="wrap")
    if not is_float_dtype(value.dtype):
        return grown
    repeats = np.expand_dims(
        np.arange(size) // present, [other for other in range(value.ndim) if other != axis]
    )
    return (grown / (1 + _NUDGE * repeats)).astype(value.dtype)
