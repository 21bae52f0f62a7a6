"""Pooling over windows and over whole images, and MaxUnpool."""

import math
from collections.abc import Callable
from dataclasses import replace

from gradcheck.rules import Builder, Gradients, Op, Size, Value, rule
from gradcheck.rules.cost import faster_if_finite, is_worth_a_branch
from gradcheck.rules.normalization import axes_from
from gradcheck.rules.parts import is_few, summed
from gradcheck.rules.positions import flatten
from gradcheck.rules.precision import widened
from gradcheck.rules.windows import Axis, fold, spatial_sizes, spread, to_rows, unfold, window_axes


@rule("MaxPool")
@widened
def max_pool(b: Builder, op: Op) -> Gradients:
    """Each window's dY goes to its largest element. Ties share it evenly, whatever Indices says."""

    def to_largest(taps: Value, g: Value) -> Value:
        # Y is not reused: a runtime may hold it in more precision than X, and then no tap would equal it.
        chosen = b.Equal(taps, b.ReduceMax(taps, [1]))
        ones = b.cast(chosen, g)
        count = b.sum(ones, [1], keepdims=True)

        def selected() -> Value:
            return b.Where(chosen, g / count, 0)

        if not is_worth_a_branch(op.cotangent):
            return selected()
        return faster_if_finite(b, g, lambda: ones * (g / b.Max(count, 1)), selected)

    return _per_window(b, op, to_largest, op.cotangent, fill=-math.inf)


@rule("LpPool")
@widened
def lp_pool(b: Builder, op: Op) -> Gradients:
    """dX = the sum over windows of dY * sign X * (|X| / Y)^(p - 1), which is 0 at the kinks."""
    p = op.attr("p")
    return _per_window(b, op, lambda x, g, y: g * _norm_slope(b, x, y, p), op.cotangent, op.output, fill=0)


@rule("AveragePool")
@widened
def average_pool(b: Builder, op: Op) -> Gradients:
    """dX = the sum over windows of dY / n.

    n counts the window's taps in the image, and with count_include_pad those in the pads, but never those
    that ceil_mode lets overhang the pads.
    """
    x, g, axes = op.inputs[0], op.cotangent, _axes(b, op)
    counts = []
    for i, axis in enumerate(axes):
        if op.attr("count_include_pad"):
            counted = _taps_before(b, axis, axis.size + axis.after)
        else:
            counted = _taps_before(b, axis, axis.size) - _taps_before(b, axis, 0)
        counts.append(b.reshape(counted, [axis.count] + [1] * (len(axes) - 1 - i)))
    shares = g / b.cast(b.Max(b.product(counts), 1), g)
    planes = b.reshape(shares, [b.dim(x, 0) * b.dim(x, 1), 1, *(axis.count for axis in axes)])
    ones = b.full([1, 1, *(axis.kernel for axis in axes)], 1, g)
    return b.reshape_like(spread(b, planes, ones, axes, 1), x)


def _taps_before(b: Builder, axis: Axis, pixel: Size) -> Value:
    """For each window, how many of its taps lie before a pixel."""
    distance = pixel + axis.before - b.arange(axis.count) * axis.stride
    return b.Min(b.Max(distance + (axis.dilation - 1), 0) / axis.dilation, axis.kernel)


@rule("GlobalAveragePool")
def global_average_pool(b: Builder, op: Op) -> Gradients:
    """dX = dY / n, repeated over the n pixels."""
    return op.through(lambda x: b.ReduceMean(x, b.ints(axes_from(b, x, 2))))


@rule("GlobalMaxPool")
def global_max_pool(b: Builder, op: Op) -> Gradients:
    """dY goes to the largest pixel. Pixels that tie share it evenly."""
    return op.through(lambda x: b.ReduceMax(x, b.ints(axes_from(b, x, 2))))


@rule("GlobalLpPool")
@widened
def global_lp_pool(b: Builder, op: Op) -> Gradients:
    """dX = dY * sign X * (|X| / Y)^(p - 1), which is 0 at the kinks."""
    return op.cotangent * _norm_slope(b, op.inputs[0], op.output, op.attr("p"))


@rule("MaxUnpool")
def max_unpool(b: Builder, op: Op) -> Gradients:
    """dX = dY at the indices. Of the elements with one index only the last, which Y holds, gets it."""
    x, g = op.inputs[0], op.cotangent
    indices, order = flatten(b, op.inputs[1]), b.arange(b.size(x))
    last = b.ScatterElements(b.full([b.size(g)], 0, order), indices, order, reduction="max")
    taken = b.Gather(flatten(b, g), indices)
    return b.reshape_like(b.Where(b.Equal(b.Gather(last, indices), order), taken, 0), x)


def _axes(b: Builder, op: Op) -> list[Axis]:
    kernel = op.attr("kernel_shape")
    return window_axes(b, op, op.inputs[0], spatial_sizes(b, op.output, len(kernel)), kernel)


def _per_window(b: Builder, op: Op, share: Callable[..., Value], *pooled: Value, fill: float) -> Value:
    """dX, where `share(taps, *pooled)` divides each window's cotangent among its taps, which lie on axis 1.

    Windows that overlap much are taken in blocks, each with about as many taps as the image has pixels.
    """
    axes = _axes(b, op)
    x, *rows = (to_rows(b, value, len(axes)) for value in (op.inputs[0], *pooled))

    def of_block(number: Size) -> Value:
        windows, results = [], []
        for axis, length, count in zip(axes, lengths, blocks, strict=True):
            number, first = number // count, number % count * length
            windows.append(replace(axis, count=length, before=axis.before - first * axis.stride))
            results.append(Axis(axis.count, length, 1, 1, 1, -first, 0))
        shares = share(unfold(b, x, windows, fill=fill), *(unfold(b, row, results) for row in rows))
        return b.pullback(lambda x: unfold(b, x, windows), x, shares)

    if is_few(*(axis.overlap for axis in axes)):
        dx = fold(b, share(unfold(b, x, axes, fill=fill), *(b.Unsqueeze(row, [1]) for row in rows)), axes)
    else:
        lengths = [axis.size // axis.kernel + 1 for axis in axes]
        blocks = [(axis.count - 1) // length + 1 for axis, length in zip(axes, lengths, strict=True)]
        dx = summed(b, b.product(blocks), of_block, x)
    return b.reshape_like(b.Transpose(dx), op.inputs[0])


def _norm_slope(b: Builder, x: Value, norm: Value, p: int) -> Value:
    """The derivative of a p-norm. It divides first, so that no power overflows."""
    if p == 1:
        return b.Sign(x)
    ratio = x / b.Where(b.Equal(norm, 0), math.inf, norm)
    return ratio if p == 2 else ratio * abs(ratio) ** (p - 2)
