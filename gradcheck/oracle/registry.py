"""The kernels, by domain and operator name."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Literal, TypeAlias, TypeVar

from gradcheck.errors import InputError
from gradcheck.oracle.values import Array, RuntimeValue
from gradcheck.protos import canonical_domain

F = TypeVar("F", bound=Callable[..., Any])

# A piecewise kernel passes the branch that it would take through `choose`, and follows the answer.
Choose: TypeAlias = Callable[[Array], Array]
# A kernel passes a position or a mean that it has computed through `inexact`, so that jitter can round it.
Inexact: TypeAlias = Callable[[Array], Array]
# Where the standard can be read in two ways, a kernel passes the point at issue through `disputed`, as a
# clause for a message. It follows the other reading if the answer is True, and otherwise its own.
Disputed: TypeAlias = Callable[[str], bool]
# Always, never, or a function of the node's plain inputs and of those attributes that it names.
Trait: TypeAlias = bool | Callable[..., Any]
# What an operator does, for code that reads a graph without running it.
Action: TypeAlias = Literal[
    "reshape",  # gives all the elements of its first input, in the same order
    "move",  # reorders, drops or repeats those elements, in a regular pattern
    "gather",  # picks among them by a tensor of indices
    "convert",  # gives the same amounts in another type
    "round",  # gives a whole number near each element
    "compare",  # tells only which elements are larger, or equal
    "measure",  # gives the shape or the length of its input
    "fill",  # makes a new tensor in the shape of its input
    "contract",  # sums the products of its inputs, as a dense or a convolutional layer does
    "recur",  # is a recurrent layer
    "optimize",  # is the step of an optimizer
]


class OpenPoint(str):
    """A point at issue with more readings than the kernel knows, so that no output can be called wrong."""


@dataclass(frozen=True)
class Kernel:
    """An operator's forward function. Inputs are passed by position and attributes by name.

    A parameter that is an attribute in old opsets and an input in new ones thus needs no code. Five
    parameter names ask for more: `node`, `choose`, `inexact`, `disputed` and `frame`.
    """

    function: Callable[..., Any]
    fixed: tuple[int, ...] = ()  # structural inputs: they arrive without the points axis, never jittered
    sizing: tuple[int, ...] = ()  # inputs whose values can multiply its result's size or its work
    unjittered: tuple[int, ...] = ()  # other inputs that rounding does not reach
    pointwise: bool = False  # takes and gives plain values, and is called once per point
    raw: bool = False  # does no arithmetic itself, so it takes floats of any width
    discrete: bool = False  # its outputs are exact whatever the rounding of its inputs
    random: Trait = False  # it draws numbers, which differ between backends
    unordered: Trait = False  # its result depends on an order that the standard leaves open
    shown_by: int | None = None  # the output that shows such a draw or order, which it passes to `choose`
    singular: Trait = False  # where in its output the slope is infinite
    undefined: Trait = False  # where in its first input there is no derivative, and its formula gives 0 / 0
    disputed: Trait = False  # for a kernel without that parameter: the point at issue, if this call meets one
    absolute: bool = False  # accurate to a few eps of 1, and not of a small result: it clamps or cancels
    gated: bool = False  # that error is multiplied by its second input
    computes_in: int | None = None  # an input in whose own type, which may be narrower, a part is computed
    selects: bool = False  # it reads values that it discards, and so may hide some that are not finite
    chained: bool = False  # it takes one branch after another, so the chain rule crosses its own kinks
    terms: Trait = False  # the length of its longest sum, unless that is its input's size over its output's
    branches: Trait = False  # for a kernel without `choose`: the branch that each element takes
    opaque: bool = False  # it may have kinks that it does not declare

    @cached_property
    def parameters(self) -> frozenset[str]:
        return frozenset(inspect.signature(self.function).parameters)

    @cached_property
    def takes_any_attribute(self) -> bool:
        return _takes_any(self.function)


def _takes_any(function: Callable[..., Any]) -> bool:
    return any(
        parameter.kind is parameter.VAR_KEYWORD
        for parameter in inspect.signature(function).parameters.values()
    )


@cache
def _wanted(trait: Callable[..., Any]) -> Collection[str] | None:
    return None if _takes_any(trait) else inspect.signature(trait).parameters


def apply_trait(trait: Trait, inputs: Sequence[RuntimeValue], attributes: Mapping[str, Any]) -> Any:
    """What a trait says of one call. The inputs have no points axis."""
    if not callable(trait):
        return trait
    wanted = _wanted(trait)
    return trait(
        *inputs, **{key: value for key, value in attributes.items() if wanted is None or key in wanted}
    )


KERNELS: dict[tuple[str, str], Kernel] = {}
# Apart from the kernels, so that an operator keeps its action when a user replaces its forward.
_OPERATORS_BY_ACTION: dict[Action, set[str]] = defaultdict(set)


def operators_that(*actions: Action) -> frozenset[str]:
    """The names of the operators that do any of these."""
    return frozenset(name for action in actions for name in _OPERATORS_BY_ACTION[action])


def kernel(*names: str, domain: str = "", does: Action | None = None, **traits: Any) -> Callable[[F], F]:
    """Register a built-in kernel. `traits` are the fields of `Kernel`."""

    def register(function: F) -> F:
        for name in names:
            KERNELS[canonical_domain(domain), name] = Kernel(function, **traits)
        if does:
            _OPERATORS_BY_ACTION[does].update(names)
        return function

    return register


def forward(
    name: str,
    domain: str = "",
    *,
    branches: Callable[..., Any] | None = None,
    singular: Callable[..., Any] | None = None,
    random: Trait = False,
    unordered: Trait = False,
    disputed: Callable[..., str | None] | None = None,
    absolute: bool = False,
    chained: bool = False,
) -> Callable[[F], F]:
    """Register the float64 forward function of an operator, for the oracle.

    The function takes the node's inputs by position, as NumPy arrays (None for an omitted one), and its
    attributes by name. It returns an array, or a tuple of them, and must not write into its inputs::

        @forward("Ramp", domain="com.example", branches=lambda x: x > 0)
        def ramp(x, slope=1.0):
            return slope * np.maximum(x, 0)

    The keywords declare where backends may rightly differ. Those that are functions take the same inputs,
    and any attributes that they name. `branches` gives the piece that each element is on, and `singular`
    where the output has an infinite slope. `disputed` says in a clause why a call has more than one
    right answer, if it has. docs/rules.md describes them all.
    """
    for keyword, trait in {"branches": branches, "singular": singular, "disputed": disputed}.items():
        if trait is not None and not callable(trait):
            raise InputError(f"`{keyword}` must be a function of the operator's inputs, not {trait!r}")
    return kernel(
        name,
        domain=domain,
        pointwise=True,
        opaque=branches is None,
        branches=branches or False,
        singular=singular or False,
        random=random,
        unordered=unordered,
        disputed=disputed or False,
        absolute=absolute,
        chained=chained,
    )
