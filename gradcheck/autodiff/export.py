"""One operator's gradient as an ONNX function, which any runtime can call."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import FunctionProto, ModelProto, helper

from gradcheck.autodiff.editable import EditableModel
from gradcheck.autodiff.gradients import default_of, default_wrt, gradient_graph
from gradcheck.errors import InputError
from gradcheck.graph import (
    BOOL,
    INT64,
    DType,
    ModelSource,
    Type,
    allowed_types,
    find_schema,
    live_nodes,
    required_inputs,
    type_to_proto,
    write_nodes,
)
from gradcheck.protos import FREE_INITIALIZERS_IR, remove_attribute

FUNCTION_DOMAIN = "gradcheck"

# An input of a node: its type (with no dtype, one that the schema allows), a constant, or None if omitted.
Argument = Type | NDArray[Any] | None


def gradient_function(model: ModelSource, name: str, wrt: Sequence[str] | None = None) -> FunctionProto:
    """A function from the model's inputs and its outputs' cotangents to the gradients.

    It recomputes what it needs of the forward pass. Initializers become constants in its body.
    """
    graph = gradient_graph(model, default_wrt(model) if wrt is None else wrt, default_of(model))
    editable = EditableModel(graph.model)
    outputs = list(graph.gradients.values())
    nodes = live_nodes(editable.nodes, [editable.values[output] for output in outputs])
    function = FunctionProto(
        name=name, domain=FUNCTION_DOMAIN, input=required_inputs(graph.model), output=outputs
    )
    function.opset_import.extend(graph.model.opset_import)
    used = {value.name for node in nodes for value in node.operands if value is not None}
    for tensor in graph.model.graph.initializer:
        if tensor.name in used:
            function.node.append(helper.make_node("Constant", [], [tensor.name], value=tensor))
    write_nodes(editable.builder, nodes, function.node.add)
    return function


def single_node_model(
    name: str,
    opset: int,
    dtype: DType,
    arguments: Sequence[Argument],
    attributes: Mapping[str, Any],
    outputs: int = 1,
) -> ModelProto:
    """A model of one standard operator, whose values are named as in its schema."""
    schema = find_schema(name, opset)
    if schema is None:
        raise InputError(f"opset {opset} has no operator {name}")
    if not schema.min_input <= len(arguments) <= schema.max_input:
        formal = ", ".join(entry.name for entry in schema.inputs)
        raise InputError(f"{name} cannot take {len(arguments)} inputs; its inputs are {formal}")
    graph = onnx.GraphProto(name=name)
    node = graph.node.add(op_type=name)
    for index, argument in enumerate(arguments):
        label, allowed = _formal(schema, schema.inputs, index)
        node.input.append("" if argument is None else label)
        if isinstance(argument, Type):
            own = _allowed_dtype(allowed, dtype) if argument.dtype is None else argument.dtype
            graph.input.add(name=label, type=type_to_proto(argument._replace(dtype=own)))
        elif argument is not None:
            constant = argument.astype(_allowed_dtype(allowed, dtype))
            graph.initializer.append(onnx.numpy_helper.from_array(constant, label))
    for index in range(max(outputs, schema.min_output)):
        label = _formal(schema, schema.outputs, index)[0]
        node.output.append(f"{label}_out" if label in node.input else label)
        graph.output.add(name=node.output[-1])
    set_attributes(node, opset, attributes)
    opsets = [helper.make_opsetid("", opset)]
    return helper.make_model(
        graph,
        opset_imports=opsets,
        ir_version=max(helper.find_min_ir_version_for(opsets), FREE_INITIALIZERS_IR),
    )


def set_attributes(node: onnx.NodeProto, opset: int, attributes: Mapping[str, Any]) -> None:
    """Give a node these attributes, in place of any of the same names."""
    schema: Any = find_schema(node.op_type, opset, node.domain)
    for key, value in attributes.items():
        if schema and key not in schema.attributes:
            known = ", ".join(sorted(schema.attributes)) or "none"
            raise InputError(f"{node.op_type} has no attribute {key!r}; it has {known}")
        kind: Any = int(schema.attributes[key].type) if schema else None
        try:
            value = float(value) if kind == onnx.AttributeProto.FLOAT else value
            attribute = helper.make_attribute(key, value, attr_type=kind)
        except (TypeError, ValueError, AssertionError):
            raise InputError(f"{value!r} is not a value for the attribute {key!r}") from None
        remove_attribute(node, key)
        node.attribute.append(attribute)


def _formal(schema: onnx.defs.OpSchema, formals: Sequence[Any], index: int) -> tuple[str, set[str]]:
    formal = formals[min(index, len(formals) - 1)]
    repeats = index >= len(formals) or formal.option == onnx.defs.OpSchema.FormalParameterOption.Variadic
    return f"{formal.name}{index}" if repeats else formal.name, allowed_types(schema, formal)


def _allowed_dtype(allowed: set[str], preferred: DType) -> DType:
    for dtype in (preferred, np.dtype(np.float32), INT64, np.dtype(np.int32), BOOL):
        label = onnx.TensorProto.DataType.Name(helper.np_dtype_to_tensor_dtype(dtype)).lower()
        if f"tensor({label})" in allowed and (dtype == preferred or "tensor(double)" not in allowed):
            return dtype
    return preferred
