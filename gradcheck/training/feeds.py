"""Checking a batch before it can touch the weights."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto

from gradcheck.backends import RuntimeValue
from gradcheck.backends.values import to_value
from gradcheck.errors import InputError
from gradcheck.graph import Type, is_float, required_inputs, tensor_type, type_from_proto, value_types
from gradcheck.inputs import ShapeError, conform
from gradcheck.oracle import operators_that
from gradcheck.protos import producers_of
from gradcheck.training.losses import TARGET, assumed_classes, check_class_axis
from gradcheck.training.stages import Stage

_CLASSIFIERS = ("SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss")
# Operators whose output holds the same whole numbers as their first input.
_REARRANGING = operators_that("reshape") | {"Cast", "Transpose"}


class ElementError(InputError):
    """One element of an input cannot be trained on."""

    def __init__(self, name: str, index: Sequence[int], problem: str) -> None:
        super().__init__(name, index, problem)
        self.name, self.index, self.problem = name, list(index), problem

    def __str__(self) -> str:
        return f"{self.name}{self.index or ''} is {self.problem}"


class FeedValidator:
    """What the steps of a training model may be fed."""

    def __init__(self, model: ModelProto, steps: Sequence[Stage]) -> None:
        self._variables = {name for step in steps for name in step.variables}
        self.required: dict[str, Type] = {}
        self._labels: dict[str, tuple[int | None, int | None]] = {}
        self._table_sizes: dict[str, int] = {}
        self._assumed_classes = assumed_classes(model)
        for step in steps:
            needed = set(required_inputs(step.model)) - self._variables
            self.required |= {
                v.name: type_from_proto(v.type) for v in step.model.graph.input if v.name in needed
            }
            self._labels |= _labels(step.model, needed)
            self._table_sizes |= _table_sizes(step.model, needed)
        graphs = [model.graph, *(info.algorithm for info in model.training_info)]
        settings = [t for graph in graphs[1:] for t in graph.initializer if is_float(t.data_type)]
        self._optional = {tensor.name: type_from_proto(tensor_type(tensor)) for tensor in settings}
        fixed = {t.name for graph in graphs for t in graph.initializer if not is_float(t.data_type)}
        declared = (value for graph in graphs for value in graph.input if value.name not in fixed)
        self._optional |= {value.name: type_from_proto(value.type) for value in declared}

    def check(self, feeds: Mapping[str, Any]) -> dict[str, RuntimeValue]:
        """The feeds in the model's dtypes."""
        takes = f"A step takes: {', '.join(self.required) or 'nothing'}"
        if not isinstance(feeds, Mapping):
            raise InputError(f"the feeds must map names to arrays, not be a {type(feeds).__name__}. {takes}")
        for name in feeds:
            if name in self._variables:
                raise InputError(f"{name!r} cannot be fed: training updates it")
        types = self.required | self._optional
        feeds = {name: self._screened(name, value, types.get(name)) for name, value in feeds.items()}
        try:
            checked = conform(feeds, types, self.required)
        except ShapeError as error:
            if error.name in self._labels:
                hint = " (see `class_axis`)" if len(self.required[error.name].shape or ()) > 1 else ""
                error.args = (f"{error}; it holds one class index for each sample{hint}",)
            raise
        if missing := [name for name in self.required if name not in feeds]:
            raise InputError(f"no value for {', '.join(map(repr, missing))}. {takes}")
        check_class_axis(self._assumed_classes, checked)
        lengths = [len(x) for name in self.required if isinstance(x := checked[name], np.ndarray) and x.ndim]
        if lengths and not any(lengths):
            raise InputError("the batch is empty")
        return checked

    def _screened(self, name: str, value: Any, type_: Type | None) -> Any:
        """An array of numbers in its input's dtype, if each element will do. `conform` judges all else."""
        if type_ is None or type_.containers or type_.dtype is None or type_.dtype.kind == "O":
            return value
        try:
            given = np.asarray(to_value(value, copy=False))
        except (TypeError, ValueError, RuntimeError):
            return value
        if given.dtype.kind not in "biuf":
            return value
        with np.errstate(all="ignore"):
            array = given.astype(type_.dtype, copy=False)
        _refuse(name, given, np.isnan(given), "NaN")
        if array is not given:
            lost = array != given if array.dtype.kind in "biu" else np.isinf(array) & np.isfinite(given)
            _refuse(name, given, lost, f"{{}}, which does not fit its type {array.dtype}")
        if name in self._labels:
            _check_labels(name, array, *self._labels[name])
        if size := self._table_sizes.get(name):
            outside = (array < -size) | (array >= size)
            _refuse(name, array, outside, f"{{}}, but it indexes a table of {size} entries")
        return _with_rank(array, type_) if name == TARGET or name in self._labels else array


def _refuse(name: str, array: NDArray[Any], wrong: NDArray[np.bool_], problem: str) -> None:
    """Name the first element that is wrong. `{}` in `problem` stands for its value."""
    if wrong.any():
        index = np.unravel_index(wrong.argmax(), wrong.shape)
        raise ElementError(name, list(map(int, index)), problem.format(array[index]))


def _with_rank(targets: NDArray[Any], type_: Type) -> NDArray[Any]:
    """One target for each sample means the same in a column as in a vector."""
    if type_.shape is not None and targets.ndim == len(type_.shape) + 1 and targets.shape[-1] == 1:
        return targets[..., 0]
    if type_.shape and targets.ndim == len(type_.shape) - 1 and type_.shape[-1] == 1:
        return targets[..., None]
    return targets


def _labels(model: ModelProto, fed: set[str]) -> dict[str, tuple[int | None, int | None]]:
    """The inputs that hold class indices, with the number of classes and the index to ignore."""
    nodes = [node for node in model.graph.node if node.op_type in _CLASSIFIERS and node.input[1] in fed]
    types, found = value_types(model) if nodes else {}, {}
    for node in nodes:
        shape = type_from_proto(types[node.input[0]]).shape if node.input[0] in types else None
        classes = shape[1] if shape and len(shape) > 1 else None
        ignored = next(
            (attribute.i for attribute in node.attribute if attribute.name == "ignore_index"), None
        )
        found[node.input[1]] = classes if isinstance(classes, int) else None, ignored
    return found


def _check_labels(name: str, labels: NDArray[Any], classes: int | None, ignored: int | None) -> None:
    """Runtimes count a negative label from the end, and so train on the wrong class without a word."""
    wrong = ((labels < 0) | (labels >= (classes or np.inf))) & (labels != ignored)
    valid = f"from 0 to {classes - 1}" if classes else "from 0 up"
    _refuse(name, labels, wrong, f"the label {{}}, but the classes run {valid}")


def _table_sizes(model: ModelProto, fed: set[str]) -> dict[str, int]:
    """The inputs that pick from a table, as tokens do from an embedding, with the size of the smallest."""
    graph, found = model.graph, dict[str, int]()
    shapes = {value.name: type_from_proto(value.type).shape for value in graph.input}
    shapes |= {tensor.name: tuple(tensor.dims) for tensor in graph.initializer}
    producers = producers_of(graph.node)
    for node in graph.node:
        if node.op_type == "Gather" and (shape := shapes.get(node.input[0])):
            name = node.input[1]
            while name in producers and producers[name].op_type in _REARRANGING:
                name = producers[name].input[0]
            size = shape[next((attribute.i for attribute in node.attribute if attribute.name == "axis"), 0)]
            if name in fed and isinstance(size, int):
                found[name] = min(size, found.get(name, size))
    return found
