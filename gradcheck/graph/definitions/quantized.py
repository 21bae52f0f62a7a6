"""What onnxruntime's quantisers write."""

import math
from typing import Any

import numpy as np

from gradcheck.errors import InputError
from gradcheck.graph.builder import GraphBuilder
from gradcheck.graph.definitions.registry import DEFINITIONS, Definition, define, plus, refuse
from gradcheck.graph.values import FLOAT32, Value
from gradcheck.protos import RUNTIME_DOMAIN

_BYTE = 8


@define("MatMulNBits")
def matmul_n_bits(
    b: GraphBuilder,
    x: Value,
    packed: Value,
    scales: Value,
    zero_points: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Value:
    """X times weights that are unpacked and dequantised in blocks, plus a bias. X keeps its own precision."""
    if weight_prepacked:
        raise InputError("its weights are laid out for one processor; use the unoptimised file")
    if _BYTE % bits:
        raise InputError(f"its definition does not cover weights of {bits} bits")
    fields = b.constant((np.arange(2**_BYTE)[:, None] >> np.arange(0, _BYTE, bits)) % 2**bits, x)
    blocks = math.ceil(K / block_size)

    def unpacked(octets: Value, count: int) -> Value:
        return b.slice(b.Reshape(b.Gather(fields, b.cast(octets, "int32")), [N, -1]), 1, 0, count)

    def per_weight(per_block: Value) -> Value:
        return b.Gather(
            b.reshape(per_block, [N, blocks]), b.arange(K) / block_size if groups is None else groups, axis=1
        )

    zeros: Value | int = 2 ** (bits - 1)
    if zero_points is not None:
        zeros = per_weight(zero_points if zero_points.is_float else unpacked(zero_points, blocks))
    weights = b.hint((unpacked(packed, K) - zeros) * per_weight(scales), [N, K])
    return plus(x @ b.Transpose(weights), bias)


@define("MatMulIntegerToFloat")
def matmul_integer_to_float(
    b: GraphBuilder,
    left: Value,
    right: Value,
    left_scale: Value,
    right_scale: Value,
    left_zero: Value | None = None,
    right_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    """MatMulInteger times both scales, plus a bias."""
    product = b.cast(b.MatMulInteger(left, right, left_zero, right_zero), left_scale)
    return plus(product * (left_scale * right_scale), bias)


@define("DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    b: GraphBuilder,
    x: Value,
    right: Value,
    scale: Value,
    zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    """DynamicQuantizeLinear, then MatMulIntegerToFloat."""
    left, left_scale, left_zero = b.multi("DynamicQuantizeLinear", 3, x)
    return matmul_integer_to_float(b, left, right, left_scale, scale, left_zero, zero, bias)


@define("QuantizeLinear", widened=False)
def quantize_linear(b: GraphBuilder, *inputs: Value, axis: int = 1) -> Value:
    """The standard QuantizeLinear, which has the same types from opset 21."""
    return b.QuantizeLinear(*_standard_types(b, inputs), axis=axis)


@define("DequantizeLinear", widened=False)
def dequantize_linear(b: GraphBuilder, *inputs: Value, axis: int = 1) -> Value:
    """The standard DequantizeLinear, which has the same types from opset 21."""
    return b.DequantizeLinear(*_standard_types(b, inputs), axis=axis)


def _standard_types(b: GraphBuilder, inputs: tuple[Value, ...]) -> tuple[Value, ...]:
    for x in inputs if b.opset < 21 else ():
        refuse(**{f"{x.dtype} before opset 21": x.dtype.name not in ("float32", "int32", "int8", "uint8")})
    return inputs


def _requantized(b: GraphBuilder, y: Value, scale: Value, zero: Value | None, like: Value) -> Value:
    return b.QuantizeLinear(y, scale, b.constant(0, like) if zero is None else zero)


@define("QGemm", widened=False)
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
    return y if scale is None else _requantized(b, y, scale, zero, left)


def _between_quantisers(name: str, arity: int) -> None:
    def definition(b: GraphBuilder, *inputs: Any, channels_last: int = 0, **attributes: Any) -> Value:
        if channels_last:
            raise InputError("its channels are laid out for one processor; use the unoptimised file")
        padded: list[Any] = [*inputs, None]
        operands = [b.DequantizeLinear(*padded[3 * index : 3 * index + 3]) for index in range(arity)]
        scale, zero = padded[3 * arity : 3 * arity + 2]
        return _requantized(b, b.op(name, *operands, **attributes), scale, zero, inputs[0])

    definition.__doc__ = f"DequantizeLinear, {name}, and QuantizeLinear."
    DEFINITIONS[RUNTIME_DOMAIN, f"QLinear{name}"] = Definition(definition, widened=False)


for _name in ("Add", "Mul"):
    _between_quantisers(_name, 2)
for _name in ("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid"):
    _between_quantisers(_name, 1)
