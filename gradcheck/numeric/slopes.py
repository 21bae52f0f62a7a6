"""Measured slopes."""

from dataclasses import dataclass, fields

import numpy as np

from gradcheck.numeric.function import Array


@dataclass(frozen=True)
class Slopes:
    """What finite differences say about the slope along some probes. Each field has one entry per probe."""

    value: Array
    """The slope, or at a kink the middle of the valid slopes. NaN where there is no finite slope."""
    bound: Array
    """The error bound of `value`."""
    width: Array
    """At a kink, every slope within this of `value` is valid."""
    scale: Array
    """The root sum of squares of the slope's terms: its size where they do not happen to cancel."""
    terms: Array
    """How many outputs contribute."""
    size: Array
    """The root sum of squares of the weighted outputs that move."""
    secant: Array
    """The steepest average slope seen over any step."""
    accepted: Array
    """The error that the caller accepts."""

    @classmethod
    def unknown(cls, count: int) -> "Slopes":
        """Slopes that are still to be measured."""
        return cls(np.full(count, np.nan), *np.zeros((len(fields(cls)) - 1, count)))

    @property
    def magnitude(self) -> Array:
        """That of the steepest valid slope."""
        return np.abs(self.value) + self.width

    def select(self, rows: Array) -> "Slopes":
        """A copy of some entries."""
        return Slopes(*(values[rows] for values in vars(self).values()))

    def fill(self, rows: Array, other: "Slopes") -> None:
        """Overwrite some entries."""
        for name, values in vars(self).items():
            values[rows] = getattr(other, name)

    def distance(self, claimed: Array) -> Array:
        """How far claimed slopes lie outside the valid ones."""
        return np.maximum(np.abs(claimed - self.value) - self.width, 0)

    def excess(self, claimed: Array) -> Array:
        """How much further than the caller accepts."""
        return np.maximum(np.abs(claimed - self.value) - self.width - self.accepted, 0)
