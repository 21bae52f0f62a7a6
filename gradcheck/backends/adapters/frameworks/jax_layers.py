"""JAX's functions for convolutions, pools, resampling, normalisations and attention."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax, nn
from jax import numpy as jnp

from gradcheck.backends.tables.conventions import (
    Windows,
    as_heads,
    causal_bias,
    heads_like,
    require_exact_nearest,
    resize_scales,
    resized_shape,
    sliding,
    spreading,
)
from gradcheck.backends.tables.rows import Ints, Row, Table, Tensor, require


def _by_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (x.ndim - 2))


def _conv(x: Tensor, w: Tensor, bias: Tensor = None, *, group: int, **geometry: Any) -> Tensor:
    it = sliding(x, **geometry)
    y = lax.conv_general_dilated(x, w, it.strides, it.reach, None, it.dilations, feature_group_count=group)
    return y if bias is None else y + _by_channel(bias, y)


def _conv_transpose(x: Tensor, w: Tensor, bias: Tensor = None, *, group: int, **geometry: Any) -> Tensor:
    it, axes = spreading(x, w, **geometry), "XYZ"[: x.ndim - 2]
    spans = [(size - 1) * dilation for size, dilation in zip(it.kernel, it.dilations, strict=True)]
    pads = [
        (n - a, n - b + more) for n, a, b, more in zip(spans, it.before, it.after, it.overhang, strict=True)
    ]
    layout = f"NC{axes}", f"OI{axes}", f"NC{axes}"
    pairs = zip(jnp.split(x, group, 1), jnp.split(w, group), strict=True)
    y = jnp.concatenate(
        [lax.conv_transpose(*pair, it.strides, pads, it.dilations, layout, True) for pair in pairs], 1
    )
    return y if bias is None else y + _by_channel(bias, y)


def _pooled(x: Tensor, start: float, join: Row, it: Windows, pads: list[tuple[int, int]]) -> Tensor:
    kernel, strides, dilations = ((1, 1, *sizes) for sizes in (it.kernel, it.strides, it.dilations))
    initial = np.array(start, x.dtype)
    return lax.reduce_window(x, initial, join, kernel, strides, [(0, 0), (0, 0), *pads], None, dilations)


def _max_pool(x: Tensor, *, storage_order: int = 0, **geometry: Any) -> Tensor:
    it = sliding(x, **geometry)
    return _pooled(x, -np.inf, lax.max, it, it.reach)


def _average_pool(x: Tensor, *, count_include_pad: int = 0, **geometry: Any) -> Tensor:
    it = sliding(x, **geometry)
    pads = [(0, 0), (0, 0), *zip(it.before, it.after, strict=True)]
    counted = jnp.pad(jnp.ones_like(x[:1, :1]), pads, constant_values=count_include_pad)
    counts = _pooled(counted, 0, lax.add, it, [(0, more) for more in it.overhang])
    return _pooled(x, 0, lax.add, it, it.reach) / counts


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
    shape = resized_shape(x, resize_scales(x, scales, sizes, axes))
    require(
        coordinate_transformation_mode in ("half_pixel", "half_pixel_symmetric"),
        f"{coordinate_transformation_mode} samples",
    )
    if mode == "nearest":
        require(nearest_mode == "round_prefer_ceil", nearest_mode)
        require_exact_nearest(x, shape, 0.5)
    else:
        require(exclude_outside or (mode == "linear" and not antialias), "this exclude_outside")
        require(mode == "linear" or cubic_coeff_a == -0.5, "this cubic_coeff_a")
    return jax.image.resize(x, shape, mode, bool(antialias))


def _standardized(x: Tensor, first: int, epsilon: float) -> Tensor:
    """Its own variance is mean(x²) - mean(x)², which it documents as the faster and less accurate way."""
    axes = tuple(range(first % x.ndim, x.ndim))
    return nn.standardize(x, axes, variance=jnp.var(x, axes, keepdims=True), epsilon=epsilon)


def _layer_norm(
    x: Tensor, scale: Tensor, bias: Tensor = None, *, axis: int, epsilon: float, stash_type: int
) -> Tensor:
    y = _standardized(x, axis, epsilon) * scale
    return y if bias is None else y + bias


def _group_norm(
    x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float, num_groups: int = 0, stash_type: int = 1
) -> Tensor:
    """Without groups it is InstanceNormalization."""
    groups = num_groups or x.shape[1]
    y = _standardized(x.reshape(len(x), groups, math.prod(x.shape[1:]) // groups), 2, epsilon).reshape(
        x.shape
    )
    return y * _by_channel(scale, x) + _by_channel(bias, x)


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
    require(query.dtype != np.float64, "float64, since its softmax is in float32")
    q, k, v = as_heads(query, q_num_heads), as_heads(key, kv_num_heads), as_heads(value, kv_num_heads)
    if past_key is not None:
        k, v = jnp.concatenate([past_key, k], 2), jnp.concatenate([past_value, v], 2)
    require(mask is None or mask.shape[-1:] == k.shape[2:3], "a mask that is shorter than the keys")
    bias = jnp.zeros((1, 1, q.shape[2], k.shape[2]), q.dtype)
    if is_causal:
        bias += causal_bias(q.shape[2], k.shape[2], 0 if past_key is None else past_key.shape[2]).astype(
            q.dtype
        )
    if mask is not None:
        bias = jnp.where(mask, bias, -np.inf) if mask.dtype == bool else bias + mask
    blind = jnp.isneginf(bias).all(-1, keepdims=True)  # ONNX gives such a query zeros.
    y = nn.dot_product_attention(
        *(it.swapaxes(1, 2) for it in (q, k, v)), jnp.where(blind, 0, bias), scale=scale
    )
    return heads_like(jnp.where(blind, 0, y.swapaxes(1, 2)), query), k, v


JAX_LAYERS: Table = {
    "Attention": _attention,
    "AveragePool": _average_pool,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "GroupNormalization": _group_norm,
    "InstanceNormalization": _group_norm,
    "LayerNormalization": _layer_norm,
    "MaxPool": _max_pool,
    "Resize": _resize,
}
