"""The one place that sets a status."""

import numpy as np

from gradcheck.check import wording
from gradcheck.check.evidence import Evidence, Malformed
from gradcheck.errors import BackendCrashError, BackendTimeoutError, UnsupportedError
from gradcheck.numeric import Comparison, Discrepancy, State
from gradcheck.result import Reason, Result, Status

Ground = Discrepancy | Malformed | None
"""The part of the evidence that decided."""


def decide(*found: Evidence) -> Result:
    """The verdict on checks of which all but the last are supported. Nothing later changes it."""
    evidence = found[-1]
    status, reason, ground = _decide(evidence)
    compared = [
        *map(_supporting, found[:-1]),
        _supporting(evidence) if status == "pass" else evidence.gradients,
    ]
    if status == "pass":
        notes = (
            wording.message(each, gradients, status, None)
            for each, gradients in zip(found, compared, strict=True)
        )
        message = "\n".join(dict.fromkeys(filter(None, notes)))
    else:
        place = ", ".join(evidence.place)
        message = ": ".join(filter(None, (place, wording.message(evidence, compared[-1], status, ground))))
    mismatch = ground.mismatch if isinstance(ground, Discrepancy) else None
    return Result(
        status,
        reason,
        message,
        mismatch if status == "fail" else None,
        judged=sum(gradients.judged for gradients in compared),
        unjudged=sum(count for gradients in compared for count in gradients.unjudged.values()),
        unjudged_tensors=tuple(dict.fromkeys(name for gradients in compared for name in gradients.unjudged)),
        tensor=ground.name if isinstance(ground, Malformed) else mismatch.name if mismatch else None,
        in_output=any(ground is output for output in evidence.outputs) or reason == "forward",
        order=evidence.order,
        disputed=bool(evidence.disputed_shape) or (isinstance(ground, Discrepancy) and ground.is_disputed),
        refusal=str(evidence.refusal or ""),
        second_run=evidence.second_run,
        condition=evidence.condition,
        tolerated=any(gradients.is_leaning for gradients in compared),
    )


def supports(evidence: Evidence) -> bool:
    """Whether it is enough for a pass, so that the examination goes on."""
    return _decide(evidence)[0] == "pass"


def accuses(evidence: Evidence) -> bool:
    """Whether it shows a wrong answer."""
    return _decide(evidence)[0] == "fail"


def objects(evidence: Evidence) -> bool:
    """Whether it shows a wrong answer, or that there was none."""
    return _decide(evidence)[0] not in ("pass", "inconclusive")


def _supporting(evidence: Evidence) -> Comparison:
    return evidence.nodes.chain or evidence.gradients


def _decide(evidence: Evidence) -> tuple[Status, Reason | None, Ground]:
    """A gradient that an engine need not have excuses no fault in another."""
    verdict = _decide_on_answers(evidence)
    if evidence.withheld and verdict[0] in ("pass", "inconclusive"):
        return "unsupported", None, None
    return verdict


def _decide_on_answers(evidence: Evidence) -> tuple[Status, Reason | None, Ground]:
    if evidence.invalid is not None or evidence.disputed_shape:
        return "inconclusive", None, None
    if isinstance(error := evidence.refusal, UnsupportedError):
        return "unsupported", None, None
    if error is not None:
        crash: Reason = "crash" if isinstance(error, BackendCrashError) else "exception"
        return "error", "timeout" if isinstance(error, BackendTimeoutError) else crash, None

    wrong = [
        discrepancy
        for discrepancy in (*evidence.outputs, evidence.statistic)
        if discrepancy and not discrepancy.cause
    ]
    for output in wrong:
        if not output.is_imprecise:
            return "fail", "forward", output
    if malformed := evidence.malformed:
        return "fail", "forward" if malformed.role == "output" else malformed.reason, malformed

    if evidence.overwritten:
        return "fail", "wrong-value", None

    gradients, nodes = evidence.gradients, evidence.nodes
    fault = gradients.fault or next(iter(wrong), None) or evidence.update
    doubt = gradients.doubt or next(iter(evidence.outputs), None)
    if nodes.culprit and (not fault or fault.is_imprecise):
        # A fault in one branch is diluted in the whole, where it can look like mere imprecision.
        return "fail", nodes.culprit.result.reason, fault or doubt
    if nodes.chain:
        return "pass" if _has_evidence(nodes.chain) else "inconclusive", None, None
    if fault and not (fault is gradients.fault and (nodes.links_hold or nodes.branches_explain)):
        return "fail", _reason(fault), fault
    if fault or doubt:
        return "inconclusive", None, fault or doubt
    if _has_evidence(gradients) or (evidence.may_be_empty and not gradients.counts):
        return "pass", None, None
    return "inconclusive", None, None


def _reason(fault: Discrepancy) -> Reason:
    if not np.isfinite(fault.mismatch.actual):
        return "nan"
    return "imprecise" if fault.is_imprecise else "wrong-value"


def _has_evidence(gradients: Comparison) -> bool:
    """Zeros that agree are no evidence for a gradient whose other elements are all lost in rounding."""
    return bool(
        gradients.count(State.JUDGED) or (gradients.count(State.ZERO) and not gradients.count(State.FAINT))
    )
