"""Candidates with one axis fewer or one more, and with the settings that go with that."""

from collections.abc import Iterator

import numpy as np

from gradcheck.catalog import Array
from gradcheck.suite.causes import shapes
from gradcheck.suite.causes.candidate import Candidate, edited

_PER_AXIS = ("scales", "sizes", "repeats", "shape")
_PER_SPATIAL_AXIS = {"strides": 1, "dilations": 1, "kernel_shape": 1, "output_padding": 0, "pads": 0}
"""Each with its entry for an axis of length 1."""


def rank_of(candidate: Candidate) -> int:
    return max((candidate.values[name].ndim for name, _ in shapes.axes_of(candidate)), default=0)


def lower(candidate: Candidate) -> Iterator[tuple[Candidate, Candidate]]:
    """For each axis: the candidate with that axis at length 1, and the same numbers without the axis."""
    rank, data = rank_of(candidate), {name: candidate.values[name] for name, _ in shapes.axes_of(candidate)}
    if rank < 2:
        return
    for axis in range(-1, -rank - 1, -1):
        widest = [name for name, x in data.items() if x.ndim == rank]
        aligned = [name for name, x in data.items() if x.ndim >= -axis]
        for names in dict.fromkeys((tuple(widest), tuple(aligned))):
            if all(data[name].shape[axis] for name in names):
                cut = {name: np.take(data[name], [0], axis) for name in names}
                squeezed = {name: x.squeeze(axis) for name, x in cut.items()}
                if without := _refitted(shapes.with_values(candidate, squeezed), rank, rank + axis, -1):
                    yield shapes.with_values(candidate, cut), without


def higher(candidate: Candidate) -> Iterator[Candidate]:
    """The same numbers with a further axis of length 1, in front or behind."""
    rank = rank_of(candidate)
    if not rank:
        return
    for axis in (0, rank):
        widest = {
            name: candidate.values[name]
            for name, _ in shapes.axes_of(candidate)
            if candidate.values[name].ndim == rank
        }
        wider = {name: np.expand_dims(x, axis) for name, x in widest.items()}
        if found := _refitted(shapes.with_values(candidate, wider), rank, axis, 1):
            yield found


def _refitted(candidate: Candidate, rank: int, axis: int, change: int) -> Candidate | None:
    """With its settings for an axis that has gone (-1) or come (1). None if one names the axis that went."""
    try:
        copy, _ = edited(candidate)
        for attribute in (attribute for node in copy.model.graph.node for attribute in node.attribute):
            if attribute.name == "axis":
                attribute.i = int(_renumbered(np.array(attribute.i), rank, axis, change))
            elif attribute.name in ("axes", "perm", *_PER_SPATIAL_AXIS):
                value = np.array(attribute.ints)
                attribute.ints[:] = _setting(attribute.name, value, rank, axis, change, first=2).tolist()
        has_axes = "axes" in candidate.settings.values()
        settings = {
            name: _setting(formal, candidate.values[name], rank, axis, change, first=0)
            for name, formal in candidate.settings.items()
            if formal in ("axis", "axes") or not has_axes
        }
    except (IndexError, ValueError):
        return None
    return shapes.with_values(copy, settings)


def _setting(name: str, value: Array, rank: int, axis: int, change: int, first: int) -> Array:
    """`first` is the axis for which a list with an entry for each begins."""
    if name in ("axis", "axes"):
        return _renumbered(value, rank, axis, change)
    if name == "perm":
        kept = _renumbered(value[value != axis] if change < 0 else value, rank, axis, change)
        return kept if change < 0 else np.insert(kept, axis, axis)
    if name not in (*_PER_AXIS, *_PER_SPATIAL_AXIS) or not value.size:
        return value
    if axis < first:
        raise IndexError("it is no spatial axis")
    rows = value.reshape(-1, rank - first)  # Pads have two.
    if change < 0:
        return np.delete(rows, axis - first, 1).ravel()
    return np.insert(rows, axis - first, _PER_SPATIAL_AXIS.get(name, 1), 1).ravel()


def _renumbered(axes: Array, rank: int, axis: int, change: int) -> Array:
    """Each keeps its sign."""
    places = axes % rank
    if change < 0 and (places == axis).any():
        raise IndexError("it names the axis")
    moved = places + change * (places >= axis)
    return np.where(axes < 0, moved - (rank + change), moved)
