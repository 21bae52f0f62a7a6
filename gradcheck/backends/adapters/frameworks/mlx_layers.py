"""MLX's functions for convolutions, pools, resampling, normalisations, losses and attention."""

import math
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
from mlx import nn

from gradcheck.backends.tables.conventions import (
    Windows,
    as_heads,
    causal_bias,
    heads_like,
    resize_scales,
    resized_shape,
    sliding,
    spreading,
)
from gradcheck.backends.tables.rows import Ints, Row, Table, Tensor, require


def _channels_last(x: Tensor) -> Tensor:
    return mx.moveaxis(x, 1, -1)


def _channels_first(y: Tensor, bias: Tensor = None) -> Tensor:
    return mx.moveaxis(y if bias is None else y + bias, -1, 1)


def _conv(x: Tensor, w: Tensor, bias: Tensor = None, *, group: int, **geometry: Any) -> Tensor:
    windows = sliding(x, **geometry)
    pads = windows.before, windows.after
    y = mx.conv_general(
        _channels_last(x), _channels_last(w), windows.strides, pads, windows.dilations, groups=group
    )
    return _channels_first(y, bias)


def _conv_transpose(x: Tensor, w: Tensor, bias: Tensor = None, *, group: int, **geometry: Any) -> Tensor:
    """Its weights are (output channels, kernel..., input channels of a group)."""
    windows, rank = spreading(x, w, **geometry), x.ndim - 2
    require(windows.before == windows.after, "uneven pads")
    weights = mx.flatten(mx.moveaxis(mx.unflatten(w, 0, (group, -1)), 1, -1), 0, 1)
    sizes = windows.strides, windows.before, windows.dilations, windows.overhang
    numbers = [each[0] if rank == 1 else tuple(each) for each in sizes]
    y = getattr(mx, f"conv_transpose{rank}d")(_channels_last(x), weights, *numbers, groups=group)
    return _channels_first(y, bias)


def _pooled(kind: str, x: Tensor, windows: Windows, fill: float) -> Tensor:
    require(max(windows.dilations) == 1, "dilations")
    is_even = windows.before == windows.after and not any(windows.overhang)
    if not is_even:
        x = mx.pad(x, [(0, 0), (0, 0), *windows.reach], constant_values=fill)
    sizes = windows.kernel, windows.strides, windows.before if is_even else [0] * (x.ndim - 2)
    pool = getattr(nn, f"{kind}Pool{x.ndim - 2}d")(*map(tuple, sizes))
    return _channels_first(pool(_channels_last(x)))


def _max_pool(x: Tensor, *, storage_order: int, **geometry: Any) -> Tensor:
    return _pooled("Max", x, sliding(x, **geometry), -math.inf)


def _average_pool(x: Tensor, *, count_include_pad: int, **geometry: Any) -> Tensor:
    windows = sliding(x, **geometry)
    require(not any(windows.overhang), "a window that hangs over the end")
    require(count_include_pad or not any(windows.before + windows.after), "pads that do not count")
    return _pooled("Avg", x, windows, 0)


def _resize(
    x: Tensor,
    roi: object = None,
    scales: Sequence[float] | None = None,
    sizes: Ints | None = None,
    *,
    mode: str,
    coordinate_transformation_mode: str,
    nearest_mode: str,
    axes: Ints | None,
) -> Tensor:
    factors, placing = resize_scales(x, scales, sizes, axes), coordinate_transformation_mode
    require(x.ndim > 2 and factors[:2] == [1, 1], "resizing the first two axes")
    lengths = zip(x.shape[2:], factors[2:], resized_shape(x, factors)[2:], strict=True)
    require(all(int(old * float(factor)) == new for old, factor, new in lengths), "a scale that rounds")
    if mode == "nearest":
        repeats = placing == "half_pixel" and nearest_mode.startswith("round")
        repeats |= (placing, nearest_mode) == ("asymmetric", "floor")
        require(repeats and all(factor.denominator == 1 for factor in factors), "these nearest pixels")
    else:
        require(placing in ("half_pixel", "align_corners"), f"{placing} samples")
    upsample = nn.Upsample(tuple(map(float, factors[2:])), mode, placing == "align_corners")
    return _channels_first(upsample(_channels_last(x)))


def _trailing_norm(function: Row, count: int) -> Row:
    """`function` takes `count` weights, and normalises one axis."""

    def row(x: Tensor, *affine: Tensor, axis: int, epsilon: float, stash_type: int) -> Tensor:
        require(all(weight.dtype == x.dtype for weight in affine), "mixed types")
        weights = [mx.flatten(mx.broadcast_to(weight, x.shape[axis:])) for weight in affine]
        absent = [None] * (count - len(weights))
        return function(mx.flatten(x, axis), *weights, *absent, epsilon).reshape(x.shape)

    return row


def _through(layer: Any, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    """A layer that takes (batch, positions, channels)."""
    layer.weight, layer.bias = scale, bias
    positions = x.reshape(*x.shape[:2], math.prod(x.shape[2:]))
    return _channels_first(layer(_channels_last(positions))).reshape(x.shape)


def _group_norm(
    x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float, num_groups: int, stash_type: int = 1
) -> Tensor:
    return _through(nn.GroupNorm(num_groups, x.shape[1], epsilon, pytorch_compatible=True), x, scale, bias)


def _instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float) -> Tensor:
    return _through(nn.InstanceNorm(x.shape[1], epsilon, affine=True), x, scale, bias)


def _batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    var: Tensor,
    *,
    epsilon: float,
    momentum: float,
    training_mode: int,
) -> Tensor:
    require(scale.dtype == mean.dtype == x.dtype, "mixed types")
    layer = nn.BatchNorm(x.shape[1], epsilon)
    layer.running_mean, layer.running_var = mean, var
    return _through(layer.train(bool(training_mode)), x, scale, bias)


def _loss(function: Row) -> Row:
    return lambda x, target, *, reduction: function(_channels_last(x), target, reduction=reduction)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor = None,
    past_key: Tensor = None,
    past_value: Tensor = None,
    *,
    is_causal: int,
    kv_num_heads: int | None = None,
    q_num_heads: int | None = None,
    scale: float | None = None,
) -> Tensor:
    q, k, v = as_heads(query, q_num_heads), as_heads(key, kv_num_heads), as_heads(value, kv_num_heads)
    if past_key is not None:
        k, v = mx.concatenate([past_key, k], 2), mx.concatenate([past_value, v], 2)
    require(mask is None or mask.shape[-1:] == k.shape[2:3], "a mask that is shorter than the keys")
    if is_causal:  # Its own causal mask is aligned with the last key.
        past = 0 if past_key is None else past_key.shape[2]
        bias = mx.array(causal_bias(q.shape[2], k.shape[2], past), q.dtype)
        if mask is not None:
            bias = mx.where(mask, bias, -math.inf) if mask.dtype == mx.bool_ else mask + bias
        mask = bias
    if mask is not None:
        seen = mask if mask.dtype == mx.bool_ else mask > -math.inf
        require(mx.all(mx.any(seen, -1)).item(), "a query that sees no key")
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    return heads_like(mx.fast.scaled_dot_product_attention(q, k, v, scale=scale, mask=mask), query), k, v


MLX_LAYERS: Table = {
    "Attention": _attention,
    "AveragePool": _average_pool,
    "BatchNormalization": _batch_norm,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "GroupNormalization": _group_norm,
    "InstanceNormalization": _instance_norm,
    "LayerNormalization": _trailing_norm(mx.fast.layer_norm, 2),
    "MaxPool": _max_pool,
    "NegativeLogLikelihoodLoss": _loss(nn.losses.nll_loss),
    "RMSNormalization": _trailing_norm(mx.fast.rms_norm, 1),
    "Resize": _resize,
    "SoftmaxCrossEntropyLoss": _loss(nn.losses.cross_entropy),
}
