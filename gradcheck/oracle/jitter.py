"""A stand-in for rounding: small, seeded, relative changes to what each node reads."""

import zlib
from dataclasses import dataclass

import numpy as np

from gradcheck.oracle.values import FLOAT64, Array


@dataclass(frozen=True)
class Jitter:
    """Multiplies every float input of every node by 1 + size * u, with u in ±[0.5, 1].

    Each use of a value and each of its elements has its own u, which depends on the seed alone. Left as they
    are: structural inputs, and arithmetic on nothing but shapes, integers, masks and constants, which every
    backend does exactly (a size of 3.9999999 is another model, not a rounded one).
    """

    seed: int
    size: float

    def apply(self, x: Array, use: str) -> Array:
        if x.dtype != FLOAT64:
            return x
        u = np.random.default_rng((self.seed % 2**64, zlib.crc32(use.encode()))).random((1, *x.shape[1:]))
        u -= 0.5
        u += np.copysign(0.5, u)
        u *= self.size
        u += 1.0
        return x * u
