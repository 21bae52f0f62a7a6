"""PyTorch's functions for the operators that move, pick and place elements."""

import numpy as np
import torch
from torch.nn import functional

from gradcheck.backends.tables.conventions import (
    batch_indices,
    flattened,
    pad_widths,
    reshaped,
    slice_ranges,
    split_sizes,
    squeezed_axes,
)
from gradcheck.backends.tables.rows import Ints, Table, Tensor, require, unary

_PAD_MODES = {"reflect": "reflect", "edge": "replicate", "wrap": "circular"}
_SCATTER_REDUCTIONS = {"mul": "prod", "max": "amax", "min": "amin", "mean": "mean"}


def padded(x: Tensor, widths: list[tuple[int, int]], value: float = 0) -> Tensor:
    """`widths` are for the last axes."""
    return functional.pad(x, [size for pair in reversed(widths) for size in pair], value=value)


def _pad(
    x: Tensor, pads: Ints, fill: Tensor = None, axes: Ints | None = None, *, mode: str, varies: list[bool]
) -> Tensor:
    require(not any(varies[1:]), "a derivative by the value that fills")
    x, widths = pad_widths(x, pads, axes)
    if mode == "constant":
        return padded(x, widths, 0 if fill is None else fill.item())
    # It pads up to three axes behind a batch and channels.
    first = next((axis for axis, pair in enumerate(widths) if any(pair)), x.ndim - 1)
    sizes = [size for pair in reversed(widths[first:]) for size in pair]
    y = functional.pad(x.reshape(-1, 1, *x.shape[first:]), sizes, _PAD_MODES[mode])
    return y.reshape(*x.shape[:first], *y.shape[2:])


def _slice(
    x: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
) -> Tensor:
    ranges = slice_ranges(x, starts, ends, axes, steps)
    y = x[tuple(slice(min(it), max(it) + 1, abs(it.step)) if it else slice(0) for it in ranges)]
    backwards = [axis for axis, it in enumerate(ranges) if it.step < 0]
    return y.flip(backwards) if backwards else y


def _unsqueeze(x: Tensor, axes: Ints) -> Tensor:
    for axis in sorted(axis % (x.ndim + len(axes)) for axis in axes):
        x = x.unsqueeze(axis)
    return x


def _from_start(indices: Tensor, size: int) -> Tensor:
    return torch.where(indices < 0, indices + size, indices).long()


def _gather(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    axis %= x.ndim
    y = torch.index_select(x, axis, _from_start(indices, x.shape[axis]).reshape(-1))
    return y.reshape([*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]])


def _gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    """An index without axes would be read as a Python number, which cannot be traced."""
    return x[tuple(torch.as_tensor(it)[None] for it in batch_indices(indices, batch_dims))][0]


def _scatter(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int, reduction: str = "none") -> Tensor:
    at = _from_start(indices, x.shape[axis])
    if reduction in _SCATTER_REDUCTIONS:
        return torch.scatter_reduce(x, axis, at, updates, _SCATTER_REDUCTIONS[reduction])
    return {"none": torch.scatter, "add": torch.scatter_add}[reduction](x, axis, at, updates)


def _scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    at, depth = batch_indices(indices, 0), indices.shape[-1]
    if reduction in ("none", "add"):
        return torch.index_put(x, at, updates, accumulate=reduction == "add")
    rows = _gather_nd(torch.arange(x.shape[:depth].numel()).reshape(x.shape[:depth]), indices).reshape(-1)
    slices = updates.reshape(len(rows), *x.shape[depth:])
    return (
        x.flatten(0, depth - 1).index_reduce(0, rows, slices, _SCATTER_REDUCTIONS[reduction]).reshape(x.shape)
    )


def _compress(x: Tensor, kept: list[bool], *, axis: int | None = None) -> Tensor:
    return torch.index_select(
        x.reshape(-1) if axis is None else x, axis or 0, torch.tensor(np.flatnonzero(kept))
    )


def _regrouped(x: Tensor, groups: int) -> Tensor:
    return x.unflatten(1, (groups, -1)).swapaxes(1, 2).flatten(1, 2)


def _depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    return functional.pixel_shuffle(_regrouped(x, blocksize**2) if mode == "DCR" else x, blocksize)


def _space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    y = functional.pixel_unshuffle(x, blocksize)
    return _regrouped(y, x.shape[1]) if mode == "DCR" else y


def _top_k(x: Tensor, k: int, *, axis: int, largest: int = 1, sorted: int = 1) -> Tensor:
    return tuple(torch.topk(x, k, axis, bool(largest)))


def _trilu(x: Tensor, k: int = 0, *, upper: int) -> Tensor:
    return (torch.triu if upper else torch.tril)(x, k)


def _split(x: Tensor, split: Ints | None = None, *, axis: int, num_outputs: int | None) -> Tensor:
    return torch.split(x, split_sizes(x.shape[axis], split, num_outputs), axis)


TORCH_SHAPES: Table = {
    "Compress": _compress,
    "Concat": lambda *xs, axis: torch.cat(xs, axis),
    "DepthToSpace": _depth_to_space,
    "Expand": lambda x, shape: x.expand(np.broadcast_shapes(x.shape, shape)),
    "Flatten": flattened,
    "Gather": _gather,
    "GatherElements": lambda x, indices, *, axis: torch.gather(x, axis, _from_start(indices, x.shape[axis])),
    "GatherND": _gather_nd,
    "Identity": unary(torch.clone),
    "Pad": _pad,
    "Reshape": reshaped,
    "ScatterElements": _scatter,
    "ScatterND": _scatter_nd,
    "Slice": _slice,
    "SpaceToDepth": _space_to_depth,
    "Split": _split,
    "Squeeze": lambda x, axes=None: torch.squeeze(x, squeezed_axes(x, axes)),
    "Tile": lambda x, repeats: torch.tile(x, repeats),
    "TopK": _top_k,
    "Transpose": lambda x, *, perm: x.permute(perm),
    "Trilu": _trilu,
    "Unsqueeze": _unsqueeze,
    "Where": lambda condition, a, b: torch.where(condition, a, b),
}
