"""MLX's arrays and their derivatives."""

from typing import Any

import ml_dtypes
import mlx.core as mx
import numpy as np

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
