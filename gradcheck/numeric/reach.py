"""Which outputs an element reaches, whether or not it moves them. A NaN put in its place shows that."""

import numpy as np

from gradcheck.numeric.function import Array, Function
from gradcheck.numeric.probes import Elements, Probes
from gradcheck.numeric.projection import Projection, root_sum_square

# Values inside the domains of log and asin, and of acosh.
_HEALTHY = (0.5, 1.5)


def absorbed(projection: Projection, probes: Probes) -> Array:
    """The slope that can hide in the rounding of outputs that a probe reaches, as in x - 1e38."""
    reached = np.isnan(projection.changes(probes, np.full((len(probes), 1), np.nan))[:, 0])
    return projection.function.eps * root_sum_square(reached * projection.sizes) / probes.longest


def reaches_infinity(function: Function, probes: Elements, largest: float) -> Array:
    """Whether each element may feed an output that is NaN or beyond `largest`."""
    bad = [~(np.abs(output) <= largest) for output in function.outputs.values()]

    def tainted(point: dict[str, Array]) -> bool:
        outputs = function.evaluate(function.batch({name: x[None] for name, x in point.items()}))
        return any(np.isnan(output[0][mask]).any() for output, mask in zip(outputs, bad, strict=True))

    # An output that is NaN already shows nothing, so look at a point where it is not.
    points = [function.flat, *({k: np.full_like(x, it) for k, x in function.flat.items()} for it in _HEALTHY)]
    point = next((point for point in points if not tainted(point)), None)
    if point is None:
        return np.ones(len(probes), dtype=bool)
    values = point[probes.name]
    positions = np.arange(len(values))
    spoilt = (np.where(positions == index, np.nan, values) for index in probes.indices)
    return np.array([tainted(point | {probes.name: x}) for x in spoilt], dtype=bool)
