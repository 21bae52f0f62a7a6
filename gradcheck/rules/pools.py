"""Pooling over windows and over whole images, and MaxUnpool."""

import math
from collections.abc import Callable

from gradcheck.rules import Builder, Gradients, Op, Value, rule
from gradcheck.rules.windows import Axis, fold, spatial_sizes, spread, to_rows, unfold, window_axes


@rule("MaxPool")
def max_pool(b: Builder, op: Op) -> Gradients:
    """Each window's dY goes to its largest element. Ties share it evenly, whatever Indices says."""

    def to_largest(taps: Value, g: Value) -> Value:
        # Y is not reused: a runtime may hold it in more precision than X, and then no tap would equal it.
        chosen = b.Equal(taps, b.ReduceMax(taps, [1]))
        return b.Where(chosen, g / b.sum(b.cast(chosen, g), [1], keepdims=True), 0)

    return _per_window(b, op, to_largest, fill=-math.inf)


@rule("LpPool")
def lp_pool(b: Builder, op: Op) -> Gradients:
    """dX = the sum over windows of dY * sign X * (|X| / Y)^(p - 1), which is 0 at the kinks."""
    y = _per_window_rows(b, op, op.output)
    return _per_window(b, op, lambda taps, g: g * _norm_slope(b, taps, y, op.attr("p")), fill=0)


@rule("AveragePool")
def average_pool(b: Builder, op: Op) -> Gradients:
    """dX = the sum over windows of dY / n.

    n counts the window's taps in the image, and with count_include_pad those in the pads, but never those
    that ceil_mode lets overhang the pads.
    """
    x, g, axes = op.inputs[0], b.widen(op.cotangent), _axes(b, op)
    counts = []
    for i, axis in enumerate(axes):
        position = axis.positions(b)
        if op.attr("count_include_pad"):
            inside = position < axis.size + axis.after
        else:
            inside = (position >= 0) & (position < axis.size)
        counted = b.sum(b.cast(inside, position), [1])
        counts.append(b.reshape(counted, [axis.count] + [1] * (len(axes) - 1 - i)))
    shares = g / b.cast(b.Max(b.product(counts), 1), g)
    planes = b.reshape(shares, [b.dim(x, 0) * b.dim(x, 1), 1, *(axis.count for axis in axes)])
    ones = b.full([1, 1, *(axis.kernel for axis in axes)], 1, g)
    return b.cast(b.reshape_like(spread(b, planes, ones, axes, 1), x), x)


@rule("GlobalAveragePool")
def global_average_pool(b: Builder, op: Op) -> Gradients:
    """dX = dY / n, repeated over the n pixels."""
    return op.through(lambda x: b.ReduceMean(x, _pixel_axes(b, x)))


@rule("GlobalMaxPool")
def global_max_pool(b: Builder, op: Op) -> Gradients:
    """dY goes to the largest pixel. Pixels that tie share it evenly."""
    return op.through(lambda x: b.ReduceMax(x, _pixel_axes(b, x)))


@rule("GlobalLpPool")
def global_lp_pool(b: Builder, op: Op) -> Gradients:
    """dX = dY * sign X * (|X| / Y)^(p - 1), which is 0 at the kinks."""
    x, y, g = map(b.widen, (op.inputs[0], op.output, op.cotangent))
    return b.cast(g * _norm_slope(b, x, y, op.attr("p")), op.inputs[0])


@rule("MaxUnpool")
def max_unpool(b: Builder, op: Op) -> Gradients:
    """dX = dY at the indices. Of the elements with one index only the last, which Y holds, gets it."""
    x, g = op.inputs[0], op.cotangent
    indices, order = b.reshape(op.inputs[1], [b.size(x)]), b.arange(b.size(x))
    last = b.ScatterElements(b.full([b.size(g)], 0, order), indices, order, reduction="max")
    taken = b.Gather(b.reshape(g, [b.size(g)]), indices)
    return b.reshape_like(b.Where(b.Equal(b.Gather(last, indices), order), taken, 0), x)


def _axes(b: Builder, op: Op) -> list[Axis]:
    kernel = op.attr("kernel_shape")
    return window_axes(b, op, op.inputs[0], spatial_sizes(b, op.output, len(kernel)), kernel)


def _per_window(b: Builder, op: Op, share: Callable[[Value, Value], Value], *, fill: float) -> Value:
    """dX, where `share(taps, g)` divides each window's cotangent among its taps, which lie on axis 1."""
    x, axes = op.inputs[0], _axes(b, op)
    taps = unfold(b, to_rows(b, b.widen(x), len(axes)), axes, fill=fill)
    rows = fold(b, share(taps, _per_window_rows(b, op, op.cotangent)), axes)
    return b.cast(b.reshape_like(b.Transpose(rows), x), x)


def _per_window_rows(b: Builder, op: Op, pooled: Value) -> Value:
    return b.Unsqueeze(to_rows(b, b.widen(pooled), len(op.attr("kernel_shape"))), [1])


def _pixel_axes(b: Builder, x: Value) -> Value:
    return b.Range(2, b.Size(b.shape(x)), 1) if x.shape is None else b.ints(range(2, x.rank))


def _norm_slope(b: Builder, x: Value, norm: Value, p: int) -> Value:
    """The derivative of a p-norm. It divides first, so that no power overflows."""
    if p == 1:
        return b.Sign(x)
    ratio = x / b.Where(b.Equal(norm, 0), math.inf, norm)
    return ratio if p == 2 else ratio * abs(ratio) ** (p - 2)
