"""Calling an engine about one model, as often as an examination needs."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx

from gradcheck.backends import Engine
from gradcheck.check import pinning
from gradcheck.check.answers import REFUSALS
from gradcheck.check.containers import leaves, rebuild
from gradcheck.check.pieces import exposing
from gradcheck.check.problem import Problem, RuntimeValues
from gradcheck.errors import BackendTimeoutError, InputError, UnsupportedError
from gradcheck.numeric import Array, is_float_dtype, nudged, signed_uniform
from gradcheck.oracle import RuntimeValue, each, tensors_of
from gradcheck.protos import required_inputs
from gradcheck.result import SecondRun

Pair = tuple[RuntimeValues, RuntimeValues]
"""Outputs, and gradients or tangents."""


@dataclass(frozen=True)
class OtherPoint:
    """Valid inputs and cotangents that are not the problem's."""

    differs_in: SecondRun
    inputs: RuntimeValues
    cotangents: RuntimeValues


def other_point(problem: Problem, inputs: RuntimeValues) -> OtherPoint | None:
    """The point with these inputs, unless the oracle refuses them or they leave an output empty."""
    try:
        outputs = problem.evaluator.run(inputs, problem.of)
    except InputError:
        return None
    if _sizes(outputs).count(0) > _sizes(problem.cotangents).count(0):
        return None
    rng, cotangents = np.random.default_rng(problem.seed), {}
    for name, output in outputs.items():
        dtype = problem.types[name] or next(
            (tensor.dtype for tensor in tensors_of(problem.cotangents[name])), None
        )
        drawn = {
            y: signed_uniform(rng, leaf.shape).astype(dtype) for y, leaf in leaves({name: output}).items()
        }
        cotangents[name] = rebuild(name, output, drawn)
    alike = _shapes(inputs) == _shapes(problem.inputs) and _shapes(outputs) == _shapes(problem.cotangents)
    return OtherPoint("values" if alike else "sizes", inputs, cotangents)


def point_nearby(problem: Problem) -> OtherPoint | None:
    """The float inputs at other values. If these decide a shape, only the cotangents change."""
    rng = np.random.default_rng(problem.seed)

    def moved(values: Array) -> Array:
        return nudged(values, rng) if is_float_dtype(values.dtype) else values

    inputs = {name: each(moved, value) for name, value in problem.inputs.items()}
    try:
        points = (other_point(problem, values) for values in (inputs, problem.inputs))
        return next((point for point in points if point and point.differs_in == "values"), None)
    except UnsupportedError:  # The oracle lacks an operator, which the verdict will say.
        return None


class Calls:
    """One model on one engine. If the engine prepares it, every call runs that same prepared model.

    The model has further outputs that show the engine's draws and branches, unless the engine refuses those.
    A derivative that is absent, and is by `optional` variables alone, reads as zeros.
    """

    def __init__(
        self,
        problem: Problem,
        engine: Engine,
        model: onnx.ModelProto,
        wrt: Sequence[str],
        optional: Collection[str] = (),
    ) -> None:
        self._optional = optional
        self._problem, self._engine, self._model, self._wrt = problem, engine, model, wrt
        posed, self.shown = pinning.showing_choices(problem, model)
        self._asked = exposing(posed, [*self.shown.values(), *pinning.deciding_values(problem)])
        self._prepared: Callable[[RuntimeValues, RuntimeValues], Pair] | None = None
        self._has_answered = False

    @property
    def is_prepared(self) -> bool:
        return self._prepared is not None

    def vjp(self, inputs: RuntimeValues, cotangents: RuntimeValues) -> Pair:
        def call(feeds: RuntimeValues) -> Pair:
            if not self._engine.prepares_gradients:
                return self._engine.vjp(self._asked, feeds, cotangents, self._wrt)
            if self._prepared is None:
                self._prepared = self._engine.prepare_vjp(self._asked, self._problem.cotangents, self._wrt)
            return self._prepared(feeds, cotangents)

        outputs, gradients = self._patiently(call, inputs)
        variables = {name: inputs.get(name, self._problem.variables[name]) for name in self._optional}
        return outputs, self._zeros_like(variables) | gradients

    def jvp(self, tangents: RuntimeValues) -> Pair:
        problem = self._problem
        outputs, moved = self._patiently(
            lambda feeds: self._engine.jvp(self._asked, feeds, tangents), problem.inputs
        )
        if not self._optional:
            return outputs, moved
        required = set(self._wrt).difference(self._optional)
        excused = [name for name, event in problem.trace.outputs.items() if required.isdisjoint(event.paths)]
        return outputs, self._zeros_like({name: problem.cotangents[name] for name in excused}) | moved

    def _zeros_like(self, values: RuntimeValues) -> RuntimeValues:
        types = self._problem.types
        return {
            name: each(partial(np.zeros_like, dtype=types[name]), value) for name, value in values.items()
        }

    def _patiently(self, call: Callable[[RuntimeValues], Pair], inputs: RuntimeValues) -> Pair:
        feeds = {name: inputs[name] for name in required_inputs(self._model)}
        try:
            found = call(feeds)
        except REFUSALS as error:
            if self._has_answered or self._asked is self._model or isinstance(error, BackendTimeoutError):
                raise
            self._asked, self._prepared = self._model, None  # It may object only to the further outputs.
            found = call(feeds)
        self._has_answered = True
        return found


def ask(problem: Problem, engine: Engine, model: onnx.ModelProto, wrt: Sequence[str]) -> Pair:
    """The engine's outputs and gradients for exactly this model."""
    feeds = {name: problem.inputs[name] for name in required_inputs(model)}
    return engine.vjp(model, feeds, problem.cotangents, wrt)


def are_equal(one: Mapping[str, RuntimeValue], other: Mapping[str, RuntimeValue]) -> bool:
    """To the bit."""
    first, second = leaves(one), leaves(other)
    return first.keys() == second.keys() and all(
        np.asarray(tensor).tobytes() == np.asarray(second[name]).tobytes() for name, tensor in first.items()
    )


def _sizes(values: RuntimeValues) -> list[int]:
    return [x.size for x in leaves(values).values()]


def _shapes(values: RuntimeValues) -> dict[str, tuple[int, ...]]:
    return {name: x.shape for name, x in leaves(values).items()}
