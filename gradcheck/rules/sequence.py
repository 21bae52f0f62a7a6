"""Sequences and optionals. The cotangent of one has the same structure."""

from gradcheck.graph import INT64
from gradcheck.rules import Builder, Gradients, Op, Value, rule
from gradcheck.rules.context import Update


def _from_front(b: Builder, position: Value, length: Value) -> Value:
    position = b.cast(b.reshape(position, []), INT64)
    if position.const is not None:
        return position + length if position.const < 0 else position
    return b.Where(position < 0, position + length, position)


def _replace(b: Builder, sequence: Value, position: Value, element: Value) -> Value:
    position = _from_front(b, position, b.SequenceLength(sequence))
    return b.SequenceInsert(b.SequenceErase(sequence, position), element, position)


def add_to_element(b: Builder, sequence: Value, position: Value, term: Value) -> Value:
    """The sequence with `term` added to one element."""
    return _replace(b, sequence, position, b.SequenceAt(sequence, position) + term)


@rule("SequenceConstruct")
def sequence_construct(b: Builder, op: Op) -> Gradients:
    """Each input gets its element of the cotangent."""
    return [b.SequenceAt(op.cotangent, index) for index in range(len(op.inputs))]


@rule("SequenceAt")
def sequence_at(b: Builder, op: Op) -> Update:
    """A sequence of zeros, with dY at the position."""
    return Update(lambda total: add_to_element(b, total, op.inputs[1], op.cotangent))


@rule("SequenceInsert")
def sequence_insert(b: Builder, op: Op) -> Gradients:
    """The tensor gets the cotangent's element at the position, and the sequence gets the others."""
    g, position = op.cotangent, op.input(2)
    index = -1 if position is None else _from_front(b, position, b.SequenceLength(g) - 1)
    return b.SequenceErase(g, index), b.SequenceAt(g, index)


@rule("SequenceErase")
def sequence_erase(b: Builder, op: Op) -> Gradients:
    """The cotangent, with zeros inserted where the element was erased."""
    sequence, position = op.inputs[0], op.input(1)
    index = _from_front(b, b.constant(-1) if position is None else position, b.SequenceLength(sequence))
    return b.SequenceInsert(op.cotangent, b.zeros_like(b.SequenceAt(sequence, index)), index)


@rule("ConcatFromSequence")
def concat_from_sequence(b: Builder, op: Op) -> Gradients:
    """Each element gets its own stretch of dY along the axis."""
    (sequence,), axis = op.inputs, op.attr("axis")
    if op.attr("new_axis"):
        return b.SplitToSequence(op.cotangent, axis=axis, keepdims=0)
    length = b.SequenceLength(sequence)
    (sizes,) = b.loop(length, lambda index: [b.scalar(b.dim(b.SequenceAt(sequence, index), axis))], [])
    return b.SplitToSequence(op.cotangent, sizes, axis=axis)


@rule("SplitToSequence")
def split_to_sequence(b: Builder, op: Op) -> Gradients:
    """dX = the cotangent's elements, joined along the axis."""
    x, g, axis = op.inputs[0], op.cotangent, op.attr("axis")
    new_axis = op.input(1) is None and not op.attr("keepdims")

    def join() -> list[Value]:
        return [b.ConcatFromSequence(g, axis=axis, new_axis=new_axis)]

    size = b.dim(x, axis)
    if isinstance(size, Value):  # An empty axis may give an empty sequence, which cannot be joined.
        return b.branch(b.scalar(size) > 0, join, lambda: [b.zeros_like(x)])
    return join() if size else None


@rule("Optional")
def optional(b: Builder, op: Op) -> Gradients:
    """dX = the element of the cotangent."""
    return b.OptionalGetElement(op.cotangent)


@rule("OptionalGetElement")
def optional_get_element(b: Builder, op: Op) -> Gradients:
    """dX = dY, as an optional if X is one."""
    return b.Optional(op.cotangent) if op.inputs[0].type.containers[:1] == ("optional",) else op.cotangent
