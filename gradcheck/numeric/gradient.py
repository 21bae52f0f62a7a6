"""The measured gradient of a function, against which claims are held."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial

import numpy as np

from gradcheck.numeric import tolerance
from gradcheck.numeric.blocks import Blocks
from gradcheck.numeric.differences import Differences
from gradcheck.numeric.discrepancy import MOST_KEPT, Discrepancy, of_fault, of_finding
from gradcheck.numeric.elements import compare_elements, compare_infinite
from gradcheck.numeric.findings import Finding, Findings, State
from gradcheck.numeric.function import Array, Excuse, Function, signed_uniform
from gradcheck.numeric.jumps import Jumps
from gradcheck.numeric.noise import in_proportion, measure_noise
from gradcheck.numeric.precision import FLOAT32, FLOAT64, Precision
from gradcheck.numeric.probes import Directions, Elements, Part, probe_along, step_scales
from gradcheck.numeric.projection import Projection
from gradcheck.numeric.reach import feeds
from gradcheck.numeric.screen import TINY, Effort, Screen
from gradcheck.numeric.second_look import with_cancellation
from gradcheck.numeric.slopes import Slopes
from gradcheck.numeric.ties import compare_ties
from gradcheck.numeric.tolerance import Accepted, Scale
from gradcheck.numeric.witnesses import witnessed

# Up to this many elements in all are compared one by one, if that touches no more than the budget. Among
# larger variables, one that takes no more probes than its blocks would is compared so too.
_SMALL, _BUDGET = 512, 2**21

Nearby = Callable[[float], Sequence[Mapping[str, Array]]]
"""The flat claims at a few other points. Their relative distance is about eps to some power."""
WITHIN_ROUNDING, CLEAR_OF_ROUNDING = 1.0, 0.5


@dataclass(frozen=True)
class Comparison:
    """How one set of claims compares with the measurements."""

    counts: Mapping[str, Array] = field(default_factory=dict)
    """For each variable, how many of its elements are in each `State`."""
    fault: Discrepancy | None = None
    """The worst difference that nothing explains."""
    doubt: Discrepancy | None = None
    """A difference that has a cause, or an agreement too loose to rule out a fault."""
    is_leaning: bool = False
    """Whether some claims are further off than rounding, and within what the caller accepts."""
    has_stairs: bool = False
    """Whether the function was seen to round to a coarser type than it shows."""

    def count(self, *states: State) -> int:
        return sum(int(counts[state]) for counts in self.counts.values() for state in states)

    @property
    def judged(self) -> int:
        return self.count(State.ZERO, State.JUDGED)

    @property
    def unjudged(self) -> dict[str, int]:
        """The number of other elements, for each variable that has some."""
        return {
            name: count
            for name, by_state in self.counts.items()
            if (count := int(by_state[: State.ZERO].sum()))
        }


class NumericGradient:
    """One vector-Jacobian product by finite differences. What is measured for one claim is kept for the next.

    `precisions` gives that of each variable's claims.
    """

    def __init__(
        self,
        function: Function,
        cotangents: Mapping[str, Array],
        precisions: Mapping[str, Precision],
        seed: int = 0,
        accepted: Accepted | None = None,
    ) -> None:
        with np.errstate(all="ignore"):
            projection = Projection(function, cotangents, max([FLOAT64, *precisions.values()]).largest)
        noise = cache(partial(measure_noise, projection))
        self._differences = {
            precision: Differences(projection, precision, noise, accepted or Accepted())
            for precision in set(precisions.values())
        }
        self.function, self.cotangents, self._precisions, self._seed = function, cotangents, precisions, seed
        self._projection, self._jumps = projection, Jumps(projection)
        self._measured: dict[str, tuple[Elements, Slopes]] = {}

    def compare(
        self,
        gradients: Mapping[str, Array],
        excused: Mapping[str, Excuse] | None = None,
        lost: Mapping[str, Array] | None = None,
        *,
        only: Mapping[str, Array] | None = None,
        beside: Nearby = lambda power: (),
        effort: Effort = Effort.FULL,
    ) -> Comparison:
        """Compare the gradients of some variables, which have the variables' shapes.

        No difference is a fault in an `excused` variable, or in an element that feeds a `lost` output.
        `only` marks the elements in question.
        """
        with np.errstate(all="ignore"):
            findings = _findings(gradients, excused)
            beside = cache(beside)
            findings.only = {name: mask.reshape(-1) for name, mask in (only or {}).items()}
            findings.lost = partial(feeds, self.function, lost or {})
            findings.explain = partial(self._explained, findings, beside)
            findings.persists = partial(self._persists, beside)
            self._gather(findings, effort)
            if findings.is_spared and not findings.fault:
                findings.states = {
                    name: np.full_like(states, State.SPARED) for name, states in findings.states.items()
                }
            fault = doubt = None
            if findings.fault:
                name = findings.fault.direction[0].name
                findings.scales.setdefault(name, Scale.of(findings.gradients[name]))
                fault = of_fault(self._for(name), findings, findings.fault, *self._surroundings(name))
            elif findings.doubt:
                doubt = of_finding(self._for(findings.doubt.direction[0].name), findings.doubt)
        counts = {name: np.bincount(states, minlength=len(State)) for name, states in findings.states.items()}
        return Comparison(counts, fault, doubt, findings.is_leaning, self._jumps.has_met_stairs)

    def is_near(self, gradients: Mapping[str, Array]) -> bool:
        """Whether one slope, along the signs of the claims, is about what they say."""
        rng, claims, direction = np.random.default_rng(self._seed), _findings(gradients).gradients, []
        for name, claimed in claims.items():
            weights = np.nan_to_num(step_scales(self.function, name, slice(None)), posinf=0) * signed_uniform(
                rng, claimed.size
            )
            direction.append(
                Part(name, slice(None), np.where(claimed == 0, weights, np.copysign(weights, claimed)))
            )
        if not direction:
            return True
        probe, differences = Directions(self.function, [direction]), self._for(direction[0].name)
        with np.errstate(all="ignore"):
            (slope,), (claimed,) = differences.estimate(probe, 1), probe.slopes_of(claims)
        return bool(
            abs(slope - claimed) <= tolerance.PASSING_SHARE * differences.precision.resolution * abs(slope)
        )

    def is_rough(self) -> bool:
        """Whether a direction that moves everything meets a kink or an infinite slope at the point."""
        with np.errstate(all="ignore"):
            slopes = next(iter(self._differences.values())).climb(in_proportion(self.function))[0]
        return bool(np.isnan(slopes.value[0]) or slopes.width[0])

    def expected(self, name: str) -> tuple[Array, Array]:
        """A variable's gradient (NaN where it has no single one), and all that a second look would allow."""
        differences, precision = self._for(name), self._precisions[name]
        tables = np.full((2, self.function.flat[name].size), np.nan)
        with np.errstate(all="ignore"):
            if len(probes := self._finite(name)):
                slopes = differences.climb(probes)[0]  # Plain differences are off where curvature jumps.
                scale = Scale.measured(slopes)
                shift = np.max([shift(probes, slopes) for shift in differences.sensitivities()], axis=0)
                allowed = with_cancellation(differences, probes, slopes, scale)
                allowed += tolerance.conditioning(shift, precision)
                allowed = np.fmin(allowed, tolerance.passing_limit(slopes, scale.reference, precision))
                allowed = np.maximum(allowed, tolerance.first_look(slopes, precision))
                tables[:, probes.indices] = np.where(slopes.width > 0, np.nan, slopes.value), allowed
        value, allowed = tables.reshape(2, *self.function.point[name].shape)
        return np.asarray(value), np.asarray(allowed)

    def _for(self, name: str) -> Differences:
        return self._differences[self._precisions[name]]

    def _persists(self, beside: Nearby, finding: Finding) -> bool:
        """Autodiff is right almost everywhere, even through kinks that a function never leaves."""
        precision, error = (
            self._precisions[finding.direction[0].name],
            abs(finding.claimed - finding.expected),
        )
        if precision > FLOAT32 or finding.width or finding.is_slight(precision):
            return False
        if not finding.allowed < error < np.inf:
            return False
        probe = probe_along(self.function, finding.direction)
        claims = np.array([probe.slopes_of(nearby)[0] for nearby in beside(CLEAR_OF_ROUNDING)])
        return bool(claims.size and (np.abs(claims - finding.claimed) < error / tolerance.ROUNDINGS).all())

    def _explained(self, findings: Findings, beside: Nearby, finding: Finding) -> Finding:
        """A finding against someone else's code, after the questions that our own operators do not raise."""
        if not self.function.is_opaque or not np.isfinite(finding.error):
            return finding
        differences = self._for(finding.direction[0].name)
        precision, claims = differences.precision, findings.gradients
        if sum(len(part.weights) for part in finding.direction) > 1:
            allowed = (
                finding.allowed + finding.width + differences.accepted.at_most(finding.direction, claims)
            )
            if differences.accepted and abs(finding.claimed - finding.expected) <= allowed:
                return replace(finding, kind="agrees", state=State.FAINT)
        # A backward whose terms cancel leaves noise that no output shows, but that moves with the point.
        if abs(finding.expected) <= finding.allowed and (nearby := beside(WITHIN_ROUNDING)):
            parts = (
                (claims[part.name][part.indices], np.std([other[part.name] for other in nearby], axis=0))
                for part in finding.direction
            )
            if all(tolerance.is_noise(*part, precision).all() for part in parts):
                return replace(finding, kind="agrees", state=State.ZERO)
        if finding.is_slight(precision) and not self.function.inside:
            allowed = tolerance.unseen_cancellation(
                differences.projection, differences.noise(), finding.allowed, precision
            )
            if abs(finding.claimed - finding.expected) <= finding.allowed + allowed:
                return finding.agreeing(precision)
        return witnessed(differences, self._jumps, finding)

    def _screened(self, findings: Findings, effort: Effort) -> Mapping[str, Array | None]:
        """The elements that a cheap look leaves in doubt, by variable. `None` is all of them."""
        doubted = {name: findings.only.get(name) for name in findings.gradients}
        if not self.function.is_opaque or self.function.eps > FLOAT64.eps or self._projection.partial:
            return doubted
        for precision in sorted(self._differences.keys() & {FLOAT64, FLOAT32}):
            names = [name for name in findings.gradients if self._precisions[name] is precision]
            # The claims themselves confirm the slopes, so no noise is measured.
            quiet = replace(
                self._differences[precision], noise=partial(np.zeros_like, self._projection.sizes)
            )
            doubted = {
                name: mask for name, mask in doubted.items() if self._precisions[name] is not precision
            }
            doubted |= Screen(quiet, findings, self._seed, effort).settle(names)
        return {name: doubted[name] for name in findings.gradients if name in doubted}

    def _gather(self, findings: Findings, effort: Effort) -> None:
        large: dict[tuple[Precision, bool], list[str]] = {}
        doubted = self._screened(findings, effort)
        findings.only = {name: mask for name, mask in doubted.items() if mask is not None}
        for name in doubted:
            gradient = findings.gradients[name]
            findings.states[name][~np.isfinite(self.function.flat[name])] = State.NO_SLOPE
            compare_infinite(self._for(name), name, findings)
            if not self._is_small(name):
                large.setdefault((self._precisions[name], name in findings.excused), []).append(name)
                continue
            probes, slopes = self._elements(name, findings)
            # Short steps may not move the outputs at all where a slope is tiny.
            if (rows := np.flatnonzero((slopes.secant == 0) & (gradient[probes.indices] != 0))).size:
                slopes = slopes.select(np.arange(len(probes)))
                slopes.fill(rows, self._for(name).climb(probes.select(rows))[0])
            findings.scales[name] = Scale.measured(slopes)
            if name in findings.only:  # A claim that is in question is no measure of its own scale.
                sizes = gradient.astype(np.float64)
                sizes[probes.indices] = np.where(tolerance.vanishes(slopes), 0.0, slopes.scale)
                findings.scales[name] = Scale.of(sizes)
            compare_elements(self._for(name), probes, slopes, findings)
        for names in large.values():
            if not findings.fault:
                Blocks(self._for(names[0]), findings, self._seed).compare(names)
        if doubted and not findings.fault:
            compare_ties(self._for, findings)

    def _is_small(self, name: str) -> bool:
        flat, cost = self.function.flat, self.function.cost
        total = sum(map(len, flat.values()))
        if total <= _SMALL:
            return total * cost <= _BUDGET or total <= TINY
        return len(flat[name]) <= TINY and len(flat) * TINY * cost <= _BUDGET

    def _finite(self, name: str) -> Elements:
        return Elements(self.function, name, np.flatnonzero(np.isfinite(self.function.flat[name])))

    def _elements(self, name: str, findings: Findings) -> tuple[Elements, Slopes]:
        if name in findings.only:
            chosen = np.flatnonzero(findings.in_question(name, self.function.flat[name]))
            probes = Elements(self.function, name, chosen)
            return probes, self._for(name).measure(probes) if chosen.size else Slopes.unknown(0)
        if name not in self._measured:
            probes = self._finite(name)
            self._measured[name] = probes, self._for(name).measure(probes)
        return self._measured[name]

    def _surroundings(self, name: str) -> tuple[Elements, Slopes]:
        """The slopes of the variable at fault, or of as many of its elements as are affordable."""
        if name in self._measured:
            return self._measured[name]
        finite = self._finite(name).indices
        count = min(
            MOST_KEPT, len(finite), (1 if self.function.is_opaque else 4) * _BUDGET // self.function.cost
        )
        chosen = np.random.default_rng(self._seed).choice(finite, count, replace=False)
        probes = Elements(self.function, name, np.sort(chosen))
        if count == len(finite):
            return probes, self._for(name).measure(probes)
        slopes, unsettled = self._for(name).glance(probes)
        slopes.value[unsettled] = np.nan
        return probes, slopes


def _findings(gradients: Mapping[str, Array], excused: Mapping[str, Excuse] | None = None) -> Findings:
    flat = {name: np.asarray(g, dtype=np.float64).reshape(-1) for name, g in gradients.items() if g.size}
    return Findings(flat, excused or {})
