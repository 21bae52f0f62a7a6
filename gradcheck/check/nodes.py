"""Judging a model node by node, to find the one at fault."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import onnx

from gradcheck.autodiff import active_values
from gradcheck.backends import Engine
from gradcheck.check import pinning
from gradcheck.check.answers import REFUSALS, Values, ask, judge_gradients, verdict
from gradcheck.check.leaves import leaves
from gradcheck.check.pieces import UntypedError, as_typed, excerpt, exposing
from gradcheck.check.subject import Subject
from gradcheck.errors import InputError
from gradcheck.graph import all_names, used_names
from gradcheck.numeric import is_float
from gradcheck.result import Result


@dataclass(frozen=True)
class Culprit:
    """A node with a wrong gradient."""

    node: onnx.NodeProto
    result: Result
    alone: Subject | None
    """The node as a model of its own, at its real inputs."""
    reproduced: bool
    """Whether that model fails too, as opposed to the node failing only inside its graph."""


@dataclass
class Survey:
    """What judging the nodes showed."""

    culprit: Culprit | None = None
    complete: bool = True
    """Whether every node passed, with none inconclusive or refused."""
    gradients: Values = field(default_factory=dict)
    """The gradients of the run in which the nodes were watched. Empty if each was run alone."""


class Nodes:
    """The nodes through which a subject's gradients flow, last first."""

    def __init__(self, subject: Subject, engine: Engine, model: onnx.ModelProto, wrt: Sequence[str]) -> None:
        self.subject, self.engine, self.model, self.wrt = subject, engine, model, wrt
        self.active = _active(subject, wrt)
        self.nodes = [
            node
            for node in reversed(model.graph.node)
            if not self.active.isdisjoint(node.output) and not self.active.isdisjoint(used_names(node))
        ]

    @cached_property
    def _real(self) -> Values:
        """The oracle's value of everything that the nodes read and compute, in the model's own types."""
        names = {name for node in self.nodes for name in (*used_names(node), *node.output)}
        known = all_names(self.subject.model.graph) - {""}
        return as_typed(self.subject.evaluator.run(self.subject.inputs, [*names & known]), self.subject.types)

    def in_place(self) -> Survey | None:
        """Watch one run of the whole model, and hold each value's gradient against those of its readers.

        This sees faults of accumulation and of fusion too. It is `None` if the backend cannot show them.
        """
        computed = [name for name in sorted(self.active) if name in self.subject.computed]
        read = [name for node in self.nodes for name in used_names(node) if name in self.subject.computed]
        masks = [node.output[1] for node in self.nodes if node.op_type == "Dropout" and node.output[1:]]
        try:
            watched = exposing(self.model, filter(None, [*computed, *read, *masks]))
            seen, gradients = ask(
                self.subject, self.engine, watched, [*dict.fromkeys([*self.wrt, *computed])]
            )
        except (*REFUSALS, InputError):
            return None
        if not all(_alike(it.get(x), self._real.get(x)) for it in (seen, gradients) for x in computed):
            return None

        survey, values = Survey(gradients=gradients), self._real | seen
        for name, readers in self._readers():
            try:
                result = judge_gradients(self._around(name, readers, values, gradients), gradients, [name])
            except (InputError, UntypedError):
                survey.complete = False
                continue
            if result.status == "fail":
                return Survey(self._among(readers, result))
            survey.complete &= bool(result)
        return survey

    def one_by_one(self) -> Survey:
        """Run each node as a model of its own, at its real inputs."""
        survey = Survey()
        for node in self.nodes:
            found = self._alone(node)
            if found and found[1].status == "fail":
                return Survey(Culprit(node, found[1], found[0], True))
            survey.complete &= bool(found and found[1])
        return survey

    def _among(self, readers: list[onnx.NodeProto], result: Result) -> Culprit:
        """The reader of a value that fails alone, or else the last one."""
        culprit = None
        for node in readers:
            subject, own = self._alone(node) or (None, None)
            if own is not None and own.status == "fail":
                return Culprit(node, own, subject, True)
            culprit = culprit or Culprit(node, result, subject, False)
        assert culprit is not None
        return culprit

    def _readers(self) -> Iterator[tuple[str, list[onnx.NodeProto]]]:
        """Each value with the nodes that read it, as soon as the backward pass has been through them all."""
        readers: dict[str, list[onnx.NodeProto]] = {}
        for node in self.nodes:
            for name in self.active.intersection(used_names(node)):
                readers.setdefault(name, []).append(node)
        for node in self.nodes:
            for name in dict.fromkeys(used_names(node)):
                if name in readers and readers[name][-1] is node:
                    yield name, readers[name]

    def _around(self, name: str, readers: list[onnx.NodeProto], values: Values, gradients: Values) -> Subject:
        """The readers of a value side by side, with the backend's own values and cotangents."""
        nodes, outputs, cotangents, pins = [], {}, {}, {}
        for reader in readers:
            nodes.append(node := onnx.NodeProto())
            node.CopyFrom(reader)
            node.output[:] = [f"{y}'" if y else "" for y in reader.output]
            for y in self.active.intersection(reader.output):
                outputs[f"{y}'"], cotangents[f"{y}'"] = values[y], gradients[y]
            if reader.op_type == "Dropout" and reader.output[1:] and len(reader.input) > 2:
                pins[node.output[0]] = values[reader.output[1]]
        if name in self.subject.cotangents:
            outputs[name], cotangents[name] = values[name], self.subject.cotangents[name]
        piece, feeds = excerpt(self.model, nodes, values, [name], outputs)
        subject = Subject(piece, feeds, [name], self.subject.seed, cotangents=cotangents, pins=pins)
        # Each reader is one step of the chain rule, so any valid subgradient of each is right.
        subject.is_compound, subject.precision = False, self.subject.precision
        return subject

    def _alone(self, node: onnx.NodeProto) -> tuple[Subject, Result] | None:
        wrt = [name for name in dict.fromkeys(used_names(node)) if name in self.active]
        outputs = {name: self._real[name] for name in node.output if name in self._real}
        try:
            piece, feeds = excerpt(self.model, [node], self._real, wrt, outputs)
            subject = Subject(piece, feeds, wrt, self.subject.seed)
            if pinning.with_masks(subject, piece)[1]:
                return None
            return subject, verdict(subject, *ask(subject, self.engine, piece, wrt), wrt)
        except (*REFUSALS, InputError, UntypedError):
            return None


def _active(subject: Subject, wrt: Sequence[str]) -> set[str]:
    """The float values between `wrt` and the outputs."""
    active = active_values(subject.model, wrt, subject.of)
    return {name for name in active if (dtype := subject.types[name]) is not None and is_float(dtype)}


def _alike(given: object, real: object) -> bool:
    shapes = [{name: np.shape(x) for name, x in leaves({"": value}).items()} for value in (given, real)]
    return given is not None and (real is None or shapes[0] == shapes[1])
