"""The backends that have a name, described without importing them."""

from dataclasses import dataclass
from typing import Literal

Mode = Literal["lowered", "native"]


@dataclass(frozen=True)
class Builtin:
    """A backend that ships with gradcheck."""

    name: str
    adapter: str
    """`module:class` under `gradcheck.backends.adapters`."""
    distributions: tuple[str, ...]
    """The names under which the engine is published."""
    modes: tuple[Mode, ...]
    """The modes in which it is of use, the default first."""
    summary: str
    install: str = "pip install ."
    """The command that installs it, from a clone of gradcheck."""
    own_interpreter: bool = False
    """Whether its requirements conflict with ours, so that it is run with `--python`."""


_ONNXRUNTIME = ("onnxruntime", "onnxruntime-gpu")

BUILTINS = {
    builtin.name: builtin
    for builtin in (
        Builtin(
            "onnxruntime",
            "onnxruntime:OnnxRuntime",
            _ONNXRUNTIME,
            ("lowered",),
            "ONNX Runtime on the CPU, graph optimisations on",
        ),
        Builtin(
            "onnxruntime-noopt",
            "onnxruntime:Unoptimized",
            _ONNXRUNTIME,
            ("lowered",),
            "ONNX Runtime on the CPU, graph optimisations off",
        ),
        Builtin("reference", "reference:Reference", ("onnx",), ("lowered",), "onnx.reference"),
        Builtin(
            "precise",
            "precise:Precise",
            ("gradcheck",),
            ("lowered",),
            "each node in float64, then rounded to its type",
        ),
    )
}
