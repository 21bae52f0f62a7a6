"""Models made from parts of a model, and the words for such a part."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import onnx
from onnx import helper, numpy_helper

from gradcheck.graph import value_types
from gradcheck.oracle import Call, RuntimeValue
from gradcheck.protos import FREE_INITIALIZERS_IR, copy_of, describe, operator_of, output_names, used_names
from gradcheck.result import Blame, Result


def label(node: onnx.NodeProto) -> str:
    """A node's name, or else that of its first output."""
    return node.name or next(filter(None, node.output), "")


def inside(within: Iterable[onnx.NodeProto]) -> str:
    """The words for the nodes whose subgraphs or functions hold another."""
    return "".join(f", inside the {describe(node)}" for node in within)


def blamed(result: Result, node: onnx.NodeProto, line: str, *, emitted: bool = False) -> Result:
    """A result with a node to blame, and a line that says so."""
    blame = Blame(operator_of(node), next(filter(None, node.output), ""), emitted)
    return replace(result, message=f"{result.message}\n{line}".lstrip(), blame=blame)


def exposing(
    model: onnx.ModelProto, names: Iterable[str], like: Mapping[str, RuntimeValue] | None = None
) -> onnx.ModelProto:
    """The model with further outputs. Where no type can be inferred, it is that of the value in `like`."""
    present = set(output_names(model))
    added = [name for name in dict.fromkeys(names) if name not in present]
    if not added:
        return model
    types, result = value_types(model), copy_of(model)
    for name in added:
        with suppress(UntypedError):
            if name not in types and like:
                types[name] = _type_of(like.get(name))
        result.graph.output.add(name=name, type=types.get(name))
    return result


def excerpt_of(
    model: onnx.ModelProto, call: Call, fed: Collection[str]
) -> tuple[onnx.ModelProto, dict[str, RuntimeValue]]:
    """`excerpt`, for one run of a node at any depth."""
    piece, feeds = excerpt(model, [call.step.proto], call.inputs, fed, call.outputs)
    del piece.opset_import[:]
    piece.opset_import.extend(helper.make_opsetid(*entry) for entry in call.step.opsets.items())
    return piece, feeds


def excerpt(
    model: onnx.ModelProto,
    nodes: Sequence[onnx.NodeProto],
    values: Mapping[str, RuntimeValue],
    fed: Collection[str],
    outputs: Mapping[str, RuntimeValue],
) -> tuple[onnx.ModelProto, dict[str, RuntimeValue]]:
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


def _type_of(value: RuntimeValue) -> onnx.TypeProto:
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
