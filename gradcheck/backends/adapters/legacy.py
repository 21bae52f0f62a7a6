"""Respelling a model for an importer that was written for an old opset.

Such importers do not refuse newer models: they misread them, taking Softmax's default axis for 1 or
overlooking axes that have become an input. That would be reported as wrong answers. So each node is
written as the old opset has it, or, where it has no such form, is unsupported. Nothing is decomposed,
and the operator under test stays the same operator.
"""

import math
from collections.abc import Collection

import numpy as np
import onnx
from onnx import helper, numpy_helper

from gradcheck.backends.adapters.common import with_static_shapes
from gradcheck.backends.values import RuntimeValues
from gradcheck.protos import (
    canonical_domain,
    copy_of,
    namer,
    opsets_of,
    output_names,
    remove_attribute,
    required_inputs,
    upstream,
    uses_batch_statistics,
)

# The IR version that came with opset 12.
_IR_VERSION = 7
# From this opset on, Softmax and its kin work along one axis. Before, on everything from that axis on.
_ONE_AXIS_SINCE = 13
_SOFTMAXES = ("Softmax", "LogSoftmax", "Hardmax")
_CONSTANT_TYPES = {"value_float": "f4", "value_floats": "f4", "value_int": "i8", "value_ints": "i8"}

Shapes = dict[str, list[int | None]]


def respelled(
    model: onnx.ModelProto,
    inputs: RuntimeValues,
    opset: int,
    frozen: Collection[str],
    operators: Collection[str],
) -> onnx.ModelProto:
    """A copy for that opset, with static shapes, named nodes, and initializers for constants and `frozen`.

    `operators` are those that the importer has. It could trip over another's inputs before it says so.
    """
    model = with_static_shapes(model, inputs)
    graph = model.graph
    if foreign := [node for node in graph.node if canonical_domain(node.domain)]:
        raise NotImplementedError(f"it has no operator {foreign[0].domain}.{foreign[0].op_type}")
    graph.initializer.extend(
        numpy_helper.from_array(inputs[x], x) for x in required_inputs(model) if x in frozen
    )
    _hoist_constants(graph)
    # Before IR version 4, every initializer was also an input.
    declared = {value.name for value in graph.input}
    graph.input.extend(
        helper.make_tensor_value_info(t.name, t.data_type, t.dims)
        for t in graph.initializer
        if t.name not in declared
    )
    constants = {tensor.name: tensor for tensor in graph.initializer}
    shapes = _shapes(model)
    current = opsets_of(model)[""]
    fresh = namer(graph)
    for index, node in enumerate(graph.node):
        if node.op_type not in operators:
            raise NotImplementedError(f"its importer has no {node.op_type}")
        _require_ranks(node, shapes)
        node.name = fresh(f"node{index}")
        for names in (node.input, node.output):
            while names and not names[-1]:
                names.pop()
        if node.op_type in ("Conv", "ConvTranspose") and None not in (
            kernel := shapes.get(node.input[1], [None])
        ):
            _set(node, "kernel_shape", kernel[2:])  # optional, but no exporter of the time left it out
        if current > opset:
            _respell(node, current, opset, constants, shapes)
    del model.opset_import[:]
    model.opset_import.append(helper.make_opsetid("", min(current, opset)))
    model.ir_version = min(model.ir_version, _IR_VERSION)
    return model


def plain_batch_norms(model: onnx.ModelProto) -> set[str]:
    """Strip the model's BatchNormalization nodes of their mode, and name the results of those that train.

    These engines take the mode from a global switch, and have no outputs for the running statistics.
    """
    used = {*output_names(model), *(name for node in model.graph.node for name in node.input)}
    training = set()
    for node in model.graph.node:
        if node.op_type != "BatchNormalization":
            continue
        if uses_batch_statistics(node):
            training.add(node.output[0])
        if used.intersection(filter(None, node.output[1:])):
            raise NotImplementedError("its BatchNormalization does not give the running statistics")
        remove_attribute(node, "training_mode")
        del node.output[1:]
    return training


def unused_gradients(model: onnx.ModelProto, inputs: RuntimeValues, wrt: Collection[str]) -> RuntimeValues:
    """Zeros for the inputs that no output depends on, which never get onto these engines' tapes."""
    used = upstream(model.graph.node, output_names(model))
    return {name: np.zeros_like(inputs[name]) for name in wrt if name not in used}


def with_rank(array: np.ndarray, scalar: bool) -> np.ndarray:
    """These engines have no rank 0, and hold a scalar in a shape of ones."""
    return array.reshape(()) if scalar and array.size == 1 else array


def scalar_outputs(model: onnx.ModelProto, cotangents: RuntimeValues) -> set[str]:
    tensors = {value.name: value.type.tensor_type for value in model.graph.output}
    declared = {name for name, tensor in tensors.items() if tensor.HasField("shape") and not tensor.shape.dim}
    return declared | {name for name, value in cotangents.items() if value.ndim == 0}


def _require_ranks(node: onnx.NodeProto, shapes: Shapes) -> None:
    """Shape [1] can stand for a scalar, except where the rank is the point of the operator."""
    names = {"Unsqueeze": node.input[:1], "Gather": node.input[1:], "Reshape": node.output}
    if any(shapes.get(name) == [] for name in names.get(node.op_type, ())):
        raise NotImplementedError(f"it has no rank 0, on which this {node.op_type} depends")


def _respell(
    node: onnx.NodeProto, current: int, opset: int, constants: dict[str, onnx.TensorProto], shapes: Shapes
) -> None:
    def refuse(what: str) -> NotImplementedError:
        return NotImplementedError(f"its importer reads opset {opset}, which has no {what}")

    try:
        old, new = (onnx.defs.get_schema(node.op_type, version) for version in (opset, current))
    except onnx.defs.SchemaError:
        raise refuse(node.op_type) from None
    shape = shapes.get(node.input[0]) if node.input else None

    while len(node.input) > old.max_input:
        formal, name = new.inputs[len(node.input) - 1].name, node.input.pop()
        if name and (formal not in old.attributes or name not in constants):
            raise refuse(f"{node.op_type} with the input {formal}")
        if name and (value := numpy_helper.to_array(constants[name])).size:
            _set(node, formal, value.tolist())
    given = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}

    if node.op_type == "Pad" and given.get("mode") == b"wrap":
        raise refuse("Pad that wraps")
    if node.op_type in _SOFTMAXES and current >= _ONE_AXIS_SINCE:
        axis = given.get("axis", -1)
        if shape is None or any(size != 1 for size in shape[axis:][1:]):
            raise refuse(f"{node.op_type} along an axis other than the last")
        _set(node, "axis", axis % len(shape))
    for name in given.keys() - old.attributes.keys():
        if name == "num_outputs":
            size = shape[given.get("axis", 0)] if shape else None
            harmless = size is not None
            if size and size % given[name]:
                step = math.ceil(size / given[name])
                _set(node, "split", [max(0, min(step, size - step * i)) for i in range(given[name])])
        elif name == "noop_with_empty_axes":
            harmless = "axes" in given or not given[name]
        elif name == "dilations":
            harmless = math.prod(given[name]) == 1
        else:
            default = new.attributes[name].default_value if name in new.attributes else None
            harmless = bool(default and default.type) and helper.get_attribute_value(default) == given[name]  # type: ignore[arg-type]
        if not harmless:
            raise refuse(f"{node.op_type} with this {name}")
        remove_attribute(node, name)


def _hoist_constants(graph: onnx.GraphProto) -> None:
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        if node.op_type == "Constant" and (form := node.attribute[0].name) in ("value", *_CONSTANT_TYPES):
            value = helper.get_attribute_value(node.attribute[0])
            array = (
                numpy_helper.to_array(value) if form == "value" else np.array(value, _CONSTANT_TYPES[form])
            )
            graph.initializer.append(numpy_helper.from_array(array, node.output[0]))
            del graph.node[index]


def _shapes(model: onnx.ModelProto) -> Shapes:
    bare = copy_of(model)
    del bare.graph.output[:]  # an old onnx may infer other shapes than those declared, and then raises
    del bare.graph.value_info[:]
    graph = onnx.shape_inference.infer_shapes(bare).graph
    return {
        value.name: [
            dim.dim_value if dim.HasField("dim_value") else None for dim in value.type.tensor_type.shape.dim
        ]
        for value in (*graph.input, *graph.value_info, *model.graph.output)
        if value.type.tensor_type.HasField("shape")
    }


def _set(node: onnx.NodeProto, name: str, value: object) -> None:
    remove_attribute(node, name)
    node.attribute.append(helper.make_attribute(name, value))
