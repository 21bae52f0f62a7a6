"""Run the bundled cases on every backend, measure the faults, and write the scoreboard.

    python scripts/scoreboard.py [BACKEND[:MODE] ...] [--redo | --published | --no-run] [--no-pages]

Reports, reduced cases and reproducers stay in build/scoreboard. Only what that lacks is run, so an
interrupted run goes on where it stopped. GRADCHECK_<NAME>_PYTHON names an engine's own interpreter.
docs/scoreboard.md and docs/faults.md give the method.
"""

import argparse
import sys
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from itertools import groupby, islice
from pathlib import Path

from scoring import fault_pages, pages, picture
from scoring.columns import COLUMNS, ROOT, Column, Score, outcome_of
from scoring.faults import measure, refusals_in
from scoring.findings import Findings

from gradcheck.catalog import EDITION
from gradcheck.errors import InputError
from gradcheck.graph import write_atomically
from gradcheck.report import json as report
from gradcheck.suite import Record, Run, Suite
from gradcheck.suite.patterns import literal

SAVE_EVERY = 100
"""Ids. An interrupted run on the slowest compiler loses a few minutes."""


def update(column: Column, folder: Path, docs: Path, redo: bool) -> None:
    """Run what the column's report lacks, and measure its faults."""
    path, measured = folder / f"{column.label}.json", folder / f"{column.label}.measured"
    with Suite(column.config()) as suite:
        groups = groupby(suite.tasks, lambda task: task.case.op)
        tasks = [task for _, group in groups for task in islice(group, column.most)]
        ids = {name: (task, pose) for task in tasks for pose, name in zip(task.poses, task.ids, strict=True)}
        earlier = report.load(path) if path.exists() and not redo else None
        is_current = earlier and earlier.backend == suite.backend
        records = {record.id: record for record in earlier.records} if is_current else {}

        def save() -> Run:
            done = tuple(records[name] for name in ids if name in records)
            run = Run(suite.backend, done, tuple(suite.skipped), 0, EDITION, unfinished=len(ids) - len(done))
            write_atomically(path, report.render(run))
            return run

        try:
            for count, name in enumerate([name for name in ids if name not in records], 1):
                measured.unlink(missing_ok=True)
                records[name] = suite.examine(*ids[name])
                if count % SAVE_EVERY == 0:
                    save()
        finally:
            run = save()
    print(column.label, dict(Counter(map(outcome_of, run.records))), flush=True)
    if not measured.exists():
        findings = findings_of(column, list(ids), run.records, folder)
        replace(findings, scope="quick", refusals=refusals_in(run.records)).save(findings_file(column, docs))
        measured.touch()


def remeasure(column: Column, folder: Path, docs: Path) -> None:
    """Run the ids of the column's published entries, and keep what still holds."""
    path = findings_file(column, docs)
    published = Findings.load(path).entries if path.exists() else []
    findings = findings_of(column, [name for entry in published for name in entry.ids], [], folder)
    findings.save(path)
    (folder / f"{column.label}.measured").unlink(missing_ok=True)
    shown = sum(not entry.doubt for entry in findings.entries)
    print(f"{column.label}: {shown} entries, from {len(published)} groups", flush=True)


def findings_of(column: Column, ids: list[str], done: Iterable[Record], folder: Path) -> Findings:
    """Of some ids and the column's extra ones. Those that are `done` are not run again."""
    records = {record.id: record for record in done}
    # With no pattern at all, every id would be selected.
    include = (*map(literal, ids), *column.extra)
    with Suite(replace(column.config().unfiltered(), include=include)) as suite:
        if include:
            for task in suite.tasks:
                for pose, name in zip(task.poses, task.ids, strict=True):
                    if name not in records:
                        records[name] = suite.examine(task, pose)
        entries = measure(column, suite, list(records.values()), folder / column.label)
        extra = len(records.keys() - set(ids))
        return Findings(suite.backend.version, "published", len(records) - extra, extra, entries)


def findings_file(column: Column, docs: Path) -> Path:
    return docs / "faults" / "data" / f"{column.label}.json"


def write_pages(folder: Path, docs: Path) -> None:
    findings = {column: Findings.load(findings_file(column, docs)) for column in COLUMNS}
    for name, text in fault_pages.render(findings).items():
        write_atomically(docs / name, text)
    reports = {column: folder / f"{column.label}.json" for column in COLUMNS}
    runs = {column: report.load(path) for column, path in reports.items() if path.exists()}
    if lacking := [column.label for column in COLUMNS if column not in runs or runs[column].unfinished]:
        print(f"The scoreboard stays as it is. It needs a finished run of {', '.join(lacking)}.")
        return
    scores = [Score(column, run) for column, run in runs.items()]
    write_atomically(docs / "scoreboard.md", pages.scoreboard(scores))
    write_atomically(docs / "scoreboard.svg", picture.render(scores))


def chosen(words: list[str]) -> list[Column]:
    for word in words:
        if not any(word in (c.backend, f"{c.backend}:{c.mode}") for c in COLUMNS):
            raise InputError(
                f"no column {word!r}: choose from {', '.join(f'{c.backend}:{c.mode}' for c in COLUMNS)}"
            )
    return [c for c in COLUMNS if not words or {c.backend, f"{c.backend}:{c.mode}"}.intersection(words)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("backends", nargs="*", metavar="BACKEND[:MODE]", help="default: all")
    extent = parser.add_mutually_exclusive_group()
    extent.add_argument("--redo", action="store_true", help="discard the earlier reports")
    extent.add_argument("--published", action="store_true", help="only measure the published faults again")
    extent.add_argument("--no-run", action="store_true", help="only write the pages")
    parser.add_argument("--reports", type=Path, default=ROOT / "build" / "scoreboard", metavar="DIR")
    parser.add_argument("--no-pages", action="store_true", help="only update the reports and the findings")
    options, docs = parser.parse_args(), ROOT / "docs"
    try:
        options.reports.mkdir(parents=True, exist_ok=True)
        if not options.no_run:
            for column in chosen(options.backends):
                if not options.published:
                    update(column, options.reports, docs, options.redo)
                elif options.backends or column.is_at_hand:
                    remeasure(column, options.reports, docs)
                else:
                    print(f"{column.label} keeps its entries, since {column.variable} is not set.")
        if not options.no_pages:
            write_pages(options.reports, docs)
        return 0
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
