"""Operators that pad, crop or repeat a tensor."""

from gradcheck.graph import END
from gradcheck.rules import Builder, Gradients, Op, Value, rule
from gradcheck.rules.cost import is_large
from gradcheck.rules.positions import add_at, flatten, positions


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
                b.Concat(*(b.slice(it, at, *end) for end in ends), axis=at)
                for it, at in ((total, axis), (copied, 0))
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
