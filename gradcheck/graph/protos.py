"""Small questions about ONNX protos, and the weightless copy on which analyses run."""

import heapq
import math
from collections.abc import Iterable, Iterator
from functools import cache
from typing import TypeVar

import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto

from gradcheck.errors import InputError

_Proto = TypeVar("_Proto", ModelProto, GraphProto)

FLOAT_TYPES = frozenset({TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE})

# Shape inference reads the values of shapes, axes, pads and split sizes, which are never longer than this.
SMALL_TENSOR = 1024

# From this IR version on, an initializer need not be listed as an input (ONNX IR specification).
FREE_INITIALIZERS_IR = 4


def is_float(elem_type: int) -> bool:
    """Whether values of this element type can carry a gradient."""
    return elem_type in FLOAT_TYPES


def canonical_domain(domain: str) -> str:
    """The default domain has two spellings; this is the empty one."""
    return "" if domain == "ai.onnx" else domain


def opsets_of(model: ModelProto | onnx.FunctionProto) -> dict[str, int]:
    """The imported version of each domain."""
    return {canonical_domain(entry.domain): entry.version for entry in model.opset_import}


@cache
def find_schema(name: str, opset: int, domain: str = "") -> onnx.defs.OpSchema | None:
    """The definition of an operator that is in force at an opset, if onnx knows one."""
    try:
        return onnx.defs.get_schema(name, opset, canonical_domain(domain))
    except onnx.defs.SchemaError:
        return None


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


def initializer_names(graph: GraphProto) -> set[str]:
    """The names of the dense and the sparse initializers."""
    return {t.name for t in graph.initializer} | {t.values.name for t in graph.sparse_initializer}


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    """The graphs among a node's attributes."""
    for attribute in node.attribute:
        if attribute.type == onnx.AttributeProto.GRAPH:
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


def sort_nodes(graph: GraphProto) -> None:
    """Put the nodes in topological order, in place, moving as few as possible."""
    nodes = list(graph.node)
    producer = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    waits = [{producer[name] for name in used_names(node) if name in producer} for node in nodes]
    consumers: list[list[int]] = [[] for _ in nodes]
    for index, sources in enumerate(waits):
        for source in sources:
            consumers[source].append(index)
    ready = [index for index, sources in enumerate(waits) if not sources]
    order = []
    while ready:
        order.append(done := heapq.heappop(ready))
        for index in consumers[done]:
            waits[index].remove(done)
            if not waits[index]:
                heapq.heappush(ready, index)
    if len(order) < len(nodes):
        index, seen = next(i for i, sources in enumerate(waits) if sources), set()
        while index not in seen:
            seen.add(index)
            index = min(waits[index])
        node = nodes[index]
        raise InputError(f"the graph has a cycle through the {node.op_type} that computes {node.output[0]!r}")
    if order != list(range(len(nodes))):
        replace_nodes(graph, [nodes[index] for index in order])


def replace_nodes(graph: GraphProto, nodes: Iterable[NodeProto]) -> None:
    """Give a graph a new list of nodes, which may include its present ones."""
    holder = GraphProto(node=nodes)
    del graph.node[:]
    graph.node.extend(holder.node)


def without_weights(model: ModelProto) -> ModelProto:
    """A copy in which each large initializer is an input.

    onnx's checker, inference, inliner and converter serialise the model they are given. On this copy that
    takes no time, and works past protobuf's 2 GB limit.
    """
    source = model.graph
    light = ModelProto(
        ir_version=model.ir_version, opset_import=model.opset_import, functions=model.functions
    )
    graph = light.graph
    graph.name = source.name or "graph"
    for field in ("node", "input", "output", "value_info", "sparse_initializer"):
        getattr(graph, field).extend(getattr(source, field))
    listed = {value.name for value in source.input}
    for tensor in source.initializer:
        small = math.prod(tensor.dims) <= SMALL_TENSOR and tensor.data_location != TensorProto.EXTERNAL
        if small:
            graph.initializer.append(tensor)
        if tensor.name not in listed and (not small or model.ir_version < FREE_INITIALIZERS_IR):
            graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    return light


def copy_except(proto: _Proto, *fields: str) -> _Proto:
    """A copy that leaves out some fields, and does not pay for them."""
    return type(proto)(
        **{field.name: value for field, value in proto.ListFields() if field.name not in fields}
    )
