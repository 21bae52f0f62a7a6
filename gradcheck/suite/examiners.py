"""Putting one task to a backend."""

import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from functools import singledispatch
from typing import Protocol

import onnx

from gradcheck.backends import Engine
from gradcheck.catalog import Case, instantiate
from gradcheck.catalog.training import TrainingCase
from gradcheck.errors import InputError
from gradcheck.result import Result
from gradcheck.suite.selection import Task
from gradcheck.suite.training import TrainingExaminer

MAX_GRAPH_TEXT = 20_000
"""Characters: a few hundred nodes. It keeps a real model's weights out of the reports."""


@dataclass(frozen=True)
class Outcome:
    result: Result
    graph: str = ""
    own_fault: bool = False
    """Whether gradcheck failed to pose or to judge the case."""


class Examiner(Protocol):
    """One case at one dtype and seed. It keeps whatever the poses share."""

    def examine(self, pose: str, engine: Engine) -> Result: ...

    def model(self, pose: str) -> onnx.ModelProto: ...


@singledispatch
def examiner_for(entry: object, dtype: str, seed: int) -> Examiner:
    """Each kind of case registers its own examiner, in the module that defines the kind or in this one."""
    raise TypeError(f"no examiner is registered for {type(entry).__name__}")


class CaseExaminer:
    def __init__(self, case: Case, dtype: str, seed: int) -> None:
        from gradcheck.check import Subject

        self.case = case
        self.instance = instance = instantiate(case, dtype, seed)
        self.subject = Subject(instance.model, instance.inputs, list(case.wrt), instance.seed)

    def examine(self, pose: str, engine: Engine) -> Result:
        from gradcheck.check import examine

        wrt = list(self.case.scored(pose, native=engine.mode == "native"))
        return examine(self.subject, engine, model=self.model(pose), wrt=wrt, order=self.case.order)

    def model(self, pose: str) -> onnx.ModelProto:
        return self.instance.posed(pose)


examiner_for.register(Case, CaseExaminer)
examiner_for.register(TrainingCase, TrainingExaminer)


class Bench:
    """Examines poses on one engine. It remembers the last case, so that the oracle runs once for it."""

    def __init__(self, engine: Engine, seed: int) -> None:
        self.engine = engine
        self._seed = seed
        self._last: tuple[tuple[str, str, str], Examiner] | None = None

    def run(self, task: Task) -> Iterator[Outcome]:
        return (self.examine(task, pose) for pose in task.poses)

    def examine(self, task: Task, pose: str) -> Outcome:
        """A fault on our side costs one result, and is not blamed on the backend."""
        try:
            key = task.entry.op, task.entry.name, task.dtype
            if self._last is None or self._last[0] != key:
                self._last = key, examiner_for(task.entry, task.dtype, self._seed)
            examiner = self._last[1]
            result = examiner.examine(pose, self.engine)
            if result.status in ("pass", "unsupported"):
                return Outcome(result)
            return Outcome(result, _text(examiner.model(pose)))
        except InputError as error:
            return Outcome(
                Result("inconclusive", message=f"The case cannot be posed: {error}"), own_fault=True
            )
        except Exception:
            trace = traceback.format_exc(limit=-4).rstrip()
            message = f"gradcheck itself failed. Please report this.\n{trace}"
            return Outcome(Result("inconclusive", message=message), own_fault=True)


def _text(model: onnx.ModelProto) -> str:
    if model.ByteSize() > MAX_GRAPH_TEXT:
        from gradcheck.graph import without_weights

        model = without_weights(model)
    text = onnx.printer.to_text(model)
    return text if len(text) <= MAX_GRAPH_TEXT else f"{text[:MAX_GRAPH_TEXT]}\n..."
