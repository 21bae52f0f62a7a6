"""Checking a batch before it can touch the weights."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto

from gradcheck.backends import Value
from gradcheck.errors import InputError
from gradcheck.graph import Type, is_float, required_inputs, value_types
from gradcheck.graph.convert import type_from_proto
from gradcheck.graph.training_info import tensor_type
from gradcheck.inputs.given import ShapeError, conform
from gradcheck.training.stages import Stage

_CLASSIFIERS = ("SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss")


class FeedValidator:
    """What the steps of a training model may be fed."""

    def __init__(self, model: ModelProto, steps: Sequence[Stage]) -> None:
        self._variables = {name for step in steps for name in step.variables}
        self.required: dict[str, Type] = {}
        self._labels: dict[str, tuple[int | None, int | None]] = {}
        for step in steps:
            needed = set(required_inputs(step.model)) - self._variables
            self.required |= {
                v.name: type_from_proto(v.type) for v in step.model.graph.input if v.name in needed
            }
            self._labels |= _labels(step.model, needed)
        graphs = [model.graph, *(info.algorithm for info in model.training_info)]
        settings = [t for graph in graphs[1:] for t in graph.initializer if is_float(t.data_type)]
        self._optional = {tensor.name: type_from_proto(tensor_type(tensor)) for tensor in settings}
        fixed = {t.name for graph in graphs for t in graph.initializer if not is_float(t.data_type)}
        declared = (value for graph in graphs for value in graph.input if value.name not in fixed)
        self._optional |= {value.name: type_from_proto(value.type) for value in declared}

    def check(self, feeds: Mapping[str, Any]) -> dict[str, Value]:
        """The feeds in the model's dtypes."""
        takes = f"A step takes: {', '.join(self.required) or 'nothing'}"
        if not isinstance(feeds, Mapping):
            raise InputError(f"the feeds must map names to arrays, not be a {type(feeds).__name__}. {takes}")
        for name in feeds:
            if name in self._variables:
                raise InputError(f"{name!r} cannot be fed: training updates it")
        try:
            checked = conform(feeds, self.required | self._optional, self.required)
        except ShapeError as error:
            if error.name not in self._labels:
                raise
            hint = " (see `class_axis`)" if len(self.required[error.name].shape or ()) > 1 else ""
            raise InputError(f"{error}; it holds one class index for each sample{hint}") from None
        if missing := [name for name in self.required if name not in feeds]:
            raise InputError(f"no value for {', '.join(map(repr, missing))}. {takes}")
        for name, (classes, ignored) in self._labels.items():
            _check_labels(name, checked[name], classes, ignored)
        lengths = [len(x) for name in self.required if isinstance(x := checked[name], np.ndarray) and x.ndim]
        if lengths and not any(lengths):
            raise InputError("the batch is empty")
        return checked


def _labels(model: ModelProto, fed: set[str]) -> dict[str, tuple[int | None, int | None]]:
    """The inputs that hold class indices, with the number of classes and the index to ignore."""
    nodes = [node for node in model.graph.node if node.op_type in _CLASSIFIERS and node.input[1] in fed]
    types, found = value_types(model) if nodes else {}, {}
    for node in nodes:
        shape = type_from_proto(types[node.input[0]]).shape if node.input[0] in types else None
        classes = shape[1] if shape and len(shape) > 1 else None
        ignored = next((it.i for it in node.attribute if it.name == "ignore_index"), None)
        found[node.input[1]] = classes if isinstance(classes, int) else None, ignored
    return found


def _check_labels(name: str, labels: NDArray[Any], classes: int | None, ignored: int | None) -> None:
    """Runtimes count a negative label from the end, and so train on the wrong class without a word."""
    wrong = labels[((labels < 0) | (labels >= (classes or np.inf))) & (labels != ignored)]
    if wrong.size:
        valid = f"from 0 to {classes - 1}" if classes else "from 0 up"
        raise InputError(f"{name!r} holds the label {wrong.flat[0]}, but the classes run {valid}")
