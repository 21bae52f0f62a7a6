"""Operators that pick elements by index, by condition or by value."""

from gradcheck.rules import Builder, Gradients, Op, Value, rule
from gradcheck.rules.positions import add_at, around, flatten, positions


@rule("GatherElements")
def gather_elements(b: Builder, op: Op) -> Gradients:
    """dX = zeros with dY added at the indices, so a repeated index accumulates."""
    return _added_along(b, op, op.inputs[1])


@rule("TopK")
def top_k(b: Builder, op: Op) -> Gradients:
    """dX = dY at the returned indices, and 0 elsewhere. In a tie the lower index ranks first."""
    return _added_along(b, op, op.require_output(1))


def _added_along(b: Builder, op: Op, indices: Value) -> Value:
    x, g = op.inputs[0], b.widen(op.cotangent)
    return b.cast(
        b.ScatterElements(b.full(b.shape(x), 0, g), indices, g, axis=op.attr("axis"), reduction="add"), x
    )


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
