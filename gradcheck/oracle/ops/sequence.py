"""Sequences and optionals. A full optional is its content, and an empty one is None."""

import numpy as np

from gradcheck.oracle.ops.shape import concat, pieces, unsqueeze
from gradcheck.oracle.registry import kernel
from gradcheck.oracle.values import Array, RuntimeValue, axis_of, ints


@kernel("SequenceEmpty", raw=True)
def sequence_empty(*, dtype: int | None = None) -> list[Array]:
    return []


@kernel("SequenceConstruct", raw=True)
def sequence_construct(*items: Array) -> list[Array]:
    return list(items)


@kernel("SequenceLength", does="measure", raw=True, discrete=True, unjittered=(0,))
def sequence_length(sequence: list[Array]) -> Array:
    return np.array([len(sequence)], np.int64)


@kernel("SequenceAt", fixed=(1,), raw=True, unjittered=(0,))
def sequence_at(sequence: list[Array], position: Array) -> Array:
    return sequence[position.item()]


@kernel("SequenceInsert", fixed=(2,), raw=True, unjittered=(0,))
def sequence_insert(sequence: list[Array], item: Array, position: Array | None = None) -> list[Array]:
    index = len(sequence) if position is None else position.item()
    if abs(index) > len(sequence):
        raise ValueError(f"position {index} is out of range for {len(sequence)} tensors")
    if sequence and sequence[0].dtype != item.dtype:
        raise TypeError(f"a sequence of {sequence[0].dtype} cannot hold {item.dtype}")
    return [*sequence[:index], item, *sequence[index:]]


@kernel("SequenceErase", fixed=(1,), raw=True, unjittered=(0,))
def sequence_erase(sequence: list[Array], position: Array | None = None) -> list[Array]:
    rest = list(sequence)
    del rest[-1 if position is None else position.item()]
    return rest


@kernel("SplitToSequence", fixed=(1,), raw=True)
def split_to_sequence(x: Array, split: Array | None = None, *, axis: int, keepdims: int) -> list[Array]:
    axis = axis_of(x, axis)
    length = x.shape[axis]
    if split is None:
        return [item if keepdims else item.squeeze(axis) for item in pieces(x, axis, [1] * length)]
    if split.ndim:
        return pieces(x, axis, ints(split))
    return pieces(x, axis, [min(split.item(), length - start) for start in range(0, length, split.item())])


@kernel("ConcatFromSequence", raw=True)
def concat_from_sequence(sequence: list[Array], *, axis: int, new_axis: int) -> Array:
    return concat(*(unsqueeze(x, [axis]) if new_axis else x for x in sequence), axis=axis)


@kernel("Optional", raw=True, unjittered=(0,))
def optional(content: RuntimeValue = None, *, type: object = None) -> RuntimeValue:
    return content


@kernel("OptionalHasElement", raw=True, discrete=True, unjittered=(0,))
def optional_has_element(content: RuntimeValue = None) -> Array:
    return np.array([content is not None])


@kernel("OptionalGetElement", raw=True, unjittered=(0,))
def optional_get_element(content: RuntimeValue) -> RuntimeValue:
    if content is None:
        raise ValueError("the optional is empty")
    return content
