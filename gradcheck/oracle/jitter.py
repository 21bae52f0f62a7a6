"""A stand-in for rounding: small, seeded, relative changes to what each node reads."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from gradcheck.numeric import signed_uniform
from gradcheck.oracle.values import FLOAT64, Array

# 16-bit kernels compute in float32 and round once, so an error inside a kernel is never larger than this.
_LARGEST_INSIDE = 1e-5
# A kernel with an absolute error is good to this many eps.
_FEW = 4
# Elements up to which seeding a generator costs more than the draw. 1,024 such draws take 8 MB at most.
_MOST_KEPT = 1024


@dataclass(frozen=True)
class Jitter:
    """Multiplies every float input of every node by 1 + size * u, with u in ±[0.5, 1].

    Each use of a value and each of its elements has its own u, which depends on the seed alone. Left as they
    are: structural inputs, and arithmetic on nothing but shapes, integers, masks and constants, which every
    backend does exactly (a size of 3.9999999 is another model, not a rounded one).
    """

    seed: int
    size: float
    inside: bool = False
    """Whether kernels err inside too: by an absolute error, and in computed positions and means."""
    coarser: Mapping[str, float] = field(default_factory=dict)
    """A further error of this size in the outputs of some nodes, by their keys."""

    def ripple(self, x: Array, use: str) -> Array:
        """An absolute error for a kernel's output, with a value and a slope of a few `size`."""
        phase = _rng(self.seed, use).uniform(0, 2 * np.pi, (1, *x.shape[1:]))
        size = self.size * (_FEW if abs(self.size) < _LARGEST_INSIDE else 1)
        return size * np.sin(np.where(np.isfinite(x), x, 0.0) + phase)

    def inexact(self, x: Array, use: str) -> Array:
        """A position or a mean that a kernel has computed, as rounding might leave it."""
        return self.apply(x, use, float(np.clip(self.size, -_LARGEST_INSIDE, _LARGEST_INSIDE)))

    def apply(self, x: Array, use: str, size: float | None = None) -> Array:
        if x.dtype != FLOAT64:
            return x
        shape = (1, *x.shape[1:])
        draw = _kept_draw if x.size <= _MOST_KEPT else _draw
        u = draw(self.seed, use, shape) * (self.size if size is None else size)
        u += 1.0
        return x * u


def _rng(seed: int, use: str) -> np.random.Generator:
    return np.random.default_rng((seed % 2**64, zlib.crc32(use.encode())))


def _draw(seed: int, use: str, shape: tuple[int, ...]) -> Array:
    return signed_uniform(_rng(seed, use), shape)


_kept_draw = lru_cache(1024)(_draw)
