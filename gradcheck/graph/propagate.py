"""What is known of a new node's outputs before run time: their types and shapes."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import onnx

from gradcheck.graph.convert import (
    CACHED,
    Frozen,
    attribute_field,
    attribute_kinds,
    forget_names,
    frozen,
    type_from_proto,
    type_to_proto,
)
from gradcheck.graph.shapes import LIKE_FIRST_INPUT, broadcast, corrected
from gradcheck.graph.values import BOOL, Dim, Node, Owner, Shape, Type
from gradcheck.protos import find_schema

# These skip the call into onnx, which costs more than the rest of a node's construction.
_SAME_TYPE = {"Identity", "Neg", "Abs", "Exp", "Log", "Sqrt", "Sign", "Tanh", "Sigmoid", "Not", "Reciprocal"}
_ARITHMETIC = {"Add", "Sub", "Mul", "Div", "Pow", "Mod", "Max", "Min", "Sum", "Where"}
_LOGICAL = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "And", "Or", "Xor"}

# Where one of these has a setting that only run time knows, onnx gives up on the rank too.
_SAME_RANK = {"Slice", "Pad", "Tile", "Resize", "Split", "TopK", "CenterCropPad"}
_SAME_RANK |= {"Conv", "ConvTranspose", "DeformConv"}  # The setting is the kernel's size.


def either(first: Type, second: Type) -> Type:
    """What is known of a value that has one of two types."""
    dtype = first.dtype if first.dtype is not None else second.dtype
    if first.shape is None or second.shape is None or len(first.shape) != len(second.shape):
        return Type(dtype, None, first.containers)
    sizes = tuple(a if a == b else None for a, b in zip(first.shape, second.shape, strict=True))
    return Type(dtype, sizes, first.containers)


def output_types(builder: Owner, node: Node) -> Sequence[Type]:
    """The types of a node's outputs. Those of its inputs are known."""
    name = "" if node.domain else node.op_type
    given = [value for value in node.inputs if value is not None]
    if name in _SAME_TYPE or name in LIKE_FIRST_INPUT:
        return [given[0].type]
    if name in _ARITHMETIC or name in _LOGICAL:
        dtype = BOOL if name in _LOGICAL else given[name == "Where"].type.dtype
        return [Type(dtype, broadcast(*(value.shape for value in given)))]
    if name == "If":
        return [either(a.type, b.type) for a, b in zip(*(g.outputs for g in node.graphs), strict=True)]
    if node.op_type == "Gradient":
        return [value.type for value in given]
    if node.attrs and node.graphs:
        return _repeated_types(node)
    if name == "Expand" and given[1].items is not None:
        return [Type(given[0].type.dtype, broadcast(given[0].shape, given[1].items))]
    if name == "Reshape" and given[1].items is not None:
        return [
            Type(given[0].type.dtype, _reshaped(given[0].shape, given[1].items, node.attrs.get("allowzero")))
        ]
    shapes = [() if value is None else value.shape for value in node.inputs]
    types = [corrected(name, node.attrs, shapes, *output) for output in enumerate(_ask_onnx(builder, node))]
    if name == "ConstantOfShape" and given[0].items is not None:
        return [types[0]._replace(shape=given[0].items)]
    vague = types[0].shape is None or (name == "Slice" and not any(types[0].shape))
    if vague and given and (shape := given[0].shape) is not None and name:
        return [type_._replace(shape=_rank_alone(node, shape)) for type_ in types]
    return types


def _reshaped(old: Shape | None, target: Shape, allowzero: int | None) -> Shape:
    sizes = [
        size if size != 0 or allowzero else old[axis] if old is not None and axis < len(old) else None
        for axis, size in enumerate(target)
    ]
    if -1 in sizes:
        axis = sizes.index(-1)
        sizes[axis] = None if old is None else _quotient(old, sizes[:axis] + sizes[axis + 1 :])
    return tuple(sizes)


def _quotient(dividend: Sequence[Dim], divisor: Sequence[Dim]) -> Dim:
    """The product of some sizes over that of others, if it is a number or a single name."""
    top, bottom = (
        math.prod(size for size in sizes if isinstance(size, int)) for sizes in (dividend, divisor)
    )
    above, below = (Counter(size for size in sizes if isinstance(size, str)) for sizes in (dividend, divisor))
    if None in dividend or None in divisor or below - above or not bottom or top % bottom:
        return None
    left = list((above - below).elements())
    return top // bottom if not left else left[0] if len(left) == 1 and top == bottom else None


def _rank_alone(node: Node, shape: Shape) -> Shape | None:
    """What is known of an output's shape when a setting such as `axes` is computed."""
    name, reduces = node.op_type, node.op_type.startswith("Reduce")
    if (
        name == "Slice"
        and len(node.inputs) > 3
        and (axes := node.inputs[3]) is not None
        and axes.const is not None
    ):
        cut = {axis % len(shape) for axis in axes.const.tolist()}
        return tuple(None if axis in cut else size for axis, size in enumerate(shape))
    if name in _SAME_RANK or (reduces and node.attrs.get("keepdims", 1)):
        return (None,) * len(shape)
    axes = node.inputs[1] if len(node.inputs) > 1 else None
    if (
        (reduces or name in ("Squeeze", "Unsqueeze"))
        and axes is not None
        and (count := axes.static_shape)
        and count[0]
    ):
        return (None,) * (len(shape) + (count[0] if name == "Unsqueeze" else -count[0]))
    return None


def _repeated_types(node: Node) -> list[Type]:
    body = node.graphs[0]
    results = [value.type for value in body.outputs[node.op_type == "Loop" :]]
    if node.op_type == "SequenceMap":
        return [forget_names(result).inside("sequence") for result in results]
    if node.op_type not in ("Loop", "Scan"):
        return [Type()] * len(node.outputs)
    given = [value.type for value in node.inputs[2 * (node.op_type == "Loop") :] if value is not None]
    count = len(given) - node.attrs.get("num_scan_inputs", 0)
    steps = None
    if node.op_type == "Scan" and (scanned := given[count].shape) is not None:
        steps = scanned[node.attrs.get("scan_input_axes", [0])[0]]
    types = [either(result, first) for result, first in zip(results[:count], given, strict=False)]
    axes = node.attrs.get("scan_output_axes") or [0] * len(results)
    for result, axis in zip(results[count:], axes, strict=False):
        if result.shape is not None:
            axis %= len(result.shape) + 1
            result = result._replace(shape=(*result.shape[:axis], steps, *result.shape[axis:]))
        types.append(result)
    return types


def _ask_onnx(builder: Owner, node: Node) -> Sequence[Type]:
    kinds = attribute_kinds(node.op_type, builder.opsets.get(node.domain, 1), node.domain)
    return _inferred(
        node.op_type,
        node.domain,
        tuple(builder.opsets.items()),
        b"".join([attribute_field(name, value, kinds.get(name)) for name, value in node.attrs.items()]),
        tuple([None if value is None else value.type for value in node.inputs]),
        tuple([None if x is None or x.stored is None else frozen(x.stored) for x in node.inputs]),
        len(node.outputs),
    )


@lru_cache(CACHED)
def _inferred(
    op_type: str,
    domain: str,
    opsets: tuple[tuple[str, int], ...],
    attributes: bytes,
    inputs: tuple[Type | None, ...],
    data: tuple[Any, ...],
    count: int,
) -> Sequence[Type]:
    """onnx's answer, which is kept: layers, poses and orders repeat the same few nodes."""
    schema = find_schema(op_type, dict(opsets).get(domain, 1), domain)
    names = ["" if type_ is None else f"in{index}" for index, type_ in enumerate(inputs)]
    given = {name: type_ for name, type_ in zip(names, inputs, strict=True) if type_ is not None}
    fallback = Type(next((type_.dtype for type_ in given.values()), None))
    if schema is None:  # Unless the model says otherwise, a user's operator keeps its first input's dtype.
        return (fallback,) * count
    if any(type_.dtype is None for type_ in given.values()):
        return (Type(),) * count
    outputs = [f"out{index}" for index in range(count)]
    proto = onnx.NodeProto(op_type=op_type, domain=domain, input=names, output=outputs)
    proto.MergeFromString(attributes)
    types = {name: type_to_proto(type_, invented=True) for name, type_ in given.items()}
    tensors = {name: _tensor(array) for name, array in zip(names, data, strict=True) if array is not None}
    try:
        found = onnx.shape_inference.infer_node_outputs(
            schema, proto, types, tensors, opset_imports=_imports(opsets)
        )
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        found = {}  # The runtime will say what is wrong with the node, if anything is.
    return tuple([type_from_proto(found[name]) if name in found else fallback for name in outputs])


@lru_cache(CACHED)
def _tensor(data: Frozen) -> onnx.TensorProto:
    return onnx.numpy_helper.from_array(data.array)


@lru_cache(CACHED)
def _imports(opsets: tuple[tuple[str, int], ...]) -> list[onnx.OperatorSetIdProto]:
    return [onnx.helper.make_opsetid(*entry) for entry in opsets]
