"""JAX's autodiff, on JAX's own function for each operator, under `jit` on the CPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import jax

from gradcheck.backends.adapters.frameworks import jax_autodiff as autodiff
from gradcheck.backends.adapters.frameworks.jax_rows import ROWS
from gradcheck.backends.tables import OperatorTable


@contextmanager
def _with_64_bits() -> Iterator[None]:
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        yield


@lru_cache(maxsize=4)
def _jitted(transform: Any, f: autodiff.TensorFunction) -> Any:
    return jax.jit(partial(transform, f))


def _x64() -> Any:
    return jax.enable_x64(True)


TABLE = OperatorTable(
    ROWS,
    array=autodiff.array,
    to_numpy=autodiff.to_numpy,
    vjp=lambda f, inputs, cotangents: _jitted(autodiff.vjp, f)(inputs, cotangents),
    jvp=lambda f, inputs, tangents: _jitted(autodiff.jvp, f)(inputs, tangents),
    refuses=Exception,
    context=_with_64_bits,
)
TABLE.default_modes = ("native",)
TABLE.idioms = [
    autodiff.IDIOM,
    replace(autodiff.IDIOM, context=_x64),
    replace(autodiff.IDIOM, context=_x64, vjp=TABLE.framework.vjp, jvp=TABLE.framework.jvp),
]
