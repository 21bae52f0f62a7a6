"""Slopes from a whole ladder of steps, for points near a kink, an edge, a huge value or fast change.

Every few consecutive rungs give one Richardson estimate with an error bound. A derivative is a limit, so
short steps have the last word: an estimate counts only if it agrees with all those from shorter steps.
Among these the tightest wins. This is done for each side of the point and for each output.
"""

from dataclasses import dataclass

import numpy as np

from gradcheck.numeric.central import HIDDEN_SLOPE
from gradcheck.numeric.function import Array
from gradcheck.numeric.noise import staircase
from gradcheck.numeric.precision import FLOAT64
from gradcheck.numeric.probes import Probes
from gradcheck.numeric.projection import Projection, root_sum_square
from gradcheck.numeric.slopes import Slopes

_RATIO = 3.0
# The longest step, in units of `Probes.longest`. Irrational, so that no rung meets a period or a lattice.
_TOP = np.pi + np.e / 3
# The shortest step is this many units in the last place: of float64, and of a coarser function.
_BOTTOM, _COARSE_BOTTOM = 64, 4
# That of every subnormal number.
_LAST_PLACE = float(np.finfo(np.float64).smallest_subnormal)
# At zero there is no last place. The ladder ends as it would for an element of this relative size.
_ZERO_REACH = 1e-3
# One estimate, with the two neighbours that bound its error, spans six rungs.
_LEAST_RUNGS = 8
# Error terms that the extrapolations remove, and their bound on rounding in units of noise / step: the
# sum of the magnitudes of their weights.
_ONE_SIDED, _ONE_SIDED_ROUNDING = (1, 2, 3), 5.0
_CENTRAL, _CENTRAL_ROUNDING = (2, 4), 2.0
# Noise is only estimated, so short steps overrule long ones only by this many times their rounding.
_DOUBT = 5
# One side's estimate may err towards the other's by this many times their distance, within its own bound.
_BEYOND = 3
# A difference is signal when it is this many times the noise.
_SIGNAL = 100
# Slopes that grow by this much on each of the last three rungs diverge. So do those of h^0.98 and h log h.
_GROWTH = 1.02
# Over long steps a saturating function does the same, so growth counts only below this relative step.
_LOCAL = 1e-5
# Convergence slower than this per rung is bounded as if it were this fast.
_SLOWEST = 0.95
# Differences held at once: 16 MB of float64.
_CHUNK = 2**21


@dataclass(frozen=True)
class Sides:
    """The one-sided slopes of each term, as [probe, column]. They are equal except at a kink."""

    low: Array
    high: Array
    convex: Array
    """Whether the slope rises at the kink."""


def climb(
    projection: Projection, probes: Probes, noise: Array, *, stairs: bool = True
) -> tuple[Slopes, Sides]:
    """Measure slopes with the whole ladder. With `stairs`, low ones are taken for rounding."""
    top = _TOP * probes.longest
    reach = np.where(probes.reach > 0, probes.reach, _ZERO_REACH * np.minimum(probes.unit, 1))
    bottom = max(_BOTTOM * FLOAT64.eps, _COARSE_BOTTOM * projection.function.eps) * reach
    bottom = np.maximum(bottom, _BOTTOM * _LAST_PLACE)
    rungs = np.maximum((np.log(top) - np.log(bottom)) // np.log(_RATIO), _LEAST_RUNGS).astype(int)

    shape = (len(probes), len(projection.sizes))
    slopes, sides = Slopes.unknown(len(probes)), Sides(*np.zeros((3, *shape)))
    count = max(1, _CHUNK // (2 * int(rungs.max(initial=1)) * max(1, shape[1])))
    for start in range(0, len(probes), count):
        rows = np.arange(start, min(start + count, len(probes)))
        part, sides.low[rows], sides.high[rows], sides.convex[rows] = _climb(
            projection, probes.select(rows), noise, top[rows], rungs[rows], stairs
        )
        slopes.fill(rows, part)
    return slopes, sides


def _climb(
    projection: Projection, probes: Probes, measured: Array, top: Array, rungs: Array, stairs: bool
) -> tuple[Slopes, Array, Array, Array]:
    eps, levels = projection.function.eps, np.arange(rungs.max())
    steps = np.exp(np.log(top)[:, None] - np.log(_RATIO) * levels)
    changes = projection.changes(probes, np.concatenate([steps, -steps], axis=1))

    # From here on, only the (probe, column) pairs that move, as [rung, side, pair].
    row, column = np.nonzero((changes != 0).any(axis=1))
    changes = changes[row, :, column].reshape(len(row), 2, len(levels)).transpose(2, 1, 0)
    changes = np.where((levels[:, None] < rungs[row])[:, None] & np.isfinite(changes), changes, np.nan)
    step = steps[row].T[:, None]
    quotients = changes / step * np.array([[1.0], [-1.0]])
    floor = eps * projection.sizes[column] + measured[column]
    if stairs and projection.function.is_opaque:
        floor = np.maximum(floor, staircase(changes, step / probes.unit[row], projection.sizes[column]))
    misplaced = np.maximum(eps * probes.reach[row], _LAST_PLACE) / step
    noise = (floor + eps * np.abs(changes)) / step + misplaced * np.abs(quotients)

    (right, left), (right_bound, left_bound) = _limit(quotients, noise, _ONE_SIDED, _ONE_SIDED_ROUNDING)
    middle, middle_bound = _limit(quotients.mean(axis=1), noise.max(axis=1), _CENTRAL, _CENTRAL_ROUNDING)
    kinked = np.abs(right - left) > right_bound + left_bound
    estimates, bounds = np.stack([right, left, middle]), np.stack([right_bound, left_bound, middle_bound])
    best = bounds.argmin(axis=0), np.arange(len(row))
    value = np.where(kinked, (right + left) / 2, estimates[best])
    # A kink that noise hides spoils one side, which may be the tighter, so the bound reaches to the other.
    apart = np.abs(estimates[:2] - value)
    other = np.fmax.reduce(apart + np.minimum(bounds[:2], _BEYOND * apart), axis=0)
    bound = np.where(kinked, np.maximum(right_bound, left_bound), np.fmax(bounds[best], other))
    width = np.where(kinked, np.abs(right - left) / 2, 0.0)
    # A side that is out by far more than the output's own slope meets a jump within rounding of the point.
    value[
        ~kinked & (other > _SIGNAL * (np.abs(value) + bounds[best] + projection.largest / probes.unit[row]))
    ] = np.nan
    value[_diverges(changes, floor, rungs[row], step <= _LOCAL * probes.unit[row]).any(axis=0)] = np.nan

    def spread(values: Array) -> Array:
        table = np.zeros((len(probes), len(projection.sizes)))
        table[row, column] = values
        return table

    signal = np.where(np.abs(changes) > _SIGNAL * floor, np.abs(quotients), 0.0)
    secant = signal.max(axis=(0, 1), initial=0.0)
    # An output that only long steps reach is no term of the slope.
    local = (np.abs(value) + width > 0) | (np.bincount(row, np.abs(value) + width, len(probes))[row] == 0)
    hidden = eps * projection.least / top
    flat = (np.bincount(row, minlength=len(probes)) == 0) & (hidden > HIDDEN_SLOPE)
    slopes = Slopes(
        value=spread(value).sum(axis=1),
        bound=np.where(flat, hidden, spread(np.where(local, bound, 0.0)).sum(axis=1)),
        width=spread(width).sum(axis=1),
        scale=root_sum_square(spread(np.abs(value) + width)),
        terms=spread(local).sum(axis=1) * projection.bin,
        size=root_sum_square(spread(local * projection.sizes[column])),
        secant=root_sum_square(spread(local * secant)),
        accepted=np.zeros(len(probes)),
    )
    return slopes, spread(value - width), spread(value + width), spread(right > left)


def _limit(quotients: Array, noise: Array, powers: tuple[int, ...], gain: float) -> tuple[Array, Array]:
    """The limit of difference quotients along axis 0, and its error bound; NaN and inf if there is none."""
    table = quotients
    for power in powers:
        table = table[1:] + (table[1:] - table[:-1]) / (_RATIO**power - 1)
    rounding = gain * noise[len(powers) :]

    # What separates an estimate from the next two is its truncation error, summed as a geometric series.
    near, far = np.abs(table[:-2] - table[1:-1]), np.abs(table[1:-1] - table[2:])
    far = np.maximum(far - rounding[2:], 0)
    decay = np.where(near > rounding[1:-1], np.minimum(far / near, _SLOWEST), 0.0)
    # Rounding hides a slow convergence, so the last rate that stood clear of it goes on.
    rungs = np.arange(len(near)).reshape(-1, *[1] * (near.ndim - 1))
    last = np.maximum.accumulate(np.where(near > _SIGNAL * rounding[1:-1], rungs, 0), axis=0)
    decay = np.maximum(decay, np.take_along_axis(decay, last, 0))
    table = table[:-2]
    bound = 2 * (near / (1 - decay) + far) + rounding[:-2]

    count = len(table)
    benefit = bound + _DOUBT * rounding[:-2]
    low, high = _common(table - benefit, table + benefit)
    # The plain quotients of shorter steps must not stray either. They see through more noise.
    stray = 2 * np.maximum(np.abs(quotients[:count] - table), np.abs(quotients[1 : count + 1] - table))
    plain_low, plain_high = _common(quotients - _DOUBT * noise, quotients + _DOUBT * noise)
    strays = (plain_low[:count] > table + bound + stray) | (plain_high[:count] < table - bound - stray)

    bound = np.where((low <= high) & ~strays & np.isfinite(bound), bound, np.inf)
    best = bound.argmin(axis=0)[None]
    table, bound = np.take_along_axis(table, best, 0)[0], np.take_along_axis(bound, best, 0)[0]
    return np.where(np.isfinite(bound), table, np.nan), bound


def _common(low: Array, high: Array) -> tuple[Array, Array]:
    """The intersection of each interval with all later ones. NaN constrains nothing."""
    return np.fmax.accumulate(low[::-1], axis=0)[::-1], np.fmin.accumulate(high[::-1], axis=0)[::-1]


def _diverges(changes: Array, floor: Array, rungs: Array, local: Array) -> Array:
    """Where the quotients still grow as the change sinks into the noise: a jump, or an infinite slope."""
    sizes = np.abs(changes)
    last = len(sizes) - 1 - (sizes > _SIGNAL * floor)[::-1].argmax(axis=0)
    tail = np.take_along_axis(sizes, np.maximum(last - np.arange(4)[:, None, None], 0), 0)
    grows = (tail[:-1] * _RATIO > _GROWTH * tail[1:]).all(axis=0) & (tail[0] > _SIGNAL * floor)
    # A change that ends abruptly is a jump near the point, and not at it.
    gradual = (last == rungs - 1) | (tail[0] < _SIGNAL**2 * floor)
    # A function that moves as far over the shortest steps as over any is too fast for its input's digits.
    unresolved = (
        (last == rungs - 1)
        & (tail[0] > _SIGNAL * floor)
        & (_SIGNAL * tail[:2].max(axis=0) > np.fmax.reduce(sizes))
    )
    return (grows & gradual | unresolved) & (local & (sizes > _SIGNAL * floor)).any(axis=0)
