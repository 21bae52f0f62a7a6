"""Questions about ONNX protos, and small edits to them.

Workers in other interpreters import this module. So it needs only what a worker has:
Python 3.10, onnx 1.15 and `gradcheck.errors`.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, TypeVar

import onnx
from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto, helper

from gradcheck.errors import InputError

_T = TypeVar("_T")
_Proto = TypeVar("_Proto", ModelProto, GraphProto, NodeProto)

TRAINING_DOMAIN = "ai.onnx.preview.training"
ML_DOMAIN = "ai.onnx.ml"
RUNTIME_DOMAIN = "com.microsoft"
LAYOUT_DOMAINS = ("com.microsoft.nchwc", "com.ms.internal.nhwc")
"""Those of the operators that onnxruntime writes for the processor on which it optimises a model."""

FLOAT_CODES = {
    "float32": TensorProto.FLOAT,
    "float64": TensorProto.DOUBLE,
    "float16": TensorProto.FLOAT16,
    "bfloat16": TensorProto.BFLOAT16,
}
"""The types that can carry a gradient. A cast to an 8-bit or 4-bit float is quantisation, not rounding."""
FLOATS = frozenset(map(helper.tensor_dtype_to_np_dtype, FLOAT_CODES.values()))
"""The same as dtypes. An onnx older than 1.19 has none for bfloat16."""

# Shape inference reads the values of shapes, axes, pads and split sizes, which are never longer than this.
SMALL_TENSOR = 1024

# From this IR version on, an initializer need not be listed as an input (ONNX IR specification).
FREE_INITIALIZERS_IR = 4

SHORTCUT = "gradcheck_shortcut"
"""The name of an If's first branch, if a rule wrote it only to compute faster what the other one does."""


@dataclass(frozen=True)
class GradientGraph:
    """A model that also computes gradients."""

    model: ModelProto
    cotangents: Mapping[str, str]
    """The input that takes each output's cotangent."""
    gradients: Mapping[str, str]
    """The output that holds each value's gradient."""


def is_float(elem_type: int) -> bool:
    """Whether values of this element type can carry a gradient."""
    return elem_type in FLOAT_CODES.values()


def canonical_domain(domain: str) -> str:
    """The default domain has two spellings; this is the empty one."""
    return "" if domain == "ai.onnx" else domain


def opsets_of(model: ModelProto | FunctionProto) -> dict[str, int]:
    """The imported version of each domain."""
    return {canonical_domain(entry.domain): entry.version for entry in model.opset_import}


@cache
def find_schema(name: str, opset: int, domain: str = "") -> onnx.defs.OpSchema | None:
    """The definition of an operator that is in force at an opset, if onnx knows one."""
    try:
        return onnx.defs.get_schema(name, opset, canonical_domain(domain))
    except onnx.defs.SchemaError:
        return None


@cache
def default_attributes(name: str, opset: int, domain: str = "") -> Mapping[str, Any]:
    """The plain values of an operator's attributes that have a default."""
    declared = schema.attributes.values() if (schema := find_schema(name, opset, domain)) else ()
    return {
        attribute.name: plain_attribute(attribute.default_value)
        for attribute in declared
        if attribute.default_value.type
    }


def has_body(schema: Any) -> bool:
    """Whether an operator's schema defines it as a function."""
    return schema.has_function or schema.has_context_dependent_function


def plain_attribute(attribute: onnx.AttributeProto) -> Any:
    """An attribute as a Python value, with text as `str`."""
    if attribute.type == attribute.STRING:
        return attribute.s.decode(errors="surrogateescape")
    if attribute.type == attribute.STRINGS:
        return [text.decode(errors="surrogateescape") for text in attribute.strings]
    return helper.get_attribute_value(attribute)


def allowed_types(schema: onnx.defs.OpSchema, formal: onnx.defs.OpSchema.FormalParameter) -> set[str]:
    """What an input or output may be, such as "tensor(float)". In onnx 1.20, `formal.types` raises."""
    for constraint in schema.type_constraints:
        if constraint.type_param_str == formal.type_str:
            return set(constraint.allowed_type_strs)
    return {formal.type_str}


def required_inputs(model: ModelProto) -> list[str]:
    """The names of the inputs that have no initializer."""
    given = initializer_names(model.graph)
    return [value.name for value in model.graph.input if value.name not in given]


def output_names(model: ModelProto) -> list[str]:
    return [value.name for value in model.graph.output]


def initializer_names(graph: GraphProto) -> set[str]:
    """The names of the dense and the sparse initializers."""
    return {t.name for t in graph.initializer} | {t.values.name for t in graph.sparse_initializer}


def initializer_types(graph: GraphProto) -> dict[str, onnx.TypeProto]:
    """Those of the dense ones."""
    return {t.name: helper.make_tensor_type_proto(t.data_type, t.dims) for t in graph.initializer}


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    """The graphs among a node's attributes."""
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        elif attribute.type == onnx.AttributeProto.GRAPHS:
            yield from attribute.graphs


def all_graphs(graph: GraphProto) -> Iterator[GraphProto]:
    """A graph and every graph nested in it. The caller may rewrite each as it is yielded."""
    pending = [graph]
    while pending:
        graph = pending.pop()
        yield graph
        pending.extend(inner for node in graph.node if node.attribute for inner in subgraphs(node))


def all_nodes(*bodies: GraphProto | FunctionProto) -> Iterator[NodeProto]:
    """Every node, each followed by those inside its subgraphs."""
    for body in bodies:
        for node in body.node:
            yield node
            yield from all_nodes(*subgraphs(node))


def all_names(graph: GraphProto) -> set[str]:
    """Every value name that a graph or its subgraphs define."""
    return {name for inner in all_graphs(graph) for name in _defined_names(inner)}


def used_names(node: NodeProto) -> list[str]:
    """The values that a node reads: its inputs, and those that its subgraphs capture."""
    names = [name for name in node.input if name]
    for graph in subgraphs(node):
        own = _defined_names(graph)
        names += [name for inner in graph.node for name in used_names(inner) if name not in own]
        names += [value.name for value in graph.output if value.name not in own]
    return names


def _defined_names(graph: GraphProto) -> set[str]:
    names = initializer_names(graph) | {value.name for value in graph.input}
    return names.union(name for node in graph.node for name in node.output)


def operator_of(node: NodeProto) -> str:
    """The operator's name, behind its domain unless that is the default one."""
    return f"{node.domain}.{node.op_type}" if canonical_domain(node.domain) else node.op_type


def describe(node: NodeProto) -> str:
    """A node as a message names it."""
    if node.name:
        return f"{operator_of(node)} node {node.name!r}"
    return f"{operator_of(node)} that computes {next(filter(None, node.output), '')!r}"


def is_unofficial(node: NodeProto, opset: int) -> bool:
    """Whether this is a normalisation that onnxruntime has in the default domain, and this opset has not."""
    names = ("LayerNormalization", "SimplifiedLayerNormalization")
    return (
        node.op_type in names and not canonical_domain(node.domain) and not find_schema(node.op_type, opset)
    )


def scores_behind_maps(graph: GraphProto) -> dict[str, str]:
    """For each value that a ZipMap makes, and each copy of one, the tensor of scores that it holds."""
    found: dict[str, str] = {}
    for node in graph.node:
        if (node.op_type == "ZipMap" and node.domain == ML_DOMAIN) or (
            node.op_type == "Identity" and node.input[0] in found
        ):
            found[node.output[0]] = found.get(node.input[0], node.input[0])
    return found


def is_gradient(node: NodeProto) -> bool:
    return node.op_type == "Gradient" and node.domain == TRAINING_DOMAIN


def make_gradient(xs: list[str], zs: list[str], y: str, outputs: list[str], name: str = "") -> NodeProto:
    """A Gradient node whose inputs are the values that it names."""
    return helper.make_node(
        "Gradient", xs + zs, outputs, name, None, TRAINING_DOMAIN, xs=xs, zs=zs or None, y=y
    )


def named_by(gradient: NodeProto, *keys: str) -> list[str]:
    """The values in some of a Gradient node's attributes `xs`, `zs` and `y`."""
    found = (attribute for key in keys for attribute in gradient.attribute if attribute.name == key)
    return [name.decode() for attribute in found for name in (*attribute.strings, attribute.s) if name]


def reads(node: NodeProto) -> list[str]:
    """Every value that a node needs, those that a Gradient names in its attributes included."""
    return used_names(node) + (named_by(node, "xs", "zs", "y") if is_gradient(node) else [])


def upstream(nodes: Sequence[NodeProto], names: Iterable[str], stop: Collection[str] = ()) -> set[str]:
    """`names` and all that they are computed from, looking no further than the values in `stop`."""
    return trace(producers_of(nodes), names, stop)


def producers_of(nodes: Iterable[NodeProto]) -> dict[str, NodeProto]:
    return {name: node for node in nodes for name in node.output if name}


def trace(producers: Mapping[str, NodeProto], names: Iterable[str], stop: Collection[str] = ()) -> set[str]:
    """`upstream`, for many questions about one graph."""
    found, pending = set(), list(names)
    while pending:
        if (name := pending.pop()) not in found:
            found.add(name)
            if name in producers and name not in stop:
                pending += reads(producers[name])
    return found


def in_order(
    items: Sequence[_T], sources: Callable[[_T], Iterable[_T]], cycle: Callable[[_T], str]
) -> list[_T]:
    """The items with each after its `sources`, and otherwise in the order given. They must be hashable.

    `cycle` words the error for an item that depends on itself.
    """
    order: dict[_T, None] = {}
    entered: set[_T] = set()
    pending = list(reversed(items))
    while pending:
        item = pending[-1]
        if not (waits_for := [source for source in sources(item) if source not in order]):
            order[pending.pop()] = None
        elif item in entered:
            raise InputError(cycle(item))
        else:
            entered.add(item)
            pending += waits_for
    return list(order)


def rename(graph: GraphProto, names: Mapping[str, str]) -> None:
    """Give values new names wherever they occur, in place. The new names must be free."""
    for inner in all_graphs(graph):
        sparse = (tensor.values for tensor in inner.sparse_initializer)
        for entry in (*inner.input, *inner.output, *inner.value_info, *inner.initializer, *sparse):
            entry.name = names.get(entry.name, entry.name)
        for node in inner.node:
            node.input[:] = [names.get(name, name) for name in node.input]
            node.output[:] = [names.get(name, name) for name in node.output]
            if is_gradient(node):
                for attribute in node.attribute:
                    attribute.strings[:] = [
                        names.get(name.decode(), name.decode()).encode() for name in attribute.strings
                    ]
                    if attribute.s:
                        attribute.s = names.get(attribute.s.decode(), attribute.s.decode()).encode()


def claim(wish: str, taken: set[str]) -> str:
    """`wish`, with a number appended if it is in `taken`. The result is added to `taken`."""
    name, count = wish, 1
    while name in taken:
        count += 1
        name = f"{wish}{count}"
    taken.add(name)
    return name


def namer(graph: GraphProto) -> Callable[[str], str]:
    """`claim`, for names that no value and no node of the graph has."""
    mentioned = (name for node in all_nodes(graph) for name in (node.name, *node.input))
    return partial(claim, taken=all_names(graph).union(mentioned))


def copy_of(proto: _Proto) -> _Proto:
    copy = type(proto)()
    copy.CopyFrom(proto)
    return copy


def copy_except(proto: _Proto, *fields: str) -> _Proto:
    """A copy that leaves out some fields, and does not pay for them."""
    return type(proto)(
        **{field.name: value for field, value in proto.ListFields() if field.name not in fields}
    )


def discard(field: Any, unwanted: Callable[[Any], bool]) -> None:
    """Delete some entries of a repeated field, without copying the others."""
    for index in reversed(range(len(field))):
        if unwanted(field[index]):
            del field[index]


def remove_attribute(node: NodeProto, name: str) -> None:
    discard(node.attribute, lambda attribute: attribute.name == name)


def declaration(name: str, array: Any) -> onnx.ValueInfoProto:
    """An input or output of this array's dtype and shape."""
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)


def free_initializers(graph: GraphProto, names: Collection[str]) -> None:
    """Turn the named initializers into required inputs, in place."""
    listed = {value.name for value in graph.input}
    for tensor in graph.initializer:
        if tensor.name in names and tensor.name not in listed:
            graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    discard(graph.initializer, lambda tensor: tensor.name in names)


def is_normalization(node: NodeProto) -> bool:
    return node.op_type == "BatchNormalization" and not canonical_domain(node.domain)


def uses_batch_statistics(node: NodeProto) -> bool:
    """Whether this is a BatchNormalization in training mode. Before opset 14, further outputs said so."""
    return is_normalization(node) and (
        any(node.output[1:])
        or any(attribute.name == "training_mode" and attribute.i for attribute in node.attribute)
    )
