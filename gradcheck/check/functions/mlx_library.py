"""MLX's arrays, and the modules whose state a check must leave as it was."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gradcheck.backends.adapters.frameworks import mlx_autodiff
from gradcheck.backends.tables import Framework
from gradcheck.check.functions.framework_library import FrameworkLibrary
from gradcheck.check.functions.libraries import package_of


class Mlx(FrameworkLibrary):
    name = "MLX"

    def __init__(self) -> None:
        super().__init__(Framework.of(mlx_autodiff))
        self._modules: list[tuple[Any, Any]] = []

    def borrow_function(self, fn: Any) -> None:
        held = [fn, getattr(fn, "__self__", None)]
        if inspect.isfunction(fn):
            found = inspect.getclosurevars(fn)
            held += [*found.nonlocals.values(), *found.globals.values()]
        modules = [value for value in held if package_of(value) == "mlx" and isinstance(value, dict)]
        self._modules += [(module, module.parameters()) for module in modules]  # type: ignore[attr-defined]

    def reset(self) -> None:
        for module, parameters in self._modules:
            module.update(parameters)

    @contextmanager
    def session(self) -> Iterator[None]:
        try:
            with super().session():
                yield
        finally:
            self.reset()
