"""A stand-in for rounding: small, seeded, relative changes to what each node reads."""

import zlib
from dataclasses import dataclass

import numpy as np

from gradcheck.oracle.values import FLOAT64, Array

# Kernels of these operators are accurate to a few eps of 1, in value and slope, and not to their own small
# size in a tail or near zero: they clamp, or compute exp(x) - 1 or 1 + erf(x).
ABSOLUTE = frozenset("Tanh Sigmoid Erf Gelu Mish Swish Softplus Elu Selu Celu Sinh Asinh Atanh".split())  # noqa: SIM905
# 16-bit kernels compute in float32 and round once, so a ripple beyond this size is not multiplied.
_FEW, _LARGEST_RIPPLE = 4, 1e-5


@dataclass(frozen=True)
class Jitter:
    """Multiplies every float input of every node by 1 + size * u, with u in ±[0.5, 1].

    Each use of a value and each of its elements has its own u, which depends on the seed alone. Left as they
    are: structural inputs, and arithmetic on nothing but shapes, integers, masks and constants, which every
    backend does exactly (a size of 3.9999999 is another model, not a rounded one).
    """

    seed: int
    size: float
    absolute: bool = False
    """Whether the outputs of the `ABSOLUTE` operators get a ripple too."""

    def ripple(self, x: Array, use: str) -> Array:
        """An error for the output of an `ABSOLUTE` operator, with a value and a slope of a few `size`."""
        phase = self._rng(use).uniform(0, 2 * np.pi, (1, *x.shape[1:]))
        return (
            self.size
            * (_FEW if abs(self.size) < _LARGEST_RIPPLE else 1)
            * np.sin(np.where(np.isfinite(x), x, 0.0) + phase)
        )

    def _rng(self, use: str) -> np.random.Generator:
        return np.random.default_rng((self.seed % 2**64, zlib.crc32(use.encode())))

    def apply(self, x: Array, use: str) -> Array:
        if x.dtype != FLOAT64:
            return x
        u = self._rng(use).random((1, *x.shape[1:]))
        u -= 0.5
        u += np.copysign(0.5, u)
        u *= self.size
        u += 1.0
        return x * u
