"""What onnxruntime's static quantiser writes: operators from integers to integers."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from gradcheck.errors import InputError
from gradcheck.graph.builder import GraphBuilder
from gradcheck.graph.definitions import registry
from gradcheck.graph.definitions.registry import plus
from gradcheck.graph.narrow_types import NARROW_OPSET
from gradcheck.graph.values import FLOAT32, Value

define = partial(registry.define, widened=False)

# Before this opset, Softmax works on all axes from `axis` on, taken together.
_SINGLE_AXIS_SOFTMAX = 13


@define("QuantizeLinear", opset=NARROW_OPSET)
def quantize_linear(
    b: GraphBuilder, x: Value, scale: Value, zero: Value | None = None, *, axis: int = 1
) -> Value:
    """The standard QuantizeLinear, which has the same types from opset 21."""
    return b.QuantizeLinear(b.widen(x), b.widen(scale), zero, axis=axis)


@define("DequantizeLinear", widened=True, opset=NARROW_OPSET)
def dequantize_linear(
    b: GraphBuilder, x: Value, scale: Value, zero: Value | None = None, *, axis: int = 1
) -> Value:
    """The standard DequantizeLinear, which has the same types from opset 21."""
    return b.DequantizeLinear(x, scale, zero, axis=axis)


def _requantized(b: GraphBuilder, y: Value, like: Value, scale: Value, zero: Value | None = None) -> Value:
    return b.QuantizeLinear(y, scale, b.constant(0, like) if zero is None else zero)


def _between_quantisers(
    b: GraphBuilder, name: str, arity: int, inputs: Sequence[Any], **attributes: Any
) -> Value:
    """The inputs are each operand with its scale and zero point, and then those of the result."""
    operands = [b.DequantizeLinear(*inputs[3 * index : 3 * index + 3]) for index in range(arity)]
    return _requantized(b, b.op(name, *operands, **attributes), inputs[0], *inputs[3 * arity :])


@define("QGemm")
def quantized_gemm(
    b: GraphBuilder,
    left: Value,
    left_scale: Value,
    left_zero: Value,
    right: Value,
    right_scale: Value,
    right_zero: Value,
    bias: Value | None = None,
    scale: Value | None = None,
    zero: Value | None = None,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    """MatMulInteger plus an integer bias, scaled, and quantised again if the result has a scale."""
    left, right = (b.Transpose(x) if flipped else x for x, flipped in ((left, transA), (right, transB)))
    total = b.cast(plus(b.MatMulInteger(left, right, left_zero, right_zero), bias), FLOAT32)
    y = total * (left_scale * right_scale * alpha)
    return y if scale is None else _requantized(b, y, left, scale, zero)


@define("QLinearAdd")
def qlinear_add(b: GraphBuilder, *inputs: Value | None) -> Value:
    """DequantizeLinear, Add, and QuantizeLinear."""
    return _between_quantisers(b, "Add", 2, inputs)


@define("QLinearMul")
def qlinear_mul(b: GraphBuilder, *inputs: Value | None) -> Value:
    """DequantizeLinear, Mul, and QuantizeLinear."""
    return _between_quantisers(b, "Mul", 2, inputs)


@define("QLinearSigmoid")
def qlinear_sigmoid(b: GraphBuilder, *inputs: Value | None) -> Value:
    """DequantizeLinear, Sigmoid, and QuantizeLinear."""
    return _between_quantisers(b, "Sigmoid", 1, inputs)


@define("QLinearLeakyRelu")
def qlinear_leaky_relu(b: GraphBuilder, *inputs: Value | None, alpha: float | None = None) -> Value:
    """DequantizeLinear, LeakyRelu, and QuantizeLinear."""
    return _between_quantisers(b, "LeakyRelu", 1, inputs, alpha=alpha)


def _refuse_layout(channels_last: int) -> None:
    if channels_last:
        raise InputError("channels_last lays its input out for one processor; use the unoptimised file")


@define("QLinearGlobalAveragePool")
def qlinear_global_average_pool(b: GraphBuilder, *inputs: Any, channels_last: int = 0) -> Value:
    """DequantizeLinear, GlobalAveragePool, and QuantizeLinear."""
    _refuse_layout(channels_last)
    x = b.DequantizeLinear(*inputs[:3])
    # onnxruntime's GlobalAveragePool, unlike this operator, refuses a tensor without channels.
    y = b.GlobalAveragePool(x) if x.shape is None else b.ReduceMean(x, list(range(2, x.rank)))
    return _requantized(b, y, inputs[0], *inputs[3:])


@define("QLinearAveragePool")
def qlinear_average_pool(
    b: GraphBuilder,
    *inputs: Any,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int | None = None,
    count_include_pad: int | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
    channels_last: int = 0,
) -> Value:
    """DequantizeLinear, AveragePool, and QuantizeLinear."""
    _refuse_layout(channels_last)
    x, count = b.DequantizeLinear(*inputs[:3]), len(kernel_shape)
    pool = partial(b.AveragePool, kernel_shape=kernel_shape, strides=strides)
    y = pool(x, auto_pad=auto_pad, pads=pads, ceil_mode=ceil_mode, count_include_pad=count_include_pad)
    if ceil_mode and count_include_pad and "SAME" not in auto_pad:
        # Unlike AveragePool, it also counts the part of a last window that overhangs the pads.
        pads, axes = pads or [0] * 2 * count, list(range(2, 2 + count))
        ends = [pad + stride - 1 for pad, stride in zip(pads[count:], strides or [1] * count, strict=True)]
        whole = pool(b.Pad(x, [*pads[:count], *ends], axes=axes))
        y = b.hint(b.Slice(whole, [0] * count, b.shape(y, 2), axes), y.shape)
    return _requantized(b, y, inputs[0], *inputs[3:])


@define("QLinearConcat")
def qlinear_concat(b: GraphBuilder, scale: Value, zero: Value, *inputs: Value, axis: int) -> Value:
    """DequantizeLinear, Concat, and QuantizeLinear."""
    return _between_quantisers(b, "Concat", len(inputs) // 3, [*inputs, scale, zero], axis=axis)


@define("QLinearWhere")
def qlinear_where(b: GraphBuilder, condition: Value, *inputs: Value) -> Value:
    """DequantizeLinear, Where, and QuantizeLinear."""
    y = b.Where(condition, b.DequantizeLinear(*inputs[:3]), b.DequantizeLinear(*inputs[3:6]))
    return _requantized(b, y, inputs[0], *inputs[6:])


@define("QLinearSoftmax")
def qlinear_softmax(
    b: GraphBuilder,
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    scale: Value,
    zero: Value,
    *,
    opset: int,
    axis: int = -1,
) -> Value:
    """DequantizeLinear, the Softmax of `opset`, and QuantizeLinear with a whole number of levels up to 1."""
    real = b.DequantizeLinear(x, x_scale, x_zero)
    if opset < _SINGLE_AXIS_SOFTMAX:
        y = b.reshape_like(b.Softmax(b.Flatten(real, axis=axis)), x)
    else:
        y = b.Softmax(real, axis=axis)
    return _requantized(b, y, x, b.Reciprocal(b.Floor(b.Reciprocal(scale))), zero)
