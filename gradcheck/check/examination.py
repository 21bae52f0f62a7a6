"""The one examination: each mode of a subject under every condition, and then its derivatives likewise."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from gradcheck.check import conditions
from gradcheck.check.evidence import Evidence
from gradcheck.check.forward import Tangents
from gradcheck.check.subject import Answer, AutodiffMode, Subject, UnansweredError
from gradcheck.check.verdict import accuses, decide, objects, supports
from gradcheck.result import Condition, Result

Examined = tuple[Answer | None, Evidence]


def examine(subject: Subject, order: int = 1) -> Result:
    """The verdict on a subject's derivatives up to some order."""
    found: list[Evidence] = []
    for last, evidence in _in_turn(subject, order):  # noqa: B007 - the last one is blamed
        found.append(evidence)
        if not supports(evidence):
            break
    return last.blame(decide(*found), evidence)


def _in_turn(subject: Subject, order: int) -> Iterator[tuple[Subject, Evidence]]:
    earlier = None
    for mode in subject.modes:
        earlier = _examined(subject, mode, earlier)
        yield subject, replace(earlier[1], place=subject.place(mode))
    if order <= 1:
        return
    for derivative in subject.derivatives():
        for inner, evidence in _in_turn(derivative, order - 1):
            yield (
                inner,
                replace(evidence, order=evidence.order + 1, place=("second order", *evidence.place)),
            )


def _examined(subject: Subject, mode: AutodiffMode, earlier: Examined | None) -> Examined:
    """The evidence for the ordinary question, unless that is right and another condition shows a fault."""
    try:
        implied = _implied(subject, *earlier) if mode == "forward" and earlier else None
        first, evidence = implied or first_answer(subject, mode)
        done: tuple[Condition, ...] = ("together", "absent") if implied else ()
        if supports(evidence):
            for found in conditions.tried(subject, mode, first, done):
                if objects(found):
                    evidence = found
                    break
                if found.gradients.is_leaning:
                    evidence = replace(evidence, gradients=replace(evidence.gradients, is_leaning=True))
        if accuses(evidence):
            subject.confirm()
    except UnansweredError as error:
        return None, error.evidence
    return first, evidence


def _implied(subject: Subject, reverse: Answer | None, evidence: Evidence) -> tuple[Answer, Evidence] | None:
    """Forward mode is reverse mode transposed, so where it is just that, it has the same evidence."""
    found = reverse and Tangents(subject).as_transpose(reverse, evidence)
    return (reverse, found) if reverse and found and supports(found) else None


def first_answer(subject: Subject, mode: AutodiffMode) -> tuple[Answer, Evidence]:
    """The answer for random cotangents, and the evidence on it."""
    return subject.first(
        Tangents(subject).answer if mode == "forward" else partial(subject.vjp, subject.cotangents)
    )
