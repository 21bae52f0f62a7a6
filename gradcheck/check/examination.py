"""The one examination: each mode of a subject under every condition, and then its derivatives likewise."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from gradcheck.check import conditions
from gradcheck.check.evidence import Evidence
from gradcheck.check.forward import Tangents
from gradcheck.check.subject import Answer, Mode, Subject, UnansweredError
from gradcheck.check.verdict import accuses, decide, supports
from gradcheck.result import Result


def examine(subject: Subject, order: int = 1) -> Result:
    """The verdict on a subject's derivatives up to some order."""
    found: list[Evidence] = []
    for last, evidence in _in_turn(subject, order):  # noqa: B007 - the last one is blamed
        found.append(evidence)
        if not supports(evidence):
            break
    return last.blame(decide(*found), evidence)


def _in_turn(subject: Subject, order: int) -> Iterator[tuple[Subject, Evidence]]:
    for mode in subject.modes:
        yield subject, _evidence(subject, mode)
    for derivative in subject.derivatives() if order > 1 else ():
        for inner, evidence in _in_turn(derivative, order - 1):
            yield inner, replace(evidence, order=evidence.order + 1, place=("second order", *evidence.place))


def _evidence(subject: Subject, mode: Mode) -> Evidence:
    """That for the ordinary question, unless it is right and another condition shows a fault."""
    try:
        first, evidence = first_answer(subject, mode)
        if supports(evidence):
            evidence = next(conditions.faults(subject, mode, first), evidence)
        if accuses(evidence):
            subject.confirm()
    except UnansweredError as error:
        evidence = error.evidence
    return replace(evidence, place=subject.place(mode))


def first_answer(subject: Subject, mode: Mode) -> tuple[Answer, Evidence]:
    """The answer for random cotangents, and the evidence on it."""
    return subject.first(
        Tangents(subject).answer if mode == "forward" else partial(subject.vjp, subject.cotangents)
    )
