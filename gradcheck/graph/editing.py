"""Cutting and sorting graphs as protos, and the weightless copy on which analyses run."""

import math
from collections.abc import Iterable, Mapping

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, TypeProto, helper

from gradcheck.protos import (
    FREE_INITIALIZERS_IR,
    SMALL_TENSOR,
    copy_except,
    copy_of,
    in_order,
    scores_behind_maps,
    upstream,
    used_names,
)

OWN_DOMAIN = "gradcheck"
"""The operators that mark where ranks meet. No backend is ever given them."""


def extract(
    model: ModelProto, outputs: Mapping[str, TypeProto], inputs: Mapping[str, TypeProto] | None = None
) -> ModelProto:
    """The part of a model that computes `outputs`, with only the inputs that it needs.

    The initializers and computed values in `inputs` become required inputs.
    """
    source, cut = model.graph, inputs or {}
    needed = upstream(source.node, outputs, cut)
    kept = needed - cut.keys()
    result = copy_except(model, "graph", "training_info")
    graph = result.graph
    graph.name = source.name or "graph"
    graph.node.extend(node for node in source.node if not kept.isdisjoint(node.output))
    graph.input.extend(value for value in source.input if value.name in kept)
    graph.input.extend(helper.make_value_info(*entry) for entry in cut.items() if entry[0] in needed)
    graph.output.extend(helper.make_value_info(*entry) for entry in outputs.items())
    graph.initializer.extend(tensor for tensor in source.initializer if tensor.name in kept)
    graph.sparse_initializer.extend(
        sparse for sparse in source.sparse_initializer if sparse.values.name in kept
    )
    graph.value_info.extend(
        info for info in source.value_info if info.name in kept and info.name not in outputs
    )
    return result


def without_maps(model: ModelProto) -> ModelProto:
    """The model with the tensor of scores in place of each ZipMap's maps, under the same name."""
    if not (maps := scores_behind_maps(model.graph)):
        return model
    result = copy_of(model)
    for node in (node for node in result.graph.node if node.output[0] in maps):
        node.CopyFrom(helper.make_node("Identity", node.input, node.output))
    for value in (info for info in (*result.graph.output, *result.graph.value_info) if info.name in maps):
        value.type.CopyFrom(helper.make_tensor_type_proto(TensorProto.FLOAT, [None, None]))
    return result


def sort_nodes(graph: GraphProto) -> None:
    """Put the nodes in topological order, in place."""
    nodes = list(graph.node)
    producers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    order = in_order(
        range(len(nodes)),
        lambda index: [producers[name] for name in used_names(nodes[index]) if name in producers],
        lambda i: (
            f"the graph has a cycle through the {nodes[i].op_type} that computes {nodes[i].output[0]!r}"
        ),
    )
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
            graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    return light
