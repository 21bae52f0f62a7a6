"""ONNX's type rules, for the evaluator that rounds each node's outputs to their types."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import onnx
from onnx.defs import OpSchema

from gradcheck.graph import allowed_types
from gradcheck.oracle.values import RuntimeValue
from gradcheck.protos import FLOATS


@cache
def type_name(dtype: np.dtype[Any]) -> str:
    """A dtype as the schemas spell it."""
    if dtype.kind in "OUS":
        return "tensor(string)"
    return f"tensor({onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(dtype)).lower()})"


class Signature:
    """The type variables of one version of an operator."""

    def __init__(self, schema: OpSchema) -> None:
        self._inputs = [
            (formal.type_str, formal.is_homogeneous, allowed_types(schema, formal))
            for formal in schema.inputs
        ]
        self._outputs = [formal.type_str if formal.is_homogeneous else "" for formal in schema.outputs]

    def output_types(self, inputs: Sequence[RuntimeValue], count: int) -> list[np.dtype[Any] | None]:
        """The dtype of each output that shares its type with an input. TypeError for invalid inputs."""
        bound: dict[str, np.dtype[Any]] = {}
        for index, x in enumerate(inputs):
            if not isinstance(x, np.ndarray):
                continue
            variable, homogeneous, allowed = self._inputs[min(index, len(self._inputs) - 1)]
            name = type_name(x.dtype)
            if name not in allowed and f"optional({name})" not in allowed:
                raise TypeError(f"input {index} may not be a {name}")
            if homogeneous and (first := type_name(bound.setdefault(variable, x.dtype))) != name:
                raise TypeError(f"input {index} is a {name} and must be a {first}, like an earlier one")
        return [bound.get(self._outputs[min(index, len(self._outputs) - 1)]) for index in range(count)]


def round_outputs(
    signature: Signature | None, inputs: Sequence[RuntimeValue], outputs: Sequence[RuntimeValue]
) -> list[RuntimeValue]:
    """Outputs in their ONNX types. Without a schema, floats take the type of the first float input."""
    if signature is None:
        first = next((x.dtype for x in inputs if isinstance(x, np.ndarray) and x.dtype in FLOATS), None)
        types = [first if isinstance(y, np.ndarray) and y.dtype in FLOATS else None for y in outputs]
    else:
        types = signature.output_types(inputs, len(outputs))
    return [
        y.astype(dtype, copy=False) if dtype in FLOATS and isinstance(y, np.ndarray) else y
        for y, dtype in zip(outputs, types, strict=True)
    ]


def type_of(x: RuntimeValue) -> onnx.TypeProto:
    if x is None:
        return onnx.TypeProto()
    return onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(x.dtype), x.shape[1:])


def as_inferred(
    schema: OpSchema, node: onnx.NodeProto, inputs: Sequence[RuntimeValue], outputs: Sequence[RuntimeValue]
) -> tuple[RuntimeValue, ...]:
    """Float outputs in the types that ONNX infers, for operators whose kernel cannot know them."""
    given = {name: type_of(x) for name, x in zip(node.input, inputs, strict=False) if name}
    inferred = onnx.shape_inference.infer_node_outputs(schema, node, given)
    return tuple(
        y.astype(onnx.helper.tensor_dtype_to_np_dtype(inferred[name].tensor_type.elem_type))
        if name in inferred and y.dtype in FLOATS
        else y
        for name, y in zip(node.output, outputs, strict=False)
    )


def check_declared(info: onnx.ValueInfoProto, value: RuntimeValue) -> None:
    """TypeError if a tensor has another element type than its graph declares."""
    declared = info.type.tensor_type.elem_type
    if declared and isinstance(value, np.ndarray):
        expected = type_name(np.dtype(onnx.helper.tensor_dtype_to_np_dtype(declared)))
        if type_name(value.dtype) != expected:
            raise TypeError(f"{info.name!r} is declared as a {expected} but is a {type_name(value.dtype)}")
