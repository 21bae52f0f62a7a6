"""What a reproducer asserts: as NumPy's own assertions, in words, and as plain data."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradcheck.backends.excerpt import ResultTensor
from gradcheck.backends.literals import MOST_SPELLED, Literals, plain
from gradcheck.backends.values import RuntimeValue
from gradcheck.numeric import Array, Precision
from gradcheck.suite import tolerances

TensorNames = Mapping[ResultTensor, str]
"""The variable that holds each result in the script."""

# A sum of up to so many elements is written out term by term.
_MOST_TERMS = 6


@dataclass(frozen=True)
class Close:
    """A whole tensor. `expected` is NaN where no single value is right."""

    tensor: ResultTensor
    expected: Array
    allowed: Array
    precision: Precision
    actual: Array | None = None

    @property
    def tensors(self) -> list[ResultTensor]:
        return [self.tensor]

    @property
    def wrong(self) -> Array:
        """The elements of `actual` that are beyond their allowance."""
        return ~(np.abs(np.asarray(self.actual, np.float64) - self.expected) <= self.allowed)

    def lines(self, names: TensorNames, literals: Literals) -> list[str]:
        """With one rtol and atol as an exported test has them, unless those would let the fault pass."""
        name, known, lines = names[self.tensor], np.isfinite(self.expected), []
        expected, allowed = tolerances.shortened(self.expected, self.allowed)
        actual = None if self.actual is None else self.actual.astype(np.float64)[known]
        if not known.all():
            lines = ["# Elsewhere no single value is right.", f"known = {literals.of(known)}"]
            name, expected, allowed = f"{name}[known]", expected[known], allowed[known]
        lines.append(f"expected = {_listed(expected, literals)}")
        if fitted := tolerances.fit([(expected, allowed)], self.precision):
            rtol, atol = fitted
            if actual is None or not np.allclose(actual, expected.ravel(), rtol, atol):
                return [*lines, f"np.testing.assert_allclose({name}, expected, rtol={rtol:g}, atol={atol:g})"]
        bound = _listed(tolerances.rounded_up(allowed), literals)
        return [*lines, f"np.testing.assert_array_less(np.abs({name} - np.array(expected)), {bound})"]

    def words(self) -> tuple[str, str]:
        expected = _shown(tolerances.shortened(self.expected, self.allowed)[0])
        actual = "" if self.actual is None else f"{self.tensor}:\n{_shown(self.actual)}"
        return f"{self.tensor}:\n{expected}", actual

    def table(self) -> dict[str, Any]:
        return {str(self.tensor): {"value": _json(self.expected), "allowed": _json(self.allowed)}}


@dataclass(frozen=True)
class Sum:
    """One element, or several with weights. At a kink, anything within `width` of `expected` is right."""

    weights: Mapping[ResultTensor, Array]
    expected: float
    width: float
    allowed: float
    actual: float

    @property
    def tensors(self) -> list[ResultTensor]:
        return list(self.weights)

    def lines(self, names: TensorNames, literals: Literals) -> list[str]:
        is_element = not self.width and sum(map(np.count_nonzero, self.weights.values())) == 1
        total = self._terms(names, "{}" if is_element else "float({})") or " + ".join(
            f"np.dot({names[tensor]}.ravel()[{literals.of(np.flatnonzero(weights))}], "
            f"{literals.of(weights[weights != 0])})"
            for tensor, weights in self.weights.items()
        )
        lines = []
        if not is_element:
            lines, total = [f"slope = {total}"], "slope"
        if self.width:
            low, high = self._ends
            return [
                *lines,
                f"assert {low!r} <= {total} <= {high!r}, {total}  # any subgradient is right",
            ]
        expected, allowed = self._shortened(self.expected)
        return [*lines, f"np.testing.assert_allclose({total}, {expected!r}, rtol=0, atol={allowed!r})"]

    def words(self) -> tuple[str, str]:
        subject = self._terms({tensor: f"({tensor})" for tensor in self.weights}, "{}")
        subject = subject or "the weighted sum in the script"
        low, high = self._ends
        expected = f"between {low:g} and {high:g}" if self.width else repr(self._shortened(self.expected)[0])
        return f"{subject}: {expected}", f"{subject}: {self.actual:.9g}"

    def table(self) -> dict[str, Any]:
        weights = {str(tensor): weights.tolist() for tensor, weights in self.weights.items()}
        return {"sum": {"weights": weights, "value": self.expected, "allowed": self.width + self.allowed}}

    @property
    def _ends(self) -> tuple[float, float]:
        """Of the range that passes."""
        ends = np.array([-1, 1]) * (self.width + self.allowed) + self.expected
        low, high = tolerances.shortened(ends, np.full(2, self.allowed))[0].tolist()
        return low, high

    def _shortened(self, value: float) -> tuple[float, float]:
        short, allowed = tolerances.shortened(np.array(value), np.array(self.allowed))
        allowed = tolerances.rounded_up(allowed)
        return (
            (value, self.allowed) if abs(self.actual - short) <= allowed else (float(short), float(allowed))
        )

    def _terms(self, names: TensorNames, widened: str) -> str:
        """Empty if there are too many."""
        if sum(map(np.count_nonzero, self.weights.values())) > _MOST_TERMS:
            return ""
        terms = [
            (names[tensor] + (str(index) if index else ""), float(weights[tuple(index)]))
            for tensor, weights in self.weights.items()
            for index in np.argwhere(weights).tolist()
        ]
        texts = ((widened.format(element), weight) for element, weight in terms)
        return " + ".join(text if weight == 1 else f"{weight!r} * {text}" for text, weight in texts)


@dataclass(frozen=True)
class Form:
    """That a result is there, with the shape of `like` and a dtype."""

    tensor: ResultTensor
    like: RuntimeValue
    dtype: str | None
    actual: str

    @property
    def tensors(self) -> list[ResultTensor]:
        return [self.tensor]

    def lines(self, names: TensorNames, literals: Literals) -> list[str]:
        name = names[self.tensor]
        if self.like is None:
            return [f"assert {name} is None"]
        is_sequence = isinstance(self.like, list)
        facts = [
            (f"[np.shape(item) for item in {name}]" if is_sequence else f"np.shape({name})", self._shape)
        ]
        if self.dtype:
            facts.append((f"np.asarray({name}{'[0]' if is_sequence else ''}).dtype.name", repr(self.dtype)))
        return [f"assert {name} is not None", *(f"np.testing.assert_equal({a}, {b})" for a, b in facts)]

    def words(self) -> tuple[str, str]:
        return f"{self.tensor}: {self.dtype or 'shape'} {self._shape}", f"{self.tensor}: {self.actual}"

    def table(self) -> dict[str, Any]:
        shape = [item.shape for item in self.like] if isinstance(self.like, list) else np.shape(self.like)
        return {str(self.tensor): {"shape": shape, "dtype": self.dtype}}

    @property
    def _shape(self) -> str:
        return str([item.shape for item in self.like] if isinstance(self.like, list) else np.shape(self.like))


Assertion = Close | Sum | Form


def _listed(values: Array, literals: Literals) -> str:
    return plain(values.tolist()) if 0 < values.size <= MOST_SPELLED else literals.of(values)


def _shown(values: Array) -> str:
    return np.array2string(values.astype(np.float64), precision=8, separator=", ", threshold=MOST_SPELLED)


def _json(values: Array) -> Any:
    return np.where(np.isfinite(values), values.astype(object), np.array(None)).tolist()
