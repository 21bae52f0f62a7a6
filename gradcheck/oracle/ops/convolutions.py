"""Convolutions, as matrix products with the unfolded input."""

import math

import numpy as np

from gradcheck.oracle.compiler import NodeInfo
from gradcheck.oracle.interpolation import cell_of, interpolate, linear_taps, zero_outside
from gradcheck.oracle.ops.shape import agree
from gradcheck.oracle.registry import Choose, Disputed, Inexact, kernel
from gradcheck.oracle.values import Array, Ints, ints, per_channel, reshaped, within_limit
from gradcheck.oracle.windows import WindowAxis, per_axis, shared_windows, sliding

# The unfolded input is built for a few samples at a time, of about this many elements (128 MiB).
_UNFOLDED_ELEMENTS = 2**24

_SHORT_KERNEL = "with SAME pads and a kernel shorter than the stride, onnxruntime's output is shorter too"
_BEYOND_REACH = "the text's formula gives negative pads, which onnx.reference splits and onnxruntime does not"
_ODD_PAD = "before opset 11 the text puts an odd pad on one side in its formula, and on the other in words"


def _kernel_of(x: Array, w: Array, kernel_shape: Ints | None) -> tuple[int, ...]:
    if w.ndim != x.ndim or (kernel_shape and tuple(kernel_shape) != w.shape[3:]):
        raise ValueError(f"weights of shape {w.shape[1:]} fit neither the input's rank nor kernel_shape")
    return w.shape[3:]


def _filtered(columns: Array, w: Array, group: int) -> Array:
    """Columns (N, C, taps, windows) and weights (M, C / group, ...) to (N, M, windows), at each point."""
    _, batch, channels, taps, windows = columns.shape
    maps, depth = w.shape[1], w.shape[2] * taps
    if channels != w.shape[2] * group or maps % group:
        raise ValueError(f"weights of shape {w.shape[1:]} do not fit {channels} channels in {group} groups")
    y = reshaped(w, 1, group, maps // group, depth) @ reshaped(columns, batch, group, depth, windows)
    return reshaped(y, batch, maps, windows)


def _biased(y: Array, bias: Array | None) -> Array:
    if bias is not None and bias.shape[1:] != y.shape[2:3]:
        raise ValueError(f"a bias of shape {bias.shape[1:]} does not fit {y.shape[2]} channels")
    return y if bias is None else y + per_channel(bias, y.ndim)


@kernel("Conv", does="contract")
def conv(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    auto_pad: str,
    dilations: Ints | None = None,
    group: int,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Array:
    windows = sliding(x.shape[3:], _kernel_of(x, w, kernel_shape), strides, dilations, pads, auto_pad)
    within_limit([x.shape[1], w.shape[1], *windows.counts])
    step = max(1, _UNFOLDED_ELEMENTS // max(1, len(x) * x.shape[2] * windows.places.size))
    parts = [
        _filtered(windows.unfold(x[:, i : i + step], 0), w, group) for i in range(0, x.shape[1] or 1, step)
    ]
    y = parts[0] if len(parts) == 1 else np.concatenate(parts, 1)
    return _biased(windows.image(y), bias)


@kernel("ConvTranspose", does="contract")
def conv_transpose(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    auto_pad: str,
    dilations: Ints | None = None,
    group: int,
    kernel_shape: Ints | None = None,
    output_padding: Ints | None = None,
    output_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
    node: NodeInfo,
    disputed: Disputed,
) -> Array:
    """Each input element is a window over the output. A size beyond their reach adds zeros at the end."""
    _, batch, channels, *counts = x.shape
    rank, kernel_shape = len(counts), _kernel_of(x, w, kernel_shape)
    strides, dilations = per_axis(strides, rank), per_axis(dilations, rank)
    pads, extra = per_axis(pads, 2 * rank, 0), per_axis(output_padding, rank, 0)
    axes = []
    for i, count in enumerate(counts):
        full = strides[i] * (count - 1) + extra[i] + (kernel_shape[i] - 1) * dilations[i] + 1
        if output_shape or auto_pad.startswith("SAME"):
            size = output_shape[i - rank] if output_shape else count * strides[i]
            total, is_upper = full - size, auto_pad == "SAME_UPPER"
            if total < 0 and not output_shape and disputed(_SHORT_KERNEL):
                size, total = full, 0
            if total < 0 and not ((total < -1 or is_upper) and disputed(_BEYOND_REACH)):
                total = 0
            is_upper ^= node.version < 11 and total % 2 == 1 and disputed(_ODD_PAD)
            before = total // 2 if is_upper else total - total // 2
        else:
            size, before = full - pads[i] - pads[rank + i], pads[i]
        axes.append(
            WindowAxis(size, kernel_shape[i], strides[i], dilations[i], before, full - size - before, count)
        )
    maps, taps, length = w.shape[2], math.prod(kernel_shape), math.prod(counts)
    within_limit([batch, group * maps, *(max(axis.size, 0) for axis in axes)])
    filters = reshaped(w, 1, group, channels // group, maps * taps).swapaxes(-1, -2)
    columns = filters @ reshaped(x, batch, group, channels // group, length)
    return _biased(
        shared_windows(tuple(axes)).fold(reshaped(columns, batch, group * maps, taps, length)), bias
    )


@kernel("Col2Im", fixed=(1, 2), sizing=(1, 2))
def col2im(
    x: Array,
    image_shape: Array,
    block_shape: Array,
    *,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Array:
    _, batch, depth, blocks = x.shape
    taps = math.prod(ints(block_shape))
    windows = sliding(image_shape, block_shape, strides, dilations, pads)
    return windows.fold(reshaped(x, batch, depth // taps, taps, blocks))


@kernel("DeformConv", does="contract")
def deform_conv(
    x: Array,
    w: Array,
    offset: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    *,
    dilations: Ints | None = None,
    group: int,
    kernel_shape: Ints | None = None,
    offset_group: int,
    pads: Ints | None = None,
    strides: Ints | None = None,
    choose: Choose,
    inexact: Inexact,
) -> Array:
    """The branch is the cell in which each sample falls."""
    _, batch, channels, *sizes = x.shape
    windows = sliding(sizes, _kernel_of(x, w, kernel_shape), strides, dilations, pads)
    (taps, count), planes, rank = windows.places.shape, batch * offset_group, len(sizes)
    agree("the offsets' batch and channels", offset.shape[1:3], (batch, offset_group * taps * rank))
    at = reshaped(offset, planes, taps, rank, count).swapaxes(2, 3) + np.array(windows.coordinates())
    at = inexact(reshaped(at, planes, rank, taps * count))
    cell = choose(cell_of(at))
    neighbours = [zero_outside(linear_taps(at[:, :, i], cell[:, :, i]), size) for i, size in enumerate(sizes)]
    columns = interpolate(reshaped(x, planes, channels // offset_group, *sizes), neighbours)
    if mask is not None:
        columns = columns * reshaped(mask, planes, 1, taps * count)
    y = _filtered(reshaped(columns, batch, channels, taps, count), w, group)
    return _biased(windows.image(y), bias)
