"""Slice, and Gather along one axis."""

from gradcheck.rules import Builder, Gradients, Op, Size, Value, rule


@rule("Slice")
def slice_(b: Builder, op: Op) -> Gradients:
    """dX = dY at the positions that were taken, and 0 elsewhere."""
    x, starts, axes, steps, g = op.inputs[0], op.inputs[1], op.input(3), op.input(4), op.cotangent
    contiguous = steps is None or (steps.const is not None and (steps.const == 1).all())
    count = starts.static_shape
    if contiguous and count and x.shape is not None and (axes is None or axes.const is not None):
        before: list[Size] = [0] * x.rank
        after = list(before)
        for index, axis in enumerate(range(count[0]) if axes is None else axes.const):  # type: ignore[arg-type]
            size, start = b.ints([b.dim(x, axis)]), b.ints([b.Gather(starts, [index])])
            before[axis] = b.Min(b.Max(b.Where(start < 0, start + size, start), 0), size)
            after[axis] = size - before[axis] - b.dim(g, axis)
        return b.Pad(g, [*before, *after])
    size = b.size(x)
    taken = b.Slice(b.reshape_like(b.arange(size), x), *op.inputs[1:])
    flat = [b.size(g)]
    return b.reshape_like(
        b.ScatterElements(b.full([size], 0, x), b.reshape(taken, flat), b.reshape(g, flat)), x
    )


@rule("Gather")
def gather(b: Builder, op: Op) -> Gradients:
    """dX = zeros with dY added at the indices, so a repeated index accumulates."""
    (x, indices), axis = op.inputs, op.attr("axis")
    outer, inner = _extent(b, x, 0, axis), 1 if axis == -1 else _extent(b, x, axis + 1, None)
    count = b.size(indices)
    g = b.reshape(b.widen(op.cotangent), [outer, count, inner])
    targets = b.expand_like(b.reshape(indices, [1, count, 1]), g)
    total = b.ScatterElements(
        b.full([outer, b.dim(x, axis), inner], 0, g), targets, g, axis=1, reduction="add"
    )
    return b.cast(b.reshape_like(total, x), x)


def _extent(b: Builder, x: Value, start: int, end: int | None) -> Size:
    """The number of elements in the axes `start:end`."""
    if x.shape is None:
        return b.ReduceProd(b.ints([1, b.shape(x, start, end)]))
    return b.product(b.dims(x)[start:end])
