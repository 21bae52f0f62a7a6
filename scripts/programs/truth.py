"""A program's gradient to 60 digits: the chain rule over single mpmath numbers, with no rounding to any type.

NumPy calls the methods of `Number` for the elements of an object array. A maximum or a sort is then a matter
of comparisons, and no operation on tensors needs a derivative.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import mpmath
import numpy as np

from programs.operations import operations_of
from programs.program import Program, eps

mp = mpmath.MPContext()
mp.dps = 60

# Values that differ by no more than this many eps of their size may swap places once they are rounded.
TIE_EPS = 4


class Number:
    """A value on a tape. Each link holds an operand, the slope by it, and the size of that slope's terms."""

    __slots__ = ("at_kink", "eps", "gradient", "links", "tape", "terms", "value")

    def __init__(self, tape: list["Number"], value: Any, eps: float, links: tuple = ()) -> None:
        self.tape, self.value, self.eps, self.links = tape, value, eps, links
        self.gradient, self.terms, self.at_kink = mp.zero, 0.0, False
        tape.append(self)

    def then(self, value: Any, slope: Any, terms: Any = None) -> "Number":
        return Number(self.tape, value, self.eps, ((self, slope, abs(float(terms or slope))),))

    def _join(self, other: Any, rule: Callable[[Any, Any], tuple]) -> "Number":
        other = self._lift(other)
        value, left, right = rule(self.value, other.value)
        links = (self, left, abs(float(left))), (other, right, abs(float(right)))
        return Number(self.tape, value, max(self.eps, other.eps), links)

    def _lift(self, other: Any) -> "Number":
        return other if isinstance(other, Number) else Number(self.tape, mp.mpf(other), 0.0)

    def _gap(self, other: Any) -> Any:
        other = self._lift(other)
        gap = self.value - other.value if self.value != other.value else mp.zero
        size = min(abs(self.value), abs(other.value))
        if abs(gap) <= TIE_EPS * max(self.eps, other.eps) * size:
            self.at_kink = other.at_kink = True
        return gap

    def __add__(self, other: Any) -> "Number":
        return self._join(other, lambda a, b: (a + b, 1, 1))

    def __sub__(self, other: Any) -> "Number":
        return self._join(other, lambda a, b: (a - b, 1, -1))

    def __mul__(self, other: Any) -> "Number":
        return self._join(other, lambda a, b: (a * b, b, a))

    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> "Number":
        return self._join(other, lambda a, b: (a / b, 1 / b, -a / (b * b)))

    def __neg__(self) -> "Number":
        return self.then(-self.value, -1)

    def __abs__(self) -> "Number":
        return -self if self < 0 else self

    def __lt__(self, other: Any) -> bool:
        return self._gap(other) < 0

    def __le__(self, other: Any) -> bool:
        return self._gap(other) <= 0

    def __gt__(self, other: Any) -> bool:
        return self._gap(other) > 0

    def __ge__(self, other: Any) -> bool:
        return self._gap(other) >= 0

    def __float__(self) -> float:
        return float(self.value)

    def sin(self) -> "Number":
        """Near a crest the slope is what is left of the argument's digits."""
        cosine, sine = mp.cos_sin(self.value)
        return self.then(sine, cosine, max(abs(cosine), min(1, abs(self.value))))

    def tanh(self) -> "Number":
        value = mp.tanh(self.value)
        return self.then(value, 1 - value**2, 1 + value**2)

    def exp(self) -> "Number":
        value = mp.exp(self.value)
        return self.then(value, value)

    def log(self) -> "Number":
        return self.then(mp.log(self.value), 1 / self.value)

    def sqrt(self) -> "Number":
        value = mp.sqrt(self.value)
        return self.then(value, 1 / (2 * value))

    def rounded(self, dtype: np.dtype) -> "Number":
        return Number(self.tape, self.value, max(self.eps, eps(dtype)), ((self, 1, 1.0),))

    def fixed_point(self) -> "Number":
        """By Newton's method. The slope follows from differentiating y = a + sin(y) / 4."""
        y = self.value
        for _ in range(10):
            cosine, sine = mp.cos_sin(y)
            y -= (y - self.value - sine / 4) / (1 - cosine / 4)
        return self.then(y, 1 / (1 - cosine / 4))


def _solve(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Gauss-Jordan elimination, with row pivoting."""
    rows = list(np.hstack([a, b]))
    for column in range(len(a)):
        rows[column:] = sorted(rows[column:], key=lambda row: -abs(row[column].value))
        pivot = rows[column] / rows[column][column]
        rows = [pivot if at == column else row - pivot * row[column] for at, row in enumerate(rows)]
    return np.array(rows)[:, len(a) :]


def _softmax(x: np.ndarray) -> np.ndarray:
    """The shift is a plain number, since a tie for the maximum is no kink here."""
    powers = np.exp(x - x.astype(float).max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)


def _each(function: Callable[[Any], Any], array: np.ndarray) -> np.ndarray:
    return np.frompyfunc(function, 1, 1)(array)


def _cast(x: np.ndarray, to: np.dtype) -> np.ndarray:
    return _each(lambda number: number.rounded(to), x)


_OPERATIONS = operations_of(np) | {
    "cast": _cast,
    "autocast_matmul": lambda a, b, via: _cast(a, via) @ _cast(b, via),
    "softmax": _softmax,
    "solve": _solve,
    "fixed_point": lambda a, tolerance: _each(Number.fixed_point, a),
}


@dataclass(frozen=True)
class Gradient:
    value: np.ndarray
    terms: np.ndarray
    """The sum of the sizes of all terms, which may cancel in `value`."""
    at_kink: np.ndarray
    """Whether an element feeds a tie, exactly or within rounding. Its `value` is then that of one side."""


def true_gradients(
    program: Program, cotangents: list[np.ndarray], point: Mapping[str, np.ndarray] | None = None
) -> dict[str, Gradient]:
    """By each input, at the program's own point or at another, whose elements may be mpmath numbers."""
    tape: list[Number] = []

    def lifted(name: str, array: np.ndarray) -> np.ndarray:
        if array.dtype == bool:
            return array
        rounding = eps(program.dtype(name))
        exact = array if array.dtype == object else array.astype(float)
        return _each(lambda value: Number(tape, mp.mpf(value), rounding), exact)

    given = {**program.constants, **(point or program.inputs)}
    values = program.run(_OPERATIONS, {name: lifted(name, array) for name, array in given.items()})
    for name, cotangent in zip(program.outputs, cotangents, strict=True):
        for number, weight in zip(values[name].flat, cotangent.astype(float).flat, strict=True):
            number.gradient += weight
            number.terms += abs(weight)
    for number in reversed(tape):
        for operand, slope, terms in number.links:
            if slope and number.terms:
                operand.gradient += number.gradient * slope
                operand.terms += number.terms * terms
            if slope and number.at_kink:
                operand.at_kink = True
    return {
        name: Gradient(
            _each(lambda number: number.gradient, values[name]).astype(float),
            _each(lambda number: number.terms, values[name]).astype(float),
            _each(lambda number: number.at_kink, values[name]).astype(bool),
        )
        for name in program.inputs
    }
