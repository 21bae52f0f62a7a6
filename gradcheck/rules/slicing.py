"""Slice, and Gather along one axis."""

from gradcheck.rules import Builder, Gradients, Op, Size, Value, rule
from gradcheck.rules.cost import is_large, is_worth_merging
from gradcheck.rules.positions import flatten, scattered
from gradcheck.rules.rows import rows_added


@rule("Slice")
def slice_(b: Builder, op: Op) -> Gradients:
    """dX = dY at the positions that were taken, and 0 elsewhere."""
    x, starts, axes, steps = op.inputs[0], op.inputs[1], op.input(3), op.input(4)
    g = b.widen(op.cotangent)  # onnxruntime slices bfloat16, but cannot pad it.
    contiguous = steps is None or (steps.const is not None and (steps.const == 1).all())
    count = starts.static_shape
    if contiguous and count and x.shape is not None and (axes is None or axes.const is not None):
        before: list[Size] = [0] * x.rank
        after = list(before)
        for index, axis in enumerate(range(count[0]) if axes is None else axes.const):  # type: ignore[arg-type]
            length, start = b.ints([b.dim(x, axis)]), b.ints([b.Gather(starts, [index])])
            before[axis] = b.Min(b.Max(b.Where(start < 0, start + length, start), 0), length)
            after[axis] = length - before[axis] - b.dim(g, axis)
        return b.cast(b.Pad(g, [*before, *after]), x)
    size, flat = b.size(x), [b.size(g)]
    taken = b.Slice(b.reshape_like(b.arange(size), x), *op.inputs[1:])
    placed = b.ScatterElements(b.full([size], 0, g), b.reshape(taken, flat), b.reshape(g, flat))
    return b.cast(b.reshape_like(placed, x), x)


@rule("Gather")
def gather(b: Builder, op: Op) -> Gradients:
    """dX = zeros with dY added at the indices, so a repeated index accumulates."""
    (x, indices), axis = op.inputs, op.attr("axis")
    of_rows = x.shape is not None and x.rank > 1 and axis % x.rank == 0
    large = is_large(x) or is_large(op.output)
    if of_rows and large and isinstance(width := b.product(b.dims(x)[1:]), int):
        return _gather_rows(b, op, width)
    if x.shape is not None:
        before, after = b.dims(x)[:axis], b.dims(x)[axis % x.rank + 1 :]
    else:
        before = [b.ReduceProd(b.ints([1, b.shape(x, 0, axis)]))]
        after = [] if axis == -1 else [b.ReduceProd(b.ints([1, b.shape(x, axis + 1)]))]
    count = b.size(indices)
    g = b.reshape(b.widen(op.cotangent), [*before, count, *after])
    targets, shape = b.reshape(indices, [count, *[1] * len(after)]), [*before, b.dim(x, axis), *after]
    total = scattered(b, g, targets, shape, len(before), signed=True)
    return b.cast(total if x.shape is not None else b.reshape_like(total, x), x)


def _gather_rows(b: Builder, op: Op, width: int) -> Value:
    x, indices = op.inputs
    keys, count = b.cast(flatten(b, indices), "int64"), b.dim(x, 0)
    rows = b.reshape(b.widen(op.cotangent), [b.size(indices), width])
    keys = keys + b.cast(keys < 0, keys) * count
    return b.cast(
        b.reshape_like(rows_added(b, rows, keys, count, merging=is_worth_merging(op.output, width)), x), x
    )
