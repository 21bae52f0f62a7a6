"""The slope of the quartic through a point and four around it, which is enough wherever a function is tame.

Noise can pass for a smooth function by chance, so these slopes only ever confirm a claim. The ladder refutes.
"""

import numpy as np

from gradcheck.numeric.function import STENCIL, Array
from gradcheck.numeric.precision import FLOAT64
from gradcheck.numeric.probes import Probes
from gradcheck.numeric.projection import Projection, root_sum_square
from gradcheck.numeric.slopes import Slopes

_STEPS = STENCIL[:-1]
# Rows: the quartic's slope; its cubic term, which is of order h²; and its last term, which is of order h³
# unless a kink, a jump or noise lies within the stencil. The last two are scaled to show errors in the first.
_COMBINATIONS = np.linalg.inv(np.vander(_STEPS, 5, increasing=True)[:, 1:])[[0, 2, 3]] * [[1], [0.75], [0.75]]
# The sum of the magnitudes in the first row, and twice that in the last with its centre weight.
_SLOPE_ROUNDING, _KINK_ROUNDING = 4, 24
# The slope errs by about the square of the relative cubic term. This is the margin on that.
_TRUNCATION_MARGIN = 100
# Rounding may exceed the target by this factor before longer steps are worth looking for.
_ROUNDING_MARGIN = 5
# An output that does not move can hide a slope in its rounding. Under this, next to the slope of the
# identity, it counts as no slope.
HIDDEN_SLOPE = 1e-3
# A smooth function leaves far less than this share of its change in the last row, over steps like rounding.
_BEND = 1e-3


def bends(values: Array) -> Array:
    """Which columns are not smooth, given their values at the points of `STENCIL`."""
    changes = values[:-1] - values[-1]
    noise = _KINK_ROUNDING * FLOAT64.eps * np.abs(values).max(axis=0)
    smooth = np.abs(_COMBINATIONS[-1] @ changes) <= _BEND * np.abs(changes).max(axis=0) + noise
    return ~smooth & np.isfinite(values[-1])


def central(
    projection: Projection, probes: Probes, step: float, target: float
) -> tuple[Slopes, Array, Array]:
    """Estimate slopes. Tell which are smooth to the relative `target`, and which stand clear of rounding."""
    steps = step * probes.unit
    changes = projection.changes(probes, steps[:, None] * _STEPS)
    slope, gap, kink = (_COMBINATIONS @ changes / steps[:, None, None]).transpose(1, 0, 2)
    moved = (changes != 0).any(axis=1)
    scale, size, gap, kink = root_sum_square(np.stack([slope, moved * projection.sizes, gap, kink]))

    eps = projection.function.eps
    noise = eps * (size + probes.reach * scale) / steps
    middle = len(scale) // 2
    usual = np.fmax(scale, np.partition(scale * probes.unit, middle)[middle] / probes.unit)
    smooth = (
        np.isfinite(scale)
        & (kink <= target * scale + _KINK_ROUNDING * noise)
        & (gap <= np.sqrt(target / _TRUNCATION_MARGIN) * scale + _KINK_ROUNDING * noise)
    )
    clear = (_SLOPE_ROUNDING * noise <= _ROUNDING_MARGIN * target * usual) & (
        (scale > 0) | (eps * projection.least / steps <= HIDDEN_SLOPE)
    )
    bound = target * scale + _SLOPE_ROUNDING * np.where(scale > 0, noise, eps * projection.least / steps)
    terms = moved.sum(axis=1) * float(projection.bin)
    width, accepted = np.zeros((2, len(probes)))
    return Slopes(slope.sum(axis=1), bound, width, scale, terms, size, scale.copy(), accepted), smooth, clear


def symmetric(projection: Projection, probes: Probes, step: float, target: float) -> Slopes:
    """The slopes from one step to each side. Only a match bears out their bound."""
    steps = step * probes.unit
    ahead, behind = projection.changes(probes, steps[:, None] * np.array([1.0, -1.0])).transpose(1, 0, 2)
    slope, moved = (ahead - behind) / (2 * steps[:, None]), (ahead != 0) | (behind != 0)
    scale, size, bend = root_sum_square(np.stack([slope, moved * projection.sizes, ahead + behind]))
    sizes = np.where(scale > 0, size + probes.reach * scale, projection.least)
    noise = projection.function.eps * sizes / steps
    # Both sides of a kink may rise alike. So do those of a cusp, which has no slope, but far more steeply.
    is_bounded = bend / steps <= _KINK_ROUNDING * (scale + probes.typical_weight + noise)
    value, terms = np.where(is_bounded, slope.sum(axis=1), np.nan), moved.sum(axis=1) * float(projection.bin)
    width, accepted = np.zeros((2, len(probes)))
    return Slopes(value, target * scale + noise, width, scale, terms, size, scale.copy(), accepted)
