"""Putting one task to a backend."""

import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, singledispatch
from typing import Protocol

import onnx

from gradcheck.autodiff import gradient_graph, reusing_graphs
from gradcheck.backends import Engine, Scope, gradient_node
from gradcheck.backends.signatures import schema_of
from gradcheck.catalog import SIZED, Case, TrainingCase, free_sizes, instantiate, other_inputs
from gradcheck.check import (
    Evidence,
    Expected,
    GraphTest,
    ModelSubject,
    OtherPoint,
    Problem,
    decide,
    examine,
    other_point,
)
from gradcheck.errors import InputError, UnsupportedError
from gradcheck.graph import without_weights
from gradcheck.protos import GradientGraph
from gradcheck.result import Result
from gradcheck.suite.selection import Task

MAX_GRAPH_TEXT = 20_000
"""Characters: a few hundred nodes. It keeps a real model's weights out of the reports."""

MAX_TABLE_COST = 2**24
"""Elements that are computed to give each variable's element its own differences: about a second's worth."""


@dataclass(frozen=True)
class Outcome:
    result: Result
    graph: str = ""
    own_fault: bool = False
    """Whether gradcheck failed to pose or to judge the case."""
    seconds: float = field(default=0.0, compare=False)


def own_fault(why: str) -> Outcome:
    """The outcome of a case that gradcheck failed to pose or to judge, which is not the backend's fault."""
    return Outcome(decide(Evidence(invalid=why)), own_fault=True)


class Check(Protocol):
    """One case at one dtype and seed. It keeps whatever the poses share."""

    def examine(self, pose: str, engine: Engine) -> Result: ...

    def model(self, pose: str) -> onnx.ModelProto: ...

    def graph_test(self, pose: str, order: int, mode: str) -> GraphTest:
        """The answers are the oracle's in every mode."""


@singledispatch
def check_for(case: object, dtype: str, seed: int) -> Check:
    """Each kind of case registers its own check, in the module that defines the kind or in this one."""
    raise TypeError(f"no check is registered for {type(case).__name__}")


@check_for.register
def _for_training(case: TrainingCase, dtype: str, seed: int) -> Check:
    from gradcheck.check.training import TrainingCheck  # It loads all of `training`.

    return TrainingCheck(*case.instantiate(dtype, seed), seed)


class CaseCheck:
    def __init__(self, case: Case, dtype: str, seed: int) -> None:
        self.case = case
        self.drawn = drawn = instantiate(case, dtype, seed)
        self.problem = Problem(drawn.model, drawn.inputs, list(case.wrt), drawn.seed, may_be_empty=True)
        self._answers: dict[Problem, Expected] = {}

    def examine(self, pose: str, engine: Engine) -> Result:
        wrt = list(self.case.scored(pose, native=engine.mode != "lowered"))
        model, other = self.model(pose), self.other_point(pose, engine)
        subject = ModelSubject(
            self.problem, engine, model, wrt, other=other, optional=self.case.optional(pose)
        )
        return examine(subject, self.case.order_in(pose))

    def other_point(self, pose: str, engine: Engine) -> OtherPoint | None:
        """What the model runs on besides the case's inputs."""
        with suppress(UnsupportedError):  # The oracle lacks an operator, which the verdict will say.
            if engine.mode != "forward":
                # The loss around a Gradient node declares the sizes of its cotangents.
                resizes = pose == "symbolic" and engine.mode == "lowered"
                return (self._other_sizes if resizes else None) or self._other_values
        return None

    @cached_property
    def _other_values(self) -> OtherPoint | None:
        """Where values decide a shape, only the cotangents change."""
        points = (
            other_point(self.problem, inputs) for inputs in (other_inputs(self.drawn), self.drawn.inputs)
        )
        return next((point for point in points if point and point.differs_in == "values"), None)

    @cached_property
    def _other_sizes(self) -> OtherPoint | None:
        """Axes of one length grow together. If attributes or constants fix some, the first that can does."""
        sizes = free_sizes(self.drawn)
        choices = [sizes, *([size] for size in sizes)] if len(sizes) > 1 else [sizes]
        return next(
            filter(None, (other_point(self.problem, other_inputs(self.drawn, grown)) for grown in choices)),
            None,
        )

    def model(self, pose: str) -> onnx.ModelProto:
        return self.drawn.posed(pose)

    def posed(self, pose: str, order: int, mode: str) -> tuple[Problem, onnx.ModelProto, Sequence[str]]:
        """The problem of some order, its model in a pose, and the variables that a mode asks about."""
        problem, model, wrt = self.problem, self.model(pose), self.case.scored(pose, native=mode != "lowered")
        if order == 1:
            return problem, model, wrt
        second = problem.second_order(wrt)
        return second, gradient_graph(model, wrt, problem.of).model, second.wrt

    def answers(self, problem: Problem) -> Expected:
        function = problem.function
        if SIZED in self.case.tags and function.cost * sum(map(len, function.flat.values())) > MAX_TABLE_COST:
            raise UnsupportedError("it is too large to work out the gradient of each element in turn")
        if problem not in self._answers:
            self._answers[problem] = problem.expected()
        return self._answers[problem]

    def graph_test(self, pose: str, order: int, mode: str) -> GraphTest:
        """The rules or a Gradient node make the model. In the mode `vjp` it stays the forward one."""
        problem, model, wrt = self.posed(pose, order, mode)
        seeds = problem.cotangents
        if mode == "lowered":
            graph = gradient_graph(model, list(wrt), list(seeds))
        elif mode == "native":
            graph = gradient_node.wrap(model, seeds, wrt)
        else:
            graph = GradientGraph(model, {}, {x: f"gradient of {x}" for x in wrt})
        test = GraphTest(graph, {}, lambda: self.answers(problem), problem.precision)
        return replace(test, inputs=test.feeds(problem.inputs, seeds))


check_for.register(Case, CaseCheck)


class CaseRunner:
    """Examines poses on one engine. It remembers the last case, so that the oracle runs once for it."""

    def __init__(self, engine: Engine, seed: int) -> None:
        self.engine = engine
        self._seed = seed
        self._last: tuple[tuple[str, str, str], Check] | None = None

    def run(self, task: Task) -> Iterator[Outcome]:
        return (self.examine(task, pose) for pose in task.poses)

    def examine(self, task: Task, pose: str) -> Outcome:
        started = time.monotonic()
        with reusing_graphs():
            return replace(self._outcome(task, pose), seconds=time.monotonic() - started)

    def _outcome(self, task: Task, pose: str) -> Outcome:
        """A fault on our side costs one result, and is not blamed on the backend."""
        if _lacks_a_row(self.engine, task.case.op):
            return Outcome(decide(Evidence(refusal=UnsupportedError(Scope.lack_of(task.case.op)))))
        try:
            key = task.case.op, task.case.name, task.dtype
            if self._last is None or self._last[0] != key:
                self._last = key, check_for(task.case, task.dtype, self._seed)
            check = self._last[1]
            result = check.examine(pose, self.engine)
            if result.status in ("pass", "unsupported"):
                return Outcome(result)
            return Outcome(result, _text(check.model(pose)))
        except InputError as error:
            return own_fault(f"The case cannot be posed: {error}")
        except Exception:
            trace = traceback.format_exc(limit=-4).rstrip()
            return own_fault(f"gradcheck itself failed. Please report this.\n{trace}")


def _lacks_a_row(engine: Engine, op: str) -> bool:
    """Known before the case is built. A deprecated operator is asked for as the one that replaced it."""
    if engine.scope.has(op):
        return False
    schema = schema_of(op)
    return not schema.deprecated if schema else "." in op


def _text(model: onnx.ModelProto) -> str:
    if model.ByteSize() > MAX_GRAPH_TEXT:
        model = without_weights(model)
    text = onnx.printer.to_text(model)
    return text if len(text) <= MAX_GRAPH_TEXT else f"{text[:MAX_GRAPH_TEXT]}\n..."
