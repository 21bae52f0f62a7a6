"""A difference between a claim and a measurement, with all that a message or a report says of it."""

from dataclasses import dataclass, replace

import numpy as np

from gradcheck.numeric import tolerance
from gradcheck.numeric.differences import Differences
from gradcheck.numeric.findings import Finding, Findings, State
from gradcheck.numeric.function import Array, Excuse
from gradcheck.numeric.patterns import find_pattern, is_partial_sum
from gradcheck.numeric.precision import Precision
from gradcheck.numeric.probes import Direction, Elements
from gradcheck.numeric.second_look import explained, with_cancellation, without_ladder
from gradcheck.numeric.slopes import Slopes
from gradcheck.result import Mismatch

# Tensors up to this size are kept whole in a mismatch, for reports.
MOST_KEPT = 1024
MOST_LISTED = 4
TIE = "each share of this tie or kink is valid alone, but together they are not"


@dataclass(frozen=True)
class Discrepancy:
    """One element of an output or a gradient, or several that were moved together."""

    mismatch: Mismatch
    precision: Precision
    error: float
    """Relative to the size of the values."""
    cause: Excuse | None = None
    """Why a right backend may differ here."""
    kink: tuple[float, float] | None = None
    """The middle of the valid slopes, and how far they reach from it."""
    at: float = np.nan
    """The input value of a gradient's element."""
    moved: tuple[tuple[str, int], ...] = ()
    """How many elements of each variable were moved."""
    members: tuple[tuple[str, tuple[int, ...]], ...] = ()
    """The first few of them."""
    differing: tuple[int, int] | None = None
    """How many elements of the tensor differ, among how many that were measured."""
    lost: Array | None = None
    """The elements of an output that are wrong on any backend, if that is the cause."""

    direction: Direction = ()
    """Of a gradient: the line along which the slopes differ."""

    @property
    def is_imprecise(self) -> bool:
        """Whether the value is right to the next lower precision."""
        return self.error <= self.precision.imprecise

    @property
    def is_disputed(self) -> bool:
        """Whether another reading of the standard may explain it."""
        return self.cause is not None and self.cause.kind == "disputed"


def index_of(flat: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The index of an element, given its position in row-major order."""
    return tuple(int(axis) for axis in np.unravel_index(flat, shape))


def _kept(*tensors: Array) -> list[tuple[float, ...]]:
    return [tuple(t.reshape(-1).tolist()) if t.size <= MOST_KEPT else () for t in tensors]


def worst_element(name: str, expected: Array, allowed: Array, actual: Array, wrong: Array) -> Mismatch:
    """Among the `wrong` elements of a tensor, that which is furthest beyond its allowed error."""
    with np.errstate(all="ignore"):
        ratios = np.nan_to_num(np.abs(actual - expected) / allowed, nan=np.inf, posinf=np.inf)
    index = index_of(int(np.where(wrong, ratios, -1).argmax()), actual.shape)
    tables = [np.asarray(table, np.float64) for table in (expected, allowed, actual)]
    want, bound, got = (float(table[index]) for table in tables)
    return Mismatch(name, index, want, bound, got, None, actual.shape, *_kept(*tables))


def of_finding(differences: Differences, finding: Finding) -> Discrepancy:
    """What follows from a finding alone."""
    function = differences.function
    members = [
        (part.name, index_of(index, function.point[part.name].shape))
        for part in finding.direction[:MOST_LISTED]
        for index in np.arange(function.flat[part.name].size)[part.indices][:MOST_LISTED]
    ]
    name, index = members[0]
    ends = finding.expected - finding.width, finding.expected + finding.width
    nearest = float(np.clip(np.nan_to_num(finding.claimed), *ends))
    return Discrepancy(
        Mismatch(name, index, nearest, finding.allowed, finding.claimed, None, function.point[name].shape),
        differences.precision,
        finding.error,
        finding.cause,
        kink=(finding.expected, finding.width) if finding.width else None,
        at=float(function.point[name][index]),
        moved=tuple((part.name, len(part.weights)) for part in finding.direction),
        members=tuple(members[:MOST_LISTED]),
        direction=finding.direction,
    )


def of_fault(
    differences: Differences, findings: Findings, fault: Finding, probes: Elements, slopes: Slopes
) -> Discrepancy:
    """A fault with its pattern and its extent, given the slopes of its variable or of a sample of it."""
    found, precision = of_finding(differences, fault), differences.precision
    shape, actual = found.mismatch.shape, findings.gradients[probes.name]
    expected, allowed = np.full((2, actual.size), np.nan)
    claimed, lone = actual[probes.indices], sum(count for _, count in found.moved) == 1
    ends = slopes.value - slopes.width, slopes.value + slopes.width
    expected[probes.indices] = np.clip(np.nan_to_num(claimed), *ends)
    allowed[probes.indices] = tolerance.first_look(slopes, precision) + slopes.accepted

    pattern = None
    if not lone and any(findings.kinks.values()):
        pattern = TIE
    elif np.isfinite(fault.claimed):
        pattern = find_pattern(expected.reshape(shape), actual.reshape(shape), allowed.reshape(shape))
        if (
            pattern is None
            and lone
            and np.isfinite(found.at)
            and fault.error > precision.imprecise
            and not differences.function.is_costly
        ):
            element = Elements(differences.function, probes.name, np.asarray(fault.direction[0].indices))
            if is_partial_sum(differences.climb(element)[1].low[0], fault.claimed, fault.allowed):
                pattern = "a sum is missing: this is one of the terms that should add up"
    differing = _count(differences, findings, probes, slopes) if lone and actual.size > 1 else None
    want, bound, got = _kept(expected, allowed, actual)
    mismatch = replace(
        found.mismatch, pattern=pattern, expected_values=want, allowed_values=bound, actual_values=got
    )
    return replace(found, mismatch=mismatch, differing=differing if differing and differing[0] else None)


def _count(differences: Differences, findings: Findings, probes: Elements, slopes: Slopes) -> tuple[int, int]:
    """How many of the measured elements would not pass, and how many were measured."""
    precision, scale = differences.precision, findings.scales[probes.name]
    excess, states = slopes.excess(probes.slopes_of(findings.gradients)), findings.states[probes.name]
    known = (slopes.magnitude <= precision.largest) & ~np.isin(
        states[probes.indices], (State.NO_SLOPE, State.EXCUSED)
    )
    wrong = known & ~(excess <= tolerance.first_look(slopes, precision))
    unsure = np.flatnonzero(wrong & (excess <= tolerance.passing_limit(slopes, scale.reference, precision)))
    if differences.function.is_costly:
        wrong[unsure] = known[unsure] = False
    elif unsure.size:
        part = probes.select(unsure), without_ladder(slopes.select(unsure), scale)
        plain = with_cancellation(differences, *part, scale)
        wrong[unsure] = excess[unsure] > explained(differences, *part, plain, excess[unsure], accusing=False)
    states[probes.indices[wrong]] = State.JUDGED
    return int(wrong.sum()), int(known.sum())
