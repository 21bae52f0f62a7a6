"""A function of how far groups of its elements have moved. Forward mode can ask about no more."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from gradcheck.numeric.function import Array, Batch, Evaluate, Excuse, Function, Interior, Operators
from gradcheck.numeric.precision import Precision


@dataclass(frozen=True)
class VariableGroup:
    """Variables that move along flat weights. Element i takes the step numbered i modulo `count`."""

    weights: Mapping[str, Array]
    count: int

    def numbers(self, name: str) -> Array:
        """The step that each element of a variable takes."""
        return np.arange(self.weights[name].size) % self.count


def in_groups(function: Function, groups: Mapping[str, VariableGroup]) -> Function:
    """The function with each group's steps, plus 1, in place of its variables."""
    if not groups:
        return function
    grouped = _Grouped(function, groups)
    return replace(
        function,
        evaluate=grouped.before(function.evaluate),
        point=grouped.point,
        interior=function.interior and _GroupedInterior(function.interior, grouped),
        operators=function.operators and _GroupedOperators(function.operators, grouped),
        work=function.cost,
    )


class _Grouped:
    def __init__(self, function: Function, groups: Mapping[str, VariableGroup]) -> None:
        self.function, self.groups = function, groups
        steps = {name: label for label, group in groups.items() for name in group.weights}
        self.point = {
            steps.get(name, name): np.ones(groups[steps[name]].count) if name in steps else value
            for name, value in function.point.items()
        }

    def points(self, batch: Batch) -> Batch:
        """The function's own points for a batch with steps in it."""
        moved = {}
        for label, rows in zip(self.point, batch, strict=True):
            if rows is not None and (group := self.groups.get(label)):
                for name, weights in group.weights.items():
                    shift = (rows - 1)[:, group.numbers(name)] * weights.astype(np.float64)
                    moved[name] = self.function.flat[name] + shift
            elif rows is not None:
                moved[label] = rows
        return self.function.batch(moved)

    def before(self, evaluate: Evaluate) -> Evaluate:
        def composed(batch: Batch) -> Sequence[Array]:
            return evaluate(self.points(batch))

        return composed


@dataclass(frozen=True)
class _GroupedInterior:
    inner: Interior
    grouped: _Grouped

    @property
    def is_visible(self) -> bool:
        return self.inner.is_visible

    @property
    def is_chain(self) -> bool:
        return self.inner.is_chain

    @property
    def types(self) -> Collection[Precision]:
        return self.inner.types

    def jittered(self, seed: int, size: float, coarser: bool) -> Evaluate:
        return self.grouped.before(self.inner.jittered(seed, size, coarser))

    def as_rounded(self) -> Evaluate | None:
        return (evaluate := self.inner.as_rounded()) and self.grouped.before(evaluate)

    def kink(self, points: Batch) -> Excuse | None:
        return self.inner.kink(self.grouped.points(points))

    def values(self) -> Iterator[Array]:
        return self.inner.values()


@dataclass(frozen=True)
class _GroupedOperators:
    inner: Operators
    grouped: _Grouped

    def infinity(self, variable: str, point: Batch) -> Excuse | None:
        group, own = self.grouped.groups.get(variable), self.grouped.points(point)
        causes = (self.inner.infinity(name, own) for name in (group.weights if group else [variable]))
        return next(filter(None, causes), None)

    def fan_out(self, point: Batch) -> float:
        return self.inner.fan_out(self.grouped.points(point))
