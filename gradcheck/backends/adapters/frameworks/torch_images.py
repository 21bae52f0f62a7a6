"""PyTorch's functions for convolutions, pools and resampling."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional

from gradcheck.backends.adapters.frameworks.torch_shapes import padded
from gradcheck.backends.tables.conventions import (
    Windows,
    require_exact_nearest,
    resize_scales,
    resized_shape,
    sliding,
    spreading,
)
from gradcheck.backends.tables.rows import Ints, Row, Table, Tensor, require

# By ONNX's placing of the samples and its rounding: the mode, and where in a pixel it samples.
_NEAREST_MODES = {
    ("asymmetric", "floor"): ("nearest", 0.0),
    ("half_pixel", "round_prefer_ceil"): ("nearest-exact", 0.5),
}


def _of_rank(name: str, x: Tensor) -> Row:
    require(3 <= x.ndim <= 5, f"{x.ndim - 2} spatial axes")
    return getattr(functional, f"{name}{x.ndim - 2}d")


def _conv(x: Tensor, w: Tensor, bias: Tensor = None, *, group: int, **geometry: Any) -> Tensor:
    it = sliding(x, **geometry)
    x, pads = (x, it.before) if it.before == it.after else (padded(x, it.reach), 0)
    return _of_rank("conv", x)(x, w, bias, it.strides, pads, it.dilations, group)


def _conv_transpose(x: Tensor, w: Tensor, bias: Tensor = None, *, group: int, **geometry: Any) -> Tensor:
    it = spreading(x, w, **geometry)
    shared = list(map(min, it.before, it.after))
    y = _of_rank("conv_transpose", x)(x, w, bias, it.strides, shared, it.overhang, group, it.dilations)
    rest = [(both - a, both - b) for both, a, b in zip(shared, it.before, it.after, strict=True)]
    return y if it.before == it.after else padded(y, rest)


def _takes_pads(it: Windows) -> bool:
    return it.before == it.after and all(
        2 * pad <= size for pad, size in zip(it.before, it.kernel, strict=True)
    )


def _max_pool(x: Tensor, *, storage_order: int = 0, **geometry: Any) -> Tensor:
    it, pool = sliding(x, **geometry), _of_rank("max_pool", x)
    if not _takes_pads(it):
        return pool(padded(x, it.reach, -math.inf), it.kernel, it.strides, 0, it.dilations)
    return pool(x, it.kernel, it.strides, it.before, it.dilations, any(it.overhang))


def _average_pool(x: Tensor, *, count_include_pad: int = 0, **geometry: Any) -> Tensor:
    it, pool = sliding(x, **geometry), _of_rank("avg_pool", x)
    require(max(it.dilations) == 1, "dilations")
    if _takes_pads(it):
        return pool(x, it.kernel, it.strides, it.before, any(it.overhang), bool(count_include_pad))
    require(count_include_pad and not any(it.overhang), "these pads")
    return pool(padded(x, it.reach), it.kernel, it.strides)


def _lp_pool(x: Tensor, *, p: int, **geometry: Any) -> Tensor:
    """lp_pool takes no absolute values, and its ceil_mode scales up a window that is cut short."""
    it = sliding(x, **geometry)
    require(max(it.dilations) == 1, "dilations")
    kernel, strides = (sizes[0] if x.ndim == 3 else tuple(sizes) for sizes in (it.kernel, it.strides))
    return _of_rank("lp_pool", x)(padded(x.abs() if p % 2 else x, it.reach), p, kernel, strides)


def _max_unpool(
    x: Tensor,
    at: Tensor,
    output_shape: Ints | None = None,
    *,
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    """ONNX's indices count through the whole tensor, so that is one plane here."""
    rank = len(kernel_shape)
    lengths = zip(x.shape[2:], strides or [1] * rank, kernel_shape, strict=True)
    sizes = [(n - 1) * stride + k - sum(pads[axis::rank]) for axis, (n, stride, k) in enumerate(lengths)]
    shape = output_shape or [*x.shape[:2], *sizes]
    y = torch.ops.aten.max_unpool2d(x.reshape(1, 1, 1, -1), at.reshape(1, 1, 1, -1), [1, math.prod(shape)])
    return y.reshape(shape)


def _col2im(
    x: Tensor,
    image_shape: Ints,
    block_shape: Ints,
    *,
    dilations: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Tensor:
    require(len(image_shape) == 2 and pads[:2] == pads[2:], "uneven pads, or other than two axes")
    return functional.fold(x, image_shape, block_shape, dilations or 1, pads[:2] or 0, strides or 1)


def _resize(
    x: Tensor,
    roi: object = None,
    scales: Sequence[float] | None = None,
    sizes: Ints | None = None,
    *,
    mode: str,
    coordinate_transformation_mode: str,
    nearest_mode: str,
    cubic_coeff_a: float,
    exclude_outside: int,
    antialias: int = 0,
    axes: Ints | None = None,
) -> Tensor:
    factors, placing = resize_scales(x, scales, sizes, axes), coordinate_transformation_mode
    require(x.ndim > 2 and factors[:2] == [1, 1], "resizing the first two axes")
    lengths = [(size, size * it) for size, it in zip(x.shape[2:], factors[2:], strict=True)]
    if placing == "pytorch_half_pixel" and min(new for _, new in lengths) >= 2:
        placing = "half_pixel"
    # Given a scale, it places the samples by that and not by the ratio, unless the length stays.
    by_scale = placing == "half_pixel" and all(new == old or int(new) != old for old, new in lengths)
    target: dict[str, Any] = {"scale_factor": [float(it) for it in factors[2:]]}
    if sizes or mode == "nearest" or not by_scale:
        shape = resized_shape(x, factors)
        target, placing = {"size": shape[2:]}, placing.removesuffix("_symmetric")
    if mode == "nearest":
        require((placing, nearest_mode) in _NEAREST_MODES, f"{placing} samples with {nearest_mode}")
        name, offset = _NEAREST_MODES[placing, nearest_mode]
        require_exact_nearest(x, shape, offset)
        return functional.interpolate(x, **target, mode=name)
    corners = placing == "align_corners"
    require(placing == "half_pixel" or (corners and not antialias), f"{placing} samples")
    require(exclude_outside == antialias or (mode == "linear" and not antialias), "this exclude_outside")
    require(mode == "linear" or cubic_coeff_a == (-0.5 if antialias else -0.75), "this cubic_coeff_a")
    name = "bicubic" if mode == "cubic" else ("linear", "bilinear", "trilinear")[x.ndim - 3]
    return functional.interpolate(x, **target, mode=name, align_corners=corners, antialias=bool(antialias))


def _grid_sample(x: Tensor, grid: Tensor, *, align_corners: int, mode: str, padding_mode: str) -> Tensor:
    name = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    return functional.grid_sample(x, grid, name, padding_mode, bool(align_corners))


def _affine_grid(theta: Tensor, sizes: Ints, *, align_corners: int) -> Tensor:
    require(not align_corners or min(sizes[2:]) > 1, "aligned corners on an axis of length 1")
    return functional.affine_grid(theta, sizes, bool(align_corners))


TORCH_IMAGES: Table = {
    "AffineGrid": _affine_grid,
    "AveragePool": _average_pool,
    "Col2Im": _col2im,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "GlobalAveragePool": lambda x: _of_rank("adaptive_avg_pool", x)(x, 1),
    "GlobalMaxPool": lambda x: _of_rank("adaptive_max_pool", x)(x, 1),
    "GridSample": _grid_sample,
    "LpPool": _lp_pool,
    "MaxPool": _max_pool,
    "MaxUnpool": _max_unpool,
    "Resize": _resize,
}
