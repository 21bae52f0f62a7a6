"""The slopes that a function takes arbitrarily close to a tie.

One-sided slopes can miss a kink: the middle of three tied values stays put when any one of them moves.
Every slope that occurs just beside the point is a valid one, so these are sampled before a claim fails.
"""

from collections.abc import Mapping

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
# A branch that one of ten tied elements takes is missed by so many samples once in a million times.
_SAMPLES = 128
# The sweep through a tie cuts its range into this many pieces at a time.
_PIECES = 8


def blind_spot(differences: Differences, probes: Probes, row: int, slopes: Array) -> Array:
    """By how much each column's nearby slopes can leave its one-sided range unseen."""
    rounding = differences.function.eps * (differences.projection.sizes + probes.reach[row] * np.abs(slopes))
    return _SIGNAL * (rounding + differences.noise()) / (_STEP * probes.unit[row] * _RADII.min())


def widen(differences: Differences, probes: Probes, row: int, sides: Sides) -> tuple[float, float] | None:
    """The range of valid slopes along a probe, if it is wider than its one-sided slopes say."""
    function = differences.function
    values = np.concatenate([function.flat[p.name][p.indices] for p in probes.direction(row)])
    tied = {name: np.flatnonzero(np.isin(flat, values)) for name, flat in function.flat.items()}
    if sum(map(len, tied.values())) < 2:
        return None

    cloud = _Cloud(differences, probes, row, {name: at for name, at in tied.items() if len(at)})
    if cloud.is_smooth():
        return None
    low, high = sides.low[row], sides.high[row]
    offsets = cloud.draw(_SAMPLES)
    along = np.zeros(_SAMPLES)
    along[0], share = cloud.sweep(offsets[0], low, high)
    shares = np.append(share, np.full(_SAMPLES - 1, _STEP))
    far, near = (cloud.slopes(offsets, along, shares, radius) for radius in _RADII)
    added = np.maximum(low - far, far - high)
    hidden = blind_spot(differences, probes, row, far) * (_STEP / shares[:, None])
    real = (added > hidden) & (np.abs(far - near) < _AGREEMENT * added)
    if not real.any():
        return None
    samples = np.where(real, far, low)
    lowest, highest = np.minimum(samples.min(axis=0), low), np.maximum(samples.max(axis=0), high)
    return float(lowest.sum()), float(highest.sum())


class _Cloud:
    """Points at which the tied elements have come apart. Offsets and distances are in units of a radius."""

    def __init__(self, differences: Differences, probes: Probes, row: int, tied: Mapping[str, Array]) -> None:
        self._differences, self._probes, self._row, self._tied = differences, probes, row, tied
        self._rng, self._size = np.random.default_rng(0), sum(map(len, tied.values()))

    def draw(self, count: int) -> Array:
        return self._rng.uniform(-1, 1, (count, self._size))

    def is_smooth(self) -> bool:
        """Whether the changes for two offsets add up to that for their sum, so that the tie is no kink."""
        one, other = self.draw(2)
        changes = self._changes(np.stack([one, other, one + other, -one]), np.zeros(4), _RADII[0])
        left = np.abs(changes[0] + changes[1] - changes[2]) + np.abs(changes[0] + changes[3])
        projection = self._differences.projection
        noise = _SIGNAL * (projection.function.eps * projection.sizes + self._differences.noise())
        return bool((left <= noise + _SIGNAL * _RADII[0] * np.abs(changes).max(axis=0)).all())

    def sweep(self, offsets: Array, low: Array, high: Array) -> tuple[float, float]:
        """Where along the probe its slope is furthest from the one-sided ones, and a step that stays there.

        Among hundreds of tied values, an element is the median only within a range that chance would miss.
        """
        start, length = -2.0, 4.0
        while length * self._size > _STEP * _PIECES:
            along = start + length * np.linspace(0, 1, _PIECES + 1)
            changes = self._changes(np.tile(offsets, (len(along), 1)), along, _RADII[0])
            length /= _PIECES
            secants = np.diff(changes, axis=0) / (length * _RADII[0] * self._probes.unit[self._row])
            start = along[np.nan_to_num(np.maximum(low - secants, secants - high)).max(axis=1).argmax()]
        return start + length / 2, length / 2

    def slopes(self, offsets: Array, along: Array, steps: Array, radius: float) -> Array:
        """The slope of each column along the probe, at each of some points."""
        after, before = (self._changes(offsets, along + sign * steps, radius) for sign in (1, -1))
        return (after - before) / (2 * radius * self._probes.unit[self._row] * steps[:, None])

    def _changes(self, offsets: Array, along: Array, radius: float) -> Array:
        function, steps = self._differences.function, radius * self._probes.unit[self._row] * along

        def points(part: slice) -> dict[str, Array]:
            moved, start = self._probes.move(np.full(len(steps[part]), self._row), steps[part]), 0
            for name, at in self._tied.items():
                if name not in moved:
                    moved[name] = np.repeat(function.flat[name][None], len(steps[part]), axis=0)
                moved[name][:, at] += (
                    radius * step_scales(function, name, at) * offsets[part, start : start + len(at)]
                )
                start += len(at)
            return moved

        return self._differences.projection.changes_at(len(steps), points)
