"""A model at a point, cut down to the nodes that an engine without ONNX has to run."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from gradcheck.backends.builtin import Scope
from gradcheck.backends.nested import Inner, unnest
from gradcheck.backends.signatures import as_setting, defaults_of, is_setting
from gradcheck.backends.values import RuntimeValues
from gradcheck.errors import InputError, UnsupportedError
from gradcheck.graph import in_newest_form
from gradcheck.oracle import KERNELS, Evaluator, apply_trait
from gradcheck.protos import (
    FLOATS,
    initializer_names,
    namer,
    operator_of,
    output_names,
    plain_attribute,
    required_inputs,
    upstream,
    used_names,
)

# They read no element, so they are worked out even for a value that varies.
_SHAPE_READERS = ("Shape", "Size")
_PLAIN_ATTRIBUTES = (int, float, str, list, type(None))


@dataclass(frozen=True)
class TableNode:
    op: str
    inputs: list[str]
    """An absent one is ""."""
    outputs: list[str]
    attributes: dict[str, Any]
    changed: list[str]
    """The attributes that are off their default."""
    settings: list[Any]
    """For each input: its numbers if it is a setting, else `None`."""


@dataclass(frozen=True)
class TableGraph:
    nodes: list[TableNode]
    inputs: RuntimeValues
    """The variables, and every constant that a node reads."""
    outputs: dict[str, np.dtype[Any]]
    """Those that the engine computes, with their types."""
    known: RuntimeValues
    """The other outputs, through which no gradient flows."""
    inner: Inner | None
    is_random: bool

    def completed(self, outputs: RuntimeValues) -> RuntimeValues:
        """An engine's outputs with the known ones. It may have its own type for indices."""
        indices = {
            name: y.astype(self.outputs[name])
            for name, y in outputs.items()
            if name in self.outputs and self.outputs[name].kind in "iu" and np.asarray(y).dtype.kind in "iu"
        }
        return outputs | indices | self.known


def normalised(model: onnx.ModelProto, feeds: RuntimeValues, wrt: Sequence[str], scope: Scope) -> TableGraph:
    """What depends on no variable is worked out. So is a whole number or a truth value that has no row.

    It raises `UnsupportedError` for a model that is beyond the `scope`.
    """
    model, inner = unnest(model)
    seeds = {name: feeds[name] for name in inner.cotangents.values()} if inner else {}
    variables = list(dict.fromkeys([*wrt, *(inner.gradients if inner else ())]))
    given = {*required_inputs(model), *initializer_names(model.graph), *seeds}
    if computed := [name for name in variables if name not in given]:
        raise UnsupportedError(f"it differentiates only by inputs and initializers, not by {computed[0]!r}")
    try:
        model = in_newest_form(model)
        wanted = upstream(model.graph.node, output_names(model)) - {""}
        protos = [node for node in model.graph.node if wanted.intersection(node.output)]
        names = {*wanted, *variables, *(name for node in protos for name in node.output if name)}
        fed = {name: value for name, value in feeds.items() if name not in seeds}
        values = Evaluator(model, rounded=True).run(fed, sorted(names - seeds.keys())) | seeds
    except (InputError, UnsupportedError) as error:
        raise UnsupportedError(
            f"gradcheck cannot bring the model into the form of a table: {error}"
        ) from None

    varying, drawn, fresh = set(variables), set[str](), namer(model.graph)
    nodes = []
    for proto in protos:
        if _is_the_engines(proto, values, varying, drawn, scope):
            node = _node(proto, values, varying, scope)
            node.outputs[:] = [name or fresh("unused") for name in node.outputs]
            nodes.append(node)
            varying.update(node.outputs)
            if drawn.intersection(node.inputs) or _draws(node, values):
                drawn.update(node.outputs)
    outputs = [
        name for name in output_names(model) if name in varying or (inner and name in inner.cotangents)
    ]
    if not (nodes := list(_needed(nodes, outputs))[::-1]):
        raise UnsupportedError("no gradient flows through any of its operators")

    made = {name for node in nodes for name in node.outputs}
    read = [*variables, *seeds, *(name for node in nodes for name in node.inputs if name), *outputs]
    _require_tensors({name: values[name] for name in (*read, *made) if name in values}, scope)
    dtypes = {name: values[name].dtype for name in outputs}
    dtypes |= {name: values[x].dtype for x, name in inner.gradients.items()} if inner else {}
    known = {name: values[name] for name in output_names(model) if name not in dtypes}
    inputs = {name: values[name] for name in read if name not in made}
    return TableGraph(nodes, inputs, dtypes, known, inner, bool(drawn))


def _is_the_engines(
    proto: onnx.NodeProto, values: RuntimeValues, varying: set[str], drawn: set[str], scope: Scope
) -> bool:
    reads = used_names(proto)
    if operator_of(proto) in _SHAPE_READERS or varying.isdisjoint(reads):
        return False
    results = (values[name] for name in proto.output if name)
    is_discrete = all(isinstance(value, np.ndarray) and value.dtype.kind in "iub" for value in results)
    return not is_discrete or scope.has(operator_of(proto)) or not drawn.isdisjoint(reads)


def _node(proto: onnx.NodeProto, values: RuntimeValues, varying: set[str], scope: Scope) -> TableNode:
    op, inputs = operator_of(proto), list(proto.input)
    if not scope.has(op):
        raise UnsupportedError(scope.lack_of(op))
    while inputs and not inputs[-1]:
        inputs.pop()
    settings = []
    for position, name in enumerate(inputs):
        if is_setting(op, position) and name in varying:
            raise UnsupportedError(f"{op} takes {name!r} as plain numbers, and it depends on a variable")
        settings.append(as_setting(op, position, values[name]) if name and is_setting(op, position) else None)
    defaults = defaults_of(op, [getattr(values.get(name), "shape", None) for name in inputs])
    given = {attribute.name: plain_attribute(attribute) for attribute in proto.attribute}
    if not all(isinstance(value, _PLAIN_ATTRIBUTES) for value in given.values()):
        raise UnsupportedError(f"{op} has a graph or a tensor as an attribute, which no row can take")
    changed = [name for name, value in given.items() if value not in ([], defaults.get(name))]
    attributes = defaults | {name: given[name] for name in changed}
    return TableNode(op, inputs, list(proto.output), attributes, changed, settings)


def _draws(node: TableNode, values: RuntimeValues) -> bool:
    domain, _, name = node.op.rpartition(".")
    kernel = KERNELS.get((domain, name))
    arguments = [values.get(name) for name in node.inputs]
    return bool(kernel and apply_trait(kernel.random, arguments, node.attributes))


def _needed(nodes: Sequence[TableNode], outputs: Collection[str]) -> Iterator[TableNode]:
    """Last first. A node is left over where only something that was worked out reads it."""
    wanted = set(outputs)
    for node in reversed(nodes):
        if wanted.intersection(node.outputs):
            wanted.update(node.inputs)
            yield node


def _require_tensors(values: RuntimeValues, scope: Scope) -> None:
    for name, value in values.items():
        if not isinstance(value, np.ndarray) or value.dtype.kind in "OSU":
            raise UnsupportedError(f"a row takes tensors of numbers only, and {name!r} is none")
        if value.dtype in FLOATS and not scope.takes(value.dtype.name):
            raise UnsupportedError(f"{value.dtype} is not among its dtypes")
