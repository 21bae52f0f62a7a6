"""JAX's arrays and transformations."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any

import jax
import numpy as np

from gradcheck.check.functions.jax_program import JaxProgram
from gradcheck.check.functions.libraries import CALL_COST, Forward, Library, Tensors, Watched
from gradcheck.check.functions.programs import Survey
from gradcheck.numeric import Array

# A compiled call, with the arrays that go in and come out, takes as long as this many operations.
_CALLS = 5


class Jax(Library):
    name = "JAX"
    conjugates = True
    has_strides = False
    has_autodiff = True

    def __init__(self, linearize: bool = False) -> None:
        super().__init__()
        self._linearize = linearize

    def to_array(self, tensor: Any) -> Array:
        """In the dtype that JAX gives it, which without x64 is at most 32 bits wide."""
        array = np.asarray(tensor.todense() if hasattr(tensor, "todense") else tensor)
        inexact = not isinstance(tensor, jax.Array) and array.dtype.kind in "fc"
        return array.astype(jax.dtypes.canonicalize_dtype(array.dtype)) if inexact else array

    def make(self, array: Array, like: Any = None) -> Any:
        return jax.device_put(np.array(array))

    def in_float64(self) -> AbstractContextManager[object]:
        return jax.enable_x64(True)

    def borrow(self, tensor: Any) -> None:
        """JAX writes into nothing."""

    def own(self, tensors: Tensors) -> Tensors:
        """Copies, since a jitted function may take its arguments' memory."""
        return {
            name: jax.device_put(x, may_alias=False)
            if isinstance(x, jax.Array)
            else self.make(self.to_array(x))
            for name, x in tensors.items()
        }

    def watch(
        self, run: Forward, tensors: Tensors, variables: Sequence[str], at: Callable[[bool], Tensors]
    ) -> Watched:
        outputs = run(tensors)
        with suppress(Exception):  # It cannot be traced.
            return outputs, JaxProgram(run, tensors, variables)
        return outputs, None

    def survey(self, run: Forward, tensors: Tensors, variables: Sequence[str]) -> Survey:
        return JaxProgram(run, tensors, variables).survey

    def cost(self, sizes: Sequence[int]) -> int:
        """Steps are compiled, so one call pays for all its operations."""
        return sum(sizes) + _CALLS * CALL_COST

    def for_steps(self, run: Forward, variables: Sequence[str]) -> list[Forward]:
        return [jax.jit(lambda tensors: run(tensors)), run]  # A new function, so that it is traced anew.

    def pullback(
        self, run: Forward, tensors: Tensors, variables: Sequence[str], graph: bool = False
    ) -> tuple[Tensors, Callable[[Tensors], Tensors]]:
        def only(names: Sequence[str] | None) -> tuple[Tensors, Any]:
            given = self.own(tensors)

            def part(moved: Tensors) -> Tensors:
                outputs = run(given | moved)
                return outputs if names is None else {name: outputs[name] for name in names}

            return jax.vjp(part, {name: given[name] for name in variables})

        outputs, whole = only(None)

        def back(cotangents: Tensors) -> Tensors:
            """A cotangent is absent where its output is not used."""
            pull = whole if cotangents.keys() == outputs.keys() else only([*cotangents])[1]
            return dict(pull(cotangents)[0])

        return outputs, back

    def pushforward(self, run: Forward, tensors: Tensors, tangents: Tensors) -> Tensors:
        point = {name: tensors[name] for name in tangents}
        if self._linearize:
            return dict(jax.linearize(lambda moved: run(tensors | moved), point)[1](tangents))
        return dict(jax.jvp(lambda moved: run(tensors | moved), (point,), (tangents,))[1])
