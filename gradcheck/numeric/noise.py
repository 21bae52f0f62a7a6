"""How noisy a function's outputs are, which can be far more than the last digit of their dtype."""

import numpy as np

from gradcheck.numeric.function import Array, signed_uniform
from gradcheck.numeric.probes import Directions, Part
from gradcheck.numeric.projection import Projection

# Far above rounding, so that the effect can be measured, and far below any curvature.
LEAST_JITTER = 1e-10
# One draw can cancel by chance. Three rarely do.
_DRAWS = 3

# Relative spacings of the scan, from above float32's rounding down to near float64's.
_RATIO = 8
_SPACINGS = 1.1e-3 / _RATIO ** np.arange(12.0)
# A costly function is scanned at these spacings only.
_FEW = slice(5, 8)
# Off the centre and on one side of it, so that a kink at the point is not taken for noise.
_OFFSETS = np.arange(1.0, 7.0)
# A third difference of independent errors has 1 + 9 + 9 + 1 times their variance.
_GAIN = np.sqrt(20)
# A smooth function's third difference falls by _RATIO³ or more per spacing. Noise drops away at most once.
_SMOOTH_FALL = _RATIO**3 / 8
# Noise shows at many spacings and a kink at few, so a level must recur this often, within a factor.
_RECURRENCES, _SAME_LEVEL = 3, 30


def measure_noise(projection: Projection) -> Array:
    """The size of the rounding error in each column."""
    function = projection.function
    if function.jitter is None:
        noise = _by_scan(projection, _SPACINGS)
    else:
        # Jitter misses what rounds inside a kernel. The scan sees that, and since slight jitter keeps
        # every branch, it cannot take the steps of a true staircase for noise.
        smooth = Projection(function.jittered(0, LEAST_JITTER), projection.cotangents, np.inf)
        spacings = _SPACINGS[_FEW] if function.is_costly else _SPACINGS
        noise = np.fmax(_by_jitter(projection), _by_scan(smooth, spacings))
    return np.where(np.isfinite(noise), noise, 0.0)


def _by_jitter(projection: Projection) -> Array:
    """With the function's interior in reach, amplify its rounding and see what comes out."""
    function = projection.function
    draws = [function.jittered(seed, LEAST_JITTER).outputs.values() for seed in range(_DRAWS)]
    changes = projection.weigh([np.stack(outputs) for outputs in zip(*draws, strict=True)])
    return np.fmax.reduce(np.abs(changes), axis=0) * (function.eps / LEAST_JITTER)


def _by_scan(projection: Projection, spacings: Array) -> Array:
    """Find the level at which third differences stop falling as the spacing shrinks."""
    function = projection.function
    rng = np.random.default_rng(0)
    direction = []
    for name, values in function.flat.items():
        sizes = np.where(values == 0, function.scales[name], np.where(np.isfinite(values), values, 0))
        direction.append(Part(name, slice(None), sizes * signed_uniform(rng, values.size)))
    steps = np.array([1.0, -1.0])[:, None, None] * spacings[:, None] * _OFFSETS
    changes = projection.changes(Directions(function, [direction]), steps.reshape(1, -1))
    third = np.diff(changes.reshape(*steps.shape, -1), n=3, axis=2)
    sides = np.abs(third).max(axis=2) / _GAIN  # [side, spacing, column]

    # Whatever falls like a smooth function is fine structure and not noise, and so is all above it.
    smooth = (sides[:, :-1] > _SMOOTH_FALL * sides[:, 1:]) & (sides[:, 1:] > 0)
    steady = (smooth[:, :-1] & smooth[:, 1:]).any(axis=0)
    structure = np.zeros(sides.shape[1:], dtype=bool)
    structure[2:] = steady
    structure = np.logical_or.accumulate(structure[::-1], axis=0)[::-1]
    sides = np.where(structure, 0.0, sides)

    both = np.nan_to_num(np.fmin(sides[0], sides[1]), posinf=0.0)
    level = np.sort(both, axis=0)[-_RECURRENCES]
    return np.where(sides <= _SAME_LEVEL * level, sides, 0.0).max(axis=(0, 1))
