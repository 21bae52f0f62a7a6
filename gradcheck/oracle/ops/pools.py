"""Pooling over sliding windows, and over whole planes."""

import math
from typing import Any

import numpy as np

from gradcheck.oracle.compiler import NodeInfo
from gradcheck.oracle.ops.indexing import most_hits, scatter
from gradcheck.oracle.ops.reductions import extreme, p_norm
from gradcheck.oracle.registry import Choose, kernel
from gradcheck.oracle.values import FLOAT64, Array, Ints, ints, reshaped, within_limit
from gradcheck.oracle.windows import per_axis, sliding


@kernel("AveragePool")
def average_pool(x: Array, *, count_include_pad: int = 0, **geometry: Any) -> Array:
    """What ceil_mode lets a window hang over the pads is not padding, and never counts."""
    windows = sliding(x.shape[3:], **geometry)
    return windows.image(windows.unfold(x, 0).sum(-2) / windows.taps_inside(bool(count_include_pad)))


@kernel("LpPool")
def lp_pool(x: Array, *, p: float, choose: Choose, **geometry: Any) -> Array:
    windows = sliding(x.shape[3:], **geometry)
    return windows.image(p_norm(windows.unfold(x, 0), p, -2, choose))


@kernel("MaxPool")
def max_pool(
    x: Array, *, storage_order: int = 0, node: NodeInfo, choose: Choose, **geometry: Any
) -> tuple[Array, ...]:
    """The branch is the position of each window's first maximum within its plane, flattened by rows."""
    windows = sliding(x.shape[3:], **geometry)
    every, area = np.arange(windows.places.shape[1]), math.prod(windows.sizes)
    lowest = -np.inf if x.dtype == FLOAT64 else np.iinfo(x.dtype).min
    place = windows.places[windows.unfold(x, lowest).argmax(-2), every]
    first_inside = windows.places[(windows.places >= 0).argmax(0), every]
    place = choose(windows.image(np.where(place < 0, first_inside, place)))
    planes = np.arange(math.prod(x.shape[:3])).reshape(x.shape[:3] + (1,) * len(windows.axes)) * area
    y = np.where(place < 0, lowest, x.take(planes + place))
    if not node.wants(1):
        return (y,)
    if storage_order:
        place = np.arange(area).reshape(windows.sizes[::-1]).T.take(place)
    return y, (planes[:1] + place).astype(np.int64)


@kernel("MaxUnpool", fixed=(1, 2), unordered=lambda x, indices, *_: most_hits(indices) > 1)
def max_unpool(
    x: Array,
    indices: Array,
    output_shape: Array | None = None,
    *,
    kernel_shape: Ints,
    pads: Ints | None = None,
    strides: Ints | None = None,
    choose: Choose,
) -> Array:
    rank = len(kernel_shape)
    strides, pads = per_axis(strides, rank), per_axis(pads, 2 * rank, 0)
    sizes = [
        (n - 1) * strides[i] + kernel_shape[i] - pads[i] - pads[rank + i] for i, n in enumerate(x.shape[3:])
    ]
    shape = [*x.shape[1:3], *sizes] if output_shape is None else ints(output_shape)
    return scatter(np.zeros((1, *within_limit(shape))), indices, x, "none", choose)


def _planes(x: Array) -> Array:
    return reshaped(x, *x.shape[1:3], math.prod(x.shape[3:]))


def _like(y: Array, x: Array) -> Array:
    return reshaped(y, *x.shape[1:3], *[1] * (x.ndim - 3))


@kernel("GlobalAveragePool")
def global_average_pool(x: Array) -> Array:
    return _like(_planes(x).sum(-1) / math.prod(x.shape[3:]), x)


@kernel("GlobalLpPool")
def global_lp_pool(x: Array, *, p: float, choose: Choose) -> Array:
    return _like(p_norm(_planes(x), p, -1, choose), x)


@kernel("GlobalMaxPool")
def global_max_pool(x: Array, *, choose: Choose) -> Array:
    return _like(extreme(True, _planes(x), choose), x)
