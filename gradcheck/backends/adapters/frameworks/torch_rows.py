"""PyTorch's own function for each operator, in one section for each family."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from onnx import helper
from torch.nn import functional

from gradcheck.backends.tables.conventions import (
    Windows,
    as_heads,
    batch_indices,
    causal_bias,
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
    return lambda x, axes: torch.linalg.vector_norm(x, p, axes)


def _padded(x: Tensor, widths: list[tuple[int, int]], value: float = 0) -> Tensor:
    """`widths` are for the last axes."""
    return functional.pad(x, [size for pair in reversed(widths) for size in pair], value=value)


def _of_rank(name: str, x: Tensor) -> Row:
    require(3 <= x.ndim <= 5, f"{x.ndim - 2} spatial axes")
    return getattr(functional, f"{name}{x.ndim - 2}d")


# Activations


# From here on log(1 + exp(x)) is x in float64. PyTorch's default of 20 is a choice of less accuracy.
_SOFTPLUS_THRESHOLD = 37


def _hard_sigmoid(x: Tensor, *, alpha: float, beta: float) -> Tensor:
    # In float64, ONNX's slope of a rounded sixth is not that of hardsigmoid's outputs.
    if (alpha, beta) == (float(np.float32(1 / 6)), 0.5) and x.dtype != torch.float64:
        return functional.hardsigmoid(x)
    return functional.hardtanh(alpha * x + beta, 0, 1)


def _shrink(x: Tensor, *, bias: float, lambd: float) -> Tensor:
    require(bias in (0, lambd) and lambd >= 0, "a bias other than 0 or lambd")
    return functional.softshrink(x, lambd) if bias else functional.hardshrink(x, lambd)


def _swish(x: Tensor, *, alpha: float) -> Tensor:
    require(alpha, "an alpha of 0")
    return functional.silu(x) if alpha == 1 else functional.silu(alpha * x) / alpha


def _prelu(x: Tensor, slope: Tensor) -> Tensor:
    if slope.numel() == 1:
        return functional.prelu(x, slope.reshape(1))
    return functional.prelu(x.reshape(1, -1), slope.expand_as(x).reshape(-1)).reshape(x.shape)


def _clip(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    return x.clone() if min is None and max is None else torch.clamp(x, min, max)


ACTIVATIONS: Table = {
    "Celu": lambda x, *, alpha: functional.celu(x, alpha),
    "Clip": _clip,
    "Elu": lambda x, *, alpha: functional.elu(x, alpha),
    "GeGLU": lambda a, b, *, approximate: functional.gelu(a, approximate=approximate) * b,
    "Gelu": lambda x, *, approximate: functional.gelu(x, approximate=approximate),
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": unary(functional.hardswish),
    "LeakyRelu": lambda x, *, alpha: functional.leaky_relu(x, alpha),
    "LogSoftmax": lambda x, *, axis: torch.log_softmax(x, axis),
    "Mish": unary(functional.mish),
    "PRelu": _prelu,
    "Relu": unary(torch.relu),
    # functional.selu has float64's constants, and ONNX's attributes are float32.
    "Selu": lambda x, *, alpha, gamma: torch.ops.aten.elu(x, alpha, gamma),
    "Shrink": _shrink,
    "Sigmoid": unary(torch.sigmoid),
    "Softmax": lambda x, *, axis: torch.softmax(x, axis),
    "Softplus": lambda x: functional.softplus(x, threshold=_SOFTPLUS_THRESHOLD),
    "Softsign": unary(functional.softsign),
    "SwiGLU": lambda a, b, *, alpha: _swish(a, alpha=alpha) * b,
    "Swish": _swish,
    "ThresholdedRelu": lambda x, *, alpha: functional.threshold(x, alpha, 0),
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
        k, v = torch.cat([past_key, k], 2), torch.cat([past_value, v], 2)
    require(mask is None or mask.shape[-1:] == k.shape[2:3], "a mask that is shorter than the keys")
    if is_causal and (mask is not None or past_key is not None):
        bias = q.new_tensor(causal_bias(q.shape[2], k.shape[2], 0 if past_key is None else past_key.shape[2]))
        if mask is not None:
            bias = torch.where(mask, bias, -math.inf) if mask.dtype == torch.bool else mask + bias
        mask, is_causal = bias, 0
    y = functional.scaled_dot_product_attention(
        q, k, v, mask, is_causal=bool(is_causal), scale=scale, enable_gqa=q.shape[1] != k.shape[1]
    )
    return heads_like(y, query), k, v


ATTENTION: Table = {
    "Attention": _attention,
}


# Convolutions


def _conv(x: Tensor, w: Tensor, bias: Tensor = None, *, group: int, **geometry: Any) -> Tensor:
    windows = sliding(x, **geometry)
    x, pads = (x, windows.before) if windows.before == windows.after else (_padded(x, windows.reach), 0)
    return _of_rank("conv", x)(x, w, bias, windows.strides, pads, windows.dilations, group)


def _conv_transpose(x: Tensor, w: Tensor, bias: Tensor = None, *, group: int, **geometry: Any) -> Tensor:
    windows = spreading(x, w, **geometry)
    shared = list(map(min, windows.before, windows.after))
    y = _of_rank("conv_transpose", x)(
        x, w, bias, windows.strides, shared, windows.overhang, group, windows.dilations
    )
    rest = [(both - a, both - b) for both, a, b in zip(shared, windows.before, windows.after, strict=True)]
    return y if windows.before == windows.after else _padded(y, rest)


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


CONVOLUTIONS: Table = {
    "Col2Im": _col2im,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
}


# Elementwise


def _divide(a: Tensor, b: Tensor) -> Tensor:
    return torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc")


ELEMENTWISE: Table = {
    "Abs": unary(torch.abs),
    "Acos": unary(torch.acos),
    "Acosh": unary(torch.acosh),
    "Add": binary(torch.add),
    "And": binary(torch.logical_and),
    "Asin": unary(torch.asin),
    "Asinh": unary(torch.asinh),
    "Atan": unary(torch.atan),
    "Atanh": unary(torch.atanh),
    "Ceil": unary(torch.ceil),
    "Cos": unary(torch.cos),
    "Cosh": unary(torch.cosh),
    "Div": _divide,
    "Equal": binary(torch.eq),
    "Erf": unary(torch.erf),
    "Exp": unary(torch.exp),
    "Expm1": unary(torch.expm1),
    "Floor": unary(torch.floor),
    "Greater": binary(torch.gt),
    "GreaterOrEqual": binary(torch.ge),
    "Less": binary(torch.lt),
    "LessOrEqual": binary(torch.le),
    "Log": unary(torch.log),
    "Log1p": unary(torch.log1p),
    "Max": lambda *xs: reduce(torch.maximum, xs),
    "Mean": lambda *xs: torch.stack(torch.broadcast_tensors(*xs)).mean(0),
    "Min": lambda *xs: reduce(torch.minimum, xs),
    "Mod": lambda a, b, *, fmod: torch.fmod(a, b) if fmod else torch.remainder(a, b),
    "Mul": binary(torch.mul),
    "Neg": unary(torch.neg),
    "Not": unary(torch.logical_not),
    "Or": binary(torch.logical_or),
    "Pow": lambda x, y: torch.pow(x, y).to(x.dtype),
    "Reciprocal": unary(torch.reciprocal),
    "Round": unary(torch.round),
    "Sign": unary(torch.sign),
    "Sin": unary(torch.sin),
    "Sinh": unary(torch.sinh),
    "Sqrt": unary(torch.sqrt),
    "Sub": binary(torch.sub),
    "Sum": lambda *xs: reduce(torch.add, xs),
    "Tan": unary(torch.tan),
    "Tanh": unary(torch.tanh),
    "Where": lambda condition, a, b: torch.where(condition, a, b),
}


# Indexing


_SCATTER_REDUCTIONS = {"mul": "prod", "max": "amax", "min": "amin", "mean": "mean"}


def _from_start(indices: Tensor, size: int) -> Tensor:
    return torch.where(indices < 0, indices + size, indices).long()


def _gather(x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    axis %= x.ndim
    y = torch.index_select(x, axis, _from_start(indices, x.shape[axis]).reshape(-1))
    return y.reshape([*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]])


def _gather_nd(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    """An index without axes would be read as a Python number, which cannot be traced."""
    return x[tuple(torch.as_tensor(index)[None] for index in batch_indices(indices, batch_dims))][0]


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


def _top_k(x: Tensor, k: int, *, axis: int, largest: int = 1, sorted: int = 1) -> Tensor:
    return tuple(torch.topk(x, k, axis, bool(largest)))


INDEXING: Table = {
    "Compress": _compress,
    "Gather": _gather,
    "GatherElements": lambda x, indices, *, axis: torch.gather(x, axis, _from_start(indices, x.shape[axis])),
    "GatherND": _gather_nd,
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
    return alpha * torch.mm(a, b) if c is None else torch.addmm(c, a, b, alpha=alpha, beta=beta)


LINALG: Table = {
    "Det": unary(torch.linalg.det),
    "Einsum": lambda *xs, equation: torch.einsum(equation.replace(" ", ""), *xs),
    "Gemm": _gemm,
    "MatMul": binary(torch.matmul),
}


# Losses


# PyTorch always ignores some class. No tensor has this many.
_NO_CLASS = 2**62


def _loss(function: Row, *, with_log_prob: bool = False) -> Row:
    def row(
        x: Tensor,
        target: Tensor,
        weights: Tensor = None,
        *,
        reduction: str,
        ignore_index: int = _NO_CLASS,
        varies: list[bool],
    ) -> Tensor:
        require(not any(varies[2:]), "a derivative by the weights of the classes")
        loss = function(x, target.long(), weights, ignore_index=ignore_index, reduction=reduction)
        return (loss, torch.log_softmax(x, 1)) if with_log_prob else loss

    return row


LOSSES: Table = {
    "NegativeLogLikelihoodLoss": _loss(functional.nll_loss),
    "SoftmaxCrossEntropyLoss": _loss(functional.cross_entropy, with_log_prob=True),
}


# Normalization


def _batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    var: Tensor,
    *,
    epsilon: float,
    momentum: float,
    training_mode: int = 0,
    varies: list[bool],
) -> Tensor:
    require(scale.dtype == mean.dtype == x.dtype, "mixed types")
    if not training_mode:
        require(not any(varies[3:]), "a derivative by the running statistics")
        return functional.batch_norm(x, mean, var, scale, bias, eps=epsilon)
    # Its own running variance is the unbiased one.
    own_var, own_mean = torch.var_mean(x, [0, *range(2, x.ndim)], correction=0)
    y = functional.batch_norm(x, None, None, scale, bias, training=True, eps=epsilon)
    return y, torch.lerp(own_mean, mean, momentum), torch.lerp(own_var, var, momentum)


def _trailing_norm(function: Row) -> Row:
    def row(x: Tensor, *affine: Tensor, axis: int, epsilon: float, stash_type: int) -> Tensor:
        shape = x.shape[axis:]
        require(all(weight.dtype == x.dtype for weight in affine), "mixed types")
        return function(x, shape, *(weight.expand(shape) for weight in affine), eps=epsilon)

    return row


def _group_norm(
    x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float, num_groups: int, stash_type: int = 1
) -> Tensor:
    return functional.group_norm(x, num_groups, scale, bias, epsilon)


def _lrn(x: Tensor, *, alpha: float, beta: float, bias: float, size: int) -> Tensor:
    """A window of even size leans the other way."""
    return functional.local_response_norm(x.flip(1), size, alpha, beta, bias).flip(1)


NORMALIZATION: Table = {
    "BatchNormalization": _batch_norm,
    "GroupNormalization": _group_norm,
    "InstanceNormalization": lambda x, w, b, *, epsilon: functional.instance_norm(
        x, None, None, w, b, eps=epsilon
    ),
    "LRN": _lrn,
    "LayerNormalization": _trailing_norm(functional.layer_norm),
    "LpNormalization": lambda x, *, axis, p: functional.normalize(x, p, axis, torch.finfo(x.dtype).tiny),
    "RMSNormalization": _trailing_norm(functional.rms_norm),
}


# Pools


def _takes_pads(windows: Windows) -> bool:
    return windows.before == windows.after and all(
        2 * pad <= size for pad, size in zip(windows.before, windows.kernel, strict=True)
    )


def _max_pool(x: Tensor, *, storage_order: int = 0, **geometry: Any) -> Tensor:
    windows, pool = sliding(x, **geometry), _of_rank("max_pool", x)
    if not _takes_pads(windows):
        return pool(
            _padded(x, windows.reach, -math.inf), windows.kernel, windows.strides, 0, windows.dilations
        )
    return pool(x, windows.kernel, windows.strides, windows.before, windows.dilations, any(windows.overhang))


def _average_pool(x: Tensor, *, count_include_pad: int = 0, **geometry: Any) -> Tensor:
    windows, pool = sliding(x, **geometry), _of_rank("avg_pool", x)
    require(max(windows.dilations) == 1, "dilations")
    if _takes_pads(windows):
        return pool(
            x, windows.kernel, windows.strides, windows.before, any(windows.overhang), bool(count_include_pad)
        )
    require(count_include_pad and not any(windows.overhang), "these pads")
    return pool(_padded(x, windows.reach), windows.kernel, windows.strides)


def _lp_pool(x: Tensor, *, p: int, **geometry: Any) -> Tensor:
    """lp_pool takes no absolute values, and its ceil_mode scales up a window that is cut short."""
    windows = sliding(x, **geometry)
    require(max(windows.dilations) == 1, "dilations")
    kernel, strides = (
        sizes[0] if x.ndim == 3 else tuple(sizes) for sizes in (windows.kernel, windows.strides)
    )
    return _of_rank("lp_pool", x)(_padded(x.abs() if p % 2 else x, windows.reach), p, kernel, strides)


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


POOLS: Table = {
    "AveragePool": _average_pool,
    "GlobalAveragePool": lambda x: _of_rank("adaptive_avg_pool", x)(x, 1),
    "GlobalLpPool": lambda x, *, p: over_planes(_norm(p), x),
    "GlobalMaxPool": lambda x: _of_rank("adaptive_max_pool", x)(x, 1),
    "LpPool": _lp_pool,
    "MaxPool": _max_pool,
    "MaxUnpool": _max_unpool,
}


# Random


def _dropout(
    x: Tensor, ratio: float | None = None, training_mode: bool | None = False, *, seed: int = 0
) -> Tensor:
    return torch.native_dropout(x, 0.5 if ratio is None else ratio, bool(training_mode))


RANDOM: Table = {
    "Dropout": _dropout,
}


# Recurrent


def _recurrent(functions: dict[str, Row], gates: Ints) -> Row:
    """`functions` are by the activations, the default first. `gates` puts ONNX's in PyTorch's order."""

    def row(
        x: Tensor,
        w: Tensor,
        r: Tensor,
        bias: Tensor = None,
        lengths: Ints | None = None,
        h: Tensor = None,
        c: Tensor = None,
        *,
        direction: str,
        hidden_size: int = 0,
        layout: int = 0,
        activations: Sequence[str] = (),
        linear_before_reset: int = 1,
    ) -> Tensor:
        def time_first(tensor: Tensor) -> Tensor:
            return tensor.swapaxes(0, 1) if layout else tensor

        x, count, hidden = time_first(x), len(w), r.shape[-1]
        fitting = (
            candidate
            for name, candidate in functions.items()
            if list(activations) in ([], name.split() * count, name.split() * 2)
        )
        require(function := next(fitting, None), "these activations")
        require(linear_before_reset, "a reset before the linear step")
        require(set(lengths or ()) <= {len(x)}, "sequences of several lengths")
        parts = [w, r, *(() if bias is None else bias.chunk(2, 1))]
        weights = [
            torch.cat([part[d].chunk(len(gates))[g] for g in gates]) for d in range(count) for part in parts
        ]
        states = [
            x.new_zeros(count, x.shape[1], hidden) if state is None else time_first(state) for state in (h, c)
        ]
        x = x.flip(0) if direction == "reverse" else x
        start = states if function is torch.lstm else states[0]
        y, *ends = function(x, start, weights, bias is not None, 1, 0.0, True, count == 2, False)  # type: ignore[misc]
        y = (y.flip(0) if direction == "reverse" else y).unflatten(2, (count, hidden))
        return y.swapaxes(0, 1) if layout else y.swapaxes(1, 2), *map(time_first, ends)

    return row


RECURRENT: Table = {
    "GRU": _recurrent({"Sigmoid Tanh": torch.gru}, (1, 0, 2)),
    "LSTM": _recurrent({"Sigmoid Tanh Tanh": torch.lstm}, (0, 2, 3, 1)),
    "RNN": _recurrent({"Tanh": torch.rnn_tanh, "Relu": torch.rnn_relu}, (0,)),
}


# Reductions


def _product(x: Tensor, axes: Ints) -> Tensor:
    return torch.prod(x.movedim(axes, tuple(range(len(axes)))).flatten(0, len(axes) - 1), 0)


def _cumulative(function: Row, neutral: int) -> Row:
    def row(x: Tensor, axis: int, *, exclusive: int, reverse: int) -> Tensor:
        x = x.flip(axis) if reverse else x
        if exclusive:
            x = functional.pad(x.movedim(axis, -1), (1, 0), value=neutral)[..., :-1].movedim(-1, axis)
        return function(x, axis).flip(axis) if reverse else function(x, axis)

    return row


REDUCTIONS: Table = {
    "CumProd": _cumulative(torch.cumprod, 1),
    "CumSum": _cumulative(torch.cumsum, 0),
    "LogCumSumExp": lambda x, *, axis: torch.logcumsumexp(x, axis),
    "ReduceL1": reduction(_norm(1)),
    "ReduceL2": reduction(_norm(2)),
    "ReduceLogSum": reduction(lambda x, axes: x.sum(axes).log()),
    "ReduceLogSumExp": reduction(torch.logsumexp),
    "ReduceMax": reduction(torch.amax),
    "ReduceMean": reduction(torch.mean),
    "ReduceMin": reduction(torch.amin),
    "ReduceProd": reduction(_product),
    "ReduceSum": reduction(torch.sum),
    "ReduceSumSquare": reduction(lambda x, axes: x.square().sum(axes)),
}


# Resampling


# By ONNX's placing of the samples and its rounding: the mode, and where in a pixel it samples.
_NEAREST_MODES = {
    ("asymmetric", "floor"): ("nearest", 0.0),
    ("half_pixel", "round_prefer_ceil"): ("nearest-exact", 0.5),
}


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
    lengths = [(size, size * factor) for size, factor in zip(x.shape[2:], factors[2:], strict=True)]
    if placing == "pytorch_half_pixel" and min(new for _, new in lengths) >= 2:
        placing = "half_pixel"
    # Given a scale, it places the samples by that and not by the ratio, unless the length stays.
    by_scale = placing == "half_pixel" and all(new == old or int(new) != old for old, new in lengths)
    target: dict[str, Any] = {"scale_factor": [float(factor) for factor in factors[2:]]}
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


RESAMPLING: Table = {
    "AffineGrid": _affine_grid,
    "GridSample": _grid_sample,
    "Resize": _resize,
}


# Shape


_PAD_MODES = {"reflect": "reflect", "edge": "replicate", "wrap": "circular"}


def _pad(
    x: Tensor, pads: Ints, fill: Tensor = None, axes: Ints | None = None, *, mode: str, varies: list[bool]
) -> Tensor:
    require(not any(varies[1:]), "a derivative by the value that fills")
    x, widths = pad_widths(x, pads, axes)
    if mode == "constant":
        return _padded(x, widths, 0 if fill is None else fill.item())
    # It pads up to three axes behind a batch and channels.
    first = next((axis for axis, pair in enumerate(widths) if any(pair)), x.ndim - 1)
    sizes = [size for pair in reversed(widths[first:]) for size in pair]
    y = functional.pad(x.reshape(-1, 1, *x.shape[first:]), sizes, _PAD_MODES[mode])
    return y.reshape(*x.shape[:first], *y.shape[2:])


def _slice(
    x: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
) -> Tensor:
    ranges = slice_ranges(x, starts, ends, axes, steps)
    y = x[tuple(slice(min(span), max(span) + 1, abs(span.step)) if span else slice(0) for span in ranges)]
    backwards = [axis for axis, span in enumerate(ranges) if span.step < 0]
    return y.flip(backwards) if backwards else y


def _unsqueeze(x: Tensor, axes: Ints) -> Tensor:
    for axis in sorted(axis % (x.ndim + len(axes)) for axis in axes):
        x = x.unsqueeze(axis)
    return x


def _regrouped(x: Tensor, groups: int) -> Tensor:
    return x.unflatten(1, (groups, -1)).swapaxes(1, 2).flatten(1, 2)


def _depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    return functional.pixel_shuffle(_regrouped(x, blocksize**2) if mode == "DCR" else x, blocksize)


def _space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    y = functional.pixel_unshuffle(x, blocksize)
    return _regrouped(y, x.shape[1]) if mode == "DCR" else y


def _trilu(x: Tensor, k: int = 0, *, upper: int) -> Tensor:
    return (torch.triu if upper else torch.tril)(x, k)


def _split(x: Tensor, split: Ints | None = None, *, axis: int, num_outputs: int | None) -> Tensor:
    return torch.split(x, split_sizes(x.shape[axis], split, num_outputs), axis)


SHAPE: Table = {
    "Cast": lambda x, *, to: x.to(getattr(torch, helper.tensor_dtype_to_np_dtype(to).name)),
    "CastLike": lambda x, like: x.to(like.dtype),
    "Concat": lambda *xs, axis: torch.cat(xs, axis),
    "DepthToSpace": _depth_to_space,
    "Expand": lambda x, shape: x.expand(np.broadcast_shapes(x.shape, shape)),
    "Flatten": flattened,
    "Identity": unary(torch.clone),
    "Pad": _pad,
    "Reshape": reshaped,
    "Slice": _slice,
    "SpaceToDepth": _space_to_depth,
    "Split": _split,
    "Squeeze": lambda x, axes=None: torch.squeeze(x, squeezed_axes(x, axes)),
    "Tile": lambda x, repeats: torch.tile(x, repeats),
    "Transpose": lambda x, *, perm: x.permute(perm),
    "Trilu": _trilu,
    "Unsqueeze": _unsqueeze,
}


# Signal


def _as_complex(x: Tensor) -> Tensor:
    return x[..., 0] if x.shape[-1] == 1 else torch.complex(x[..., 0], x[..., 1])


def _dft(
    x: Tensor, length: int | None = None, axis: int | None = None, *, inverse: int, onesided: int
) -> Tensor:
    function = [[torch.fft.fft, torch.fft.rfft], [torch.fft.ifft, torch.fft.irfft]][inverse][onesided]
    y = function(_as_complex(x), length, (-2 if axis is None else axis) % x.ndim)
    return torch.view_as_real(y.resolve_conj()) if y.is_complex() else y[..., None]


def _stft(x: Tensor, hop: int, window: Tensor = None, length: int | None = None, *, onesided: int) -> Tensor:
    size = length or (x.shape[1] if window is None else len(window))
    window = x.new_ones(size) if window is None else window
    y = torch.stft(
        _as_complex(x), size, hop, window=window, center=False, onesided=bool(onesided), return_complex=True
    )
    return torch.view_as_real(y.swapaxes(1, 2))


SIGNAL: Table = {
    "DFT": _dft,
    "STFT": _stft,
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
    **RANDOM,
    **RECURRENT,
    **REDUCTIONS,
    **RESAMPLING,
    **SHAPE,
    **SIGNAL,
}
