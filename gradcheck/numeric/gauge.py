"""Measures slopes by the cheapest method that settles them."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np

from gradcheck.numeric.central import central
from gradcheck.numeric.function import Array, Function
from gradcheck.numeric.ladder import Sides, climb
from gradcheck.numeric.noise import LEAST_JITTER, measure_noise
from gradcheck.numeric.precision import FLOAT64, Precision
from gradcheck.numeric.probes import Elements, Probes
from gradcheck.numeric.projection import Projection
from gradcheck.numeric.slopes import Slopes

# The relative accuracy asked of a slope: a hundredth of the float64 fault that must be caught, and
# about one eps for the other types.
_FLOAT64_TARGET, _TARGET = 1e-10, 1e-7
# Relative steps to try in turn. Each balances an error of step³ against one of eps / step for its
# target. A direction moves many elements, so it meets more curvature and more kinks, and steps shorter.
_FLOAT64_STEPS, _FLOAT64_DIRECTION_STEPS = (4.1e-4, 2.3e-5), (3.1e-5,)
_STEPS, _DIRECTION_STEPS = (2.3e-5,), (1.1e-6, 4.3e-8)
# Draws of jitter. All four fall under a twentieth of their spread about once in a million times.
JITTER_DRAWS = 4


class Gauge:
    """Finite differences of cotangents · function."""

    def __init__(self, function: Function, cotangents: Mapping[str, Array], precision: Precision) -> None:
        self.function, self.precision = function, precision
        self.projection = Projection(function, cotangents, precision.largest)

    @cached_property
    def noise(self) -> Array:
        """The rounding error of each column."""
        return measure_noise(self.projection)

    def measure(self, probes: Probes) -> Slopes:
        """The slopes along some probes."""
        slopes, rest = self.glance(probes)
        if rest.size:
            slopes.fill(rest, self.climb(probes.select(rest))[0])
        return slopes

    def glance(self, probes: Probes) -> tuple[Slopes, Array]:
        """The slopes that plain central differences settle, and the rows of those that they do not."""
        slopes, rest = Slopes.unknown(len(probes)), np.arange(len(probes))
        if self.function.eps > FLOAT64.eps:
            return slopes, rest
        single = isinstance(probes, Elements)
        if self.precision is FLOAT64:
            target, steps = _FLOAT64_TARGET, _FLOAT64_STEPS if single else _FLOAT64_DIRECTION_STEPS
        else:
            target, steps = _TARGET, _STEPS if single else _DIRECTION_STEPS
        for step in steps:
            if rest.size:
                part = probes if rest.size == len(probes) else probes.select(rest)
                found, settled = central(self.projection, part, step, target)
                slopes.fill(rest, found)
                rest = rest[~settled]
        return slopes, rest

    def climb(self, probes: Probes) -> tuple[Slopes, Sides]:
        """The slopes along some probes, from the whole ladder of steps."""
        return climb(self.projection, probes, self.noise)

    def sensitivity(self, probes: Probes, slopes: Slopes, draw: int) -> Array:
        """How far slopes move when values are off by one eps of the dtype, for one draw of such errors."""
        size = max(self.precision.eps, LEAST_JITTER)
        jittered = Gauge(self.function.jittered(draw, size), self.projection.cotangents, self.precision)
        moved, rest = jittered.glance(probes)
        if rest.size:
            moved.fill(rest, climb(jittered.projection, probes.select(rest), self.noise)[0])
        shift = np.maximum(slopes.excess(moved.value) + moved.width - slopes.bound - moved.bound, 0)
        shift = np.where((slopes.width > 0) & (moved.width > 0), slopes.excess(moved.value), shift)
        return np.where(np.isnan(shift), np.inf, shift) * (self.precision.eps / size)
