"""Cutting and renaming graphs as protos, `Gradient` nodes included: those name values in attributes."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from onnx import GraphProto, ModelProto, NodeProto, TypeProto, helper

from gradcheck.graph.protos import all_graphs, copy_except, used_names

TRAINING_DOMAIN = "ai.onnx.preview.training"

OWN_DOMAIN = "gradcheck"
"""The operators that mark where ranks meet. No backend is ever given them."""


def is_gradient(node: NodeProto) -> bool:
    return node.op_type == "Gradient" and node.domain == TRAINING_DOMAIN


def named_by(gradient: NodeProto, *keys: str) -> list[str]:
    """The values in some of a Gradient node's attributes `xs`, `zs` and `y`."""
    found = (it for key in keys for it in gradient.attribute if it.name == key)
    return [name.decode() for it in found for name in (*it.strings, it.s) if name]


def reads(node: NodeProto) -> list[str]:
    """Every value that a node needs."""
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
    graph.sparse_initializer.extend(it for it in source.sparse_initializer if it.values.name in kept)
    graph.value_info.extend(it for it in source.value_info if it.name in kept and it.name not in outputs)
    return result


def rename(graph: GraphProto, names: Mapping[str, str]) -> None:
    """Give values new names wherever they occur, in place. The new names must be free."""
    for inner in all_graphs(graph):
        sparse = (tensor.values for tensor in inner.sparse_initializer)
        for entry in (*inner.input, *inner.output, *inner.value_info, *inner.initializer, *sparse):
            entry.name = names.get(entry.name, entry.name)
        for node in inner.node:
            node.input[:] = [names.get(name, name) for name in node.input]
            node.output[:] = [names.get(name, name) for name in node.output]
            for it in node.attribute if is_gradient(node) else ():
                it.strings[:] = [names.get(name.decode(), name.decode()).encode() for name in it.strings]
                if it.s:
                    it.s = names.get(it.s.decode(), it.s.decode()).encode()


def claim(wish: str, taken: set[str]) -> str:
    """`wish`, with a number appended if it is in `taken`. The result is added to `taken`."""
    name, count = wish, 1
    while name in taken:
        count += 1
        name = f"{wish}{count}"
    taken.add(name)
    return name
