"""Reductions and running reductions."""

from typing import Any

from gradcheck.catalog.strategies.draft import Draft, recipe

_PRODUCT = {"large": 1}  # a product of large factors overflows
_VALUES: dict[str, dict[str, Any]] = {
    "ReduceLogSum": {"domain": "positive"},
    "ReduceProd": _PRODUCT,
    "CumProd": _PRODUCT,
}
_FINITE_WHEN_EMPTY = ("ReduceSum", "ReduceL1", "ReduceL2", "ReduceProd", "ReduceSumSquare")


@recipe(*_FINITE_WHEN_EMPTY, "ReduceLogSum", "ReduceLogSumExp", "ReduceMax", "ReduceMean", "ReduceMin")
def reduce(d: Draft) -> None:
    shape = d.shape(0, 4)
    rank = len(shape)
    axes = None if not rank or d.rarely() else d.axes(rank, 0 if d.has("noop_with_empty_axes") else 1)
    if d.op not in _FINITE_WHEN_EMPTY:
        for axis in axes or range(rank):
            shape[axis] = shape[axis] or 1
    x = d.floats(shape, **_VALUES.get(d.op, {}))
    d.node(x, axes=axes, keepdims=d.maybe(0, 1), noop_with_empty_axes=d.maybe(1, 0))


@recipe("CumSum", "CumProd")
def cumulative(d: Draft) -> None:
    shape = d.shape(1)
    x = d.floats(shape, **_VALUES.get(d.op, {}))
    d.node(x, d.setting(d.axis(len(shape)), d.index_type()), exclusive=d.maybe(1), reverse=d.maybe(1))


@recipe("LogCumSumExp")
def log_cum_sum_exp(d: Draft) -> None:
    shape = d.shape(1)
    d.node(d.floats(shape), axis=d.maybe(d.axis(len(shape))))
