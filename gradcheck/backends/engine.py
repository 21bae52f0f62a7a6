"""One face for every backend, in any mode."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import get_args

import numpy as np
import onnx
from onnx import numpy_helper

from gradcheck.backends import gradient_node
from gradcheck.backends.builtin import Command, Mode
from gradcheck.backends.driver import Driver, LocalDriver, Runner
from gradcheck.backends.excerpt import EngineCall, Excerpt
from gradcheck.backends.loading import switch_off_telemetry
from gradcheck.backends.values import RuntimeValue, RuntimeValues, to_value
from gradcheck.backends.weights import as_inputs, with_initializers
from gradcheck.errors import InputError, UnsupportedError
from gradcheck.protos import GradientGraph, output_names, required_inputs

_NEEDS = {
    "lowered": "has no prepare(model)",
    "native": "has no vjp(model, inputs, cotangents, wrt)",
    "forward": "has no jvp(model, inputs, tangents)",
}


class Session:
    """A prepared model, for repeated runs."""

    def __init__(self, driver: Driver, model: onnx.ModelProto) -> None:
        self._driver = driver
        self._model = model
        self._required = required_inputs(model)
        self._runner = driver.prepare(model)
        self._overriding: dict[frozenset[str], tuple[list[str], Runner]] = {}

    def run(self, feeds: Mapping[str, RuntimeValue]) -> RuntimeValues:
        """The outputs by name. Feeds may override initializers."""
        overridden = frozenset(_overrides(self._model, self._required, feeds))
        names, runner = self._required, self._runner
        if overridden:
            # The backend API cannot feed an initializer, so those become inputs of a second model.
            if overridden not in self._overriding:
                model, _ = as_inputs(self._model, overridden)
                self._overriding[overridden] = required_inputs(model), self._driver.prepare(model)
            names, runner = self._overriding[overridden]
        return runner([feeds[name] for name in names])


class Engine(AbstractContextManager["Engine"]):
    """An open backend.

    Its methods raise `UnsupportedError`, `BackendError`, `BackendCrashError` or `BackendTimeoutError`
    for what the backend does, and `InputError` for what is not the backend's fault.
    """

    def __init__(self, driver: Driver, mode: Mode) -> None:
        self._driver = driver
        self._wrapper = gradient_node.Wrapper(partial(_by_gradient_node, driver))
        self.name = driver.name
        self.version = driver.version
        self.mode = mode
        self.scope = driver.scope
        self.default_modes = driver.default_modes
        """The modes that the suite runs if none is stated."""
        self.can_run = driver.can_prepare
        """Whether `run` and `prepare` are available: a backend may have only a `vjp`."""
        self.has_vjp = driver.can_vjp
        """Whether native mode calls the backend's `vjp`, as opposed to giving it a Gradient node."""
        self.prepares_gradients = mode == "lowered" or (mode == "native" and not driver.can_vjp)
        """Whether the gradients are outputs of a model that the backend prepares."""

    def run(self, model: onnx.ModelProto, feeds: Mapping[str, RuntimeValue]) -> RuntimeValues:
        """The outputs by name. Feeds may override initializers."""
        self._require_prepare()
        return self._driver.run(*_bind(model, feeds))

    def prepare(self, model: onnx.ModelProto) -> Session:
        self._require_prepare()
        return Session(self._driver, model)

    def vjp(
        self,
        model: onnx.ModelProto,
        inputs: Mapping[str, RuntimeValue],
        cotangents: Mapping[str, RuntimeValue],
        wrt: Sequence[str],
    ) -> tuple[RuntimeValues, RuntimeValues]:
        """The outputs and the gradients by name, as the backend gave them. One it did not give is absent."""
        model, feeds = _bind(model, inputs)
        seeds: RuntimeValues = to_value(cotangents, copy=False)
        if not seeds or not wrt:
            raise InputError("a gradient needs at least one cotangent and one value to differentiate by")
        if self.mode == "forward":
            raise InputError("an engine in forward mode is asked through jvp")
        if self.prepares_gradients:
            graph = self._gradient_graph(model, seeds, wrt)
            return _run_vjp(partial(self.run, graph.model), model, graph, feeds, seeds)
        outputs, gradients = self._driver.vjp(model, feeds, seeds, wrt)
        return outputs, {x: value for x, value in gradients.items() if value is not None}

    def jvp(
        self, model: onnx.ModelProto, inputs: Mapping[str, RuntimeValue], tangents: Mapping[str, RuntimeValue]
    ) -> tuple[RuntimeValues, RuntimeValues]:
        """In forward mode: the outputs and their tangents by name. One that it did not give is absent."""
        if self.mode != "forward":
            raise InputError("jvp needs an engine that was opened in the mode 'forward'")
        outputs, found = self._driver.jvp(*_bind(model, inputs), to_value(tangents, copy=False))
        return outputs, {y: value for y, value in found.items() if value is not None}

    def prepare_vjp(
        self, model: onnx.ModelProto, cotangents: Mapping[str, RuntimeValue], wrt: Sequence[str]
    ) -> Callable[
        [Mapping[str, RuntimeValue], Mapping[str, RuntimeValue]], tuple[RuntimeValues, RuntimeValues]
    ]:
        """If `prepares_gradients`: `vjp` from one prepared model, for any values like these."""
        graph = self._gradient_graph(model, to_value(cotangents, copy=False), wrt)
        return partial(_run_vjp, self.prepare(graph.model).run, model, graph)

    def excerpt(self, call: EngineCall) -> Excerpt | None:
        """The call in the engine's own API, if the backend writes that. See `Driver.excerpt`."""
        return self._driver.excerpt(call)

    def confirm(self) -> None:
        """Before a fault is reported: raise `BackendError` if answers may have met the wrong questions."""
        if confirm := getattr(self._driver, "confirm", None):
            confirm()

    def close(self) -> None:
        """End the worker process, if there is one."""
        self._driver.close()

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Engine {self.name} {self.version}, {self.mode}>"

    def _gradient_graph(
        self, model: onnx.ModelProto, seeds: RuntimeValues, wrt: Sequence[str]
    ) -> GradientGraph:
        if self.mode == "lowered":
            from gradcheck.autodiff import gradient_graph

            return gradient_graph(model, wrt, seeds)
        wrapped = gradient_node.wrap(model, seeds, wrt)
        self._wrapper.prove(model, seeds)
        return wrapped

    def _require_prepare(self) -> None:
        if not self.can_run:
            raise UnsupportedError(
                f"backend {self.name!r} only differentiates: it cannot run a model on its own"
            )


def open_backend(
    spec: object,
    mode: str | None = None,
    *,
    isolated: bool = False,
    python: str | os.PathLike[str] | None = None,
    timeout: float | None = None,
    imports: Sequence[str] = (),
) -> Engine:
    """Open a backend: a built-in or registered name, `module[:attribute]`, a class, an object or a `Command`.

    `mode` defaults to the first of the backend's `default_modes`. Without those it is `native` if the backend
    has a `vjp`, else `lowered`. With `isolated`, or another interpreter in `python`, it runs in a worker
    process, where each call may take `timeout` seconds. So does a command.
    `imports` are modules to import first, in the process that runs the backend.
    """
    if mode is not None and mode not in get_args(Mode):
        raise InputError(f"unknown mode {mode!r}: choose 'lowered', 'native' or 'forward'")
    if timeout is not None and not timeout > 0:
        raise InputError(f"the timeout must be a positive number of seconds, not {timeout}")
    switch_off_telemetry()  # A command inherits the environment.
    driver: Driver
    if isinstance(spec, Command):
        from gradcheck.backends.isolation.command import CommandDriver

        if python is not None or not spec.words:
            raise InputError("a command names its own program: it needs one, and takes no `python`")
        driver = CommandDriver(spec, timeout)
    elif isolated or python is not None:
        from gradcheck.backends.isolation.remote import RemoteDriver

        if not isinstance(spec, str):
            raise InputError("a worker process cannot be handed an object: name it as 'module:attribute'")
        driver = RemoteDriver(spec, python, timeout, imports)
    else:
        driver = LocalDriver(spec, imports)
    if mode and mode not in driver.modes:
        driver.close()
        lack = f'does not list "{mode}" in its answer to start' if isinstance(spec, Command) else _NEEDS[mode]
        modes = "only mode is" if len(driver.modes) == 1 else "modes are"
        raise InputError(
            f"backend {driver.name!r} {lack}, so its {modes} {' and '.join(map(repr, driver.modes))}"
        )
    return Engine(driver, mode or driver.default_modes[0])


def _by_gradient_node(
    driver: Driver,
    model: onnx.ModelProto,
    inputs: RuntimeValues,
    cotangents: RuntimeValues,
    wrt: Sequence[str],
) -> RuntimeValues:
    graph = gradient_node.wrap(model, cotangents, wrt)
    names = required_inputs(graph.model)
    return _run_vjp(
        lambda feeds: driver.run(graph.model, {x: feeds[x] for x in names}), model, graph, inputs, cotangents
    )[1]


def _run_vjp(
    run: Callable[[RuntimeValues], RuntimeValues],
    model: onnx.ModelProto,
    graph: GradientGraph,
    inputs: Mapping[str, RuntimeValue],
    cotangents: Mapping[str, RuntimeValue],
) -> tuple[RuntimeValues, RuntimeValues]:
    results = run({**inputs, **{graph.cotangents[y]: cotangent for y, cotangent in cotangents.items()}})
    outputs = {y: results[y] for y in output_names(model) if y in results}
    return outputs, {
        x: results[output] for x, output in graph.gradients.items() if results.get(output) is not None
    }


def _overrides(
    model: onnx.ModelProto, required: Sequence[str], feeds: Mapping[str, RuntimeValue]
) -> set[str]:
    """The initializers among the feeds. Refuses feeds that do not fit the model."""
    if missing := [name for name in required if name not in feeds]:
        raise InputError(f"no value for the model's input {', '.join(map(repr, missing))}")
    extra = feeds.keys() - set(required)
    if extra and (unknown := extra - {tensor.name for tensor in model.graph.initializer}):
        raise InputError(f"the model has no input or initializer {', '.join(map(repr, sorted(unknown)))}")
    return extra


def _bind(model: onnx.ModelProto, feeds: Mapping[str, RuntimeValue]) -> tuple[onnx.ModelProto, RuntimeValues]:
    """The model with the fed initializers written in, and its required inputs in order."""
    required = required_inputs(model)
    if overridden := _overrides(model, required, feeds):
        changed = {
            tensor.name: np.asarray(feeds[tensor.name])
            for tensor in model.graph.initializer
            if tensor.name in overridden
            and not np.array_equal(numpy_helper.to_array(tensor), feeds[tensor.name])
        }
        model = with_initializers(model, changed) if changed else model
    return model, {name: feeds[name] for name in required}
