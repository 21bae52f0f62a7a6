"""An engine's arrays and its autodiff: all that a table and `gradcheck(fn, ...)` need to know of it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

Transform = Callable[
    [Callable[..., Sequence[Any]], list[Any], list[Any]], tuple[Sequence[Any], Sequence[Any]]
]
"""From a function, its inputs and some seeds, to its outputs and their gradients or tangents."""


@dataclass(frozen=True)
class Framework:
    array: Callable[[np.ndarray], Any]
    to_numpy: Callable[[Any], Any] = np.asarray
    vjp: Transform | None = None
    jvp: Transform | None = None
    context: Callable[[], AbstractContextManager[object]] = nullcontext
    """Entered around each call."""

    @classmethod
    def of(cls, module: ModuleType) -> "Framework":
        """From a module that defines the four functions."""
        return cls(module.array, module.to_numpy, module.vjp, module.jvp)

    def read(self, tensor: Any) -> np.ndarray:
        """An array that shares no memory with the engine."""
        return np.array(self.to_numpy(tensor))

    def derive(
        self, kind: str, function: Callable[..., Sequence[Any]], inputs: list[Any], seeds: list[Any]
    ) -> tuple[Sequence[Any], Sequence[Any]]:
        """Call `vjp` or `jvp`, and hold its answer to the contract. `None` stands for zeros."""
        if (transform := getattr(self, kind)) is None:
            raise NotImplementedError(f"the table has no {kind}")
        answer = transform(function, inputs, seeds)
        is_pair = isinstance(answer, tuple | list) and len(answer) == 2
        if not (is_pair and all(isinstance(part, tuple | list) for part in answer)):
            what = "gradients" if kind == "vjp" else "tangents"
            raise TypeError(f"the table's {kind} must return (outputs, {what}), each of them a list")
        outputs, found = answer
        if len(found) != len(wanted := inputs if kind == "vjp" else outputs):
            raise TypeError(f"the table's {kind} gave {len(found)} derivatives for {len(wanted)} values")
        return outputs, found


@dataclass(frozen=True)
class Idiom(Framework):
    """The same calls as an engine's users write them, for a reproducer. It need not serve every case."""

    vjp_within_jvp: Transform | None = None
    unapplied: Sequence[object] = ()
    """Transforms that cannot be run on a recording, such as a compiler of Python."""
