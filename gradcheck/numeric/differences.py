"""Measures slopes by the cheapest method that settles them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from gradcheck.numeric.central import central, symmetric
from gradcheck.numeric.function import LEAST_JITTER, Array, Function
from gradcheck.numeric.ladder import Sides, climb
from gradcheck.numeric.precision import FLOAT64, Precision
from gradcheck.numeric.probes import Elements, Probes
from gradcheck.numeric.projection import Projection
from gradcheck.numeric.slopes import Slopes
from gradcheck.numeric.tolerance import Accepted

# The relative accuracy asked of a slope: a hundredth of the float64 fault that must be caught, and
# about one eps for the other types.
FLOAT64_TARGET, _TARGET = 1e-10, 1e-7
# Relative steps to try in turn. Each balances an error of step³ against one of eps / step for its
# target. A direction moves many elements, so it meets more curvature and more kinks, and steps shorter,
# unless its slope is small beside the outputs.
_FLOAT64_STEPS, _FLOAT64_DIRECTION_STEPS = (4.1e-4, 2.3e-5), (3.1e-5, 1.3e-3)
_STEPS, _DIRECTION_STEPS = (2.3e-5,), (1.1e-6, 4.3e-8, 4.1e-4)
# With two points, the error of step² meets that of eps / step at the first. The others serve where a function
# is noisier, or has kinks nearer, than that allows.
_GLIMPSE, _ABOVE_NOISE, _BETWEEN_KINKS = 5.3e-6, 1.3e-4, 1.1e-7


@dataclass(frozen=True)
class Differences:
    """Finite differences of cotangents · function, for claims of one precision."""

    projection: Projection
    precision: Precision
    noise: Callable[[], Array]
    """The rounding error of each column, which is measured when it is first needed."""
    accepted: Accepted = field(default_factory=Accepted)

    @property
    def function(self) -> Function:
        return self.projection.function

    def measure(self, probes: Probes) -> Slopes:
        """The slopes along some probes."""
        slopes, rest = self.glance(probes)
        if not (slopes.scale.any() or self.function.is_costly or self.projection.partial):
            rest = np.arange(len(probes))  # A gradient that vanishes may show over longer steps.
        if rest.size:
            slopes.fill(rest, self.climb(probes.select(rest))[0])
        return slopes

    def glance(self, probes: Probes) -> tuple[Slopes, Array]:
        """The slopes that plain central differences settle, and the rows of those that they do not."""
        slopes = Slopes.unknown(len(probes))
        if self.function.eps > FLOAT64.eps:
            return slopes, np.arange(len(probes))
        single = isinstance(probes, Elements)
        attempts: list[tuple[tuple[float, ...], float]] = [(_STEPS if single else _DIRECTION_STEPS, _TARGET)]
        if self.precision is FLOAT64:
            # Where the ladder is dear, fewer digits from steps that pass between the kinks come first.
            finest = _FLOAT64_STEPS if single else _FLOAT64_DIRECTION_STEPS, FLOAT64_TARGET
            attempts = [finest, *attempts * (self.function.is_costly and not single)]
        settled, smooth = np.zeros((2, len(probes)), dtype=bool)
        for steps, target in attempts:
            smooth[:] = False
            for step in steps:
                # What is smooth and still unsettled drowns in rounding, so only a longer step can help.
                longer = step > steps[0]
                if (rows := np.flatnonzero(~settled & (smooth == longer))).size:
                    part = probes if rows.size == len(probes) else probes.select(rows)
                    found, smooth[rows], clear = central(self.projection, part, step, target)
                    settled[rows] = smooth[rows] & clear
                    kept = smooth[rows] | (not longer)
                    slopes.fill(rows[kept], found.select(kept))
        return self._accepting(probes, slopes), np.flatnonzero(~settled)

    def glimpses(self, probes: Probes, *, finest: bool) -> Iterator[Slopes]:
        """Slopes from a few evaluations each, which are good only if they match a claim."""
        target = FLOAT64_TARGET if finest and self.precision is FLOAT64 else _TARGET
        yield self._accepting(probes, symmetric(self.projection, probes, _GLIMPSE, target))
        yield self._accepting(probes, central(self.projection, probes, _ABOVE_NOISE, target)[0])
        yield self._accepting(probes, symmetric(self.projection, probes, _BETWEEN_KINKS, target))

    def estimate(self, probes: Probes, factor: float) -> Array:
        """The slopes from steps of some multiple of a glance's length, with no bound."""
        step = (_STEPS if isinstance(probes, Elements) else _DIRECTION_STEPS)[0]
        return central(self.projection, probes, factor * step, _TARGET)[0].value

    @cached_property
    def as_rounded(self) -> "Differences | None":
        """Those of the function with the branches and the ties that its own types give it."""
        if not (function := self.function.as_rounded):
            return None
        return replace(
            self, projection=Projection(function, self.projection.cotangents, self.precision.largest)
        )

    def climb(self, probes: Probes) -> tuple[Slopes, Sides]:
        """The slopes along some probes, from the whole ladder of steps."""
        slopes, sides = climb(self.projection, probes, self.noise())
        return self._accepting(probes, slopes), sides

    def _accepting(self, probes: Probes, slopes: Slopes) -> Slopes:
        return (
            replace(slopes, accepted=self.accepted.along(probes, slopes, self.projection.bin))
            if self.accepted
            else slopes
        )

    def sensitivities(self) -> Iterator[Callable[[Probes, Slopes], Array]]:
        """For each draw of rounding errors, a function that tells how far it moves some slopes."""
        for function, gain in self.function.roundings(self.precision):
            if self.function.is_opaque and self._is_broken(function, gain):
                continue

            def shift(
                probes: Probes, slopes: Slopes, function: Function = function, gain: float = gain
            ) -> Array:
                projection = Projection(function, self.projection.cotangents, self.precision.largest)
                moved = Differences(projection, self.precision, self.noise).measure(probes)
                excess = slopes.excess(moved.value)
                shift = np.maximum(excess + moved.width - slopes.bound - moved.bound, 0)
                shift = np.where((slopes.width > 0) & (moved.width > 0), excess, shift)
                return np.where(np.isnan(shift), np.inf, shift) * gain

            yield shift

    def _is_broken(self, jittered: Function, gain: float) -> bool:
        """Whether jitter has upset what other code keeps exact, such as a rank, and lost the outputs."""
        largest = self.projection.largest
        moved = self.projection.weigh([y[None] for y in jittered.outputs.values()])
        return largest > LEAST_JITTER and not (gain * np.abs(moved) <= largest).all()
