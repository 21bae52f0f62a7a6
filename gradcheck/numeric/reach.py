"""What a probe reaches, whether or not it moves it. A NaN put in its place shows that."""

from collections.abc import Iterator, Mapping

import numpy as np

from gradcheck.numeric import tolerance
from gradcheck.numeric.differences import Differences
from gradcheck.numeric.function import LEAST_JITTER, STENCIL, Array, Excuse, Function
from gradcheck.numeric.noise import in_proportion
from gradcheck.numeric.precision import KINK_RADIUS
from gradcheck.numeric.probes import LOCAL_STEP, Direction, Directions, Elements, Probes
from gradcheck.numeric.projection import root_sum_square

# Values inside the domains of log and asin, and of acosh.
_HEALTHY = (0.5, 1.5)
# Beside slopes this many times larger, an error of 1 % is no more than float32 may show.
_DROWNING = 256
_SHORT_STEP = 1e-3
_NAN = np.array([np.nan])


def drowned_outputs(function: Function, cotangents: Mapping[str, Array]) -> Iterator[list[str]]:
    """The outputs that move far less than others when all variables do, in sets of like size."""
    if len(function.output_names) < 2:
        return
    moved = in_proportion(function).move(np.array([0]), np.array([_SHORT_STEP]))
    changes = {}
    with np.errstate(all="ignore"):
        for (name, y), (beside,) in zip(
            function.outputs.items(), function.evaluate(function.batch(moved)), strict=True
        ):
            change = np.nan_to_num((beside - y) * cotangents[name].astype(float), posinf=0, neginf=0)
            changes[name] = float(root_sum_square(change.reshape(-1)))
    largest = max(changes.values())
    while rest := {name: change for name, change in changes.items() if 0 < change < largest / _DROWNING}:
        largest = max(rest.values())
        yield [name for name, change in rest.items() if change >= largest / _DROWNING]


def hidden_error(differences: Differences, probes: Probes, *, at_most: bool = False) -> Array:
    """The error that outputs can hide which a probe reaches but does not move.

    One such as x - 1e38 absorbs every step, so the oracle misses its slope. One such as x / |x| is constant
    because its terms cancel. With `at_most`, nothing is evaluated and every output is taken to be such.
    """
    sizes, own = differences.projection.sizes, differences.function.eps
    reached = constant = np.ones((len(probes), len(sizes)), dtype=bool)
    if not at_most:
        changes = differences.projection.changes(probes, probes.longest[:, None] * np.array([np.nan, 1, -1]))
        reached = np.isnan(changes[:, 0])
        constant = reached & (np.abs(changes[:, 1:]) <= tolerance.constant_outputs(sizes, own)).any(axis=1)
    absorbed = own * root_sum_square(reached * sizes) / probes.longest
    cancelled = root_sum_square(constant * sizes) / probes.unit
    return absorbed + tolerance.constant_outputs(cancelled, differences.precision.eps)


def fan_out(function: Function, direction: Direction, gradients: Mapping[str, Array]) -> float:
    """How many terms the longest sum of a backward pass has, for the largest gradient along a direction."""
    part = max(direction, key=lambda part: np.abs(gradients[part.name][part.indices]).max())
    if function.operators is None:
        return function.widest / function.flat[part.name].size
    at = np.arange(len(function.flat[part.name]))[part.indices]
    element = Elements(function, part.name, at[[np.abs(gradients[part.name][at]).argmax()]])
    return function.operators.fan_out(function.batch(element.move(np.array([0]), _NAN)))


def kink(differences: Differences, probes: Probes, row: int) -> Excuse | None:
    """The kink inside the function that a step as short as rounding crosses, if there is one."""
    function = differences.function
    if not function.is_chain or not (interior := function.inside):
        return None
    step = max(KINK_RADIUS * differences.precision.eps, LEAST_JITTER) * probes.unit[row]
    moved = probes.move(np.full(len(STENCIL), row), step * STENCIL)
    return interior.kink(function.batch(moved))


def lost_output(differences: Differences, probes: Probes, row: int) -> Excuse | None:
    """Whether a probe feeds an output that rounding decides, as in a softmax whose whole row is masked."""
    function, projection, precision = differences.function, differences.projection, differences.precision
    # Outputs that cancel to zero are all rounding too, but their gradients can still be judged.
    if not function.is_chain or projection.largest <= LEAST_JITTER or not function.inside:
        return None
    moved = projection.weigh([y[None] for y in function.jittered(0, LEAST_JITTER).outputs.values()])[0]
    lost = np.abs(moved) * max(1.0, precision.eps / LEAST_JITTER) > precision.resolution * projection.largest
    if not lost.any():
        return None
    probe = probes.select(np.array([row]))
    # Jitter may break what other code keeps exact, such as a rank. There the outputs must absorb steps.
    if function.is_opaque and projection.changes(probe, LOCAL_STEP * probe.unit[:, None])[0, 0, lost].any():
        return None
    return Excuse("rounding") if np.isnan(projection.changes(probe, _NAN[None])[0, 0, lost]).any() else None


def feeds(function: Function, lost: Mapping[str, Array], direction: Direction) -> Excuse | None:
    """Whether a direction reaches elements of the outputs that the function's own types lose."""
    if not lost:
        return None
    outputs = function.evaluate(function.batch(Directions(function, [direction]).move(np.array([0]), _NAN)))
    reached = dict(zip(function.output_names, map(np.isnan, outputs), strict=True))
    return Excuse("overflow") if any((reached[name][0] & mask).any() for name, mask in lost.items()) else None


def infinities(differences: Differences, probes: Elements) -> Iterator[Excuse | None]:
    """For each element, the value that it feeds which is not finite, or has no finite slope."""
    function, name = differences.function, probes.name
    bad = [~(np.abs(output) <= differences.precision.largest) for output in function.outputs.values()]

    def met(point: dict[str, Array]) -> Excuse | None:
        batch = function.batch({variable: x[None] for variable, x in point.items()})
        if function.operators is not None:
            return function.operators.infinity(name, batch)
        pairs = zip(function.evaluate(batch), bad, strict=True)
        return Excuse("not-finite") if any(np.isnan(y[0][mask]).any() for y, mask in pairs) else None

    # A value that is NaN already shows nothing, so look at a point where it is not.
    points = [
        function.flat,
        *({k: np.full_like(x, fill) for k, x in function.flat.items()} for fill in _HEALTHY),
    ]
    point = next((point for point in points if not met(point)), function.flat)
    positions = np.arange(len(point[name]))
    for index in probes.indices:
        yield met(point | {name: np.where(positions == index, np.nan, point[name])})
