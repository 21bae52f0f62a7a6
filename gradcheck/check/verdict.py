"""The one place that sets a status."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gradcheck.check import wording
from gradcheck.check.evidence import Evidence, Malformed
from gradcheck.errors import BackendCrashError, BackendTimeoutError, UnsupportedError
from gradcheck.numeric import Comparison, Discrepancy, State
from gradcheck.result import Reason, Result, Status

Ground = Discrepancy | Malformed | None
"""The part of the evidence that decided."""


def decide(evidence: Evidence) -> Result:
    """The verdict that the evidence supports. Nothing later changes it."""
    status, reason, ground = _decide(evidence)
    gradients = evidence.nodes.chain if status == "pass" and evidence.nodes.chain else evidence.gradients
    mismatch = ground.mismatch if isinstance(ground, Discrepancy) else None
    return Result(
        status,
        reason,
        wording.message(evidence, gradients, status, ground),
        mismatch if status == "fail" else None,
        judged=gradients.judged,
        unjudged=sum(gradients.unjudged.values()),
        unjudged_tensors=tuple(gradients.unjudged),
        tensor=ground.name if isinstance(ground, Malformed) else mismatch.name if mismatch else None,
        in_output=any(ground is it for it in evidence.outputs) or reason == "forward",
        disputed=bool(evidence.disputed_shape) or (isinstance(ground, Discrepancy) and ground.is_disputed),
        refusal=str(evidence.refusal or ""),
        second_run=evidence.second_run,
    )


def _decide(evidence: Evidence) -> tuple[Status, Reason | None, Ground]:
    if evidence.invalid is not None or evidence.disputed_shape:
        return "inconclusive", None, None
    if isinstance(error := evidence.refusal, UnsupportedError):
        return "unsupported", None, None
    if error is not None:
        crash: Reason = "crash" if isinstance(error, BackendCrashError) else "exception"
        return "error", "timeout" if isinstance(error, BackendTimeoutError) else crash, None

    wrong = [it for it in (*evidence.outputs, evidence.statistic) if it and not it.cause]
    for output in wrong:
        if not output.is_imprecise:
            return "fail", "forward", output
    if malformed := evidence.malformed:
        return "fail", "forward" if malformed.role == "output" else malformed.reason, malformed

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


def in_turn(results: Sequence[Result], place: str) -> Result:
    """The verdict on checks of which all but the last have passed. `place` says where that one was made."""
    last = results[-1]
    notes = list(dict.fromkeys(filter(None, (result.message for result in results))))
    return replace(
        last,
        message="\n".join(notes) if last else ": ".join(filter(None, (place, last.message))),
        judged=sum(result.judged for result in results),
        unjudged=sum(result.unjudged for result in results),
        unjudged_tensors=tuple(dict.fromkeys(name for result in results for name in result.unjudged_tensors)),
    )
