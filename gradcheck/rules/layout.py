"""Operators that move or convert elements without combining them."""

from gradcheck.rules import Builder, Gradients, Op, rule


@rule("Identity")
def identity(b: Builder, op: Op) -> Gradients:
    """dX = dY."""
    return op.cotangent


@rule("Cast", "CastLike")
def cast(b: Builder, op: Op) -> Gradients:
    """dX = dY in the type of X, between float types. To or from any other type there is no gradient."""
    return b.cast(op.cotangent, op.inputs[0]) if op.wants(0) else None


@rule("Reshape", "Flatten", "Squeeze", "Unsqueeze")
def reshape(b: Builder, op: Op) -> Gradients:
    """dX = dY in the shape of X."""
    return b.reshape_like(op.cotangent, op.inputs[0])


@rule("Transpose")
def transpose(b: Builder, op: Op) -> Gradients:
    """dX = dY under the inverse permutation."""
    if (perm := op.attr("perm")) is None:
        return b.Transpose(op.cotangent)
    return b.transpose(op.cotangent, sorted(range(len(perm)), key=perm.__getitem__))


@rule("Concat")
def concat(b: Builder, op: Op) -> Gradients:
    """Each input gets its own stretch of dY along the axis."""
    axis = op.attr("axis")
    if len(op.inputs) == 1:
        return op.cotangent
    return b.multi("Split", len(op.inputs), op.cotangent, [b.dim(x, axis) for x in op.inputs], axis=axis)


@rule("Split")
def split(b: Builder, op: Op) -> Gradients:
    """dX = the cotangents joined along the axis, with zeros for an output that has none."""
    parts = [op.require_output(index) for index in range(len(op.outputs))]
    return b.Concat(*map(op.dense_cotangent, range(len(parts))), axis=op.attr("axis"))


@rule("BitCast")
def bit_cast(b: Builder, op: Op) -> Gradients:
    """dX = dY if the type stays the same. Bits that are read as another type have no gradient."""
    return op.cotangent if op.output.dtype == op.inputs[0].dtype else None
