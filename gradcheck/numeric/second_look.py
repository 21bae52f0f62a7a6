"""The first look at a claimed slope, and the second one that it gets unless it is plainly right."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from gradcheck.numeric import reach, tolerance
from gradcheck.numeric.differences import Differences
from gradcheck.numeric.findings import Finding, FindingKind, State
from gradcheck.numeric.function import JITTER_DRAWS, Array
from gradcheck.numeric.hull import widen
from gradcheck.numeric.ladder import Sides
from gradcheck.numeric.precision import FLOAT64, Precision
from gradcheck.numeric.probes import LOCAL_STEP, Elements, Probes
from gradcheck.numeric.projection import root_sum_square
from gradcheck.numeric.slopes import Slopes
from gradcheck.numeric.tolerance import Scale

# A costly slope is measured again over steps this many times longer and shorter. If a claim's error is this
# many times their spread and all that is allowed, the ladder could not excuse it.
_OTHER_STEP, GROSS = 7.3, 50


def first_look(slopes: Slopes, claimed: Array, reference: Array | float, precision: Precision) -> Array:
    """The state of each claim that is plainly right, and `SKIPPED` for the others."""
    allowed, excess = tolerance.first_look(slopes, precision), slopes.excess(claimed)
    limit = tolerance.passing_limit(slopes, reference, precision)
    signed = tolerance.is_sharp(slopes, claimed) | (2 * slopes.magnitude - slopes.accepted - excess > limit)
    signed &= tolerance.is_resolved(slopes, claimed, precision)
    zero = (claimed == 0) & tolerance.is_zero(slopes, precision)
    rest = np.where(slopes.accepted > slopes.magnitude, State.FAINT, State.SKIPPED)
    states = np.where(signed, State.JUDGED, np.where(zero, State.ZERO, rest))
    return np.where((excess <= allowed) & (allowed <= limit), states, State.SKIPPED)


def second_look(
    differences: Differences, probes: Probes, slopes: Slopes, gradients: Mapping[str, Array], scale: Scale
) -> list[Finding]:
    """Look for every legitimate reason why the claimed slopes differ from the measured ones."""
    function = differences.function
    if function.is_costly and (slopes.scale > 0).all() and not slopes.width.any():
        findings = _weighed(differences, probes, without_ladder(slopes, scale), None, gradients, scale)
        if not any(finding.is_fault for finding in findings) or _is_gross(differences, probes, findings):
            return _or_as_rounded(differences, probes, findings, gradients, scale)
    findings = _weighed(differences, probes, *differences.climb(probes), gradients, scale)
    return _or_as_rounded(differences, probes, findings, gradients, scale)


def _is_gross(differences: Differences, probes: Probes, findings: Sequence[Finding]) -> bool:
    """Whether steps of two other lengths confirm the worst fault, beyond what a ladder might find."""
    row = max(range(len(findings)), key=lambda row: (findings[row].is_fault, findings[row].error))
    worst, probe = findings[row], probes.select(np.array([row]))
    others = [differences.estimate(probe, factor)[0] for factor in (_OTHER_STEP, 1 / _OTHER_STEP)]
    spread = np.abs(np.array(others) - worst.expected).max()
    return bool(abs(worst.claimed - worst.expected) > GROSS * spread + 2 * worst.allowed)


def _or_as_rounded(
    differences: Differences,
    probes: Probes,
    findings: list[Finding],
    gradients: Mapping[str, Array],
    scale: Scale,
) -> list[Finding]:
    """Rounding may flip a branch or make a tie. A claim that is right for the values as rounded is right."""
    rows = np.array([row for row, finding in enumerate(findings) if finding.kind != "agrees"], int)
    if not rows.size or differences.precision is FLOAT64 or not (rounded := differences.as_rounded):
        return findings
    slopes = rounded.measure(probes.select(rows))
    claimed, expected = np.array([(findings[row].claimed, findings[row].expected) for row in rows]).T
    nearer = np.flatnonzero(~(2 * slopes.excess(claimed) >= np.abs(claimed - expected)))
    if nearer.size:
        part = probes.select(rows[nearer])
        again = _weighed(rounded, part, *rounded.climb(part), gradients, scale)
        for row, finding in zip(rows[nearer].tolist(), again, strict=True):
            findings[row] = findings[row] if finding.is_fault else finding
    return findings


def _weighed(
    differences: Differences,
    probes: Probes,
    slopes: Slopes,
    sides: Sides | None,
    gradients: Mapping[str, Array],
    scale: Scale,
) -> list[Finding]:
    """The findings, given the slopes from the ladder, with their `sides`, or from short steps."""
    function, precision, claimed = differences.function, differences.precision, probes.slopes_of(gradients)
    slopes = slopes.select(np.arange(len(probes)))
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
    if (
        rows := np.flatnonzero(agrees & (claimed == 0) & (excess > tight) & ~tolerance.vanishes(slopes))
    ).size:
        agrees[rows] = ~_is_dropped(differences, probes.select(rows), slopes.select(rows))

    states = np.where(excess <= allowed, State.FAINT, State.JUDGED)
    if (rows := np.flatnonzero(agrees)).size:
        part = probes.select(rows), slopes.select(rows), claimed[rows], allowed[rows], limit[rows]
        states[rows] = _states(differences, *part, scale)
    states[~(np.abs(slopes.value) <= precision.largest)] = State.NO_SLOPE
    error = slopes.distance(claimed) / np.maximum(slopes.scale, scale.usual or precision.smallest)
    error = np.minimum(error, FLOAT64.largest)  # Infinity is kept for claims that are not finite.
    findings = []
    for row, state in enumerate(map(State, states)):
        kind: FindingKind = "vague" if state == State.FAINT else "differs"
        cause = None
        if agrees[row] or state == State.NO_SLOPE:
            kind = "agrees"
        elif cause := reach.kink(differences, probes, row) or reach.lost_output(differences, probes, row):
            allowed[row] = plain[row]  # What jitter shows there is the cause itself.
        allowed[row] += slopes.accepted[row]
        numbers = [float(values[row]) for values in (claimed, slopes.value, slopes.width, allowed, error)]
        findings.append(
            Finding(kind, state, cause, probes.direction(row), *numbers, is_mirrored=bool(mirrored[row]))
        )
    return findings


def _is_dropped(differences: Differences, probes: Probes, slopes: Slopes) -> Array:
    """Where a claim of zero is not what rounding leaves of a slope: in a tail, or of terms that cancel."""
    steps = LOCAL_STEP * probes.unit[:, None] * np.array([1.0, -1.0])
    dropped = tolerance.is_steady(slopes, differences.projection.changes(probes, steps).sum(axis=2) / steps)
    if (rows := np.flatnonzero(dropped)).size:
        part, size = slopes.select(rows), np.abs(slopes.value[rows])
        tight = tolerance.first_look(part, differences.precision)
        dropped[rows] = size > explained(differences, probes.select(rows), part, tight, size)
    return dropped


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


def explained(
    differences: Differences,
    probes: Probes,
    slopes: Slopes,
    plain: Array,
    errors: Array,
    *,
    accusing: bool = True,
) -> Array:
    """`plain`, with the terms that take evaluations added for as long as `errors` exceed the sum.

    Unless what exceeds it is accused, a gross error is spared the later draws.
    """
    precision, allowed = differences.precision, plain.copy()
    most = reach.hidden_error(differences, probes, at_most=True)
    if (rows := np.flatnonzero((errors > allowed) & (errors <= allowed + most))).size:
        allowed[rows] += reach.hidden_error(differences, probes.select(rows))
    base = allowed.copy()
    rows = np.flatnonzero(errors > allowed)
    for draw, shift in enumerate(differences.sensitivities() if rows.size else (), 1):
        moved = tolerance.conditioning(shift(probes.select(rows), slopes.select(rows)), precision)
        allowed[rows] = np.maximum(allowed[rows], base[rows] + moved)
        is_spared = not accusing and 2 * draw >= JITTER_DRAWS
        if not (rows := np.flatnonzero((errors > allowed) & ~(is_spared & (errors > GROSS * allowed)))).size:
            break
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
    flipped = np.where(slopes.width > 0, slopes.magnitude, np.abs(claimed + slopes.value)) - slopes.accepted
    measured = ~zero & ~tolerance.vanishes(slopes) & tolerance.is_resolved(slopes, claimed, precision)
    signed = tolerance.is_sharp(slopes, claimed) | (measured & (flipped > limit))
    if (rows := np.flatnonzero(measured & ~signed & (flipped > allowed))).size:
        part = probes.select(rows), slopes.select(rows), allowed[rows], flipped[rows]
        signed[rows] = flipped[rows] > explained(differences, *part, accusing=False)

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
    precision, function = differences.precision, differences.function
    found = tolerance.is_residue(claimed, scale.overall, precision)
    if function.is_opaque or not function.is_chain:
        terms = np.maximum(_natural(differences, probes, slopes), _hidden_terms(differences, probes, slopes))
        return found | tolerance.is_residue(claimed, terms, precision)
    for shift in differences.sensitivities():
        if not (rows := np.flatnonzero(~found)).size:
            break
        terms = shift(probes.select(rows), slopes.select(rows)) / precision.eps
        found[rows] = tolerance.is_residue(claimed[rows], terms, precision)
    return found
