"""Reductions and running totals, and the places of extremes."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from gradcheck.oracle import special
from gradcheck.oracle.registry import Choose, kernel
from gradcheck.oracle.values import FLOAT64, Array, Ints, axis_of, ints, scalar

# A sum of powers between these magnitudes has lost nothing to overflow or underflow.
_SAFE_SUMS = (1e-280, 1e280)


def p_norm(x: Array, p: float, axis: int, choose: Choose) -> Array:
    """With the axis kept. For p = 1 the branch is False where an element is negated."""
    if p == 1:
        return np.where(choose(x >= 0), x, -x).sum(axis, keepdims=True)
    total = (x * x if p == 2 else np.abs(x) ** p).sum(axis, keepdims=True)
    if ((total > _SAFE_SUMS[0]) & (total < _SAFE_SUMS[1])).all():
        return total ** (1 / p)
    peak = np.abs(x).max(axis, keepdims=True, initial=0)
    unit = np.ldexp(0.5, np.frexp(peak)[1])  # a power of two, so dividing by it is exact
    return unit * (np.abs(x / unit) ** p).sum(axis, keepdims=True) ** (1 / p)


def in_zero_vectors(x: Array, axes: Iterable[int]) -> Array:
    """The elements whose norm over some axes is 0, where it has no derivative."""
    return np.broadcast_to(~(x != 0).any(tuple(axes), keepdims=True), x.shape)


def extreme(largest: bool, x: Array, choose: Choose) -> Array:
    """The branch is the index of the first extreme element among those reduced."""
    if x.shape[-1] == 0:
        ends: tuple[Any, Any] = (-np.inf, np.inf)
        if x.dtype != FLOAT64:
            ends = (False, True) if x.dtype == bool else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
        return np.full(x.shape[:-1], ends[not largest], x.dtype)
    index = x.argmax(-1) if largest else x.argmin(-1)
    return np.take_along_axis(x, (choose(index) if x.dtype == FLOAT64 else index)[..., None], -1)


# Each reduces the last axis.
_REDUCERS: dict[str, Callable[[Array, Choose], Array]] = {
    "ReduceL1": lambda x, choose: p_norm(x, 1, -1, choose),
    "ReduceL2": lambda x, choose: p_norm(x, 2, -1, choose),
    "ReduceLogSum": lambda x, _: np.log(x.sum(-1)),
    "ReduceLogSumExp": lambda x, _: special.log_sum_exp(x.astype(FLOAT64, copy=False), -1),
    "ReduceMax": partial(extreme, True),
    "ReduceMean": lambda x, _: x.sum(-1) / x.shape[-1],
    "ReduceMin": partial(extreme, False),
    "ReduceProd": lambda x, _: x.prod(-1),
    "ReduceSum": lambda x, _: x.sum(-1),
    "ReduceSumSquare": lambda x, _: (x * x).sum(-1),
}


def _reduce(
    reducer: Callable[[Array, Choose], Array],
    /,
    x: Array,
    axes: Ints | None = None,
    *,
    keepdims: int,
    noop_with_empty_axes: int = 0,
    choose: Choose,
) -> Array:
    """Over no axes, what comes before and after the reduction still applies: ReduceL1 is then Abs."""
    reduced = sorted({axis_of(x, axis) for axis in ints(() if axes is None else axes)})
    if not reduced and not noop_with_empty_axes:
        reduced = list(range(1, x.ndim))
    kept = [axis for axis in range(x.ndim) if axis not in reduced]
    rows = x.transpose(kept + reduced).reshape(
        *(x.shape[a] for a in kept), math.prod(x.shape[a] for a in reduced)
    )
    # NumPy adds in pairs only along contiguous rows. A long running sum would swallow short steps.
    y = reducer(np.ascontiguousarray(rows), choose).astype(x.dtype, copy=False)
    shape = [1 if a in reduced else x.shape[a] for a in range(1, x.ndim) if keepdims or a in kept]
    return y.reshape(len(y), *shape)


def _in_zero_norms(x: Array, axes: Ints | None = None, noop_with_empty_axes: int = 0) -> Array:
    reduced = {axis % x.ndim for axis in ints(() if axes is None else axes)}
    return in_zero_vectors(x, reduced if reduced or noop_with_empty_axes else range(x.ndim))


for _name, _reducer in _REDUCERS.items():
    kernel(_name, fixed=(1,), undefined=_name == "ReduceL2" and _in_zero_norms)(partial(_reduce, _reducer))


def _arg_extreme(
    find: Callable[..., Array],
    /,
    x: Array,
    *,
    axis: int,
    keepdims: int,
    select_last_index: int = 0,
    choose: Choose,
) -> Array:
    axis = axis_of(x, axis)
    index = find(np.flip(x, axis) if select_last_index else x, axis, keepdims=bool(keepdims)).astype(np.int64)
    return choose(x.shape[axis] - 1 - index if select_last_index else index)


kernel("ArgMax", does="compare", discrete=True)(partial(_arg_extreme, np.argmax))
kernel("ArgMin", does="compare", discrete=True)(partial(_arg_extreme, np.argmin))


def _running(operation: np.ufunc, /, x: Array, axis: Array, *, exclusive: int, reverse: int) -> Array:
    at = axis_of(x, scalar(axis))
    x = np.moveaxis(x, at, -1)[..., :: -1 if reverse else 1]
    if exclusive:
        x = np.concatenate([np.full_like(x[..., :1], operation.identity), x[..., :-1]], -1)
    return np.moveaxis(operation.accumulate(x, -1, dtype=x.dtype)[..., :: -1 if reverse else 1], -1, at)


kernel("CumSum", fixed=(1,), terms=lambda x, axis: x.shape[scalar(axis)])(partial(_running, np.add))
kernel("CumProd", fixed=(1,))(partial(_running, np.multiply))


@kernel("LogCumSumExp")
def log_cum_sum_exp(x: Array, *, axis: int) -> Array:
    return np.logaddexp.accumulate(x, axis_of(x, axis))
