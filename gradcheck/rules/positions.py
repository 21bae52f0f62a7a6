"""Helpers for operators that move elements: where each came from, and tensors seen along one axis."""

from collections.abc import Sequence

from gradcheck.rules import Builder, Size, Value


def positions(b: Builder, x: Value) -> Value:
    """Each element's index in the flattened `x`. Moved as `x` is, they tell where each result came from."""
    return b.reshape_like(b.arange(b.size(x)), x)


def flatten(b: Builder, x: Value) -> Value:
    """`x` as a vector."""
    return b.reshape(x, [b.size(x)])


def add_at(b: Builder, g: Value, sources: Value, x: Value) -> Value:
    """Zeros like `x`, with each element of `g` added at the flat position that `sources` holds for it."""
    g = flatten(b, b.widen(g))
    return b.cast(b.reshape_like(scattered(b, g, b.reshape_like(sources, g), [b.size(x)]), x), x)


def scattered(
    b: Builder,
    values: Value,
    targets: Value,
    shape: Sequence[Size],
    axis: int = 0,
    *,
    reduction: str = "add",
    start: float | Value = 0,
    signed: bool = False,
) -> Value:
    """A tensor full of `start`, with each value reduced into its target along one axis.

    The targets broadcast to the values, and count from the end only if `signed`. Some engines want as many
    places as values, so the axis is longer for a moment. ScatterND will not do: it races in onnxruntime.
    """
    axis, sizes = axis % len(shape), list(shape)
    sizes[axis] = b.maximum(shape[axis], b.dim(values, axis))
    is_longer = isinstance(sizes[axis], Value) or sizes[axis] != shape[axis]
    if is_longer and signed and (targets.const is None or (targets.const < 0).any()):
        targets = b.Where(targets < 0, targets + b.scalar(shape[axis], targets), targets)
    empty = b.Expand(start, b.ints(sizes)) if isinstance(start, Value) else b.full(sizes, start, values)
    total = b.ScatterElements(empty, b.expand_like(targets, values), values, axis=axis, reduction=reduction)
    return b.hint(b.slice(total, axis, 0, shape[axis]), shape) if is_longer else total


def around(b: Builder, x: Value, axis: int | Value) -> tuple[Size, Size, Size]:
    """The number of elements before an axis, along it, and after it. The axis may be a run-time value."""
    if isinstance(axis, Value) and axis.const is not None:
        axis = axis.const.item()
    if x.shape is not None and not isinstance(axis, Value):
        sizes, axis = b.dims(x), axis % x.rank
        return b.product(sizes[:axis]), sizes[axis], b.product(sizes[axis + 1 :])
    shape = b.shape(x)
    index = b.reshape(b.ints([axis]), [1]) % b.maximum(b.size(shape), 1)
    parts = b.slice(shape, 0, 0, index), b.slice(shape, 0, index, index + 1), b.slice(shape, 0, index + 1)
    before, along, after = (b.hint(b.ReduceProd(b.ints([1, part])), [1]) for part in parts)
    return before, along, after


def fit(b: Builder, x: Value, axis: int, length: Size) -> Value:
    """`x` cut short, or continued with zeros, to a length along one axis."""
    sizes = b.dims(x)
    missing = length - sizes[axis]
    if isinstance(missing, Value) or missing > 0:
        after = [b.maximum(missing, 0) if index == axis else 0 for index in range(x.rank)]
        x = b.Pad(x, [0] * x.rank + after)
    if isinstance(missing, Value) or missing < 0:
        x = b.slice(x, axis, 0, length)
    sizes[axis] = length
    return b.hint(x, sizes)
