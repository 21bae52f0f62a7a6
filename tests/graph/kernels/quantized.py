"""Forms of what onnxruntime's quantisers write.

No product of integers has an empty inner axis: the kernels then leave their result uninitialised.
"""

from itertools import product

import ml_dtypes
import numpy as np

from .forms import at, form, lists

TYPES = (np.uint8, np.int8)


def parameters(draw, dtype):
    """A scale, and a zero point near the middle of the range."""
    return [draw.scales(), dtype(draw.ints(-9, 9) + 128 * (dtype == np.uint8))]


def operand(draw, dtype, *shape):
    return [draw.levels(*shape, dtype=dtype), *parameters(draw, dtype)]


@lists("QuantizeLinear")
def quantize_linear(draw, n, s):
    x = 3 * draw.floats(n, 4, s)
    yield form(np.abs(x), draw.scales())
    for dtype in (*TYPES, np.uint16, np.int16):
        yield form(x, *parameters(draw, dtype))
    yield form(x, draw.scales(4), draw.levels(4))
    yield form(x, draw.scales(s), draw.levels(s), axis=-1)


@lists("DequantizeLinear")
def dequantize_linear(draw, n, s):
    yield form(draw.ints(-999, 999, n, s), draw.scales())
    for dtype in (*TYPES, np.uint16, np.int16):
        yield form(*operand(draw, dtype, n, s))
    for dtype in (ml_dtypes.int4, ml_dtypes.uint4):
        yield form(draw.ints(0, 8, n, 3, dtype=dtype), draw.scales(3), draw.ints(0, 8, 3, dtype=dtype))
    yield form(draw.levels(n, s), draw.scales(n), draw.levels(n), axis=0)


@lists("QLinearAdd", "QLinearMul")
def binary(draw, n, s):
    for dtype in TYPES:
        inputs = [*operand(draw, dtype, n, s, 8), *operand(draw, dtype, s, 1), *parameters(draw, dtype)]
        yield form(*inputs)


@lists("QLinearSigmoid")
def unary(draw, n, s):
    for dtype in TYPES:
        inputs = [*operand(draw, dtype, n, s, 8), *parameters(draw, dtype)]
        yield form(*inputs)
        yield form(*at(inputs, x2=None, x4=None))


@lists("QLinearLeakyRelu")
def leaky_relu(draw, n, s):
    yield from unary(draw, n, s)
    yield form(*operand(draw, np.uint8, n, s), *parameters(draw, np.uint8), alpha=0.3)


@lists("QLinearGlobalAveragePool")
def global_average_pool(draw, n, s):
    for dtype in TYPES:
        inputs = [*operand(draw, dtype, n, s, 4, 5), *parameters(draw, dtype)]
        yield form(*inputs)
    yield form(*inputs, channels_last=1, refused="channels_last")


@lists("QLinearAveragePool")
def average_pool(draw, n, s):
    for dtype in TYPES:
        inputs = [*operand(draw, dtype, n, s, 6, 5), *parameters(draw, dtype)]
        yield form(*inputs, kernel_shape=[2, 3])
    window = {"kernel_shape": [3, 2], "strides": [2, 2]}
    for ceil, count in product((0, 1), repeat=2):
        yield form(*inputs, pads=[1, 0, 1, 0], ceil_mode=ceil, count_include_pad=count, **window)
    for padding, count in product(("SAME_UPPER", "SAME_LOWER", "VALID"), (0, 1)):
        yield form(*inputs, auto_pad=padding, count_include_pad=count, ceil_mode=count, **window)
    yield form(*operand(draw, np.int8, n, s, 7), *inputs[3:], kernel_shape=[3])
    yield form(*inputs, channels_last=1, refused="channels_last", **window)


@lists("QLinearConcat")
def concat(draw, n, s):
    for dtype, axis in zip(TYPES, (1, -2), strict=True):
        parts = [x for rows in (s, 1, 2) for x in operand(draw, dtype, n, rows, 4)]
        yield form(*parameters(draw, dtype), *parts, axis=axis)


@lists("QLinearWhere")
def where(draw, n, s):
    for dtype in TYPES:
        branches = [*operand(draw, dtype, n, s, 4), *operand(draw, dtype, 4)]
        yield form(draw.floats(s, 4) > 0, *branches, *parameters(draw, dtype))


@lists("QLinearSoftmax")
def softmax(draw, n, s):
    for dtype, lowest in zip(TYPES, (0, -128), strict=True):
        inputs = [*operand(draw, dtype, n, s, 4), np.float32(1 / 256), dtype(lowest)]
        for opset, axis in product((12, 13), ({}, {"axis": 1})):
            yield form(*inputs, opset=opset, **axis)
        yield form(*at(inputs, x2=None, x3=np.float32(0.085), x4=dtype(3)), opset=13)


@lists("QGemm")
def gemm(draw, n, s):
    for left, right in [(np.uint8, np.uint8), (np.uint8, np.int8), (np.int8, np.int8)]:
        inputs = [*operand(draw, left, n, 5), *operand(draw, right, 5, s)]
        yield form(*inputs)
        yield form(*inputs, draw.ints(-999, 999, s), *parameters(draw, left), alpha=0.5)
    inputs = [*operand(draw, np.uint8, 5, n), draw.levels(4, 5), draw.scales(4), draw.levels(4)]
    yield form(*inputs, draw.ints(-999, 999, n, 1), transA=1, transB=1, alpha=0.5)


@lists("MatMulIntegerToFloat")
def matmul_integer_to_float(draw, n, s):
    left, right = draw.levels(n, s, 5), draw.levels(5, 4)
    yield form(left, draw.levels(5, 4, dtype=np.int8), draw.scales(), draw.scales())
    yield form(left, right, draw.scales(1), draw.scales(4), np.uint8(120), draw.levels(4), draw.floats(4))
    yield form(left, right, draw.scales(n, s, 1), draw.scales(), np.uint8(120), np.uint8(99))
    yield form(left, draw.levels(n, 5, 4), draw.scales(), draw.scales(n, 1, 4), None, draw.levels(n, 1, 4))


@lists("DynamicQuantizeMatMul")
def dynamic_quantize_matmul(draw, n, s):
    yield form(draw.floats(n, s, 5), draw.levels(5, 4, dtype=np.int8), draw.scales())
    yield form(draw.floats(n, 5), draw.levels(5, 4), draw.scales(4), draw.levels(4), draw.floats(4))
    yield form(0 * draw.floats(5), draw.levels(5, 4), draw.scales(), None, draw.floats(4))


@lists("QEmbedLayerNormalization")
def embed_layer_normalization(draw, n, s):
    tables = [draw.levels(7, 4), draw.levels(5, 4), draw.levels(2, 4), *draw.levels(2, 4)]
    mask = (np.arange(s) < draw.ints(0, 4, n, 1)).astype(np.int32)
    inputs = [draw.ints(0, 7, n, s), draw.ints(0, 2, n, s), *tables, mask, *draw.scales(5), *draw.levels(5)]
    yield form(*inputs, epsilon=0.1)
    yield form(*at(inputs, x1=None, x4=None, x7=None, x10=None, x15=None))
    signed = [x if x.dtype != np.uint8 else (x // 2).astype(np.int8) - np.int8(64) for x in inputs]
    yield form(*signed)


@lists("DynamicQuantizeLSTM")
def lstm(draw, n, s):
    for direction, count in {"forward": 1, "reverse": 1, "bidirectional": 2}.items():
        settings = {"hidden_size": 2, "direction": direction}
        x, zero = draw.floats(s, n, 5), np.zeros(count, np.int8)
        weights = [draw.levels(count, size, 8, dtype=np.int8) for size in (5, 2)]
        ends = None if s else np.zeros(n, np.int32)  # Or else the kernel leaves Y_h uninitialised.
        inputs = [x, *weights, None, ends, *[None] * 3, draw.scales(count), zero, draw.scales(count), zero]
        yield form(*inputs, **settings)
        inputs[3:8] = draw.floats(count, 16), ends, *draw.floats(2, count, n, 2), draw.floats(count, 6)
        for lengths in ([s, min(s, 1)], [min(s, 1), min(s, 2)]):
            yield form(*at(inputs, x4=np.int32(lengths[:n])), **settings)
    yield form(*at(inputs, x4=np.int32([0, s][:n])), outputs=(0,), **settings)
    for_each_gate = [draw.scales(2, 8), np.full((2, 8), 120, np.uint8)] * 2
    unsigned = [x, draw.levels(2, 5, 8), draw.levels(2, 2, 8), *inputs[3:8], *for_each_gate]
    yield form(*unsigned, clip=0.8, input_forget=1, **settings)
    names = ["HardSigmoid", "Tanh", "LeakyRelu", "Sigmoid", "ScaledTanh", "Softsign"]
    yield form(
        *inputs, activations=names, activation_alpha=[0.3, 0.2, 0.9], activation_beta=[0.4, 0.7], **settings
    )


@lists("MatMulNBits")
def matmul_n_bits(draw, n, s):
    for bits in (2, 8, 4):
        inputs = [draw.floats(n, s, 40), draw.levels(3, 3, 2 * bits), draw.floats(3, 3) / 2**bits]
        settings = {"K": 40, "N": 3, "bits": bits, "block_size": 16}
        yield form(*inputs, **settings)
        yield form(*inputs, draw.levels(3, -(-3 * bits // 8)), None, draw.floats(3), **settings)
    yield form(*inputs, draw.floats(3, 3), **settings)
    yield form(*inputs[:2], inputs[2].ravel(), draw.levels(6), **settings)
    for zeros, refused in [(None, ""), (draw.floats(3, 3), ""), (draw.levels(3, 2), "g_idx")]:
        yield form(*inputs, zeros, draw.ints(0, 3, 40), refused=refused, **settings)
    yield form(draw.floats(40), *inputs[1:], accuracy_level=1, **settings)
    # This lets a kernel round X to 8 bits, and does not oblige it to.
    yield form(*inputs, accuracy_level=4, atol=0.05, **settings)
    yield form(*inputs, weight_prepacked=1, refused="weight_prepacked", **settings)
    yield form(*inputs, **settings | {"bits": 3}, refused="3 bits")


@lists("MatMulBnb4")
def matmul_bnb4(draw, n, s):
    weights, settings = (draw.levels(53), draw.between(0.5, 2, 7)), {"K": 21, "N": 5, "block_size": 16}
    yield form(draw.floats(n, s, 21), *weights, quant_type=0, **settings)
    yield form(draw.floats(n, 21), *weights, quant_type=1, training_mode=1, **settings)
    yield form(draw.floats(n, 5), *weights, quant_type=1, transB=0, refused="transB", **settings)
    yield form(draw.floats(n, 21), *weights, quant_type=2, refused="quant_type 2", **settings)


@lists("GatherBlockQuantized")
def gather_block_quantized(draw, n, s):
    indices = draw.ints(-5, 5, n, s, dtype=np.int64)
    for dtype, low in [(ml_dtypes.int4, -8), (ml_dtypes.uint4, 0)]:
        data, zeros = (draw.ints(low, low + 16, 5, size, dtype=dtype) for size in (40, 3))
        yield form(data, indices, draw.floats(5, 3), block_size=16)
        yield form(data, indices.astype(np.int32), draw.floats(5, 3), zeros, block_size=16)
        yield form(data, indices * 7, draw.floats(5, 3), zeros, block_size=16, gather_axis=-1)
    yield form(data, np.array([-6, 5, 1]), draw.floats(5, 1))
    yield form(data.T.copy(), np.array(2), draw.floats(3, 5), block_size=16, gather_axis=1, quantize_axis=0)
    for bits in (2, 4, 8):
        inputs = [draw.levels(5, 6 * bits), indices, draw.floats(5, 3)]
        yield form(*inputs, bits=bits, block_size=16)
        yield form(*inputs, draw.levels(5, -(-3 * bits // 8)), bits=bits, block_size=16)
    yield form(draw.levels(5, 2, 16), indices, draw.floats(5, 2, 2), block_size=16, quantize_axis=-1)
    yield form(draw.levels(5, 32, 2), indices, draw.floats(5, 2, 4), block_size=16, refused="quantize_axis")
    yield form(data.astype(ml_dtypes.float8_e4m3fn), indices, draw.floats(5, 1), refused="float8_e4m3fn")
