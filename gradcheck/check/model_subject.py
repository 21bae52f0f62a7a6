"""A model on an engine, as a subject."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import onnx

from gradcheck.autodiff import gradient_graph
from gradcheck.backends import Engine
from gradcheck.backends.nested import nest
from gradcheck.check import pinning
from gradcheck.check.answers import REFUSALS, malformed_output, open_shape, read_answer, weigh
from gradcheck.check.calls import Calls, OtherPoint, Pair, are_equal
from gradcheck.check.containers import leaves, rebuild
from gradcheck.check.evidence import Culprit, Evidence, Malformed, wrong_form
from gradcheck.check.examination import first_answer
from gradcheck.check.integers import weigh_integers
from gradcheck.check.locate.emitted import blame_operator
from gradcheck.check.locate.nodes import Nodes, blame_node, needs_nodes
from gradcheck.check.optional import weigh_without, withheld_in
from gradcheck.check.problem import Problem, RuntimeValues
from gradcheck.check.subject import Answer, Arrays, Subject, UnansweredError
from gradcheck.check.verdict import accuses, objects, supports
from gradcheck.errors import BackendError, UnsupportedError
from gradcheck.numeric import Function, Precision
from gradcheck.progress import announce
from gradcheck.protos import GradientGraph, copy_of, required_inputs
from gradcheck.result import Condition, Result

_REDRAWN = "the backend draws other random numbers in each call, and forward mode needs several calls"
_NOT_NESTED = (
    "the backend's own second derivative was not tested: it differentiated gradcheck's gradient graph"
)
_OTHER_SUBGRADIENT = "the point is on a kink, where the backend takes another subgradient; try other inputs"
# An engine is given copies in C order, and its forward and backward are one call.
_CONDITIONS: tuple[Condition, ...] = (
    "integer-outputs",
    "together",
    "other-inputs",
    "one-sign",
    "partly-zero",
    "huge",
    "tiny",
)


class ModelSubject(Subject):
    """`model` is a pose of the problem's model with the same value names, and `wrt` some of its variables.

    With `locate`, a failure is followed to the node at fault, which `on_culprit` receives. The model also
    runs at the `other` point, and must not remember that. The engine need not have the `optional` gradients.
    """

    def __init__(
        self,
        problem: Problem,
        engine: Engine,
        model: onnx.ModelProto | None = None,
        wrt: Sequence[str] | None = None,
        *,
        locate: bool = True,
        on_culprit: Callable[[Culprit], None] = lambda culprit: None,
        other: OtherPoint | None = None,
        optional: Collection[str] = (),
    ) -> None:
        self._on_culprit, self.optional = on_culprit, optional
        self._may_withhold = optional
        self.problem, self.engine, self.locate, self.other = problem, engine, locate, other
        self.model, self.wrt = problem.model if model is None else model, problem.wrt if wrt is None else wrt
        self.seed, self.modes = problem.seed, ["forward" if engine.mode == "forward" else "reverse"]
        self._at_other: Pair | None = None
        self._drawn: RuntimeValues | None = None
        self._compared = problem
        """The problem as the last answer was compared: following the engine's draws and branches."""

    @property
    def function(self) -> Function:
        self.cotangents  # noqa: B018
        return self.problem.function

    @cached_property
    def cotangents(self) -> Arrays:
        announce("running the model in float64")
        try:
            return self.problem.flat_cotangents
        except UnsupportedError as error:  # The oracle's refusal must not pass for the engine's.
            raise UnansweredError(Evidence(invalid=str(error))) from None

    @cached_property
    def dtypes(self) -> Mapping[str, np.dtype[Any]]:
        self.cotangents  # noqa: B018
        variables, types = self.problem.variables, self.problem.types
        return {
            leaf: types[name] or x.dtype
            for name in self.wrt
            for leaf, x in leaves({name: variables[name]}).items()
        }

    @property
    def precisions(self) -> Mapping[str, Precision]:
        return self.problem.precisions

    @property
    def conditions(self) -> Collection[Condition]:
        return _CONDITIONS

    @property
    def is_singular(self) -> bool:
        events = self.problem.trace.events.values()
        marks = (mark for event in events for mark in (event.singular, *event.discarded.values()))
        return any(mark is not None and mark.any() for mark in marks)

    def vjp(self, cotangents: Arrays, condition: Condition | None = None) -> Answer:
        problem = self.problem
        nested = {name: rebuild(name, like, cotangents) for name, like in problem.cotangents.items()}
        with self._refusals():
            return read_answer(problem, *self._calls.vjp(problem.inputs, nested), self.wrt, cotangents)

    def jvp(self, tangents: Arrays) -> tuple[RuntimeValues, Arrays | Malformed]:
        problem = self.problem
        with self._refusals():
            if inner := [name for name in self.wrt if name in problem.computed]:
                raise UnsupportedError(
                    f"only inputs and initializers take a tangent, and {inner[0]!r} is computed"
                )
            outputs, moved = self._calls.jvp(self.nested(tangents))
        self._drawn = self._drawn or outputs
        if problem.open_steps and not are_equal(self._drawn, outputs):
            raise UnansweredError(Evidence(invalid=_REDRAWN))
        given = leaves(moved)
        for name, cotangent in problem.cotangents.items():
            for leaf, like in leaves({name: cotangent}).items():
                if malformed := wrong_form("tangent", leaf, like, given.get(leaf), problem.types[name]):
                    return outputs, malformed
        return outputs, {name: given[name] for name in self.cotangents}

    def nested(self, tangents: Arrays) -> RuntimeValues:
        """A tangent for each variable, in that variable's structure."""
        return {name: rebuild(name, self.problem.variables[name], tangents) for name in self.wrt}

    def weigh(self, answer: Answer) -> Evidence:
        if malformed_output(self.problem, answer.outputs) and (unfit := open_shape(self.problem)):
            return unfit
        self._compared = pinning.following(self.problem, answer.outputs, self._calls.shown)
        withheld = withheld_in(self._compared, answer, self._may_withhold)
        evidence = weigh_without(withheld, self._compared, answer, self.wrt)
        return evidence if self.problem.accepted is None else replace(evidence, arguments=["rtol"])

    def derivatives(self) -> Iterator[Subject]:
        problem = self.problem
        second = problem.second_order(self.wrt)
        graph = gradient_graph(self.model, self.wrt, problem.of)
        if nests(self.engine, second):
            yield NestedSubject(self, second, graph)
        else:
            kind = ModelSubject if self.engine.mode == "lowered" else _OurGradients
            yield kind(second, self.engine, graph.model, locate=self.locate, on_culprit=self._on_culprit)

    def first(self, ask: Callable[[], Answer]) -> tuple[Answer, Evidence]:
        announce("holding the backend's gradients against finite differences")
        if self.other and self.engine.prepares_gradients:
            answer, evidence = self._after_the_other_point(self.other, ask)
        else:
            answer, evidence = super().first(ask)
        self._may_withhold = evidence.withheld  # A gradient that it has given, it must give again.
        deep = pinning.is_deep(self.problem)
        if (
            not (evidence.second_run or evidence.withheld)
            and needs_nodes(evidence, deep)
            and (self.locate or deep)
        ):
            if accuses(evidence):
                self.confirm()
            announce("watching the nodes")
            nodes = Nodes(self.problem, self.engine, self.model, self.wrt, self._alone)
            evidence = replace(evidence, nodes=nodes.search(self._compared, answer, evidence, deep))
        return answer, evidence

    def revisit(self, first: Answer) -> Evidence | None:
        if self.other and not self.engine.prepares_gradients:
            return self._anew_after(self.other, first)
        return self._there_again(self.other, self._at_other) if self.other and self._at_other else None

    def weigh_other_outputs(self, first: Answer) -> Evidence | None:
        return weigh_integers(self.problem, first.outputs)

    def _anew_after(self, other: OtherPoint, first: Answer) -> Evidence | None:
        """An engine with a vjp gets the model under another name, first at the other point."""
        renamed = copy_of(self.model)
        renamed.graph.name += "_again"
        calls = Calls(self.problem, self.engine, renamed, self.wrt, self.optional)
        with suppress(*REFUSALS):  # It may lack what other values need.
            calls.vjp(other.inputs, other.cotangents)
        with self._refusals():
            answer = read_answer(
                self.problem, *calls.vjp(self.problem.inputs, self.problem.cotangents), self.wrt
            )
        return None if are_equal(answer.gradients, first.gradients) else self.weigh(answer)

    def _there_again(self, other: OtherPoint, before: Pair) -> Evidence | None:
        """A prepared model has run at the other point before. It must now give the same there again."""
        try:
            after = self._calls.vjp(other.inputs, other.cotangents)
        except REFUSALS as error:
            after, found = None, Evidence(refusal=error)
        if after and all(map(are_equal, before, after)):
            return None
        fed = {name: other.inputs[name] for name in required_inputs(self.model)}
        there = Problem(
            self.problem.model,
            self.problem.inputs | fed,
            self.problem.wrt,
            cotangents=other.cotangents,
            accepted=self.problem.accepted,
        )
        if not supports(weigh(there, read_answer(there, *before, self.wrt), self.wrt)):
            return None
        if after:
            found = weigh(there, read_answer(there, *after, self.wrt), self.wrt)
        return replace(found, second_run=other.differs_in)

    def confirm(self) -> None:
        try:
            self.engine.confirm()
        except BackendError as error:
            raise UnansweredError(Evidence(refusal=error)) from None

    def blame(self, result: Result, evidence: Evidence) -> Result:
        if evidence.nodes.culprit:
            self._on_culprit(evidence.nodes.culprit)
            result = blame_node(result, evidence.nodes.culprit)
        is_ordinary = not (
            evidence.second_run or evidence.condition
        )  # Else no node fails in a model of its own.
        if self.locate and self.engine.mode == "lowered" and is_ordinary and objects(evidence):
            result = blame_operator(result, self.problem, self.engine, self.model, self.wrt)
        return result

    @cached_property
    def _calls(self) -> Calls:
        return Calls(self.problem, self.engine, self.model, self.wrt, self.optional)

    @contextmanager
    def _refusals(self) -> Iterator[None]:
        try:
            yield
        except REFUSALS as error:
            unfit = open_shape(self.problem) if isinstance(error, BackendError) else None
            raise UnansweredError(unfit or Evidence(refusal=error)) from None

    def _after_the_other_point(self, other: OtherPoint, ask: Callable[[], Answer]) -> tuple[Answer, Evidence]:
        """The answer of a model that has run before, which spares a sound engine a second model.

        A fault counts as one of a second run only if a new model is right.
        """
        used = None
        try:
            with self._refusals():
                self._at_other = self._calls.vjp(other.inputs, other.cotangents)
            used, later = super().first(ask)
            if supports(later):
                return used, later
        except UnansweredError as error:
            later = error.evidence
            is_unsupported = other.differs_in == "values" and isinstance(later.refusal, UnsupportedError)
            if not self._calls.is_prepared or (is_unsupported and not self._at_other):
                raise
        has_run, self._at_other = self._at_other is not None, None
        del self._calls
        answer = ask()
        if used and are_equal(used.gradients, answer.gradients) and are_equal(used.outputs, answer.outputs):
            return answer, later
        evidence = self.weigh(answer)
        if supports(evidence) and not has_run:
            return answer, replace(evidence, refused_other=other.differs_in)
        if supports(evidence) and objects(later):
            return answer, replace(later, second_run=other.differs_in)
        return answer, evidence

    def _alone(self, node: Problem) -> Evidence:
        """The evidence on one node as a model of its own."""
        try:
            return first_answer(_Node(node, self.engine), self.modes[0])[1]
        except UnansweredError as error:
            return error.evidence


class _Node(ModelSubject):
    """It has no nodes to search."""

    first = Subject.first


def nests(engine: Engine, second: Problem) -> bool:
    """Whether a second derivative is the engine's own. A deep network's branches would then be hidden."""
    return engine.mode != "lowered" and engine.scope.nests and not pinning.is_deep(second)


class NestedSubject(ModelSubject):
    """The engine's own vjp of a subject. The problem is our gradient graph, which has the same values."""

    first = Subject.first

    def __init__(self, origin: ModelSubject, problem: Problem, graph: GradientGraph) -> None:
        super().__init__(problem, origin.engine, nest(origin.model, graph), locate=False)
        self._origin, self._gradients = origin, graph.gradients

    def weigh(self, answer: Answer) -> Evidence:
        """Where its gradients are not ours and yet right, our graph is not the function that it has."""
        evidence, origin = super().weigh(answer), self._origin
        if evidence.outputs and accuses(evidence):
            gradients = {x: answer.outputs.get(name) for x, name in self._gradients.items()}
            first = read_answer(origin.problem, dict(answer.outputs), gradients, origin.wrt)
            if not accuses(weigh(origin.problem, first, origin.wrt)):
                return Evidence(invalid=_OTHER_SUBGRADIENT)
        return evidence

    def blame(self, result: Result, evidence: Evidence) -> Result:
        return replace(result, nested=True)


class _OurGradients(ModelSubject):
    """Our gradient graph, on an engine whose own second derivative cannot be asked for."""

    def blame(self, result: Result, evidence: Evidence) -> Result:
        result = super().blame(result, evidence)
        return replace(result, message=f"{result.message}\n{_NOT_NESTED}".lstrip())
