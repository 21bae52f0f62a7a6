"""The counts, groups and sentences that every format shares."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from gradcheck.phrases import first_few
from gradcheck.report.text import printable
from gradcheck.suite import Record, Run, absent_operators
from gradcheck.suite.causes import MOST_NAMED
from gradcheck.suite.causes.grouping import Cause, causes_of, only_with_fed_weights

CATEGORIES = (
    *("pass", "fail", "error", "inconclusive", "unexpected pass", "newly unsupported"),
    *("known", "expected", "unsupported"),
)


HEADINGS = {
    "wrong-gradient": "Wrong gradients",
    "wrong-output": "Wrong outputs",
    "crash": "Crashes and hangs",
    "exception": "Exceptions",
}
"""For the kinds of cause."""

_MOST_ABSENT_NAMED = 5
"""As many operators as fit on a line beside their count."""


def unexpected_causes(run: Run) -> list[Cause]:
    return [cause for cause in causes_of(run.records) if not cause.expected]


def uncaused(run: Run) -> list[Record]:
    """What is unexpected, but no `fail` or `error`."""
    return [record for record in run.unexpected if record.result.status not in ("fail", "error")]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def causes_summary(run: Run, causes: Sequence[Cause]) -> str:
    """`202 failures, 9 causes.`, and how far the reduction got."""
    failures = [record for cause in causes for record in cause.records]
    line = f"{counted(len(failures), 'failure')}, {counted(len(causes), 'cause')}."
    if left := sum(record.trigger is None for record in failures):
        spent = f" in {run.reduce_seconds:.0f} s" if run.reduce_seconds else ""
        line += f" {left:,} not reduced{spent}, and grouped by operator, pose and message alone."
    return line


def weights_advice(run: Run) -> str:
    """For an importer that takes weights only from initializers."""
    records = only_with_fed_weights(run.records)
    if not records:
        return ""
    counts = Counter(record.op for record in records)
    ops = ", ".join(op for op, _ in counts.most_common(MOST_NAMED))
    if len(counts) > MOST_NAMED:
        ops += ", ..."
    return (
        f"Failed or refused only where weights are fed as inputs: {counted(len(records), 'result')} ({ops}). "
        "The same cases pass with their weights stored in the model, which --pose weights selects."
    )


def does_not_run(record: Record) -> bool:
    """Whether a refusal is `unsupported` or an exception depends on an engine's wording. This does not."""
    return record.result.status == "unsupported" or record.result.reason == "exception"


def not_running(run: Run) -> str:
    """The count to compare between engines, unless `unsupported` already is that."""
    statuses = Counter(record.result.status for record in run.records if does_not_run(record))
    if not statuses["error"]:
        return ""
    parts = f"{statuses['unsupported']:,} unsupported, {statuses['error']:,} raised"
    return f"Does not run: {statuses.total():,} ({parts})."


def not_nested(run: Run) -> str:
    """What stood in for an engine's own second derivatives."""
    count = sum(record.result.order > 1 and not record.result.nested for record in run.records)
    if not count or run.backend.mode == "lowered":
        return ""
    return (
        f"The backend's own second derivatives were not tested: in {counted(count, 'result')} "
        "it differentiated gradcheck's gradient graph."
    )


def category(record: Record) -> str:
    """The word under which a record is counted."""
    status = record.result.status
    if not record.expected:
        return {"pass": "unexpected pass", "unsupported": "newly unsupported"}.get(status, status)
    if status in ("pass", "unsupported"):
        return status
    return "known" if record.known else "expected"


def tally(records: Iterable[Record]) -> str:
    """`3 pass, 1 fail`."""
    counts = Counter(map(category, records))
    return ", ".join(f"{counts[word]:,} {word}" for word in CATEGORIES if counts[word])


def notes(run: Run) -> Counter[tuple[str, str, str]]:
    """How many known and expected results there are of each category, operator and first line of a note."""
    keys = ((category(record), record.op, record.note.partition("\n")[0]) for record in run.records)
    return Counter(key for key in keys if key[0] in ("known", "expected"))


def conclusion(run: Run) -> str:
    """The last word on a run."""
    gaps = []
    if run.missing_shards:
        gaps.append(f"Incomplete: no report for shard {', '.join(run.missing_shards)}.")
    if run.unfinished:
        gaps.append(f"Interrupted, with {run.unfinished} not run.")
    if run.unexpected:
        gaps.append(f"{len(run.unexpected)} not as expected.")
    if gaps:
        return " ".join(gaps)
    if run.has_pass:
        return "All as expected."
    return "Nothing passed in this mode." if run.passed_in_another_mode else "Nothing passed."


def heading(runs: Sequence[Run]) -> str:
    """`mlx 0.32, native and forward mode`. Several backends are counted."""
    titles = list(dict.fromkeys(run.backend.title for run in runs))
    modes = " and ".join(dict.fromkeys(run.backend.mode for run in runs))
    return printable(f"{titles[0] if len(titles) == 1 else counted(len(titles), 'backend')}, {modes} mode")


def left_out_of_tables(runs: Sequence[Run]) -> list[str]:
    """The operators of which no id runs. One that was expected to run keeps its row."""
    surprising = {record.op for run in runs for record in run.unexpected}
    records = (record for run in runs for record in run.records)
    return [op for op in absent_operators(records) if op not in surprising]


def absence(operators: Sequence[str], *, name_all: bool = False) -> str:
    """The one line for the operators that are `left_out_of_tables`."""
    if not operators:
        return ""
    names = ", ".join(operators) if name_all else first_few(operators, _MOST_ABSENT_NAMED)
    return printable(f"{counted(len(operators), 'operator')} unsupported in every case: {names}.")


def labels(runs: Sequence[Run]) -> list[str]:
    """A distinct heading for each run."""
    seen: Counter[str] = Counter()
    names = []
    for run in runs:
        shard = f", shard {run.shard[0]}/{run.shard[1]}" if run.shard else ""
        seed = f", seed {run.seed}" if run.seed else ""
        name = printable(f"{run.backend.title} ({run.backend.mode}{seed}{shard})")
        seen[name] += 1
        names.append(name if seen[name] == 1 else f"{name} #{seen[name]}")
    return names


def by_operator(runs: Sequence[Run]) -> dict[str, list[list[Record]]]:
    """For each operator, in alphabetical order, its records in each run."""
    rows: dict[str, list[list[Record]]] = defaultdict(lambda: [[] for _ in runs])
    for column, run in enumerate(runs):
        for record in run.records:
            rows[record.op][column].append(record)
    return {op: rows[op] for op in sorted(rows, key=str.casefold)}


def grouped(records: Sequence[Record]) -> list[list[Record]]:
    """The dtypes and poses of a case that went wrong in the same way are one failure to a reader."""
    groups = defaultdict(list)
    for record in records:
        result = record.result
        blamed = result.mismatch and result.mismatch.name
        groups[*record.id.split("/")[:2], result.status, result.reason, blamed, record.note].append(record)
    return list(groups.values())
