"""What is known of a new node's outputs before run time: their types, and small integer values."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx
from numpy.typing import NDArray

from gradcheck.graph.convert import forget_names, type_from_proto, type_to_proto, write_attributes
from gradcheck.graph.protos import SMALL_TENSOR, find_schema
from gradcheck.graph.values import BOOL, INT64, Dim, DType, Node, Shape, Type, Value

if TYPE_CHECKING:
    from gradcheck.graph.emitter import Emitter

# These skip the call into onnx, which costs more than the rest of a node's construction.
_SAME_TYPE = {"Identity", "Neg", "Abs", "Exp", "Log", "Sqrt", "Sign", "Tanh", "Sigmoid", "Not", "Reciprocal"}
_ARITHMETIC = {"Add", "Sub", "Mul", "Div", "Pow", "Mod", "Max", "Min", "Sum", "Where"}
_LOGICAL = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "And", "Or", "Xor"}


def broadcast(*shapes: Shape | None) -> Shape | None:
    """The shape to which these broadcast."""
    known = [shape for shape in shapes if shape is not None]
    if len(known) < len(shapes):
        return None
    rank = max(map(len, known))
    result: list[Dim] = []
    for axis in range(-rank, 0):
        sizes = {shape[axis] for shape in known if len(shape) >= -axis} - {1} or {1}
        result.append(sizes.pop() if len(sizes) == 1 else next((s for s in sizes if type(s) is int), None))
    return tuple(result)


def either(first: Type, second: Type) -> Type:
    """What is known of a value that has one of two types."""
    dtype = first.dtype if first.dtype is not None else second.dtype
    if first.shape is None or second.shape is None or len(first.shape) != len(second.shape):
        return Type(dtype, None, first.containers)
    sizes = tuple(a if a == b else None for a, b in zip(first.shape, second.shape, strict=True))
    return Type(dtype, sizes, first.containers)


def output_types(builder: "Emitter", node: Node) -> Sequence[Type]:
    """The types of a node's outputs. Those of its inputs are known."""
    name = "" if node.domain else node.op_type
    given = [value for value in node.inputs if value is not None]
    if name in _SAME_TYPE:
        return [given[0].type]
    if name in _ARITHMETIC or name in _LOGICAL:
        dtype = BOOL if name in _LOGICAL else given[name == "Where"].type.dtype
        return [Type(dtype, broadcast(*(value.shape for value in given)))]
    if name == "If":
        return [either(a.type, b.type) for a, b in zip(*(g.outputs for g in node.graphs), strict=True)]
    if node.graphs:
        return _repeated_types(node)
    if name == "Expand" and given[1].items is not None:
        return [Type(given[0].type.dtype, broadcast(given[0].shape, given[1].items))]
    types = _ask_onnx(builder, node)
    if name in ("Reshape", "ConstantOfShape") and (items := given[-1].items) is not None:
        inferred = types[0].shape or (None,) * len(items)
        sizes = (old if size in (None, 0, -1) else size for size, old in zip(items, inferred, strict=True))
        return [types[0]._replace(shape=tuple(sizes))]
    return types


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


def _ask_onnx(builder: "Emitter", node: Node) -> list[Type]:
    schema = find_schema(node.op_type, builder.opsets.get(node.domain, 1), node.domain)
    given = {f"in{index}": value for index, value in enumerate(node.inputs) if value is not None}
    if schema is None or any(value.type.dtype is None for value in given.values()):
        return [Type()] * len(node.outputs)
    proto = onnx.NodeProto(
        op_type=node.op_type,
        domain=node.domain,
        input=["" if value is None else f"in{index}" for index, value in enumerate(node.inputs)],
        output=[f"out{index}" for index in range(len(node.outputs))],
    )
    write_attributes(builder, node, proto)
    types = {name: type_to_proto(value.type, invented=True) for name, value in given.items()}
    data = {k: onnx.numpy_helper.from_array(v.stored) for k, v in given.items() if v.stored is not None}
    opsets = [onnx.helper.make_opsetid(*entry) for entry in builder.opsets.items()]
    try:
        found = onnx.shape_inference.infer_node_outputs(schema, proto, types, data, opset_imports=opsets)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        found = {}  # The runtime will say what is wrong with the node, if anything is.
    fallback = Type(next((value.type.dtype for value in given.values()), None))
    return [type_from_proto(found[name]) if name in found else fallback for name in proto.output]


def _slice(x: Any, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Any:
    if x.ndim != 1 or len(starts) != 1 or (steps is not None and steps[0] < 0):
        return None
    return x[int(starts[0]) : int(ends[0]) : None if steps is None else int(steps[0])]


def _filled(shape: Any, value: Any = None) -> Any:
    if value is None or math.prod(shape.tolist()) > SMALL_TENSOR:
        return None
    value = onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value
    return np.full(shape, value.item(), value.dtype)


def _reduction(function: Any) -> Callable[..., Any]:
    def fold(x: Any, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Any:
        if noop_with_empty_axes or x.ndim != 1:
            return None
        return function(x, keepdims=bool(keepdims), dtype=x.dtype)

    return fold


_FOLDS: dict[str, Callable[..., Any]] = {
    "Abs": np.abs,
    "Add": np.add,
    "And": np.logical_and,
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "ConstantOfShape": _filled,
    "Div": lambda x, y: (x - np.fmod(x, y)) // y if y.all() else None,
    "Equal": np.equal,
    "Gather": lambda x, indices, axis=0: np.take(x, indices, axis),
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Identity": lambda x: x,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Max": lambda *parts: reduce(np.maximum, parts),
    "Min": lambda *parts: reduce(np.minimum, parts),
    "Mod": lambda x, y, fmod=0: (np.fmod if fmod else np.mod)(x, y) if y.all() else None,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Range": lambda a, b, step, **_: np.arange(a, b, step, a.dtype) if abs(b - a) <= SMALL_TENSOR else None,
    "ReduceProd": _reduction(np.prod),
    "ReduceSum": _reduction(np.sum),
    "Reshape": lambda x, shape, allowzero=0: x.reshape(shape) if allowzero or shape.all() else None,
    "Slice": _slice,
    "Squeeze": lambda x, axes=None: np.squeeze(x, None if axes is None else tuple(axes.reshape(-1))),
    "Sub": np.subtract,
    "Unsqueeze": lambda x, axes: np.expand_dims(x, tuple(axes.reshape(-1))),
    "Where": np.where,
}


def fold(op_type: str, inputs: Sequence[Value | None], attrs: dict[str, Any]) -> NDArray[Any] | None:
    """The node's one output, if it is a small integer computation on what is already known."""
    if not inputs or (first := inputs[0]) is None:
        return None
    if op_type == "Shape" and first.shape is not None:
        sizes = first.shape[attrs.get("start", 0) : attrs.get("end")]
        return np.array(sizes, INT64) if all(type(size) is int for size in sizes) else None
    if op_type == "Size" and (shape := first.static_shape) is not None:
        return np.array(math.prod(shape), INT64)
    if first.const is None:
        return None
    arrays = [None if value is None else value.const for value in inputs]
    for value, array in zip(inputs, arrays, strict=True):
        if value is not None and (array is None or array.dtype.kind not in "ib" or array.size > SMALL_TENSOR):
            return None
    if op_type == "Cast":
        to = attrs["to"]
        dtype: DType = to if isinstance(to, np.dtype) else onnx.helper.tensor_dtype_to_np_dtype(to)
        with np.errstate(over="ignore"):
            return (
                first.const.astype(dtype)
                if dtype.kind in "ib" or (dtype.name.startswith("float") and dtype.itemsize > 1)
                else None
            )
    if op_type not in _FOLDS:
        return None
    try:
        result = _FOLDS[op_type](*arrays, **attrs)
    except (ValueError, IndexError, TypeError, ZeroDivisionError):
        return None  # An invalid node, which may sit in a branch that never runs.
    return None if result is None or result.size > SMALL_TENSOR else np.asarray(result)
