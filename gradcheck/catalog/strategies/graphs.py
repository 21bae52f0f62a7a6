"""Random graphs of a few nodes, in which any value may be read many times."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from gradcheck.catalog.strategies.draft import Draft, recipe

GRAPHS = "graphs"
MAX_ELEMENTS = 48
"""A larger value is not read again, which keeps an example at some milliseconds."""

# These take any real number and grow no faster than it, so that any chain of them stays finite.
_SMOOTH = ("Sin", "Tanh", "Neg", "Sigmoid", "Identity", "Softsign", "Cos")


class _Known(NamedTuple):
    name: str
    shape: tuple[int, ...]


def mixed(d: Draft, values: Sequence[str], *more: str) -> str:
    """A new value from `values`, which have one shape, and from `more`, which broadcast to it."""
    pool = list(values)
    for other in (*values[1:], *more, *[None] * d.integer(len(values) + len(more) == 1, 2)):
        if other is None and d.flag():
            pool.append(d.call(d.pick(*_SMOOTH[:5]), pool[-1]))
        else:
            left = pool[-1] if len(pool) > len(values) else pool[0]
            pool.append(d.call(d.pick("Mul", "Add", "Sub"), left, other or d.pick(*pool)))
    return pool[-1]


def _partner(
    d: Draft, pool: list[_Known], fits: Callable[[tuple[int, ...]], bool], shape: Sequence[int]
) -> _Known:
    """A value that fits, or else a new input of this shape."""
    if (found := [value for value in pool if fits(value.shape)]) and not d.rarely():
        return d.pick(*found)
    pool.append(_Known(d.floats(shape, large=1, ties=False), tuple(shape)))
    return pool[-1]


def _unary(d: Draft, x: _Known, _: list[_Known]) -> _Known:
    return _Known(d.call(d.pick(*_SMOOTH, "Relu", "Abs", "LeakyRelu", "Softplus"), x.name), x.shape)


def _binary(d: Draft, x: _Known, pool: list[_Known]) -> _Known:
    def fits(shape: tuple[int, ...]) -> bool:
        return all(1 in (m, n) or m == n for m, n in zip(shape[::-1], x.shape[::-1], strict=False))

    other = _partner(d, pool, fits, d.broadcastable(x.shape))
    op = d.pick("Mul", "Add", "Sub", *(["Max", "Min", "Sum", "Mean"] if d.opset >= 8 else []))
    return _Known(d.call(op, *d.some([x.name, other.name], 2)), np.broadcast_shapes(x.shape, other.shape))


def _matmul(d: Draft, x: _Known, pool: list[_Known]) -> _Known:
    other = _partner(
        d, pool, lambda shape: len(shape) == 2 and shape[0] == x.shape[-1], [x.shape[-1], d.integer(1, 3)]
    )
    return _Known(d.call("MatMul", x.name, other.name), (*x.shape[:-1], other.shape[1]))


def _concat(d: Draft, x: _Known, pool: list[_Known]) -> _Known:
    other = _partner(d, pool, lambda shape: len(shape) == len(x.shape) and shape[1:] == x.shape[1:], x.shape)
    return _Known(d.call("Concat", x.name, other.name, axis=0), (x.shape[0] + other.shape[0], *x.shape[1:]))


def _reduce(d: Draft, x: _Known, _: list[_Known]) -> _Known:
    axis, keep = d.axis(len(x.shape)), d.pick(1, 0)
    op = d.pick("ReduceSum", "ReduceMean", "ReduceMax", "ReduceLogSumExp", "ReduceSumSquare")
    shape = np.zeros(x.shape).sum(axis, keepdims=bool(keep)).shape
    return _Known(d.call(op, x.name, axes=[axis], keepdims=keep), shape)


def _softmax(d: Draft, x: _Known, _: list[_Known]) -> _Known:
    return _Known(d.call(d.pick("Softmax", "LogSoftmax"), x.name, axis=d.axis(len(x.shape))), x.shape)


def _transpose(d: Draft, x: _Known, _: list[_Known]) -> _Known:
    order = d.some(range(len(x.shape)), len(x.shape))
    return _Known(d.call("Transpose", x.name, perm=order), tuple(x.shape[axis] for axis in order))


def _gather(d: Draft, x: _Known, _: list[_Known]) -> _Known:
    axis, count = d.axis(len(x.shape)), d.integer(1, 3)
    name = d.call("Gather", x.name, d.indices([count], x.shape[axis]), axis=axis)
    return _Known(name, np.zeros(x.shape).take([0] * count, axis).shape)


def _slice(d: Draft, x: _Known, _: list[_Known]) -> _Known:
    start = d.integer(0, x.shape[-1] - 1)
    stop = d.integer(start + 1, x.shape[-1])
    name = d.call("Slice", x.name, starts=[start], ends=[stop], axes=[len(x.shape) - 1])
    return _Known(name, (*x.shape[:-1], stop - start))


def _reshape(d: Draft, x: _Known, _: list[_Known]) -> _Known:
    target = d.pick([-1], [-1, 1], [1, -1], [-1, *x.shape[:1]])
    return _Known(d.call("Reshape", x.name, shape=target), np.zeros(x.shape).reshape(target).shape)


_ANY_RANK = (_unary, _binary, _binary, _binary, _reshape)
_WITH_AXES = (_unary, _matmul, _concat, _reduce, _reduce, _softmax, _transpose, _gather, _slice)


@recipe(GRAPHS)
def graph(d: Draft) -> None:
    d.feeds_settings = False
    shape = d.shape(empty=False)
    pool, computed = [_Known(d.floats(shape, large=1, ties=False), tuple(shape))], []
    for _ in range(d.integer(2, 7)):
        small = [value for value in pool if np.prod(value.shape) <= MAX_ELEMENTS]
        x = small[-1] if d.flag() else d.pick(*small)
        pool.append(d.pick(*_ANY_RANK, *(_WITH_AXES if x.shape else ()))(d, x, pool))
        computed.append(pool[-1].name)
    if d.rarely():  # An output that nodes read too, and maybe nodes that lead to no output.
        d.outputs = [computed[-1], d.pick(*computed[:-1])]
    if d.rarely(8):
        d.inner_wrt = [d.pick(*computed[:-1])]
