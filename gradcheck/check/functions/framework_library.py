"""An engine that is known only by its arrays, its `vjp` and its `jvp`, as a table knows it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

import numpy as np

from gradcheck.backends.tables import Framework
from gradcheck.check.functions.libraries import Forward, Library, Tensors
from gradcheck.numeric import Array


class FrameworkLibrary(Library):
    name = "the engine"
    has_strides = False
    has_autodiff = True
    repeats_outputs = True

    def __init__(self, framework: Framework) -> None:
        super().__init__()
        self.framework = framework

    def is_tensor(self, value: Any) -> bool:
        return super().is_tensor(value) or isinstance(value, type(self.make(np.zeros(1, np.float32))))

    def is_inexact(self, value: Any) -> bool:
        """Under its autodiff, an array's values may be out of reach."""
        dtype = str(getattr(value, "dtype", ""))
        return "float" in dtype or "complex" in dtype or super().is_inexact(value)

    @cached_property
    def conjugates(self) -> bool:  # type: ignore[override]
        """Engines differ in this. The gradient of i z tells."""
        one = [self.make(np.ones(1, np.complex64))]
        with suppress(Exception):  # It has no complex numbers.
            return bool(
                self.to_array(self.framework.derive("vjp", lambda z: [z * 1j], one, one)[1][0]).imag > 0
            )
        return False

    def apart(self, tensors: Tensors) -> Tensors:
        """Arrays that a function may write into, which autodiff still follows."""
        return {name: x * 1 if hasattr(x, "__mul__") else x for name, x in tensors.items()}

    def to_array(self, tensor: Any) -> Array:
        is_plain = isinstance(tensor, np.ndarray | np.generic | float | complex | list)
        return np.asarray(self.framework.to_numpy(self.make(np.asarray(tensor)) if is_plain else tensor))

    def make(self, array: Array, like: Any = None) -> Any:
        return self.framework.array(np.array(array))

    def beside(self, array: Array, tensor: Any, layout: Array | None = None) -> Any:
        return self.make(array, tensor)

    def borrow(self, tensor: Any) -> None:
        """A function gets copies."""

    def own(self, tensors: Tensors) -> Tensors:
        return {name: self.make(self.to_array(x)) for name, x in tensors.items()}

    @contextmanager
    def session(self) -> Iterator[None]:
        with super().session(), self.framework.context():
            yield

    def pullback(
        self, run: Forward, tensors: Tensors, variables: Sequence[str], graph: bool = False
    ) -> tuple[Tensors, Callable[[Tensors], Tensors]]:
        def back(cotangents: Tensors) -> Tensors:
            """A cotangent is absent where its output is not used."""
            if not cotangents:
                return dict.fromkeys(variables)
            function = self._on_lists(run, tensors, variables, list(cotangents))
            inputs = [tensors[name] for name in variables]
            found = self.framework.derive("vjp", function, inputs, list(cotangents.values()))[1]
            return dict(zip(variables, found, strict=True))

        return run(self.apart(tensors)), back

    def pushforward(self, run: Forward, tensors: Tensors, tangents: Tensors) -> tuple[Tensors, Tensors]:
        names: list[str] = []
        function = self._on_lists(run, tensors, list(tangents), names)
        inputs = [tensors[name] for name in tangents]
        outputs, moved = self.framework.derive("jvp", function, inputs, list(tangents.values()))
        return dict(zip(names, outputs, strict=True)), dict(zip(names, moved, strict=True))

    def _on_lists(
        self, run: Forward, tensors: Tensors, variables: Sequence[str], names: list[str]
    ) -> Callable[..., list[Any]]:
        """From the variables to the outputs in `names`. If that is empty, all are entered in it."""

        def function(*moved: Any) -> list[Any]:
            outputs = run(self.apart(tensors | dict(zip(variables, moved, strict=True))))
            names[:] = names or outputs
            return [outputs[name] for name in names]

        return function
