"""How much error is allowed, and the second look that every apparent fault gets before it fails."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from gradcheck.numeric.function import Array, typical
from gradcheck.numeric.gauge import JITTER_DRAWS, Gauge
from gradcheck.numeric.hull import HULL_ACCURACY, widen
from gradcheck.numeric.noise import LEAST_JITTER
from gradcheck.numeric.precision import KINK_RADIUS, Precision
from gradcheck.numeric.probes import Direction, Elements, Probes
from gradcheck.numeric.projection import root_sum_square
from gradcheck.numeric.reach import hidden_error
from gradcheck.numeric.slopes import Slopes

# A right gradient may show this many times the largest shift that jitter caused, or the dtype's slack if
# that is less. Rounding errs by a fifth of an eps on average, so this is forty standard deviations.
_SENSITIVITY_MARGIN = 8
# An error this many times what half the draws allow is beyond what the others might.
_GROSS = 50
# A slope under this many error bounds cannot be told from zero.
_ZERO = 10
# A doubt under this share of the resolution cannot hide a fault of the resolution's size.
_HALF = 0.5
# An activation's slope times its cotangent stays under this. A steeper function, like exp, has no body.
_STEEPEST_BODY = 4

Kind = Literal["right", "wrong", "vague", "interior-kink", "rough", "singular"]


@dataclass(frozen=True)
class Scale:
    """The size of a gradient, as a slope along the probes that measure it."""

    usual: float
    """The median size. Backends may err at this scale where a slope is the remainder of a cancellation."""
    overall: float
    """The root mean square."""

    @classmethod
    def of(cls, sizes: Array) -> "Scale":
        """The scale of a gradient with elements of these sizes."""
        finite = np.isfinite(sizes)
        sizes = sizes if finite.all() else sizes[finite]
        return cls(typical(sizes), float(root_sum_square(sizes)) / max(1, sizes.size) ** 0.5)

    @classmethod
    def measured(cls, slopes: Slopes) -> "Scale":
        """The scale of a gradient with these slopes."""
        return cls.of(np.where(_vanishes(slopes), 0.0, slopes.scale))

    def reference(self, length: float = 1.0) -> float:
        """The size next to which a fault is small or large, given the identity's slope, `length`.

        A few huge elements do not excuse the rest, and a gradient that is zero is held against the identity.
        """
        return max(self.usual, min(self.overall, length)) or length

    def times(self, length: float) -> "Scale":
        """The scale along a direction of some length."""
        return Scale(self.usual * length, self.overall * length)


@dataclass(frozen=True)
class Finding:
    """What a second look at one claimed slope showed."""

    kind: Kind
    direction: Direction
    claimed: float
    expected: float
    width: float
    allowed: float
    error: float
    """How far the claim is from the valid slopes, relative to their scale."""


def _vanishes(slopes: Slopes) -> Array:
    return slopes.scale <= _ZERO * slopes.bound


def allowance(slopes: Slopes, precision: Precision) -> Array:
    """The error that is allowed without further evidence: the oracle's bound plus a kernel's rounding."""
    return slopes.bound + precision.slack * precision.eps * slopes.scale + precision.smallest


def doubt_limit(slopes: Slopes, reference: Array | float, precision: Precision) -> Array:
    """The largest allowed error that still rules out a fault of the size that a pass must."""
    return _HALF * precision.resolution * np.maximum(slopes.scale, reference)


def _with_cancellation(gauge: Gauge, probes: Probes, slopes: Slopes, scale: Scale, length: float) -> Array:
    """The allowance, plus the rounding of long sums and of cancellations inside a kernel."""
    precision, moved = gauge.precision, slopes.secant > 0
    # A small slope can be what a cancellation leaves, as in 1 - tanh². It then errs at the size of the
    # slopes nearby, or the identity's, though never by more than the output itself rounds.
    natural = np.where(moved, slopes.size, gauge.projection.largest) / probes.unit
    cancelled = np.minimum(np.maximum(slopes.secant, length), np.maximum(natural, scale.usual))
    cancelled = np.where(moved, cancelled, scale.usual or natural)
    if not scale.overall:
        # A whole gradient that cancels to zero errs at the size of its terms, which the noise shows.
        terms = np.maximum(slopes.size, root_sum_square(gauge.noise) / gauge.function.eps)
        share = min(1.0, _SENSITIVITY_MARGIN / precision.slack)
        cancelled = np.maximum(cancelled, share * terms / probes.unit)
    # In the tail of a function such as the sigmoid, kernels are only as accurate as they are in its body.
    tail = np.where(slopes.secant <= _STEEPEST_BODY * length, slopes.secant, min(scale.overall, length))
    rounding = precision.slack * np.maximum(cancelled, tail) + np.sqrt(slopes.terms) * slopes.scale
    return allowance(slopes, precision) + precision.eps * rounding


def _conditioning(gauge: Gauge, probes: Probes, slopes: Slopes, draw: int) -> Array:
    """The error that rounding in the forward pass explains, by one draw of jitter."""
    return min(_SENSITIVITY_MARGIN, gauge.precision.slack) * gauge.sensitivity(probes, slopes, draw)


def generous_allowance(gauge: Gauge, probes: Elements, slopes: Slopes) -> Array:
    """All the error that a second look would let pass, given slopes from the whole ladder."""
    precision, scale = gauge.precision, Scale.measured(slopes)
    shifts = [_conditioning(gauge, probes, slopes, draw) for draw in range(JITTER_DRAWS)]
    allowed = _with_cancellation(gauge, probes, slopes, scale, 1.0) + np.max(shifts, axis=0)
    limit = doubt_limit(slopes, scale.reference(), precision)
    return np.maximum(allowance(slopes, precision), np.fmin(allowed, limit))


def scrutinise(
    gauge: Gauge,
    probes: Probes,
    slopes: Slopes,
    gradients: Mapping[str, Array],
    scale: Scale,
    length: float = 1.0,
) -> list[Finding]:
    """Look for every legitimate reason why the claimed slopes differ from the measured ones."""
    precision, claimed = gauge.precision, probes.slopes_of(gradients)
    rounding = precision.slack * precision.eps
    slopes = slopes.select(np.arange(len(probes)))
    sides = None
    if gauge.function.is_costly and (slopes.scale > 0).all() and not slopes.width.any():
        slopes.secant[:] = np.maximum(slopes.secant, min(scale.overall, length))
    else:
        slopes, sides = gauge.climb(probes)

    allowed = _with_cancellation(gauge, probes, slopes, scale, length)
    if sides and isinstance(probes, Elements):
        for row in np.flatnonzero(slopes.excess(claimed) > allowed).tolist():
            if hull := widen(gauge, probes, row, sides):
                low, high = hull
                slopes.value[row], slopes.width[row] = (high + low) / 2, (high - low) / 2
                slopes.scale[row] = max(slopes.scale[row], slopes.width[row])
                slopes.bound[row] += HULL_ACCURACY * slopes.width[row]
                allowed[row] += slopes.bound[row] + rounding * slopes.width[row]

    excess = slopes.excess(claimed)
    hidden = hidden_error(gauge.projection, probes, precision.eps, at_most=True)
    if (rows := np.flatnonzero((excess > allowed) & (excess <= allowed + hidden))).size:
        allowed[rows] += hidden_error(gauge.projection, probes.select(rows), precision.eps)

    plain = allowed.copy()
    for draw in range(JITTER_DRAWS):
        hopeless = excess > _GROSS * allowed if draw >= JITTER_DRAWS // 2 else False
        rows = np.flatnonzero((excess > allowed) & np.logical_not(hopeless))
        if rows.size:
            shift = _conditioning(gauge, probes.select(rows), slopes.select(rows), draw)
            allowed[rows] = np.maximum(allowed[rows], plain[rows] + shift)

    # However much rounding could explain, only an error too small to be the fault in question passes.
    doubt = np.maximum(excess, allowance(slopes, precision))
    vague = doubt > doubt_limit(slopes, scale.reference(length), precision)
    error = excess / np.maximum(slopes.scale, scale.usual or precision.smallest)
    findings = []
    for row in range(len(probes)):
        kind: Kind
        if not abs(slopes.value[row]) <= precision.largest:
            kind = "singular"
        elif excess[row] <= allowed[row] and not vague[row]:
            kind = "right"
        elif at_interior_kink(gauge, probes, row):
            kind = "interior-kink"
        else:
            kind = "vague" if excess[row] <= allowed[row] else "wrong"
        numbers = claimed, slopes.value, slopes.width, allowed, error
        findings.append(Finding(kind, probes.direction(row), *(float(values[row]) for values in numbers)))
    return findings


def at_interior_kink(gauge: Gauge, probes: Probes, row: int) -> bool:
    """Whether a step as short as rounding along a probe changes a branch inside the function."""
    function = gauge.function
    if function.crosses_kink is None:
        return False
    step = max(KINK_RADIUS * gauge.precision.eps, LEAST_JITTER) * probes.unit[row]
    return function.crosses_kink(function.batch(probes.move(np.array([row, row]), np.array([step, -step]))))
