"""Finding the small jumps in which a solver, a quantiser or a 16-bit path climbs, as opposed to kinks."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gradcheck.numeric import tolerance
from gradcheck.numeric.function import Array
from gradcheck.numeric.noise import LARGEST_STEP, in_proportion
from gradcheck.numeric.precision import FLOAT16, FLOAT64
from gradcheck.numeric.probes import Directions, Part, Probes
from gradcheck.numeric.projection import Projection

# Differences of this order, over this many points, leave a smooth function far less than a jump of 1e-10.
_ORDER, _POINTS = 16, 192
# The relative steps that they span: around the point, and along its ray to the origin and away from it.
_AROUND, _ALONG_THE_RAY = 0.9, ((-0.999, -0.9), (1.0, 8.0))
# Each closer look spans the middle of one difference, until its points are this near to each other.
_CLOSEST = 1e-11


class Heights(NamedTuple):
    """Of the jumps in each column of a projection, and 0 where it has none."""

    dense: Array
    """Rounding jumps everywhere."""
    lone: Array
    """A solver jumps where it takes one step more."""

    @property
    def either(self) -> Array:
        return np.maximum(self.dense, self.lone)

    def joined(self, other: "Heights") -> "Heights":
        return Heights(*np.maximum(self, other))


class Jumps:
    """Searches for small jumps. A large one is meant, as a mask's is."""

    def __init__(self, projection: Projection) -> None:
        self._projection = projection
        self.has_met_stairs = False
        """Whether some search has found jumps everywhere, as a coarse type out of sight leaves them."""

    @cached_property
    def nearby(self) -> Heights:
        return self.along(in_proportion(self._projection.function))

    @cached_property
    def anywhere(self) -> Heights:
        """A solver may take the same number of steps all around the point, and still stop short."""
        function, heights = self._projection.function, self.nearby
        ray = [
            Part(name, slice(None), np.nan_to_num(x, posinf=0, neginf=0)) for name, x in function.flat.items()
        ]
        for span in _ALONG_THE_RAY:
            heights = heights.joined(self._search(Directions(function, [ray]), *span))
        return heights

    def along(self, probe: Probes) -> Heights:
        """Evenly spaced points may fall in step with a column's stairs, but not at two unrelated spacings."""
        reach = _AROUND * probe.longest[0]
        heights = self._search(probe, -reach, reach)
        return (
            heights.joined(self._search(probe, -reach, reach / math.e)) if heights.either.any() else heights
        )

    def _search(self, probe: Probes, start: float, end: float) -> Heights:
        projection, steps = self._projection, np.linspace(start, end, _POINTS)
        changes = projection.changes(probe, steps[None])[0]
        sizes = projection.sizes + np.nan_to_num(np.abs(changes), posinf=0).max(axis=0)
        rough = _roughness(changes)
        heights = rough.max(axis=0)
        is_dense = _ORDER * np.median(rough, axis=0) >= heights
        # What the evaluation itself may round by is no jump.
        least = tolerance.ROUNDINGS**2 * projection.function.eps * sizes
        least = np.maximum(least, tolerance.rounding(sizes, FLOAT64))
        most = np.where(is_dense, FLOAT16.resolution, tolerance.PASSING_SHARE * FLOAT64.resolution) * sizes
        is_small = (heights > least) & (heights <= np.maximum(most, LARGEST_STEP))
        jump = self._close_in(probe, steps, rough, np.where(is_small, least, np.inf), sizes)
        # Many kinks are as rough as stairs from afar, so none counts for much more than this jump.
        heights = np.minimum(heights, _ORDER * np.nanmax(jump / sizes, initial=0) * sizes)
        # The outputs of a solver jump together, and any of them may be furthest off.
        together = tolerance.ROUNDINGS * jump.max(initial=0) * (jump > 0)
        # Where the outputs outgrow the point, so does their rounding, which says nothing of it.
        near = np.abs(changes[np.abs(steps) <= probe.longest[0]]).max(axis=0, initial=0)
        share = np.fmin(1, (1 + end / probe.longest[0]) * (projection.sizes + near) / sizes)
        self.has_met_stairs |= bool(jump.any() and (is_small & is_dense).any())
        return Heights(np.where(is_small & is_dense, heights, 0) * share, together * share)

    def _close_in(self, probe: Probes, steps: Array, rough: Array, least: Array, sizes: Array) -> Array:
        """The roughest place is looked at ever more closely. Curvature and kinks fade, and a jump stays."""
        while (found := rough > least).any():
            place = int(np.where(found, rough / sizes, 0).max(axis=1).argmax())
            if steps[1] - steps[0] <= _CLOSEST * probe.longest[0]:
                return np.asarray(rough[place] * found[place])
            middle = place + _ORDER // 2
            # A jump near an end of the points is in the middle of no run.
            first, last = 0 if place == 0 else middle - 2, -1 if place == len(rough) - 1 else middle + 2
            steps = np.linspace(steps[first], steps[last], 3 * _ORDER)
            rough = _roughness(self._projection.changes(probe, steps[None])[0])
        return np.zeros_like(least)


def _roughness(changes: Array) -> Array:
    """The height of a jump in the middle of each run of points that would leave their difference."""
    gain = math.comb(_ORDER - 1, _ORDER // 2)
    return np.nan_to_num(np.abs(np.diff(changes, _ORDER, axis=0)), posinf=0) / gain


def steepest_rise(projection: Projection, probe: Probes, reach: float, sign: float) -> Array:
    """Follow the half of a step that rises more, or falls more. What is left is a jump, or nothing."""
    steps = np.array([-reach, 0, reach])
    while steps[2] - steps[0] > _CLOSEST * reach:
        rises = np.diff(projection.changes(probe, steps[None])[0], axis=0)
        half = int(np.argmax(sign * rises.sum(axis=1)))
        steps = np.array([steps[half], (steps[half] + steps[half + 1]) / 2, steps[half + 1]])
    return np.abs(rises[half])
