"""The types and shapes of a model's values."""

import onnx
from onnx import GraphProto, ModelProto, TypeProto

from gradcheck.errors import InputError
from gradcheck.graph.editing import without_weights
from gradcheck.graph.stand_ins import infer_with_stand_ins

# Runtimes accept both: a value after an operator that has no inference, and the integer Constant nodes
# that exporters wrote before opset 9 allowed them.
_TOLERATED = ("expected to have type", "(op_type:Constant): output has unsupported type")


def value_types(model: ModelProto) -> dict[str, TypeProto]:
    """The type of every top-level value whose type is declared or can be inferred."""
    return declared_types(annotate(without_weights(model)).graph)


def declared_types(graph: GraphProto) -> dict[str, TypeProto]:
    """The types that a graph states for its own values."""
    types = {t.name: onnx.helper.make_tensor_type_proto(t.data_type, t.dims) for t in graph.initializer}
    for sparse in graph.sparse_initializer:
        types[sparse.values.name] = onnx.helper.make_tensor_type_proto(sparse.values.data_type, sparse.dims)
    for value in (*graph.value_info, *graph.output, *graph.input):
        if value.type.WhichOneof("value") and (value.name not in types or _is_ranked(value.type)):
            types[value.name] = value.type
    return types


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
    result = _infer(light, strict)
    ranked = {v.name for v in (*result.graph.value_info, *result.graph.output) if _is_ranked(v.type)}
    needed = [onnx.ValueInfoProto.FromString(claim) for name, claim in claims.items() if name not in ranked]
    if not needed:
        return result
    outputs = {value.name: value for value in graph.output}
    for claim in needed:
        if claim.name in outputs:
            outputs[claim.name].CopyFrom(claim)
        elif claim.name not in given:
            graph.value_info.append(claim)
    return _infer(light, False)


def _infer(model: ModelProto, strict: bool) -> ModelProto:
    return infer_with_stand_ins(model, lambda repaired: _ask_onnx(repaired, strict))


def _ask_onnx(model: ModelProto, strict: bool) -> ModelProto:
    errors = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, RuntimeError)
    try:
        return onnx.shape_inference.infer_shapes(model, strict, strict, data_prop=True)
    except errors:
        pass  # Propagating shape values rejects some valid models, so it does not get the last word.
    try:
        return onnx.shape_inference.infer_shapes(model, strict, strict)
    except errors as error:
        if strict and any(complaint in str(error) for complaint in _TOLERATED):
            return _ask_onnx(model, False)
        raise InputError(f"the model's types or shapes do not agree: {str(error).strip()}") from None


def _is_ranked(type_: TypeProto) -> bool:
    return type_.tensor_type.HasField("shape")
