"""Operators that make tensors or change their type."""

import math
from typing import Any

import numpy as np
import onnx

from gradcheck.oracle.compiler import NodeInfo
from gradcheck.oracle.delegate import on_reference
from gradcheck.oracle.registry import Choose, kernel
from gradcheck.oracle.values import FLOAT64, FLOATS, Array, reshaped, shared, widen, within_limit

_LITERAL_TYPES = {"float": np.float32, "int": np.int64, "string": object}


@kernel("Constant", raw=True)
def constant(*, node: NodeInfo, **attributes: Any) -> Array:
    ((name, value),) = attributes.items()
    x = np.asarray(value, _LITERAL_TYPES.get(name.removeprefix("value_").removesuffix("s")))[None]
    x.flags.writeable = False
    return x if node.compiler.rounded else widen(x)


@kernel("ConstantOfShape", fixed=(0,), sizing=(0,), raw=True)
def constant_of_shape(shape: Array, *, value: Array | None = None, node: NodeInfo) -> Array:
    fill = np.zeros((), np.float32) if value is None else value.reshape(())
    return np.broadcast_to(fill if node.compiler.rounded else widen(fill), (1, *within_limit(shape)))


@kernel("EyeLike", raw=True, discrete=True)
def eye_like(x: Array, *, dtype: int | None = None, k: int, node: NodeInfo) -> Array:
    _, rows, columns = x.shape
    return np.eye(rows, columns, k, node.dtype(dtype) if dtype else x.dtype)[None]


@kernel("Range", unjittered=(0, 1, 2), sizing=(0, 1, 2))
def range_(start: Array, limit: Array, delta: Array, *, stash_type: int = 1, choose: Choose) -> Array:
    """The branch is the number of elements."""
    start, limit, delta = reshaped(start, 1), reshaped(limit, 1), reshaped(delta, 1)
    if not delta.all():
        raise ValueError("delta is zero")
    if start.dtype == FLOAT64:
        count = choose(np.maximum(np.ceil((limit - start) / delta), 0))
    else:
        count = np.maximum(-((start.astype(np.int64) - limit) // delta), 0)
    (length,) = within_limit([math.ceil(shared(count).item())])
    return start + np.arange(length).astype(start.dtype) * delta


@kernel("Cast", raw=True)
def cast(x: Array, *, to: int, node: NodeInfo, choose: Choose, **conversion: Any) -> Array:
    """From a float to an integer or a boolean, the branch is the result."""
    dtype = node.dtype(to)
    if x.dtype == dtype:
        return x
    if dtype in FLOATS and x.dtype.kind not in "OUS":
        return x.astype(FLOAT64, copy=False).astype(dtype, copy=False)
    if dtype.kind in "iub" and x.dtype.kind in "iub":
        return x.astype(dtype)
    if dtype.kind in "iub" and x.dtype in FLOATS:
        return choose(widen(x).astype(dtype))
    target = onnx.helper.np_dtype_to_tensor_dtype(dtype)
    proto = onnx.helper.make_node("Cast", ["x"], ["y"], to=target, **conversion)
    (y,) = on_reference(proto, node.compiler.opsets, [x])
    return y


@kernel("CastLike", raw=True, unjittered=(1,))
def cast_like(x: Array, like: Array, *, node: NodeInfo, choose: Choose, **conversion: Any) -> Array:
    return cast(
        x, to=onnx.helper.np_dtype_to_tensor_dtype(like.dtype), node=node, choose=choose, **conversion
    )
