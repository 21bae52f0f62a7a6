"""Central differences with one Richardson step: four evaluations, enough wherever a function is tame."""

import numpy as np

from gradcheck.numeric.function import Array
from gradcheck.numeric.probes import Probes
from gradcheck.numeric.projection import Projection, root_sum_square
from gradcheck.numeric.slopes import Slopes

_STENCIL = np.array([1.0, -1.0, 0.5, -0.5])
# Rows: the extrapolated slope; the gap between the two central differences, which is of order h²; and
# half the gap between the one-sided slopes extrapolated to h = 0, which is of order h³ unless a kink,
# a jump or noise lies within the stencil.
_COMBINATIONS = np.array([[-1 / 6, 1 / 6, 4 / 3, -4 / 3], [0.5, -0.5, -1, 1], [-0.5, -0.5, 2, 2]])
# The sum of the magnitudes in the first row, and twice that in the last with its centre weight.
_SLOPE_ROUNDING, _KINK_ROUNDING = 3, 16
# The extrapolated slope errs by about the square of the relative gap. This is the margin on that.
_TRUNCATION_MARGIN = 100
# Rounding may exceed the target by this factor before longer steps are worth looking for.
_ROUNDING_MARGIN = 5
# An output that does not move can hide a slope in its rounding. Under this, next to the slope of the
# identity, it counts as no slope.
HIDDEN_SLOPE = 1e-3


def central(projection: Projection, probes: Probes, step: float, target: float) -> tuple[Slopes, Array]:
    """Estimate slopes, and tell which of them are settled: smooth, and within the relative `target`."""
    steps = step * probes.unit
    changes = projection.changes(probes, steps[:, None] * _STENCIL)
    slope, gap, kink = (_COMBINATIONS @ changes / steps[:, None, None]).transpose(1, 0, 2)
    moved = (changes != 0).any(axis=1)
    scale, size, gap, kink = root_sum_square(np.stack([slope, moved * projection.sizes, gap, kink]))

    eps = projection.function.eps
    noise = eps * (size + probes.reach * scale) / steps
    middle = len(scale) // 2
    usual = np.fmax(scale, np.partition(scale * probes.unit, middle)[middle] / probes.unit)
    settled = (
        np.isfinite(scale)
        & (kink <= target * scale + _KINK_ROUNDING * noise)
        & (gap <= np.sqrt(target / _TRUNCATION_MARGIN) * scale + _KINK_ROUNDING * noise)
        & (_SLOPE_ROUNDING * noise <= _ROUNDING_MARGIN * target * usual)
        & ((scale > 0) | (eps * projection.least / steps <= HIDDEN_SLOPE))
    )
    bound = target * scale + _SLOPE_ROUNDING * noise
    terms = moved.sum(axis=1) * float(projection.bin)
    return Slopes(slope.sum(axis=1), bound, np.zeros(len(probes)), scale, terms, size, scale.copy()), settled
