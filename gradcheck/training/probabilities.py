"""Which values of a model have been through a softmax, and on which axis their classes lie."""

from collections.abc import Mapping
from enum import Enum, auto
from typing import NamedTuple

from onnx import GraphProto, ModelProto, NodeProto, numpy_helper

from gradcheck.graph import Type, is_float
from gradcheck.oracle import operators_that
from gradcheck.protos import plain_attribute, producers_of, required_inputs, subgraphs, used_names
from gradcheck.training.constants import stored_tensors

_RESHAPES = operators_that("reshape")
_MOVES = operators_that("reshape", "move", "gather")
# Of probabilities in their first input, these make amounts that are still proportional to probabilities.
_KEEP_FIRST = (
    *_MOVES,
    *operators_that("convert"),
    *("Split", "Pad", "Dropout", "Clip", "Relu", "Abs", "Round", "Resize"),
    *("ReduceMean", "ReduceSum", "ReduceMax", "AveragePool", "MaxPool", "GlobalAveragePool", "GlobalMaxPool"),
    *("Normalizer", "LpNormalization", "Compress"),
)
# These do, if all their operands are probabilities, fractions or positive numbers.
_KEEP_ALL = ("Add", "Sum", "Mean", "Mul", "Div", "Max", "Min", "Pow", "Concat", "Where", "MatMul", "Einsum")
# A softmax before one of these is a hidden activation.
_LAYERS = operators_that("contract", "recur") | {"Attention"}
_NO_AMOUNTS = operators_that("measure", "compare")


class ScoreKind(Enum):
    PROBABILITIES = auto()
    LOGARITHMS = auto()
    """Of probabilities. They are their own logits."""
    FRACTIONS = auto()
    """A gate or a mask, which may weigh probabilities."""
    UNCLEAR = auto()
    """Made of probabilities, in a way that need not give probabilities."""


class Scores(NamedTuple):
    kind: ScoreKind
    axis: int | None = None
    """That of the classes, counted from the end, if it is known."""


def trace_scores(model: ModelProto, types: Mapping[str, Type]) -> dict[str, Scores]:
    """What each value holds, leaving out those that may pass for logits."""
    tracer = _Tracer(model, types)
    tracer.run(model.graph)
    return tracer.found


class _Tracer:
    def __init__(self, model: ModelProto, types: Mapping[str, Type]) -> None:
        self.found: dict[str, Scores] = {}
        self._types = types
        self._stored = dict(stored_tensors(model.graph))
        self._producers: dict[str, NodeProto] = {}
        self._fed = set(required_inputs(model))
        """The values that have passed no layer since the inputs."""
        self._features: set[str] = set()
        """Those that have."""

    def run(self, graph: GraphProto) -> None:
        self._stored |= stored_tensors(graph)
        self._producers |= producers_of(graph.node)
        for node in graph.node:
            if node.op_type in _NO_AMOUNTS:
                continue
            read = used_names(node)
            if not self._features.isdisjoint(read) or (self._fed.intersection(read) and self._weighs(node)):
                self._features.update(node.output)
            elif self._fed.intersection(read):
                self._fed.update(node.output)
            if bodies := list(subgraphs(node)):
                self._run_bodies(node, bodies)
            elif scores := self._started_by(node) or self._passed_by(node):
                self.found |= dict.fromkeys(node.output, scores)

    def _weighs(self, node: NodeProto) -> bool:
        stored = (self._stored[name] for name in node.input if name in self._stored)
        return node.op_type in _LAYERS or any(is_float(tensor.data_type) and tensor.dims for tensor in stored)

    def _run_bodies(self, node: NodeProto, bodies: list[GraphProto]) -> None:
        results = []
        for body in bodies:
            for outer, inner in zip(node.input, body.input, strict=False):
                if outer in self.found:
                    self.found[inner.name] = Scores(self.found[outer].kind)
            self.run(body)
            results.append([self.found.get(value.name) for value in body.output[-len(node.output) :]])
        for name, *branches in zip(node.output, *results, strict=False):
            if len(set(branches)) == 1 and branches[0]:
                self.found[name] = branches[0]
            elif any(
                scores and scores.kind in (ScoreKind.PROBABILITIES, ScoreKind.UNCLEAR) for scores in branches
            ):
                self.found[name] = Scores(ScoreKind.UNCLEAR)

    def _started_by(self, node: NodeProto) -> Scores | None:
        """A softmax, in any of its spellings, or a gate."""
        op, attributes = node.op_type, {entry.name: entry for entry in node.attribute}
        if op in ("Softmax", "LogSoftmax", "QLinearSoftmax", "BiasSoftmax"):
            axis, shape = attributes["axis"].i if "axis" in attributes else -1, self._shape(node.input[0])
            from_end = axis if axis < 0 else axis - len(shape) if shape else None
            return Scores(ScoreKind.LOGARITHMS if op == "LogSoftmax" else ScoreKind.PROBABILITIES, from_end)
        if "post_transform" in attributes and plain_attribute(attributes["post_transform"]) != "NONE":
            return Scores(ScoreKind.PROBABILITIES, -1)
        if op in ("Div", "Mul", "Sub", "Normalizer", "LpNormalization") and node.input[0] not in self.found:
            exponential = self._made_by(node.input[0], "Exp")
            total = self._made_by(node.input[-1], "ReduceSum", "ReduceLogSumExp", "ReduceLogSum")
            if (
                op == "Sub"
                and total
                and (total.op_type != "ReduceSum" or self._made_by(total.input[0], "Exp"))
            ):
                return Scores(ScoreKind.LOGARITHMS, self._reduced_axis(total))
            if exponential and len(node.input) == 1:
                return Scores(ScoreKind.PROBABILITIES)
            if exponential and total and self._made_by(total.input[0], "Exp"):
                return Scores(ScoreKind.PROBABILITIES, self._reduced_axis(total))
        if op == "Concat" and len(node.input) == 2:  # A classifier of two classes gives 1 - p beside p.
            for rest, share in (node.input, node.input[::-1]):
                if rest in self.found and (sub := self._made_by(rest, "Sub")) and sub.input[1] == share:
                    return Scores(ScoreKind.PROBABILITIES)
        source = self._types.get(node.input[0]) if node.input else None
        is_mask = op == "Cast" and source and source.dtype is not None and source.dtype.kind in "bi"
        return (
            Scores(ScoreKind.FRACTIONS)
            if op == "Sigmoid" or (is_mask and node.input[0] not in self.found)
            else None
        )

    def _passed_by(self, node: NodeProto) -> Scores | None:
        op = node.op_type
        operands = node.input[:1] if op in _KEEP_FIRST else node.input[op == "Where" :]
        kinds = {self.found[name].kind for name in operands if name in self.found}
        others = [name for name in operands if name and name not in self.found]
        if not kinds or not self._features.isdisjoint(others):
            return None
        carrier = next((name for name in operands if self._kind(name) not in (None, ScoreKind.FRACTIONS)), "")
        keeps = op in (*_KEEP_FIRST, *_KEEP_ALL) and all(self._is_factor(name, op) for name in others)
        if not carrier:
            is_rest = op == "Sub" and node.input[1] in self.found
            return Scores(ScoreKind.FRACTIONS) if is_rest or (keeps and op not in _LAYERS) else None
        axis = self._follow_axis(node, carrier)
        total = self._made_by(node.input[1], "ReduceSum") if op == "Div" else None
        if total and total.input[0] == carrier:
            return Scores(ScoreKind.PROBABILITIES, axis)
        if op == "Log":
            return Scores(ScoreKind.LOGARITHMS, axis)
        if ScoreKind.LOGARITHMS in kinds:
            kind = ScoreKind.PROBABILITIES if op == "Exp" else ScoreKind.LOGARITHMS
            return Scores(kind, axis) if op == "Exp" or (keeps and op not in _LAYERS) else None
        if keeps:
            return Scores(ScoreKind.UNCLEAR if ScoreKind.UNCLEAR in kinds else ScoreKind.PROBABILITIES, axis)
        return None if op in _LAYERS or op.endswith("Normalization") else Scores(ScoreKind.UNCLEAR, axis)

    def _is_factor(self, name: str, op: str) -> bool:
        """Whether this is a stored number of at least 0, or a matrix that regroups the classes."""
        if name not in self._stored:
            return False
        x = numpy_helper.to_array(self._stored[name])
        if op in _LAYERS:
            return bool(x.ndim == 2 and x.min(initial=0) >= 0 and (abs(x.sum(-1) - 1) < 1e-5).all())
        return bool(x.size == 1 and x.min() >= 0)

    def _follow_axis(self, node: NodeProto, source: str) -> int | None:
        axis, before, after = self.found[source].axis, self._shape(source), self._shape(node.output[0])
        if axis is None or (node.op_type not in _MOVES and len(before) == len(after)):
            return axis
        if not before or not after:
            return None
        if node.op_type == "Transpose":
            order = next((list(entry.ints) for entry in node.attribute), range(len(before))[::-1])
            return order.index(axis + len(before)) - len(before)
        if len(before) == len(after) and node.op_type not in ("Reshape", "Flatten"):
            return axis
        fitting = [index for index in range(-len(after), 0) if after[index] == before[axis]]
        if axis in fitting and after[axis:] == before[axis:]:
            return axis
        return fitting[0] if len(fitting) == 1 else None

    def _reduced_axis(self, node: NodeProto) -> int | None:
        axes = [axis for entry in node.attribute for axis in entry.ints]
        for name in self._stored.keys() & node.input[1:]:
            axes = numpy_helper.to_array(self._stored[name]).ravel().tolist()
        rank = len(self._shape(node.input[0]))
        return axes[0] % rank - rank if len(axes) == 1 and rank else None

    def _made_by(self, name: str, *op_types: str) -> NodeProto | None:
        """The node of such a type behind a value, perhaps reshaped, masked, inverted or kept off 0."""
        between = (*_RESHAPES, "Expand", "Cast", "Reciprocal", "Log", "Add", "Mul", "Clip", "Max")
        while (node := self._producers.get(name)) and node.op_type not in op_types:
            if node.op_type not in between:
                return None
            name = node.input[0]
        return node

    def _kind(self, name: str) -> ScoreKind | None:
        return self.found[name].kind if name in self.found else None

    def _shape(self, name: str) -> tuple[int | str | None, ...]:
        return (self._types[name].shape if name in self._types else None) or ()
