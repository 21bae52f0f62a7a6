"""What an optimizer should make of a given gradient, and by how much rounding may move that."""

from collections.abc import Mapping

import numpy as np
import onnx

from gradcheck.graph.editing import extract
from gradcheck.numeric import Array, is_float, precision_of
from gradcheck.numeric.wording import comparison, element, kept, locate
from gradcheck.oracle import Evaluator
from gradcheck.protos import TRAINING_DOMAIN, upstream
from gradcheck.result import Mismatch, Result
from gradcheck.training.stages import Stage

Arrays = dict[str, Array]

# The relative step that measures a sensitivity: far above float64's rounding, far below any curvature.
_STEP = 2.0**-20
# An update is a dozen operations, each correctly rounded to half an eps. Where the terms of a sum cancel,
# the sensitivities carry that, so 16 eps leaves a margin of two or more.
_SLACK = 16
# Adam's 1 - beta^T and 1 - alpha^T keep the absolute error of the power: 2 eps in a good library.
_POWER_ERROR = 2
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

    @property
    def squares(self) -> list[str]:
        """The variables that accumulate squared gradients, by whose root a step is divided."""
        adaptive = self._optimizer is not None and self._optimizer.op_type in ("Adagrad", "Adam")
        return self._roles()[-1] if adaptive else []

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
        point = {name: x.astype(np.float64) if is_float(x.dtype) else x for name, x in point.items()}
        values = self._run(point)
        spans = {name: _SLACK * np.abs(value) for name, value in values.items()}
        for names in self._roles():
            slack = _SLACK + (self._bias_correction_error(point) if names == list(self._rates) else 0)
            moved = self._run(point | {name: point[name] * (1 + _STEP) for name in names})
            spans = {name: spans[name] + slack * np.abs(moved[name] - values[name]) / _STEP for name in spans}
        allowed = {}
        for key, name in self.bound.items():
            precision = precision_of(state[key].dtype) if is_float(state[key].dtype) else None
            allowed[name] = precision.eps * spans[name] + precision.smallest if precision else 0 * spans[name]
        if doubt:
            shifts = [{name: gradients[name] + t * doubt[name] for name in gradients} for t in _SPREAD]
            runs = [self._run(point | self.feeds(point, shifted)) for shifted in shifts]
            for name in allowed:
                allowed[name] = allowed[name] + np.max(
                    [abs(run[name] - values[name]) for run in runs], axis=0
                )
        return values, allowed

    def verdict(
        self, state: Mapping[str, Array], gradients: Mapping[str, Array], results: Mapping[str, Array]
    ) -> Result | None:
        """A failure if `results` are not the update by these gradients."""
        expected, allowed = self.expected(state, gradients)
        for key, name in self.bound.items():
            if (failure := wrong_form(key, state[key], results.get(name))) is not None:
                return failure
            actual = results[name].astype(np.float64)
            error = np.abs(actual - expected[name])
            if not (right := error <= allowed[name]).all():
                with np.errstate(all="ignore"):
                    ratios = np.where(right, 0, np.nan_to_num(error / allowed[name], nan=np.inf))
                index = locate(int(ratios.argmax()), actual.shape)
                tables = np.asarray(expected[name], np.float64), np.asarray(allowed[name]), actual
                want, bound, got = (float(table[index]) for table in tables)
                message = (
                    f"the new {element(key, index)}: {comparison(want, bound, got)}\n"
                    f"the gradient was right; the fault is in the update from {float(state[key][index]):.7g}"
                )
                mismatch = Mismatch(key, index, want, bound, got, None, actual.shape, *kept(*tables))
                return Result("fail", "nan" if np.isnan(got) else "wrong-value", message, mismatch)
        return None

    def _run(self, point: Mapping[str, Array]) -> Arrays:
        return self._evaluator.run(point, list(self.bound.values()))

    def _roles(self) -> list[list[str]]:
        """The rate, the weights, the gradients and each kind of state. An element reads one of each."""
        weights, gradients = list(self._step.gradients), list(self._step.gradients.values())
        states = list(self._optimizer.input[2 + 2 * len(weights) :]) if self._optimizer else []
        kinds = [states[start : start + len(weights)] for start in range(0, len(states), len(weights))]
        return [list(self._rates), weights, gradients, *kinds]

    def _bias_correction_error(self, point: Mapping[str, Array]) -> float:
        """In eps, relative to the step."""
        if (node := self._optimizer) is None or node.op_type != "Adam" or (count := point[node.input[1]]) < 1:
            return 0.0
        schema = onnx.defs.get_schema("Adam", 1, TRAINING_DOMAIN)
        given = {it.name: it.f for it in node.attribute}
        decays = (given.get(name, schema.attributes[name].default_value.f) for name in ("alpha", "beta"))
        return sum(_POWER_ERROR / (1 - decay ** int(count)) for decay in decays)


def wrong_form(key: str, old: Array, new: object) -> Result | None:
    """A failure if `new` cannot be the next value of the variable `key`."""
    if not isinstance(new, np.ndarray):
        return Result("fail", "missing", f"the new {key}: the backend gave none")
    if new.shape != old.shape:
        return Result(
            "fail", "shape", f"the new {key}: expected shape {list(old.shape)}, got {list(new.shape)}"
        )
    if new.dtype != old.dtype:
        return Result("fail", "dtype", f"the new {key}: expected {old.dtype}, got {new.dtype}")
    return None
