"""The second witness of an accusation: the same slope, over steps of another scale.

A solver that stops at a tolerance, a quantiser and a 16-bit path beside a wide one all climb in small jumps.
They have one slope between the jumps and another across them, and a right gradient may be either.
"""

import math
from dataclasses import replace
from functools import cached_property

import numpy as np

from gradcheck.numeric import tolerance
from gradcheck.numeric.differences import Differences
from gradcheck.numeric.findings import Finding, State
from gradcheck.numeric.function import Array, Excuse
from gradcheck.numeric.ladder import climb
from gradcheck.numeric.noise import in_proportion
from gradcheck.numeric.precision import FLOAT16, FLOAT64
from gradcheck.numeric.probes import LOCAL_STEP, Directions, Part, Probes, probe_along
from gradcheck.numeric.projection import Projection, root_sum_square

# Differences of this order, over this many points, leave a smooth function far less than a jump of 1e-10.
_ORDER, _POINTS = 16, 192
# The relative steps that they span: around the point, and along its ray to the origin and away from it.
_AROUND, _ALONG_THE_RAY = (-0.9, 0.9), ((-0.999, -0.9), (1.0, 8.0))
# Each closer look spans the middle of one difference, until its points are this near to each other.
_CLOSEST = 1e-11
# Secants of these relative lengths side with a slope if they are this many times nearer than the other is.
_LENGTHS, _SIDING = np.sqrt([1, 0.53, 0.23]), 3


class Jumps:
    """The heights of the small jumps in each column of a projection, and 0 where it has none."""

    def __init__(self, projection: Projection) -> None:
        self._projection = projection

    @cached_property
    def nearby(self) -> Array:
        probe = in_proportion(self._projection.function)
        heights = self._along(probe, _AROUND)
        if not heights.any():
            return heights
        # Evenly spaced points may fall in step with a column's stairs, but not at two unrelated spacings.
        return np.maximum(heights, self._along(probe, (_AROUND[0], _AROUND[1] / math.e)))

    @cached_property
    def anywhere(self) -> Array:
        """A solver may take the same number of steps all around the point, and still stop short."""
        function, heights = self._projection.function, self.nearby
        ray = [
            Part(name, slice(None), np.nan_to_num(x, posinf=0, neginf=0)) for name, x in function.flat.items()
        ]
        for span in _ALONG_THE_RAY:
            heights = np.maximum(heights, self._along(Directions(function, [ray]), span))
        return heights

    def _along(self, probe: Probes, span: tuple[float, float]) -> Array:
        """The roughest place is looked at ever more closely. Curvature and kinks fade, and a jump stays."""
        projection, steps = self._projection, np.linspace(*span, _POINTS)
        changes = projection.changes(probe, steps[None])[0]
        sizes = projection.sizes + np.nan_to_num(np.abs(changes), posinf=0).max(axis=0)
        near = np.abs(changes[np.abs(steps) <= 1]).max(axis=0, initial=0)
        rough = _roughness(changes)
        # What float64 itself may round by is no jump.
        heights, least = rough.max(axis=0), tolerance.ROUNDINGS**2 * projection.function.eps * sizes
        least = np.maximum(least, tolerance.rounding(sizes, FLOAT64))
        # Rounding jumps everywhere. A lone jump is meant, as a mask's is, unless it is slight.
        is_dense = _ORDER * np.median(rough, axis=0) >= heights
        most = np.where(is_dense, FLOAT16.resolution, tolerance.PASSING_SHARE * FLOAT64.resolution) * sizes
        followed = (heights <= most) & (heights > least)
        while (found := followed & (rough > least)).any():
            shares = np.where(found, rough / sizes, 0)
            place = int(shares.max(axis=1).argmax())
            if steps[1] - steps[0] <= _CLOSEST:
                # The outputs of a solver jump together, and any of them may be furthest off.
                together = (
                    tolerance.ROUNDINGS * rough[place].max(where=found[place], initial=0) * found[place]
                )
                # Many kinks are as rough as stairs from afar, so none counts for much more than this jump.
                heights = np.minimum(heights, _ORDER * shares.max() * sizes)
                # Where the outputs outgrow the point, so does their rounding, which says nothing of it.
                share = np.fmin(1, (1 + max(span)) * (projection.sizes + near) / sizes)
                return np.maximum(np.where(followed & is_dense, heights, 0), together) * share
            middle = place + _ORDER // 2
            # A jump near an end of the points is in the middle of no run.
            first, last = 0 if place == 0 else middle - 2, -1 if place == len(rough) - 1 else middle + 2
            steps = np.linspace(steps[first], steps[last], 3 * _ORDER)
            rough = _roughness(projection.changes(probe, steps[None])[0])
        return np.zeros_like(heights)


def _roughness(changes: Array) -> Array:
    """The height of a jump in the middle of each run of points that would leave their difference."""
    gain = math.comb(_ORDER - 1, _ORDER // 2)
    return np.nan_to_num(np.abs(np.diff(changes, _ORDER, axis=0)), posinf=0) / gain


def witnessed(differences: Differences, jumps: Jumps, finding: Finding) -> Finding:
    """A fault, unless the claim is the slope over shorter steps, or across the function's jumps."""
    if not np.isfinite(finding.claimed) or finding.width:
        return finding
    projection, precision = differences.projection, differences.precision
    probe, claimed = probe_along(projection.function, finding.direction), np.array([finding.claimed])
    is_slight = finding.is_slight(precision)
    if _may_span_kinks(differences, probe, finding):
        return replace(finding, kind="vague", state=State.FAINT)
    long_steps = LOCAL_STEP * probe.longest[0] * _LENGTHS
    secants = _secants(projection, probe, long_steps)
    if is_slight:
        heights = jumps.anywhere
    elif _are_nearer(secants, finding.expected, finding):
        heights = np.zeros_like(projection.sizes)
    else:
        heights = jumps.nearby
        if _are_nearer(secants, finding.claimed, finding):
            heights = np.fmax(heights, _jump_towards_the_claim(projection, probe, finding, long_steps[-1]))
    if not finding.expected:  # Values that it reaches only over long steps may have absorbed the short ones.
        far = projection.changes(probe, probe.longest[:, None] * np.array([1.0, -1.0]))[0]
        heights = np.fmax(heights, projection.function.eps * np.fmax.reduce(np.abs(far), axis=0))
    if heights.any():
        across = climb(projection, probe, np.maximum(differences.noise(), heights))[0]
        if not across.excess(claimed)[0] > across.bound[0] + finding.allowed:
            if is_slight:
                return finding.agreeing(precision)
            if tolerance.is_resolved(across, claimed, precision)[0]:
                return replace(finding, kind="agrees", state=State.JUDGED)
            return replace(finding, cause=Excuse("stairs"))
    if finding.claimed == 0 or heights.any():
        between = climb(projection, probe, tolerance.own_stairs(projection), stairs=False)[0]
        allowed = tolerance.first_look(between, precision)[0]
        if between.excess(claimed)[0] <= allowed < abs(finding.claimed - finding.expected) / 2:
            return replace(finding, cause=Excuse("stairs"))
    return finding


def _secants(projection: Projection, probe: Probes, steps: Array) -> Array:
    """The average slope from each step behind the point to the same step ahead."""
    ahead, behind = (
        projection.changes(probe, np.concatenate([steps, -steps])[None])[0].sum(axis=1).reshape(2, -1)
    )
    return (ahead - behind) / (2 * steps)


def _are_nearer(secants: Array, slope: float, finding: Finding) -> bool:
    """Whether some secants all side with one of the finding's two slopes."""
    return bool((np.abs(secants - slope) < abs(finding.claimed - finding.expected) / _SIDING).all())


def _may_span_kinks(differences: Differences, probe: Probes, finding: Finding) -> bool:
    """In a coarse type only long steps are exact, and many small kinks within them look like curvature.

    The slope at the point may then be anywhere between the two sides of the shortest step that resolves it.
    """
    projection, eps = differences.projection, differences.function.eps
    if eps == FLOAT64.eps:
        return False
    moved = projection.changes(probe, LOCAL_STEP * probe.unit[:, None])[0, 0] != 0
    noise = root_sum_square(moved * (eps * projection.sizes + differences.noise()))
    margin = abs(finding.claimed - finding.expected) / _SIDING
    step = (noise + eps * abs(finding.expected) * probe.reach[0]) / margin
    if not 0 < step < LOCAL_STEP * probe.unit[0]:
        return False
    steps = np.array([step, -step])
    sides = projection.changes(probe, steps[None])[0].sum(axis=1) / steps
    return bool(sides.min() - margin <= finding.claimed <= sides.max() + margin)


def _jump_towards_the_claim(projection: Projection, probe: Probes, finding: Finding, reach: float) -> Array:
    """Follow the half that is further from the short slope. What is left in the end is a jump, or nothing."""
    steps = np.array([-reach, 0, reach])
    while steps[2] - steps[0] > _CLOSEST * reach:
        rises = np.diff(projection.changes(probe, steps[None])[0], axis=0)
        half = int(np.argmax(rises.sum(axis=1) * np.sign(finding.claimed - finding.expected)))
        steps = np.array([steps[half], (steps[half] + steps[half + 1]) / 2, steps[half + 1]])
    return np.abs(rises[half])
