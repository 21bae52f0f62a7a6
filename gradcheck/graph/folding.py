"""Small integer computations done while building: on constants, and on the sizes in shape vectors."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from gradcheck.graph.values import INT64, DType, Node, Shape, Value
from gradcheck.protos import SMALL_TENSOR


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
    "Range": lambda a, b, step, **_: (
        np.arange(a, b, step, dtype=a.dtype) if abs(b - a) <= SMALL_TENSOR else None
    ),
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


def fold_sizes(node: Node) -> Shape | None:
    """The sizes in the node's output, if it picks or joins those of a shape that is partly symbolic."""
    if not node.inputs or (first := node.inputs[0]) is None:
        return None
    if node.op_type == "Shape":
        return (
            None if first.shape is None else first.shape[node.attrs.get("start", 0) : node.attrs.get("end")]
        )
    if node.op_type in ("Identity", "Reshape", "Squeeze", "Unsqueeze"):
        return first.items
    if node.op_type == "Cast":
        return first.items if node.outputs[0] is not None and node.outputs[0].type.dtype == INT64 else None
    if node.op_type == "Concat":
        parts = [_sizes(value) for value in node.inputs]
        return None if None in parts else tuple(size for part in parts for size in part or ())
    if node.op_type in ("Gather", "Slice") and (sizes := _sizes(first)) is not None:
        rest = [None if value is None else value.const for value in node.inputs[1:]]
        if all(value is None or value.const is not None for value in node.inputs[1:]):
            try:
                picked = _FOLDS[node.op_type](np.array(sizes, object), *rest, **node.attrs)
            except (IndexError, TypeError, ValueError):
                return None
            return None if picked is None else tuple(np.array(picked, object).reshape(-1))
    return None


def _sizes(vector: Value | None) -> Shape | None:
    if vector is None or vector.type.dtype != INT64 or len(shape := vector.static_shape or ()) != 1:
        return None
    if vector.const is not None:
        return tuple(vector.const.tolist())
    return vector.items or ((None,) * shape[0] if shape[0] <= SMALL_TENSOR else None)
