"""Judging training step by step, each from the backend's own previous state, so that drift is no failure.

The gradient and the update are judged apart. Adam divides by the gradient's size: it hides a wrong scale,
and makes a whole step of the rounding noise in a gradient that is truly zero.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import onnx

from gradcheck.autodiff import lower
from gradcheck.backends import Engine, Session
from gradcheck.check.answers import REFUSALS, ask, refusal, verdict
from gradcheck.check.subject import Subject
from gradcheck.check.updates import Arrays, Updates, wrong_form
from gradcheck.errors import BackendCrashError, BackendTimeoutError
from gradcheck.graph import required_inputs
from gradcheck.graph.editing import extract
from gradcheck.numeric import Array, compare_outputs, output_allowance
from gradcheck.result import Result
from gradcheck.training.stages import Stage, stages_of
from gradcheck.training.trainer import variables_of

# Fixed expected values cannot follow the backend's own gradient, so they need a well-conditioned update.
# With these added to the state, no step divides by rounding noise, and 1 - beta^T loses only two digits.
_EARLIER_SQUARES, _EARLIER_STEPS = 2.0**-5, 8


@dataclass(frozen=True)
class OneStep:
    """A step of training as a plain model, with what it should give in float64."""

    model: onnx.ModelProto
    """It has `Gradient` and optimizer nodes; `lower` gives it in standard operators."""
    inputs: Arrays
    expected: Arrays
    allowed: Arrays
    gradients: Mapping[str, str]
    """The output that holds each weight's gradient."""


def loss_subject(step: Stage, forward: onnx.ModelProto, values: Mapping[str, Array], seed: int) -> Subject:
    """The loss as a function of the weights."""
    inputs = {name: values[name] for name in required_inputs(forward)}
    dtype = onnx.helper.tensor_dtype_to_np_dtype(forward.graph.output[0].type.tensor_type.elem_type)
    return Subject(
        forward, inputs, list(step.gradients), seed, cotangents={str(step.loss): np.ones((), dtype)}
    )


class Course:
    """A model from `training_model`, and the batches to train it on."""

    def __init__(self, model: onnx.ModelProto, batches: Sequence[Arrays], seed: int = 0) -> None:
        (self.step,) = stages_of(model)
        self._start, self._batches, self._seed = variables_of(model), batches, seed
        step = self.step
        self._forward, self._updates = step.loss_model(), Updates(step)
        self._statistics = {key: name for key, name in step.updates.items() if key not in self._updates.bound}
        gradients = {gradient: step.variables[name] for name, gradient in step.gradients.items()}
        self.model = extract(step.model, step.outputs | gradients)
        """One step, with the gradients as further outputs."""

    @cached_property
    def _statistics_model(self) -> onnx.ModelProto:
        return extract(self.step.model, {name: self.step.outputs[name] for name in self._statistics.values()})

    def examine(self, engine: Engine) -> Result:
        """The verdict on all steps. Nothing that the backend does raises."""
        state, judged, unjudged, note = self._start, 0, 0, ""
        session: Session | None = None
        for number, batch in enumerate(self._batches, start=1):
            subject = loss_subject(self.step, self._forward, state | batch, self._seed + number)
            try:
                if engine.mode == "native":
                    results, note = self._natively(engine, subject, state, batch)
                else:
                    session = session or engine.prepare(lower(self.model))
                    results = session.run(self._feeds(state, batch))
            except REFUSALS as error:
                return refusal(error)
            result = self._judge(subject, state, batch, results)
            if not result:
                return replace(result, message=f"step {number} of {len(self._batches)}: {result.message}")
            judged, unjudged = judged + result.judged, unjudged + result.unjudged
            state = {key: results[name] for key, name in self.step.updates.items()}
        return Result("pass", None, note, None, judged, unjudged)

    def one_step(self) -> OneStep:
        """One step from a state like that of a run in progress, for a runner that has no judge."""
        first = self._rounded(self._expected(self._start, self._batches[0]).expected, self.step.updates)
        state = {key: first[name] for key, name in self.step.updates.items()}
        for key in self._updates.squares:
            state[key] = state[key] + _EARLIER_SQUARES
        state |= {key: np.asarray(it + _EARLIER_STEPS) for key, it in state.items() if it.dtype.kind == "i"}
        return self._expected(state, self._batches[1])

    def _feeds(self, state: Arrays, batch: Arrays) -> Arrays:
        return {name: (state | batch)[name] for name in required_inputs(self.model)}

    def _judge(self, subject: Subject, state: Arrays, batch: Arrays, results: Arrays) -> Result:
        gradients = {x: results[name] for x, name in self.step.gradients.items() if name in results}
        result = verdict(subject, results, gradients, subject.wrt)
        if not result:
            return result
        for key, name in self._statistics.items():
            if (failure := wrong_form(key, state[key], results.get(name))) is not None:
                return failure
        if self._statistics:
            running = self._running(state, batch)
            if (failure := compare_outputs(running.function, results, running.precision)) is not None:
                message = failure.message.replace("\nthe gradient was not judged", "")
                return replace(failure, message=f"a running statistic is wrong: {message}")
        failure = self._updates.verdict(state, gradients, results)
        return result if failure is None else failure

    def _running(self, state: Arrays, batch: Arrays) -> Subject:
        """The new running statistics, as functions of the state."""
        inputs = {name: (state | batch)[name] for name in required_inputs(self._statistics_model)}
        return Subject(self._statistics_model, inputs, [name for name in inputs if name in state])

    def _natively(self, engine: Engine, subject: Subject, state: Arrays, batch: Arrays) -> tuple[Arrays, str]:
        """A step by the engine's own gradients, and by its own optimizer if it has ONNX's."""
        outputs, gradients = ask(subject, engine, subject.model, subject.wrt)
        results = outputs | {self.step.gradients[name]: it for name, it in gradients.items()}
        if any(wrong_form(name, state[name], gradients.get(name)) is not None for name in subject.wrt):
            return results, ""
        if self._statistics:
            results |= self._rounded(self._running(state, batch).outputs, self._statistics)
        try:
            return results | engine.run(self._updates.model, self._updates.feeds(state, gradients)), ""
        except (BackendCrashError, BackendTimeoutError):
            raise
        except REFUSALS as error:  # Engines say in many ways that they do not know an operator.
            results |= self._rounded(self._updates.expected(state, gradients)[0], self._updates.bound)
            cause = str(error).partition("\n")[0]
            return results, f"only the gradients were judged, since the optimizer did not run: {cause}"

    def _rounded(self, values: Arrays, bound: Mapping[str, str]) -> Arrays:
        return {name: np.asarray(values[name]).astype(self._start[key].dtype) for key, name in bound.items()}

    def _expected(self, state: Arrays, batch: Arrays) -> OneStep:
        found = loss_subject(self.step, self._forward, state | batch, self._seed).expected()
        expected, allowed = self._updates.expected(state, found.gradients, found.allowed)
        expected |= found.outputs | {self.step.gradients[x]: it for x, it in found.gradients.items()}
        allowed |= found.output_allowed | {self.step.gradients[x]: it for x, it in found.allowed.items()}
        if self._statistics:
            running = self._running(state, batch)
            expected |= running.outputs
            allowed |= {y: output_allowance(running.function, y, running.precision) for y in running.of}
        order = [value.name for value in self.model.graph.output]
        expected, allowed = (
            {name: np.asarray(table[name]) for name in order} for table in (expected, allowed)
        )
        return OneStep(self.model, self._feeds(state, batch), expected, allowed, self.step.gradients)
