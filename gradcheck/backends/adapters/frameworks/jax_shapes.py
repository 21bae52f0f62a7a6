"""JAX's functions for the operators that move, pick and place elements."""

import numpy as np
from jax import lax
from jax import numpy as jnp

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
from gradcheck.backends.tables.rows import Ints, Table, Tensor, require, unary

_UPDATES = {"none": "set", "add": "add", "mul": "multiply", "max": "max", "min": "min"}


def _pad(x: Tensor, pads: Ints, value: Tensor = None, axes: Ints | None = None, *, mode: str) -> Tensor:
    x, widths = pad_widths(x, pads, axes)
    if mode != "constant" or value is None:
        return jnp.pad(x, widths, mode)
    return jnp.pad(x, widths, constant_values=jnp.reshape(value, ()))


def _slice(
    x: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
) -> Tensor:
    ranges = slice_ranges(x, starts, ends, axes, steps)
    return x[tuple(slice(it.start, None if it.stop < 0 else it.stop, it.step) for it in ranges)]


def _gather_elements(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    kept = [slice(None) if it == axis % x.ndim else slice(size) for it, size in enumerate(indices.shape)]
    return jnp.take_along_axis(x[tuple(kept)], indices, axis)


def _updated(x: Tensor, at: tuple[Tensor, ...], updates: Tensor, reduction: str) -> Tensor:
    require(reduction in _UPDATES, f"the reduction {reduction}")
    return getattr(x.at[at], _UPDATES[reduction])(updates)


def _scatter(x: Tensor, indices: Tensor, updates: Tensor, *, axis: int, reduction: str = "none") -> Tensor:
    return _updated(x, element_indices(indices, axis), updates, reduction)


def _scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    return _updated(x, batch_indices(indices, 0), updates, reduction)


def _top_k(x: Tensor, k: int, *, axis: int, largest: int = 1, sorted: int = 1) -> Tensor:
    values, indices = lax.top_k(jnp.moveaxis(x if largest else -x, axis, -1), k)
    return [jnp.moveaxis(it, -1, axis) for it in (values if largest else -values, indices.astype(np.int64))]


def _split(x: Tensor, split: Ints | None = None, *, axis: int, num_outputs: int | None) -> Tensor:
    return lax.split(x, split_sizes(x.shape[axis], split, num_outputs), axis % x.ndim)


JAX_SHAPES: Table = {
    "Compress": lambda x, kept, *, axis=None: jnp.compress(np.array(kept), x, axis, size=sum(kept)),
    "Concat": lambda *xs, axis: jnp.concatenate(xs, axis),
    "Expand": lambda x, shape: jnp.broadcast_to(x, np.broadcast_shapes(x.shape, shape)),
    "Flatten": flattened,
    "Gather": lambda x, indices, *, axis: jnp.take(x, indices, axis),
    "GatherElements": _gather_elements,
    "GatherND": lambda x, indices, *, batch_dims=0: x[batch_indices(indices, batch_dims)],
    "Identity": unary(jnp.copy),
    "Pad": _pad,
    "Reshape": reshaped,
    "ScatterElements": _scatter,
    "ScatterND": _scatter_nd,
    "Slice": _slice,
    "Split": _split,
    "Squeeze": lambda x, axes=None: jnp.squeeze(x, squeezed_axes(x, axes)),
    "Tile": lambda x, repeats: jnp.tile(x, repeats),
    "TopK": _top_k,
    "Transpose": lambda x, *, perm: jnp.transpose(x, perm),
    "Trilu": lambda x, k=None, *, upper: (jnp.triu if upper else jnp.tril)(x, k or 0),
    "Unsqueeze": lambda x, axes: jnp.expand_dims(x, axes),
    "Where": lambda condition, a, b: jnp.where(condition, a, b),
}
