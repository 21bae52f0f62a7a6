"""Operators that permute or mask elements in a fixed pattern."""

from gradcheck.rules import Builder, Gradients, Op, rule


@rule("Trilu")
def trilu(b: Builder, op: Op) -> Gradients:
    """dX = the same triangle of dY."""
    return b.Trilu(op.cotangent, op.input(1), **op.attrs)


@rule("ReverseSequence")
def reverse_sequence(b: Builder, op: Op) -> Gradients:
    """dX = dY under the same reversal, which is its own inverse."""
    return b.ReverseSequence(op.cotangent, op.inputs[1], **op.attrs)


@rule("SpaceToDepth")
def space_to_depth(b: Builder, op: Op) -> Gradients:
    """dX = DepthToSpace(dY), with the same block size and mode."""
    return b.DepthToSpace(op.cotangent, **op.attrs)


@rule("DepthToSpace")
def depth_to_space(b: Builder, op: Op) -> Gradients:
    """dX = SpaceToDepth(dY), with the same block size and mode."""
    x, g, block = op.inputs[0], op.cotangent, op.attr("blocksize")
    if op.attr("mode") == "DCR":
        return b.SpaceToDepth(g, blocksize=block)
    # SpaceToDepth has no other mode before opset 28.
    blocks = b.reshape(g, [b.dim(g, 0), b.dim(g, 1), b.dim(x, 2), block, b.dim(x, 3), block])
    return b.reshape_like(b.transpose(blocks, [0, 1, 3, 5, 2, 4]), x)
