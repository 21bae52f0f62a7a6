"""The slopes that a function takes arbitrarily close to a tie.

One-sided slopes can miss a kink: the middle of three tied values stays put when any one of them moves.
Every slope that occurs just beside the point is a valid one, so these are sampled before a claim fails.
"""

import numpy as np

from gradcheck.numeric.differences import Differences
from gradcheck.numeric.function import Array
from gradcheck.numeric.ladder import Sides
from gradcheck.numeric.probes import Probes, step_scales

# A kink looks the same at every distance and curvature does not, so each sample is taken at two.
_RADII = np.array([1e-6, 1e-8])
# The step of a sample's own central difference, as a share of its radius.
_STEP = 1e-2
# The two distances agree if they differ by less than this share of what the sample adds.
_AGREEMENT = 0.05
# A sample must stand out from the rounding of its difference by this factor.
_SIGNAL = 100
# A branch that one of ten tied elements takes is missed by the most samples once in a million times.
_MOST_SAMPLES, _LEAST_SAMPLES, _BUDGET = 128, 8, 2**24


def blind_spot(differences: Differences, probes: Probes, row: int, slopes: Array) -> Array:
    """By how much each column's nearby slopes can leave its one-sided range unseen."""
    rounding = differences.function.eps * (differences.projection.sizes + probes.reach[row] * np.abs(slopes))
    return _SIGNAL * (rounding + differences.noise()) / (_STEP * probes.unit[row] * _RADII.min())


def widen(differences: Differences, probes: Probes, row: int, sides: Sides) -> tuple[float, float] | None:
    """The range of valid slopes along a probe, if it is wider than its one-sided slopes say."""
    function, projection = differences.function, differences.projection
    values = np.concatenate([function.flat[p.name][p.indices] for p in probes.direction(row)])
    tied = {name: np.flatnonzero(np.isin(flat, values)) for name, flat in function.flat.items()}
    if sum(map(len, tied.values())) < 2:
        return None

    count = int(np.clip(_BUDGET // (4 * function.cost), _LEAST_SAMPLES, _MOST_SAMPLES))
    sample, radius, sign = (grid.reshape(-1) for grid in np.meshgrid(range(count), _RADII, [1, -1]))
    rng = np.random.default_rng(0)
    offsets = {
        name: rng.uniform(-1, 1, (count, len(at))) * step_scales(function, name, at)
        for name, at in tied.items()
        if len(at)
    }
    steps = _STEP * probes.unit[row] * radius

    def points(part: slice) -> dict[str, Array]:
        moved = probes.move(np.full(len(steps[part]), row), steps[part] * sign[part])
        for name, offset in offsets.items():
            if name not in moved:
                moved[name] = np.repeat(function.flat[name][None], len(steps[part]), axis=0)
            moved[name][:, tied[name]] += radius[part, None] * offset[sample[part]]
        return moved

    changes = projection.changes_at(len(steps), points) / (2 * steps[:, None])
    far, near = (changes[::2] - changes[1::2]).reshape(len(_RADII), count, -1)
    low, high = sides.low[row], sides.high[row]
    added = np.maximum(low - far, far - high)
    real = (added > blind_spot(differences, probes, row, far)) & (np.abs(far - near) < _AGREEMENT * added)
    if not real.any():
        return None
    samples = np.where(real, far, low)
    return float(np.minimum(samples.min(axis=0), low).sum()), float(
        np.maximum(samples.max(axis=0), high).sum()
    )
