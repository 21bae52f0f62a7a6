"""JAX's arrays and transformations."""

import gc
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any

import jax
import numpy as np

from gradcheck.backends.adapters.frameworks import jax_autodiff
from gradcheck.backends.tables import Framework
from gradcheck.check.functions.framework_library import FrameworkLibrary
from gradcheck.check.functions.jax_program import JaxProgram, compiled
from gradcheck.check.functions.libraries import CALL_COST, Forward, Library, Tensors, Watched
from gradcheck.check.functions.programs import FunctionProgram, Survey
from gradcheck.numeric import Array

# A compiled call, with the arrays that go in and come out, takes as long as this many operations.
_CALLS = 5


class JaxLibrary(FrameworkLibrary):
    """What JAX offers beyond a table's engine: its traces, its devices, and a backward that can run again."""

    name = "JAX"
    shows_operations = True

    def __init__(self, linearize: bool = False) -> None:
        super().__init__(Framework.of(jax_autodiff))
        self._linearize, self.conjugates = linearize, True

    is_tensor, is_inexact = Library.is_tensor, Library.is_inexact

    def to_array(self, tensor: Any) -> Array:
        return jax_autodiff.to_numpy(tensor)

    def make(self, array: Array, like: Any = None) -> Any:
        is_placed = isinstance(like, jax.Array) and not isinstance(like, jax.core.Tracer) and like.committed
        return jax.device_put(
            np.array(array), like.sharding if is_placed and like.shape == array.shape else None
        )

    def apart(self, tensors: Tensors) -> Tensors:
        return tensors

    def in_float64(self) -> AbstractContextManager[object]:
        return jax.enable_x64(True)

    def would_leak(self, program: FunctionProgram | None) -> bool:
        """For as long as a trace holds a NumPy array, JAX gives that array the same type in every other."""
        return isinstance(program, JaxProgram) and program.holds_wide_arrays and not jax.config.jax_enable_x64

    def forget_traces(self) -> None:
        jax.clear_caches()  # type: ignore[no-untyped-call, unused-ignore]
        gc.collect()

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
        return [compiled(run), run]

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
            if not cotangents:
                return dict.fromkeys(variables)
            pull = whole if cotangents.keys() == outputs.keys() else only([*cotangents])[1]
            return dict(pull(cotangents)[0])

        return outputs, back

    def pushforward(self, run: Forward, tensors: Tensors, tangents: Tensors) -> tuple[Tensors, Tensors]:
        if not self._linearize:
            return super().pushforward(run, tensors, tangents)
        outputs, linear = jax.linearize(lambda moved: run(tensors | moved), {x: tensors[x] for x in tangents})
        return outputs, linear(tangents)
