"""Sorting the failures of a run into causes. It needs only the records, so it serves any report."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from gradcheck.catalog import BEYOND, STATIC, pose_kind
from gradcheck.suite.causes.faults import Fault
from gradcheck.suite.causes.requirements import (
    FED,
    PLAIN_DTYPE,
    POSES,
    WIRINGS,
    Kind,
    Requirement,
    Trigger,
    shared_requirements,
)
from gradcheck.suite.causes.symptoms import HARMS, Harm, Symptom, headline, kind_of, reason_of
from gradcheck.suite.causes.titles import MOST_NAMED, describe, shortened
from gradcheck.suite.records import Record

_REASONS = {
    "nan": "the gradient is not finite",
    "shape": "the gradient has the wrong shape",
    "dtype": "the gradient has the wrong type",
    "missing": "the gradient is missing",
    "forward": "the output is wrong",
    "crash": "the backend crashes",
    "timeout": "the backend hangs",
}


@dataclass(frozen=True)
class Cause:
    kind: Harm
    title: str
    records: tuple[Record, ...]
    example: Record

    @property
    def ids(self) -> list[str]:
        return [record.id for record in self.records]

    @property
    def expected(self) -> bool:
        """Its records are all expected, or none is."""
        return self.example.expected


@dataclass(frozen=True)
class _Failure:
    record: Record
    trigger: Trigger
    """Measured by reducing it, or else as far as its other poses and dtypes show."""


def causes_of(records: Sequence[Record]) -> list[Cause]:
    """Worst kind first, and then by size. Every `fail` and `error` is in exactly one."""
    passed = {record.id for record in records if record.result}
    alike: dict[Hashable, list[_Failure]] = defaultdict(list)
    for record in records:
        if symptom := Symptom.of(record.result):
            failure = _Failure(record, record.trigger or _by_contrast(record, symptom, passed))
            stated = record.stated_cause and (record.result.status, record.stated_cause)
            alike[record.expected, stated or (symptom, failure.trigger, bool(record.trigger))].append(failure)
    order = {record.id: place for place, record in enumerate(records)}
    causes = [
        _cause(sorted(failures, key=lambda failure: order[failure.record.id]))
        for failures in _joined(list(alike.values()))
    ]
    return sorted(
        causes, key=lambda cause: (HARMS.index(cause.kind), -len(cause.records), cause.title.casefold())
    )


def only_with_fed_weights(records: Sequence[Record]) -> list[Record]:
    """The failures and refusals whose case passes once its weights are stored in the model."""
    passed = {record.id for record in records if record.result}
    return [
        record
        for record in records
        if record.result.status in ("fail", "error", "unsupported")
        and (
            _passes_with_stored_weights(record, passed)
            or (record.trigger and FED in record.trigger.conditions)
        )
    ]


def plainness(record: Record) -> tuple[bool, bool]:
    """Sorts the static pose and the plain dtype first."""
    return _parts(record)[1] != STATIC, record.dtype != PLAIN_DTYPE


def _parts(record: Record) -> tuple[str, str]:
    """An id's case and pose."""
    parts = record.id.split("/", 3)
    return "/".join(parts[:2]), parts[3] if len(parts) > 3 else STATIC


def _passes_with_stored_weights(record: Record, passed: set[str]) -> bool:
    """That pose does not ask for the gradients beyond the specification, so it says nothing of those."""
    case, pose = _parts(record)
    return pose_kind(pose) != BEYOND and f"{case}/{record.dtype}/weights" in passed


def _by_contrast(record: Record, symptom: Symptom, passed: set[str]) -> Trigger:
    result, (case, pose) = record.result, _parts(record)
    found = list(symptom.asked)
    if not result.second_run:
        if pose != STATIC and f"{case}/{record.dtype}" in passed and pose_kind(pose) in POSES:
            found.append(POSES[pose_kind(pose)])
        elif _passes_with_stored_weights(record, passed):
            found.append(FED)
        if record.id.replace(f"{case}/{record.dtype}", f"{case}/{PLAIN_DTYPE}", 1) in passed:
            found.append(Requirement(Kind.DTYPE, value=record.dtype))
    name = case.partition("/")[2]
    if name in WIRINGS and any(record.id.replace(name, other, 1) in passed for other in WIRINGS):
        return Trigger((record.op,), (*found, WIRINGS[name]), reason_of(result))
    operator, emitted = (result.blame.operator, result.blame.emitted) if result.blame else (record.op, False)
    return Trigger((operator,), tuple(found), reason_of(result), emitted)


def _joined(groups: list[list[_Failure]]) -> list[list[_Failure]]:
    """The most general come first, and each group joins the first cause in which one explains it.

    A failure that needs two triggers at once would otherwise make one cause of both.
    """
    causes: list[list[list[_Failure]]] = []
    for group in sorted(groups, key=lambda group: _specificity(group[0].trigger)):
        for cause in causes:
            if any(_explains(member[0], group[0]) for member in cause):
                cause.append(group)
                break
        else:
            causes.append([group])
    return [[failure for group in cause for failure in group] for cause in causes]


def _specificity(trigger: Trigger) -> tuple[bool, int, int]:
    return not trigger.needs, len(trigger.needs), len(trigger.operators)


def _explains(one: _Failure, other: _Failure) -> bool:
    """A stated cause stands as it is. A failure that was not reduced is known to need nothing."""
    a, b = one.record, other.record
    if a.stated_cause or b.stated_cause or a.expected != b.expected:
        return False
    is_measured = bool(one.trigger.needs) or bool(a.trigger) == bool(b.trigger)
    return Fault(a.result, one.trigger if is_measured else None).explains(Fault(b.result, other.trigger))


def _cause(failures: list[_Failure]) -> Cause:
    records = tuple(failure.record for failure in failures)
    kind = min((kind_of(record.result) for record in records), key=HARMS.index)
    common = Counter(record.op for record in records)
    example = min(
        (record for record in records if kind_of(record.result) == kind),
        key=lambda member: (
            member.trigger is None,
            plainness(member),
            member.result.order,
            -common[member.op],
            len(member.graph),
        ),
    )
    return Cause(kind, example.stated_cause or _title(failures, example), records, example)


def _title(failures: list[_Failure], example: Record) -> str:
    measured = [failure.trigger for failure in failures if failure.record.trigger]
    triggers = [failure.trigger for failure in failures]
    if triggers[0].reason == "exception":
        subject = _raisers(triggers, measured)
        return f"{subject}: {shortened(headline(example.result)) or 'an exception'}"
    subject = describe(triggers) + ("" if measured or triggers[0].needs else " (not reduced)")
    reasons = {trigger.reason for trigger in triggers}
    mismatches = [failure.record.result.mismatch for failure in failures]
    patterns = {mismatch.pattern if mismatch else None for mismatch in mismatches}
    symptom = _REASONS.get(reasons.pop()) if len(reasons) == 1 else None
    symptom = symptom or (patterns.pop() if len(patterns) == 1 else None)
    if all(failure.record.result.reason == "imprecise" for failure in failures):
        symptom = "too few digits are right"
    return f"{subject}: {symptom}" if symptom else subject


def _raisers(triggers: list[Trigger], measured: list[Trigger]) -> str:
    """One message may have a few triggers."""
    by_needs: dict[Hashable, list[Trigger]] = defaultdict(list)
    for trigger in triggers:
        by_needs[frozenset(trigger.needs)].append(trigger)
    if _have_a_need(triggers):
        return describe(triggers)
    if len(by_needs) < MOST_NAMED and len(measured) == len(triggers):
        return "; ".join(map(describe, by_needs.values()))
    if _have_a_need(measured):
        return f"{describe(measured)}, and {len(triggers) - len(measured):,} not reduced"
    return describe(triggers)


def _have_a_need(triggers: list[Trigger]) -> bool:
    return any(not forms[0].minor for forms in shared_requirements(triggers))
