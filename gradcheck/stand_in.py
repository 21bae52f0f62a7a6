"""Putting the drop-ins in place of the frameworks' checkers, and hearing what becomes of each call.

pytest imports this before a project's own conftest.py, which may still have to configure its framework. So
nothing is imported here, and a checker is replaced when its module is.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any, Literal

Confirmation = Literal["confirmed", "mostly unjudged", "found wrong", "left to the old checker"]
Listener = Callable[[Confirmation, str], None]

# Where each framework defines its checkers, with the module of our drop-ins and their names.
_CHECKERS = {
    "torch.autograd.gradcheck": ("gradcheck.torch", ("gradcheck", "gradgradcheck")),
    "jax._src.public_test_util": ("gradcheck.jax", ("check_grads", "check_jvp", "check_vjp")),
}

listeners: list[Listener] = []
"""They are told of each call, and why it was not confirmed. While there is one, no drop-in warns."""


@contextmanager
def replacing(listener: Listener) -> Iterator[None]:
    """Within this, the frameworks' checkers are the drop-ins under whatever name they are imported."""
    finder = _Finder()
    for name in _CHECKERS.keys() & sys.modules.keys():
        finder.replace_in(sys.modules[name])
    sys.meta_path.insert(0, finder)
    listeners.append(listener)
    try:
        yield
    finally:
        listeners.remove(listener)
        sys.meta_path.remove(finder)
        _rebind({id(ours): ours.__wrapped__ for ours in finder.stand_ins})


class _Finder:
    def __init__(self) -> None:
        self.stand_ins: list[Any] = []

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _CHECKERS or not (spec := PathFinder.find_spec(name, path)) or not spec.origin:
            return None
        replace_in = self.replace_in

        class Loader(SourceFileLoader):
            def exec_module(self, module: ModuleType) -> None:
                super().exec_module(module)
                replace_in(module)

        spec.loader = Loader(name, spec.origin)
        return spec

    def replace_in(self, module: ModuleType) -> None:
        our_module, names = _CHECKERS[module.__name__]
        made = [_stand_in(getattr(module, name), our_module, name) for name in names]
        self.stand_ins += made
        _rebind({id(ours.__wrapped__): ours for ours in made})


def _stand_in(checker: Callable[..., Any], our_module: str, name: str) -> Any:
    @wraps(checker)
    def ours(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return getattr(import_module(our_module), name)(*args, **kwargs)

    return ours


def _rebind(by_identity: dict[int, Any]) -> None:
    """Replace some objects in every module that has imported them."""
    for module in [*sys.modules.values()]:
        # A lazy module would load itself if it were asked for its attributes.
        names = object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}
        names.update(
            {name: by_identity[id(value)] for name, value in names.items() if id(value) in by_identity}
        )
