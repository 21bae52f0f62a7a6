"""Conv, ConvTranspose, Col2Im and DeformConv."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from gradcheck.rules import Builder, Gradients, Op, Size, Value, rule
from gradcheck.rules.cost import is_large
from gradcheck.rules.interpolation import Taps, sample, taps_around
from gradcheck.rules.parts import is_few, summed
from gradcheck.rules.positions import fit
from gradcheck.rules.precision import widened
from gradcheck.rules.windows import Axis, convolve, spatial_sizes, spread, to_rows, unfold, window_axes


@rule("Conv")
def conv(b: Builder, op: Op) -> Gradients:
    """dX = ConvTranspose(dY, W); dW = the sum over windows of dY * the window of X; dB = the sum of dY."""
    (x, w, *_), g, group = op.inputs, op.cotangent, op.attr("group")
    axes = _axes(b, op, x, g)
    dx = b.hint(spread(b, g, w, axes, group), x.shape)
    dw = _kernel_gradient(b, x, g, w, axes, group) if op.wants(1) else None
    return dx, dw, _channel_sums(b, g, len(axes)) if op.wants(2) else None


@rule("ConvTranspose")
def conv_transpose(b: Builder, op: Op) -> Gradients:
    """dX = Conv(dY, W); dW = the sum over windows of X * the window of dY; dB = the sum of dY."""
    (x, w, *_), g, group = op.inputs, op.cotangent, op.attr("group")
    axes = _axes(b, op, g, x)
    dx = b.hint(convolve(b, g, w, axes, group), x.shape)
    dw = _kernel_gradient(b, g, x, w, axes, group) if op.wants(1) else None
    return dx, dw, _channel_sums(b, g, len(axes)) if op.wants(2) else None


def _axes(b: Builder, op: Op, image: Value, windows: Value) -> list[Axis]:
    x, w = op.inputs[:2]
    kernel = op.attr("kernel_shape") or spatial_sizes(b, w, (x if w.shape is None else w).rank - 2)
    return window_axes(b, op, image, spatial_sizes(b, windows, len(kernel)), kernel)


def _kernel_gradient(
    b: Builder, image: Value, windows: Value, w: Value, axes: Sequence[Axis], group: int
) -> Value:
    """A matrix product with the unfolded image. A Conv takes twice the time, but holds no such table."""
    batch, filters, channels = b.dim(image, 0), b.dim(w, 0) // group, b.dim(w, 1)
    rank, (pixels, count, taps) = 2 + len(axes), _totals(b, axes)
    if not is_few(*(axis.overlap for axis in axes)):  # Samples become channels, and windows taps.
        batch = b.maximum(batch, 1)  # A Conv needs a channel.
        image, windows = (fit(b, b.hint(x, x.shape or [None] * rank), 0, batch) for x in (image, windows))
        planes = b.transpose(b.reshape(image, [batch, group, channels, pixels]), [2, 1, 0, 3])
        planes = b.reshape(planes, [channels, group * batch, *(axis.size for axis in axes)])
        turned = [Axis(a.size, a.kernel, a.count, a.dilation, a.stride, a.before, a.after) for a in axes]
        product = convolve(b, planes, b.move_axis(windows, 0, 1), turned, group)
        return b.transpose(product, [1, 0, *range(2, rank)])
    settled = all(
        isinstance(number, int) for axis in axes for number in (axis.kernel, axis.before, axis.after)
    )
    if settled and (is_large(image) or is_large(windows)) and image.shape is not None:
        by_taps = isinstance(channels, int) and channels == 1 and is_few(taps)
        return b.reshape_like(
            (_tap_by_tap if by_taps else _by_lines)(b, _padded(b, image, axes), windows, axes, group), w
        )
    rows = b.transpose(b.reshape(image, [batch, group, channels, pixels]), [1, 0, 3, 2])
    patches = b.reshape(unfold(b, rows, axes, at=2), [group, batch * count, taps * channels])
    factors = b.transpose(b.reshape(windows, [batch, group * filters, count]), [1, 0, 2])
    product = b.reshape(factors, [group, filters, batch * count]) @ patches
    return b.reshape_like(b.transpose(b.reshape(product, [group * filters, taps, channels]), [0, 2, 1]), w)


def _padded(b: Builder, image: Value, axes: Sequence[Axis]) -> Value:
    """The image with as many pads as its windows reach."""
    after = [b.maximum(axis.reach - axis.before - axis.size, 0) for axis in axes]
    pads = [0, 0, *(axis.before for axis in axes), 0, 0, *after]
    sizes = [
        *b.dims(image)[:2],
        *(axis.before + axis.size + pad for axis, pad in zip(axes, after, strict=True)),
    ]
    return b.hint(b.Pad(image, pads), sizes) if any(isinstance(pad, Value) or pad for pad in pads) else image


def _under_tap(b: Builder, padded: Value, axes: Sequence[Axis], tap: Sequence[int]) -> Value:
    """What one tap reads in each window, along the last axes."""
    starts = [index * axis.dilation for index, axis in zip(tap, axes, strict=True)]
    stops = [start + (axis.count - 1) * axis.stride + 1 for start, axis in zip(starts, axes, strict=True)]
    return b.Slice(
        padded,
        starts,
        stops,
        list(range(padded.rank - len(axes), padded.rank)),
        [axis.stride for axis in axes],
    )


def _tap_by_tap(b: Builder, padded: Value, windows: Value, axes: Sequence[Axis], group: int) -> Value:
    """With one channel to a group, the matrices would be vectors, and plain products are faster."""
    batch, filters, (_, count, _) = b.dim(padded, 0), b.dim(windows, 1) // group, _totals(b, axes)
    factors, sums = b.reshape(windows, [batch, group, filters, count]), []
    for tap in itertools.product(*(range(axis.kernel) for axis in axes)):  # type: ignore[arg-type]
        pixels = b.reshape(_under_tap(b, padded, axes, tap), [batch, group, 1, count])
        sums.append(b.sum(b.sum(factors * pixels, [3], keepdims=True), [0]))
    return b.Concat(*sums, axis=2)


def _by_lines(b: Builder, padded: Value, windows: Value, axes: Sequence[Axis], group: int) -> Value:
    """Unfold whole lines of the last axis. The channels stay in front, which spares two slow transposes."""
    (batch, channels, *sizes, _), (*outer, last), (_, count, taps) = b.dims(padded), axes, _totals(b, axes)
    planes = b.move_axis(padded, 0, 1)
    shifted = b.Concat(*(_under_tap(b, planes, [last], [tap]) for tap in range(last.kernel)), axis=1)  # type: ignore[arg-type]
    lines = b.reshape(shifted, [channels, last.kernel * batch * b.product(sizes), last.count])
    # The lines' numbers, by the outer taps, then the last tap and the sample, and then the outer windows.
    number = b.reshape(b.arange(last.kernel * batch), [last.kernel * batch] + [1] * len(outer))
    for index, (axis, size) in enumerate(zip(outer, sizes, strict=True)):
        layout = [axis.kernel, *[1] * len(outer), axis.count, *[1] * (len(outer) - 1 - index)]
        number = number * size + b.reshape(b.Transpose(replace(axis, before=0).positions(b)), layout)
    patches = b.reshape(b.Gather(lines, number, axis=1), [group, channels // group * taps, batch * count])
    factors = b.reshape(
        b.move_axis(b.reshape(windows, [batch, b.dim(windows, 1), count]), 0, 1),
        [group, b.dim(windows, 1) // group, batch * count],
    )
    return factors @ b.transpose(patches, [0, 2, 1])


def _channel_sums(b: Builder, g: Value, rank: int) -> Value:
    return b.sum(g, [0, *range(2, 2 + rank)])


def _totals(b: Builder, axes: Sequence[Axis]) -> tuple[Size, Size, Size]:
    """The numbers of pixels, of windows, and of taps in a window."""
    return (
        b.product(axis.size for axis in axes),
        b.product(axis.count for axis in axes),
        b.product(axis.kernel for axis in axes),
    )


@rule("Col2Im")
def col2im(b: Builder, op: Op) -> Gradients:
    """dX = Im2Col(dY): each entry of a block reads the pixel it was added to, or 0 in the pads."""
    (x, _, block), g = op.inputs, op.cotangent
    rank = block.static_shape[0] if block.static_shape else g.rank - 2
    kernel = [b.Gather(block, [i]) for i in range(rank)] if block.const is None else block.const.tolist()
    counts = [
        (one.before + one.size + one.after - one.reach) // one.stride + 1
        for one in window_axes(b, op, g, [1] * rank, kernel)
    ]
    blocks = unfold(b, to_rows(b, g, rank), window_axes(b, op, g, counts, kernel))
    return b.reshape_like(b.transpose(blocks, [2, 1, 0]), x)


@rule("DeformConv")
@widened
def deform_conv(b: Builder, op: Op) -> Gradients:
    """The chain rule through Y = W (mask * X interpolated linearly at the offset taps) + B.

    X is 0 outside the image. An offset that is a whole number gets the slope on its right.
    """
    group, offset_group = op.attr("group"), op.attr("offset_group")
    axes = _axes(b, op, op.inputs[0], op.inputs[2])
    rank, (pixels, count, taps) = len(axes), _totals(b, axes)
    batch, filters, channels = b.dim(op.inputs[0], 0), b.dim(op.inputs[1], 0), b.dim(op.inputs[1], 1)
    images = batch * offset_group

    def regular(i: int) -> Value:
        """The pixels [taps, windows] along one axis, before the offsets."""
        layout: list[Size] = [1] * (2 * rank)
        layout[i], layout[rank + i] = axes[i].kernel, axes[i].count
        whole = [axis.kernel for axis in axes] + [axis.count for axis in axes]
        return b.reshape(b.Expand(b.reshape(b.Transpose(axes[i].positions(b)), layout), whole), [taps, count])

    def forward(
        x: Value, w: Value, offsets: Value, _: Value | None = None, mask: Value | None = None
    ) -> Value:
        planes = b.reshape(x, [images, channels * group // offset_group, pixels])
        grids = [regular(i) for i in range(rank)]

        def of_taps(first: Size, number: Size = 1) -> Value:
            def part(value: Value, lead: Size, *shape: Size) -> Value:
                return b.slice(b.reshape(value, [lead, taps, *shape]), 1, first, first + number)

            points, near = number * count, []
            for i, axis in enumerate(axes):
                moves = b.reshape(b.slice(part(offsets, images, rank, count), 2, i, i + 1), [images, points])
                (pixel, weight), start = (
                    taps_around(b, moves),
                    b.reshape(part(grids[i], 1, count), [points, 1]),
                )
                near.append(Taps(pixel + start, weight).zero_outside(b, axis.size))
            values = b.sum(sample(b, planes, near, [axis.size for axis in axes]), [2])
            if mask is not None:
                values = values * b.reshape(part(mask, images, count), [images, points, 1])
            patches = b.reshape(b.transpose(values, [0, 2, 1]), [batch, group, channels * number, count])
            matrix = b.reshape(part(w, filters * channels), [group, filters // group, channels * number])
            return b.reshape_like(matrix @ patches, op.output)

        return of_taps(0, taps) if is_few(taps) else summed(b, taps, of_taps, op.output)

    gradients = op.through(forward)
    if op.wants(3):
        gradients[3] = _channel_sums(b, op.cotangent, rank)
    return gradients
