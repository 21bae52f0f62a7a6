"""What onnxruntime's quantisers of weights write: tables of a few bits, with a scale for each block."""

import math

import numpy as np
from numpy.typing import ArrayLike

from gradcheck.errors import InputError
from gradcheck.graph.builder import GraphBuilder, Size
from gradcheck.graph.definitions.registry import define, plus, refuse
from gradcheck.graph.narrow_types import NARROW_OPSET
from gradcheck.graph.values import INT64, Value

_BYTE = 8

# What the sixteen codes stand for, by MatMulBnb4's `quant_type`: 4-bit floats, or QLoRA's normal floats.
_FP4 = np.array([0, 1 / 16, 8, 12, 4, 6, 2, 3]) / 12
_NF4_NEGATIVE = [-1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036]
_NF4_POSITIVE = [0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1]
_CODES = {0: np.array([*_FP4, *-_FP4]), 1: np.array([*_NF4_NEGATIVE, 0, *_NF4_POSITIVE])}


def _fields(bits: int) -> np.ndarray:
    """For each byte, the numbers of so many bits that it holds, from the lowest."""
    refuse(**{f"weights of {bits} bits": _BYTE % bits})
    return (np.arange(2**_BYTE)[:, None] >> np.arange(0, _BYTE, bits)) % 2**bits


def _unpacked(b: GraphBuilder, octets: Value, table: ArrayLike, like: Value) -> Value:
    """Each byte's row of the table, end to end along the last axis."""
    *lead, last = b.dims(octets)
    shape = [*lead, last * np.shape(table)[1]]
    return b.hint(b.reshape(b.Gather(b.constant(table, like), b.cast(octets, "int32")), shape), shape)


def _repeated(b: GraphBuilder, per_block: Value, axis: int, block_size: int, count: Size) -> Value:
    return b.Gather(per_block, b.arange(count) / block_size, axis=axis)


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
        raise InputError("weight_prepacked lays its weights out for one processor; use the unoptimised file")
    if groups is not None and zero_points is not None and not zero_points.is_float:
        raise InputError("it has g_idx and packed zero_points, which onnxruntime's CPU kernel then ignores")
    fields, blocks = _fields(bits), math.ceil(K / block_size)

    def unpacked(octets: Value, count: int) -> Value:
        return b.slice(_unpacked(b, b.Reshape(octets, [N, -1]), fields, x), 1, 0, count)

    def per_weight(per_block: Value) -> Value:
        per_block = b.reshape(per_block, [N, blocks])
        return (
            _repeated(b, per_block, 1, block_size, K)
            if groups is None
            else b.Gather(per_block, groups, axis=1)
        )

    zeros: Value | int = 2 ** (bits - 1)
    if zero_points is not None:
        zeros = per_weight(zero_points if zero_points.is_float else unpacked(zero_points, blocks))
    weights = b.hint((unpacked(packed, K) - zeros) * per_weight(scales), [N, K])
    return plus(x @ b.Transpose(weights), bias)


@define("MatMulBnb4")
def matmul_bnb4(
    b: GraphBuilder,
    x: Value,
    packed: Value,
    scales: Value,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: int = 1,
    training_mode: int = 0,
) -> Value:
    """X times weights that are FP4 or NF4 codes, each block of them times its scale."""
    refuse(**{f"quant_type {quant_type}": quant_type not in _CODES})
    if not transB:
        raise InputError("it has transB = 0, which onnxruntime's CPU kernel ignores")
    table = _CODES[quant_type][_fields(4)[:, ::-1]].astype(np.float32)
    codes = b.slice(_unpacked(b, b.Reshape(packed, [-1]), table, x), 0, 0, N * K)
    # The blocks run on from row to row, so each is made a row of its own.
    blocks = math.ceil(N * K / block_size)
    rows = b.reshape(b.Pad(codes, [0, blocks * block_size - N * K]), [blocks, block_size])
    flat = b.reshape(rows * b.reshape(scales, [blocks, 1]), [blocks * block_size])
    weights = b.reshape(b.slice(flat, 0, 0, N * K), [N, K])
    return x @ b.Transpose(weights)


@define("GatherBlockQuantized", opset=NARROW_OPSET)
def gather_block_quantized(
    b: GraphBuilder,
    data: Value,
    indices: Value,
    scales: Value,
    zero_points: Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    """Gather from a table that is dequantised in blocks. An index out of range gives zeros."""
    refuse(**{f"data of type {data.dtype}": data.dtype.name not in ("uint8", "uint4", "int4")})
    is_packed = data.dtype == np.uint8
    axis, blocked = gather_axis % data.rank, quantize_axis % data.rank
    if is_packed and blocked != data.rank - 1:
        raise InputError("its definition does not cover packed data whose quantize_axis is not the last")
    count, chosen = b.scalar(b.dim(data, axis)), b.cast(b.reshape(indices, [b.size(indices)]), INT64)
    chosen = b.Where(chosen < 0, chosen + count, chosen)
    is_inside = (chosen >= 0) & (chosen < count)
    chosen = b.Where(is_inside, chosen, 0)

    def gathered(table: Value, at: Value) -> Value:
        if table.is_float:
            return b.Gather(table, at, axis=axis)
        if is_packed:
            return _unpacked(b, b.Gather(table, at, axis=axis), _fields(bits), scales)
        return b.cast(b.Gather(b.cast(table, "int8"), at, axis=axis), scales)  # Gather takes no 4-bit type.

    levels = gathered(data, chosen)

    def per_element(per_block: Value) -> Value:
        if blocked == axis:
            return gathered(per_block, chosen / block_size)
        return _repeated(b, gathered(per_block, chosen), blocked, block_size, b.dim(levels, blocked))

    zeros = (2 ** (bits - 1) if is_packed else 0) if zero_points is None else per_element(zero_points)
    sizes = b.dims(levels)
    is_inside = b.reshape(is_inside, [sizes[axis], *[1] * (data.rank - 1 - axis)])
    y = b.Where(is_inside, (levels - zeros) * per_element(scales), 0)
    shape = [*sizes[:axis], *b.dims(indices), *sizes[axis + 1 :]]
    return b.hint(b.reshape(y, shape), shape)
