"""Convolutions and pools."""

import math
from dataclasses import dataclass
from typing import Any

from hypothesis import assume

from gradcheck.catalog.strategies.draft import Draft, recipe

_SAME = ("SAME_UPPER", "SAME_LOWER")


@dataclass(frozen=True)
class _Axis:
    """Windows that slide along one axis of an image."""

    size: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def slack(self) -> int:
        """How far the first window can move before it leaves the padded image."""
        return self.before + self.size + self.after - self.span

    @property
    def count(self) -> int:
        return self.slack // self.stride + 1

    @property
    def same_pads(self) -> int:
        """The total that SAME asks for, which is negative if windows are far apart."""
        return (-(-self.size // self.stride) - 1) * self.stride + self.span - self.size

    def misses_image(self, before: int, count: int) -> bool:
        """Whether some window lies in the pads alone."""
        starts = (window * self.stride - before for window in range(count))
        return not all(
            any(0 <= at + tap < self.size for tap in range(0, self.span, self.dilation)) for at in starts
        )


def _axes(d: Draft, auto_pad: str | None = None, *, rank: int | None = None) -> list[_Axis]:
    rank = rank or d.pick(1, 2, 2, 3)
    most, axes = (3 if rank < 3 else 2), []
    strided, dilated, padded = d.flag(), d.has("dilations") and d.rarely(3), not auto_pad and d.flag()
    for _ in range(rank):
        kernel = d.integer(1, most)
        stride, dilation = d.integer(1, 3 if strided else 1), d.integer(1, 2 if dilated else 1)
        widest = (kernel - 1 if "Pool" in d.op or d.op == "MaxUnpool" else 2) if padded else 0
        before, after = d.integer(0, widest), d.integer(0, widest)
        least = 1 if auto_pad in _SAME else max((kernel - 1) * dilation + 1 - before - after, 1)
        axes.append(_Axis(least + d.integer(0, 4 - rank), kernel, stride, dilation, before, after))
    return axes


def _geometry(axes: list[_Axis]) -> dict[str, Any]:
    strides, dilations = [it.stride for it in axes], [it.dilation for it in axes]
    pads = [it.before for it in axes] + [it.after for it in axes]
    return {
        "strides": strides if max(strides) > 1 else None,
        "dilations": dilations if max(dilations) > 1 else None,
        "pads": pads if any(pads) else None,
    }


def _auto_pad(d: Draft) -> str | None:
    return d.pick(*_SAME, "VALID") if d.rarely(3) else None


def _channels(d: Draft, rank: int) -> tuple[int, int, int]:
    """Groups, and the channels that each takes and gives. Fewer as the image has more axes."""
    groups = d.integer(1, 2)
    return groups, d.integer(1, 2 if rank + groups < 4 else 1), d.integer(1, 2)


@recipe("Conv")
def conv(d: Draft) -> None:
    auto_pad = _auto_pad(d)
    axes = _axes(d, auto_pad)
    # Before opset 11, SAME was said to keep the size whatever the stride.
    assume(d.opset >= 11 or auto_pad not in _SAME or all(it.stride == 1 for it in axes))
    (groups, taken, given), kernel = _channels(d, len(axes)), [it.kernel for it in axes]
    x = d.floats([d.size(2), groups * taken, *(it.size for it in axes)])
    w, bias = d.floats([groups * given, taken, *kernel]), d.optional([groups * given])
    group = groups if groups > 1 else None
    d.node(x, w, bias, group=group, kernel_shape=d.maybe(kernel), auto_pad=auto_pad, **_geometry(axes))


@recipe("ConvTranspose")
def conv_transpose(d: Draft) -> None:
    # Before opset 11, the text and the formula put the odd pad at different ends.
    auto_pad = _auto_pad(d) if d.opset >= 11 else None
    axes = _axes(d, auto_pad)
    (groups, taken, given), kernel = _channels(d, len(axes)), [it.kernel for it in axes]
    sizes, settings = [max(it.count, 1) for it in axes], _geometry(axes)
    extra = [d.integer(0, it.stride - 1) for it in axes] if d.flag() else [0] * len(axes)
    full = [(n - 1) * it.stride + it.span + more for n, it, more in zip(sizes, axes, extra, strict=True)]
    assume(all(size > it.before + it.after for size, it in zip(full, axes, strict=True)))
    if auto_pad in _SAME:  # Negative pads are not defined.
        assume(all(size >= n * it.stride for size, n, it in zip(full, sizes, axes, strict=True)))
    elif d.opset >= 11 and not auto_pad and not settings["pads"] and d.flag():
        shapes = zip(full, sizes, strict=True)
        settings["output_shape"] = [size - d.integer(0, min(size - n, 3)) for size, n in shapes]
    x = d.floats([d.size(2), groups * taken, *sizes])
    w, bias = d.floats([groups * taken, given, *kernel]), d.optional([groups * given])
    settings |= {"output_padding": extra if any(extra) else None, "group": groups if groups > 1 else None}
    d.node(x, w, bias, kernel_shape=d.maybe(kernel), auto_pad=auto_pad, **settings)


@recipe("DeformConv")
def deform_conv(d: Draft) -> None:
    axes = _axes(d, rank=d.pick(2, 2, 1))
    kernel, counts = [it.kernel for it in axes], [it.count for it in axes]
    assume(math.prod(kernel + counts) <= 24)
    batch, groups, shared = (d.integer(1, 2) for _ in range(3))
    taps, filters = shared * math.prod(kernel), groups * d.integer(1, 2)
    x, w = d.floats([batch, 2, *(it.size for it in axes)]), d.floats([filters, 2 // groups, *kernel])
    offsets = d.floats([batch, taps * len(axes), *counts], large=3)
    bias, mask = d.optional([filters]), d.optional([batch, taps, *counts])
    settings = {"group": groups, "offset_group": shared, "kernel_shape": d.maybe(kernel)}
    d.node(x, w, offsets, bias, mask, **settings, **_geometry(axes))


@recipe("Col2Im")
def col2im(d: Draft) -> None:
    axes = _axes(d, rank=d.pick(2, 2, 3))
    kernel, blocks = [it.kernel for it in axes], math.prod(it.count for it in axes)
    assume(math.prod(kernel) * blocks <= 48)
    x = d.floats([d.integer(1, 2), d.integer(1, 2) * math.prod(kernel), blocks])
    d.node(x, image_shape=[it.size for it in axes], block_shape=kernel, **_geometry(axes))


@recipe("AveragePool", "LpPool", "MaxPool")
def pool(d: Draft) -> None:
    auto_pad = _auto_pad(d)
    axes = _axes(d, auto_pad)
    ceil_mode = d.maybe(1) if d.has("ceil_mode") and not auto_pad else None
    overhangs = False
    for it in axes:
        if auto_pad in _SAME:
            before = (it.same_pads + (auto_pad == "SAME_LOWER")) // 2
            assume(it.same_pads >= 0 and not it.misses_image(before, -(-it.size // it.stride)))
            continue
        extra = bool(ceil_mode and it.slack % it.stride)
        # From opset 22 a last window that would start in the pads is dropped.
        extra &= d.opset < 22 or it.count * it.stride < it.before + it.size
        overhangs |= extra
        assume(not it.misses_image(it.before, it.count + extra))
    # Neither the index that a tie gives, nor whether an overhang counts as a pad, is said.
    indices = d.has("Indices") and d.rarely()
    x = d.floats([d.size(2), d.integer(1, 2), *(it.size for it in axes)], ties=not indices, large=8)
    settings = {"count_include_pad": None if overhangs else d.maybe(1), "p": d.maybe(1, 3, 2)}
    settings |= {"ceil_mode": ceil_mode, "storage_order": d.maybe(1) if indices and len(axes) < 3 else None}
    kernel = [it.kernel for it in axes]
    d.multi(d.op, [True, indices], x, kernel_shape=kernel, auto_pad=auto_pad, **settings, **_geometry(axes))


@recipe("GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool")
def global_pool(d: Draft) -> None:
    x = d.floats([d.size(2), d.integer(1, 2), *d.shape(1, empty=False)], large=8)
    d.node(x, p=d.maybe(1, 3, 2))


@recipe("MaxUnpool")
def max_unpool(d: Draft) -> None:
    axes, planes = _axes(d, rank=d.pick(1, 2)), [d.integer(1, 2), d.integer(1, 2)]
    shape = [*planes, *(it.count for it in axes)]
    sizes = [it.size - it.slack % it.stride for it in axes]
    assume(min(sizes) > 0 and math.prod(shape[2:]) <= math.prod(sizes))
    x, pixels = d.floats(shape), math.prod(sizes)
    places = [
        plane * pixels + place
        for plane in range(math.prod(planes))
        for place in d.some(range(pixels), math.prod(shape[2:]))
    ]
    settings = {"kernel_shape": [it.kernel for it in axes], "output_shape": d.maybe(planes + sizes)}
    d.node(x, d.data(places, shape), **settings, **_geometry(axes))
