"""Pooling over windows and over whole images, and MaxUnpool."""

import math

from hypothesis import assume

from gradcheck.catalog.strategies.draft import Draft, recipe
from gradcheck.catalog.strategies.windows import SAME, draw_auto_pad, draw_axes, window_attributes


@recipe("AveragePool", "LpPool", "MaxPool")
def pool(d: Draft) -> None:
    auto_pad = draw_auto_pad(d)
    axes = draw_axes(d, auto_pad)
    ceil_mode = d.maybe(1) if d.has("ceil_mode") and not auto_pad else None
    overhangs = False
    for window in axes:
        if auto_pad in SAME:
            before = (window.same_pads + (auto_pad == "SAME_LOWER")) // 2
            assume(
                window.same_pads >= 0 and not window.misses_image(before, -(-window.size // window.stride))
            )
            continue
        extra = bool(ceil_mode and window.slack % window.stride)
        # From opset 22 a last window that would start in the pads is dropped.
        extra &= d.opset < 22 or window.count * window.stride < window.before + window.size
        overhangs |= extra
        assume(not window.misses_image(window.before, window.count + extra))
    # Neither the index that a tie gives, nor whether an overhang counts as a pad, is said.
    indices = d.has("Indices") and d.rarely()
    x = d.floats([d.size(2), d.integer(1, 2), *(axis.size for axis in axes)], ties=not indices, large=8)
    settings = {"count_include_pad": None if overhangs else d.maybe(1), "p": d.maybe(1, 3, 2)}
    settings |= {"ceil_mode": ceil_mode, "storage_order": d.maybe(1) if indices and len(axes) < 3 else None}
    kernel = [axis.kernel for axis in axes]
    d.multi(
        d.op,
        [True, indices],
        x,
        kernel_shape=kernel,
        auto_pad=auto_pad,
        **settings,
        **window_attributes(axes),
    )


@recipe("GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool")
def global_pool(d: Draft) -> None:
    x = d.floats([d.size(2), d.integer(1, 2), *d.shape(1, empty=False)], large=8)
    d.node(x, p=d.maybe(1, 3, 2))


@recipe("MaxUnpool")
def max_unpool(d: Draft) -> None:
    axes, planes = draw_axes(d, rank=d.pick(1, 2)), [d.integer(1, 2), d.integer(1, 2)]
    shape = [*planes, *(axis.count for axis in axes)]
    sizes = [axis.size - axis.slack % axis.stride for axis in axes]
    assume(min(sizes) > 0 and math.prod(shape[2:]) <= math.prod(sizes))
    x, pixels = d.floats(shape), math.prod(sizes)
    places = [
        plane * pixels + place
        for plane in range(math.prod(planes))
        for place in d.some(range(pixels), math.prod(shape[2:]))
    ]
    settings = {"kernel_shape": [axis.kernel for axis in axes], "output_shape": d.maybe(planes + sizes)}
    d.node(x, d.data(places, shape), **settings, **window_attributes(axes))
