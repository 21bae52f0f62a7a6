"""Operators that pick elements by index, by condition or by value."""

from gradcheck.rules import Builder, Gradients, Op, Value, rule
from gradcheck.rules.positions import add_at, around, flatten, positions, scattered


@rule("GatherElements")
def gather_elements(b: Builder, op: Op) -> Gradients:
    """dX = zeros with dY added at the indices, so a repeated index accumulates."""
    x, indices = op.inputs
    g, axis = b.widen(op.cotangent), op.attr("axis")
    if x.shape is None:
        return b.cast(b.ScatterElements(b.full(b.shape(x), 0, g), indices, g, axis=axis, reduction="add"), x)
    return b.cast(scattered(b, g, indices, b.dims(x), axis, signed=True), x)


@rule("TopK")
def top_k(b: Builder, op: Op) -> Gradients:
    """dX = dY at the returned indices, and 0 elsewhere. Elements that tie share evenly, returned or not."""
    axis, largest = op.attr("axis"), op.attr("largest")
    x, y, g, indices = (
        b.reshape(value, around(b, value, axis))
        for value in (*map(b.widen, (op.inputs[0], op.output, op.cotangent)), op.require_output(1))
    )
    if not op.attr("sorted"):
        y, order = b.multi("TopK", 2, y, b.ints([b.dim(y, 1)]), axis=1, largest=largest)
        g, indices = (b.GatherElements(value, order, axis=1) for value in (g, indices))
    # Sorted, equal results are neighbours. Each run of them is numbered, and evens out its cotangents.
    before = b.Gather(y, b.Max(b.arange(b.dim(y, 1)) - 1, 0), axis=1)
    runs = b.CumSum(b.cast((y < before) | (y > before), "int32"), 1)
    means = _added_at(b, g, runs, g) / b.Max(_added_at(b, b.full(b.shape(g), 1, g), runs, g), 1)
    dx = _added_at(b, b.GatherElements(means, runs, axis=1), indices, x)
    # Only the last result can tie with elements that were left out. The pad stands in for it if k is 0.
    last = b.slice(b.Pad(y, [0, 1, 0, 0, 0, 0]), 1, -1)
    tied = b.Equal(x, last)
    total, count = (b.sum(value, [1], keepdims=True) for value in (b.Where(tied, dx, 0), b.cast(tied, dx)))
    return b.cast(b.reshape_like(b.Where(tied, total / b.Max(count, 1), dx), op.inputs[0]), op.inputs[0])


def _added_at(b: Builder, values: Value, indices: Value, shaped: Value) -> Value:
    return b.ScatterElements(b.full(b.shape(shaped), 0, values), indices, values, axis=1, reduction="add")


@rule("GatherND")
def gather_nd(b: Builder, op: Op) -> Gradients:
    """dX = zeros with each slice of dY added at its index tuple, so a repeated tuple accumulates."""
    x, indices = op.inputs
    return add_at(b, op.cotangent, b.GatherND(positions(b, x), indices, **op.attrs), x)


@rule("Compress")
def compress(b: Builder, op: Op) -> Gradients:
    """dX = dY at the slices that were kept, and 0 at the others."""
    axis = op.attr("axis")

    def forward(x: Value, condition: Value) -> Value:
        kept = b.hint(b.Compress(b.arange(b.size(condition)), condition, axis=0), [None])
        return b.Gather(flatten(b, x), kept) if axis is None else b.Gather(x, kept, axis=axis)

    return op.through(forward)


@rule("Unique")
def unique(b: Builder, op: Op) -> Gradients:
    """Each element or slice gets the dY of its value. Duplicates share it evenly."""
    x, axis, g = op.inputs[0], op.attr("axis"), b.widen(op.cotangent)
    _, inverse, counts = (flatten(b, op.require_output(index)) for index in (1, 2, 3))
    g = b.reshape(g, around(b, g, axis or 0))
    shares = g / b.Unsqueeze(b.cast(counts, g), [1])
    return b.cast(b.reshape_like(b.Gather(shares, inverse, axis=1), x), x)
