"""The two operators that behave differently in training: BatchNormalization and Dropout."""

from collections import Counter
from collections.abc import Iterable

from onnx import GraphProto, ModelProto, NodeProto, helper

from gradcheck.graph import all_graphs, all_names, replace_nodes, used_names
from gradcheck.protos import (
    all_nodes,
    claim,
    discard,
    is_normalization,
    remove_attribute,
    rename,
    required_inputs,
    upstream,
    uses_batch_statistics,
)

# BatchNormalization's inputs are X, scale, B, mean and variance. Its outputs are Y, mean and variance.
_STATISTICS = (3, 4)
# Dropout's inputs are data, ratio and training_mode.
_DROPOUT_MODE = 2


def running_statistics(model: ModelProto) -> dict[str, bool]:
    """The values that hold a running mean or variance, each with whether a node updates it."""
    nodes = list(all_nodes(model.graph))
    sources = _copies(nodes)
    return {
        sources.get(node.input[index], node.input[index]): uses_batch_statistics(node)
        for node in sorted(filter(is_normalization, nodes), key=uses_batch_statistics)
        for index in _STATISTICS
    }


def separate_statistics(graph: GraphProto, taken: set[str]) -> None:
    """Give each running statistic an initializer of its own, in place.

    Exporters merge equal tensors, and a new layer's variance equals its scale, as its mean does its bias.
    """
    tensors, sources = {tensor.name: tensor for tensor in graph.initializer}, _copies(graph.node)
    uses = Counter(name for node in graph.node for name in used_names(node))
    uses.update(value.name for value in graph.output)
    for node in list(filter(is_normalization, graph.node)):
        for index in _STATISTICS:
            name = node.input[index]
            source = tensors.get(sources.get(name, name))
            if source is None or (name in tensors and uses[name] == 1):
                continue
            own = graph.initializer.add()
            own.CopyFrom(source)
            own.name = node.input[index] = claim(f"{name}_running", taken)
            uses[name] -= 1


def statistics_updates(nodes: Iterable[NodeProto], taken: set[str]) -> dict[str, str]:
    """The new value of each statistic that these nodes update. Omitted outputs are added, in place."""
    updates = {}
    for node in filter(uses_batch_statistics, nodes):
        node.output.extend([""] * (3 - len(node.output)))
        for output, index in enumerate(_STATISTICS, start=1):
            node.output[output] = node.output[output] or claim(f"{node.input[index]}_new", taken)
            updates[node.input[index]] = node.output[output]
    return updates


def in_training_mode(graph: GraphProto, output: str, taken: set[str]) -> tuple[list[NodeProto], str]:
    """Nodes that compute `output` again with batch statistics throughout, and the name of their result."""
    needed, names, copies = upstream(graph.node, [output]), dict[str, str](), GraphProto()
    for node in graph.node:
        switched = is_normalization(node) and not uses_batch_statistics(node)
        if needed.isdisjoint(node.output) or not (switched or names.keys() & used_names(node)):
            continue
        names |= {name: claim(f"{name}_training", taken) for name in node.output if name}
        copy = copies.node.add()
        copy.CopyFrom(node)
        copy.name = node.name and f"{node.name}_training"
        if switched:
            remove_attribute(copy, "training_mode")
            copy.attribute.append(helper.make_attribute("training_mode", 1))
    rename(copies, names)
    return list(copies.node), names.get(output, output)


def switch_to_inference(model: ModelProto) -> None:
    """Make every BatchNormalization use its running statistics, in place, and turn Dropout off."""
    stop_dropout(model)
    for graph in all_graphs(model.graph):
        wanted = {name for node in graph.node for name in used_names(node)} | {v.name for v in graph.output}
        nodes = []
        for node in graph.node:
            nodes.append(node)
            if uses_batch_statistics(node):
                # The statistics no longer change, so whoever reads their new values gets the old ones.
                pairs = zip([*node.input[_STATISTICS[0] :]] * 2, node.output[1:], strict=False)
                nodes += [helper.make_node("Identity", [old], [new]) for old, new in pairs if new in wanted]
                del node.output[1:]
                remove_attribute(node, "training_mode")
        replace_nodes(graph, nodes)
        _drop_stale_types(graph)


def _drop_stale_types(graph: GraphProto) -> None:
    defined = all_names(graph)
    discard(graph.value_info, lambda value: value.name not in defined)


def stop_dropout(model: ModelProto) -> None:
    """Turn off every Dropout whose mode the caller does not feed, in place."""
    fed = set(required_inputs(model))
    for node in all_nodes(model.graph, *model.functions):
        if node.op_type == "Dropout" and not node.domain and fed.isdisjoint(node.input[_DROPOUT_MODE:]):
            del node.input[_DROPOUT_MODE:]


def _copies(nodes: Iterable[NodeProto]) -> dict[str, str]:
    """What each output of an Identity is a copy of."""
    sources: dict[str, str] = {}
    for node in nodes:
        if node.op_type == "Identity":
            sources[node.output[0]] = sources.get(node.input[0], node.input[0])
    return sources
