"""JAX's autodiff, on JAX's own function for each operator, under `jit` on the CPU."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
import onnx

from gradcheck.backends.adapters.common import Latest, quietly, refusals
from gradcheck.backends.adapters.frameworks.interpreter import Interpreted, Row, Table
from gradcheck.backends.adapters.frameworks.jax_layers import JAX_LAYERS
from gradcheck.backends.adapters.frameworks.jax_math import JAX_MATH
from gradcheck.backends.adapters.frameworks.jax_shapes import JAX_SHAPES
from gradcheck.backends.values import Values

OPERATORS: Table = JAX_MATH | JAX_SHAPES | JAX_LAYERS


class Jax:
    version = jax.__version__

    def __init__(self) -> None:
        self._latest = Latest()

    def vjp(
        self, model: onnx.ModelProto, inputs: Values, cotangents: Values, wrt: Sequence[str]
    ) -> tuple[Values, Values]:
        def split(*variables: Any) -> Any:
            outputs = interpreted(*variables)
            return {name: outputs[name] for name in cotangents}, outputs

        def pulled(variables: list[Any], seeds: Values) -> Any:
            chosen, pullback, outputs = jax.vjp(split, *variables, has_aux=True)
            if any(it.shape != seeds[name].shape for name, it in chosen.items()):
                return outputs, {}  # The forward pass is wrong: show that.
            return outputs, dict(zip(wrt, pullback(seeds), strict=True))

        with _calling_jax():
            interpreted = _interpreted(model, inputs, wrt)
            return jax.tree.map(np.array, jax.jit(pulled)(interpreted.variables, cotangents))

    def jvp(self, model: onnx.ModelProto, inputs: Values, tangents: Values) -> tuple[Values, Values]:
        def build() -> Row:
            function = _interpreted(model, inputs, list(tangents))
            pushed = jax.jit(lambda variables, seeds: jax.jvp(function, variables, seeds))
            return lambda seeds: pushed(function.variables, seeds)

        with _calling_jax():
            outputs, moved = self._latest.get(model, inputs, tangents, build)(list(tangents.values()))
            moved = {name: it for name, it in moved.items() if it.dtype != jax.dtypes.float0}
            return jax.tree.map(np.array, (outputs, moved))


def _interpreted(model: onnx.ModelProto, inputs: Values, wrt: Sequence[str]) -> Interpreted:
    function = Interpreted(model, inputs, wrt, OPERATORS, jax.numpy.asarray)
    jax.eval_shape(lambda *variables: function(*variables, trial=True), *function.variables)
    return function


@contextmanager
def _calling_jax() -> Iterator[None]:
    with quietly(), refusals(), jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        yield
