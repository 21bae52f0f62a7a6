"""Conv, ConvTranspose, Col2Im and DeformConv."""

from collections.abc import Sequence

from gradcheck.rules import Builder, Gradients, Op, Size, Value, rule
from gradcheck.rules.interpolation import Taps, sample, taps_around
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
    """One matrix product for each group, which takes half the time of the same sum written as a Conv."""
    batch, filters, channels = b.dim(image, 0), b.dim(w, 0) // group, b.dim(w, 1)
    pixels, count, taps = _totals(b, axes)
    rows = b.transpose(b.reshape(image, [batch, group, channels, pixels]), [1, 0, 3, 2])
    patches = b.reshape(unfold(b, rows, axes, at=2), [group, batch * count, taps * channels])
    factors = b.transpose(b.reshape(windows, [batch, group * filters, count]), [1, 0, 2])
    product = b.reshape(factors, [group, filters, batch * count]) @ patches
    return b.reshape_like(b.transpose(b.reshape(product, [group * filters, taps, channels]), [0, 2, 1]), w)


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
def deform_conv(b: Builder, op: Op) -> Gradients:
    """The chain rule through Y = W (mask * X interpolated linearly at the offset taps) + B.

    X is 0 outside the image. An offset that is a whole number gets the slope on its right.
    """
    group, offset_group = op.attr("group"), op.attr("offset_group")
    axes = _axes(b, op, op.inputs[0], op.inputs[2])
    rank, (pixels, count, taps) = len(axes), _totals(b, axes)
    batch, filters, channels = b.dim(op.inputs[0], 0), b.dim(op.inputs[1], 0), b.dim(op.inputs[1], 1)
    images, points = batch * offset_group, taps * count

    def taps_along(i: int, offsets: Value) -> Taps:
        layout: list[Size] = [1] * (2 * rank)
        layout[i], layout[rank + i] = axes[i].kernel, axes[i].count
        whole = [axis.kernel for axis in axes] + [axis.count for axis in axes]
        regular = b.Expand(b.reshape(b.Transpose(axes[i].positions(b)), layout), whole)
        near = taps_around(b, b.reshape(b.slice(offsets, 2, i, i + 1), [images, points]))
        return Taps(near.pixel + b.reshape(regular, [points, 1]), near.weight).zero_outside(b, axes[i].size)

    def forward(
        x: Value, w: Value, offsets: Value, _: Value | None = None, mask: Value | None = None
    ) -> Value:
        offsets = b.reshape(b.widen(offsets), [images, taps, rank, count])
        planes = b.reshape(b.widen(x), [images, channels * group // offset_group, pixels])
        near = [taps_along(i, offsets) for i in range(rank)]
        values = b.sum(sample(b, planes, near, [axis.size for axis in axes]), [2])
        if mask is not None:
            values = values * b.reshape(b.widen(mask), [images, points, 1])
        patches = b.reshape(b.transpose(values, [0, 2, 1]), [batch, group, channels * taps, count])
        product = b.reshape(b.widen(w), [group, filters // group, channels * taps]) @ patches
        return b.cast(b.reshape_like(product, op.output), x)

    gradients = op.through(forward)
    if op.wants(3):
        gradients[3] = _channel_sums(b, op.cotangent, rank)
    return gradients
