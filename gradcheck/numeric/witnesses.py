"""The second witness of an accusation: the same slope, over steps of another scale.

A solver that stops at a tolerance, a quantiser and a 16-bit path beside a wide one all climb in small jumps.
They have one slope between the jumps and another across them, and a right gradient may be either.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from gradcheck.numeric import tolerance
from gradcheck.numeric.differences import Differences
from gradcheck.numeric.findings import Finding, State
from gradcheck.numeric.function import Array, Excuse
from gradcheck.numeric.jumps import Jumps, steepest_rise
from gradcheck.numeric.ladder import climb
from gradcheck.numeric.noise import LARGEST_STEP
from gradcheck.numeric.precision import FLOAT32, FLOAT64
from gradcheck.numeric.probes import LOCAL_STEP, Probes, probe_along
from gradcheck.numeric.projection import Projection, root_sum_square

# Secants of these relative lengths side with a slope if they are this many times nearer than the other is.
_LENGTHS, _SIDING = np.sqrt([1, 0.53, 0.23]), 3


def witnessed(differences: Differences, jumps: Jumps, finding: Finding) -> Finding:
    """A fault, unless the claim is the slope across the function's jumps, or between its jumps or kinks."""
    if not np.isfinite(finding.claimed):
        return finding
    projection, precision = differences.projection, differences.precision
    probe, claimed = probe_along(projection.function, finding.direction), np.array([finding.claimed])
    if projection.function.eps > FLOAT64.eps and not finding.width:
        noise = projection.function.eps * projection.sizes + differences.noise()
        if _short_steps_refute(projection, probe, finding, noise) is False:
            return replace(finding, kind="vague", state=State.FAINT)
    has_jumps = False
    for heights in filter(np.any, _heights(differences, jumps, probe, finding)):
        across, has_jumps = climb(projection, probe, np.maximum(differences.noise(), heights))[0], True
        if not across.excess(claimed)[0] > across.bound[0] + finding.allowed:
            if finding.is_slight(precision):
                return finding.agreeing(precision)
            if tolerance.is_resolved(across, claimed, precision)[0]:
                return replace(finding, kind="agrees", state=State.JUDGED)
            return replace(finding, cause=Excuse("stairs"))
        is_rounded = jumps.has_met_stairs and not finding.is_slight(precision)
        against = replace(finding, expected=float(across.value[0]))
        if is_rounded and not _short_steps_refute(projection, probe, against, heights):
            return replace(finding, cause=Excuse("stairs"))
    if finding.claimed == 0 or has_jumps:
        own = min(precision, FLOAT32) if finding.claimed == 0 else FLOAT64
        between = climb(projection, probe, tolerance.own_stairs(projection, own), stairs=False)[0]
        allowed = tolerance.first_look(between, precision)[0]
        if between.excess(claimed)[0] <= allowed < abs(finding.claimed - finding.expected) / 2:
            return replace(finding, cause=Excuse("stairs"))
    return finding


def _heights(differences: Differences, jumps: Jumps, probe: Probes, finding: Finding) -> Iterator[Array]:
    """Those of the jumps that could explain a finding, from ever dearer searches."""
    projection, steps = differences.projection, LOCAL_STEP * probe.longest[0] * _LENGTHS
    if not finding.expected:  # Values that it reaches only over long steps may have absorbed the short ones.
        far = projection.changes(probe, probe.longest[:, None] * np.array([1.0, -1.0]))[0]
        yield np.nan_to_num(projection.function.eps * np.fmax.reduce(np.abs(far), axis=0), posinf=0)
    secants = _secants(projection, probe, steps)
    # Tiny outputs may be all that a solver has left.
    if finding.is_slight(differences.precision) or projection.largest < LARGEST_STEP:
        seen = jumps.anywhere
        yield (heights := seen.either)
    elif _are_nearer(secants, finding.expected, finding) and projection.function.inside:
        return  # Long steps are the second witness, where no rounding out of sight can flatten those too.
    else:
        seen = jumps.nearby
        yield (heights := seen.dense)
    if _are_nearer(secants, finding.claimed, finding):
        rise = steepest_rise(projection, probe, steps[-1], np.sign(finding.claimed - finding.expected))
        yield np.fmax(heights, rise)
    # A lone jump counts where the probe itself meets it. A small element may meet none near its own size.
    if seen.either.any():
        yield np.fmax(heights, jumps.along(probe).either)


def _secants(projection: Projection, probe: Probes, steps: Array) -> Array:
    """The average slope from each step behind the point to the same step ahead."""
    ahead, behind = (
        projection.changes(probe, np.concatenate([steps, -steps])[None])[0].sum(axis=1).reshape(2, -1)
    )
    return (ahead - behind) / (2 * steps)


def _are_nearer(secants: Array, slope: float, finding: Finding) -> bool:
    """Whether some secants all side with one of the finding's two slopes."""
    return bool((np.abs(secants - slope) < abs(finding.claimed - finding.expected) / _SIDING).all())


def _short_steps_refute(projection: Projection, probe: Probes, finding: Finding, noise: Array) -> bool | None:
    """Whether the shortest step that would show a finding through noise does. `None` if it is not local.

    Longer steps are more exact, but many small kinks or a quick swing within them look like mild curvature.
    The slope at the point may be anywhere between the two sides of this one.
    """
    moved = projection.changes(probe, LOCAL_STEP * probe.unit[:, None] * np.array([1.0, -1.0]))[0].any(axis=0)
    error = root_sum_square(moved * noise) + projection.function.eps * abs(finding.expected) * probe.reach[0]
    margin = abs(finding.claimed - finding.expected) / _SIDING
    steps = error / margin * np.array([1.0, -1.0])
    if not 0 < steps[0] < LOCAL_STEP * probe.unit[0]:
        return None
    sides = projection.changes(probe, steps[None])[0].sum(axis=1) / steps
    return not sides.min() - margin <= finding.claimed <= sides.max() + margin
