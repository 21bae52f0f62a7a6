"""Judging tied elements together.

Each share of a tie can be valid on its own while their sum is not. A step that moves the tied elements
together stays on the kink, where the function is smooth and the shares have to add up.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from gradcheck.numeric.function import Array, Function
from gradcheck.numeric.gauge import Gauge
from gradcheck.numeric.hull import blind_spot, widen
from gradcheck.numeric.probes import Direction, Directions, Elements, Part, step_scales
from gradcheck.numeric.scrutiny import Finding, allowance, at_interior_kink
from gradcheck.numeric.tally import Tally

# Directions of each kind, and kinks looked at for them. More would repeat the same branch of a rule.
_MOST_DIRECTIONS, _MOST_KINKS = 48, 64
# Ties are searched for in inputs up to this size. In larger ones only a kink that was seen prompts it.
_SEARCHED = 4096


def judge_ties(gauge: Gauge, tally: Tally) -> None:
    """Check the claimed gradients along directions that move tied elements together."""
    function, precision = gauge.function, gauge.precision
    directions = [
        *islice(_equal_values(function, tally), _MOST_DIRECTIONS),
        *islice(_shared_kinks(gauge, tally), _MOST_DIRECTIONS),
    ]
    if not directions:
        return
    probes = Directions(function, directions)
    slopes, claimed = gauge.measure(probes), probes.slopes_of(tally.gradients)
    for row in np.flatnonzero(slopes.excess(claimed) > allowance(slopes, precision)):
        probe = probes.select(np.array([row]))
        slope, sides = gauge.climb(probe)
        allowed = float(allowance(slope, precision)[0]) + _inherited(gauge, directions[row], tally)
        opposed = _opposed_kinks(gauge, directions[row])
        allowed += float(blind_spot(gauge, probe, 0, sides.high[0])[opposed].sum())
        excess = float(slope.excess(claimed[row])[0])
        # Where nearby slopes leave the one-sided range, as in |x| - |y|, that range proves nothing.
        if not excess > allowed or widen(gauge, probe, 0, sides):
            continue
        # Report the slope for a step of 1 in the element that moves most.
        unit = max(np.abs(part.weights).max() for part in directions[row])
        error = excess / max(float(slope.scale[0]), abs(claimed[row]))
        numbers = [float(x / unit) for x in (claimed[row], slope.value[0], slope.width[0], allowed)] + [error]
        direction = [Part(part.name, part.indices, part.weights / unit) for part in directions[row]]
        inside = any(_at_interior_kink(gauge, part) for part in direction)
        tally.note(Finding("interior-kink" if inside else "wrong", direction, *numbers), 0)
        if tally.fault:
            return


def _opposed_kinks(gauge: Gauge, direction: Direction) -> Array:
    """The columns in which some of a direction's elements have a convex kink, and others a concave one."""
    convex, concave = np.zeros((2, len(gauge.projection.sizes)), dtype=bool)
    for part in direction:
        sides = gauge.climb(Elements(gauge.function, part.name, np.asarray(part.indices)[:_MOST_KINKS]))[1]
        convex |= ((sides.high > sides.low) & (sides.convex > 0)).any(axis=0)
        concave |= ((sides.high > sides.low) & (sides.convex == 0)).any(axis=0)
    return convex & concave


def _at_interior_kink(gauge: Gauge, part: Part) -> bool:
    probes = Elements(gauge.function, part.name, np.asarray(part.indices)[:_MOST_KINKS])
    return any(at_interior_kink(gauge, probes, row) for row in range(len(probes)))


def _inherited(gauge: Gauge, direction: Direction, tally: Tally) -> float:
    """The error that a direction inherits from what its elements were allowed."""
    total = 0.0
    for part in direction:
        probes = Elements(gauge.function, part.name, np.asarray(part.indices))
        sizes = np.abs(probes.slopes_of(tally.gradients)) + tally.scales[part.name].overall
        allowed = gauge.precision.slack * gauge.precision.eps * sizes
        if len(probes) <= _SEARCHED // _MOST_KINKS:
            allowed += np.nan_to_num(allowance(gauge.measure(probes), gauge.precision))
        allowed += [tally.allowed.get((part.name, index), 0.0) for index in probes.indices.tolist()]
        total += float(allowed @ np.abs(part.weights))
    return total


def _equal_values(function: Function, tally: Tally) -> Iterator[Direction]:
    """For each value that occurs twice, the direction that moves all its occurrences alike."""
    flat = {name: function.flat[name] for name in tally.gradients}
    kinked = {value for name, at in tally.kinks.items() if at for value in flat[name][at].tolist()}
    repeated: set[float] = set()
    if sum(map(len, flat.values())) <= _SEARCHED:
        ordered = np.sort(np.concatenate(list(flat.values())))
        repeated.update(ordered[1:][ordered[1:] == ordered[:-1]].tolist())
    for value in filter(math.isfinite, [*sorted(kinked), *sorted(repeated - kinked)]):
        members = {name: np.flatnonzero(vector == value) for name, vector in flat.items()}
        if sum(map(len, members.values())) > 1:
            yield _scaled(function, [(name, at, np.ones(len(at))) for name, at in members.items()])


def _shared_kinks(gauge: Gauge, tally: Tally) -> Iterator[Direction]:
    """For each output with a kink in several elements, the directions most likely to expose a bad share."""
    kinks = [(name, index) for name, at in tally.kinks.items() for index in at[:_MOST_KINKS]]
    if len(kinks) < 2:
        return
    sides = [
        gauge.climb(Elements(gauge.function, name, np.array(at[:_MOST_KINKS])))[1]
        for name, at in tally.kinks.items()
        if at
    ]
    low, high = np.concatenate([s.low for s in sides]), np.concatenate([s.high for s in sides])
    names, indices = map(np.array, zip(*kinks, strict=True))
    claimed = np.array([tally.gradients[name][index] for name, index in kinks])
    offset = claimed - (low + high).sum(axis=1) / 2
    for gaps in (high - low).T:
        (rows,) = np.nonzero(gaps > 0)
        if len(rows) < 2:
            continue
        # Along a kink such as max(x, 2y) or |x + y|; and along the claim, which a norm at zero limits.
        candidates = [1 / gaps[rows], offset[rows]]
        if len(rows) == 2:
            candidates.append(np.array([1, -1]) / gaps[rows])
        for weights in filter(np.any, candidates):
            groups = [(name, names[rows] == name) for name in tally.kinks]
            yield _scaled(gauge.function, [(name, indices[rows][at], weights[at]) for name, at in groups])


def _scaled(function: Function, parts: Sequence[tuple[str, Array, Array]]) -> Direction:
    """A direction with these proportions that moves no element by more than its step scale."""
    parts = [part for part in parts if len(part[1])]
    excess = max((np.abs(weights) / step_scales(function, name, at)).max() for name, at, weights in parts)
    return [Part(name, at, weights / excess) for name, at, weights in parts]
