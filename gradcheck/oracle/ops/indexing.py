"""Operators that gather, scatter, select or generate elements."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gradcheck.oracle.ops.shape import agree
from gradcheck.oracle.registry import Choose, kernel
from gradcheck.oracle.values import (
    FLOAT64,
    Array,
    axis_of,
    position,
    reshaped,
    scalar,
    shared,
    spread_all,
    within_limit,
)


def _from_start(indices: Array, size: int | Array) -> Array:
    if ((indices < -size) | (indices >= size)).any():
        raise ValueError(f"an index is out of range for a size of {size}")
    return np.where(indices < 0, indices + size, indices).astype(np.intp, copy=False)


def _flat(x: Array) -> Array:
    return reshaped(x, math.prod(x.shape[1:]))


def _element_places(data: Array, indices: Array, axis: int) -> Array:
    """The flat position in `data` that each index of GatherElements or ScatterElements names."""
    axis = axis_of(data, axis)
    coordinates: list[Array] = list(np.indices(indices.shape, sparse=True))
    coordinates[axis - 1] = _from_start(indices, data.shape[axis])
    if not indices.size:
        return coordinates[axis - 1]
    return np.asarray(np.ravel_multi_index(tuple(coordinates), data.shape[1:]))


def _slice_places(data: Array, indices: Array, batch_dims: int) -> Array:
    """The flat positions in `data` of the slices that the indices of GatherND or ScatterND name."""
    shape, depth = data.shape[1:], batch_dims + indices.shape[-1]
    if depth > len(shape) or indices.shape[:batch_dims] != shape[:batch_dims]:
        raise ValueError(f"indices of shape {indices.shape} do not fit data of shape {shape}")
    within_limit([*indices.shape[:-1], *shape[depth:]])
    strides = np.array([math.prod(shape[axis + 1 :]) for axis in range(depth)], np.intp)
    first = _from_start(indices, np.array(shape[batch_dims:depth], np.intp)) @ strides[batch_dims:]
    coordinates: tuple[Array, ...] = np.indices(first.shape, sparse=True)
    for coordinate, stride in zip(coordinates, strides[:batch_dims], strict=False):
        first = first + coordinate * stride
    return np.asarray(np.add.outer(first, np.arange(math.prod(shape[depth:])).reshape(shape[depth:])))


@kernel("Gather", does="gather", fixed=(1,), raw=True)
def gather(data: Array, indices: Array, *, axis: int) -> Array:
    axis = axis_of(data, axis)
    within_limit([*data.shape[1:axis], *indices.shape, *data.shape[axis + 1 :]])
    return data.take(indices, axis)


@kernel("GatherElements", does="gather", fixed=(1,), raw=True)
def gather_elements(data: Array, indices: Array, *, axis: int) -> Array:
    return _flat(data).take(_element_places(data, indices, axis), 1)


@kernel("GatherND", does="gather", fixed=(1,), raw=True)
def gather_nd(data: Array, indices: Array, *, batch_dims: int = 0) -> Array:
    return _flat(data).take(_slice_places(data, indices, batch_dims), 1)


_COMBINE: dict[str, np.ufunc] = {
    "add": np.add,
    "max": np.maximum,
    "mean": np.add,
    "min": np.minimum,
    "mul": np.multiply,
}


def scatter(data: Array, places: Array, updates: Array, reduction: str, choose: Choose) -> Array:
    """For max and min, the branch is the index of the update that wins, or -1 where the data does."""
    if places.shape != updates.shape[1:]:
        raise ValueError(f"the updates have shape {updates.shape[1:]}, not {places.shape}")
    start, updates = spread_all([_flat(data), _flat(updates)])
    places, y = places.reshape(-1), start.copy()
    if reduction == "none":
        y[:, places] = updates
        return reshaped(y, *data.shape[1:])
    targets = places + y.shape[1] * np.arange(len(y))[:, None]
    _COMBINE[reduction].at(y.reshape(-1), targets.reshape(-1), updates.reshape(-1))
    if reduction == "mean":
        counts = 1 + np.bincount(places, minlength=y.shape[1])
        y = y / counts if y.dtype == FLOAT64 else y // counts.astype(y.dtype)
    elif reduction in ("max", "min") and y.dtype == FLOAT64 and places.size:
        winner = np.full(y.shape, -1)
        point, update = np.nonzero((updates == y[:, places]) & (updates != start[:, places]))
        winner[point, places[update]] = update
        if (chosen := choose(winner)) is not winner:
            y = np.where(chosen < 0, start, np.take_along_axis(updates, chosen, 1))
    return reshaped(y, *data.shape[1:])


def most_hits(places: Array) -> int:
    """How many updates go to the busiest place."""
    return int(np.unique(places, return_counts=True)[1].max(initial=0))


def _scattering(places: Callable[[Array, Array, int], Array]) -> dict[str, Any]:
    """The traits of a scatter: updates to one place are summed, or assigned in an open order."""

    def terms(data: Array, indices: Array, _: Array, axis: int = 0) -> int:
        return most_hits(places(data[None], indices, axis))

    def unordered(*inputs: Array, axis: int = 0, reduction: str = "none") -> bool:
        return reduction == "none" and terms(inputs[0], inputs[1], inputs[2], axis) > 1

    return {"terms": terms, "unordered": unordered}


@kernel("Scatter", "ScatterElements", fixed=(1,), **_scattering(_element_places))
def scatter_elements(
    data: Array, indices: Array, updates: Array, *, axis: int, reduction: str = "none", choose: Choose
) -> Array:
    return scatter(data, _element_places(data, indices, axis), updates, reduction, choose)


@kernel("ScatterND", fixed=(1,), **_scattering(_slice_places))
def scatter_nd(
    data: Array, indices: Array, updates: Array, *, reduction: str = "none", choose: Choose
) -> Array:
    return scatter(data, _slice_places(data, indices, 0), updates, reduction, choose)


@kernel("TensorScatter", fixed=(2,), raw=True)
def tensor_scatter(
    cache: Array, update: Array, write_indices: Array | None = None, *, axis: int, mode: str
) -> Array:
    axis = axis_of(cache, axis)
    agree("the other axes", *(array.shape[1:axis] + array.shape[axis + 1 :] for array in (cache, update)))
    cache, update = spread_all([cache, update])
    y = cache.copy()
    starts = np.zeros(y.shape[1], np.intp) if write_indices is None else write_indices
    slots = starts[:, None] + np.arange(update.shape[axis])
    if mode == "circular":
        slots %= y.shape[axis]
    np.moveaxis(y, axis, 2)[:, np.arange(len(slots))[:, None], slots] = np.moveaxis(update, axis, 2)
    return y


@kernel("Compress", fixed=(1,), raw=True)
def compress(x: Array, condition: Array, *, axis: int | None = None) -> Array:
    kept = np.flatnonzero(condition)
    return _flat(x).take(kept, 1) if axis is None else x.take(kept, axis_of(x, axis))


@kernel("OneHot", fixed=(0, 1), sizing=(1,), raw=True)
def one_hot(indices: Array, depth: Array, values: Array, *, axis: int) -> Array:
    classes, indices = int(depth.item()), indices.astype(np.int64)
    within_limit([*indices.shape, classes])
    hot = np.where(indices < 0, indices + classes, indices)[..., None] == np.arange(classes)
    return np.moveaxis(values.take(hot.astype(np.intp), 1), -1, position(axis, indices.ndim + 1))


@kernel("NonZero", discrete=True)
def non_zero(x: Array, *, choose: Choose) -> Array:
    mask = x.astype(bool)
    return np.argwhere(shared(choose(mask) if x.dtype == FLOAT64 else mask)).T.astype(np.int64)[None]


@kernel("Unique", pointwise=True, raw=True, unjittered=(0,))
def unique(x: Array, *, axis: int | None = None, sorted: int) -> tuple[Array, ...]:
    _, first, inverse, counts = np.unique(x, True, True, True, axis)
    order = np.arange(len(first)) if sorted else first.argsort()
    numbers = first[order], order.argsort()[inverse.reshape(-1)], counts[order]
    return x.take(first[order], axis), *(number.astype(np.int64) for number in numbers)


@kernel("TopK", fixed=(1,), unordered=lambda *_, sorted=1: not sorted, shown_by=1)
def top_k(
    x: Array, k: Array | int, *, axis: int, largest: int = 1, sorted: int = 1, choose: Choose
) -> tuple[Array, Array]:
    """The branch is the second output. Equal elements keep their order, and the result is always sorted."""
    axis, count = axis_of(x, axis), scalar(k)
    if not 0 <= count <= x.shape[axis]:
        raise ValueError(f"k = {count} is out of range for {x.shape[axis]} elements")
    if largest:
        order = x.shape[axis] - 1 - np.flip(np.flip(x, axis).argsort(axis, kind="stable"), axis)
    else:
        order = x.argsort(axis, kind="stable")
    indices = choose(order.take(np.arange(count), axis).astype(np.int64))
    return np.take_along_axis(x, indices, axis), indices


@kernel("Range", unjittered=(0, 1, 2), sizing=(0, 1, 2))
def range_(start: Array, limit: Array, delta: Array, *, stash_type: int = 1, choose: Choose) -> Array:
    """The branch is the number of elements."""
    start, limit, delta = reshaped(start, 1), reshaped(limit, 1), reshaped(delta, 1)
    if not delta.all():
        raise ValueError("delta is zero")
    if start.dtype == FLOAT64:
        count = choose(np.maximum(np.ceil((limit - start) / delta), 0))
    else:
        count = np.maximum(-((start.astype(np.int64) - limit) // delta), 0)
    (length,) = within_limit([math.ceil(shared(count).item())])
    return start + np.arange(length).astype(start.dtype) * delta
