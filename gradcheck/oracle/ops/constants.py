"""Operators that make a tensor from attributes and shapes alone."""

from typing import Any

import numpy as np

from gradcheck.oracle.compiler import NodeInfo
from gradcheck.oracle.registry import kernel
from gradcheck.oracle.values import Array, widen, within_limit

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


@kernel("EyeLike", does="fill", raw=True, discrete=True)
def eye_like(x: Array, *, dtype: int | None = None, k: int, node: NodeInfo) -> Array:
    _, rows, columns = x.shape
    return np.eye(rows, columns, k, node.dtype(dtype) if dtype else x.dtype)[None]
