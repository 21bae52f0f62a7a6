"""Pooling over sliding windows, and over whole planes."""

import math
from typing import Any

import numpy as np

from gradcheck.oracle.compiler import NodeInfo
from gradcheck.oracle.ops.indexing import most_hits, scatter
from gradcheck.oracle.ops.reductions import extreme, in_zero_vectors, p_norm
from gradcheck.oracle.ops.shape import agree
from gradcheck.oracle.registry import Choose, Disputed, kernel
from gradcheck.oracle.values import FLOAT64, Array, Ints, ints, reshaped, within_limit
from gradcheck.oracle.windows import WindowGrid, per_axis, sliding

_OVERHANG = "the standard's own test counts what ceil_mode hangs over the pads, and onnxruntime does not"


def _windows(x: Array, node: NodeInfo, disputed: Disputed, geometry: dict[str, Any]) -> WindowGrid:
    return sliding(x.shape[3:], **geometry, disputed=disputed, may_start_in_pad=node.version < 22)


def _in_zero_windows(x: Array, *, p: float, node: NodeInfo, **geometry: Any) -> Array:
    windows = sliding(x.shape[2:], **geometry)
    zero = ~windows.unfold(x != 0, False).any(-2, keepdims=True) & (p > 1)
    return windows.fold(zero.repeat(len(windows.places), -2))


@kernel("AveragePool")
def average_pool(
    x: Array, *, count_include_pad: int = 0, node: NodeInfo, disputed: Disputed, **geometry: Any
) -> Array:
    """What ceil_mode lets a window hang over the pads is not padding. That it counts is the other reading."""
    windows = _windows(x, node, disputed, geometry)
    counts, taps = windows.taps_inside(bool(count_include_pad)), len(windows.places)
    is_whole = count_include_pad and (counts < taps).any() and disputed(_OVERHANG)
    return windows.image(windows.unfold(x, 0).sum(-2) / (taps if is_whole else counts))


@kernel("LpPool", undefined=_in_zero_windows)
def lp_pool(
    x: Array, *, p: float, node: NodeInfo, choose: Choose, disputed: Disputed, **geometry: Any
) -> Array:
    windows = _windows(x, node, disputed, geometry)
    return windows.image(p_norm(windows.unfold(x, 0), p, -2, choose))


@kernel("MaxPool")
def max_pool(
    x: Array, *, storage_order: int = 0, node: NodeInfo, choose: Choose, disputed: Disputed, **geometry: Any
) -> tuple[Array, ...]:
    """The branch is the position of each window's first maximum within its plane, flattened by rows."""
    windows = _windows(x, node, disputed, geometry)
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


@kernel("MaxUnpool", fixed=(1, 2), sizing=(2,), unordered=lambda x, indices, *_: most_hits(indices) > 1)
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
    agree("the batch and channels of x and of output_shape", x.shape[1:3], tuple(shape[:2]))
    return scatter(np.zeros((1, *within_limit(shape))), indices, x, "none", choose)


def _planes(x: Array) -> Array:
    return reshaped(x, *x.shape[1:3], math.prod(x.shape[3:]))


def _like(y: Array, x: Array) -> Array:
    return reshaped(y, *x.shape[1:3], *[1] * (x.ndim - 3))


@kernel("GlobalAveragePool")
def global_average_pool(x: Array) -> Array:
    return _like(_planes(x).sum(-1) / math.prod(x.shape[3:]), x)


@kernel("GlobalLpPool", undefined=lambda x, p: in_zero_vectors(x, range(2, x.ndim)) & (p > 1))
def global_lp_pool(x: Array, *, p: float, choose: Choose) -> Array:
    return _like(p_norm(_planes(x), p, -1, choose), x)


@kernel("GlobalMaxPool")
def global_max_pool(x: Array, *, choose: Choose) -> Array:
    return _like(extreme(True, _planes(x), choose), x)
