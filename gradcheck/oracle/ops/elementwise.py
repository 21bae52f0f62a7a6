"""Unary mathematics, broadcasting arithmetic, comparisons and logic."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from gradcheck.numeric import precision_of
from gradcheck.oracle import special
from gradcheck.oracle.registry import Choose, kernel
from gradcheck.oracle.values import FLOAT64, Array, align
from gradcheck.protos import FLOATS

Unary = Callable[[Array], Array]
Binary = Callable[[Array, Array], Array]


def _unary(function: Unary, /, x: Array) -> Array:
    return function(x)


def _binary(function: Binary, /, a: Array, b: Array) -> Array:
    return function(a, b) if a.shape[1:] == b.shape[1:] else function(*align(a, b))


def _staircase(function: Unary, /, x: Array, *, choose: Choose) -> Array:
    """The branch is the result itself."""
    return choose(function(x))


def _comparison(function: Binary, /, a: Array, b: Array, *, choose: Choose) -> Array:
    result = function(*align(a, b))
    return choose(result) if a.dtype == FLOAT64 else result


def _extreme(beats: Binary, /, *inputs: Array, choose: Choose) -> Array:
    """The branch is the index of the input that wins: the first of equals, or a NaN."""
    best, *others = tensors = align(*inputs)
    winner = np.zeros(best.shape, np.intp)
    for index, x in enumerate(others, 1):
        better = beats(x, best) | (x != x)
        best, winner = np.where(better, x, best), np.where(better, index, winner)
    chosen = choose(winner) if best.dtype == FLOAT64 else winner
    if chosen is not winner:
        best = tensors[0]
        for index, x in enumerate(others, 1):
            best = np.where(chosen == index, x, best)
    return best


def _at_zero(x: Array) -> Array:
    """Backends may flush a subnormal number to zero, and its reciprocal overflows anyway."""
    return np.abs(x) <= (precision_of(x.dtype).smallest if x.dtype in FLOATS else 0)


def _at_one(x: Array) -> Array:
    return np.abs(x) == 1


def _unary_kernel(name: str, function: Unary, **traits: Any) -> None:
    kernel(name, **traits)(partial(_unary, function))


_unary_kernel("Acos", np.arccos, singular=_at_one)
_unary_kernel("Acosh", np.arccosh, singular=_at_one)
_unary_kernel("Asin", np.arcsin, singular=_at_one)
_unary_kernel("Asinh", np.arcsinh, absolute=True)
_unary_kernel("Atan", np.arctan)
_unary_kernel("Atanh", np.arctanh, singular=_at_one, absolute=True)
_unary_kernel("BitwiseNot", np.invert)
_unary_kernel("Cos", np.cos)
_unary_kernel("Cosh", np.cosh)
_unary_kernel("Exp", np.exp)
_unary_kernel("Expm1", np.expm1)
_unary_kernel("IsNaN", np.isnan, discrete=True)
_unary_kernel("Log", np.log, singular=_at_zero)
_unary_kernel("Log1p", np.log1p)
_unary_kernel("Neg", np.negative)
_unary_kernel("Not", np.logical_not)
_unary_kernel("Reciprocal", np.reciprocal, singular=_at_zero)
_unary_kernel("Sin", np.sin)
_unary_kernel("Sinh", np.sinh, absolute=True)
_unary_kernel("Sqrt", np.sqrt, singular=_at_zero)
_unary_kernel("Tan", np.tan)
_unary_kernel("Tanh", np.tanh, absolute=True)

_BINARY: dict[str, Binary] = {
    "Add": np.add,
    "And": np.logical_and,
    "BitwiseAnd": np.bitwise_and,
    "BitwiseOr": np.bitwise_or,
    "BitwiseXor": np.bitwise_xor,
    "Mul": np.multiply,
    "Or": np.logical_or,
    "Sub": np.subtract,
    "Xor": np.logical_xor,
}
_ROUNDINGS: dict[str, Unary] = {"Ceil": np.ceil, "Floor": np.floor, "Round": np.rint}
_COMPARISONS: dict[str, Binary] = {
    "Equal": np.equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
}

for _name, _two in _BINARY.items():
    kernel(_name)(partial(_binary, _two))
for _name, _one in _ROUNDINGS.items():
    kernel(_name, does="round", discrete=True)(partial(_staircase, _one))
for _name, _two in _COMPARISONS.items():
    kernel(_name, does="compare", discrete=True)(partial(_comparison, _two))
kernel("Sign", discrete=True)(partial(_staircase, np.sign))
kernel("Max")(partial(_extreme, np.greater))
kernel("Min")(partial(_extreme, np.less))


@kernel("IsInf", discrete=True)
def is_inf(x: Array, *, detect_negative: int, detect_positive: int) -> Array:
    return np.isinf(x) & np.where(np.signbit(x), bool(detect_negative), bool(detect_positive))


@kernel("Erf", absolute=True)
def erf(x: Array) -> Array:
    return special.erf(x.astype(FLOAT64, copy=False)).astype(x.dtype, copy=False)


@kernel("Abs")
def absolute(x: Array, *, choose: Choose) -> Array:
    """The branch is True where the input is kept, and False where it is negated."""
    return np.where(choose(~np.signbit(x) if x.dtype == FLOAT64 else x >= 0), x, -x)


@kernel("Div", singular=lambda a, b: _at_zero(b))
def divide(a: Array, b: Array) -> Array:
    """Integers are rounded toward zero."""
    a, b = align(a, b)
    return (a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b


@kernel("Mod")
def modulo(a: Array, b: Array, *, fmod: int, choose: Choose) -> Array:
    """The branch is the rounded quotient."""
    a, b = align(a, b)
    remainder = np.fmod(a, b) if fmod else np.mod(a, b)
    if a.dtype != FLOAT64:
        return remainder
    quotient = np.rint((a - remainder) / b)
    chosen = choose(quotient)
    return remainder if chosen is quotient else remainder + (quotient - chosen) * b


@kernel("Pow", unjittered=(1,), singular=lambda x, p: _at_zero(x) & (p < 1) & (p != 0))
def power(x: Array, exponent: Array) -> Array:
    """The exponent is not jittered: a negative base needs it whole, and the base's jitter does as much."""
    x, exponent = align(x, exponent)
    if x.dtype.kind in "iu" and exponent.dtype.kind in "iu" and (exponent >= 0).all():
        return np.power(x, exponent.astype(x.dtype))
    if exponent.size == 1 and exponent.item() == 2:
        return x * x
    return np.power(x, exponent, dtype=FLOAT64).astype(x.dtype, copy=False)


@kernel("Sum")
def total(*inputs: Array) -> Array:
    return reduce(np.add, align(*inputs))


@kernel("Mean")
def mean(*inputs: Array) -> Array:
    return total(*inputs) / len(inputs)


@kernel("Where", raw=True, selects=True)
def where(condition: Array, x: Array, y: Array) -> Array:
    condition, x, y = align(condition, x, y)
    return np.where(condition, x, y)
