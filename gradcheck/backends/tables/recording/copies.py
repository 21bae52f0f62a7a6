"""Copies of a table's functions that see stand-ins wherever the originals see the engine."""

import builtins
import sys
from collections import deque
from collections.abc import Iterator
from functools import cached_property, partial
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, Literal

import numpy as np

from gradcheck.backends.tables.recording.recorder import Recorder, is_plain

CodeOwner = Literal["plain", "numpy", "table", "engine"]
"""`plain` code just runs. The table's runs too, on stand-ins. Calls of the engine are noted."""

_OUR_TABLES = ("gradcheck.backends.tables.", "gradcheck.backends.adapters.")
_HELPERS = ("gradcheck", "onnx", "ml_dtypes")
# `torch.nn.functional.relu` is two modules below its package.
_DEEPEST = 2


class Origins:
    """Whose a function is, and under what name a script finds one of the engine's."""

    def __init__(self) -> None:
        self._owners: dict[str, CodeOwner] = {}

    def owner(self, value: object) -> CodeOwner:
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

    def _is(self, owner: CodeOwner, value: object) -> bool:
        return type(value) is ModuleType and self.owner(value) == owner


def module_of(value: object) -> str:
    """That which defines a function, a class, a method of a compiled class, or an object's class."""
    return _attribute(_attribute(value, "__objclass__") or value, "__module__") or type(value).__module__


def _attribute(value: object, name: str) -> Any:
    try:
        return getattr(value, name, None)
    except Exception:  # A lazy object may raise anything.
        return None


def _owner(module: str) -> CodeOwner:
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


class Copier:
    def __init__(self, recorder: Recorder, origins: Origins) -> None:
        self._recorder, self._origins = recorder, origins
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._builtins = vars(builtins) | {"__import__": self._import}

    def copy(self, value: Any, alias: str = "") -> Any:
        """`alias` is the name under which the table's code knows it."""
        if is_plain(value):
            return value
        if type(value) in (tuple, list):
            return type(value)(map(self.copy, value))
        if type(value) is dict:
            return {key: self.copy(item) for key, item in value.items()}
        if type(value) is partial:
            return partial(self.copy(value.func), *self.copy(value.args), **self.copy(value.keywords))
        owner = self._origins.owner(value)
        if isinstance(value, ModuleType):
            return self._module(value, alias)
        if owner == "engine":
            code = self._name(value)
            is_wrapper = not code and isinstance(value, FunctionType)
            return self._function(value) if is_wrapper else self._recorder.named(value, code)
        if owner == "numpy" and not isinstance(value, type) and callable(value):
            name = getattr(value, "__name__", "")
            return self._recorder.named(value, f"np.{name}" if getattr(np, name, None) is value else "")
        if owner == "table" and hasattr(value, "cache_clear"):
            return self.copy(value.__wrapped__)
        return self._function(value) if owner == "table" and isinstance(value, FunctionType) else value

    def _module(self, module: ModuleType, alias: str) -> Any:
        owner, name = self._origins.owner(module), module.__name__
        if owner == "engine":
            symbol = self._recorder.listing.imported(name, "", alias or name.rpartition(".")[2])
            return self._recorder.named(module, symbol)
        if owner == "numpy":
            return self._recorder.named(module, "np" + name.removeprefix("numpy"))
        return _TableModule(self, module) if owner == "table" else module

    def _name(self, value: Any) -> str:
        """The source of one of the engine's objects. Empty if it has none."""
        listing = self._recorder.listing
        if path := self._origins.path(value):
            module, alias, attributes = path
            return listing.imported(module.__name__, "", alias) + attributes
        name = str(getattr(value, "__name__", ""))
        packages = module_of(value).split(".")
        for package in (".".join(packages[: depth + 1]) for depth in range(len(packages))):
            if getattr(sys.modules.get(package), name, None) is value:
                return listing.imported(package, name, name)
        return ""

    def _function(self, function: FunctionType) -> Any:
        if id(function) in self._copies:
            return self._copies[id(function)][1]
        names = {"__builtins__": self._builtins, "__name__": function.__globals__.get("__name__")}
        cells = tuple(CellType() for _ in function.__closure__ or ())
        copy = FunctionType(function.__code__, names, function.__name__, None, cells)
        self._copies[id(function)] = function, copy  # The original stays alive, and so keeps its id.
        copy.__defaults__ = self.copy(function.__defaults__)
        copy.__kwdefaults__ = self.copy(function.__kwdefaults__)
        for name in function.__globals__.keys() & set(_names_in(function.__code__)):
            names[name] = self.copy(function.__globals__[name], name)
        for cell, original in zip(cells, function.__closure__ or (), strict=True):
            cell.cell_contents = self.copy(original.cell_contents)
        return copy

    def _import(self, *arguments: Any, **keywords: Any) -> Any:
        return self.copy(__import__(*arguments, **keywords))


class _TableModule:
    def __init__(self, copier: Copier, module: ModuleType) -> None:
        self._copier, self._module = copier, module

    def __getattr__(self, name: str) -> Any:
        return self._copier.copy(getattr(self._module, name), name)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
