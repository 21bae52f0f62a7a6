"""Judging a model node by node, to find the one at fault."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np
import onnx

from gradcheck.backends import Engine
from gradcheck.check import pinning
from gradcheck.check.answers import REFUSALS, read_answer, weigh_gradients
from gradcheck.check.calls import ask
from gradcheck.check.containers import leaves
from gradcheck.check.evidence import Culprit, Evidence, NodeEvidence
from gradcheck.check.locate.search import calls_of, node_at_fault
from gradcheck.check.pieces import UntypedError, blamed, excerpt, excerpt_of, exposing, inside, label
from gradcheck.check.problem import Problem, RuntimeValues
from gradcheck.check.subject import Answer, Arrays
from gradcheck.check.verdict import accuses, decide, supports
from gradcheck.errors import InputError
from gradcheck.numeric import FLOAT64, KINK_RADIUS, Array, Comparison, Discrepancy, tolerance
from gradcheck.oracle import Call, near_kink, tensors_of
from gradcheck.progress import counted
from gradcheck.protos import copy_of, describe
from gradcheck.result import Result


def needs_nodes(evidence: Evidence, deep: bool) -> bool:
    """Whether the nodes may show who is at fault, or that nobody is."""
    fault, doubt = evidence.gradients.fault, evidence.gradients.doubt
    # At a kink the chain rule may miss the derivative, but each of its links still needs a subgradient.
    unsure = doubt and (deep or (doubt.cause and doubt.cause.kind in ("kink", "undeclared")))
    return bool(evidence.malformed or fault or unsure or any(not y.cause for y in evidence.outputs))


def blame_node(result: Result, culprit: Culprit) -> Result:
    """The result, with the node at fault added."""
    line = f"the first wrong {'output' if culprit.result.in_output else 'gradient'} is that of the "
    line += describe(culprit.node) + inside(culprit.within)
    if culprit.result.message not in result.message:
        where = "alone, at its real inputs" if culprit.reproduced else "only inside this graph"
        line += f", which fails {where}:\n  " + culprit.result.message.replace("\n", "\n  ")
    return replace(blamed(result, culprit.node, line), node=label(culprit.node))


class Nodes:
    """The nodes through which a problem's gradients flow, last first. `alone` examines one as a model."""

    def __init__(
        self,
        problem: Problem,
        engine: Engine,
        model: onnx.ModelProto,
        wrt: Sequence[str],
        alone: Callable[[Problem], Evidence],
    ) -> None:
        self.problem, self.engine, self.model, self.wrt, self._alone = problem, engine, model, wrt, alone
        calls = calls_of(problem.model, problem.inputs, wrt, problem.of)
        self._all = [call for call in reversed(calls) if call.flowing and call.varying]
        self._top = [call for call in self._all if not call.scope]

    def search(self, compared: Problem, answer: Answer, whole: Evidence, deep: bool) -> NodeEvidence:
        """Look for the node at fault. In a deep network there may be none, but only a flipped branch."""
        fault, holds = whole.gradients.fault, False
        if (fault or whole.gradients.doubt) and (watched := self.in_place()):
            found, seen = watched
            holds = not found.culprit and self._are_alike(answer.gradients, seen)
            # In a small graph the whole has the last word: its links can excuse it, but not make it pass.
            if found.culprit or (deep and holds and found.chain):
                return found
        culprit, complete = self.one_by_one()
        explain = deep and complete and fault is not None and _branches_explain(compared, answer, fault)
        return NodeEvidence(culprit, links_hold=holds and not culprit, branches_explain=explain)

    def in_place(self) -> tuple[NodeEvidence, RuntimeValues] | None:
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
            _alike(found.get(x), real[x]) for found in (seen, gradients) for x in computed
        ):
            return None

        values, pins = real | seen, pinning.shown_choices(self.problem, seen, shown)
        # The chain starts from the cotangents that were given, and from zero where there is none.
        for name in set(computed).difference(*(call.varying for call in self._top)):
            given, start = tensors_of(gradients[name]), tensors_of(self.problem.cotangents.get(name))
            if not all(map(np.array_equal, given, start or map(np.zeros_like, given))):
                return None
        try:
            links = {
                name: partial(self._around, name, readers, values, gradients, pins)
                for name, readers in self._readers()
            }
            return self._follow(links, gradients), gradients
        except (InputError, UntypedError):
            return None

    def _follow(self, links: Mapping[str, Callable[[], Problem]], gradients: RuntimeValues) -> NodeEvidence:
        """Hold each value's gradient against its readers'. Those that look wrong at a glance come first."""
        readers, found = dict(self._readers()), {}
        names = list(links)
        glanced = counted("glancing along the chain rule, value", names)
        suspects = (name for name in glanced if not _looks_right(links[name](), gradients, name))
        for name in chain(suspects, counted("following the chain rule, value", names)):
            if name in found:
                continue
            link = links[name]()
            found[name] = evidence = weigh_gradients(link, read_answer(link, {}, gradients, [name]), [name])
            if accuses(evidence):
                culprit = self._culprit(readers[name])[0]
                return NodeEvidence(culprit or Culprit(readers[name][0].step.proto, decide(evidence), False))
        counts = {
            leaf: by_state
            for name in names
            if name in self.wrt
            for leaf, by_state in found[name].gradients.counts.items()
        }
        variables = leaves({name: self.problem.variables[name] for name in self.wrt})
        is_whole = all(map(supports, found.values())) and counts.keys() == variables.keys()
        return NodeEvidence(chain=Comparison(counts) if is_whole else None, links_hold=True)

    def one_by_one(self) -> tuple[Culprit | None, bool]:
        """Run each node as a model of its own. Gives the first that fails, and whether all have passed."""
        if len(self._all) == 1 and len(self.model.graph.node) == 1 and not self._all[0].step.proto.domain:
            return None, False  # It has just been run alone, and there is no other node to confuse it with.
        return self._culprit(counted("checking each node alone, node", self._top))

    def _are_alike(self, mine: Arrays, watched: RuntimeValues) -> bool:
        """Whether watching the nodes left the gradients under test as they were."""
        theirs = leaves({name: watched.get(name) for name in self.wrt})
        if mine.keys() != theirs.keys() or any(mine[name].shape != theirs[name].shape for name in mine):
            return False
        for name, claimed in mine.items():
            if not np.array_equal(np.isfinite(claimed), np.isfinite(theirs[name])):
                return False
            a, b = (np.nan_to_num(np.asarray(x, float), posinf=0, neginf=0) for x in (claimed, theirs[name]))
            if np.linalg.norm(a - b) > tolerance.rounding(
                float(np.linalg.norm(a)), self.problem.precisions[name]
            ):
                return False
        return True

    def _culprit(self, suspects: Iterable[Call]) -> tuple[Culprit | None, bool]:
        """The innermost node of the first suspect that fails alone, and whether they all pass."""
        accused: list[tuple[Problem, Evidence]] = []
        passes = []

        def fails(call: Call) -> bool:
            try:
                piece, feeds = excerpt_of(self.model, call, call.varying)
                seed, accepted = self.problem.seed, self.problem.accepted
                problem = Problem(piece, feeds, call.varying, seed, may_be_empty=True, accepted=accepted)
                evidence = self._alone(problem)
            except (InputError, UntypedError):
                passes.append(False)
                return False
            passes.append(supports(evidence))
            if accuses(evidence):
                accused.append((problem, evidence))
            return accuses(evidence)

        if not (found := node_at_fault(suspects, self._all, fails)):
            return None, all(passes)
        (node, *within), (problem, evidence) = (call.step.proto for call in found), accused[-1]
        return Culprit(node, decide(evidence), True, tuple(within), problem), False

    def _readers(self) -> Iterator[tuple[str, list[Call]]]:
        """Each value with the nodes that read it, as soon as the backward pass has been through them all."""
        readers: dict[str, list[Call]] = {}
        for call in self._top:
            for name in call.varying:
                readers.setdefault(name, []).append(call)
        for call in self._top:
            yield from ((name, readers[name]) for name in call.varying if readers[name][-1] is call)

    def _around(
        self,
        name: str,
        readers: list[Call],
        values: RuntimeValues,
        gradients: RuntimeValues,
        pins: dict[str, Array],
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
            piece,
            feeds,
            [name],
            self.problem.seed,
            cotangents=cotangents,
            pins=pins,
            may_be_empty=True,
            accepted=self.problem.accepted,
        )


def _looks_right(link: Problem, gradients: RuntimeValues, name: str) -> bool:
    """Whether a value's gradient has about its slope along one direction. That only orders the search."""
    answer = read_answer(link, {}, gradients, [name])
    return not answer.malformed and link.gradient.is_near(answer.gradients)


def _branches_explain(problem: Problem, answer: Answer, fault: Discrepancy) -> bool:
    """Whether the whole is off by no more than flipped branches explain, or has ties and no pattern."""
    if not near_kink(problem.evaluator, problem.inputs, KINK_RADIUS * problem.precision.eps):
        return False
    loose = {
        name: tolerance.with_flipped_branches(precision) for name, precision in problem.precisions.items()
    }
    if not answer.measured(problem.function, loose, problem.seed).compare(answer.gradients).fault:
        return True
    return (
        near_kink(problem.evaluator, problem.inputs, KINK_RADIUS * FLOAT64.eps) and not fault.mismatch.pattern
    )


def _alike(given: object, real: object) -> bool:
    return given is not None and [*map(np.shape, tensors_of(given))] == [*map(np.shape, tensors_of(real))]
