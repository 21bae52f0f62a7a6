"""Operators that gather, scatter, select or generate elements."""

import math
from itertools import product

import numpy as np

from gradcheck.catalog.case import TensorSpec
from gradcheck.catalog.strategies.draft import Draft, Shape, recipe

# The opset that brought each reduction of a scatter.
_REDUCTIONS = {"none": 16, "add": 16, "mul": 16, "max": 18, "min": 18, "mean": 29}


@recipe("Gather")
def gather(d: Draft) -> None:
    shape = d.shape(1)
    axis = d.axis(len(shape))
    shape[axis] = shape[axis] or 1
    d.node(d.floats(shape), d.indices(d.shape(0, 2), shape[axis]), axis=axis or None)


def _within(d: Draft, shape: Shape) -> list[int]:
    return [d.size(size) for size in shape]


@recipe("GatherElements")
def gather_elements(d: Draft) -> None:
    shape = d.shape(1, empty=False)
    axis, picked = d.axis(len(shape)), _within(d, shape)
    picked[axis] = d.size(4)
    d.node(d.floats(shape), d.indices(picked, shape[axis]), axis=axis or None)


def _tuples(d: Draft, outer: Shape, sizes: Shape, *, distinct: bool = False) -> str:
    """Index tuples into axes of these sizes."""
    places, count = list(product(*map(range, sizes))), math.prod(outer)
    chosen = d.some(places, count) if distinct else [d.pick(*places) for _ in range(count)]
    values = [d.signed(index, size) for place in chosen for index, size in zip(place, sizes, strict=True)]
    return d.data(values, [*outer, len(sizes)], d.index_type() if d.opset >= 29 else "int64")


@recipe("GatherND")
def gather_nd(d: Draft) -> None:
    shape = d.shape(1, 4, empty=False)
    batch = d.integer(0, len(shape) - 1) if d.has("batch_dims") else 0
    sizes = shape[batch : d.integer(batch + 1, len(shape))]
    x, outer = d.floats(shape), [*shape[:batch], *d.shape(0, 1 if batch else 2)]
    d.node(x, _tuples(d, outer, sizes), batch_dims=batch or None)


def _reduction(d: Draft) -> str | None:
    known = [name for name, since in _REDUCTIONS.items() if d.opset >= since and d.op != "Scatter"]
    return d.pick(None, *known)


@recipe("Scatter", "ScatterElements")
def scatter_elements(d: Draft) -> None:
    shape, reduction = d.shape(1, empty=False), _reduction(d)
    axis, written = d.axis(len(shape)), _within(d, shape)
    length, x = shape[axis], d.floats(shape)
    if reduction in (None, "none"):  # Which of two updates to one element wins is not said.
        others = [size for at, size in enumerate(written) if at != axis % len(shape)]
        rows = [d.some(range(length), written[axis]) for _ in range(math.prod(others))]
        values = np.moveaxis(np.array(rows, int).reshape(*others, written[axis]), -1, axis)
        indices = d.data([d.signed(int(index), length) for index in values.flat], written, d.index_type())
    else:
        written[axis] = d.size(4)
        indices = d.indices(written, length)
    d.node(x, indices, d.floats(written, large=4), axis=axis or None, reduction=reduction)


@recipe("ScatterND")
def scatter_nd(d: Draft) -> None:
    shape, reduction = d.shape(1, empty=False), _reduction(d)
    depth, distinct = d.integer(1, len(shape)), reduction in (None, "none")
    outer = [d.size(min(math.prod(shape[:depth]), 4) if distinct else 4)]
    outer = d.pick(outer, [], [1, *outer], [*outer, 1])
    x, indices = d.floats(shape), _tuples(d, outer, shape[:depth], distinct=distinct)
    d.node(x, indices, d.floats([*outer, *shape[depth:]], large=4), reduction=reduction)


@recipe("TensorScatter")
def tensor_scatter(d: Draft) -> None:
    shape, mode = d.shape(2, 4, empty=False), d.maybe("circular", "linear")
    axis, update = d.signed(d.integer(1, len(shape) - 1), len(shape)), list(shape)
    update[axis] = d.integer(1, shape[axis])
    last = 2 * shape[axis] if mode == "circular" else shape[axis] - update[axis]
    cache, new = d.floats(shape), d.floats(update)
    starts = d.indices(shape[:1], last + 1, signed=False, type="int64") if d.flag() else ""
    d.node(cache, new, starts, axis=None if axis == -2 else axis, mode=mode)


@recipe("Compress")
def compress(d: Draft) -> None:
    shape = d.shape(1, empty=False)
    axis = d.maybe(d.axis(len(shape)))
    length = math.prod(shape) if axis is None else shape[axis]
    d.node(d.floats(shape), d.mask([length - d.integer(0, min(length - 1, 2))]), axis=axis)


@recipe("TopK")
def top_k(d: Draft) -> None:
    shape = d.shape(1, empty=False)
    axis = d.maybe(d.axis(len(shape)))
    k = d.integer(1, shape[-1 if axis is None else axis])
    # Ties are broken by index only from opset 10, and the order of unsorted results is not said.
    x = d.floats(shape, ties=d.opset >= 10)
    d.multi(d.op, [True, True], x, k=k, K=[k], axis=axis, largest=d.maybe(0))


@recipe("Unique")
def unique(d: Draft) -> None:
    shape = d.shape(1, empty=False)
    wanted = [True, *[d.flag()] * 3]
    d.multi(d.op, wanted, d.floats(shape, ties=False), axis=d.maybe(d.axis(len(shape))), sorted=d.maybe(0))


@recipe("OneHot")
def one_hot(d: Draft) -> None:
    shape, depth = d.shape(1, 2), d.integer(1, 3)
    indices = d.indices(shape, depth + (d.opset >= 11), type="int64")
    values = d.floats([2], symbolic=False)
    d.node(indices, d.setting(depth), values, axis=d.maybe(d.axis(len(shape) + 1)))


@recipe("Range")
def range_(d: Draft) -> None:
    start, delta = d.pick(0.0, 0.75, -2.0), d.pick(1.0, 0.25, -0.75)
    limit = start + (d.size(4) - 0.5) * delta  # half a step from where the length jumps
    d.node(*(d.add(TensorSpec((), values=value)) for value in (start, limit, delta)))
