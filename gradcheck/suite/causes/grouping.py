"""Sorting the failures of a run into causes. It needs only the records, so it serves any report."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from gradcheck.catalog import STATIC
from gradcheck.catalog.case import BEYOND, pose_kind
from gradcheck.phrases import without_middle
from gradcheck.suite.causes import conditions as named
from gradcheck.suite.causes.symptoms import KINDS, Kind, Symptom, headline, kind_of, reason_of
from gradcheck.suite.records import Condition, Record, Trigger

MOST_NAMED = 4
"""Operators, or values of one attribute, in a title. More would not fit its line."""

MAX_HEADLINE = 200
"""Characters of an exception in a title: two lines of a terminal."""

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
    kind: Kind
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

    @property
    def major(self) -> list[Condition]:
        return [condition for condition in self.trigger.conditions if not condition.minor]


def causes_of(records: Sequence[Record]) -> list[Cause]:
    """Worst kind first, and then by size. Every `fail` and `error` is in exactly one."""
    passed = {record.id for record in records if record.result}
    groups: dict[Hashable, list[_Failure]] = defaultdict(list)
    for record in records:
        if symptom := Symptom.of(record.result):
            trigger = record.trigger or _by_contrast(record, passed)
            failure = _Failure(record, _by_wiring(record, trigger, passed) or trigger)
            groups[record.expected, _key(failure, symptom)].append(failure)
    order = {record.id: place for place, record in enumerate(records)}
    causes = [_cause(sorted(it, key=lambda f: order[f.record.id])) for it in _joined(groups.values())]
    return sorted(causes, key=lambda it: (KINDS.index(it.kind), -len(it.records), it.title.casefold()))


def only_with_fed_weights(records: Sequence[Record]) -> list[Record]:
    """The failures and refusals whose case passes once its weights are stored in the model."""
    passed = {record.id for record in records if record.result}
    return [
        record
        for record in records
        if record.result.status in ("fail", "error", "unsupported")
        and (
            _passes_with_stored_weights(record, passed)
            or (record.trigger and named.FED in record.trigger.conditions)
        )
    ]


def plainness(record: Record) -> tuple[bool, bool]:
    """Sorts the static pose and the plain dtype first."""
    return _parts(record)[1] != STATIC, record.dtype != named.PLAIN_DTYPE


def describe(triggers: Sequence[Trigger]) -> str:
    """`Conv and MaxPool with strides above 1`: their operators, and the conditions that they share."""
    counts = Counter(" + ".join(trigger.operators[:MOST_NAMED]) + _more(trigger) for trigger in triggers)
    names = [name for name, _ in counts.most_common()]
    if len(names) > MOST_NAMED:
        names[MOST_NAMED - 1 :] = [f"{len(names) - MOST_NAMED + 1} more operators"]
    values: dict[str, list[str]] = defaultdict(list)
    for trigger in triggers:
        for words, value in {it.words: it.value for it in trigger.conditions}.items():
            values[words].append(value)
    shared = [filled(words, found) for words, found in values.items() if len(found) == len(triggers)]
    where = ", in gradcheck's gradient graphs" if all(trigger.emitted for trigger in triggers) else ""
    return _listed(names) + (f" with {_listed(shared)}" if shared else "") + where


def _more(trigger: Trigger) -> str:
    return " + ..." if len(trigger.operators) > MOST_NAMED else ""


def _parts(record: Record) -> tuple[str, str]:
    """An id's case and pose."""
    parts = record.id.split("/", 3)
    return "/".join(parts[:2]), parts[3] if len(parts) > 3 else STATIC


def _passes_with_stored_weights(record: Record, passed: set[str]) -> bool:
    """That pose does not ask for the gradients beyond the specification, so it says nothing of those."""
    case, pose = _parts(record)
    return pose_kind(pose) != BEYOND and f"{case}/{record.dtype}/weights" in passed


def _by_wiring(record: Record, trigger: Trigger, passed: set[str]) -> Trigger | None:
    """If the operator passes between other nodes, those around it are the cause, in every such operator."""
    name = record.id.split("/")[1]
    others = (record.id.replace(f"/{name}/", f"/{other}/", 1) for other in named.WIRINGS)
    if name in named.WIRINGS and record.op in trigger.operators and not passed.isdisjoint(others):
        return replace(trigger, operators=(record.op,), conditions=(named.WIRINGS[name],))
    return None


def _by_contrast(record: Record, passed: set[str]) -> Trigger:
    result, (case, pose) = record.result, _parts(record)
    found = []
    if result.second_run:
        found.append(named.SECOND_RUNS[result.second_run])
    else:
        if pose != STATIC and f"{case}/{record.dtype}" in passed and pose_kind(pose) in named.POSES:
            found.append(named.POSES[pose_kind(pose)])
        elif _passes_with_stored_weights(record, passed):
            found.append(named.FED)
        if record.id.replace(f"{case}/{record.dtype}", f"{case}/{named.PLAIN_DTYPE}", 1) in passed:
            found.append(Condition(named.IN_DTYPE, record.dtype))
    operator, emitted = (result.blame.operator, result.blame.emitted) if result.blame else (record.op, False)
    return Trigger((operator,), tuple(found), reason_of(result), emitted)


def _key(failure: _Failure, symptom: Symptom) -> Hashable:
    record, trigger = failure.record, failure.trigger
    if record.stated_cause:
        return record.result.status, record.stated_cause
    if symptom.reason == "exception":
        return symptom
    return trigger.reason, trigger.operators, _classes(failure), bool(record.trigger or failure.major)


def _classes(failure: _Failure) -> frozenset[tuple[str, object]]:
    """The conditions, with as much of each value as tells two causes apart within one operator."""

    def part(it: Condition) -> object:
        if it.words in named.SIZES and it.value.isdecimal():
            return round(math.log2(int(it.value) + 1))
        return it.value if it.words == named.IN_DTYPE else None

    return frozenset((it.words, part(it)) for it in failure.major)


def _joined(groups: Iterable[list[_Failure]]) -> list[list[_Failure]]:
    joined: list[list[_Failure]] = []
    for group in groups:
        if alike := next((other for other in joined if _share_a_cause(other, group)), None):
            alike += group
        else:
            joined.append(group)
    return joined


def _share_a_cause(one: list[_Failure], other: list[_Failure]) -> bool:
    """The same conditions in other operators, or other messages under one operator's same conditions."""
    a, b = one[0], other[0]
    if a.record.stated_cause or b.record.stated_cause or a.record.expected != b.record.expected:
        return False
    if not a.major or a.trigger.reason != b.trigger.reason or _classes(a) != _classes(b):
        return False
    if a.trigger.reason == "exception":
        return len({(it.trigger.operators, _classes(it)) for it in (*one, *other)}) == 1
    # One name may stand for unrelated attributes, as `mode` does, so some value must be shared too.
    mine, theirs = ({it for failure in group for it in failure.major} for group in (one, other))
    return {it.words for it in mine if " = " in it.words} <= {it.words for it in mine & theirs}


def _cause(failures: list[_Failure]) -> Cause:
    records = tuple(failure.record for failure in failures)
    kind = min((kind_of(record.result) for record in records), key=KINDS.index)
    common = Counter(record.op for record in records)
    example = min(
        (record for record in records if kind_of(record.result) == kind),
        key=lambda it: (it.trigger is None, plainness(it), it.result.order, -common[it.op], len(it.graph)),
    )
    return Cause(kind, example.stated_cause or _title(failures, example), records, example)


def _title(failures: list[_Failure], example: Record) -> str:
    measured = [failure for failure in failures if failure.record.trigger]
    triggers = [failure.trigger for failure in failures]
    subject, reason = describe(triggers), triggers[0].reason
    if reason == "exception":
        by_conditions: Mapping[Hashable, list[Trigger]] = defaultdict(list)
        for failure in failures:
            by_conditions[_classes(failure)].append(failure.trigger)
        shared = frozenset.intersection(*map(_classes, failures))
        if not shared and len(by_conditions) < MOST_NAMED and len(measured) == len(failures):
            subject = "; ".join(map(describe, by_conditions.values()))
        elif not shared and measured and frozenset.intersection(*map(_classes, measured)):
            rest = len(failures) - len(measured)
            subject = f"{describe([it.trigger for it in measured])}, and {rest:,} not reduced"
        return f"{subject}: {shortened(headline(example.result)) or 'an exception'}"
    if not measured and not failures[0].major:
        subject += " (not reduced)"
    patterns = {it.record.result.mismatch and it.record.result.mismatch.pattern for it in failures}
    symptom = _REASONS.get(reason) or (patterns.pop() if len(patterns) == 1 else None)
    if all(it.record.result.reason == "imprecise" for it in failures):
        symptom = "too few digits are right"
    return f"{subject}: {symptom}" if symptom else subject


def shortened(line: str) -> str:
    return without_middle(line, MAX_HEADLINE)


def filled(words: str, values: Iterable[str]) -> str:
    """A condition in words, with the values that it takes in some failures."""
    distinct = list(dict.fromkeys(values))
    if all(value.isdecimal() for value in distinct):
        distinct.sort(key=int)
        if words in named.SIZES:
            return words.replace("{}", f"{int(distinct[0]):,}")
        if len(distinct) >= MOST_NAMED:
            return words.replace("{}", f"{distinct[0]} to {distinct[-1]}")
    if len(distinct) >= MOST_NAMED:
        distinct[MOST_NAMED - 2 :] = ["others"]
    return words.replace("{}", _listed(distinct, "or"))


def _listed(items: Sequence[str], word: str = "and") -> str:
    return f"{', '.join(items[:-1])} {word} {items[-1]}" if len(items) > 1 else "".join(items)
