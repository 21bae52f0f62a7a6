"""The types and shapes of a model's values."""

import onnx
from onnx import ModelProto, TypeProto

from gradcheck.errors import InputError
from gradcheck.graph.convert import declared_types
from gradcheck.graph.editing import without_weights
from gradcheck.graph.stand_ins import INFERENCE_ERRORS, infer_with_stand_ins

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
    result = _infer(light, strict)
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
    return _infer(light, False)


def _infer(model: ModelProto, strict: bool) -> ModelProto:
    return infer_with_stand_ins(model, lambda repaired: _ask_onnx(repaired, strict))


def _ask_onnx(model: ModelProto, strict: bool) -> ModelProto:
    try:
        return onnx.shape_inference.infer_shapes(model, strict, strict, data_prop=True)
    except INFERENCE_ERRORS:
        pass  # Propagating shape values rejects some valid models, so it does not get the last word.
    try:
        return onnx.shape_inference.infer_shapes(model, strict, strict)
    except INFERENCE_ERRORS as error:
        if strict and any(complaint in str(error) for complaint in _TOLERATED):
            return _ask_onnx(model, False)
        raise InputError(f"the model's types or shapes do not agree: {str(error).strip()}") from None
