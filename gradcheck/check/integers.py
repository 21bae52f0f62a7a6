"""Comparing the outputs that get no cotangent, such as TopK's indices."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from gradcheck.check.evidence import Evidence
from gradcheck.check.problem import Problem
from gradcheck.errors import InputError, UnsupportedError
from gradcheck.numeric import (
    JITTER_DRAWS,
    LEAST_JITTER,
    Array,
    Discrepancy,
    signed_uniform,
    tolerance,
    typical,
    worst_element,
)
from gradcheck.oracle import Evaluator, Frame, Observer, RuntimeValue, Step, each
from gradcheck.protos import FLOATS, output_names


def weigh_integers(problem: Problem, outputs: Mapping[str, RuntimeValue]) -> Evidence | None:
    """An element that differs, and that no tie, rounding, draw or open reading could have changed."""
    names = [
        name
        for name in output_names(problem.model)
        if name not in problem.of and _is_whole(outputs.get(name))
    ]
    try:
        expected = problem.evaluator.run(problem.inputs, names) if names else {}
        for name, right in expected.items():
            given = outputs[name]
            if given.shape == right.shape and (wrong := given != right).any():
                wrong &= _is_settled(problem, name, right)
                if wrong.any():
                    worst = worst_element(
                        name, right.astype(float), np.zeros(right.shape), given.astype(float), wrong
                    )
                    return Evidence(outputs=(Discrepancy(worst, problem.precision, np.inf),))
    except (InputError, UnsupportedError):
        return None
    return None


def _is_whole(value: RuntimeValue) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "iub"


def _is_settled(problem: Problem, name: str, right: Array) -> Array:
    """The elements that stay as they are when every float is shaken, each draw once to either side."""
    trace = Evaluator(problem.model, rounded=True).trace(problem.inputs, [], [name])
    settled = np.full(right.shape, not trace.outputs[name].choices)
    precision = max([problem.precision, *(event.own for event in trace.events.values())])
    size = max(float(tolerance.rounding(1.0, precision)), LEAST_JITTER)
    for seed in range(JITTER_DRAWS):
        for sign in (1, -1):
            shaker = _Shaker(np.random.default_rng(seed), sign * size)
            inputs = {x: each(shaker.shake, value) for x, value in problem.inputs.items()}
            moved = problem.evaluator.run(inputs, [name], observer=shaker)[name]
            settled &= moved.shape == right.shape and moved == right
    return settled


@dataclass(frozen=True)
class _Shaker(Observer):
    """Unlike jitter it moves zeros too, and so parts every tie."""

    rng: np.random.Generator
    size: float

    def shake(self, values: Array) -> Array:
        if values.dtype not in FLOATS:
            return values
        wide = values.astype(np.float64)
        reach = np.where(np.isfinite(wide), np.abs(wide), 0) + (typical(wide) or 1.0)
        return np.asarray(wide + self.size * reach * signed_uniform(self.rng, wide.shape))

    def see(self, frame: Frame, step: Step, results: Sequence[RuntimeValue]) -> Sequence[RuntimeValue]:
        return [each(self.shake, result) for result in results]
