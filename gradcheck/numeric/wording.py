"""Turning the judge's findings into results with messages that locate the fault."""

import numpy as np

from gradcheck.numeric.function import Array, Function
from gradcheck.numeric.gauge import Gauge
from gradcheck.numeric.patterns import find_pattern, is_partial_sum
from gradcheck.numeric.probes import Elements
from gradcheck.numeric.scrutiny import Finding, allowance
from gradcheck.numeric.slopes import Slopes
from gradcheck.numeric.tally import Tally
from gradcheck.result import Mismatch, Reason, Result

# Tensors up to this size are kept whole in a mismatch, for reports.
MOST_KEPT = 1024
_MOST_LISTED = 4


def element(name: str, index: tuple[int, ...]) -> str:
    """`x[1, 2]`, or `x` for a scalar."""
    return f"{name}[{', '.join(map(str, index))}]" if index else name


def locate(flat: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The index of an element, given its position in row-major order."""
    return tuple(int(axis) for axis in np.unravel_index(flat, shape))


def comparison(expected: float, allowed: float, actual: float, width: float = 0.0) -> str:
    """`expected 1.5 ± 1e-05, got 1.6`, with enough digits to show the difference."""
    gap = abs(actual - expected) - width
    digits = 6
    if 0 < gap < abs(expected):
        digits = int(np.clip(np.log10(abs(expected) / gap) + 4, 6, 17))
    if width:
        low, high = (0.0 if abs(end) <= allowed else end for end in (expected - width, expected + width))
        valid = f"a subgradient from {low:.{digits}g} to {high:.{digits}g}"
    else:
        valid = f"{expected + 0.0:.{digits}g}"
    return f"expected {valid} ± {allowed:.2g}, got {actual + 0.0:.{digits}g}"


def kept(*tensors: Array) -> list[tuple[float, ...]]:
    """Tensors as they are stored in a mismatch."""
    return [tuple(t.reshape(-1).tolist()) if t.size <= MOST_KEPT else () for t in tensors]


def _members(function: Function, finding: Finding) -> tuple[list[tuple[str, int]], int]:
    """The first few elements that a finding is about, and how many there are."""
    members = [
        (part.name, int(index))
        for part in finding.direction
        for index in np.arange(function.flat[part.name].size)[part.indices][:_MOST_LISTED]
    ]
    return members[:_MOST_LISTED], sum(len(part.weights) for part in finding.direction)


def _subject(function: Function, finding: Finding) -> str:
    members, count = _members(function, finding)
    names = [element(name, locate(at, function.point[name].shape)) for name, at in members]
    if count == 1:
        name, at = members[0]
        return f"gradient of {names[0]} (input value {function.flat[name][at]:.9g})"
    if count <= _MOST_LISTED:
        return f"slope when {', '.join(names[:-1])} and {names[-1]} move together"
    variables = [part.name for part in finding.direction]
    more = f" and {len(variables) - _MOST_LISTED} more" if len(variables) > _MOST_LISTED else ""
    return f"slope when {count:,} elements of {', '.join(variables[:_MOST_LISTED])}{more} move together"


def failure(gauge: Gauge, tally: Tally, fault: Finding, probes: Elements, slopes: Slopes) -> Result:
    """The result for a fault, given the slopes of the faulty variable or of a sample of it."""
    function, precision, name = gauge.function, gauge.precision, probes.name
    shape, actual = function.point[name].shape, tally.gradients[name]
    expected, allowed = np.full((2, actual.size), np.nan)
    claimed = actual[probes.indices]
    nearest = np.clip(np.nan_to_num(claimed), slopes.value - slopes.width, slopes.value + slopes.width)
    expected[probes.indices], allowed[probes.indices] = nearest, allowance(slopes, precision)
    members, count = _members(function, fault)
    at = members[0][1]

    reason: Reason = "imprecise" if fault.error <= precision.imprecise else "wrong-value"
    pattern = None
    if not np.isfinite(fault.claimed):
        reason = "nan"
    elif count > 1 and any(tally.kinks.values()):
        pattern = "each share of this tie or kink is valid alone, but together they are not"
    else:
        pattern = find_pattern(expected.reshape(shape), actual.reshape(shape), allowed.reshape(shape))
        if pattern is None and count == 1 and reason == "wrong-value":
            terms = gauge.climb(Elements(function, name, np.array([at])))[1].low[0]
            if is_partial_sum(terms, fault.claimed, fault.allowed):
                pattern = "a sum is missing: this is one of the terms that should add up"

    numbers = comparison(fault.expected, fault.allowed, fault.claimed, fault.width)
    lines = [f"{_subject(function, fault)}: {numbers}"]
    if reason == "imprecise":
        lines.append(f"the relative error of {fault.error:.1g} is too large for {precision.name}")
    # Elements within the worst one's allowance get the benefit of the second look that it had.
    differ = np.isfinite(expected) & ~(np.abs(actual - expected) <= np.maximum(allowed, fault.allowed))
    if count == 1 and len(probes) == actual.size > 1:
        lines.append(f"{max(1, differ.sum()):,} of {actual.size:,} elements of {name} differ")
    if pattern:
        lines.append(pattern)
    worst = float(np.clip(np.nan_to_num(fault.claimed), *(fault.expected + np.array([-1, 1]) * fault.width)))
    mismatch = Mismatch(
        name, locate(at, shape), worst, fault.allowed, fault.claimed, pattern, shape,
        *kept(expected, allowed, actual),
    )  # fmt: skip
    return Result("fail", reason, "\n".join(lines), mismatch, tally.judged, tally.unjudged)


def without_fault(gauge: Gauge, tally: Tally) -> Result:
    """The result when nothing was found wrong."""
    unjudged = tally.unjudged + tally.unsampled
    if tally.doubt:
        return Result("inconclusive", None, _doubt(gauge, tally.doubt), None, tally.judged, unjudged)
    notes = []
    if tally.unjudged:
        total = tally.judged + unjudged
        notes.append(
            f"{tally.unjudged:,} of {total:,} elements could not be judged: they are at a jump or an "
            "infinite slope, or their forward value is too large or not finite"
        )
    if tally.unsampled:
        notes.append(f"{tally.unsampled:,} elements at kinks or singular points were only sampled")
    if unjudged and not tally.judged:
        notes.append("none is left to decide; try inputs inside the function's domain and away from jumps")
        return Result("inconclusive", None, "\n".join(notes), None, 0, unjudged)
    return Result("pass", None, "\n".join(notes), None, tally.judged, unjudged)


def _doubt(gauge: Gauge, doubt: Finding) -> str:
    subject, precision = _subject(gauge.function, doubt), gauge.precision
    if doubt.kind == "rough":
        return (
            f"{subject}: there are too many kinks or jumps among these to judge them all\n"
            "try a smaller input, or values away from kinks"
        )
    first = f"{subject}: {comparison(doubt.expected, doubt.allowed, doubt.claimed, doubt.width)}"
    if doubt.kind == "interior-kink":
        return (
            f"{first}\nthe point is on a kink inside the graph, where the chain rule may rightly miss the "
            "derivative\ntry inputs away from the kink, or check that operator alone"
        )
    wider = "" if precision.name == "float64" else "float64, or "
    return (
        f"{first}\nrounding here could hide a fault of {100 * precision.resolution:g} %\n"
        f"try {wider}inputs at which the function is better conditioned: no saturation, offset or noise"
    )
