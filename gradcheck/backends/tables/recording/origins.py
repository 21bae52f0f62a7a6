"""Whose a function is, and under what name a script finds one of the engine's."""

import sys
from collections import deque
from functools import cached_property
from types import ModuleType
from typing import Any, Literal

Owner = Literal["plain", "numpy", "table", "engine"]
"""`plain` code just runs. The table's runs too, on stand-ins. Calls of the engine are noted."""

_OUR_TABLES = ("gradcheck.backends.tables.", "gradcheck.backends.adapters.")
_HELPERS = ("gradcheck", "onnx", "ml_dtypes")
# `torch.nn.functional.relu` is two modules below its package.
_DEEPEST = 2


class Origins:
    def __init__(self) -> None:
        self._owners: dict[str, Owner] = {}

    def owner(self, value: object) -> Owner:
        module = value.__name__ if isinstance(value, ModuleType) else module_of(value)
        if module not in self._owners:
            self._owners[module] = _owner(module)
        return self._owners[module]

    def path(self, value: object) -> tuple[ModuleType, str, str] | None:
        """A module that a table imports, its name there, and the attributes that lead on to the value."""
        return self._paths.get(id(value))

    @cached_property
    def _paths(self) -> dict[int, tuple[ModuleType, str, str]]:
        """Nearer names first, but a function's own name before any other."""
        tables = [module for module in list(sys.modules.values()) if self._is("table", module)]
        queue = deque(
            (module, alias, module, "")
            for table in tables
            for alias, module in vars(table).items()
            if self._is("engine", module)
        )
        own: dict[int, tuple[ModuleType, str, str]] = {}
        other: dict[int, tuple[ModuleType, str, str]] = {}
        seen = set()
        while queue:
            root, alias, module, path = queue.popleft()
            if id(module) in seen:
                continue
            seen.add(id(module))
            for name, member in vars(module).items():
                if name.startswith("_"):
                    continue
                if not issubclass(type(member), ModuleType):
                    is_own = callable(member) and _attribute(member, "__name__") == name
                    (own if is_own else other).setdefault(id(member), (root, alias, f"{path}.{name}"))
                elif path.count(".") < _DEEPEST and member.__name__.startswith(f"{root.__name__}."):
                    queue.append((root, alias, member, f"{path}.{name}"))
        return other | own

    def _is(self, owner: Owner, value: object) -> bool:
        return type(value) is ModuleType and self.owner(value) == owner


def module_of(value: object) -> str:
    """That which defines a function, a class, a method of a compiled class, or an object's class."""
    return _attribute(_attribute(value, "__objclass__") or value, "__module__") or type(value).__module__


def _attribute(value: object, name: str) -> Any:
    try:
        return getattr(value, name, None)
    except Exception:  # A lazy object may raise anything.
        return None


def _owner(module: str) -> Owner:
    package = module.partition(".")[0]
    if module.startswith(_OUR_TABLES):
        return "table"
    if package in sys.stdlib_module_names or package in _HELPERS:
        return "plain"
    if package == "numpy":
        return "numpy"
    members = list(getattr(sys.modules.get(module), "__dict__", {}).values())
    return "table" if any(map(_is_ours, members)) else "engine"


def _is_ours(value: Any) -> bool:
    """A module that holds a table, or anything else of gradcheck, is no part of an engine."""
    if type(value) is ModuleType:
        return value.__name__.partition(".")[0] == "gradcheck"
    is_defined = type(value) in (type, type(_is_ours))
    return str(value.__module__ if is_defined else type(value).__module__).startswith("gradcheck.")
