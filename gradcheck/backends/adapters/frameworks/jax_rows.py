"""JAX's own function for each operator, in one section for each family."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import jax
import numpy as np
from jax import lax, nn
from jax import numpy as jnp
from onnx import helper

from gradcheck.backends.tables.conventions import (
    Windows,
    as_heads,
    batch_indices,
    causal_bias,
    element_indices,
    flattened,
    heads_like,
    over_planes,
    pad_widths,
    reduction,
    require_exact_nearest,
    reshaped,
    resize_scales,
    resized_shape,
    slice_ranges,
    sliding,
    split_sizes,
    spreading,
    squeezed_axes,
)
from gradcheck.backends.tables.rows import Ints, Row, Table, Tensor, binary, require, unary


def _norm(p: float) -> Row:
    return lambda x, axes: jnp.linalg.vector_norm(x, axis=axes, ord=p)


def _by_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (x.ndim - 2))


# Activations


def _swish(x: Tensor, *, alpha: float) -> Tensor:
    require(alpha, "an alpha of 0")
    return nn.silu(x) if alpha == 1 else nn.silu(alpha * x) / alpha


def _gelu(x: Tensor, *, approximate: str) -> Tensor:
    return nn.gelu(x, approximate == "tanh")


ACTIVATIONS: Table = {
    "Celu": lambda x, *, alpha: nn.celu(x, alpha),
    "Clip": lambda x, min=None, max=None: jnp.clip(x, min, max),
    "Elu": lambda x, *, alpha: nn.elu(x, alpha),
    "GeGLU": lambda a, b, *, approximate: _gelu(a, approximate=approximate) * b,
    "Gelu": _gelu,
    # nn.hard_sigmoid is relu6(x + 3) / 6.
    "HardSigmoid": lambda x, *, alpha, beta: nn.hard_sigmoid(6 * (alpha * x + beta) - 3),
    "HardSwish": unary(nn.hard_swish),
    "LeakyRelu": lambda x, *, alpha: nn.leaky_relu(x, alpha),
    "LogSoftmax": lambda x, *, axis: nn.log_softmax(x, axis),
    "Mish": unary(nn.mish),
    "PRelu": binary(nn.leaky_relu),
    "Relu": unary(nn.relu),
    # nn.selu has float64's constants, and ONNX's attributes are float32.
    "Selu": lambda x, *, alpha, gamma: gamma * nn.elu(x, alpha),
    "Sigmoid": unary(nn.sigmoid),
    "Softmax": lambda x, *, axis: nn.softmax(x, axis),
    "Softplus": unary(nn.softplus),
    "Softsign": unary(nn.soft_sign),
    "SwiGLU": lambda a, b, *, alpha: _swish(a, alpha=alpha) * b,
    "Swish": _swish,
}


# Attention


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
        *(heads.swapaxes(1, 2) for heads in (q, k, v)), jnp.where(blind, 0, bias), scale=scale
    )
    return heads_like(jnp.where(blind, 0, y.swapaxes(1, 2)), query), k, v


ATTENTION: Table = {
    "Attention": _attention,
}


# Convolutions


def _conv(x: Tensor, w: Tensor, bias: Tensor = None, *, group: int, **geometry: Any) -> Tensor:
    windows = sliding(x, **geometry)
    y = lax.conv_general_dilated(
        x, w, windows.strides, windows.reach, None, windows.dilations, feature_group_count=group
    )
    return y if bias is None else y + _by_channel(bias, y)


def _conv_transpose(x: Tensor, w: Tensor, bias: Tensor = None, *, group: int, **geometry: Any) -> Tensor:
    windows, axes = spreading(x, w, **geometry), "XYZ"[: x.ndim - 2]
    spans = [(size - 1) * dilation for size, dilation in zip(windows.kernel, windows.dilations, strict=True)]
    pads = [
        (n - a, n - b + more)
        for n, a, b, more in zip(spans, windows.before, windows.after, windows.overhang, strict=True)
    ]
    layout = f"NC{axes}", f"OI{axes}", f"NC{axes}"
    pairs = zip(jnp.split(x, group, 1), jnp.split(w, group), strict=True)
    y = jnp.concatenate(
        [lax.conv_transpose(*pair, windows.strides, pads, windows.dilations, layout, True) for pair in pairs],
        1,
    )
    return y if bias is None else y + _by_channel(bias, y)


CONVOLUTIONS: Table = {
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
}


# Elementwise


ELEMENTWISE: Table = {
    "Abs": unary(jnp.abs),
    "Acos": unary(jnp.acos),
    "Acosh": unary(jnp.acosh),
    "Add": binary(jnp.add),
    "And": binary(jnp.logical_and),
    "Asin": unary(jnp.asin),
    "Asinh": unary(jnp.asinh),
    "Atan": unary(jnp.atan),
    "Atanh": unary(jnp.atanh),
    "Ceil": unary(jnp.ceil),
    "Cos": unary(jnp.cos),
    "Cosh": unary(jnp.cosh),
    "Div": lambda a, b: lax.div(*jnp.broadcast_arrays(a, b)),
    "Equal": binary(jnp.equal),
    "Erf": unary(jax.scipy.special.erf),
    "Exp": unary(jnp.exp),
    "Expm1": unary(jnp.expm1),
    "Floor": unary(jnp.floor),
    "Greater": binary(jnp.greater),
    "GreaterOrEqual": binary(jnp.greater_equal),
    "Less": binary(jnp.less),
    "LessOrEqual": binary(jnp.less_equal),
    "Log": unary(jnp.log),
    "Log1p": unary(jnp.log1p),
    "Max": lambda *xs: reduce(jnp.maximum, xs),
    "Mean": lambda *xs: jnp.stack(jnp.broadcast_arrays(*xs)).mean(0),
    "Min": lambda *xs: reduce(jnp.minimum, xs),
    "Mod": lambda a, b, *, fmod: jnp.fmod(a, b) if fmod else jnp.remainder(a, b),
    "Mul": binary(jnp.multiply),
    "Neg": unary(jnp.negative),
    "Not": unary(jnp.logical_not),
    "Or": binary(jnp.logical_or),
    "Pow": lambda x, y: jnp.power(x, y).astype(x.dtype),
    "Reciprocal": unary(jnp.reciprocal),
    "Round": unary(jnp.round),
    "Sign": unary(jnp.sign),
    "Sin": unary(jnp.sin),
    "Sinh": unary(jnp.sinh),
    "Sqrt": unary(jnp.sqrt),
    "Sub": binary(jnp.subtract),
    "Sum": lambda *xs: reduce(jnp.add, xs),
    "Tan": unary(jnp.tan),
    "Tanh": unary(jnp.tanh),
    "Where": lambda condition, a, b: jnp.where(condition, a, b),
}


# Indexing


_UPDATES = {"none": "set", "add": "add", "mul": "multiply", "max": "max", "min": "min"}


def _gather_elements(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    kept = [
        slice(None) if index == axis % x.ndim else slice(size) for index, size in enumerate(indices.shape)
    ]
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
    return [
        jnp.moveaxis(result, -1, axis)
        for result in (values if largest else -values, indices.astype(np.int64))
    ]


INDEXING: Table = {
    "Compress": lambda x, kept, *, axis=None: jnp.compress(np.array(kept), x, axis, size=sum(kept)),
    "Gather": lambda x, indices, *, axis: jnp.take(x, indices, axis),
    "GatherElements": _gather_elements,
    "GatherND": lambda x, indices, *, batch_dims=0: x[batch_indices(indices, batch_dims)],
    "ScatterElements": _scatter,
    "ScatterND": _scatter_nd,
    "TopK": _top_k,
}


# Linalg


def _gemm(
    a: Tensor, b: Tensor, c: Tensor = None, *, alpha: float, beta: float, transA: int, transB: int
) -> Tensor:
    y = alpha * jnp.matmul(a.mT if transA else a, b.mT if transB else b)
    return y if c is None else y + beta * c


LINALG: Table = {
    "Det": unary(jnp.linalg.det),
    "Einsum": lambda *xs, equation: jnp.einsum(equation.replace(" ", ""), *xs),
    "Gemm": _gemm,
    "MatMul": binary(jnp.matmul),
}


# Normalization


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


NORMALIZATION: Table = {
    "GroupNormalization": _group_norm,
    "InstanceNormalization": _group_norm,
    "LayerNormalization": _layer_norm,
}


# Pools


def _pooled(x: Tensor, start: float, join: Row, windows: Windows, pads: list[tuple[int, int]]) -> Tensor:
    kernel, strides, dilations = (
        (1, 1, *sizes) for sizes in (windows.kernel, windows.strides, windows.dilations)
    )
    initial = np.array(start, x.dtype)
    return lax.reduce_window(x, initial, join, kernel, strides, [(0, 0), (0, 0), *pads], None, dilations)


def _max_pool(x: Tensor, *, storage_order: int = 0, **geometry: Any) -> Tensor:
    windows = sliding(x, **geometry)
    return _pooled(x, -np.inf, lax.max, windows, windows.reach)


def _average_pool(x: Tensor, *, count_include_pad: int = 0, **geometry: Any) -> Tensor:
    windows = sliding(x, **geometry)
    pads = [(0, 0), (0, 0), *zip(windows.before, windows.after, strict=True)]
    counted = jnp.pad(jnp.ones_like(x[:1, :1]), pads, constant_values=count_include_pad)
    counts = _pooled(counted, 0, lax.add, windows, [(0, more) for more in windows.overhang])
    return _pooled(x, 0, lax.add, windows, windows.reach) / counts


POOLS: Table = {
    "AveragePool": _average_pool,
    "GlobalAveragePool": lambda x: over_planes(jnp.mean, x),
    "GlobalLpPool": lambda x, *, p: over_planes(_norm(p), x),
    "GlobalMaxPool": lambda x: over_planes(jnp.max, x),
    "MaxPool": _max_pool,
}


# Reductions


def _cumulative(function: Row) -> Row:
    def row(x: Tensor, axis: int, *, exclusive: int, reverse: int) -> Tensor:
        y = function(jnp.flip(x, axis) if reverse else x, axis=axis, include_initial=bool(exclusive))
        y = lax.slice_in_dim(y, 0, x.shape[axis], axis=axis)
        return jnp.flip(y, axis) if reverse else y

    return row


REDUCTIONS: Table = {
    "CumProd": _cumulative(jnp.cumulative_prod),
    "CumSum": _cumulative(jnp.cumulative_sum),
    "LogCumSumExp": lambda x, *, axis: lax.cumlogsumexp(x, axis % x.ndim),
    "ReduceL1": reduction(_norm(1)),
    "ReduceL2": reduction(_norm(2)),
    "ReduceLogSum": reduction(lambda x, axes: jnp.log(x.sum(axes))),
    "ReduceLogSumExp": reduction(nn.logsumexp),
    "ReduceMax": reduction(lambda x, axes: jnp.max(x, axes, initial=None if x.size else -np.inf)),
    "ReduceMean": reduction(jnp.mean),
    "ReduceMin": reduction(lambda x, axes: jnp.min(x, axes, initial=None if x.size else np.inf)),
    "ReduceProd": reduction(jnp.prod),
    "ReduceSum": reduction(jnp.sum),
    "ReduceSumSquare": reduction(lambda x, axes: jnp.square(x).sum(axes)),
}


# Resampling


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


RESAMPLING: Table = {
    "Resize": _resize,
}


# Shape


def _pad(x: Tensor, pads: Ints, value: Tensor = None, axes: Ints | None = None, *, mode: str) -> Tensor:
    x, widths = pad_widths(x, pads, axes)
    if mode != "constant" or value is None:
        return jnp.pad(x, widths, mode)
    return jnp.pad(x, widths, constant_values=jnp.reshape(value, ()))


def _slice(
    x: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
) -> Tensor:
    ranges = slice_ranges(x, starts, ends, axes, steps)
    return x[tuple(slice(span.start, None if span.stop < 0 else span.stop, span.step) for span in ranges)]


def _split(x: Tensor, split: Ints | None = None, *, axis: int, num_outputs: int | None) -> Tensor:
    return lax.split(x, split_sizes(x.shape[axis], split, num_outputs), axis % x.ndim)


SHAPE: Table = {
    "Cast": lambda x, *, to: x.astype(helper.tensor_dtype_to_np_dtype(to)),
    "CastLike": lambda x, like: x.astype(like.dtype),
    "Concat": lambda *xs, axis: jnp.concatenate(xs, axis),
    "Expand": lambda x, shape: jnp.broadcast_to(x, np.broadcast_shapes(x.shape, shape)),
    "Flatten": flattened,
    "Identity": unary(jnp.copy),
    "Pad": _pad,
    "Reshape": reshaped,
    "Slice": _slice,
    "Split": _split,
    "Squeeze": lambda x, axes=None: jnp.squeeze(x, squeezed_axes(x, axes)),
    "Tile": lambda x, repeats: jnp.tile(x, repeats),
    "Transpose": lambda x, *, perm: jnp.transpose(x, perm),
    "Trilu": lambda x, k=None, *, upper: (jnp.triu if upper else jnp.tril)(x, k or 0),
    "Unsqueeze": lambda x, axes: jnp.expand_dims(x, axes),
}


# Signal


def _dft(
    x: Tensor, length: int | None = None, axis: int | None = None, *, inverse: int, onesided: int
) -> Tensor:
    require(x.dtype.itemsize > 2, "16-bit floats")
    function = [[jnp.fft.fft, jnp.fft.rfft], [jnp.fft.ifft, jnp.fft.irfft]][inverse][onesided]
    signal = x[..., 0] if x.shape[-1] == 1 else lax.complex(x[..., 0], x[..., 1])
    y = function(signal, length, (-2 if axis is None else axis) % x.ndim)
    return jnp.stack([y.real, y.imag], -1) if jnp.iscomplexobj(y) else y[..., None]


SIGNAL: Table = {
    "DFT": _dft,
}


ROWS: Table = {
    **ACTIVATIONS,
    **ATTENTION,
    **CONVOLUTIONS,
    **ELEMENTWISE,
    **INDEXING,
    **LINALG,
    **NORMALIZATION,
    **POOLS,
    **REDUCTIONS,
    **RESAMPLING,
    **SHAPE,
    **SIGNAL,
}
