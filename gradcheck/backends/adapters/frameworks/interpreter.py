"""Running a model through a table of functions.

A row takes a node's inputs by position and its attributes by name. A node with an input or an attribute
that its row does not take, other than at its default, is unsupported.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from gradcheck.backends.adapters.common import with_variables
from gradcheck.backends.values import Values
from gradcheck.graph.upgrade import inline_functions
from gradcheck.oracle import Evaluator
from gradcheck.protos import (
    declaration,
    default_attributes,
    operator_of,
    opsets_of,
    output_names,
    plain_attribute,
    used_names,
)

Tensor = Any
Row = Callable[..., Any]
Table = dict[str, Row]
Ints = Sequence[int]

# A row gets the inputs of these names as Python numbers and lists, so no gradient flows through them.
_SETTINGS = frozenset(
    {
        *("axes", "axis", "block_shape", "class_weights", "ends", "fill", "hop", "image_shape", "k", "kept"),
        *("length", "lengths", "output_shape", "pads", "ratio", "repeats", "roi", "scales", "shape", "sizes"),
        *("split", "starts", "steps", "training_mode"),
    }
)
# They read no element, so they are worked out even for a value that varies.
_SHAPE_READERS = ("Shape", "Size")


def require(condition: object, use: str) -> None:
    """`use` is what the node does if the condition fails."""
    if not condition:
        raise NotImplementedError(f"no faithful counterpart for {use}")


def unary(function: Row) -> Row:
    return lambda x: function(x)


def binary(function: Row) -> Row:
    return lambda a, b: function(a, b)


class Interpreted:
    """A model as a function of the values in `wrt`, as a framework's tensors.

    Whatever does not depend on those is not under test, and is worked out beforehand by gradcheck.
    """

    def __init__(
        self, model: onnx.ModelProto, inputs: Values, wrt: Sequence[str], table: Table, convert: Row
    ) -> None:
        self._model, given = with_variables(
            inline_functions(model) if model.functions else model, inputs, wrt
        )
        self._wrt, self._table, self._convert = list(wrt), table, convert
        self._opset = opsets_of(self._model).get("", 0)
        self._fixed = {it.name: numpy_helper.to_array(it) for it in self._model.graph.initializer}
        self._fixed |= {name: value for name, value in given.items() if name not in wrt}
        self.variables = [given[name] for name in wrt]

    def __call__(self, *variables: Tensor, trial: bool = False) -> dict[str, Tensor]:
        """The outputs. In a `trial`, which asks for no derivative, any exception means a missing function."""
        values = dict(zip(self._wrt, variables, strict=True))
        for node in self._model.graph.node:
            reads = [name for name in used_names(node) if name]
            if operator_of(node) in _SHAPE_READERS or values.keys().isdisjoint(reads):
                self._fold(node, reads, values)
                continue
            try:
                values |= self._apply(node, values)
            except Exception as error:
                if not trial:
                    raise
                raise NotImplementedError(f"{operator_of(node)}: {error}") from error
        names = output_names(self._model)
        return {name: values[name] if name in values else self._convert(self._fixed[name]) for name in names}

    def _fold(self, node: onnx.NodeProto, reads: list[str], values: Values) -> None:
        outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        if all(it.name in self._fixed for it in outputs):
            return
        feeds = {x: np.zeros(values[x].shape, "f4") if x in values else self._fixed[x] for x in reads}
        if not all(isinstance(it, np.ndarray) for it in feeds.values()):
            raise NotImplementedError(f"{operator_of(node)}: the table has tensors only")
        graph = helper.make_graph([node], "node", [declaration(*it) for it in feeds.items()], outputs)
        alone = helper.make_model(graph, opset_imports=self._model.opset_import)
        try:
            self._fixed |= Evaluator(alone, rounded=True).run(feeds)
        except Exception as error:
            raise NotImplementedError(f"its constants cannot be worked out: {error}") from error

    def _apply(self, node: onnx.NodeProto, values: Values) -> Values:
        require(operator_of(node) in self._table, "this operator")
        row = self._table[operator_of(node)]
        parameters = inspect.signature(row).parameters
        names = list(node.input)
        while names and not names[-1]:
            names.pop()
        arguments = []
        for name, parameter in zip(names, [*parameters, *[""] * len(names)], strict=False):
            if parameter in _SETTINGS and parameters[parameter].kind != inspect.Parameter.KEYWORD_ONLY:
                require(name not in values, f"a derivative by the input {name!r}")
                arguments.append(self._fixed[name].tolist() if name else None)
            else:
                arguments.append(values[name] if name in values else self._tensor(name))
        defaults = default_attributes(node.op_type, self._opset)
        attributes = {**defaults, **{it.name: plain_attribute(it) for it in node.attribute}}
        if not any(it.kind == it.VAR_KEYWORD for it in parameters.values()):
            for name in sorted(attributes.keys() - parameters.keys()):
                require(attributes.pop(name) == defaults.get(name), f"the attribute {name}")
        facts = {"opset": self._opset, "outputs": len(node.output), "varies": [x in values for x in names]}
        attributes |= {key: it for key, it in facts.items() if key in parameters}
        try:
            inspect.signature(row).bind(*arguments, **attributes)
        except TypeError:
            require(False, f"this form, with {len(arguments)} inputs at opset {self._opset}")
        results = row(*arguments, **attributes)
        results = results if isinstance(results, tuple | list) else [results]
        require(not any(node.output[len(results) :]), f"output number {len(results) + 1}")
        return {name: value for name, value in zip(node.output, results, strict=False) if name}

    def _tensor(self, name: str) -> Tensor:
        return self._convert(self._fixed[name]) if name else None
