"""Judging a gradient element by element."""

import numpy as np

from gradcheck.numeric.gauge import Gauge
from gradcheck.numeric.probes import Elements
from gradcheck.numeric.reach import reaches_infinity
from gradcheck.numeric.scrutiny import Finding, allowance, doubt_limit, scrutinise
from gradcheck.numeric.slopes import Slopes
from gradcheck.numeric.tally import Tally

# A second look is costly and one confirmed fault decides, so the worst few suspects go first.
_FIRST_SUSPECTS = 2
# Claims of NaN that are traced to see whether an output that is not finite explains them.
_TRACED = 32


def judge_elements(gauge: Gauge, probes: Elements, slopes: Slopes, tally: Tally) -> None:
    """Hold some elements of one gradient against their slopes."""
    precision, scale = gauge.precision, tally.scales[probes.name]
    claimed = probes.slopes_of(tally.gradients)
    finite = np.isfinite(claimed)
    known = np.abs(slopes.value) + slopes.width <= precision.largest
    if tally.tainted or gauge.projection.partial:
        # An element that feeds only outputs that are not finite claims zero or NaN, and never a number.
        known &= (slopes.scale > 0) | (finite & (claimed != 0))
        rows = np.flatnonzero(known & ~finite)
        known[rows] = False
        if rows.size and not tally.tainted:
            rows = rows[np.unique(np.linspace(0, rows.size - 1, _TRACED).astype(int))]
            known[rows] = ~reaches_infinity(gauge.function, probes.select(rows), precision.largest)
    allowed = allowance(slopes, precision)
    excess = np.where(finite, slopes.excess(claimed), np.inf)
    clear = known & (excess <= allowed) & (allowed <= doubt_limit(slopes, scale.reference(), precision))
    # Beside a huge element, the oracle's bound can look small and yet exceed this element's whole slope.
    known &= ~(clear & (slopes.bound > np.maximum(slopes.scale, precision.resolution)))
    clear &= known
    tally.unjudged += int((~known).sum())
    tally.judged += int(clear.sum())
    kinks = tally.kinks.setdefault(probes.name, [])
    kinks += probes.indices[clear & (slopes.width > 0)].tolist()

    suspects = np.flatnonzero(known & ~clear)
    if not suspects.size:
        return
    for row in suspects[~finite[suspects]][:1]:
        numbers = claimed[row], slopes.value[row], slopes.width[row], allowed[row], np.inf
        tally.note(Finding("wrong", probes.direction(row), *map(float, numbers)))
        return
    severity = excess / (np.maximum(slopes.scale, scale.usual) + allowed)
    suspects = suspects[np.argsort(-severity[suspects], kind="stable")]
    for rows in np.split(suspects, [_FIRST_SUSPECTS]):
        if not rows.size:
            return
        findings = scrutinise(gauge, probes.select(rows), slopes.select(rows), tally.gradients, scale)
        for index, finding in zip(probes.indices[rows].tolist(), findings, strict=True):
            tally.note(finding)
            tally.allowed[probes.name, index] = finding.allowed
            if finding.kind == "right" and finding.width > 0:
                kinks.append(index)
        if any(finding.kind == "wrong" for finding in findings):
            return
