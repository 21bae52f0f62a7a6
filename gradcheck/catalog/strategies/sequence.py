"""Sequences and optionals. A case feeds and returns tensors, so each is built and taken apart again."""

from gradcheck.catalog.strategies.draft import Draft, recipe
from gradcheck.catalog.strategies.graphs import mixed

_SOURCES = ("SequenceConstruct", "SplitToSequence")
_SINKS = ("ConcatFromSequence", "SequenceAt")
# The opset that brought each operator from a sequence to a sequence.
_EDITS = {"SequenceInsert": 11, "SequenceErase": 11, "SequenceMap": 17}


@recipe(*_SOURCES, *_SINKS, *_EDITS)
def sequence(d: Draft) -> None:
    d.feeds_settings = False
    shape, length = d.shape(1, 2, empty=False), d.integer(1, 3)
    axis, even = d.axis(len(shape)), d.flag()
    sizes = [shape[axis] if even else d.integer(1, 2) for _ in range(length)]

    def tensor(size: int) -> str:
        return d.floats([size if at == axis % len(shape) else n for at, n in enumerate(shape)], large=4)

    if (d.op if d.op in _SOURCES else d.pick(*_SOURCES)) == "SequenceConstruct":
        items = d.call("SequenceConstruct", *map(tensor, sizes))
    else:
        split = (d.maybe(1) if sizes[0] == 1 else sizes[0]) if even else sizes
        items = d.call("SplitToSequence", tensor(sum(sizes)), split=split, axis=axis or None)
    edits = [
        d.pick(*(op for op, since in _EDITS.items() if d.opset >= since)) for _ in range(d.integer(0, 1))
    ]
    for op in [d.op, *edits] if d.op in _EDITS else edits:
        if op == "SequenceMap":
            captured, passed = d.optional([], large=4), d.optional([], large=4)
            with d.subgraph() as text:
                names = [d.name("item") for _ in range(1 + bool(passed))]
                output = mixed(d, names[:1], *filter(None, [*names[1:], captured]))
                body = text([f"$T[] {name}" for name in names], [f"$T[] {output}"])
            items = d.call(op, items, passed, body=body)
            continue
        if op == "SequenceInsert" or length == 1:
            position = d.maybe(d.integer(-length, length))
            items, length = (
                d.call("SequenceInsert", items, tensor(shape[axis]), position=position),
                length + 1,
            )
        if op == "SequenceErase":
            items, length = d.call(op, items, position=d.maybe(d.axis(length))), length - 1
    for op in [d.op if d.op in _SINKS else d.pick(*_SINKS), *[d.pick(*_SINKS)] * d.rarely()]:
        if op == "SequenceAt":
            d.call(op, items, position=d.axis(length))
        elif even and d.flag():
            d.call(op, items, axis=d.axis(len(shape) + 1), new_axis=1)
        else:
            d.call(op, items, axis=axis)


@recipe("Optional", "OptionalGetElement")
def optional(d: Draft) -> None:
    x, listed = d.floats(d.shape()), d.rarely(3)
    value = d.call("SequenceConstruct", x, x) if listed else x
    if d.op == "Optional" or d.opset < 18 or d.flag():
        value = d.call("Optional", value)
    for _ in range(d.integer(1, 2)):
        element = d.call("OptionalGetElement", value)
        if listed:
            d.call("SequenceAt", element, position=d.axis(2))
