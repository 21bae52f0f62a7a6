"""Replacing the operators of `ai.onnx.preview.training` with standard ones."""

from collections.abc import Callable, Sequence

from onnx import GraphProto, ModelProto, helper

from gradcheck.autodiff.editable import EditableModel
from gradcheck.autodiff.gradients import seed_of_sum
from gradcheck.autodiff.idioms import with_whole_layers
from gradcheck.errors import InputError
from gradcheck.graph import (
    ModelSource,
    Node,
    Value,
    all_names,
    check_training_info,
    combined,
    live_nodes,
    load_model,
    opsets_of,
    replace_nodes,
    same_shape,
    with_graph,
)
from gradcheck.protos import (
    TRAINING_DOMAIN,
    all_nodes,
    claim,
    copy_except,
    copy_of,
    discard,
    free_initializers,
    in_order,
    rename,
    upstream,
)
from gradcheck.rules import Builder

# Operators of the training domain other than Gradient: each function returns one value per output.
Lowering = Callable[[Builder, Node], Sequence[Value | None]]
LOWERINGS: dict[str, Lowering] = {}


STRAIGHT_THROUGH_KEY = "gradcheck.straight_through"
"""The metadata entry by which a model asks for straight-through estimates from its Gradient nodes."""


def passes_straight_through(model: ModelProto) -> bool:
    return any(entry.key == STRAIGHT_THROUGH_KEY for entry in model.metadata_props)


def lower(model: ModelSource) -> ModelProto:
    """The model with standard operators in place of each Gradient and optimizer node.

    Those in its `training_info` are replaced too.
    """
    model = load_model(model)
    stages = (graph for info in model.training_info for graph in (info.algorithm, info.initialization))
    if not any(node.domain == TRAINING_DOMAIN for node in all_nodes(model.graph, *stages, *model.functions)):
        result = copy_of(model)
        if any(entry.domain != TRAINING_DOMAIN for entry in model.opset_import):
            discard(result.opset_import, lambda entry: entry.domain == TRAINING_DOMAIN)
        return result
    return _lower_stages(model) if model.training_info else _lower_graph(model)


def _lower_graph(model: ModelProto) -> ModelProto:
    editable = EditableModel(model, passes_straight_through(model))
    editable.builder.nodes.clear()
    _emit(editable.builder, editable.nodes, editable.values)
    editable.builder.opsets.pop(TRAINING_DOMAIN, None)
    return editable.write()


def _emit(b: Builder, nodes: Sequence[Node], scope: dict[str, Value]) -> None:
    """Emit `nodes` again, each training node as those that replace it. `scope` has what they may name."""
    for node in _scheduled(nodes, scope):
        if node.domain == TRAINING_DOMAIN:
            _replace(b, node, scope)
            continue
        for graph in node.graphs:
            with b.rewriting(graph) as inner:
                own = (*graph.inputs, *(y for source in inner for y in source.outputs))
                _emit(b, inner, scope | {v.name: v for v in own if v is not None and v.name})
            graph.nodes = live_nodes(graph.nodes, graph.outputs)
        b.nodes.append(node)


def _replace(b: Builder, node: Node, scope: dict[str, Value]) -> None:
    if node.op_type == "Gradient":
        results: Sequence[Value | None] = _gradient(b, node, scope)
    elif node.op_type in LOWERINGS:
        results = LOWERINGS[node.op_type](b, node)
    else:
        raise InputError(f"{TRAINING_DOMAIN}.{node.op_type} cannot be lowered")
    for output, result in zip(node.outputs, results, strict=False):
        if output is not None and result is not None:
            b.define(output, result)


def _gradient(b: Builder, node: Node, scope: dict[str, Value]) -> list[Value | None]:
    xs, zs, (y,) = (_named(node, key, scope) for key in ("xs", "zs", "y"))
    named = [*xs, *zs]
    if len(set(named)) < len(named):
        raise InputError("a Gradient node names one tensor twice in `xs` and `zs`")
    if len(node.inputs) != len(named) or None in node.inputs:
        raise InputError(
            f"a Gradient node names {len(named)} tensors in `xs` and `zs`, and needs an input for each"
        )
    if len(node.outputs) > len(xs):
        raise InputError(f"a Gradient node has {len(node.outputs)} outputs for the {len(xs)} tensors in `xs`")
    wrt = [x for x, output in zip(xs, node.outputs, strict=False) if output is not None]
    for value in (*wrt, y):
        if not value.is_float:
            raise InputError(f"a Gradient node names {value}, which holds {value.dtype} and has no gradient")
    nodes = live_nodes(b.visible_nodes(), [y], named)
    fed = {old: new for old, new in zip(named, node.inputs, strict=True) if new is not None}
    for old, new in fed.items():
        if old.type.dtype is not None and new.type.dtype is not None and old.dtype != new.dtype:
            raise InputError(f"a Gradient node feeds {new}, of {new.dtype}, for {old}, of {old.dtype}")
    values: dict[Value, Value] = {}
    if any(old is not new for old, new in fed.items()):  # The derivative is wanted at another point.
        values = {old: b.alias(new) for old, new in fed.items()}
        moved, affected = set(named), []
        for source in nodes:
            if not moved.isdisjoint(source.operands):
                moved.update(value for value in source.outputs if value is not None)
                affected.append(source)
        start = len(b.nodes)
        b.replay(affected, values, same_types=all(same_shape(*pair) for pair in fed.items()))
        nodes = b.nodes[start:]
    y = values.get(y, y)
    seed = seed_of_sum(b, y)
    variables = [values.get(x, x) for x in wrt]
    independent = {values.get(x, x) for x in named}
    gradients = b.backward(with_whole_layers(nodes, {y, *independent}), [(y, seed)], variables, independent)
    found = dict(zip(wrt, gradients, strict=True))
    return [None if x not in found else b.zeros_like(fed[x]) if found[x] is None else found[x] for x in xs]


def _named(node: Node, key: str, scope: dict[str, Value]) -> list[Value]:
    names = node.attrs.get(key, [])
    for name in (names := [names] if isinstance(names, str) else names):
        if name not in scope:
            raise InputError(f"a Gradient node's `{key}` names {name!r}, which is not a value of the model")
    return [scope[name] for name in names]


def _scheduled(nodes: Sequence[Node], scope: dict[str, Value]) -> list[Node]:
    """The nodes, with each Gradient after the tensors that it names. ONNX does not promise that order."""
    own = set(nodes)

    def sources(node: Node) -> list[Node]:
        reads = list(node.operands)
        if node.domain == TRAINING_DOMAIN and node.op_type == "Gradient":
            reads += [value for key in ("xs", "zs", "y") for value in _named(node, key, scope)]
        return [x.node for x in reads if x is not None and x.node in own]

    return in_order(nodes, sources, lambda _: "a Gradient node's `y` depends on that node's own outputs")


def _lower_stages(model: ModelProto) -> ModelProto:
    """The graphs of `training_info` share the model's values and opsets, so all are lowered as one."""
    check_training_info(model)
    algorithms, disguises = _with_distinct_names(model)
    whole = combined(model, algorithms)
    _free_variables(whole, model, disguises)
    lowered = _lower_graph(whole)
    nodes, opsets = lowered.graph.node, opsets_of(lowered)

    result = copy_except(lowered, "graph", "opset_import")
    result.graph.CopyFrom(copy_except(model.graph, "node", "value_info"))
    inference = upstream(nodes, _computed(model.graph))
    result.graph.node.extend(node for node in nodes if not inference.isdisjoint(node.output))
    result.graph.value_info.extend(value for value in lowered.graph.value_info if value.name in inference)
    shared = _computed(result.graph)
    for source, algorithm, disguise in zip(model.training_info, algorithms, disguises, strict=True):
        own = upstream(nodes, _computed(algorithm)) - shared
        replace_nodes(algorithm, (node for node in nodes if not own.isdisjoint(node.output)))
        del algorithm.value_info[:]
        algorithm.value_info.extend(value for value in lowered.graph.value_info if value.name in own)
        rename(algorithm, {new: old for old, new in disguise.items()})
        info = result.training_info.add(
            initialization_binding=source.initialization_binding, update_binding=source.update_binding
        )
        if source.HasField("algorithm"):
            info.algorithm.CopyFrom(algorithm)
        if source.initialization.output:
            start = _lower_graph(with_graph(model, source.initialization))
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
