"""What a person sees: progress, the causes of the failures, a table of operators by dtype, and a summary."""

import sys
import textwrap
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from gradcheck.progress import listening
from gradcheck.report.changes import RunComparison
from gradcheck.report.summary import (
    CATEGORIES,
    HEADINGS,
    absence,
    by_operator,
    category,
    causes_summary,
    conclusion,
    counted,
    grouped,
    heading,
    labels,
    left_out_of_tables,
    not_nested,
    not_running,
    notes,
    uncaused,
    unexpected_causes,
    weights_advice,
)
from gradcheck.report.text import details, printable, purpose, verdict
from gradcheck.result import Result
from gradcheck.suite import Record, Run, Skipped
from gradcheck.suite.causes import shortened
from gradcheck.suite.causes.grouping import Cause

if TYPE_CHECKING:
    from gradcheck.suite.config_writer import Refreshed
    from gradcheck.suite.export import Export

PROGRESS_LINES = 10
"""Where a bar cannot be redrawn, as in a CI log, progress is this many lines."""

FIRST_LINE_SECONDS = 3
"""A check that is over sooner than this leaves no progress in a log."""

FEW_RECORDS = 10
"""A run this small is someone looking into a case, who wants every message and no progress lines."""

FEW_OPERATORS = 12
"""A longer table would push the causes off the screen, so beside them it takes `--verbose`."""

EXAMPLE_LINES = 4
"""Of the message of a cause's example: the worst element, how many differ, their pattern, and the blame."""

_STYLES = dict.fromkeys(CATEGORIES, "bold red") | {
    "pass": "green",
    "inconclusive": "bold magenta",
    "known": "yellow",
    "expected": "yellow",
    "unsupported": "dim",
}


@contextmanager
def progress(total: int, label: str) -> Iterator[Callable[[Record], None]]:
    """Yields the function to call with each record. Progress goes to standard error."""
    done = unexpected = 0
    logs = not Console(stderr=True).is_terminal and total > FEW_RECORDS**2
    with _bar(label, total) as update:

        def advance(record: Record) -> None:
            nonlocal done, unexpected
            done, unexpected = done + 1, unexpected + (not record.expected)
            trouble = f", {unexpected} unexpected" if unexpected else ""
            update(completed=done, description=printable(f"{label}: {record.op}{trouble}"))
            if logs and done * PROGRESS_LINES % total < PROGRESS_LINES:
                print(printable(f"{label}: {done}/{total}{trouble}"), file=sys.stderr, flush=True)

        yield advance


@contextmanager
def counting(label: str) -> Iterator[Callable[[int, int], None]]:
    """Yields the function to call with how much is done, and of how much. Only a terminal shows it."""
    with _bar(label, None) as update:
        yield lambda done, total: update(completed=done, total=total)


@contextmanager
def activity(label: str) -> Iterator[None]:
    """Shows what a check announces: in a terminal as it goes, and in a log every so often."""
    start, doing, over = time.monotonic(), ["reading the model"], threading.Event()

    def log() -> None:
        # The waits double, so that an hour takes ten lines.
        while not over.wait(max(FIRST_LINE_SECONDS, time.monotonic() - start)):
            print(
                printable(f"{label}, {time.monotonic() - start:.0f} s: {doing[0]}"),
                file=sys.stderr,
                flush=True,
            )

    def listener(text: str) -> None:
        doing[0] = text
        update(description=printable(f"{label}: {text}"))

    with _bar(label, None, numbered=False) as update, listening(listener):
        if not Console(stderr=True).is_terminal:
            threading.Thread(target=log, daemon=True).start()
        try:
            yield
        finally:
            over.set()


@contextmanager
def _bar(label: str, total: int | None, numbered: bool = True) -> Iterator[Callable[..., None]]:
    console = Console(stderr=True)
    if not console.is_terminal:
        yield lambda **progress: None
        return
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    columns = [TextColumn("{task.description}", markup=False), BarColumn()]
    if numbered:
        columns.append(MofNCompleteColumn())
    bar = Progress(*columns, TimeElapsedColumn(), console=console, transient=True, refresh_per_second=4)
    with bar:
        yield partial(bar.update, bar.add_task(printable(label), total=total))


def show_export(export: "Export", folder: Path, mode: str) -> None:
    kind = {
        "lowered": "gradcheck's gradient graphs in standard operators",
        "native": "with Gradient nodes",
        "vjp": "forward models, with cotangents and gradients beside them",
    }[mode]
    _say(f"Wrote {len(export.tests):,} tests to {folder}: {kind} ({mode} mode).")
    _show_reasons(export.left_out, "left out")


def show_reproducers(saved: Sequence[Path], left_out: Sequence[Skipped], folder: Path) -> None:
    _say(f"Wrote {counted(len(saved), 'reproducer')} to {folder}.")
    _show_reasons(left_out, "without one")


def _show_reasons(items: Sequence[Skipped], word: str) -> None:
    for why, count in Counter(item.why for item in items).most_common():
        _say(Text(printable(f"{count} {word}: {why}"), "dim"))


def show_modes(runs: Sequence[Run], *, verbose: bool = False) -> None:
    """Each mode of a run in turn. The last line speaks for them all."""
    for run in runs:
        show_run(run, verbose=verbose)
        if len(runs) > 1:
            _say("")
    if len(runs) > 1:
        wrong = [f"In {run.backend.mode} mode: {conclusion(run)}" for run in runs if not run.ok]
        right = f"{heading(runs)}: All as expected."
        _say(Text(printable(" ".join(wrong)), "bold red") if wrong else Text(right, "bold green"))


def show_run(run: Run, *, verbose: bool = False) -> None:
    _say(Text(heading([run]), "bold underline"))
    causes, absent = unexpected_causes(run), left_out_of_tables([run])
    in_table = [record for record in run.records if record.op not in absent]
    everything = verbose or len(run.records) <= FEW_RECORDS
    _show_causes(run, causes, examples=not everything)
    if in_table and (verbose or not causes or len({record.op for record in in_table}) <= FEW_OPERATORS):
        _show_dtypes(in_table)
    detailed = [r for r in run.records if not (r.expected and r.result)] if everything else uncaused(run)
    for group in grouped(detailed):
        _say(_failure(group), "")
    if not everything:
        for (word, op, note), count in notes(run).items():
            _say(Text.assemble((f"{count} {word}", _STYLES[word]), printable(f" in {op}: {note}")))
    if verbose:
        _say(*(f"skipped {item.id}: {item.why}" for item in run.skipped))
    if absent:
        _say(Text(absence(absent, name_all=verbose), "dim"))
    _show_reasons(run.skipped, "skipped")
    if gaps := f"{not_running(run)} {not_nested(run)}".strip():
        _say(Text(gaps, "dim"))
    if advice := weights_advice(run):
        _say(Text(printable(advice), "yellow"))
    if causes and not verbose:
        _say(
            Text(
                "--verbose lists every failure, and `gradcheck reduce ID` shrinks one for a bug report.",
                "dim",
            )
        )
    _say(run.backend.whose_gradients, _summary(run))


def _show_causes(run: Run, causes: Sequence[Cause], *, examples: bool) -> None:
    if causes:
        _say(Text(causes_summary(run, causes), "bold"))
    width = max((len(f"{len(cause.records):,}") for cause in causes), default=0)
    for kind, members in groupby(causes, lambda cause: cause.kind):
        _say("", Text(HEADINGS[kind], "bold red"))
        for cause in members:
            _say(Text(printable(f"  {len(cause.records):{width},}  {cause.title}"), "bold"))
            if examples:
                _say(textwrap.indent(_example(cause), " " * (width + 4)))
    if causes:
        _say("")


def _example(cause: Cause) -> str:
    record, result = cause.example, cause.example.result
    lines = [line for line in result.message.splitlines() if line.strip()]
    if cause.kind == "exception":
        lines = [line for line in lines if shortened(" ".join(line.split())) not in cause.title]
    elif result.status == "fail":  # What is indented repeats it for the node at fault.
        lines = [line.removesuffix(":") for line in lines if not line.startswith(" ")]
    if len(lines) > EXAMPLE_LINES:  # A crash's cause and the operator blamed come last.
        lines[EXAMPLE_LINES - 2 : -1] = ["..."]
    rerun = record.rerun and f"Rerun: {record.rerun}"
    parts = (record.note, purpose(record), *map(shortened, lines), rerun)
    return f"{record.id}: {verdict(result)}\n" + textwrap.indent("\n".join(filter(None, parts)), "  ")


def show_runs(runs: Sequence[Run]) -> None:
    """Operators by backends, and a summary of each backend."""
    absent = left_out_of_tables(runs)
    _show_table(labels(runs), {op: row for op, row in by_operator(runs).items() if op not in absent})
    if absent:
        _say(Text(absence(absent), "dim"))
    for run in runs:
        _say(run.backend.whose_gradients, Text("  ") + _summary(run))
        if gaps := not_running(run):
            _say(Text(f"  {gaps}", "dim"))


def show_changes(comparison: RunComparison) -> None:
    """Each verdict that changed. Ids that only one of the runs has are counted."""
    _say("", Text(printable(comparison.title), "bold"))
    for change in comparison.changes:
        if style := {"regressed": "bold red", "fixed": "green", "changed": "yellow"}.get(change.kind):
            line = printable(f" {change.id}: {change.before} -> {change.after}")
            _say(Text.assemble((f"  {change.kind:9}", style), line))
    _say(comparison.summary)


def show_baseline(runs: Sequence[Run], refreshed: "Refreshed", path: Path, how_to_run: str) -> None:
    """What `gradcheck init` found and wrote."""
    for run in runs:
        counts = Counter("known" if record.known else record.result.status for record in run.records)
        found = ", ".join(f"{counts[word]} {word}" for word in _STYLES if counts[word]) or "no results"
        _say(run.backend.whose_gradients, f"{found} in {run.seconds:.1f} s.")
    for gone in refreshed.removed:
        _say(f"No longer true, so removed: {', '.join(gone.patterns)} ({gone.why or gone})")
    changes = {
        "added": refreshed.added,
        "changed": refreshed.changed,
        "removed": len(refreshed.removed),
        "kept": refreshed.kept,
    }
    listed = ", ".join(f"{count} {word}" for word, count in changes.items() if count) or "none needed"
    _say(f"Wrote {path}. Expectations: {listed}.")
    if any(run.has_pass for run in runs):
        _say(f"Run it with {how_to_run}")
    else:
        _say(Text("Nothing passed, so a run of it will fail.", "bold red"))


def show_result(result: Result, whose_gradients: str) -> None:
    """The verdict of `gradcheck check`."""
    judged = f": {result.judged:,} gradient elements judged" if result else ""
    lines = filter(None, (result.message, whose_gradients))
    _say(Text(verdict(result), _STYLES[result.status]) + Text(judged), *lines)


def _console() -> Console:
    # A log file has no width, and a table squeezed into the 80 columns assumed for one is hard to search.
    return Console(highlight=False, markup=False, emoji=False, width=None if sys.stdout.isatty() else 200)


def _say(*lines: Text | str) -> None:
    console = _console()
    for line in lines:
        console.print(printable(line) if isinstance(line, str) else line, soft_wrap=True)


def _show_table(headings: Sequence[str], rows: Mapping[str, Sequence[Sequence[Record]]]) -> None:
    table = Table(
        "Operator", *(Column(Text(heading)) for heading in headings), box=box.SIMPLE_HEAD, pad_edge=False
    )
    for op, row in rows.items():
        table.add_row(Text(printable(op)), *(_counts(cell) or Text("-", "dim") for cell in row))
    _console().print(table)


def _show_dtypes(records: Sequence[Record]) -> None:
    dtypes = sorted({record.dtype for record in records})
    rows: dict[str, list[list[Record]]] = defaultdict(lambda: [[] for _ in dtypes])
    for record in records:
        rows[record.op][dtypes.index(record.dtype)].append(record)
    _show_table(dtypes, rows)


def _counts(records: Sequence[Record]) -> Text:
    counts = Counter(map(category, records))
    return Text(", ").join(Text(f"{counts[word]} {word}", _STYLES[word]) for word in _STYLES if counts[word])


def _failure(group: Sequence[Record]) -> Text:
    first, *others = group
    also = f"\nThe same verdict: {', '.join(record.id for record in others)}" if others else ""
    return Text.assemble(
        (printable(first.id), "bold"),
        ": ",
        (verdict(first.result), _STYLES[category(first)]),
        "\n",
        textwrap.indent(printable(details(first) + also), "  "),
    )


def _summary(run: Run) -> Text:
    counts = _counts(run.records) or Text("no results")
    line = counts + (f", {len(run.skipped)} skipped" if run.skipped else "") + f" in {run.seconds:.1f} s. "
    return line + Text(printable(conclusion(run)), "bold green" if run.ok else "bold red")
