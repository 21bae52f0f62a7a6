"""The kernels, by domain and operator name."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias, TypeVar

from gradcheck.oracle.values import Array

F = TypeVar("F", bound=Callable[..., Any])

# A piecewise kernel passes the branch that it would take through `choose`, and follows the answer.
Choose: TypeAlias = Callable[[Array], Array]


@dataclass(frozen=True)
class Kernel:
    """An operator's forward function. Inputs are passed by position and attributes by name.

    A parameter that is an attribute in old opsets and an input in new ones thus needs no code. Three
    parameter names ask for more: `node` (a `Node`), `choose` (a `Choose`) and `frame` (a `Frame`).
    """

    function: Callable[..., Any]
    fixed: tuple[int, ...] = ()  # structural inputs: they arrive without the points axis, never jittered
    unjittered: tuple[int, ...] = ()  # other inputs that rounding does not reach
    pointwise: bool = False  # takes and gives plain values, and is called once per point
    raw: bool = False  # does no arithmetic itself, so it takes floats of any width
    discrete: bool = False  # its outputs are exact whatever the rounding of its inputs

    @cached_property
    def parameters(self) -> frozenset[str]:
        return frozenset(inspect.signature(self.function).parameters)

    @cached_property
    def takes_any_attribute(self) -> bool:
        parameters = inspect.signature(self.function).parameters.values()
        return any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)


KERNELS: dict[tuple[str, str], Kernel] = {}


def canonical(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


def kernel(*names: str, domain: str = "", **traits: Any) -> Callable[[F], F]:
    """Register a built-in kernel. `traits` are the fields of `Kernel`."""

    def register(function: F) -> F:
        for name in names:
            KERNELS[canonical(domain), name] = Kernel(function, **traits)
        return function

    return register


def forward(name: str, domain: str = "") -> Callable[[F], F]:
    """Register the float64 forward function of an operator, for the oracle.

    The function takes the node's inputs by position, as NumPy arrays (None for an omitted one), and its
    attributes by name. It returns an array, or a tuple of them, and must not write into its inputs::

        @forward("Cube", domain="com.example")
        def cube(x, scale=1.0):
            return scale * x**3
    """
    return kernel(name, domain=domain, pointwise=True)
