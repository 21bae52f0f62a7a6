"""A case with the oracle's answers worked out beforehand, for use where gradcheck is not."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx

from gradcheck.autodiff import gradient_graph, lower
from gradcheck.backends import gradient_node
from gradcheck.backends.values import Value
from gradcheck.catalog import Case
from gradcheck.check import Subject
from gradcheck.check.subject import Expected
from gradcheck.graph import all_graphs, required_inputs
from gradcheck.numeric import Precision, precision_of
from gradcheck.suite.examiners import CaseExaminer, examiner_for
from gradcheck.suite.selection import Task
from gradcheck.suite.training import TrainingExaminer

Values = dict[str, Value]

_RANDOM = ("Random", "Bernoulli", "Multinomial")


@dataclass(frozen=True)
class Trial:
    """A plain model whose outputs include gradients, its inputs, and what it should give."""

    model: onnx.ModelProto
    inputs: Values
    expected: Values
    """By output, in float64. NaN where there is no single right value."""
    allowed: Values
    gradients: dict[str, str]
    """The output that holds each value's gradient."""
    cotangents: dict[str, str] = field(default_factory=dict)
    """The input that takes each forward output's cotangent."""


@dataclass(frozen=True)
class Question:
    """A forward model, and the gradients that are asked of it."""

    subject: Subject
    model: onnx.ModelProto
    wrt: Sequence[str]
    answers: Expected

    @property
    def inputs(self) -> Values:
        return {name: self.subject.inputs[name] for name in required_inputs(self.model)}

    @property
    def is_random(self) -> bool:
        """Whether the answer depends on numbers that each backend draws for itself."""
        branches = self.subject.branches
        for node in (node for graph in all_graphs(self.model.graph) for node in graph.node):
            masks = (mask for key, mask in branches.items() if key.endswith(node.output[0]))
            if node.op_type.startswith(_RANDOM) or (
                node.op_type == "Dropout" and not all(map(np.all, masks))
            ):
                return True
        return False

    def trial(self, mode: str) -> Trial:
        """The rules or a Gradient node make the model. The answers are the oracle's in either mode."""
        seeds, answers = self.subject.cotangents, self.answers
        graph = (
            gradient_graph(self.model, list(self.wrt), list(seeds))
            if mode == "lowered"
            else gradient_node.wrap(self.model, seeds, self.wrt)
        )
        feeds = self.inputs | {graph.cotangents[y]: seed for y, seed in seeds.items()}
        return Trial(
            graph.model,
            {name: feeds[name] for name in required_inputs(graph.model)},
            answers.outputs | {graph.gradients[x]: answers.gradients[x] for x in self.wrt},
            answers.output_allowed | {graph.gradients[x]: answers.allowed[x] for x in self.wrt},
            dict(graph.gradients),
            dict(graph.cotangents),
        )


class Source:
    """The questions and trials of one task. Its poses share the oracle's work."""

    def __init__(self, task: Task, seed: int, mode: str) -> None:
        self.order = task.entry.order if isinstance(task.entry, Case) else 1
        self._examiner, self._mode, self._dtype = examiner_for(task.entry, task.dtype, seed), mode, task.dtype
        self._answers: dict[Subject, Expected] = {}

    @property
    def precision(self) -> Precision:
        if isinstance(self._examiner, CaseExaminer):
            return self._examiner.subject.precision
        return precision_of(self._dtype)

    def question(self, pose: str, order: int = 1) -> Question | None:
        """None for a training step, which has no cotangents."""
        if not isinstance(examiner := self._examiner, CaseExaminer):
            return None
        subject, model = examiner.subject, examiner.model(pose)
        wrt: Sequence[str] = examiner.case.scored(pose, native=self._mode == "native")
        if order == 2:
            model, subject = gradient_graph(model, wrt, subject.of).model, subject.second_order(wrt)
            wrt = subject.wrt
        if subject not in self._answers:
            self._answers[subject] = _answers(subject)
        return Question(subject, model, wrt, self._answers[subject])

    def trial(self, pose: str, order: int = 1) -> Trial:
        if question := self.question(pose, order):
            return question.trial(self._mode)
        assert isinstance(self._examiner, TrainingExaminer)
        step = self._examiner.one_step()
        model = lower(step.model) if self._mode == "lowered" else step.model
        return Trial(model, dict(step.inputs), dict(step.expected), dict(step.allowed), dict(step.gradients))


def tensors(value: Value) -> Iterator[np.ndarray]:
    """Those of a tensor, a sequence or an optional."""
    if isinstance(value, list):
        yield from (tensor for item in value for tensor in tensors(item))
    elif value is not None:
        yield np.asarray(value)


def file_names(ids: Sequence[str]) -> dict[str, str]:
    """A name for each id that is safe and distinct on any file system, case-blind ones included."""
    names, taken = {}, set()
    for name in ids:
        stem = re.sub(r"[^A-Za-z0-9]+", "_", name)
        while stem.lower() in taken:
            stem += "_"
        names[name] = stem
        taken.add(stem.lower())
    return names


def _answers(subject: Subject) -> Expected:
    """With NaN at each kink, where the middle of the valid slopes is only one answer of many."""
    answers = subject.expected()
    if answers.kinked:
        for name, gradient in answers.gradients.items():
            if isinstance(gradient, np.ndarray):
                answers.gradients[name] = np.where(subject.judge.expected(name)[2], np.nan, gradient)
    return answers
