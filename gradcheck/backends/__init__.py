"""Backends: finding them, calling them, and surviving them.

A worker in another interpreter imports this package with only numpy and onnx at hand, so no module
here imports anything else, ours included (`errors`, `phrases` and `protos` apart), until it is needed.
"""

from gradcheck.backends.builtin import BUILTINS, Builtin, Command, Mode
from gradcheck.backends.engine import Engine, Session, open_backend
from gradcheck.backends.loading import import_module
from gradcheck.backends.values import Value

__all__ = [
    "BUILTINS",
    "Builtin",
    "Command",
    "Engine",
    "Mode",
    "Session",
    "Value",
    "import_module",
    "open_backend",
]
