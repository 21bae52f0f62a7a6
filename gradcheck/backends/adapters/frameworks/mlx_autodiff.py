"""MLX's arrays and their derivatives."""

from typing import Any

import ml_dtypes
import mlx.core as mx
import numpy as np

from gradcheck.backends.literals import is_short, numbers
from gradcheck.backends.tables.framework import Idiom

vjp, jvp = mx.vjp, mx.jvp


def array(values: np.ndarray) -> Any:
    """Unless it is told the type, MLX narrows float64."""
    if values.dtype == ml_dtypes.bfloat16:
        return mx.array(values.astype(np.float32), mx.bfloat16)
    return mx.array(values, mx.float64 if values.dtype == np.float64 else None)


def to_numpy(tensor: Any) -> np.ndarray:
    """It is evaluated first, because an exception that arises inside NumPy's conversion ends the process."""
    if not isinstance(tensor, mx.array):
        return np.asarray(tensor)
    is_narrow = tensor.dtype == mx.bfloat16
    mx.eval(wide := tensor.astype(mx.float32) if is_narrow else tensor)
    return np.array(wide, ml_dtypes.bfloat16 if is_narrow else None)


def _plain_array(values: np.ndarray) -> Any:
    dtype = getattr(mx, values.dtype.name.replace("bool", "bool_"))
    if (values == 1).all():
        return mx.ones(values.shape, dtype)
    if is_short(values) and values.dtype != np.float64:
        return mx.array(numbers(values), dtype)
    return mx.array(values.astype(np.float32) if values.dtype == ml_dtypes.bfloat16 else values, dtype)


def _plain_numpy(tensor: Any) -> Any:
    mx.eval(wide := tensor.astype(mx.float32) if tensor.dtype == mx.bfloat16 else tensor)
    return np.array(wide)


def _on_the_cpu() -> Any:
    mx.disable_compile()
    return mx.stream(mx.cpu)


IDIOM = Idiom(_plain_array, _plain_numpy, vjp, jvp, _on_the_cpu)
