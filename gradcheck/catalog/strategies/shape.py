"""Operators that retype, reshape, join, cut, pad or rearrange a tensor."""

import math

from gradcheck.catalog.case import TensorSpec
from gradcheck.catalog.strategies.draft import Draft, Verbatim, recipe
from gradcheck.protos import FLOAT_CODES

_FLOATS = ("float32", "float64", "float16")
_INT64_MAX = 2**63 - 1


@recipe("Identity")
def identity(d: Draft) -> None:
    d.node(d.floats(d.shape()))


@recipe("Cast", "CastLike", "BitCast")
def cast(d: Draft) -> None:
    x, kind = d.floats(d.shape()), d.pick(*_FLOATS)
    if d.op == "CastLike":
        d.node(x, d.add(TensorSpec((1,), kind, frozen=True)))
    else:
        d.node(x, to=FLOAT_CODES[kind] if d.op == "Cast" else Verbatim("$T"))


@recipe("Reshape")
def reshape(d: Draft) -> None:
    shape = d.shape(0, 4)
    target = d.some(shape, len(shape))
    if len(target) > 1 and d.flag():
        target[:2] = [target[0] * target[1]]
    if d.rarely():
        target.insert(d.integer(0, len(target)), 1)
    literal_zeros = d.maybe(1) if d.has("allowzero") else None
    if 0 in shape and not literal_zeros:
        target = [*shape, 1]  # A zero can only be copied from the input.
    elif 0 not in shape and target and d.flag():
        target[d.integer(0, len(target) - 1)] = -1
    if not literal_zeros and shape and target[:1] == shape[:1] and d.flag():
        target[0] = 0
    d.node(d.floats(shape), shape=target, allowzero=literal_zeros)


@recipe("Flatten")
def flatten(d: Draft) -> None:
    shape = d.shape(0, 4)
    axis = d.integer(0, len(shape))
    axis = d.signed(axis, len(shape)) if axis < len(shape) else axis
    d.node(d.floats(shape), axis=None if axis == 1 else axis)


@recipe("Squeeze")
def squeeze(d: Draft) -> None:
    shape = d.shape(1, 4)
    axes = d.axes(len(shape))
    for axis in axes:
        shape[axis] = 1
    implied = d.rarely()
    d.node(d.floats(shape, symbolic=False if implied else None), axes=None if implied else axes)


@recipe("Unsqueeze")
def unsqueeze(d: Draft) -> None:
    shape, count = d.shape(), d.integer(1, 2)
    rank = len(shape) + count
    d.node(d.floats(shape), axes=[d.signed(axis, rank) for axis in d.some(range(rank), count)])


@recipe("Transpose")
def transpose(d: Draft) -> None:
    shape = d.shape(0, 4)
    d.node(d.floats(shape), perm=d.maybe(d.some(range(len(shape)), len(shape)) or None))


@recipe("Expand")
def expand(d: Draft) -> None:
    shape = d.shape()
    d.node(d.floats(d.broadcastable(shape)), shape=d.broadcastable(shape))


@recipe("Tile")
def tile(d: Draft) -> None:
    shape = d.shape(1)
    d.node(d.floats(shape), repeats=[d.size(2 if len(shape) > 2 else 3) for _ in shape])


@recipe("Concat")
def concat(d: Draft) -> None:
    shape = d.shape(1)
    axis, inputs = d.axis(len(shape)), list[str]()
    for _ in range(d.pick(2, 1, 3)):
        shape[axis] = d.size()
        inputs.append(d.pick(*inputs) if inputs and d.rarely() else d.floats(shape))
    d.node(*inputs, axis=axis)


@recipe("Split")
def split(d: Draft) -> None:
    shape, count, even = d.shape(1), d.pick(2, 1, 3), d.flag()
    axis = d.axis(len(shape))
    parts = [d.integer(1, 2)] * count if even else [d.size(2) for _ in range(count)]
    shape[axis] = sum(parts) - (even and parts[0] > 1 and d.has("num_outputs") and d.flag())
    settings = {"num_outputs": count} if even else {"split": parts}
    outputs = d.multi(d.op, [True] * count, d.floats(shape), axis=axis or None, **settings)
    d.outputs = d.some(outputs, d.integer(1, count))


@recipe("Slice")
def slice_(d: Draft) -> None:
    shape = d.shape(1)
    axes = d.maybe(d.axes(len(shape)))
    sizes = [shape[axis] for axis in axes or range(len(shape))]
    steps = [d.pick(1, 2, -1, -2, 3) for _ in sizes] if d.has("steps") and d.flag() else None
    starts, ends = [], []
    for size, step in zip(sizes, steps or [1] * len(sizes), strict=True):
        low, high = d.pick(0, 1, -size, -1, size // 2), d.pick(size, -1, _INT64_MAX, size + 2, 1)
        starts.append(low if step > 0 else d.pick(-1, size, size // 2))
        ends.append(high if step > 0 else d.pick(-size - 1, 0, -_INT64_MAX))
    d.node(d.floats(shape), starts=starts, ends=ends, axes=axes, steps=steps)


@recipe("Pad")
def pad(d: Draft) -> None:
    mode = d.maybe("reflect", "edge", "constant", *(["wrap"] if d.opset >= 19 else []))
    constant = mode in (None, "constant")
    shape = d.shape(1, empty=constant)
    axes = d.maybe(d.axes(len(shape))) if d.has("axes") else None
    before, after = [], []
    for size in (shape[axis] for axis in axes or range(len(shape))):
        most = min(size - 1, 2) if mode == "reflect" else 2
        # Whether cropping comes before or after copying is not said, so only a constant border crops.
        before.append(d.pick(*range(most + 1), *([-1] if constant and size else [])))
        after.append(d.pick(*range(most + 1), *([-1] if constant and size > 1 else [])))
    x, value = d.floats(shape), d.optional([]) if constant and d.has("constant_value") else None
    fill = d.maybe(1.5) if constant else None
    d.node(x, pads=before + after, constant_value=value, value=fill, axes=axes, mode=mode)


@recipe("CenterCropPad")
def center_crop_pad(d: Draft) -> None:
    shape = d.shape(1, empty=False)
    axes = d.maybe(d.axes(len(shape)))
    d.node(d.floats(shape), d.setting([d.integer(1, 4) for _ in axes or shape], d.index_type()), axes=axes)


@recipe("Trilu")
def trilu(d: Draft) -> None:
    d.node(d.floats(d.shape(2, 4)), k=d.maybe(1, -1, 0, 5, -5), upper=d.maybe(0))


@recipe("DepthToSpace", "SpaceToDepth")
def blocks(d: Draft) -> None:
    block = d.pick(2, 1, 3)
    batch, channels, *sizes = d.size(2), *(d.integer(1, 2) for _ in range(3))
    if math.prod([channels, *sizes, block, block]) > 36:
        sizes[0] = 1
    deep, wide = [channels * block**2, *sizes], [channels, *(size * block for size in sizes)]
    x = d.floats([batch, *(deep if d.op == "DepthToSpace" else wide)])
    d.node(x, blocksize=block, mode=d.maybe("CRD", "DCR"))


@recipe("ReverseSequence")
def reverse_sequence(d: Draft) -> None:
    shape, batch_first = d.shape(2, empty=False), d.flag()
    batch, steps = shape[:2] if batch_first else shape[1::-1]
    x, lengths = d.floats(shape), d.data([d.integer(1, steps) for _ in range(batch)], [batch])
    d.node(x, lengths, **({"batch_axis": 0, "time_axis": 1} if batch_first else {}))
