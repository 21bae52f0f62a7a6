"""Quantisation, and other work on bits."""

import ml_dtypes
import numpy as np
import onnx

from gradcheck.oracle.compiler import NodeInfo
from gradcheck.oracle.ops.reductions import extreme
from gradcheck.oracle.ops.shape import agree, cast, pad_constant
from gradcheck.oracle.registry import Choose, kernel
from gradcheck.oracle.values import FLOAT64, Array, align, axis_of, reshaped
from gradcheck.protos import FLOATS


def _fitted(parameter: Array | None, x: Array, axis: int, block_size: int) -> Array | float:
    """A scale or a zero point (one for all, one per slice along `axis`, or one per block), against `x`."""
    if parameter is None:
        return 0.0
    parameter = parameter.astype(FLOAT64)
    if parameter[0].size == 1:
        return reshaped(parameter, *[1] * (x.ndim - 1))
    axis = axis_of(x, axis)
    if block_size:
        agree("the numbers of blocks", parameter.shape[axis], -(-x.shape[axis] // block_size))
        return parameter.take(np.arange(x.shape[axis]) // block_size, axis)
    return reshaped(parameter, *(n if i == axis else 1 for i, n in enumerate(x.shape[1:], 1)))


@kernel("DequantizeLinear", does="convert", raw=True)
def dequantize(
    x: Array,
    scale: Array,
    zero: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    node: NodeInfo,
) -> Array:
    y = (x.astype(FLOAT64) - _fitted(zero, x, axis, block_size)) * _fitted(scale, x, axis, block_size)
    return y.astype(node.dtype(output_dtype) if output_dtype else scale.dtype)


@kernel("QuantizeLinear", does="convert", raw=True, discrete=True)
def quantize(
    x: Array,
    scale: Array,
    zero: Array | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
    node: NodeInfo,
    choose: Choose,
) -> Array:
    """The branch is the result. The quotient has its specified precision: its rounding picks the level."""
    dtype = node.dtype(output_dtype or onnx.TensorProto.UINT8) if zero is None else zero.dtype
    quotient = x.astype(FLOAT64) / _fitted(scale, x, axis, block_size)
    division = node.dtype(precision) if precision else scale.dtype
    if division in FLOATS:
        quotient = quotient.astype(division).astype(FLOAT64)
    shift = _fitted(zero, x, axis, block_size)
    if "int" in dtype.name:
        limits = ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]
        return choose((np.rint(quotient) + shift).clip(limits.min, limits.max).astype(np.int64)).astype(dtype)
    to = onnx.helper.np_dtype_to_tensor_dtype(dtype)
    return choose(cast(quotient + shift, to=to, saturate=saturate, node=node, choose=choose))


@kernel("DynamicQuantizeLinear", raw=True)
def dynamic_quantize(x: Array, *, node: NodeInfo, choose: Choose) -> tuple[Array, Array, Array]:
    """The range always includes 0. If it holds nothing else, the scale is 1."""
    values = pad_constant(reshaped(x, x[0].size).astype(FLOAT64), [(1, 0)], 0)
    low, high = (extreme(largest, values, choose)[:, 0] for largest in (False, True))
    scale = np.where(high == low, 1, (high - low) / np.iinfo(np.uint8).max).astype(x.dtype)
    zero = quantize(-low, scale, node=node, choose=choose)
    return quantize(x, scale, zero, node=node, choose=choose), scale, zero


@kernel("BitShift")
def bit_shift(x: Array, amount: Array, *, direction: str) -> Array:
    """NumPy, too, shifts every bit out for an amount that is negative or too large."""
    return {"LEFT": np.left_shift, "RIGHT": np.right_shift}[direction](*align(x, amount))
