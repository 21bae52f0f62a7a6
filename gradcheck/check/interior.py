"""A model as a function for finite differences, and what can be seen inside it."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np

from gradcheck.check.containers import leaves, rebuild
from gradcheck.errors import InputError
from gradcheck.numeric import (
    FLOAT64,
    KINK_RADIUS,
    LEAST_JITTER,
    Array,
    Batch,
    Evaluate,
    Excuse,
    Function,
    batch_size,
    bends,
    coarsest,
)
from gradcheck.oracle import Evaluator, Frame, Jitter, Observer, RuntimeValue, Step, Trace, tensors_of
from gradcheck.protos import FLOATS

Branches = Mapping[str, Array]
Look = Callable[[Frame, Step, Sequence[RuntimeValue]], None]


class _Watch(Observer):
    def __init__(self, look: Look) -> None:
        self._look = look

    def see(self, frame: Frame, step: Step, results: Sequence[RuntimeValue]) -> Sequence[RuntimeValue]:
        self._look(frame, step, results)
        return results


class ModelInterior:
    """The outputs of a `trace` as a function of `variables`, with some nodes following `pins`.

    `lost` marks outputs whose cotangents are zero or not finite, which an infinite slope makes into NaN.
    """

    is_visible = True

    def __init__(
        self,
        evaluator: Evaluator,
        inputs: Mapping[str, RuntimeValue],
        variables: Mapping[str, RuntimeValue],
        trace: Trace,
        pins: Branches,
        lost: Mapping[str, Array],
    ) -> None:
        self._evaluator, self._inputs, self._variables = evaluator, inputs, variables
        self._trace, self._pins, self._of = trace, pins, list(trace.results)
        self._point, self._lost = leaves(variables), lost
        self._is_plain = all(x in self._point and not evaluator.computes(x) for x in variables)
        self.is_chain = any(event.computed and event.chained for event in trace.events.values())
        self.types = {FLOAT64, *(event.own for event in trace.events.values())}
        self._exact, work = self._bind(None, pins)
        self.function = Function(
            self._exact, self._point, list(leaves(trace.results)), interior=self, operators=self, work=work
        )

    @cached_property
    def branches(self) -> Branches:
        """The branch that each piecewise node takes."""
        return self._branches()

    def jittered(self, seed: int, size: float, coarser: bool) -> Evaluate:
        sizes = {
            key: event.own.eps
            for key, event in self._trace.events.items()
            if coarser and event.own.eps > size
        }
        try:
            pins = (
                self._rounded_branches(seed, size, sizes) if sizes or size > LEAST_JITTER else self.branches
            )
            evaluate = self._bind(Jitter(seed, size, True, sizes), {**self._pins, **pins})[0]
        except InputError:
            # The model computes an index from floats that it keeps exact. This draw then allows nothing.
            return self._exact
        shapes = [[y.shape for y in run([None] * len(self._point))] for run in (evaluate, self._exact)]
        return evaluate if shapes[0] == shapes[1] else self._exact

    def as_rounded(self) -> None:
        """An engine's own branches are followed through `pins`."""

    def values(self) -> Iterator[Array]:
        seen: list[RuntimeValue] = []
        self._branches(observer=_Watch(lambda frame, step, results: seen.extend(results)))
        return (x for x in tensors_of(seen) if x.dtype in FLOATS)

    def kink(self, points: Batch) -> Excuse | None:
        events = self._trace.events
        opaque: dict[str, list[Array]] = {}

        def look(frame: Frame, step: Step, results: Sequence[RuntimeValue]) -> None:
            if step.kernel.opaque:
                floats = [y.reshape(-1) for y in tensors_of(results) if y.dtype in FLOATS]
                opaque.setdefault(frame.scope + step.name, []).append(np.concatenate([[], *floats]))

        count, is_opaque = (
            batch_size(points),
            any(event.step and event.step.kernel.opaque for event in events.values()),
        )
        try:
            rows = range(count) if is_opaque else (0, 1, count - 1)
            *around, centre = (self._branches(points, row, observer=_Watch(look)) for row in rows)
        except InputError:
            return Excuse("kink")
        for side, key in ((nearby, key) for nearby in around for key in {**nearby, **centre}):
            node = key if key in events else node_of(key)
            same = key in side and key in centre and np.array_equal(side[key], centre[key], equal_nan=True)
            if not same and node not in self._trace.unchained:
                return Excuse("kink", self._describe(node))
        for key, seen in opaque.items():
            whole = len(seen) == count and len(set(map(len, seen))) == 1
            if key not in self._trace.unchained and (not whole or bends(np.array(seen)).any()):
                return Excuse("undeclared", self._describe(key))
        return None

    def infinity(self, variable: str, point: Batch) -> Excuse | None:
        name = next(name for name, value in self._variables.items() if variable in leaves({name: value}))
        events = {key: event for key, event in self._trace.events.items() if name in event.paths}
        ends = {y for y, event in self._trace.outputs.items() if name in event.paths}
        found: list[Excuse] = []

        def look(frame: Frame, step: Step, results: Sequence[RuntimeValue]) -> None:
            lost = []
            for y, result in zip(step.outputs, results, strict=False):
                if not frame.scope and y in ends:
                    lost += [(x, self._not_finite[leaf]) for leaf, x in leaves({y: result}).items()]
            if event := events.get(frame.scope + step.name):
                lost += [(step.arguments(frame)[index], mask) for index, mask in event.discarded.items()]
                if event.singular is not None and event.chained and _has_nan(results[0], event.singular):
                    found.append(Excuse("singular", step.description))
            if any(_has_nan(*pair) for pair in lost):
                found.insert(0, Excuse("not-finite"))

        self._follow(point, look)
        return found[0] if found else None

    def fan_out(self, point: Batch) -> float:
        spread: dict[Step, float] = defaultdict(float)

        def look(frame: Frame, step: Step, results: Sequence[RuntimeValue]) -> None:
            given, made = (
                max((np.isnan(x).sum() for x in tensors_of(values) if x.dtype in FLOATS), default=0)
                for values in (step.arguments(frame), results)
            )
            spread[step] += made / given if given else 0

        self._follow(point, look)
        return max(spread.values(), default=1)

    def _describe(self, key: str) -> str:
        event = self._trace.events.get(key)
        return event.step.description if event and event.step else ""

    @cached_property
    def _not_finite(self) -> dict[str, Array]:
        types = leaves(self._trace.results)
        return {
            y: ~(np.abs(output) <= coarsest([types[y].dtype]).largest) | self._lost.get(y, False)
            for y, output in self.function.outputs.items()
        }

    def _follow(self, point: Batch, look: Look) -> None:
        """Watch where the NaN of a point goes. It must not change a condition or an index."""
        events = self._trace.events
        pins = {
            key: branch for key, branch in self.branches.items() if key in events and not events[key].paths
        }
        with suppress(InputError):
            self._branches(point, pins=pins, observer=_Watch(look))

    @cached_property
    def _tied(self) -> Branches:
        """Where a value lies exactly on a kink. Arithmetic that lands there is exact on a backend too."""
        sides = [self._branches(jitter=Jitter(0, sign * LEAST_JITTER, True)) for sign in (1, -1)]
        return {
            key: np.any([side[key] != own for side in sides if _fits(side.get(key), own)], axis=0)
            for key, own in self.branches.items()
        }

    def _rounded_branches(self, seed: int, size: float, coarser: Mapping[str, float]) -> Branches:
        """The branches that rounding might take. Two draws in a row push each value to either side."""
        if self.branches.keys() <= self._pins.keys():
            return self.branches
        reach = KINK_RADIUS * (-1) ** seed
        moved = self._branches(
            jitter=Jitter(seed // 2, reach * size, True, {k: reach * eps for k, eps in coarser.items()})
        )
        return {
            key: np.where(self._tied[key], own, moved[key]) if _fits(moved.get(key), own) else own
            for key, own in self.branches.items()
        }

    def _branches(
        self,
        points: Batch = (),
        row: int = 0,
        *,
        jitter: Jitter | None = None,
        pins: Branches | None = None,
        observer: Observer | None = None,
    ) -> Branches:
        changes = (
            {name: change for name, change in self._changes(points).items() if change is not None}
            if points
            else {}
        )
        point = {leaf: rows[row] for leaf, rows in leaves(changes).items()}
        offsets = {name: rebuild(name, rows, point) for name, rows in changes.items()}
        pins = {**(pins or {}), **self._pins}
        return self._evaluator.branches(
            self._inputs, jitter=jitter, offsets=offsets, pins=pins, outputs=self._of, observer=observer
        )

    def _bind(self, jitter: Jitter | None, pins: Branches) -> tuple[Evaluate, int]:
        bound = self._evaluator.bind(self._inputs, list(self._variables), self._of, jitter=jitter, pins=pins)
        return lambda batch: tensors_of(bound(list(self._changes(batch).values()))), bound.work

    def _changes(self, batch: Batch) -> dict[str, RuntimeValue]:
        """A batch of points as the evaluator takes them: offsets, for computed values."""
        moved, changes = dict(zip(self._point, batch, strict=True)), {}
        if self._is_plain:
            return moved
        for name, value in self._variables.items():
            own, rows = leaves({name: value}), {}
            if any(moved[leaf] is not None for leaf in own):
                for leaf, base in own.items():
                    given = moved[leaf]
                    rows[leaf] = (
                        np.broadcast_to(base, (batch_size(batch), *base.shape)) if given is None else given
                    )
                    if self._evaluator.computes(name):
                        rows[leaf] = np.where(np.isfinite(base), rows[leaf] - base, 0.0)
            changes[name] = rebuild(name, value, rows) if rows else None
        return changes


def node_of(key: str) -> str:
    """The key of the node behind a branch. A node numbers its further choices."""
    return re.sub(r"#\d+$", "", key)


def _fits(other: Array | None, own: Array) -> bool:
    return other is not None and other.shape == own.shape


def _has_nan(value: RuntimeValue, mask: Array) -> bool:
    return (
        isinstance(value, np.ndarray)
        and value.shape[1:] == mask.shape
        and bool(np.isnan(value[0][mask]).any())
    )
