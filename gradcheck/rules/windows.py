"""The geometry of a sliding window, shared by the convolutions and the pools.

Windows are read with Gather along an axis of pixels that has the channels behind it. Runtimes copy such rows
whole, which is several times faster than gathering or scattering single elements.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gradcheck.rules import Builder, Op, Size, Value
from gradcheck.rules.cost import is_large
from gradcheck.rules.parts import is_few

SAME_PADDING = ("SAME_UPPER", "SAME_LOWER")


@dataclass(frozen=True)
class Axis:
    """`count` windows of `kernel` taps each, over `size` pixels with pads `before` and `after` them."""

    size: Size
    count: Size
    kernel: Size
    stride: int
    dilation: int
    before: Size
    after: Size

    @property
    def reach(self) -> Size:
        """The distance from the start of the first window to the end of the last."""
        return (self.count - 1) * self.stride + (self.kernel - 1) * self.dilation + 1

    @property
    def overlap(self) -> Size:
        """The most windows that meet one pixel."""
        return (self.kernel - 1) // self.stride + 1 if self.dilation == 1 else self.kernel

    def positions(self, b: Builder) -> Value:
        """The pixel under each tap, as [count, kernel]. Those in the pads are out of range."""
        starts = b.Unsqueeze(b.arange(self.count) * self.stride - self.before, [1])
        return starts + b.arange(self.kernel) * self.dilation


def spatial_sizes(b: Builder, x: Value, rank: int) -> list[Size]:
    """The sizes of the `rank` axes after the batch and the channels."""
    return [b.dim(x, 2 + axis) for axis in range(rank)]


def window_axes(
    b: Builder, op: Op, image: Value, counts: Sequence[Size], kernel: Sequence[Size]
) -> list[Axis]:
    """The geometry that a node's attributes give to windows over `image`."""
    rank, auto_pad = len(kernel), op.attr("auto_pad")
    strides, dilations = (op.attr(name) or [1] * rank for name in ("strides", "dilations"))
    pads, extra = op.attr("pads") or [0] * 2 * rank, op.attr("output_padding") or [0] * rank
    axes = []
    for i, size in enumerate(spatial_sizes(b, image, rank)):
        unpadded = (size, counts[i], kernel[i], strides[i], dilations[i])
        before, after = pads[i], pads[rank + i]
        if auto_pad in SAME_PADDING or op.attr("output_shape"):
            total = b.maximum(Axis(*unpadded, 0, 0).reach + extra[i] - size, 0)
            before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
            after = total - before
        axes.append(Axis(*unpadded, before, after))
    return axes


def unfold(b: Builder, rows: Value, axes: Sequence[Axis], *, at: int = 0, fill: float = 0) -> Value:
    """Replace axis `at`, the flattened pixels, by two: windows and taps. Taps in the pads read `fill`."""
    pixels = b.product(axis.size for axis in axes)
    tables = []
    for i, axis in enumerate(axes):
        position, step = axis.positions(b), b.product(later.size for later in axes[i + 1 :])
        tables.append(b.Where((position >= 0) & (position < axis.size), position * step, b.scalar(pixels)))
    return _gather(b, rows, tables, at, fill)


def fold(b: Builder, taps: Value, axes: Sequence[Axis]) -> Value:
    """The transpose of `unfold`: sum [windows, taps, channels] into [pixels, channels]."""
    per_window = b.product(axis.kernel for axis in axes)
    total = b.product(axis.count for axis in axes) * per_window
    tables = []
    for i, axis in enumerate(axes):
        pixel = b.Unsqueeze(b.arange(axis.size) + axis.before, [1])
        if axis.dilation == 1:  # Only every stride-th tap can meet a given pixel.
            tap = pixel % axis.stride + b.arange(axis.overlap) * axis.stride
        else:
            tap = b.arange(axis.kernel)
        start = pixel - tap * axis.dilation
        window = start / axis.stride
        met = b.Equal(start % axis.stride, 0) & (start >= 0) & (window < axis.count) & (tap < axis.kernel)
        window_step = b.product(later.count for later in axes[i + 1 :]) * per_window
        tap_step = b.product(later.kernel for later in axes[i + 1 :])
        tables.append(b.Where(met, window * window_step + tap * tap_step, b.scalar(total)))
    return b.sum(_gather(b, b.reshape(taps, [total, b.dim(taps, 2)]), tables, 0, 0), [1])


def _gather(b: Builder, rows: Value, tables: Sequence[Value], at: int, fill: float) -> Value:
    """The rows at the sums of one offset from each table. A sum past the last row reads `fill`."""
    index = tables[0]
    for table in tables[1:]:
        shape = [b.dim(index, side) * b.dim(table, side) for side in (0, 1)]
        index = b.reshape(b.Unsqueeze(index, [1, 3]) + b.Unsqueeze(table, [0, 2]), shape)
    one_more = [0] * 2 * rows.rank
    one_more[rows.rank + at] = 1
    return b.Gather(b.Pad(rows, one_more, fill or None), b.Min(index, b.scalar(b.dim(rows, at))), axis=at)


def to_rows(b: Builder, x: Value, rank: int) -> Value:
    """[N, C, *sizes] as [pixels, N * C]."""
    return b.Transpose(b.reshape(x, [b.dim(x, 0) * b.dim(x, 1), b.product(spatial_sizes(b, x, rank))]))


def convolve(b: Builder, image: Value, w: Value, axes: Sequence[Axis], group: int) -> Value:
    """Conv with this geometry."""
    before, after = [axis.before for axis in axes], [axis.after for axis in axes]
    static = not any(isinstance(pad, Value) for pad in before + after)
    image = image if static else b.Pad(image, [0, 0, *before, 0, 0, *after])
    result = b.Conv(image, w, pads=before + after if static else None, **_steps(axes, group))
    return _crop(b, result, [0] * len(axes), [axis.count for axis in axes])


def spread(b: Builder, windows: Value, w: Value, axes: Sequence[Axis], group: int) -> Value:
    """The transpose of `convolve`: ConvTranspose with this geometry."""
    before, sizes = [axis.before for axis in axes], [axis.size for axis in axes]
    if is_large(windows) and (mirrored := _mirrored(axes)):  # Runtimes tune Conv far more.
        return convolve(b, windows, _flipped(b, w, axes, group, by_product=True), mirrored, group)
    # onnx.reference has no working ConvTranspose with groups, and onnxruntime's holds a table of all taps.
    # A Conv stands in, unless it would spend most of its time on the zeros between and around the windows.
    spacing = [
        axis.reach // b.maximum(axis.count, 1) if isinstance(axis.reach, int) else axis.stride
        for axis in axes
    ]
    crowded = not is_few(*(axis.overlap for axis in axes if isinstance(axis.kernel, int)))
    wasteful = is_large(windows) and any(axis.stride > 1 for axis in axes)
    if is_few(*spacing) and ((group > 1 and not wasteful) or crowded):
        return _crop(b, _spread_by_conv(b, windows, w, axes, group), before, sizes)
    overhang = [axis.reach - axis.before - axis.size for axis in axes]
    static = [size for size in overhang if isinstance(size, int)]
    if len(static) == len(axes):
        pads, missed = before + [max(size, 0) for size in static], [max(-size, 0) for size in static]
        return b.ConvTranspose(windows, w, pads=pads, output_padding=missed, **_steps(axes, group))
    most_missed = [axis.stride - 1 for axis in axes]
    padded = b.ConvTranspose(windows, w, output_padding=most_missed, **_steps(axes, group))
    return _crop(b, padded, before, sizes)


def _spread_by_conv(b: Builder, windows: Value, w: Value, axes: Sequence[Axis], group: int) -> Value:
    """ConvTranspose without pads: a full Conv of the flipped kernel with windows spaced out by zeros."""
    lead, rank = [b.dim(windows, 0), b.dim(windows, 1)], len(axes)
    if any(axis.stride > 1 for axis in axes):
        split = b.reshape(windows, [*lead, *(size for axis in axes for size in (axis.count, 1))])
        gaps = [size for axis in axes for size in (0, axis.stride - 1)]
        spaced = b.Pad(split, [0] * (split.rank + 2) + gaps)
        windows = b.reshape(spaced, [*lead, *(axis.count * axis.stride for axis in axes)])
    full = []
    for axis, size in zip(axes, spatial_sizes(b, windows, rank), strict=True):
        pad = (axis.kernel - 1) * axis.dilation
        full.append(Axis(size, size + pad, axis.kernel, 1, axis.dilation, pad, pad))
    return convolve(b, windows, _flipped(b, w, axes, group), full, group)


def _mirrored(axes: Sequence[Axis]) -> list[Axis]:
    """The geometry of a Conv from the windows back to the pixels, if one with plain pads has it."""
    found = []
    for axis in axes:
        span = (axis.kernel - 1) * axis.dilation
        pads = span - axis.before, span - axis.after
        if axis.stride > 1 or not all(isinstance(pad, int) and pad >= 0 for pad in pads):
            return []
        found.append(Axis(axis.count, axis.size, axis.kernel, 1, axis.dilation, *pads))
    return found


def _flipped(b: Builder, w: Value, axes: Sequence[Axis], group: int, by_product: bool = False) -> Value:
    """The kernel with its taps in reverse, and its filters and channels exchanged."""
    filters, channels, kernel = b.dim(w, 0) // group, b.dim(w, 1), [axis.kernel for axis in axes]
    taps = b.product(kernel)
    swapped = b.transpose(b.reshape(w, [group, filters, channels, taps]), [0, 2, 1, 3])
    if by_product and isinstance(taps, int) and is_few(taps):  # Gather takes single elements slowly.
        turned = swapped @ b.constant(np.eye(taps)[::-1], w)
    else:
        turned = b.Gather(swapped, taps - 1 - b.arange(taps), axis=3)  # tract fails on this as a Slice.
    return b.reshape(turned, [group * channels, filters, *kernel])


def _steps(axes: Sequence[Axis], group: int) -> dict[str, object]:
    return {
        "strides": [axis.stride for axis in axes],
        "dilations": [axis.dilation for axis in axes],
        "group": group,
    }


def _crop(b: Builder, x: Value, starts: Sequence[Size], sizes: Sequence[Size]) -> Value:
    if x.shape is not None and x.shape[2:] == tuple(sizes):
        return x
    stops = [start + size for start, size in zip(starts, sizes, strict=True)]
    return b.Slice(x, starts, stops, [2 + axis for axis in range(len(sizes))])
