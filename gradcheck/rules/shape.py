"""Operators that retype, reshape, join, cut, pad or rearrange a tensor."""

from gradcheck.graph import END
from gradcheck.rules import Builder, Gradients, Op, Size, Value, rule
from gradcheck.rules.cost import is_large
from gradcheck.rules.positions import add_at, flatten, positions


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


@rule("Expand")
def expand(b: Builder, op: Op) -> Gradients:
    """dX = dY, summed back over the broadcast axes."""
    return b.collapse_sum_like(op.cotangent, op.inputs[0])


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


@rule("BitCast")
def bit_cast(b: Builder, op: Op) -> Gradients:
    """dX = dY if the type stays the same. Bits that are read as another type have no gradient."""
    return op.cotangent if op.output.dtype == op.inputs[0].dtype else None


@rule("Pad")
def pad(b: Builder, op: Op) -> Gradients:
    """constant: dX = dY without its border, and 0 where X was cropped; the value gets the border's sum.

    reflect, edge, wrap: each element of dY is added to the element of X that it copies.
    """
    x, value, g = op.inputs[0], op.input(2), op.cotangent
    pads = _for_every_axis(b, x, op.inputs[1], op.input(3))
    if (mode := op.attr("mode")) != "constant":
        if is_large(x) and pads.const is not None and (pads.const >= 0).all():
            return _folded_back(b, g, x, pads.const.reshape(2, -1).T.tolist(), mode)
        return add_at(b, g, b.Pad(positions(b, x), pads, mode=mode), x)
    d_value = None
    if value is not None:
        wide = b.widen(g)
        border = b.Pad(b.full(b.shape(x), 0, wide), pads, 1)
        d_value = b.cast(b.reshape_like(b.sum(wide * border), value), value)
    # This is Pad by `-pads` in two steps, since several runtimes cannot crop with Pad.
    if pads.const is None or (pads.const > 0).any():
        rank, added = b.size(b.shape(x)), b.Max(pads, 0)
        before, after = b.slice(added, 0, 0, rank), b.slice(added, 0, rank)
        g = b.Slice(g, before, b.Where(after > 0, -after, END))
    if pads.const is None or (pads.const < 0).any():
        g = b.Pad(g, b.Max(-pads, 0))
    return g, None, d_value


def _folded_back(b: Builder, g: Value, x: Value, pads: list[list[int]], mode: str) -> Value:
    """One axis after another, scatter only the border."""
    total, sizes = b.widen(g), b.dims(g)
    for axis, (before, after) in enumerate(pads):
        if before or after:
            size = b.dim(x, axis)
            ends = [(0, before), (size + before, END)]
            copied = b.Pad(b.arange(size), [before, after], mode=mode)
            border, sources = (
                b.Concat(*(b.slice(value, at, *end) for end in ends), axis=at)
                for value, at in ((total, axis), (copied, 0))
            )
            sizes[axis] = before + after
            sources = b.Expand(b.reshape(sources, [before + after] + [1] * (x.rank - 1 - axis)), sizes)
            inner = b.slice(total, axis, before, size + before)
            total = b.ScatterElements(inner, sources, border, axis=axis, reduction="add")
            sizes[axis] = size
    return b.cast(total, x)


def _for_every_axis(b: Builder, x: Value, pads: Value, axes: Value | None) -> Value:
    """The pads that mean the same without `axes`, which onnxruntime mishandles after a Transpose."""
    if axes is None:
        return pads
    rank = b.size(b.shape(x))
    first = b.ints([axes]) % rank
    places = b.Concat(first, first + rank, axis=0)
    if isinstance(rank, Value) or places.const is None or pads.const is None:
        return b.ScatterElements(b.full([2 * rank], 0, pads), places, pads)
    given = dict(zip(places.const.tolist(), pads.const.tolist(), strict=True))
    return b.ints(given.get(place, 0) for place in range(2 * rank))


@rule("CenterCropPad")
def center_crop_pad(b: Builder, op: Op) -> Gradients:
    """dX = dY, cropped or padded about its centre to the shape of X."""
    return b.CenterCropPad(op.cotangent, b.shape(op.inputs[0]))


@rule("Tile")
def tile(b: Builder, op: Op) -> Gradients:
    """dX = the sum of the tiles of dY."""
    x, repeats = op.inputs
    if x.shape is None:  # The same, with the sizes interleaved at run time.
        sizes = b.Concat(b.Unsqueeze(repeats, [1]), b.Unsqueeze(b.shape(x), [1]), axis=1)
        return b.sum(b.reshape(op.cotangent, flatten(b, sizes)), b.arange(b.size(repeats)) * 2)
    split = [part for axis, size in enumerate(b.dims(x)) for part in (b.Gather(repeats, [axis]), size)]
    return b.sum(b.hint(b.reshape(op.cotangent, split), split), range(0, len(split), 2))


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
