"""JAX's arrays and their derivatives."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import numpy as jnp

from gradcheck.backends.literals import is_short, numbers
from gradcheck.backends.tables.framework import Idiom

TensorFunction = Callable[..., Sequence[Any]]


def array(values: np.ndarray) -> Any:
    return jax.device_put(np.array(values))


def to_numpy(tensor: Any) -> np.ndarray:
    """In the dtype that JAX gives it, which without x64 is at most 32 bits wide."""
    values = np.asarray(tensor.todense() if hasattr(tensor, "todense") else tensor)
    is_plain = not isinstance(tensor, jax.Array) and values.dtype.kind in "fc"
    return values.astype(jax.dtypes.canonicalize_dtype(values.dtype)) if is_plain else values


def vjp(f: TensorFunction, inputs: list[Any], cotangents: list[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
    outputs, pull = jax.vjp(f, *inputs)
    return outputs, pull(cotangents)


def jvp(f: TensorFunction, inputs: list[Any], tangents: list[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
    outputs, moved = jax.jvp(f, inputs, tangents)
    return outputs, moved


def _plain_array(values: np.ndarray) -> Any:
    """Indices take 32 bits, since JAX warns of wider ones without x64."""
    is_narrow = values.dtype == np.int64 and (values == values.astype(np.int32)).all()
    dtype = jnp.int32 if is_narrow else getattr(jnp, values.dtype.name)
    if (values == 1).all():
        return jnp.ones(values.shape, dtype)
    return jnp.array(numbers(values) if is_short(values) else values, dtype)


IDIOM = Idiom(_plain_array, np.asarray, vjp, jvp)
