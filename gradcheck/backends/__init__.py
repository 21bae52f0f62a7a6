"""Backends: finding them, calling them, and surviving them.

A worker in another interpreter imports this package with only numpy and onnx at hand, so no module
here imports anything else, ours included (`errors`, `phrases` and `protos` apart), until it is needed.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING, Any

from gradcheck.backends.builtin import BUILTINS, Builtin, Command, Mode, Scope
from gradcheck.backends.loading import (
    ENTRY_POINT_GROUP,
    UNKNOWN_VERSION,
    import_module,
    load,
    switch_off_telemetry,
)

if TYPE_CHECKING:
    from gradcheck.backends.engine import Engine, Session, open_backend
    from gradcheck.backends.values import RuntimeValue

_HOMES = {"Engine": "engine", "Session": "engine", "open_backend": "engine", "RuntimeValue": "values"}

__all__ = [
    "BUILTINS",
    "ENTRY_POINT_GROUP",
    "UNKNOWN_VERSION",
    "Builtin",
    "Command",
    "Engine",
    "Mode",
    "RuntimeValue",
    "Scope",
    "Session",
    "adapters",
    "excerpt",
    "gradient_node",
    "import_module",
    "isolation",
    "literals",
    "load",
    "nested",
    "open_backend",
    "signatures",
    "switch_off_telemetry",
    "tables",
    "values",
    "weights",
]


def __getattr__(name: str) -> Any:
    """These load onnx, and a worker is started before that."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_import_module(f"{__name__}.{_HOMES[name]}"), name)
