"""Which outputs an element reaches, whether or not it moves them. A NaN put in its place shows that."""

import numpy as np

from gradcheck.numeric.function import Array, Function
from gradcheck.numeric.probes import Elements, Probes
from gradcheck.numeric.projection import Projection, root_sum_square

# Values inside the domains of log and asin, and of acosh.
_HEALTHY = (0.5, 1.5)
# Terms that cancel have each been through a few operations.
_ROUNDINGS = 4


def hidden_error(projection: Projection, probes: Probes, eps: float, *, at_most: bool = False) -> Array:
    """The error that outputs can hide which a probe reaches but does not move.

    One such as x - 1e38 absorbs every step, so the oracle misses its slope. One such as x / |x| is constant
    because terms of the size of output / x cancel, and a backend rounds these by `eps`. With `at_most`,
    nothing is evaluated and every output is taken to be such.
    """
    sizes, own = projection.sizes, projection.function.eps
    reached = constant = np.ones((len(probes), len(sizes)), dtype=bool)
    if not at_most:
        changes = projection.changes(probes, probes.longest[:, None] * np.array([np.nan, 1, -1]))
        reached = np.isnan(changes[:, 0])
        constant = reached & (np.abs(changes[:, 1:]) <= _ROUNDINGS * own * sizes).any(axis=1)
    absorbed = own * root_sum_square(reached * sizes) / probes.longest
    return absorbed + _ROUNDINGS * eps * root_sum_square(constant * sizes) / probes.unit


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
