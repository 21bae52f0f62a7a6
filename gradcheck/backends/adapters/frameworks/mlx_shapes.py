"""MLX's functions for the operators that move, pick and place elements."""

from itertools import accumulate

import mlx.core as mx
import numpy as np

from gradcheck.backends.tables.conventions import (
    batch_indices,
    element_indices,
    flattened,
    pad_widths,
    reshaped,
    slice_ranges,
    split_sizes,
    squeezed_axes,
)
from gradcheck.backends.tables.rows import Ints, Table, Tensor, require

_UPDATES = {"add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}


def _pad(x: Tensor, pads: Ints, value: Tensor = None, axes: Ints | None = None, *, mode: str) -> Tensor:
    x, widths = pad_widths(x, pads, axes)
    if mode != "constant" or value is None:
        return mx.pad(x, widths, mode)
    return mx.pad(x, widths, constant_values=value.reshape(()))


def _slice(
    x: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
) -> Tensor:
    ranges = slice_ranges(x, starts, ends, axes, steps)
    return x[tuple(slice(kept.start, None if kept.stop < 0 else kept.stop, kept.step) for kept in ranges)]


def _gather_elements(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    kept = [slice(None) if at == axis % x.ndim else slice(size) for at, size in enumerate(indices.shape)]
    return mx.take_along_axis(x[tuple(kept)], indices, axis)


def _as_arrays(indices: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(mx.array(index) if isinstance(index, np.ndarray) else index for index in indices)


def _updated(x: Tensor, indices: tuple[Tensor, ...], updates: Tensor, reduction: str) -> Tensor:
    if reduction == "none":
        y = mx.array(x)
        y[_as_arrays(indices)] = updates
        return y
    require(reduction in _UPDATES, f"the reduction {reduction}")
    return getattr(x.at[_as_arrays(indices)], _UPDATES[reduction])(updates)


def _scatter(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int, reduction: str) -> Tensor:
    return _updated(x, element_indices(indices, axis), updates, reduction)


def _scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str) -> Tensor:
    return _updated(x, batch_indices(indices, 0), updates, reduction)


def _top_k(x: Tensor, k: int, *, axis: int, largest: int, sorted: int) -> Tensor:
    """mx.topk gives neither an order nor indices."""
    signed, first = -x if largest else x, mx.arange(k)
    values = mx.take(mx.sort(signed, axis), first, axis)
    return -values if largest else values, mx.take(mx.argsort(mx.stop_gradient(signed), axis), first, axis)


def _split(x: Tensor, split: Ints | None = None, *, axis: int, num_outputs: int | None) -> Tensor:
    sizes = split_sizes(x.shape[axis], split, num_outputs)
    return mx.split(x, list(accumulate(sizes[:-1])) or 1, axis)


def _compress(x: Tensor, condition: list[bool], *, axis: int | None) -> Tensor:
    return mx.take(x, mx.array(np.flatnonzero(condition)), axis)


MLX_SHAPES: Table = {
    "Compress": _compress,
    "Concat": lambda *xs, axis: mx.concatenate(list(xs), axis),
    "Expand": lambda x, shape: mx.broadcast_to(x, np.broadcast_shapes(x.shape, shape)),
    "Flatten": flattened,
    "Gather": lambda x, indices, *, axis: mx.take(x, indices, axis),
    "GatherElements": _gather_elements,
    "GatherND": lambda x, indices, *, batch_dims: x[_as_arrays(batch_indices(indices, batch_dims))],
    "Identity": lambda x: x,
    "Pad": _pad,
    "Reshape": reshaped,
    "ScatterElements": _scatter,
    "ScatterND": _scatter_nd,
    "Slice": _slice,
    "Split": _split,
    "Squeeze": lambda x, axes=None: mx.squeeze(x, squeezed_axes(x, axes)),
    "Tile": lambda x, repeats: mx.tile(x, repeats),
    "TopK": _top_k,
    "Transpose": lambda x, *, perm: mx.transpose(x, perm),
    "Trilu": lambda x, k=None, *, upper: (mx.triu if upper else mx.tril)(x, k or 0),
    "Unsqueeze": lambda x, axes: mx.expand_dims(x, axes),
    "Where": mx.where,
}
