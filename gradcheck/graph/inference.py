"""The types and shapes of a whole model's values. `shapes.py` has the corrections to onnx's inference."""

from contextlib import suppress

import onnx
from onnx import GraphProto, ModelProto, NodeProto, TypeProto, helper

from gradcheck.errors import InputError
from gradcheck.graph.convert import declared_types, type_from_proto, type_to_proto
from gradcheck.graph.editing import replace_nodes, without_weights
from gradcheck.graph.shapes import CORRECTED, LIKE_FIRST_INPUT, corrected
from gradcheck.graph.values import Type
from gradcheck.protos import all_graphs, canonical_domain, copy_of, discard, plain_attribute, subgraphs

_ERRORS = (
    onnx.shape_inference.InferenceError,
    onnx.checker.ValidationError,
    ValueError,
    RuntimeError,
)

# Prefix of the values that exist only during inference.
_TEMPORARY = "stand-in:"

# Runtimes accept both: a value after an operator that has no inference, and the integer Constant nodes
# that exporters wrote before opset 9 allowed them.
_TOLERATED = ("expected to have type", "(op_type:Constant): output has unsupported type")


def value_types(model: ModelProto) -> dict[str, TypeProto]:
    """The type of every top-level value whose type is declared or can be inferred."""
    return declared_types(annotate(without_weights(model)).graph)


def annotate(light: ModelProto, *, strict: bool = False) -> ModelProto:
    """The model with inferred types on all its values. The argument, a weightless copy, is used up.

    Annotations go stale when a model's inputs are edited, and a stale size would become a wrong gradient.
    So they count only for values on which inference finds no rank.
    """
    graph = light.graph
    claims = {v.name: v.SerializeToString() for v in (*graph.value_info, *graph.output) if v.HasField("type")}
    del graph.value_info[:]
    for value in graph.output:
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")
    given = {value.name: value for value in graph.input}
    for value in graph.output:
        if value.name in given:
            value.type.CopyFrom(given[value.name].type)
    result = infer_types(light, strict=strict)
    found = (*result.graph.value_info, *result.graph.output)
    ranked = {value.name for value in found if value.type.tensor_type.HasField("shape")}
    needed = [onnx.ValueInfoProto.FromString(claim) for name, claim in claims.items() if name not in ranked]
    if not needed:
        return result
    outputs = {value.name: value for value in graph.output}
    for claim in needed:
        if claim.name in outputs:
            outputs[claim.name].CopyFrom(claim)
        elif claim.name not in given:
            graph.value_info.append(claim)
    return infer_types(light)


def infer_types(model: ModelProto, *, strict: bool = False) -> ModelProto:
    """onnx's inference, where an input of the right type stands in for each output that onnx gets wrong."""
    if not any(_is_suspect(node) for graph in all_graphs(model.graph) for node in graph.node):
        return _ask_onnx(model, strict)
    copy = copy_of(model)
    for graph in all_graphs(copy.graph):
        replace_nodes(graph, [new for node in graph.node for new in _detached(node)])
    # A correction changes what later nodes are given, so this goes on until none is left.
    with suppress(*_ERRORS):  # `_ask_onnx` reports them.
        while _correct(
            copy.graph, onnx.shape_inference.infer_shapes(copy, data_prop=True).graph, copy.graph, {}
        ):
            pass
    result = _ask_onnx(copy, strict)
    del result.graph.input[len(model.graph.input) :]
    _restore(result.graph, model.graph)
    return result


def _ask_onnx(model: ModelProto, strict: bool) -> ModelProto:
    try:
        return onnx.shape_inference.infer_shapes(model, strict, strict, data_prop=True)
    except _ERRORS:
        pass  # Propagating shape values rejects some valid models, so it does not get the last word.
    try:
        return onnx.shape_inference.infer_shapes(model, strict, strict)
    except _ERRORS as error:
        if strict and any(complaint in str(error) for complaint in _TOLERATED):
            return _ask_onnx(model, False)
        raise InputError(f"the model's types or shapes do not agree: {str(error).strip()}") from None


def _is_suspect(node: NodeProto) -> bool:
    if node.op_type in CORRECTED:
        given = {"", *(attr.name for attr in node.attribute if attr.i or attr.ints or attr.s)}
        return CORRECTED[node.op_type][0] in given and not canonical_domain(node.domain)
    return node.op_type in LIKE_FIRST_INPUT and not canonical_domain(node.domain)


def _detached(node: NodeProto) -> list[NodeProto]:
    """A suspect node, then for each output an Identity whose input can be exchanged."""
    if not _is_suspect(node):
        return [node]
    names = [name for name in node.output if name]
    node.output[:] = [name and _TEMPORARY + name for name in node.output]
    if node.op_type in LIKE_FIRST_INPUT:
        node = helper.make_node("Identity", node.input[:1], node.output)
    return [node, *(helper.make_node("Identity", [_TEMPORARY + name], [name]) for name in names)]


def _correct(graph: GraphProto, inferred: GraphProto, main: GraphProto, outer: dict[str, Type]) -> bool:
    """Give each output with a false type a stand-in among the main graph's inputs. True if any changed."""
    types = outer | {name: type_from_proto(type_) for name, type_ in declared_types(inferred).items()}
    changed = False
    for position, (node, twin) in enumerate(zip(graph.node, inferred.node, strict=True)):
        for inner, inner_twin in zip(subgraphs(node), subgraphs(twin), strict=True):
            changed |= _correct(inner, inner_twin, main, types)
        if not _is_suspect(node):
            continue
        attrs = {attr.name: plain_attribute(attr) for attr in node.attribute}
        inputs = [types.get(name, Type()).shape if name else () for name in node.input]
        outputs = [(index, name) for index, name in enumerate(node.output) if name]
        for (index, name), reader in zip(outputs, graph.node[position + 1 :], strict=False):
            found = types.get(name, Type())
            right = corrected(node.op_type, attrs, inputs, index, found)
            if reader.input[0] == name and right != found and found.dtype is not None:
                reader.input[0] = main.input.add(name=f"{name}:{len(main.input)}").name
            if reader.input[0] != name:
                stand_in = main.input[int(reader.input[0].rpartition(":")[2])].type
                changed |= stand_in != type_to_proto(right)
                stand_in.CopyFrom(type_to_proto(right))
    return changed


def _restore(graph: GraphProto, original: GraphProto) -> None:
    """Put the original nodes back, keeping the inferred types."""
    discard(graph.value_info, lambda value: value.name.startswith(_TEMPORARY))
    kept = [node for node in graph.node if not any(name.startswith(_TEMPORARY) for name in node.input)]
    for node, source in zip(kept, original.node, strict=True):
        if _is_suspect(source):
            node.CopyFrom(source)
        for inner, inner_source in zip(subgraphs(node), subgraphs(source), strict=True):
            _restore(inner, inner_source)
    replace_nodes(graph, kept)
