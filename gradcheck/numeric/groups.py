"""A function of how far groups of its large variables have moved. Forward mode can ask about no more."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from gradcheck.numeric.function import Array, Batch, Evaluate, Excuse, Function, Interior
from gradcheck.numeric.precision import Precision

GROUPS = 8


def group_of(size: int) -> Array:
    """The group of each element."""
    return np.arange(size) % GROUPS


def steps_of(name: str) -> str:
    """The variable that says how far each group of a large one has moved along its weights, plus 1."""
    return f"the steps of {name}"


def in_groups(function: Function, weights: Mapping[str, Array]) -> Function:
    """The function with steps in place of each variable that has flat `weights`."""
    if not weights:
        return function
    grouped = _Grouped(function, {name: along.astype(np.float64) for name, along in weights.items()})
    point = {
        steps_of(name) if name in weights else name: np.ones(GROUPS) if name in weights else value
        for name, value in function.point.items()
    }
    interior = function.interior and _GroupedInterior(function.interior, grouped)
    evaluate = grouped.before(function.evaluate)
    return replace(function, evaluate=evaluate, point=point, interior=interior, work=function.cost)


@dataclass(frozen=True)
class _Grouped:
    function: Function
    weights: Mapping[str, Array]

    def points(self, batch: Batch) -> Batch:
        """The function's own points for a batch with steps in it."""
        moved = {}
        for name, rows in zip(self.function.point, batch, strict=True):
            if rows is not None and name in self.weights:
                along = self.weights[name]
                moved[name] = self.function.flat[name] + (rows - 1)[:, group_of(along.size)] * along
            elif rows is not None:
                moved[name] = rows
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
    def is_chain(self) -> bool:
        return self.inner.is_chain

    @property
    def coarsest(self) -> Precision:
        return self.inner.coarsest

    def jittered(self, seed: int, size: float, coarser: bool) -> Evaluate:
        return self.grouped.before(self.inner.jittered(seed, size, coarser))

    def kink(self, points: Batch) -> Excuse | None:
        return self.inner.kink(self.grouped.points(points))

    def infinity(self, variable: str, point: Batch) -> Excuse | None:
        own = next((name for name in self.grouped.weights if steps_of(name) == variable), variable)
        return self.inner.infinity(own, self.grouped.points(point))

    def fan_out(self, point: Batch) -> float:
        return self.inner.fan_out(self.grouped.points(point))
