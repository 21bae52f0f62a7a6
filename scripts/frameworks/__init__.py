"""Functions of PyTorch and JAX at sample inputs, each with its right gradient and two wrong twins."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

DTYPES = ("float64", "float32")
TWINS = ("right", "times 1.01", "one element")

# A gradient with no element above this is zero but for rounding, and scaling it does not make it wrong.
LEAST_GRADIENT = 1e-4


@dataclass(frozen=True)
class Sample:
    name: str
    index: int
    dtype: str
    args: tuple[Any, ...]
    has_gradient: bool
    twin: Callable[[str], Callable[..., Any]]
    """The function, with its gradient as one of `TWINS`."""
    peer: Callable[[Callable[..., Any]], str]
    """The verdict of the framework's own checker on such a function."""

    def __str__(self) -> str:
        return f"{self.name} #{self.index} {self.dtype}"
