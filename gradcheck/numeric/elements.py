"""Comparing a gradient element by element."""

import numpy as np

from gradcheck.numeric import reach, tolerance
from gradcheck.numeric.differences import Differences
from gradcheck.numeric.findings import Finding, Findings, State
from gradcheck.numeric.function import Excuse
from gradcheck.numeric.probes import Elements
from gradcheck.numeric.second_look import first_look, second_look
from gradcheck.numeric.slopes import Slopes

# A second look is costly and one confirmed fault decides, so the worst few suspects go first.
_FIRST_SUSPECTS = 2
# Each claim of NaN takes an evaluation to trace. This many elements are touched for them, or so many traced.
_TRACING_BUDGET, _LEAST_TRACED = 2**22, 32


def compare_elements(differences: Differences, probes: Elements, slopes: Slopes, findings: Findings) -> None:
    """Hold some elements of one gradient against their slopes."""
    precision, name, scale = differences.precision, probes.name, findings.scales[probes.name]
    claimed = probes.slopes_of(findings.gradients)
    finite, known = np.isfinite(claimed), slopes.magnitude <= precision.largest
    if differences.projection.partial:
        # An element that feeds only outputs that are not finite claims zero, which says nothing.
        known &= (slopes.scale > 0) | (claimed != 0)
    states = np.where(known, first_look(slopes, claimed, scale.reference, precision), State.NO_SLOPE)
    findings.states[name][probes.indices] = states
    findings.lean(slopes.select(known), claimed[known], scale.reference, precision)
    kinks = findings.kinks.setdefault(name, [])
    kinks += probes.indices[(states == State.JUDGED) & (slopes.width > 0)].tolist()
    if (rows := np.flatnonzero(known & ~finite)).size:
        _trace(differences, probes.select(rows), slopes.select(rows), findings)

    suspects = np.flatnonzero(finite & (states == State.SKIPPED))
    if not suspects.size:
        return
    severity = slopes.excess(claimed) / (
        np.maximum(slopes.scale, scale.usual) + tolerance.first_look(slopes, precision)
    )
    suspects = suspects[np.argsort(-severity[suspects], kind="stable")]
    for rows in np.split(suspects, [_FIRST_SUSPECTS]):
        if not rows.size or findings.is_over(name):
            return
        found = second_look(differences, probes.select(rows), slopes.select(rows), findings.gradients, scale)
        for index, finding in zip(probes.indices[rows].tolist(), found, strict=True):
            findings.note(finding)
            findings.allowed[name, index] = finding.allowed
            if finding.kind == "agrees" and finding.state == State.JUDGED and finding.width > 0:
                kinks.append(index)


def compare_infinite(differences: Differences, name: str, findings: Findings) -> None:
    """Where an input is infinite, as a masked logit is, and the function is flat there, the slope is zero."""
    function, claimed = differences.function, findings.gradients[name]
    suspects = np.flatnonzero(np.isinf(function.flat[name]) & (claimed != 0) & findings.only.get(name, True))
    if not suspects.size or differences.projection.partial:
        return
    index, point = int(suspects[0]), function.flat[name].copy()
    point[suspects] = np.sign(point[suspects]) * differences.precision.largest**0.25
    if np.any(differences.projection.changes_at(1, lambda _: {name: point[None]}) != 0):
        return
    # Between operations, zero times that infinity is NaN on any backend.
    cause = Excuse("singular") if np.isnan(claimed[index]) and function.is_chain else None
    direction = Elements(function, name, np.array([index])).direction(0)
    findings.note(Finding("differs", State.JUDGED, cause, direction, float(claimed[index]), 0, 0, 0, np.inf))


def _trace(differences: Differences, probes: Elements, slopes: Slopes, findings: Findings) -> None:
    """Take in claims that are not finite, where the function has a finite slope."""
    count = min(len(probes), max(_LEAST_TRACED, _TRACING_BUDGET // differences.function.cost))
    rows = np.unique(np.linspace(0, len(probes) - 1, count).astype(int))
    claimed, allowed = (
        probes.slopes_of(findings.gradients),
        tolerance.first_look(slopes, differences.precision),
    )
    for row, cause in zip(rows, reach.infinities(differences, probes.select(rows)), strict=True):
        if cause is not None and cause.kind == "not-finite":
            findings.states[probes.name][probes.indices[row]] = State.NO_SLOPE
            continue
        if cause is None and (kink := reach.kink(differences, probes, row)) and kink.kind == "undeclared":
            cause = kink
        numbers = [float(values[row]) for values in (claimed, slopes.value, slopes.width, allowed)]
        findings.note(Finding("differs", State.JUDGED, cause, probes.direction(row), *[*numbers, np.inf]))
        if findings.is_over(probes.name):
            return
