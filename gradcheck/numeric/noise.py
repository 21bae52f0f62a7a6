"""How noisy a function's outputs are, which can be far more than the last digit of their dtype."""

import numpy as np

from gradcheck.numeric.function import LEAST_JITTER, Array, Function, signed_uniform
from gradcheck.numeric.precision import FLOAT64
from gradcheck.numeric.probes import Directions, Part
from gradcheck.numeric.projection import Projection

# One draw can cancel by chance. Three rarely do.
_DRAWS = 3

# Relative spans of the scan, from far above float32's rounding down to near float64's.
_RATIO = 8
_SPANS = 2.1e-2 / _RATIO ** np.arange(13.0)
# A costly function is scanned at these spans only.
_FEW = slice(5, 8)
# Eight points within each span. They are irregular, since evenly spaced rounding errors can form a line.
_POINTS = np.sort(np.sqrt([2, 3, 5, 7, 11, 13, 17, 23]) % 1)
# They start this far to either side, so that a kink or an infinite slope at the point is not taken for noise.
_DISTANCE = 2.3e-3
# What remains of values at those points after the best parabola is taken off.
_PARABOLAS = np.vander(_POINTS, 3)
_RESIDUAL = np.linalg.svd(_PARABOLAS)[0][:, 3:].T
# That remainder falls by _RATIO³ or more per span for a smooth function. Noise drops away at most once.
_SMOOTH_FALL = _RATIO**3 / 8
# Noise shows at many spans and a kink at few, so a level must recur this often, within a factor.
_RECURRENCES, _SAME_LEVEL = 3, 30
# Steps that are larger than this, and than this share of the output or of what moving the input by its own
# size would change, are meant: floor, not rounding.
LARGEST_STEP, _LARGEST_SHARE = 1e-3, 3e-7
# A staircase is rounding if it climbs this many stairs within this many natural lengths of a step.
_STAIRS, _LONG = 1e3, 4


def measure_noise(projection: Projection) -> Array:
    """The size of the rounding error in each column."""
    function = projection.function
    if function.is_opaque:
        noise = _unless_meant(*_by_scan(projection, _SPANS))
        # An output that stays on one stair throughout the scan is as noisy as the others.
        if (noisy := noise > _SAME_LEVEL * function.eps * projection.sizes).any():
            noise[noise == 0] = np.median(noise[noisy])
    else:
        # Jitter misses what rounds inside a kernel. The scan sees that, and since slight jitter keeps
        # every branch, it cannot take the steps of a true staircase for noise.
        smooth = Projection(function.jittered(0, LEAST_JITTER), projection.cotangents, np.inf)
        spans = _SPANS[_FEW] if function.is_costly else _SPANS
        noise = np.fmax(_by_jitter(projection), _unless_meant(*_by_scan(smooth, spans)))
    return np.where(np.isfinite(noise), noise, 0.0)


def _by_jitter(projection: Projection) -> Array:
    """With the function's interior in reach, amplify its rounding and see what comes out."""
    function = projection.function
    draws = [function.jittered(seed, LEAST_JITTER).outputs.values() for seed in range(_DRAWS)]
    changes = projection.weigh([np.stack(outputs) for outputs in zip(*draws, strict=True)])
    return np.fmax.reduce(np.abs(changes), axis=0) * (function.eps / LEAST_JITTER)


def in_proportion(function: Function) -> Directions:
    """A random direction that moves each element by about its own size."""
    rng, direction = np.random.default_rng(0), []
    for name, values in function.flat.items():
        sizes = np.where(values == 0, function.scales[name], np.where(np.isfinite(values), values, 0))
        direction.append(Part(name, slice(None), sizes * signed_uniform(rng, values.size)))
    return Directions(function, [direction])


def _by_scan(projection: Projection, spans: Array) -> tuple[Array, Array]:
    """The level at which a parabola's misfit stops falling as its span shrinks, and the size that rounds."""
    steps = np.array([1.0, -1.0])[:, None, None] * (_DISTANCE + spans[:, None] * _POINTS)
    changes = projection.changes(in_proportion(projection.function), steps.reshape(1, -1))
    changes = changes.reshape(*steps.shape, -1)
    sides = np.abs(_RESIDUAL @ (changes - changes[:, :, :1])).max(axis=2)  # [side, span, column]

    # Whatever falls like a smooth function is fine structure and not noise, and so is all above it.
    smooth = (sides[:, :-1] > _SMOOTH_FALL * sides[:, 1:]) & (sides[:, 1:] > 0)
    floor = _SAME_LEVEL * FLOAT64.eps * projection.sizes
    steady = (smooth[:, :-1] & smooth[:, 1:] & (sides[:, 1:-1] > floor)).any(axis=0)
    structure = np.zeros(sides.shape[1:], dtype=bool)
    structure[2:] = steady
    structure = np.logical_or.accumulate(structure[::-1], axis=0)[::-1]
    sides = np.where(structure, 0.0, sides)

    both = np.nan_to_num(np.fmin(sides[0], sides[1]), posinf=0.0)
    level = np.sort(both, axis=0)[-_RECURRENCES]
    moved = np.abs(changes[:, -1, 0]).min(axis=0) / _DISTANCE
    noise = np.where(sides <= _SAME_LEVEL * level, sides, 0.0).max(axis=(0, 1))
    return noise, np.fmax(projection.sizes, moved)


def staircase(changes: Array, steps: Array, sizes: Array) -> Array:
    """The height of the stairs of columns that rounding makes flat over short steps, and 0 for others.

    `changes` is [rung, side, column] from long steps to short, and `steps` is in natural lengths.
    """
    heights = np.where(changes != 0, np.abs(changes), np.nan)
    height = np.fmin.reduce(heights, axis=0).max(axis=0)
    climb = np.fmax.reduce(np.where(steps <= _LONG, heights, np.nan), axis=(0, 1))
    flat = (changes == 0).any(axis=0).all(axis=0)
    flight = (heights > _SAME_LEVEL * height) & (heights <= _STAIRS * height)
    slope = np.fmax.reduce(np.where(flight, heights / steps, np.nan), axis=(0, 1))
    return _unless_meant(np.where(flat & (_STAIRS * height <= climb), height, 0.0), np.fmax(sizes, slope))


def _unless_meant(noise: Array, sizes: Array) -> Array:
    return np.where(noise <= np.maximum(LARGEST_STEP, _LARGEST_SHARE * sizes), noise, 0.0)
