"""The layers, activations and normalisations that onnxruntime's optimisers fuse."""

import math
from collections.abc import Sequence
from typing import Any

from gradcheck.errors import InputError
from gradcheck.graph.builder import GraphBuilder
from gradcheck.graph.definitions.registry import define, plus
from gradcheck.graph.values import FLOAT32, Value
from gradcheck.protos import find_schema

# The defaults and the coefficient in onnxruntime's schemas.
FUSED_EPSILON, _QUICK_ALPHA, _GELU_CUBIC = 1e-12, 1.702, 0.044715
# The attributes for which FusedConv's `activation_params` stand.
_PARAMETERS = {"LeakyRelu": ("alpha",), "HardSigmoid": ("alpha", "beta"), "Clip": ("min", "max")}


@define("FusedMatMul", "TransposeMatMul")
def fused_matmul(
    b: GraphBuilder,
    left: Value,
    right: Value,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    """alpha A B, after transposing either's last two axes, or moving its first axis behind the batch."""

    def arranged(x: Value, flipped: int, batch_second: int) -> Value:
        x = b.move_axis(x, 0, -2) if batch_second else x
        return b.move_axis(x, -1, -2) if flipped and x.rank > 1 else x

    return arranged(left, transA, transBatchA) @ arranged(right, transB, transBatchB) * alpha


def _activated(b: GraphBuilder, x: Value, name: str, **settings: Any) -> Value:
    if name == "ScaledTanh":
        return b.Tanh(x * settings["beta"]) * settings["alpha"]
    if name == "ParametricSoftplus":
        return b.Softplus(x * settings["beta"]) * settings["alpha"]
    if name and find_schema(name, b.opset) is None:
        raise InputError(f"its definition does not cover the activation {name!r}")
    return b.op(name, x, **settings) if name else x


@define("FusedGemm")
def fused_gemm(
    b: GraphBuilder,
    left: Value,
    right: Value,
    bias: Value | None = None,
    *,
    alpha: float | None = None,
    beta: float | None = None,
    transA: int | None = None,
    transB: int | None = None,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
) -> Value:
    """Gemm, then an activation."""
    y = b.Gemm(left, right, bias, alpha=alpha, beta=beta, transA=transA, transB=transB)
    return _activated(b, y, activation, alpha=activation_alpha, beta=activation_beta, gamma=activation_gamma)


@define("FusedConv")
def fused_conv(
    b: GraphBuilder,
    x: Value,
    w: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    auto_pad: str | None = None,
    dilations: Sequence[int] | None = None,
    group: int | None = None,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Value:
    """Conv plus a residual, then an activation."""
    window = {"dilations": dilations, "kernel_shape": kernel_shape, "pads": pads, "strides": strides}
    y = b.Conv(x, w, bias, auto_pad=auto_pad, group=group, **window)
    settings = dict(zip(_PARAMETERS.get(activation, ()), activation_params, strict=False))
    return _activated(b, plus(y, residual), activation, **settings)


@define("Gelu", "BiasGelu")
def gelu(b: GraphBuilder, x: Value, bias: Value | None = None) -> Value:
    """The exact Gelu, of X plus the bias if there is one."""
    x = plus(x, bias)
    return x * (b.Erf(x / math.sqrt(2)) + 1) * 0.5


@define("FastGelu")
def fast_gelu(b: GraphBuilder, x: Value, bias: Value | None = None) -> Value:
    """Gelu's tanh approximation, of X plus the bias if there is one."""
    x = plus(x, bias)
    return x * b.Sigmoid(math.sqrt(8 / math.pi) * x * (x * x * _GELU_CUBIC + 1))


@define("QuickGelu")
def quick_gelu(b: GraphBuilder, x: Value, *, alpha: float = _QUICK_ALPHA) -> Value:
    """X sigmoid(alpha X)."""
    return x * b.Sigmoid(x * alpha)


def _mean(b: GraphBuilder, x: Value, axis: int = -1) -> Value:
    """Over the axes from `axis` on. onnxruntime ignores negative axes when the tensor is empty."""
    axes = range(axis, 0) if axis < 0 and x.shape is None else range(axis % x.rank, x.rank)
    return b.ReduceMean(x, list(axes))


def _inverse_rms(b: GraphBuilder, x: Value, epsilon: float, axis: int = -1) -> Value:
    """1 / sqrt(mean(x^2) + epsilon), over the axes from `axis` on."""
    return b.Reciprocal(b.Sqrt(_mean(b, x * x, axis) + epsilon))


@define("SimplifiedLayerNormalization", widened=False)
@define("SimplifiedLayerNormalization", domain="", widened=False)
def simplified_layer_normalization(
    b: GraphBuilder, x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Value]:
    """X over its root mean square, times the scale."""
    x = b.widen(x)
    inverse = _inverse_rms(b, x, epsilon, axis)
    return [b.cast(x * inverse * b.cast(scale, x), scale), b.cast(inverse, FLOAT32)]


@define("SkipLayerNormalization", statistics=(1, 2))
def skip_layer_normalization(
    b: GraphBuilder,
    x: Value,
    skip: Value,
    gamma: Value,
    beta: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = FUSED_EPSILON,
) -> list[Value]:
    """LayerNormalization of X + skip + bias. That sum is the fourth output."""
    total = plus(x, skip, bias)
    y = b.LayerNormalization(total, gamma, beta, epsilon=epsilon)
    mean = _mean(b, total)
    return [y, mean, _inverse_rms(b, total - mean, epsilon), total]


@define("SkipSimplifiedLayerNormalization", statistics=(1, 2))
def skip_simplified_layer_normalization(
    b: GraphBuilder,
    x: Value,
    skip: Value,
    gamma: Value,
    bias: Value | None = None,
    *,
    epsilon: float = FUSED_EPSILON,
) -> list[Value]:
    """SimplifiedLayerNormalization of X + skip + bias. That sum is the fourth output."""
    total = plus(x, skip, bias)
    inverse = _inverse_rms(b, total, epsilon)
    return [total * inverse * gamma, b.zeros_like(inverse), inverse, total]


@define("EmbedLayerNormalization")
def embed_layer_normalization(
    b: GraphBuilder,
    ids: Value,
    segment_ids: Value | None,
    words: Value,
    positions: Value,
    segments: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = FUSED_EPSILON,
    mask_index_type: int = 1,
) -> list[Value]:
    """LayerNormalization of the sum of word, position and segment embeddings, and each mask's length."""
    places = b.arange(b.dim(ids, 1)) if position_ids is None else position_ids
    total = b.Gather(words, ids) + b.Gather(positions, places)
    if segments is not None and segment_ids is not None:
        total += b.Gather(segments, segment_ids)
    return normalized_embedding(b, total, ids, mask, gamma, beta, epsilon)


def normalized_embedding(
    b: GraphBuilder, total: Value, ids: Value, mask: Value | None, gamma: Value, beta: Value, epsilon: float
) -> list[Value]:
    """The outputs of EmbedLayerNormalization, from the sum of the embeddings."""
    total = b.hint(total, [b.dim(ids, 0), b.dim(ids, 1), b.dim(gamma, 0)])
    kept = b.zeros_like(ids) if mask is None else b.cast(b.Equal(mask, 1), mask)
    return [b.LayerNormalization(total, gamma, beta, epsilon=epsilon), b.sum(kept, [1]), total]
