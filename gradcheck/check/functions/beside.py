"""What a function's backward answers just beside the point, which tells noise and kinks from faults."""

import numpy as np

from gradcheck.check.functions.backward import Backward
from gradcheck.check.functions.flat import FlatFunction
from gradcheck.check.functions.libraries import joined, real_parts
from gradcheck.check.subject import Arrays
from gradcheck.numeric import (
    JITTER_DRAWS,
    KINK_RADIUS,
    TIE,
    WITHIN_ROUNDING,
    Discrepancy,
    precision_of,
    signed_uniform,
)

# A backward that errs this many times less beside the point has its trouble at the point itself.
_BETTER_BESIDE = 100


class Beside:
    def __init__(self, flat: FlatFunction, backward: Backward, seed: int) -> None:
        self._flat, self._backward, self._rng = flat, backward, np.random.default_rng(seed)

    def claims(self, cotangents: Arrays, power: float, count: int = JITTER_DRAWS) -> list[Arrays]:
        """The flat gradients at other points, a few times eps to some power away, wherever there are any."""
        found = (self._backward.claims_at(self._point(power), cotangents) for _ in range(count))
        return [
            {name: gradient.astype(np.float64).reshape(-1) for name, gradient in claims.items()}
            for claims in filter(None, found)
        ]

    def shows_a_kink(self, fault: Discrepancy, cotangents: Arrays) -> bool:
        """Whether the slope has a kink here, or the backward is right just beside the point."""
        worst = fault.mismatch
        if fault.kink or len(fault.members) > 1:
            return bool(fault.kink) or worst.pattern == TIE
        # In forward mode the fault may be none of the backward's.
        here = self._backward.claims_at(self._flat.arrays, cotangents)
        if not here:
            return False
        for beside in self.claims(cotangents, WITHIN_ROUNDING, 1):
            at_it, error = (
                abs(float(claims[worst.name].reshape(worst.shape)[worst.index]) - worst.expected)
                for claims in (here, beside)
            )
            return bool(error < np.inf and not at_it <= _BETTER_BESIDE * error)
        return False

    def _point(self, power: float) -> Arrays:
        flat, parts = self._flat, real_parts(self._flat.arrays)
        for name, x in real_parts({name: flat.arrays[name] for name in flat.variables}).items():
            sizes = np.where(x == 0, 1, np.abs(x).astype(np.float64))
            step = KINK_RADIUS * precision_of(x.dtype).eps ** power * sizes
            parts[name] = np.asarray(x + step * signed_uniform(self._rng, x.shape)).astype(x.dtype)
        return {name: joined(name, parts) for name in flat.arrays}
