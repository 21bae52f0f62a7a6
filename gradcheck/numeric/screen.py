"""The cheap look at a function that takes one point at a time: a few directions through all its variables.

It only ever confirms. What it leaves in doubt is compared in blocks, or element by element.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from enum import IntEnum
from itertools import combinations, count

import numpy as np

from gradcheck.numeric import tolerance
from gradcheck.numeric.differences import Differences
from gradcheck.numeric.findings import Findings, State
from gradcheck.numeric.function import Array, typical
from gradcheck.numeric.precision import FLOAT64
from gradcheck.numeric.probes import Direction, Directions, Probes
from gradcheck.numeric.sampler import Block, Sampler, Span
from gradcheck.numeric.second_look import without_ladder
from gradcheck.numeric.slopes import Slopes
from gradcheck.numeric.tolerance import Scale

# A round that settles less than a tenth of what is left is the last.
_SHRINKING = 0.9
# So many rounds also leave their smaller half to the next, where mere imprecision would show in it.
# Among more elements than these, one is lost in the others' rounding either way.
_FINE_ROUNDS, _FINE_ELEMENTS = 2, 2**16
TINY = 16
"""So few elements are as cheap to compare one by one."""


class Effort(IntEnum):
    """What is spent where a few directions leave doubt. A plain sign of a fault is always followed up."""

    LEAST = 0
    FRUGAL = 1
    """All that it takes, unless the function is costly."""
    FULL = 2


class Screen(Sampler):
    """An element is settled once any error in it but mere imprecision would have shown."""

    def __init__(self, differences: Differences, findings: Findings, seed: int, effort: Effort) -> None:
        super().__init__(differences, findings, seed)
        self._effort, self._is_tiny = effort, sum(map(len, findings.gradients.values())) <= TINY
        self._flushed = {name: np.zeros(len(claims), bool) for name, claims in findings.gradients.items()}
        self._goes_on = effort is Effort.FULL or (effort is Effort.FRUGAL and not self.function.is_costly)
        """Whether what it leaves in doubt is worth a closer look."""

    def settle(self, names: Sequence[str]) -> Mapping[str, Array | None]:
        """The elements that need a closer look, for each variable that has any. `None` is all of them."""
        claims, flat, states = self.findings.gradients, self.function.flat, self.findings.states
        whole = {name: self.findings.only.get(name) for name in names}
        if not all(np.isfinite(values[name]).all() for name in names for values in (claims, flat)):
            return whole
        self.findings.scales |= {name: Scale.of(claims[name]) for name in names}
        asked = {name: self.findings.in_question(name, flat[name]) for name in names}
        zeros = {name: asked[name] & (claims[name] == 0) for name in names}
        doubted = self._rounds({name: asked[name] & ~zeros[name] for name in names})
        if doubted is None:
            return whole if self._goes_on else self._spare()
        if _block(zeros) and not self._look(_block(zeros)):
            doubted = {name: doubted.get(name, False) | zeros[name] for name in names}
        if not self._goes_on:
            return self._spare() if doubted else {}
        for name in names:
            # What float64's directions cannot see is seldom seen alone.
            faint = asked[name] & (states[name] < State.ZERO) & ~self._flushed[name]
            is_enough = self.differences.precision is FLOAT64 and (states[name] == State.JUDGED).any()
            doubted[name] = doubted.get(name, False) | (faint & (self._is_tiny or not is_enough))
            states[name][doubted[name]] = State.SKIPPED
        return {name: None if mask.all() else mask for name, mask in doubted.items() if mask.any()}

    def _rounds(self, pending: dict[str, Array]) -> dict[str, Array] | None:
        """The elements of a direction that disagrees, if there is one. `None` if it is the first.

        Each round has the scale of what is left, and the next is worth it while that keeps shrinking.
        """
        precision, before = self.differences.precision, np.inf
        for number in count():
            left = sum(map(np.count_nonzero, pending.values()))
            if not 0 < left <= _SHRINKING * before or (number and self._effort is Effort.LEAST):
                break
            if not (found := self._look(_block(pending))):
                return pending if number else None
            (direction, error), before = found, left
            shares = self._shares(direction)
            least = error / precision.imprecise
            if number < _FINE_ROUNDS and self._effort is Effort.FULL and left <= _FINE_ELEMENTS:
                least = max(least, min(error / precision.caught, typical(np.concatenate(shares))))
            for part, share in zip(direction, shares, strict=True):
                pending[part.name][part.indices] = share < least
        return {}

    def _spare(self) -> Mapping[str, Array | None]:
        """Give up, and claim nothing."""
        self.findings.is_spared = True
        return {}

    def _look(self, block: Block) -> tuple[Direction, float] | None:
        """If a direction agrees with the claims, give its elements their states, and tell its error."""
        direction, scale = self._direction(block)
        probe, precision = Directions(self.function, [direction]), self.differences.precision
        claimed = probe.slopes_of(self.findings.gradients)
        # Each element has this share of the slope, so the whole must agree that much better than one would.
        share = sum(span.size for span in block) ** -0.5
        seen: list[Slopes] = []
        is_sign = False
        for slopes in self._measurements(probe, is_zero=not claimed[0]):
            if self._is_zero(slopes, claimed, scale):
                self._cover(direction, State.ZERO, 0.0, 0.0)
                return direction, 0.0
            if self._is_flushed(slopes, claimed, scale):
                self._cover(direction, State.FAINT, np.inf, np.inf)
                for part in direction:
                    self._flushed[part.name][part.indices] = True
                return direction, 0.0
            seen.append(slopes)
            # A function may be noisier than its last digit. The spread of the measurements shows that.
            noise = min(_spread(seen), precision.imprecise * share * slopes.scale[0])
            if _distance(slopes, claimed) <= self._allowed(slopes, share) + noise:
                return direction, self._confirm(direction, slopes, claimed, share, noise)
            if is_sign := _agree_against(seen, claimed):
                break
        nearest = min(seen, key=lambda slopes: _distance(slopes, claimed))
        distance = _distance(nearest, claimed)
        # An error that seems accepted may be one element's that is not, so then another checker must decide.
        if (
            self._effort < Effort.FULL
            and distance <= self._allowed(nearest, share) + share * nearest.accepted[0]
        ):
            self.findings.is_leaning = True
            return direction, self._confirm(direction, nearest, claimed, share, 0.0)
        # Terms of the size of the outputs may cancel, and leave that much.
        terms = min(scale.identity, self.differences.projection.largest)
        if is_sign and distance > tolerance.rounding(terms, precision):
            slight = tolerance.PASSING_SHARE * precision.resolution * share * nearest.scale[0]
            absolute = replace(self.differences.accepted, rtol=0).at_most(direction, self.findings.gradients)
            self.findings.is_suspected |= bool(distance > slight + nearest.accepted[0] + absolute)
            self._goes_on |= self.findings.is_suspected or not self.function.is_costly
        return None

    def _measurements(self, probe: Probes, *, is_zero: bool) -> Iterator[Slopes]:
        """Ever dearer ones. Some zeros need the ladder's long steps.

        A gradient may vanish as a whole, and a rounding out of sight may flatten short steps.
        """
        is_all_zero = is_zero and not any(claims.any() for claims in self.findings.gradients.values())
        is_blind = is_zero and self.function.interior is None and self._goes_on
        if not (is_blind or (is_all_zero and self._effort is Effort.FULL and not self.function.is_costly)):
            yield from self.differences.glimpses(probe, finest=self._effort > Effort.LEAST)
        if self._goes_on:
            yield self.differences.climb(probe)[0]

    def _allowed(self, slopes: Slopes, share: float) -> float:
        """Rounding errs by less than an eps on average, and a sum of many such errors by no more."""
        rounding = tolerance.rounding(slopes.scale[0], self.differences.precision)
        return float(slopes.bound[0] + rounding * max(share, 1 / tolerance.ROUNDINGS**2))

    def _confirm(
        self, direction: Direction, slopes: Slopes, claimed: Array, share: float, noise: float
    ) -> float:
        """Give the elements of a direction that agrees their states, unless they have better ones."""
        allowed, distance = self._allowed(slopes, share), _distance(slopes, claimed)
        error = allowed + noise + min(distance, allowed + noise)
        earlier = [self.findings.states[part.name][part.indices].copy() for part in direction]
        self._cover(direction, State.JUDGED if claimed[0] else State.FAINT, allowed + noise + distance, error)
        for part, states in zip(direction, earlier, strict=True):
            known = self.findings.states[part.name]
            known[part.indices] = np.maximum(known[part.indices], states)
        return error

    def _is_zero(self, slopes: Slopes, claimed: Array, scale: Scale) -> bool:
        precision = self.differences.precision
        if claimed[0] or slopes.width[0] or not tolerance.is_zero(slopes, precision)[0]:
            return False
        limit = tolerance.passing_limit(slopes, scale.reference, precision)
        return bool(tolerance.first_look(slopes, precision)[0] <= limit[0])

    def _is_flushed(self, slopes: Slopes, claimed: Array, scale: Scale) -> bool:
        """Whether in float64 the claim and the slope are both lost beside larger slopes, and do not match."""
        precision = self.differences.precision
        if (
            precision is not FLOAT64
            or self._is_tiny
            or slopes.width[0]
            or tolerance.is_sharp(slopes, claimed)[0]
        ):
            return False
        return bool(tolerance.is_flushed(without_ladder(slopes, scale), claimed, scale, precision)[0])


def _distance(slopes: Slopes, claimed: Array) -> float:
    """At a kink, a claim that is just the middle of the slopes is valid. Any other needs a closer look."""
    return float(np.nan_to_num(abs(claimed[0] - slopes.value[0]), nan=np.inf, posinf=np.inf))


def _agree_against(measurements: Sequence[Slopes], claimed: Array) -> bool:
    """Whether two measurements are far nearer to each other than any is to the claim."""
    spreads = (np.abs(one.value[0] - other.value[0]) for one, other in combinations(measurements, 2))
    distance = min(_distance(slopes, claimed) for slopes in measurements)
    return any(tolerance.ROUNDINGS * spread < distance for spread in spreads)


def _spread(measurements: Sequence[Slopes]) -> float:
    return float(np.nan_to_num(np.ptp([slopes.value[0] for slopes in measurements])))


def _block(masks: Mapping[str, Array]) -> Block:
    return [
        Span(name, size, None if size == mask.size else np.flatnonzero(mask))
        for name, mask in masks.items()
        if (size := int(np.count_nonzero(mask)))
    ]
