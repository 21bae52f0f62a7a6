"""The first look at a claimed slope, and the second one that it gets unless it is plainly right."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from gradcheck.numeric import reach, tolerance
from gradcheck.numeric.differences import Differences
from gradcheck.numeric.findings import Finding, Kind, State
from gradcheck.numeric.function import JITTER_DRAWS, Array
from gradcheck.numeric.hull import widen
from gradcheck.numeric.precision import Precision
from gradcheck.numeric.probes import Elements, Probes
from gradcheck.numeric.projection import root_sum_square
from gradcheck.numeric.slopes import Slopes
from gradcheck.numeric.tolerance import Scale

# An error this many times what half the draws of jitter allow is beyond what the others might.
_GROSS = 50


def first_look(slopes: Slopes, claimed: Array, reference: Array | float, precision: Precision) -> Array:
    """The state of each claim that is plainly right, and `SKIPPED` for the others."""
    allowed, excess = tolerance.first_look(slopes, precision), slopes.excess(claimed)
    limit = tolerance.passing_limit(slopes, reference, precision)
    signed = tolerance.is_sharp(slopes, claimed) | (2 * slopes.magnitude - excess > limit)
    zero = (claimed == 0) & tolerance.is_zero(slopes, precision)
    states = np.where(signed, State.JUDGED, np.where(zero, State.ZERO, State.SKIPPED))
    return np.where((excess <= allowed) & (allowed <= limit), states, State.SKIPPED)


def second_look(
    differences: Differences, probes: Probes, slopes: Slopes, gradients: Mapping[str, Array], scale: Scale
) -> list[Finding]:
    """Look for every legitimate reason why the claimed slopes differ from the measured ones."""
    function, precision, claimed = differences.function, differences.precision, probes.slopes_of(gradients)
    slopes, sides = slopes.select(np.arange(len(probes))), None
    if function.is_costly and (slopes.scale > 0).all() and not slopes.width.any():
        slopes = without_ladder(slopes, scale)
    else:
        slopes, sides = differences.climb(probes)

    plain = with_cancellation(differences, probes, slopes, scale)
    if sides and isinstance(probes, Elements):
        for row in np.flatnonzero(slopes.excess(claimed) > plain).tolist():
            if hull := widen(differences, probes, row, sides):
                slopes.value[row], slopes.width[row] = sum(hull) / 2, (hull[1] - hull[0]) / 2
                slopes.scale[row] = max(slopes.scale[row], slopes.width[row])
                plain[row] += tolerance.beside_a_tie(slopes.width[row], precision)

    # Terms that share a cotangent may share their sign too. Each output that moves has its own.
    per_term = tolerance.long_sum(1 / np.maximum(slopes.terms, 1), slopes.scale, precision)
    excess = slopes.excess(claimed)
    for row in np.flatnonzero((excess > plain) & (excess <= plain + per_term * function.work)).tolist():
        plain[row] += per_term[row] * reach.fan_out(function, probes.direction(row), gradients)

    # Cancellation leaves noise, and never the right number with the wrong sign.
    tight = tolerance.first_look(slopes, precision)
    mirrored = tolerance.is_mirrored(slopes, claimed) & (excess > tight)
    allowed = explained(differences, probes, slopes, np.where(mirrored, tight, plain), excess)
    limit = tolerance.passing_limit(slopes, scale.reference, precision)
    agrees = (excess <= allowed) & (np.maximum(excess, tight) <= limit) & ~mirrored

    states = np.where(excess <= allowed, State.FAINT, State.JUDGED)
    if (rows := np.flatnonzero(agrees)).size:
        part = probes.select(rows), slopes.select(rows), claimed[rows], allowed[rows], limit[rows]
        states[rows] = _states(differences, *part, scale)
    states[~(np.abs(slopes.value) <= precision.largest)] = State.NO_SLOPE
    error = excess / np.maximum(slopes.scale, scale.usual or precision.smallest)
    findings = []
    for row, state in enumerate(map(State, states)):
        kind: Kind = "vague" if state == State.FAINT else "differs"
        cause = None
        if agrees[row] or state == State.NO_SLOPE:
            kind = "agrees"
        elif cause := reach.kink(differences, probes, row) or reach.lost_output(differences, probes, row):
            allowed[row] = plain[row]  # What jitter shows there is the cause itself.
        numbers = [float(values[row]) for values in (claimed, slopes.value, slopes.width, allowed, error)]
        findings.append(Finding(kind, state, cause, probes.direction(row), *numbers))
    return findings


def without_ladder(slopes: Slopes, scale: Scale) -> Slopes:
    """Slopes from short steps, with the whole gradient's size standing in for what long ones would show."""
    return replace(slopes, secant=np.maximum(slopes.secant, min(scale.overall, scale.identity)))


def _natural(differences: Differences, probes: Probes, slopes: Slopes) -> Array:
    """The size of the outputs over that of the input."""
    return np.where(slopes.secant > 0, slopes.size, differences.projection.largest) / probes.unit


def _hidden_terms(differences: Differences, probes: Probes, slopes: Slopes) -> Array:
    """The size of the terms of a gradient that cancels to zero as a whole, which the noise shows."""
    return (
        np.maximum(slopes.size, root_sum_square(differences.noise()) / differences.function.eps) / probes.unit
    )


def with_cancellation(differences: Differences, probes: Probes, slopes: Slopes, scale: Scale) -> Array:
    """The allowed error as far as it follows from the slopes alone."""
    precision = differences.precision
    cancelled = tolerance.cancellation(slopes, _natural(differences, probes, slopes), scale, precision)
    if not scale.overall:
        shift = precision.eps * _hidden_terms(differences, probes, slopes)
        cancelled = np.maximum(cancelled, tolerance.conditioning(shift, precision))
    # Terms of one sign add up to more than their scale, by the root of their number.
    coherent = differences.projection.bin * np.nan_to_num(slopes.value / slopes.scale) ** 2
    return (
        tolerance.first_look(slopes, precision)
        + cancelled
        + tolerance.long_sum(coherent, np.abs(slopes.value), precision)
    )


def explained(differences: Differences, probes: Probes, slopes: Slopes, plain: Array, errors: Array) -> Array:
    """`plain`, with the terms that take evaluations added for as long as `errors` exceed the sum."""
    precision, allowed = differences.precision, plain.copy()
    most = reach.hidden_error(differences, probes, at_most=True)
    if (rows := np.flatnonzero((errors > allowed) & (errors <= allowed + most))).size:
        allowed[rows] += reach.hidden_error(differences, probes.select(rows))
    base = allowed.copy()
    half = JITTER_DRAWS // (1 if differences.function.is_coarser_inside(precision) else 2)
    for draw, shift in enumerate(differences.sensitivities()):
        hopeless = (errors > _GROSS * allowed) & (draw >= half)
        if not (rows := np.flatnonzero((errors > allowed) & ~hopeless)).size:
            break
        moved = tolerance.conditioning(shift(probes.select(rows), slopes.select(rows)), precision)
        allowed[rows] = np.maximum(allowed[rows], base[rows] + moved)
    return allowed


def _states(
    differences: Differences,
    probes: Probes,
    slopes: Slopes,
    claimed: Array,
    allowed: Array,
    limit: Array,
    scale: Scale,
) -> Array:
    """For claims that agree: whether a flipped sign would have agreed too, or both sides are zero."""
    precision = differences.precision
    zero = tolerance.is_zero(slopes, precision)
    # At a kink the opposite sign may be right too, so there the question is about an error of that size.
    flipped = np.where(slopes.width > 0, slopes.magnitude, np.abs(claimed + slopes.value))
    measured = ~zero & ~tolerance.vanishes(slopes)
    signed = tolerance.is_sharp(slopes, claimed) | (measured & (flipped > limit))
    if (rows := np.flatnonzero(measured & ~signed & (flipped > allowed))).size:
        part = probes.select(rows), slopes.select(rows), allowed[rows], flipped[rows]
        signed[rows] = flipped[rows] > explained(differences, *part)

    signed |= (
        zero
        & (claimed != 0)
        & (np.abs(claimed) <= tolerance.rounding(slopes.scale, precision))
        & ~tolerance.vanishes(slopes)
    )
    if (rows := np.flatnonzero(zero & ~signed & (claimed != 0))).size:
        signed[rows] = _is_residue(
            differences, probes.select(rows), slopes.select(rows), claimed[rows], scale
        )
    flushed = (zero & (claimed == 0)) | tolerance.is_flushed(slopes, claimed, scale, precision)
    return np.where(signed, State.JUDGED, np.where(flushed, State.ZERO, State.FAINT))


def _is_residue(
    differences: Differences, probes: Probes, slopes: Slopes, claimed: Array, scale: Scale
) -> Array:
    """Whether claims beside a measured zero are left by terms that cancel, and are no tiny slopes.

    Inside a chain of operators jitter upsets such terms, and so shows their size.
    """
    precision, interior = differences.precision, differences.function.interior
    found = tolerance.is_residue(claimed, scale.overall, precision)
    if interior is None or not interior.is_chain:
        terms = np.maximum(_natural(differences, probes, slopes), _hidden_terms(differences, probes, slopes))
        return found | tolerance.is_residue(claimed, terms, precision)
    for shift in differences.sensitivities():
        if not (rows := np.flatnonzero(~found)).size:
            break
        terms = shift(probes.select(rows), slopes.select(rows)) / precision.eps
        found[rows] = tolerance.is_residue(claimed[rows], terms, precision)
    return found
