"""MLX's own function for each operator, in one section for each family."""

import math
from collections.abc import Sequence
from functools import reduce
from itertools import accumulate
from typing import Any

import mlx.core as mx
import numpy as np
from mlx import nn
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
    reshaped,
    resize_scales,
    resized_shape,
    slice_ranges,
    sliding,
    split_sizes,
    spreading,
    squeezed_axes,
)
from gradcheck.backends.tables.rows import Ints, Row, Table, Tensor, require


def _norm(p: float) -> Row:
    def norm(x: Tensor, axes: Ints) -> Tensor:
        if len(axes) > 1:  # Over two axes it would be a matrix norm.
            kept = [axis for axis in range(x.ndim) if axis not in axes]
            x, axes = mx.flatten(mx.transpose(x, [*kept, *axes]), len(kept)), [-1]
        return mx.linalg.norm(x, p, axes[0])

    return norm


def _channels_last(x: Tensor) -> Tensor:
    return mx.moveaxis(x, 1, -1)


def _channels_first(y: Tensor, bias: Tensor = None) -> Tensor:
    return mx.moveaxis(y if bias is None else y + bias, -1, 1)


# Activations


def _leaky_relu(x: Tensor, *, alpha: float) -> Tensor:
    require(alpha <= 1, "a slope above 1")
    return nn.leaky_relu(x, alpha)


def _shrink(x: Tensor, *, bias: float, lambd: float) -> Tensor:
    require(bias in (0, lambd) and lambd >= 0, "a bias other than 0 or lambd")
    return nn.softshrink(x, lambd) if bias else nn.hard_shrink(x, lambd)


def _swish(x: Tensor, *, alpha: float) -> Tensor:
    require(alpha, "an alpha of 0")
    return nn.silu(x) if alpha == 1 else nn.silu(alpha * x) / alpha


def _gelu(x: Tensor, *, approximate: str) -> Tensor:
    return nn.gelu_approx(x) if approximate == "tanh" else nn.gelu(x)


ACTIVATIONS: Table = {
    "Celu": nn.celu,
    "Clip": lambda x, low=None, high=None: x if low is None and high is None else mx.clip(x, low, high),
    "Elu": nn.elu,
    "GeGLU": lambda a, b, *, approximate: _gelu(a, approximate=approximate) * b,
    "Gelu": _gelu,
    "HardSigmoid": lambda x, *, alpha, beta: nn.hard_tanh(alpha * x + beta, 0.0, 1.0),
    "HardSwish": nn.hardswish,
    "LeakyRelu": _leaky_relu,
    "LogSoftmax": nn.log_softmax,
    "Mish": nn.mish,
    "PRelu": lambda x, slope: nn.prelu(x, slope),
    "Relu": nn.relu,
    # nn.selu has constants of five digits.
    "Selu": lambda x, *, alpha, gamma: gamma * nn.elu(x, alpha),
    "Shrink": _shrink,
    "Sigmoid": mx.sigmoid,
    "Softmax": lambda x, *, axis: mx.softmax(x, axis),
    "Softplus": nn.softplus,
    "Softsign": nn.softsign,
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


ATTENTION: Table = {
    "Attention": _attention,
}


# Convolutions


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


CONVOLUTIONS: Table = {
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
}


# Elementwise


def _divide(a: Tensor, b: Tensor) -> Tensor:
    require(mx.issubdtype(a.dtype, mx.floating), "integers")
    return mx.divide(a, b)


def _mod(a: Tensor, b: Tensor, *, fmod: int) -> Tensor:
    return mx.sign(a) * mx.remainder(mx.abs(a), mx.abs(b)) if fmod else mx.remainder(a, b)


ELEMENTWISE: Table = {
    "Abs": mx.abs,
    "Acos": mx.arccos,
    "Acosh": mx.arccosh,
    "Add": mx.add,
    "Asin": mx.arcsin,
    "Asinh": mx.arcsinh,
    "Atan": mx.arctan,
    "Atanh": mx.arctanh,
    "Ceil": mx.ceil,
    "Cos": mx.cos,
    "Cosh": mx.cosh,
    "Div": _divide,
    "Erf": mx.erf,
    "Exp": mx.exp,
    "Expm1": mx.expm1,
    "Floor": mx.floor,
    "Log": mx.log,
    "Log1p": mx.log1p,
    "Max": lambda *xs: reduce(mx.maximum, xs),
    "Mean": lambda *xs: mx.mean(mx.stack(mx.broadcast_arrays(*xs)), 0),
    "Min": lambda *xs: reduce(mx.minimum, xs),
    "Mod": _mod,
    "Mul": mx.multiply,
    "Neg": mx.negative,
    "Pow": lambda x, y: mx.power(x, y).astype(x.dtype),
    "Reciprocal": mx.reciprocal,
    "Round": mx.round,
    "Sign": mx.sign,
    "Sin": mx.sin,
    "Sinh": mx.sinh,
    "Sqrt": mx.sqrt,
    "Sub": mx.subtract,
    "Sum": lambda *xs: reduce(mx.add, xs),
    "Tan": mx.tan,
    "Tanh": mx.tanh,
    "Where": mx.where,
}


# Indexing


_UPDATES = {"add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}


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


def _compress(x: Tensor, condition: list[bool], *, axis: int | None) -> Tensor:
    return mx.take(x, mx.array(np.flatnonzero(condition)), axis)


INDEXING: Table = {
    "Compress": _compress,
    "Gather": lambda x, indices, *, axis: mx.take(x, indices, axis),
    "GatherElements": _gather_elements,
    "GatherND": lambda x, indices, *, batch_dims: x[_as_arrays(batch_indices(indices, batch_dims))],
    "ScatterElements": _scatter,
    "ScatterND": _scatter_nd,
    "TopK": _top_k,
}


# Linalg


def _gemm(
    a: Tensor, b: Tensor, c: Tensor = None, *, alpha: float, beta: float, transA: int, transB: int
) -> Tensor:
    require(a.ndim == b.ndim == 2, "a batch of matrices")
    a, b = a.T if transA else a, b.T if transB else b
    return alpha * mx.matmul(a, b) if c is None else mx.addmm(c, a, b, alpha, beta)


LINALG: Table = {
    "Det": mx.linalg.det,
    "Einsum": lambda *xs, equation: mx.einsum(equation.replace(" ", ""), *xs),
    "Gemm": _gemm,
    "MatMul": mx.matmul,
}


# Losses


def _loss(function: Row) -> Row:
    return lambda x, target, *, reduction: function(_channels_last(x), target, reduction=reduction)


LOSSES: Table = {
    "NegativeLogLikelihoodLoss": _loss(nn.losses.nll_loss),
    "SoftmaxCrossEntropyLoss": _loss(nn.losses.cross_entropy),
}


# Normalization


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


NORMALIZATION: Table = {
    "BatchNormalization": _batch_norm,
    "GroupNormalization": _group_norm,
    "InstanceNormalization": _instance_norm,
    "LayerNormalization": _trailing_norm(mx.fast.layer_norm, 2),
    "RMSNormalization": _trailing_norm(mx.fast.rms_norm, 1),
}


# Pools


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


POOLS: Table = {
    "AveragePool": _average_pool,
    "GlobalAveragePool": lambda x: over_planes(mx.mean, x),
    "GlobalLpPool": lambda x, *, p: over_planes(_norm(p), x),
    "GlobalMaxPool": lambda x: over_planes(mx.max, x),
    "MaxPool": _max_pool,
}


# Reductions


def _cumulative(function: Row) -> Row:
    return lambda x, axis, *, exclusive, reverse: function(
        x, axis, reverse=bool(reverse), inclusive=not exclusive
    )


REDUCTIONS: Table = {
    "CumProd": _cumulative(mx.cumprod),
    "CumSum": _cumulative(mx.cumsum),
    "LogCumSumExp": lambda x, *, axis: mx.logcumsumexp(x, axis),
    "ReduceL1": reduction(_norm(1)),
    "ReduceL2": reduction(_norm(2)),
    "ReduceLogSum": reduction(lambda x, axes: mx.log(mx.sum(x, axes))),
    "ReduceLogSumExp": reduction(mx.logsumexp),
    "ReduceMax": reduction(mx.max),
    "ReduceMean": reduction(mx.mean),
    "ReduceMin": reduction(mx.min),
    "ReduceProd": reduction(mx.prod),
    "ReduceSum": reduction(mx.sum),
    "ReduceSumSquare": reduction(lambda x, axes: mx.sum(mx.square(x), axes)),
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


RESAMPLING: Table = {
    "Resize": _resize,
}


# Shape


def _cast(x: Tensor, *, to: int) -> Tensor:
    return x.astype(getattr(mx, helper.tensor_dtype_to_np_dtype(to).name.replace("bool", "bool_")))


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


def _split(x: Tensor, split: Ints | None = None, *, axis: int, num_outputs: int | None) -> Tensor:
    sizes = split_sizes(x.shape[axis], split, num_outputs)
    return mx.split(x, list(accumulate(sizes[:-1])) or 1, axis)


SHAPE: Table = {
    "Cast": _cast,
    "CastLike": lambda x, like: x.astype(like.dtype),
    "Concat": lambda *xs, axis: mx.concatenate(list(xs), axis),
    "Expand": lambda x, shape: mx.broadcast_to(x, np.broadcast_shapes(x.shape, shape)),
    "Flatten": flattened,
    "Identity": lambda x: x,
    "Pad": _pad,
    "Reshape": reshaped,
    "Slice": _slice,
    "Split": _split,
    "Squeeze": lambda x, axes=None: mx.squeeze(x, squeezed_axes(x, axes)),
    "Tile": lambda x, repeats: mx.tile(x, repeats),
    "Transpose": lambda x, *, perm: mx.transpose(x, perm),
    "Trilu": lambda x, k=None, *, upper: (mx.triu if upper else mx.tril)(x, k or 0),
    "Unsqueeze": lambda x, axes: mx.expand_dims(x, axes),
}


# Signal


def _dft(
    x: Tensor, length: int | None = None, axis: int | None = None, *, inverse: int, onesided: int
) -> Tensor:
    require(x.dtype == mx.float32, "other floats than float32, which is all that its complex type holds")
    function = [[mx.fft.fft, mx.fft.rfft], [mx.fft.ifft, mx.fft.irfft]][inverse][onesided]
    signal = x[..., 0] if x.shape[-1] == 1 else x[..., 0] + 1j * x[..., 1]
    y = function(signal, length, (-2 if axis is None else axis) % x.ndim)
    return mx.stack([mx.real(y), mx.imag(y)], -1) if y.dtype == mx.complex64 else y[..., None]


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
    **LOSSES,
    **NORMALIZATION,
    **POOLS,
    **REDUCTIONS,
    **RESAMPLING,
    **SHAPE,
    **SIGNAL,
}
