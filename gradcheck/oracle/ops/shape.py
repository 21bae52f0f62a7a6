"""Operators that retype, reshape, join, cut, pad or rearrange a tensor."""

import math
from typing import Any

import numpy as np
import onnx

from gradcheck.oracle.compiler import NodeInfo
from gradcheck.oracle.ops.delegated import on_reference
from gradcheck.oracle.registry import Choose, kernel
from gradcheck.oracle.values import (
    FLOAT64,
    Array,
    Ints,
    RuntimeValue,
    axis_of,
    ints,
    matrix,
    position,
    reshaped,
    spread,
    spread_all,
    widen,
    with_ndim,
    within_limit,
)
from gradcheck.protos import FLOATS


def along(axis: int, index: slice | Array | int) -> tuple[slice | Array | int, ...]:
    return (*[slice(None)] * axis, index)


def agree(what: str, *sizes: object) -> None:
    """For sizes that the standard wants equal, where NumPy would broadcast or reshape them."""
    if len(set(sizes)) > 1:
        raise ValueError(f"{what} must agree, but are {', '.join(map(str, sizes))}")


@kernel("Identity", does="reshape", raw=True, unjittered=(0,))
def identity(x: RuntimeValue) -> RuntimeValue:
    return x


@kernel("Shape", does="measure", raw=True, discrete=True, unjittered=(0,))
def shape_of(x: Array, *, start: int = 0, end: int | None = None) -> Array:
    return np.array([x.shape[1:][start:end]], np.int64)


@kernel("Size", does="measure", raw=True, discrete=True, unjittered=(0,))
def size_of(x: Array) -> Array:
    return np.array([math.prod(x.shape[1:])], np.int64)


@kernel("Reshape", does="reshape", fixed=(1,), sizing=(1,), raw=True)
def reshape(x: Array, shape: Ints, *, allowzero: int = 0) -> Array:
    sizes = [x.shape[i] if n == 0 and not allowzero else n for i, n in enumerate(ints(shape), 1)]
    if min(sizes, default=0) < -1:
        raise ValueError(f"{sizes} is not a shape")
    return reshaped(x, *sizes)


@kernel("Flatten", does="reshape", raw=True)
def flatten(x: Array, *, axis: int) -> Array:
    return matrix(x, x.ndim if axis == x.ndim - 1 else axis_of(x, axis))


@kernel("Squeeze", does="reshape", fixed=(1,), raw=True)
def squeeze(x: Array, axes: Ints | None = None) -> Array:
    if axes is None:
        return reshaped(x, *(n for n in x.shape[1:] if n != 1))
    return x.squeeze(tuple({axis_of(x, axis) for axis in ints(axes)}))


@kernel("Unsqueeze", does="reshape", fixed=(1,), raw=True)
def unsqueeze(x: Array, axes: Ints) -> Array:
    new = ints(axes)
    return np.expand_dims(x, [position(axis, x.ndim - 1 + len(new)) for axis in new])


@kernel("Transpose", does="move", raw=True)
def transpose(x: Array, *, perm: Ints | None = None) -> Array:
    return x.transpose(
        0, *(range(x.ndim - 1, 0, -1) if perm is None else [axis_of(x, axis) for axis in perm])
    )


@kernel("Expand", does="move", fixed=(1,), sizing=(1,), raw=True)
def expand(x: Array, shape: Array) -> Array:
    sizes = within_limit(np.broadcast_shapes(x.shape[1:], tuple(ints(shape))))
    return np.broadcast_to(with_ndim(x, len(sizes) + 1), (len(x), *sizes))


@kernel("Tile", does="move", fixed=(1,), sizing=(1,), raw=True)
def tile(x: Array, repeats: Array) -> Array:
    within_limit([n * times for n, times in zip(x.shape[1:], ints(repeats), strict=True)])
    return np.tile(x, (1, *ints(repeats)))


@kernel("Concat", raw=True)
def concat(*inputs: Array, axis: int) -> Array:
    within_limit([sum(math.prod(x.shape[1:]) for x in inputs)])
    return np.concatenate(spread_all(inputs), axis_of(inputs[0], axis))


def pieces(x: Array, axis: int, sizes: list[int]) -> list[Array]:
    if sum(sizes) != x.shape[axis] or min(sizes, default=0) < 0:
        raise ValueError(f"cannot split {x.shape[axis]} elements into {sizes}")
    return [x[along(axis, slice(end - size, end))] for size, end in zip(sizes, np.cumsum(sizes), strict=True)]


@kernel("Split", fixed=(1,), raw=True)
def split(
    x: Array, split: Ints | None = None, *, axis: int, num_outputs: int | None = None, node: NodeInfo
) -> tuple[Array, ...]:
    axis = axis_of(x, axis)
    if split is None or not len(split):
        count = num_outputs or len(node.proto.output)
        size = -(-x.shape[axis] // count)
        split = [min(size, max(0, x.shape[axis] - index * size)) for index in range(count)]
    return tuple(pieces(x, axis, ints(split)))


@kernel("Slice", does="move", fixed=(1, 2, 3, 4), raw=True)
def slice_(x: Array, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None) -> Array:
    index = [slice(None)] * x.ndim
    count = len(ints(starts))
    axes, steps = range(count) if axes is None else axes, [1] * count if steps is None else steps
    for start, end, axis, step in zip(ints(starts), ints(ends), ints(axes), ints(steps), strict=True):
        # Going backwards, ONNX clamps a start before the first element to it. Python gives nothing there.
        index[axis_of(x, axis)] = slice(max(start, -x.shape[axis_of(x, axis)]), end, step)
    return x[tuple(index)]


def pad_constant(x: Array, widths: list[tuple[int, int]], value: Array | float | str) -> Array:
    """`widths` are for the last axes of `x`, and may not be negative."""
    if not any(map(any, widths)):
        return x
    widths = [(0, 0)] * (x.ndim - len(widths)) + widths
    shape = within_limit([before + n + after for n, (before, after) in zip(x.shape, widths, strict=True)])
    y = np.full(shape, value, x.dtype)
    y[tuple(slice(before, before + n) for n, (before, _) in zip(x.shape, widths, strict=True))] = x
    return y


@kernel("Pad", fixed=(1, 3), sizing=(1,), raw=True)
def pad(
    x: Array, pads: Ints, value: Array | float | None = None, axes: Ints | None = None, *, mode: str
) -> Array:
    """Negative pads crop first, so the other modes repeat only what is left."""
    padded = range(1, x.ndim) if axes is None else [axis_of(x, axis) for axis in ints(axes)]
    amounts, widths = ints(pads), [(0, 0)] * x.ndim
    for axis, before, after in zip(padded, amounts[: len(padded)], amounts[len(padded) :], strict=True):
        size = x.shape[axis] + before + after
        if size < 0:
            raise ValueError(f"cannot crop {-before - after} of {x.shape[axis]} elements")
        x = x[along(axis, slice(max(-before, 0), max(x.shape[axis] + min(after, 0), 0)))]
        leading = min(max(before, 0), size)
        widths[axis] = (leading, size - leading - x.shape[axis])
    if mode == "constant":
        if isinstance(value, np.ndarray):
            value = reshaped(value, *[1] * (x.ndim - 1))
            return pad_constant(spread(x, max(len(x), len(value))), widths, value)
        return pad_constant(x, widths, value or ("" if x.dtype.kind in "OU" else 0))
    if mode not in ("edge", "reflect", "wrap"):
        raise ValueError(f"unknown mode {mode!r}")
    within_limit([n + sum(width) for n, width in zip(x.shape, widths, strict=True)])
    for axis, width in enumerate(widths):
        if any(width):
            x = x.take(np.pad(np.arange(x.shape[axis]), width, mode), axis)  # type: ignore[call-overload]
    return x


@kernel("CenterCropPad", fixed=(1,), sizing=(1,), raw=True)
def center_crop_pad(x: Array, shape: Array, *, axes: Ints | None = None) -> Array:
    axes = range(x.ndim - 1) if axes is None else axes
    growth = [size - x.shape[axis_of(x, axis)] for axis, size in zip(axes, ints(shape), strict=True)]
    before = [int(amount / 2) for amount in growth]
    return pad(x, before + [a - b for a, b in zip(growth, before, strict=True)], None, axes, mode="constant")


@kernel("Trilu", fixed=(1,), raw=True)
def trilu(x: Array, k: Array | None = None, *, upper: int) -> Array:
    diagonal = np.arange(x.shape[-1]) - np.arange(x.shape[-2])[:, None]
    offset = 0 if k is None else k.item()
    return np.where(diagonal >= offset if upper else diagonal <= offset, x, np.zeros((), x.dtype))


@kernel("DepthToSpace", raw=True)
def depth_to_space(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    _, batch, channels, height, width = x.shape
    depth = channels // blocksize**2
    if mode == "DCR":
        y = reshaped(x, batch, blocksize, blocksize, depth, height, width).transpose(0, 1, 4, 5, 2, 6, 3)
    else:
        y = reshaped(x, batch, depth, blocksize, blocksize, height, width).transpose(0, 1, 2, 5, 3, 6, 4)
    return reshaped(y, batch, depth, height * blocksize, width * blocksize)


@kernel("SpaceToDepth", raw=True)
def space_to_depth(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    _, batch, channels, height, width = x.shape
    rows, columns = height // blocksize, width // blocksize
    y = reshaped(x, batch, channels, rows, blocksize, columns, blocksize)
    y = y.transpose(0, 1, 4, 6, 2, 3, 5) if mode == "DCR" else y.transpose(0, 1, 2, 4, 6, 3, 5)
    return reshaped(y, batch, channels * blocksize**2, rows, columns)


@kernel("Cast", does="convert", raw=True)
def cast(x: Array, *, to: int, node: NodeInfo, choose: Choose, **conversion: Any) -> Array:
    """From a float to an integer or a boolean, the branch is the result."""
    dtype = node.dtype(to)
    if x.dtype == dtype:
        return x
    if dtype in FLOATS and x.dtype.kind not in "OUS":
        return x.astype(FLOAT64, copy=False).astype(dtype, copy=False)
    if dtype.kind in "iub" and x.dtype.kind in "iub":
        return x.astype(dtype)
    if dtype.kind in "iub" and x.dtype in FLOATS:
        return choose(widen(x).astype(dtype))
    target = onnx.helper.np_dtype_to_tensor_dtype(dtype)
    proto = onnx.helper.make_node("Cast", ["x"], ["y"], to=target, **conversion)
    (y,) = on_reference(proto, node.compiler.opsets, [x])
    return y


@kernel("CastLike", does="convert", raw=True, unjittered=(1,))
def cast_like(x: Array, like: Array, *, node: NodeInfo, choose: Choose, **conversion: Any) -> Array:
    return cast(
        x, to=onnx.helper.np_dtype_to_tensor_dtype(like.dtype), node=node, choose=choose, **conversion
    )


@kernel("BitCast", raw=True, unjittered=(0,))
def bit_cast(x: Array, *, to: int, node: NodeInfo) -> Array:
    """To its own type it is the identity. To another, a float held as float64 first goes back to its own."""
    source, target = x.dtype, np.dtype(onnx.helper.tensor_dtype_to_np_dtype(to))
    if source == FLOAT64 and not node.compiler.rounded:
        source = node.declared_dtype(0) if target.itemsize == 2 else np.dtype(f"f{target.itemsize}")
    if source == target:
        return x
    if source.itemsize != target.itemsize:
        raise TypeError(f"{source} and {target} differ in width")
    return np.ascontiguousarray(x, source).view(target).astype(node.dtype(to))


@kernel("ReverseSequence", fixed=(1,), raw=True)
def reverse_sequence(x: Array, lengths: Array, *, batch_axis: int, time_axis: int) -> Array:
    axes = (axis_of(x, batch_axis), axis_of(x, time_axis))
    x = np.moveaxis(x, axes, (1, 2))
    time, ends = np.arange(x.shape[2]), lengths[:, None]
    return np.moveaxis(
        x[:, np.arange(x.shape[1])[:, None], np.where(time < ends, ends - 1 - time, time)], (1, 2), axes
    )
