"""Functions of one element, and arithmetic with broadcasting."""

from typing import Any

from gradcheck.catalog.case import TensorSpec
from gradcheck.catalog.strategies.draft import Draft, recipe

_EXPONENTIAL = {"large": 30.0}  # exp(60) is finite in float32

# The arguments of `Draft.floats` that keep each function in its domain.
_UNARY: dict[str, dict[str, Any]] = {
    **{op: {} for op in ("Abs", "Asinh", "Atan", "Ceil", "Cos", "Erf", "Floor", "Neg", "Round")},
    **{op: {} for op in ("Sign", "Sin", "Tan", "Tanh")},
    **dict.fromkeys(("Cosh", "Exp", "Expm1", "Sinh"), _EXPONENTIAL),
    **{op: {"domain": "unit", "large": 1.1} for op in ("Acos", "Asin", "Atanh", "Log1p")},
    **{op: {"domain": "positive"} for op in ("Log", "Sqrt")},
    "Acosh": {"domain": "above-one", "large": 1},
    "Reciprocal": {"domain": "nonzero"},
}


@recipe(*_UNARY)
def unary(d: Draft) -> None:
    d.node(d.floats(d.shape(), **_UNARY[d.op]))


def operands(d: Draft, count: int, *, broadcast: bool = True) -> list[str]:
    """Inputs that broadcast together, some of which may be the same tensor."""
    shape = d.shape()
    names: list[str] = []
    for _ in range(count):
        again = names and d.rarely(6)
        names.append(d.pick(*names) if again else d.floats(d.broadcastable(shape) if broadcast else shape))
    return names


@recipe("Add", "Sub", "Mul")
def binary(d: Draft) -> None:
    d.node(*operands(d, 2))


@recipe("Sum", "Mean", "Max", "Min")
def variadic(d: Draft) -> None:
    d.node(*operands(d, d.pick(2, 1, 3, 4), broadcast=d.opset >= 8))


@recipe("Div")
def div(d: Draft) -> None:
    shape = d.shape()
    d.node(d.floats(d.broadcastable(shape)), d.floats(d.broadcastable(shape), "nonzero"))


@recipe("Mod")
def mod(d: Draft) -> None:
    shape = d.shape()
    dividend = d.floats(d.broadcastable(shape), large=8, ties=False)
    divisor = d.floats(d.broadcastable(shape), "nonzero", large=1)
    d.node(dividend, divisor, fmod=d.maybe(1) if d.opset >= 28 else 1)


@recipe("Pow")
def power(d: Draft) -> None:
    shape = d.shape()
    left, right = d.broadcastable(shape), d.broadcastable(shape)
    mixed = d.dtype == "bfloat16" and d.opset < 15  # Only the base could be bfloat16 then.
    if not mixed and d.flag():
        d.node(d.floats(left, "positive", large=8), d.floats(right, large=1))
        return
    # Any base has a whole power, which has no gradient for the exponent.
    exponent = d.pick(2, 1, 3, 0, -1, -2)
    kind = d.index_type() if mixed or (d.opset >= 12 and d.flag()) else None
    base = d.floats(left, "any" if exponent >= 0 else "nonzero")
    values = exponent if kind else float(exponent)
    fed = TensorSpec(tuple(right), kind, values=values, frozen=not kind)
    d.node(base, d.add(fed) if d.flag() else d.setting(values, kind))


@recipe("Where")
def where(d: Draft) -> None:
    shape = d.shape()
    d.node(d.mask(d.broadcastable(shape)), *(d.floats(d.broadcastable(shape)) for _ in range(2)))
