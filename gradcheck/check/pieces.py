"""Models made from parts of a model."""

from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

from gradcheck.check.dtypes import Types
from gradcheck.check.leaves import leaves, rebuild
from gradcheck.graph import used_names, value_types
from gradcheck.oracle import Value
from gradcheck.protos import FREE_INITIALIZERS_IR


def label(node: onnx.NodeProto) -> str:
    """A node's name, or else that of its first output."""
    return node.name or next(filter(None, node.output), "")


def describe(node: onnx.NodeProto) -> str:
    """A node as a message names it."""
    return (
        f"{node.op_type} node {node.name!r}" if node.name else f"{node.op_type} that computes {label(node)!r}"
    )


def exposing(model: onnx.ModelProto, names: Iterable[str]) -> onnx.ModelProto:
    """The model with further outputs."""
    present = {info.name for info in model.graph.output}
    added = [name for name in dict.fromkeys(names) if name not in present]
    if not added:
        return model
    types = value_types(model)
    result = onnx.ModelProto()
    result.CopyFrom(model)
    for name in added:
        result.graph.output.add(name=name, type=types.get(name))
    return result


def as_typed(values: Mapping[str, Value], types: Types) -> dict[str, Value]:
    """The oracle's float64 values, rounded to the types that they have in the model."""
    typed = {}
    with np.errstate(all="ignore"):
        for name, value in values.items():
            tensors = {leaf: x.astype(types[name] or x.dtype) for leaf, x in leaves({name: value}).items()}
            typed[name] = rebuild(name, value, tensors)
    return typed


def excerpt(
    model: onnx.ModelProto,
    nodes: Sequence[onnx.NodeProto],
    values: Mapping[str, Value],
    fed: Collection[str],
    outputs: Mapping[str, Value],
) -> tuple[onnx.ModelProto, dict[str, Value]]:
    """A model of some nodes, and its inputs.

    What the nodes read comes from `values`: as inputs if named in `fed`, and otherwise as initializers.
    `outputs` gives the outputs' names, and values from which their types follow.
    """
    made = {name for node in nodes for name in node.output}
    read = dict.fromkeys(name for node in nodes for name in used_names(node) if name not in made)
    inputs = {x: values[x] for x in read if x in fed or not isinstance(values[x], np.ndarray)}
    graph = helper.make_graph(
        nodes,
        "excerpt",
        [helper.make_value_info(name, _type_of(value)) for name, value in inputs.items()],
        [helper.make_value_info(name, _type_of(value)) for name, value in outputs.items()],
        [numpy_helper.from_array(values[name], name) for name in read if name not in inputs],
    )
    piece = onnx.ModelProto(
        ir_version=max(model.ir_version, FREE_INITIALIZERS_IR),
        opset_import=model.opset_import,
        graph=graph,
        functions=model.functions if any(node.domain or len(node.attribute) for node in nodes) else (),
    )
    return piece, inputs


def _type_of(value: Value) -> onnx.TypeProto:
    if isinstance(value, np.ndarray):
        return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)
    if not value:
        raise UntypedError
    item = _type_of(value[0])
    for dim in item.tensor_type.shape.dim:
        dim.Clear()
    return helper.make_sequence_type_proto(item)


class UntypedError(Exception):
    """An empty sequence or optional does not show its type, so its node cannot be taken out."""
