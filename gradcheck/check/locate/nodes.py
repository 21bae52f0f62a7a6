"""Judging a model node by node, to find the one at fault."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import onnx

from gradcheck.backends import Engine
from gradcheck.check import pinning
from gradcheck.check.answers import REFUSALS, answer, ask, weigh_gradients
from gradcheck.check.evidence import Culprit, NodeEvidence
from gradcheck.check.leaves import leaves
from gradcheck.check.pieces import UntypedError, blamed, excerpt, excerpt_of, exposing, inside, label
from gradcheck.check.problem import Problem, Values
from gradcheck.check.verdict import decide
from gradcheck.errors import InputError
from gradcheck.numeric import Array, Comparison
from gradcheck.oracle import Call, Evaluator, tensors_of
from gradcheck.progress import counted
from gradcheck.protos import copy_of, describe
from gradcheck.result import Result


def blame_node(result: Result, culprit: Culprit) -> Result:
    """The result, with the node at fault added."""
    line = f"the first wrong {'output' if culprit.result.in_output else 'gradient'} is that of the "
    line += describe(culprit.node) + inside(culprit.within)
    if culprit.result.message not in result.message:
        where = "alone, at its real inputs" if culprit.reproduced else "only inside this graph"
        line += f", which fails {where}:\n  " + culprit.result.message.replace("\n", "\n  ")
    return replace(blamed(result, culprit.node, line), node=label(culprit.node))


class Nodes:
    """The nodes through which a problem's gradients flow, last first."""

    def __init__(self, problem: Problem, engine: Engine, model: onnx.ModelProto, wrt: Sequence[str]) -> None:
        self.problem, self.engine, self.model, self.wrt = problem, engine, model, wrt
        trace = Evaluator(problem.model, rounded=True).trace(problem.inputs, wrt, problem.of, keep=True)
        self._all = [call for call in reversed(trace.calls) if call.flowing and call.varying]
        self._top = [call for call in self._all if not call.scope]
        self._problems: dict[int, Problem] = {}

    def in_place(self) -> tuple[NodeEvidence, Values] | None:
        """Watch one run of the whole model, and hold each value's gradient against those of its readers.

        This sees faults of accumulation and of fusion too. It gives the gradients of that run as well, and
        is `None` if there is only one node, or if the backend cannot show them.
        """
        if self.engine.mode == "forward":
            return None
        real = {name: value for call in self._top for name, value in (call.inputs | call.outputs).items()}
        computed = sorted({name for call in self._top for name in call.flowing})
        read = [name for call in self._top for name in call.inputs if name in self.problem.computed]
        posed, shown = pinning.showing_choices(self.problem, self.model)
        try:
            watched = exposing(posed, [*computed, *read, *shown.values()], real)
            seen, gradients = ask(
                self.problem, self.engine, watched, [*dict.fromkeys([*self.wrt, *computed])]
            )
        except (*REFUSALS, InputError):
            return None
        if len(self._top) < 2 or not all(
            _alike(it.get(x), real[x]) for it in (seen, gradients) for x in computed
        ):
            return None

        values, pins = real | seen, pinning.shown_choices(self.problem, seen, shown)
        # The chain starts from the cotangents that were given, and from zero where there is none.
        for name in set(computed).difference(*(call.varying for call in self._top)):
            given, start = tensors_of(gradients[name]), tensors_of(self.problem.cotangents.get(name))
            if not all(map(np.array_equal, given, start or map(np.zeros_like, given))):
                return None
        counts: dict[str, Array] = {}
        complete = True
        for name, readers in counted("following the chain rule, value", list(self._readers())):
            try:
                evidence = weigh_gradients(
                    self._around(name, readers, values, gradients, pins), gradients, [name]
                )
            except (InputError, UntypedError):
                return None
            if (result := decide(evidence)).status == "fail":
                culprits = filter(None, (self._culprit(call)[0] for call in readers))
                return NodeEvidence(next(culprits, Culprit(readers[0].step.proto, result, False))), gradients
            complete &= bool(result)
            counts |= evidence.gradients.counts if name in self.wrt else {}
        whole = complete and counts.keys() == leaves({x: self.problem.variables[x] for x in self.wrt}).keys()
        return NodeEvidence(chain=Comparison(counts) if whole else None, links_hold=True), gradients

    def one_by_one(self) -> tuple[Culprit | None, bool]:
        """Run each node as a model of its own. Gives the first that fails, and whether all have passed."""
        if len(self._all) == 1 and len(self.model.graph.node) == 1 and not self._all[0].step.proto.domain:
            return None, False  # It has just been run alone, and there is no other node to confuse it with.
        complete = True
        for call in counted("checking each node alone, node", self._top):
            culprit, passed = self._culprit(call)
            if culprit:
                return culprit, False
            complete &= passed
        return None, complete

    def problem_of(self, node: onnx.NodeProto) -> Problem | None:
        """A node that was run alone, as a model of its own at its real inputs."""
        return self._problems.get(id(node))

    def _culprit(self, call: Call) -> tuple[Culprit | None, bool]:
        """The innermost node of a call that fails alone, and whether the call passes."""
        try:
            piece, feeds = excerpt_of(self.model, call, call.varying)
            problem = Problem(piece, feeds, call.varying, self.problem.seed, may_be_empty=True)
            result = decide(answer(problem, self.engine, piece, call.varying).evidence)
        except (*REFUSALS, InputError, UntypedError):
            return None, False
        self._problems[id(call.step.proto)] = problem
        if result.status != "fail":
            return None, bool(result)
        for inner in call.children(self._all):
            if culprit := self._culprit(inner)[0]:
                return replace(culprit, within=(*culprit.within, call.step.proto)), False
        return Culprit(call.step.proto, result, True), False

    def _readers(self) -> Iterator[tuple[str, list[Call]]]:
        """Each value with the nodes that read it, as soon as the backward pass has been through them all."""
        readers: dict[str, list[Call]] = {}
        for call in self._top:
            for name in call.varying:
                readers.setdefault(name, []).append(call)
        for call in self._top:
            yield from ((name, readers[name]) for name in call.varying if readers[name][-1] is call)

    def _around(
        self, name: str, readers: list[Call], values: Values, gradients: Values, pins: dict[str, Array]
    ) -> Problem:
        """The readers of a value side by side, with the backend's own values and cotangents."""
        nodes, outputs, cotangents = [], {}, {}
        for reader in readers:
            nodes.append(node := copy_of(reader.step.proto))
            node.output[:] = [f"{y}'" if y else "" for y in node.output]
            for y in reader.flowing:
                outputs[f"{y}'"], cotangents[f"{y}'"] = values[y], gradients[y]
        if name in self.problem.cotangents:
            outputs[name], cotangents[name] = values[name], self.problem.cotangents[name]
        piece, feeds = excerpt(self.model, nodes, values, [name], outputs)
        pins = {f"{key}'": pin for key, pin in pins.items()}
        return Problem(
            piece, feeds, [name], self.problem.seed, cotangents=cotangents, pins=pins, may_be_empty=True
        )


def _alike(given: object, real: object) -> bool:
    return given is not None and [*map(np.shape, tensors_of(given))] == [*map(np.shape, tensors_of(real))]
