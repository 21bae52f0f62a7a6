"""What an optimizer should make of a given gradient, and by how much rounding may move that."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx

from gradcheck.check.evidence import Evidence, wrong_form
from gradcheck.graph import extract
from gradcheck.numeric import Array, Discrepancy, coarsest, is_float_dtype, tolerance, worst_element
from gradcheck.oracle import Evaluator
from gradcheck.protos import TRAINING_DOMAIN, upstream
from gradcheck.training import Stage

Arrays = dict[str, Array]

# The relative step that measures a sensitivity: far above float64's rounding, far below any curvature.
_STEP = 2.0**-20
# Points across a gradient's allowed interval at which its effect on the update is taken.
_SPREAD = np.linspace(-1, 1, 9)


class Updates:
    """The part of a step that reads no sample, but only the state and the gradients: the optimizer."""

    def __init__(self, step: Stage) -> None:
        cut = {gradient: step.variables[name] for name, gradient in step.gradients.items()}
        fed = {value.name for value in step.model.graph.input} - step.variables.keys()
        self.bound = {
            key: value
            for key, value in step.updates.items()
            if fed.isdisjoint(upstream(step.model.graph.node, [value], cut))
        }
        self.model = extract(step.model, {value: step.outputs[value] for value in self.bound.values()}, cut)
        self._step, self._evaluator = step, Evaluator(self.model)
        graph = self.model.graph
        self._rates = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
        self._optimizer = next((node for node in graph.node if node.domain == TRAINING_DOMAIN), None)
        self._settings = self._evaluator.attributes(self._optimizer.output[0]) if self._optimizer else {}

    @property
    def squares(self) -> list[str]:
        """The variables that accumulate squared gradients, by whose root a step is divided."""
        return self._roles()[-1] if "epsilon" in self._settings else []

    def feeds(self, state: Mapping[str, Array], gradients: Mapping[str, Array]) -> Arrays:
        values = {**state, **{self._step.gradients[name]: value for name, value in gradients.items()}}
        return {value.name: values[value.name] for value in self.model.graph.input}

    def expected(
        self,
        state: Mapping[str, Array],
        gradients: Mapping[str, Array],
        doubt: Mapping[str, Array] | None = None,
    ) -> tuple[Arrays, Arrays]:
        """The new values in float64 by output name, and their allowed errors.

        `doubt` is the error allowed in the gradients, where they are not the backend's own.
        """
        point = self._rates | self.feeds(state, gradients)
        point = {name: x.astype(np.float64) if is_float_dtype(x.dtype) else x for name, x in point.items()}
        values = self._run(point)
        moves = [self._run(point | {x: point[x] * (1 + _STEP) for x in names}) for names in self._roles()]
        allowed = {}
        for key, name in self.bound.items():
            precision = coarsest([state[key].dtype])
            by_rate, *others = (np.abs(moved[name] - values[name]) / _STEP for moved in moves)
            error = tolerance.update_rounding(sum(others, np.abs(values[name])), precision)
            error = (
                error
                + tolerance.update_rounding(by_rate, precision, self._decays(point))
                + precision.smallest
            )
            allowed[name] = error * is_float_dtype(state[key].dtype)
        if doubt:
            shifts = [{name: gradients[name] + t * doubt[name] for name in gradients} for t in _SPREAD]
            runs = [self._run(point | self.feeds(point, shifted)) for shifted in shifts]
            for name in allowed:
                allowed[name] = allowed[name] + np.max(
                    [abs(run[name] - values[name]) for run in runs], axis=0
                )
        return values, allowed

    def weigh(
        self,
        evidence: Evidence,
        state: Mapping[str, Array],
        gradients: Mapping[str, Array],
        results: Mapping[str, Array],
    ) -> Evidence:
        """The evidence, with how `results` differ from the update by these gradients."""
        expected, allowed = self.expected(state, gradients)
        for key, name in self.bound.items():
            if malformed := wrong_form("state", key, state[key], results.get(name), state[key].dtype):
                return replace(evidence, malformed=malformed)
            actual = results[name].astype(np.float64)
            if (wrong := ~(np.abs(actual - expected[name]) <= allowed[name])).any():
                worst = worst_element(key, expected[name], allowed[name], actual, wrong)
                old, precision = float(state[key][worst.index]), coarsest([state[key].dtype])
                return replace(evidence, update=Discrepancy(worst, precision, np.inf, at=old))
        return evidence

    def _run(self, point: Mapping[str, Array]) -> Arrays:
        return self._evaluator.run(point, list(self.bound.values()))

    def _roles(self) -> list[list[str]]:
        """The rate, the weights, the gradients and each kind of state. An element reads one of each."""
        weights, gradients = list(self._step.gradients), list(self._step.gradients.values())
        states = list(self._optimizer.input[2 + 2 * len(weights) :]) if self._optimizer else []
        kinds = [states[start : start + len(weights)] for start in range(0, len(states), len(weights))]
        return [list(self._rates), weights, gradients, *kinds]

    def _decays(self, point: Mapping[str, Array]) -> tuple[float, ...]:
        """An optimizer that decays its squared gradients corrects each average by 1 - decay^T."""
        if self._optimizer is None or not self.squares or (count := int(point[self._optimizer.input[1]])) < 1:
            return ()
        return tuple(self._settings[name] ** count for name in ("alpha", "beta") if name in self._settings)
