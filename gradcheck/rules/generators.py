"""Operators that fill a tensor from a few numbers."""

from gradcheck.rules import Builder, Gradients, Op, rule


@rule("Range")
def range_(b: Builder, op: Op) -> Gradients:
    """d start = sum(dY) and d delta = sum(i * dY[i]). The limit only decides the length, and gets 0."""
    start, _, delta = op.inputs
    g = b.widen(op.cotangent)
    d_start, d_delta = b.sum(g), b.sum(g * b.cast(b.arange(b.size(g)), g))
    return b.cast(b.reshape_like(d_start, start), start), None, b.cast(b.reshape_like(d_delta, delta), delta)


@rule("OneHot", inputs=(2,))
def one_hot(b: Builder, op: Op) -> Gradients:
    """The off value gets the sum of dY where it was written, and so does the on value."""
    indices, depth, values = op.inputs
    g = b.widen(op.cotangent)
    hot = b.cast(b.OneHot(indices, depth, b.constant([0, 1], values), **op.attrs), g)
    sums = [b.reshape(b.sum(g * mask), [1]) for mask in (1 - hot, hot)]
    return None, None, b.cast(b.Concat(*sums, axis=0), values)
