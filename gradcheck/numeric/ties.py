"""Comparing tied elements together.

Each share of a tie can be valid on its own while their sum is not. A step that moves the tied elements
together stays on the kink, where the function is smooth and the shares have to add up.
"""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from gradcheck.numeric import reach, tolerance
from gradcheck.numeric.differences import Differences
from gradcheck.numeric.findings import Finding, Findings, State
from gradcheck.numeric.function import Array, Excuse, Function
from gradcheck.numeric.hull import blind_spot, widen
from gradcheck.numeric.precision import Precision
from gradcheck.numeric.probes import Direction, Directions, Elements, Part, step_scales
from gradcheck.numeric.second_look import explained

# Ties are compared for this many touched elements, counting one evaluation for each, but at least so many.
_BUDGET, _LEAST_DIRECTIONS = 2**21, 48
# Members of one tie that are looked at one by one to explain a difference.
_MOST_MEMBERS = 64
# Ties are searched for in inputs up to this size. In larger ones only a kink that was seen prompts it.
_SEARCHED = 4096


def compare_ties(differences_for: Callable[[str], Differences], findings: Findings) -> None:
    """Check the claimed gradients along directions that move tied elements together."""
    differences = differences_for(next(iter(findings.gradients)))
    directions = [*_equal_values(differences.function, findings), *_shared_kinks(differences, findings)]
    count = max(_LEAST_DIRECTIONS, _BUDGET // differences.function.cost)
    if directions[count:]:
        for name, states in findings.states.items():
            seen, left = _moved(name, directions[:count]), _moved(name, directions[count:])
            only = np.intersect1d(np.setdiff1d(left, seen), findings.kinks.get(name, [])).astype(int)
            states[only] = State.UNTIED
    groups: dict[Precision, tuple[Differences, list[Direction]]] = {}
    for direction in directions[:count]:
        coarsest = max(
            (differences_for(part.name) for part in direction), key=lambda scheme: scheme.precision
        )
        groups.setdefault(coarsest.precision, (coarsest, []))[1].append(direction)
    for differences, group in groups.values():
        _compare(differences, Directions(differences.function, group), findings)


def _moved(name: str, directions: Sequence[Direction]) -> list[int]:
    """The elements of a variable that some directions move."""
    parts = (part for direction in directions for part in direction if part.name == name)
    return [index for part in parts for index in np.asarray(part.indices)]


def _compare(differences: Differences, probes: Directions, findings: Findings) -> None:
    precision = differences.precision
    slopes, claimed = differences.measure(probes), probes.slopes_of(findings.gradients)
    differs = np.isfinite(claimed) & (slopes.excess(claimed) > tolerance.first_look(slopes, precision))
    for row in np.flatnonzero(differs).tolist():
        probe, direction = probes.select(np.array([row])), probes.direction(row)
        if findings.is_over(direction[0].name):
            continue
        slope, sides = differences.climb(probe)
        allowed = float(tolerance.first_look(slope, precision)[0]) + _inherited(
            differences, direction, findings
        )
        opposed = _opposed_kinks(differences, direction)
        allowed += float(blind_spot(differences, probe, 0, sides.high[0])[opposed].sum())
        excess = float(slope.excess(claimed[row])[0])
        if not slope.width[0]:
            allowed = float(explained(differences, probe, slope, np.array([allowed]), np.array([excess]))[0])
        # Where nearby slopes leave the one-sided range, as in |x| - |y|, that range proves nothing.
        if not excess > allowed or widen(differences, probe, 0, sides):
            continue
        # Report the slope for a step of 1 in the element that moves most.
        unit = max(np.abs(part.weights).max() for part in direction)
        error = excess / max(float(slope.scale[0]), abs(claimed[row]))
        numbers = [float(x / unit) for x in (claimed[row], slope.value[0], slope.width[0], allowed)]
        scaled = [Part(part.name, part.indices, part.weights / unit) for part in direction]
        cause = next(filter(None, _causes(differences, direction)), None)
        findings.note(Finding("differs", State.JUDGED, cause, scaled, *[*numbers, error]), covers=False)


def _members(function: Function, direction: Direction) -> Iterator[Elements]:
    return (Elements(function, part.name, np.asarray(part.indices)[:_MOST_MEMBERS]) for part in direction)


def _opposed_kinks(differences: Differences, direction: Direction) -> Array:
    """The columns in which some of a direction's elements have a convex kink, and others a concave one."""
    convex, concave = np.zeros((2, len(differences.projection.sizes)), dtype=bool)
    for members in _members(differences.function, direction):
        sides = differences.climb(members)[1]
        convex |= ((sides.high > sides.low) & (sides.convex > 0)).any(axis=0)
        concave |= ((sides.high > sides.low) & (sides.convex == 0)).any(axis=0)
    return convex & concave


def _causes(differences: Differences, direction: Direction) -> Iterator[Excuse | None]:
    for members in _members(differences.function, direction):
        for row in range(len(members)):
            yield reach.kink(differences, members, row) or reach.lost_output(differences, members, row)


def _inherited(differences: Differences, direction: Direction, findings: Findings) -> float:
    """The error that a direction inherits from what its elements were allowed."""
    total = 0.0
    for part in direction:
        probes = Elements(differences.function, part.name, np.asarray(part.indices))
        sizes = np.abs(probes.slopes_of(findings.gradients)) + findings.scales[part.name].overall
        allowed = np.asarray(tolerance.rounding(sizes, differences.precision))
        if len(probes) <= _MOST_MEMBERS:
            allowed += np.nan_to_num(tolerance.first_look(differences.measure(probes), differences.precision))
        allowed += [findings.allowed.get((part.name, index), 0.0) for index in probes.indices.tolist()]
        total += float(allowed @ np.abs(part.weights))
    return total


def _equal_values(function: Function, findings: Findings) -> Iterator[Direction]:
    """For each value that occurs twice, the direction that moves all its occurrences alike."""
    flat = {name: function.flat[name] for name in findings.gradients}
    kinked = {value for name, at in findings.kinks.items() if at for value in flat[name][at].tolist()}
    repeated: set[float] = set()
    # A direction through a block has already shown that its elements share no kink.
    if findings.kinks and sum(map(len, flat.values())) <= _SEARCHED:
        ordered = np.sort(np.concatenate(list(flat.values())))
        repeated.update(ordered[1:][ordered[1:] == ordered[:-1]].tolist())
    for value in filter(math.isfinite, [*sorted(kinked), *sorted(repeated - kinked)]):
        members = {name: np.flatnonzero(vector == value) for name, vector in flat.items()}
        if sum(map(len, members.values())) > 1:
            yield _scaled(function, [(name, at, np.ones(len(at))) for name, at in members.items()])


def _shared_kinks(differences: Differences, findings: Findings) -> Iterator[Direction]:
    """For each output with a kink in several elements, the directions most likely to expose a bad share."""
    function = differences.function
    kinks = [(name, index) for name, at in findings.kinks.items() for index in at]
    if len(kinks) < 2:
        return
    sides = [
        differences.climb(Elements(function, x, np.array(at)))[1] for x, at in findings.kinks.items() if at
    ]
    low, high = np.concatenate([s.low for s in sides]), np.concatenate([s.high for s in sides])
    names, indices = map(np.array, zip(*kinks, strict=True))
    claimed = np.array([findings.gradients[name][index] for name, index in kinks])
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
            groups = [(name, names[rows] == name) for name in findings.kinks]
            yield _scaled(function, [(name, indices[rows][at], weights[at]) for name, at in groups])


def _scaled(function: Function, parts: Sequence[tuple[str, Array, Array]]) -> Direction:
    """A direction with these proportions that moves no element by more than its step scale."""
    parts = [part for part in parts if len(part[1])]
    excess = max((np.abs(weights) / step_scales(function, name, at)).max() for name, at, weights in parts)
    return [Part(name, at, weights / excess) for name, at, weights in parts]
