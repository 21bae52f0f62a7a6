"""Running models of a step on a backend, and the whole of training in one rank."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto

from gradcheck.autodiff import lower
from gradcheck.backends import Engine, RuntimeValue
from gradcheck.errors import InputError, NotFiniteError
from gradcheck.training.stages import Stage

TrainingState = dict[str, NDArray[Any]]


class Stepper(Protocol):
    """Holds the variables, and takes steps. A step that raises changes nothing."""

    def step(self, feeds: Mapping[str, RuntimeValue]) -> float: ...

    def state(self) -> TrainingState: ...


class SelectiveSession:
    """A model on a backend, which picks what it reads from the values that it is offered."""

    def __init__(self, engine: Engine, model: ModelProto) -> None:
        self._session = engine.prepare(model)
        self._names = {value.name for value in (*model.graph.input, *model.graph.initializer)}

    def run(self, values: Mapping[str, RuntimeValue]) -> dict[str, RuntimeValue]:
        return self._session.run({name: value for name, value in values.items() if name in self._names})


def assigned(key: str, old: NDArray[Any], new: RuntimeValue) -> NDArray[Any]:
    """`new`, if the variable `key` can take it."""
    if not isinstance(new, np.ndarray) or (new.dtype, new.shape) != (old.dtype, old.shape):
        got = f"{new.dtype}{list(new.shape)}" if isinstance(new, np.ndarray) else type(new).__name__
        raise InputError(f"{key!r} is {old.dtype}{list(old.shape)}, but the backend computed {got} for it")
    return new


def require_finite(loss: float | None, old: TrainingState, new: TrainingState) -> None:
    """Refuse a step whose loss is not finite, or that would make a variable so."""
    if loss is not None and not math.isfinite(loss):
        raise NotFiniteError(f"the loss is {loss}, so the step was not taken")
    for name, value in new.items():
        if value is not old[name] and not np.isfinite(value).all() and np.isfinite(old[name]).all():
            raise NotFiniteError(f"the new {name!r} would not be finite, so the step was not taken")


class Unpartitioned:
    """Runs the stages in order. Each sees what those before it assigned."""

    def __init__(self, stages: Sequence[Stage], state: TrainingState, engine: Engine) -> None:
        self._state = state
        self._stages = [
            (SelectiveSession(engine, lower(stage.model)), stage.variables, stage.updates, stage.loss)
            for stage in stages
        ]

    def step(self, feeds: Mapping[str, RuntimeValue]) -> float:
        state, losses = dict(self._state), []
        for session, variables, updates, loss in self._stages:
            results = session.run({**feeds, **{name: state[name] for name in variables}})
            state |= {key: assigned(key, state[key], results.get(value)) for key, value in updates.items()}
            losses += [float(np.sum(np.asarray(results[loss], np.float64)))] if loss else []
        require_finite(losses[0] if losses else None, self._state, state)
        self._state = state
        return losses[0] if losses else math.nan

    def state(self) -> TrainingState:
        return dict(self._state)
