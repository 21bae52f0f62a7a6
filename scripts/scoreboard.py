"""Run the bundled cases on every backend, measure the faults, and write the scoreboard.

    python scripts/scoreboard.py [BACKEND[:MODE] ...] [--redo] [--no-pages]

Reports, reduced cases and reproducers stay in build/scoreboard. Only what that lacks is run, so an
interrupted run goes on where it stopped. GRADCHECK_<NAME>_PYTHON names an engine's own interpreter.
docs/scoreboard.md gives the method.
"""

import argparse
import json
import sys
from collections import Counter
from dataclasses import asdict
from itertools import groupby, islice
from pathlib import Path

from scoring import pages, picture
from scoring.columns import COLUMNS, Column, Score, outcome_of
from scoring.faults import Fault, measure

from gradcheck.catalog import EDITION
from gradcheck.errors import InputError
from gradcheck.graph import write_atomically
from gradcheck.report import json as report
from gradcheck.suite import Run, Suite

ROOT = Path(__file__).parents[1]
SAVE_EVERY = 100
"""Ids. An interrupted run on the slowest compiler loses a few minutes."""


def update(column: Column, folder: Path, redo: bool) -> None:
    """Run what the column's report lacks, and measure its faults."""
    path, faults_path = files_of(column, folder)
    with Suite(column.config()) as suite:
        groups = groupby(suite.tasks, lambda task: task.entry.op)
        tasks = [task for _, group in groups for task in islice(group, column.most)]
        ids = {name: (task, pose) for task in tasks for pose, name in zip(task.poses, task.ids, strict=True)}
        earlier = report.load(path) if path.exists() and not redo else None
        records = (
            {it.id: it for it in earlier.records} if earlier and earlier.backend == suite.backend else {}
        )

        def save() -> Run:
            done = tuple(records[name] for name in ids if name in records)
            run = Run(suite.backend, done, tuple(suite.skipped), 0, EDITION, unfinished=len(ids) - len(done))
            write_atomically(path, report.render(run))
            return run

        try:
            for count, name in enumerate([name for name in ids if name not in records], 1):
                faults_path.unlink(missing_ok=True)
                records[name] = suite.examine(*ids[name])
                if count % SAVE_EVERY == 0:
                    save()
        finally:
            run = save()
        if not faults_path.exists():
            faults = measure(suite, run, folder / column.label)
            write_atomically(faults_path, json.dumps([asdict(fault) for fault in faults], indent=1))
    print(column.label, dict(Counter(map(outcome_of, run.records))), flush=True)


def files_of(column: Column, folder: Path) -> tuple[Path, Path]:
    return folder / f"{column.label}.json", folder / f"{column.label}.faults.json"


def load(column: Column, folder: Path) -> Score:
    path, faults = files_of(column, folder)
    if not faults.exists():
        raise InputError(f"the pages need a finished run of {column.label} in {folder}")
    return Score(column, report.load(path), [Fault(**it) for it in json.loads(faults.read_bytes())])


def write_pages(folder: Path, docs: Path) -> None:
    scores = [load(column, folder) for column in COLUMNS]
    write_atomically(docs / "scoreboard.md", pages.scoreboard(scores))
    write_atomically(docs / "faults.md", pages.faults(scores))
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
    parser.add_argument("--redo", action="store_true", help="discard the earlier reports")
    parser.add_argument("--reports", type=Path, default=ROOT / "build" / "scoreboard", metavar="DIR")
    parser.add_argument("--no-run", action="store_true", help="only write the pages")
    parser.add_argument("--no-pages", action="store_true", help="only update the reports")
    options = parser.parse_args()
    try:
        options.reports.mkdir(parents=True, exist_ok=True)
        for column in [] if options.no_run else chosen(options.backends):
            update(column, options.reports, options.redo)
        if not options.no_pages:
            write_pages(options.reports, ROOT / "docs")
        return 0
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
