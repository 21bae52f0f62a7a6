"""Forms of the layers, activations and normalisations that onnxruntime's optimisers fuse."""

from itertools import product

import numpy as np

from .forms import at, form, lists


@lists("TransposeMatMul")
def transpose_matmul(draw, n, s):
    yield form(draw.floats(n, s, 4), draw.floats(4, 2))
    yield form(draw.floats(n, s, 4), draw.floats(2, s), transA=1, transB=1, alpha=0.5)
    yield form(draw.floats(3), draw.floats(n, 3), transA=1, transB=1, alpha=2.0)
    yield form(draw.floats(n, 3), draw.floats(3), transB=1)


@lists("FusedMatMul")
def fused_matmul(draw, n, s):
    yield from transpose_matmul(draw, n, s)
    for flags in product((0, 1), repeat=4):
        names = ("transA", "transB", "transBatchA", "transBatchB")
        yield form(*draw.floats(2, s, s, s, s), **dict(zip(names, flags, strict=True)))


@lists("FusedGemm")
def fused_gemm(draw, n, s):
    inputs = draw.floats(n, s), draw.floats(s, 4), draw.floats(4)
    yield form(*inputs[:2], activation="Relu")
    scaled = {"alpha": 0.5, "beta": 2.0, "activation": "Tanh"}
    yield form(draw.floats(s, n), draw.floats(4, s), draw.floats(n, 1), transA=1, transB=1, **scaled)
    for name in ("Sigmoid", "Softplus", "Softsign"):
        yield form(*inputs, activation=name)
    for name in ("LeakyRelu", "Elu", "ThresholdedRelu"):
        yield form(*inputs, activation=name, activation_alpha=0.3)
    for name in ("HardSigmoid", "ScaledTanh", "ParametricSoftplus"):
        yield form(*inputs, activation=name, activation_alpha=0.3, activation_beta=0.4)
    yield form(*inputs, activation="Selu", activation_alpha=0.3, activation_gamma=1.5)
    yield form(*inputs, activation="Wobble", refused="Wobble")


@lists("FusedConv")
def fused_conv(draw, n, s):
    x, w, bias = draw.floats(n, 4, 5, 6), draw.floats(2, 4, 2, 3), draw.floats(2)
    yield form(x, w)
    yield form(x, w, bias, draw.floats(n, 2, 4, 4), activation="Relu", kernel_shape=[2, 3])
    yield form(x, w, None, draw.floats(n, 2, 4, 4), activation="Tanh")
    yield form(x, w[:, :2], bias, activation="Sigmoid", group=2, pads=[1, 0, 0, 2], dilations=[2, 1])
    for padding in ("SAME_UPPER", "SAME_LOWER", "VALID"):
        yield form(x, w, bias, auto_pad=padding, strides=[2, 2])
    for name, values in {"LeakyRelu": [0.3], "HardSigmoid": [0.3, 0.4], "Clip": [-1.0, 2.0]}.items():
        yield form(x, w, bias, activation=name, activation_params=values)
    yield form(x, w, bias, activation="HardSwish")


@lists("Gelu")
def gelu(draw, n, s):
    yield form(3 * draw.floats(n, s))


@lists("BiasGelu")
def bias_gelu(draw, n, s):
    yield form(3 * draw.floats(n, s, 4), draw.floats(4))


@lists("FastGelu")
def fast_gelu(draw, n, s):
    yield from gelu(draw, n, s)
    yield from bias_gelu(draw, n, s)


@lists("QuickGelu")
def quick_gelu(draw, n, s):
    yield from gelu(draw, n, s)
    yield form(draw.floats(n, s), alpha=-0.5)


@lists("SimplifiedLayerNormalization", domain="")
def simplified_layer_normalization(draw, n, s):
    x = draw.floats(n, s, 4)
    yield form(x, draw.floats(4))
    yield form(x, draw.floats(s, 4), axis=1, epsilon=0.1)
    yield form(x, draw.floats(n, 1, 4), axis=-2)
    yield form(x, draw.floats(4), stash_type=11, outputs=(0,))


@lists("SkipSimplifiedLayerNormalization")
def skip_simplified_layer_normalization(draw, n, s):
    x, gamma = draw.floats(n, s, 4), draw.floats(4)
    yield form(x, draw.floats(n, s, 4), gamma)
    yield form(x, draw.floats(1, s, 4), gamma, draw.floats(4), epsilon=0.1)
    yield form(x, draw.floats(s, 4), gamma)
    yield form(*draw.floats(2, s, 4), gamma)


@lists("SkipLayerNormalization")
def skip_layer_normalization(draw, n, s):
    yield from skip_simplified_layer_normalization(draw, n, s)
    inputs = [*draw.floats(2, n, s, 4), *draw.floats(3, 4)]
    yield form(*inputs)
    yield form(*at(inputs, x3=None))


@lists("EmbedLayerNormalization")
def embed_layer_normalization(draw, n, s):
    inputs = [draw.ints(0, 7, n, s), None, draw.floats(7, 4), draw.floats(5, 4), None, *draw.floats(2, 4)]
    mask = (np.arange(s) < draw.ints(0, 4, n, 1)).astype(np.int32)
    yield form(*inputs)
    yield form(*at(inputs, x1=draw.ints(0, 2, n, s), x4=draw.floats(2, 4), x7=mask), epsilon=0.1)
    yield form(*at(inputs, x7=draw.ints(0, 3, n, s), x8=draw.ints(0, 5, n, s)))
    yield form(*at(inputs, x8=draw.ints(0, 5, 1, s)))
    yield form(*at(inputs, x7=mask), mask_index_type=0, outputs=(0, 2))
