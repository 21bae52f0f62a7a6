"""Operators that pad, crop or repeat a tensor."""

from gradcheck.graph import END
from gradcheck.rules import Builder, Gradients, Op, Value, rule
from gradcheck.rules.positions import add_at, flatten, positions


@rule("Pad")
def pad(b: Builder, op: Op) -> Gradients:
    """constant: dX = dY without its border, and 0 where X was cropped; the value gets the border's sum.

    reflect, edge, wrap: each element of dY is added to the element of X that it copies.
    """
    x, pads, value, axes, g = op.inputs[0], op.inputs[1], op.input(2), op.input(3), op.cotangent
    if (mode := op.attr("mode")) != "constant":
        return add_at(b, g, b.Pad(positions(b, x), pads, axes=axes, mode=mode), x)
    d_value = None
    if value is not None and op.wants(2):
        wide = b.widen(g)
        border = b.Pad(b.full(b.shape(x), 0, wide), pads, 1, axes)
        d_value = b.cast(b.reshape_like(b.sum(wide * border), value), value)
    return _without_border(b, g, pads, axes), None, d_value


def _without_border(b: Builder, g: Value, pads: Value, axes: Value | None) -> Value:
    """Pad by `-pads`, in two steps, since several runtimes cannot crop with Pad."""
    if pads.const is None or (pads.const > 0).any():
        half, added = b.dim(pads, 0) // 2, b.Max(pads, 0)
        before, after = b.slice(added, 0, 0, half), b.slice(added, 0, half)
        inner = b.Slice(g, before, b.Where(after > 0, -after, END), None if axes is None else b.ints([axes]))
        g = inner if g.shape is None or inner.shape is not None else b.hint(inner, [None] * g.rank)
    if pads.const is None or (pads.const < 0).any():
        g = b.Pad(g, b.Max(-pads, 0), axes=axes)
    return g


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
