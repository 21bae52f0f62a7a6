"""The tensors that a graph stores, as initializers or in Constant nodes."""

from collections.abc import Collection, Iterator

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, numpy_helper

from gradcheck.protos import all_graphs, claim, discard, rename, subgraphs


def stored_tensors(graph: GraphProto) -> Iterator[tuple[str, TensorProto]]:
    """Each with the name of its value, without those of subgraphs."""
    yield from ((tensor.name, tensor) for tensor in graph.initializer)
    yield from ((node.output[0], tensor) for node in graph.node if (tensor := _held_by(node)) is not None)


def _held_by(node: NodeProto) -> TensorProto | None:
    if node.op_type != "Constant":
        return None
    for attribute in node.attribute:
        if attribute.name == "value":
            return attribute.t
        if attribute.name in ("value_float", "value_floats"):
            value = attribute.f if attribute.name == "value_float" else attribute.floats
            return numpy_helper.from_array(np.array(value, np.float32))
    return None


def name_apart(graph: GraphProto, taken: set[str]) -> None:
    """Rename, in place, each tensor of a subgraph whose name another subgraph uses as well."""
    seen: set[str] = set()
    for inner in all_graphs(graph):
        if clashes := [name for name, _ in stored_tensors(inner) if name in seen]:
            rename(inner, {name: claim(name, taken) for name in clashes})
        seen.update(value.name for value in (*inner.input, *inner.initializer))
        seen.update(name for node in inner.node if not any(subgraphs(node)) for name in node.output)


def make_initializers(graph: GraphProto, names: Collection[str]) -> None:
    """Move these tensors, in place, from Constant nodes and subgraphs to the graph's initializers."""
    wanted = set(names) - {tensor.name for tensor in graph.initializer}
    for inner in list(all_graphs(graph)):
        for name, tensor in [entry for entry in stored_tensors(inner) if entry[0] in wanted]:
            graph.initializer.append(tensor)
            graph.initializer[-1].name = name
        discard(inner.node, lambda node: node.op_type == "Constant" and node.output[0] in wanted)
        if inner is not graph:
            discard(inner.initializer, lambda tensor: tensor.name in wanted)
