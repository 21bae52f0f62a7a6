"""The lines through the point along which slopes are measured."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from gradcheck.numeric.function import Array, Function

# An element far below its neighbours steps as if it were this share of their size. Steps in proportion
# to the element itself would drown in the rounding of the outputs.
_LEAST_SCALE = 0.25
LOCAL_STEP = 0.25
"""A relative step that is long beside any rounding, and that keeps an input's sign and size."""


def step_scales(function: Function, name: str, indices: Array | slice) -> Array:
    """The natural length of a step for some elements of a variable."""
    sizes = np.abs(function.flat[name][indices])
    return np.maximum(sizes, _LEAST_SCALE * function.scales[name], out=sizes)


@dataclass(frozen=True)
class Part:
    """How a direction moves some elements of one variable."""

    name: str
    indices: Array | slice
    weights: Array


Direction = Sequence[Part]


class Probes(ABC):
    """Several lines. The slope along each is the gradient times the line's direction."""

    unit: Array
    """The natural length of a step."""
    reach: Array
    """The point's own size in steps: its rounding moves a probe by `reach * eps`."""
    longest: Array
    """The longest step that is still local."""

    def __len__(self) -> int:
        return len(self.unit)

    @property
    def typical_weight(self) -> Array:
        """The root mean square of how far a step of 1 moves each element on a line."""
        return np.ones(len(self))

    @abstractmethod
    def move(self, rows: Array, steps: Array) -> dict[str, Array]:
        """The flat variables after each step along its row's line. Variables that stay are left out."""

    @abstractmethod
    def select(self, rows: Array) -> "Probes":
        """Some of the lines."""

    @abstractmethod
    def direction(self, row: int) -> Direction:
        """One line's direction."""

    @abstractmethod
    def slopes_of(self, gradients: Mapping[str, Array]) -> Array:
        """The slopes that these flat gradients claim."""


class Elements(Probes):
    """One line per element of a variable."""

    def __init__(self, function: Function, name: str, indices: Array) -> None:
        self.function, self.name, self.indices = function, name, indices
        self.unit = step_scales(function, name, indices)
        self.reach = np.abs(function.flat[name][indices])
        self.longest = np.maximum(self.reach, max(function.scales[name], 1.0))

    def move(self, rows: Array, steps: Array) -> dict[str, Array]:
        points = np.repeat(self.function.flat[self.name][None], len(rows), axis=0)
        points[np.arange(len(rows)), self.indices[rows]] += steps
        return {self.name: points}

    def select(self, rows: Array) -> "Elements":
        return Elements(self.function, self.name, self.indices[rows])

    def direction(self, row: int) -> Direction:
        return [Part(self.name, self.indices[row : row + 1], np.ones(1))]

    def slopes_of(self, gradients: Mapping[str, Array]) -> Array:
        return gradients[self.name][self.indices]


class Directions(Probes):
    """Lines that move many elements at once, each by about its own step scale."""

    def __init__(self, function: Function, directions: Sequence[Direction]) -> None:
        self.function, self.directions = function, directions
        self.unit = self.reach = self.longest = np.ones(len(directions))

    @property
    def typical_weight(self) -> Array:
        squares = [sum(float(part.weights @ part.weights) for part in parts) for parts in self.directions]
        return np.sqrt(
            np.divide(squares, [sum(len(part.weights) for part in parts) for parts in self.directions])
        )

    def move(self, rows: Array, steps: Array) -> dict[str, Array]:
        points: dict[str, Array] = {}
        for at, (row, step) in enumerate(zip(rows.tolist(), steps.tolist(), strict=True)):
            for part in self.directions[row]:
                if part.name not in points:
                    points[part.name] = np.repeat(self.function.flat[part.name][None], len(rows), axis=0)
                points[part.name][at][part.indices] += step * part.weights
        return points

    def select(self, rows: Array) -> "Directions":
        return Directions(self.function, [self.directions[row] for row in rows])

    def direction(self, row: int) -> Direction:
        return self.directions[row]

    def slopes_of(self, gradients: Mapping[str, Array]) -> Array:
        return np.array(
            [sum(gradients[p.name][p.indices] @ p.weights for p in parts) for parts in self.directions]
        )


def probe_along(function: Function, direction: Direction) -> Probes:
    """The one line with a direction."""
    part = direction[0]
    if len(direction) == 1 and np.array_equal(part.weights, [1]) and not isinstance(part.indices, slice):
        return Elements(function, part.name, part.indices)
    return Directions(function, [direction])


def nudged(values: Array, rng: np.random.Generator) -> Array:
    """Other values of the same type, signs and zeros, for a second point."""
    return np.asarray(values * (1 - LOCAL_STEP * rng.random(values.shape))).astype(values.dtype)
