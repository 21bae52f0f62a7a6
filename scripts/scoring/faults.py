"""From a run's failures to the faults that can be shown: reduced, witnessed, and reproduced by a script."""

import re
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from gradcheck.backends import Engine, open_backend
from gradcheck.catalog import Case
from gradcheck.report.reduction import question_text, save_reduction
from gradcheck.suite import Record, Run, Suite
from gradcheck.suite.causes.conditions import shared_conditions
from gradcheck.suite.causes.grouping import Cause, causes_of
from gradcheck.suite.causes.reduction import Reduction, reduce_failure
from gradcheck.suite.causes.symptoms import is_slight, kind_of
from gradcheck.suite.causes.titles import in_words

WITNESSES = ("onnxruntime-noopt", "reference")
"""Engines that we did not write. One of them must get the reduced case right."""
GROUPING_SECONDS, REDUCING_SECONDS, SCRIPT_SECONDS = 120, 30, 120
"""For all of a backend's failures, for one example, and for one reproducer."""


@dataclass(frozen=True)
class Fault:
    """One cause of wrong answers or crashes. Unless `doubt` says why not, its example has been shown."""

    kind: str
    ids: list[str]
    example: str
    doubt: str = ""
    operators: Sequence[str] = ()
    needs: Sequence[str] = ()
    """What the reduced case cannot do without. It may take more than that to meet the fault."""
    case: str = ""
    finding: str = ""
    """The expected and the actual value, or how the process ended."""


def is_fault(record: Record) -> bool:
    """A wrong answer or a crash. An exception only says that the case does not run."""
    return record.result.status in ("fail", "error") and kind_of(record.result) != "exception"


def measure(suite: Suite, run: Run, folder: Path) -> list[Fault]:
    """The faults behind a run's failures. `folder` gets their case files and scripts."""
    # A known defect has a description that someone wrote. Here it is measured like any other.
    records = tuple(replace(it, expected=not is_fault(it), stated_cause="") for it in run.records)
    grouped = suite.reduced(replace(run, records=records), GROUPING_SECONDS)
    folder.mkdir(exist_ok=True)
    with ExitStack() as stack:
        others = (name for name in WITNESSES if not name.startswith(run.backend.name.partition("-")[0]))
        witnesses = [stack.enter_context(open_backend(name, isolated=True)) for name in others]
        found = [
            _shown(suite, it, witnesses, folder)
            for it in causes_of(grouped.records)
            if it.kind != "exception"
        ]
    merged: dict[tuple[str, ...], Fault] = {}
    for fault in found:
        first = merged.setdefault((fault.kind, *fault.operators, *(fault.needs or [fault.example])), fault)
        if first is not fault:
            first.ids.extend(fault.ids)
    return list(merged.values())


def _shown(suite: Suite, cause: Cause, witnesses: list[Engine], folder: Path) -> Fault:
    record = cause.example
    unproved = Fault(cause.kind, cause.ids, record.id)
    task = next(task for task in suite.tasks if record.id in task.ids)
    if record.result.reason == "timeout":
        return replace(unproved, doubt="It ran out of time, which a slow compiler does too")
    if not isinstance(task.entry, Case):
        return replace(unproved, doubt="A training case cannot be reduced")
    pose = task.poses[task.ids.index(record.id)]
    reduction = reduce_failure(
        task.entry, task.dtype, pose, suite.engine, record.result, seconds=REDUCING_SECONDS
    )
    if reduction is None:
        return replace(unproved, doubt="It did not fail alike a second time")
    if is_slight(record.result) or is_slight(reduction.result):
        return replace(unproved, doubt="The error is small enough to be a matter of precision")
    if not any(map(reduction.question.ask, witnesses)):
        return replace(unproved, doubt="No engine but our own gets the reduced case right")
    script = save_reduction(suite, record, reduction, folder).script
    if not script or not _reproduces(script, suite.config.python, reduction):
        return replace(unproved, doubt="No script shows it without gradcheck")
    trigger = reduction.trigger
    needs = [in_words(forms) for forms in shared_conditions([trigger]) if reduction.finished]
    kind, case = kind_of(reduction.result), question_text(reduction.question)
    return Fault(kind, cause.ids, record.id, "", trigger.operators, needs, case, _finding(reduction))


def _reproduces(script: Path, python: str | None, reduction: Reduction) -> bool:
    """Whether the script finds a wrong value, or for a crash, dies of a signal. An exception is neither."""
    # A file, not a pipe: a crashed engine's children could hold a pipe open for ever.
    with (log := script.with_suffix(".log")).open("wb") as output:
        try:
            status = subprocess.call(
                [python or sys.executable, script],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                timeout=SCRIPT_SECONDS,
            )
        except subprocess.TimeoutExpired:
            return False
    return (
        status < 0
        if kind_of(reduction.result) == "crash"
        else status == 1 and b"\nAssertionError" in log.read_bytes()
    )


def _finding(reduction: Reduction) -> str:
    first = reduction.result.message.partition("\n")[0]
    return re.sub(r" \(input value [^)]*\)|\. Its last output:$", "", first)
