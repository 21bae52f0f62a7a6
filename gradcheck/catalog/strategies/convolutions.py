"""Conv, ConvTranspose, DeformConv and Col2Im."""

import math

from hypothesis import assume

from gradcheck.catalog.strategies.draft import Draft, recipe
from gradcheck.catalog.strategies.windows import SAME, draw_auto_pad, draw_axes, window_attributes


def _channels(d: Draft, rank: int) -> tuple[int, int, int]:
    """Groups, and the channels that each takes and gives. Fewer as the image has more axes."""
    groups = d.integer(1, 2)
    return groups, d.integer(1, 2 if rank + groups < 4 else 1), d.integer(1, 2)


@recipe("Conv")
def conv(d: Draft) -> None:
    auto_pad = draw_auto_pad(d)
    axes = draw_axes(d, auto_pad)
    # Before opset 11, SAME was said to keep the size whatever the stride.
    assume(d.opset >= 11 or auto_pad not in SAME or all(axis.stride == 1 for axis in axes))
    (groups, taken, given), kernel = _channels(d, len(axes)), [axis.kernel for axis in axes]
    x = d.floats([d.size(2), groups * taken, *(axis.size for axis in axes)])
    w, bias = d.floats([groups * given, taken, *kernel]), d.optional([groups * given])
    group = groups if groups > 1 else None
    d.node(
        x, w, bias, group=group, kernel_shape=d.maybe(kernel), auto_pad=auto_pad, **window_attributes(axes)
    )


@recipe("ConvTranspose")
def conv_transpose(d: Draft) -> None:
    # Before opset 11, the text and the formula put the odd pad at different ends.
    auto_pad = draw_auto_pad(d) if d.opset >= 11 else None
    axes = draw_axes(d, auto_pad)
    (groups, taken, given), kernel = _channels(d, len(axes)), [axis.kernel for axis in axes]
    sizes, settings = [max(axis.count, 1) for axis in axes], window_attributes(axes)
    extra = [d.integer(0, axis.stride - 1) for axis in axes] if d.flag() else [0] * len(axes)
    full = [
        (n - 1) * axis.stride + axis.span + more for n, axis, more in zip(sizes, axes, extra, strict=True)
    ]
    assume(all(size > axis.before + axis.after for size, axis in zip(full, axes, strict=True)))
    if auto_pad in SAME:  # Negative pads are not defined.
        assume(all(size >= n * axis.stride for size, n, axis in zip(full, sizes, axes, strict=True)))
    elif d.opset >= 11 and not auto_pad and not settings["pads"] and d.flag():
        shapes = zip(full, sizes, strict=True)
        settings["output_shape"] = [size - d.integer(0, min(size - n, 3)) for size, n in shapes]
    x = d.floats([d.size(2), groups * taken, *sizes])
    w, bias = d.floats([groups * taken, given, *kernel]), d.optional([groups * given])
    settings |= {"output_padding": extra if any(extra) else None, "group": groups if groups > 1 else None}
    d.node(x, w, bias, kernel_shape=d.maybe(kernel), auto_pad=auto_pad, **settings)


@recipe("DeformConv")
def deform_conv(d: Draft) -> None:
    axes = draw_axes(d, rank=d.pick(2, 2, 1))
    kernel, counts = [axis.kernel for axis in axes], [axis.count for axis in axes]
    assume(math.prod(kernel + counts) <= 24)
    batch, groups, shared = (d.integer(1, 2) for _ in range(3))
    taps, filters = shared * math.prod(kernel), groups * d.integer(1, 2)
    x, w = d.floats([batch, 2, *(axis.size for axis in axes)]), d.floats([filters, 2 // groups, *kernel])
    offsets = d.floats([batch, taps * len(axes), *counts], large=3)
    bias, mask = d.optional([filters]), d.optional([batch, taps, *counts])
    settings = {"group": groups, "offset_group": shared, "kernel_shape": d.maybe(kernel)}
    d.node(x, w, offsets, bias, mask, **settings, **window_attributes(axes))


@recipe("Col2Im")
def col2im(d: Draft) -> None:
    axes = draw_axes(d, rank=d.pick(2, 2, 3))
    kernel, blocks = [axis.kernel for axis in axes], math.prod(axis.count for axis in axes)
    assume(math.prod(kernel) * blocks <= 48)
    x = d.floats([d.integer(1, 2), d.integer(1, 2) * math.prod(kernel), blocks])
    d.node(x, image_shape=[axis.size for axis in axes], block_shape=kernel, **window_attributes(axes))
