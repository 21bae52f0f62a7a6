"""Judging training step by step, each from the backend's own previous state, so that drift is no failure.

The gradient and the update are judged apart. Adam divides by the gradient's size: it hides a wrong scale,
and makes a whole step of the rounding noise in a gradient that is truly zero.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import onnx

from gradcheck.autodiff import lower
from gradcheck.backends import Engine, Session
from gradcheck.check.answers import REFUSALS, read_answer, weigh, weigh_outputs
from gradcheck.check.calls import ask
from gradcheck.check.evidence import Evidence, wrong_form
from gradcheck.check.graph_test import GraphTest
from gradcheck.check.problem import Expected, Problem
from gradcheck.check.updates import Arrays, Updates
from gradcheck.check.verdict import accuses, decide, supports
from gradcheck.errors import BackendCrashError, BackendTimeoutError
from gradcheck.graph import extract
from gradcheck.numeric import Array, coarsest
from gradcheck.protos import GradientGraph, output_names, required_inputs
from gradcheck.result import Result
from gradcheck.training import Stage, stages_of, variables_of

# Fixed expected values cannot follow the backend's own gradient, so they need a well-conditioned update.
# With these added to the state, no step divides by rounding noise, and 1 - beta^T loses only two digits.
_EARLIER_SQUARES, _EARLIER_STEPS = 2.0**-5, 8


def loss_problem(step: Stage, forward: onnx.ModelProto, values: Mapping[str, Array], seed: int) -> Problem:
    """The loss as a function of the weights."""
    inputs = {name: values[name] for name in required_inputs(forward)}
    dtype = onnx.helper.tensor_dtype_to_np_dtype(forward.graph.output[0].type.tensor_type.elem_type)
    return Problem(
        forward, inputs, list(step.gradients), seed, cotangents={str(step.loss): np.ones((), dtype)}
    )


class TrainingCheck:
    """A model from `training_model`, and the batches to train it on."""

    def __init__(self, model: onnx.ModelProto, batches: Sequence[Arrays], seed: int = 0) -> None:
        (self.step,) = stages_of(model)
        self._start, self._batches, self._seed = variables_of(model), batches, seed
        step = self.step
        self._forward, self._updates = step.loss_model(), Updates(step)
        self._statistics = {key: name for key, name in step.updates.items() if key not in self._updates.bound}
        gradients = {gradient: step.variables[name] for name, gradient in step.gradients.items()}
        self._model = extract(step.model, step.outputs | gradients)
        """One step, with the gradients as further outputs."""

    @cached_property
    def _statistics_model(self) -> onnx.ModelProto:
        return extract(self.step.model, {name: self.step.outputs[name] for name in self._statistics.values()})

    def model(self, pose: str) -> onnx.ModelProto:
        return self._model

    def first_loss(self) -> Problem:
        return loss_problem(self.step, self._forward, self._start | self._batches[0], self._seed + 1)

    def examine(self, pose: str, engine: Engine) -> Result:
        """The verdict on all steps. Nothing that the backend does raises."""
        state, found = self._start, []
        session: Session | None = None
        for number, batch in enumerate(self._batches, start=1):
            problem, remark = loss_problem(self.step, self._forward, state | batch, self._seed + number), ""
            try:
                if engine.mode == "native":
                    results, remark = self._natively(engine, problem, state, batch)
                else:
                    session = session or engine.prepare(lower(self._model))
                    results = session.run(self._feeds(state, batch))
                evidence = self._weigh(problem, state, batch, results)
                if accuses(evidence):
                    engine.confirm()
            except REFUSALS as error:
                found = [Evidence(refusal=error)]
                break
            found.append(replace(evidence, place=(f"step {number} of {len(self._batches)}",), remark=remark))
            if not supports(evidence):
                break
            state = {key: results[name] for key, name in self.step.updates.items()}
        return decide(*found)

    def graph_test(self, pose: str, order: int, mode: str) -> GraphTest:
        """One step from a state like that of a run in progress."""
        first = self._rounded(self._expected(self._start, self._batches[0]).outputs, self.step.updates)
        state = {key: first[name] for key, name in self.step.updates.items()}
        for key in self._updates.squares:
            state[key] = state[key] + _EARLIER_SQUARES
        state |= {
            key: np.asarray(value + _EARLIER_STEPS) for key, value in state.items() if value.dtype.kind == "i"
        }
        graph = GradientGraph(
            lower(self._model) if mode == "lowered" else self._model, {}, self.step.gradients
        )
        precision = coarsest(value.dtype for value in state.values())
        batch = self._batches[1]
        return GraphTest(graph, self._feeds(state, batch), lambda: self._expected(state, batch), precision)

    def _feeds(self, state: Arrays, batch: Arrays) -> Arrays:
        return {name: (state | batch)[name] for name in required_inputs(self._model)}

    def _weigh(self, problem: Problem, state: Arrays, batch: Arrays, results: Arrays) -> Evidence:
        gradients = {x: results[name] for x, name in self.step.gradients.items() if name in results}
        evidence = weigh(problem, read_answer(problem, results, gradients, problem.wrt), problem.wrt)
        if evidence.malformed or evidence.outputs or evidence.gradients.fault or evidence.gradients.doubt:
            return evidence
        for key, name in self._statistics.items():
            if malformed := wrong_form("state", key, state[key], results.get(name), state[key].dtype):
                return replace(evidence, malformed=malformed)
        if self._statistics and (wrong := weigh_outputs(self._running(state, batch), results).outputs):
            return replace(evidence, statistic=wrong[0])
        return self._updates.weigh(evidence, state, gradients, results)

    def _running(self, state: Arrays, batch: Arrays) -> Problem:
        """The new running statistics, as functions of the state."""
        inputs = {name: (state | batch)[name] for name in required_inputs(self._statistics_model)}
        return Problem(self._statistics_model, inputs, [name for name in inputs if name in state])

    def _natively(self, engine: Engine, problem: Problem, state: Arrays, batch: Arrays) -> tuple[Arrays, str]:
        """A step by the engine's own gradients, and by its own optimizer if it has ONNX's."""
        outputs, gradients = ask(problem, engine, problem.model, problem.wrt)
        results = outputs | {self.step.gradients[name]: gradient for name, gradient in gradients.items()}
        if any(wrong_form("gradient", x, state[x], gradients.get(x), state[x].dtype) for x in problem.wrt):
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

    def _expected(self, state: Arrays, batch: Arrays) -> Expected:
        found = loss_problem(self.step, self._forward, state | batch, self._seed).expected()
        outputs, allowed = self._updates.expected(state, found.gradients, found.allowed)
        outputs, allowed = outputs | found.outputs, allowed | found.output_allowed
        if self._statistics:
            running = self._running(state, batch)
            outputs, allowed = outputs | running.outputs, allowed | running.output_allowed()
        order = [name for name in output_names(self._model) if name in outputs]
        outputs, allowed = ({name: np.asarray(table[name]) for name in order} for table in (outputs, allowed))
        return replace(found, outputs=outputs, output_allowed=allowed)
