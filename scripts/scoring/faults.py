"""From a run's failures to the faults that can be shown: reduced, witnessed, and reproduced by a script."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from gradcheck.backends import Engine, open_backend
from gradcheck.report.reduction import candidate_text, save_reduction
from gradcheck.report.summary import does_not_run
from gradcheck.suite import Record, Suite
from gradcheck.suite.causes.grouping import Cause, causes_of
from gradcheck.suite.causes.reduction import Reduction, reduce_failure
from gradcheck.suite.causes.requirements import VALUES
from gradcheck.suite.causes.symptoms import headline, is_slight, kind_of, signature
from gradcheck.suite.causes.titles import describe, shortened
from scoring.columns import Column, is_fault
from scoring.conventions import convention_of
from scoring.findings import Finding, Refusal
from scoring.reproducers import reproduces

WITNESSES = ("onnxruntime-noopt", "reference")
"""Engines that we did not write. One of them must get the reduced case right."""
GROUPING_SECONDS, REDUCING_SECONDS = 120, 30
"""For all of a backend's failures, and for one example."""
FEW_FAILURES = 40
"""So many take no longer to reduce in full than to group first."""
MOST_REFUSALS = 3
"""Messages for each backend. Its JSON report has all of them."""


def measure(column: Column, suite: Suite, records: Sequence[Record], folder: Path) -> list[Finding]:
    """What can be shown of the failures among some records. `folder` gets their case files and scripts."""
    # A known defect has a description that someone wrote. Here it is measured like any other.
    records = [replace(record, expected=not is_fault(record), stated_cause="") for record in records]
    passes = [record for record in records if record.result]
    folder.mkdir(exist_ok=True)
    with ExitStack() as stack:
        others = (name for name in WITNESSES if not name.startswith(column.backend.partition("-")[0]))
        witnesses = [stack.enter_context(open_backend(name, isolated=True)) for name in others]
        prover = _Prover(suite, witnesses, folder)
        apart = defaultdict(list)
        for record in prover.with_triggers(records):
            apart[_part_of(column, record)].append(record)
        parts = [list(map(prover.show, causes_of([*failures, *passes]))) for failures in apart.values()]
    return [finding for shown in parts for finding in _merged(shown)]


def refusals_in(records: Iterable[Record]) -> list[Refusal]:
    kinds = defaultdict(list)
    for record in filter(does_not_run, records):
        kinds[signature(headline(record.result))].append(record)
    frequent = sorted(kinds.values(), key=len, reverse=True)[:MOST_REFUSALS]
    return [
        Refusal(len(kind), kind[0].id, shortened(_portable(headline(kind[0].result)))) for kind in frequent
    ]


def _part_of(column: Column, record: Record) -> Hashable:
    """Failures of different parts are never one entry, however alike they look.

    A convention is no fault. Operators that fail at 0, or at large inputs, each do so in their own formula.
    """
    convention, trigger = convention_of(column.label, record.id), record.trigger
    needs_only_values = trigger and all(kind in VALUES for kind, _ in trigger.needs)
    return convention and convention.choice, trigger.operators if needs_only_values else ()


def _merged(shown: Sequence[tuple[Finding, Record]]) -> list[Finding]:
    """Examples that were grouped in haste may turn out to have one cause, once each is reduced in full."""
    proved = {finding.example: finding for finding, _ in shown if not finding.doubt}
    merged = [
        replace(proved[cause.example.id], ids=[name for example in cause.ids for name in proved[example].ids])
        for cause in causes_of([record for finding, record in shown if not finding.doubt])
    ]
    return merged + [finding for finding, _ in shown if finding.doubt]


class _Prover:
    def __init__(self, suite: Suite, witnesses: Sequence[Engine], folder: Path) -> None:
        self._suite, self._witnesses, self._folder = suite, witnesses, folder
        self._places = {
            name: (task, pose)
            for task in suite.tasks
            for pose, name in zip(task.poses, task.ids, strict=True)
        }
        self._reductions: dict[str, Reduction | None] = {}

    def with_triggers(self, records: Sequence[Record]) -> Sequence[Record]:
        """The failures. A few are each reduced in full, and many only as far as grouping them needs."""
        run = replace(self._suite.not_run(), records=tuple(records), unfinished=0)
        if len(run.unexpected) > FEW_FAILURES:
            return self._suite.reduced(run, GROUPING_SECONDS).unexpected
        reductions = map(self._reduced, run.unexpected)
        return [
            replace(record, trigger=reduction and reduction.trigger)
            for record, reduction in zip(run.unexpected, reductions, strict=True)
        ]

    def show(self, cause: Cause) -> tuple[Finding, Record]:
        """With the example as its reduction left it."""
        record = cause.example

        def unproved(doubt: str) -> tuple[Finding, Record]:
            return Finding(cause.kind, cause.ids, record.id, doubt), record

        if record.result.reason == "timeout":
            return unproved("It ran out of time, which a slow compiler does too")
        if (reduction := self._reduced(record)) is None:
            return unproved("It did not fail alike a second time")
        if is_slight(record.result) or is_slight(reduction.result):
            return unproved("The error is small enough to be a matter of precision")
        if not any(map(reduction.candidate.ask, self._witnesses)):
            return unproved("No engine but our own gets the reduced case right")
        kind = kind_of(reduction.result)
        reproducer = save_reduction(self._suite, record, reduction, self._folder).script
        if not reproducer or not reproduces(reproducer, self._suite.config, kind == "crash"):
            return unproved("No script shows it without gradcheck")
        finding = Finding(
            kind,
            cause.ids,
            record.id,
            title=describe([reduction.trigger]) + ("" if reduction.finished else " (reduced in part)"),
            operators=" + ".join(reduction.trigger.operators) or "Any operator",
            case=candidate_text(reduction.candidate),
            outcome=_outcome(reduction),
            script=_own_calls(reproducer),
        )
        return finding, replace(record, result=reduction.result, trigger=reduction.trigger)

    def _reduced(self, record: Record) -> Reduction | None:
        if record.id not in self._reductions and record.result.reason != "timeout":
            task, pose = self._places[record.id]
            self._reductions[record.id] = reduce_failure(
                task.case, task.dtype, pose, self._suite.engine, record.result, seconds=REDUCING_SECONDS
            )
        return self._reductions.get(record.id)


def _own_calls(reproducer: Path) -> str:
    """A table's script. Any other reproducer holds a model or requests, which an entry shows more briefly."""
    script = reproducer.read_text("utf-8") if reproducer.is_file() else ""
    return "" if re.search(r"^(import|from) onnx\b", script, re.MULTILINE) else script


def _outcome(reduction: Reduction) -> str:
    first = reduction.result.message.partition("\n")[0]
    return _portable(re.sub(r" \(input value [^)]*\)|\. Its last output:$", "", first))


def _portable(text: str) -> str:
    """Without the machine's folders."""
    return re.sub(r"(?<![\w.])/(?:[\w.+-]+/)+", "", text)
