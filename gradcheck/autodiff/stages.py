"""Lowering a model together with its `training_info`, whose graphs share its values and its opsets."""

from collections.abc import Callable

from onnx import GraphProto, ModelProto, helper

from gradcheck.graph import all_names, opsets_of
from gradcheck.graph.editing import replace_nodes
from gradcheck.graph.training_info import check_training_info, combined, with_graph
from gradcheck.protos import claim, copy_except, copy_of, free_initializers, rename, upstream


def lower_stages(model: ModelProto, lower_graph: Callable[[ModelProto], ModelProto]) -> ModelProto:
    """Join all the graphs, lower them as one, and deal the nodes out again."""
    check_training_info(model)
    algorithms, disguises = _with_distinct_names(model)
    whole = combined(model, algorithms)
    _free_variables(whole, model, disguises)
    lowered = lower_graph(whole)
    nodes, opsets = lowered.graph.node, opsets_of(lowered)

    result = copy_except(lowered, "graph", "opset_import")
    result.graph.CopyFrom(copy_except(model.graph, "node", "value_info"))
    inference = upstream(nodes, _computed(model.graph))
    result.graph.node.extend(node for node in nodes if not inference.isdisjoint(node.output))
    result.graph.value_info.extend(it for it in lowered.graph.value_info if it.name in inference)
    shared = _computed(result.graph)
    for source, algorithm, disguise in zip(model.training_info, algorithms, disguises, strict=True):
        own = upstream(nodes, _computed(algorithm)) - shared
        replace_nodes(algorithm, (node for node in nodes if not own.isdisjoint(node.output)))
        del algorithm.value_info[:]
        algorithm.value_info.extend(it for it in lowered.graph.value_info if it.name in own)
        rename(algorithm, {new: old for old, new in disguise.items()})
        info = result.training_info.add(
            initialization_binding=source.initialization_binding, update_binding=source.update_binding
        )
        if source.HasField("algorithm"):
            info.algorithm.CopyFrom(algorithm)
        if source.initialization.output:
            start = lower_graph(with_graph(model, source.initialization))
            info.initialization.CopyFrom(start.graph)
            opsets = opsets_of(start) | opsets
    result.opset_import.extend(helper.make_opsetid(*entry) for entry in opsets.items())
    return result


def _computed(graph: GraphProto) -> set[str]:
    return {name for node in graph.node for name in node.output if name}


def _with_distinct_names(model: ModelProto) -> tuple[list[GraphProto], list[dict[str, str]]]:
    """Copies of the algorithm graphs of which no two define one name, and what each had to rename."""
    outer = all_names(model.graph)
    defined = [all_names(info.algorithm) - outer - {""} for info in model.training_info]
    taken, earlier = outer.union(*defined), set[str]()
    algorithms, disguises = [], []
    for info, names in zip(model.training_info, defined, strict=True):
        disguises.append({name: claim(name, taken) for name in sorted(names & earlier)})
        algorithms.append(copy_of(info.algorithm))
        rename(algorithms[-1], disguises[-1])
        earlier |= names
    return algorithms, disguises


def _free_variables(whole: ModelProto, model: ModelProto, disguises: list[dict[str, str]]) -> None:
    """Make inputs of the initializers that are assigned to, or the step count would fold into a constant."""
    bound = {
        disguise.get(entry.key, entry.key)
        for info, disguise in zip(model.training_info, disguises, strict=True)
        for entry in (*info.initialization_binding, *info.update_binding)
    }
    free_initializers(whole.graph, bound)
