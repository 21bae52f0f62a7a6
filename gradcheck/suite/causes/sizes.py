"""Shrinking a failure's shapes, and naming the rank or the size that it needs."""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import chain

from gradcheck.suite.causes import ranks, shapes
from gradcheck.suite.causes.candidate import Candidate
from gradcheck.suite.causes.reducer import Reducer
from gradcheck.suite.causes.requirements import Kind, Requirement

SMALL_AXIS = 8
"""An axis that must be longer than this is a matter of size. Windows and groups need shorter ones."""

FEW_ELEMENTS = 31
"""The same for a tensor's elements: vector loops take 32 at a time, and few cases need more."""

Keeps = Callable[[Candidate], bool]
"""Whether a candidate still has the requirements that the failure is known to need."""


def longest(candidate: Candidate) -> int:
    return max(shapes.axes_of(candidate).values(), default=0)


def largest(candidate: Candidate) -> int:
    return max((value.size for value in candidate.values.values()), default=0)


def is_large(candidate: Candidate) -> bool:
    return longest(candidate) > SMALL_AXIS or largest(candidate) > FEW_ELEMENTS


def below(candidate: Candidate, size: Requirement) -> Iterator[Candidate]:
    """The candidate cut to below a requirement of size, if it meets that."""
    measure = longest if size.kind is Kind.LONG_AXIS else largest
    if measure(candidate) > size.bound:
        for halvings in range(size.bound.bit_length()):
            yield from (
                cut for cut in shapes.capped(candidate, size.bound >> halvings) if measure(cut) <= size.bound
            )


def lower_rank(reducer: Reducer, keeps: Keeps) -> None:
    while reducer.shrink(without for _, without in ranks.lower(reducer.candidate) if keeps(without)):
        pass


def needed_rank(reducer: Reducer, keeps: Keeps, *, strictly: bool) -> Requirement | None:
    """For a candidate at its lowest rank. `strictly` asks that the very same numbers pass at another."""
    candidate = reducer.candidate
    pairs = [(cut, without) for cut, without in ranks.lower(candidate) if keeps(without)]
    if strictly:
        pairs = [(cut, without) for cut, without in pairs if reducer.probe([without]) == "cured"]
        pairs = [(cut, without) for cut, without in pairs if reducer.probe([cut]) == "fails"]
    is_least = reducer.probe(without for _, without in pairs) == "cured"
    if reducer.attempt(filter(keeps, ranks.higher(candidate)), keep=False) == "cured":
        return Requirement(Kind.RANK, bound=ranks.rank_of(candidate))
    return Requirement(Kind.RANK_FROM, bound=ranks.rank_of(candidate)) if is_least else None


def shrink(reducer: Reducer, keeps: Keeps) -> None:
    for most in (1, 2):
        if reducer.attempt(filter(keeps, shapes.capped(reducer.candidate, most))) == "fails":
            break
    settled: set[tuple[shapes.InputAxis, ...]] = set()
    while group := next(
        (axes for axes in shapes.linked_axes(reducer.candidate) if axes not in settled), None
    ):
        settled.add(group)
        _shorten(reducer, group, keeps)


def _shorten(reducer: Reducer, group: tuple[shapes.InputAxis, ...], keeps: Keeps) -> None:
    """Bisect for the shortest length that fails. The element at fault may be at either end."""
    low, size = 0, 1
    while low < size < (high := shapes.axes_of(reducer.candidate)[group[0]]):
        sizes = dict.fromkeys(group, size)
        effect = reducer.attempt(filter(keeps, shapes.resized(reducer.candidate, sizes)))
        if effect != "fails" and high <= SMALL_AXIS:
            effect = reducer.attempt(filter(keeps, shapes.resized(reducer.candidate, sizes, tail=True)))
        low, high = (low, size) if effect == "fails" else (size, high)
        size = low + 1 if high <= SMALL_AXIS else (low + high) // 2


def needed_size(reducer: Reducer, keeps: Keeps) -> Requirement | None:
    """For a candidate that has been shrunk: the size below which the failure goes away."""
    candidate = reducer.candidate
    sizes = shapes.axes_of(candidate)

    def cures(candidates: Iterable[Candidate]) -> bool:
        return reducer.attempt(filter(keeps, candidates), keep=False) == "cured"

    for group in shapes.linked_axes(candidate):
        size = sizes[group[0]]
        if size > 1 and cures(shapes.resized(candidate, dict.fromkeys(group, size - 1))):
            if is_large(candidate) and _trades(reducer, group, keeps):
                return Requirement(Kind.MANY_ELEMENTS, bound=largest(reducer.candidate) - 1)
            if size > SMALL_AXIS:
                return Requirement(Kind.LONG_AXIS, bound=size - 1)
            name, axis = group[0]
            return Requirement(Kind.AXIS, candidate.formal_name(name), str(axis), size - 1)
    # An error that grows with the size has no sharp threshold.
    return (
        Requirement(Kind.LONG_AXIS, bound=SMALL_AXIS) if cures(shapes.capped(candidate, SMALL_AXIS)) else None
    )


def _trades(reducer: Reducer, group: tuple[shapes.InputAxis, ...], keeps: Keeps) -> bool:
    """Whether a long axis can be traded for another one, so that what counts is the elements."""
    candidate, (name, axis) = reducer.candidate, group[0]
    shape = candidate.values[name].shape
    alike = [other for other, value in candidate.values.items() if value.shape == shape]
    half = next(shapes.resized(candidate, dict.fromkeys(group, (shape[axis] + 1) // 2)))
    others = [axes for axes in shapes.linked_axes(half) if set(axes).isdisjoint(group) and name in dict(axes)]
    doubled = (
        next(shapes.resized(half, dict.fromkeys(axes, 2 * shapes.axes_of(half)[axes[0]]))) for axes in others
    )
    stacked = shapes.with_values(half, {other: half.values[other][None] for other in alike})
    doubled_in_front = shapes.resized(stacked, {(other, 0): 2 for other in alike})
    if reducer.attempt(chain(doubled, doubled_in_front), keep=False) != "fails":
        return False
    # Along one axis, the count at which it starts can be found exactly.
    flat = {other: candidate.values[other].reshape([1] * (len(shape) - 1) + [-1]) for other in alike}
    if max(shape) < math.prod(shape) and reducer.shrink([shapes.with_values(candidate, flat)]):
        shrink(reducer, keeps)
    return True
