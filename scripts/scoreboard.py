"""Run the bundled cases on every backend, cross-check the failures, and write the scoreboard.

    python scripts/scoreboard.py [BACKEND[:MODE] ...] [--redo GLOB]... [--redo-failures] [--no-pages]

Reports stay in build/scoreboard, and only ids that they lack are run, so an interrupted run goes on
where it stopped. Engines in other interpreters are named by GRADCHECK_<NAME>_PYTHON.
docs/scoreboard.md gives the method.
"""

import argparse
import json
import sys
from collections import Counter
from dataclasses import replace
from itertools import groupby, islice
from pathlib import Path

from scoring import pages, picture
from scoring.columns import COLUMNS, Column, Score, failed
from scoring.cross_check import cross_check

from gradcheck.catalog import EDITION
from gradcheck.errors import InputError
from gradcheck.graph import write_atomically
from gradcheck.report import json as report
from gradcheck.suite import Record, Run, Suite
from gradcheck.suite.patterns import matches

ROOT = Path(__file__).parents[1]
SAVE_EVERY = 100
"""Ids. An interrupted run on the slowest compiler loses under a minute."""
CHECK_AT_ONCE = 50
"""Failures. Each batch costs a few seconds of starting engines."""


def update(column: Column, folder: Path, redo: list[str], redo_failures: bool) -> None:
    """Run what the column's report lacks or is to be redone, and cross-check each new failure."""
    path, checks_path = folder / f"{column.label}.json", folder / f"{column.label}.checks.json"
    with Suite(column.config()) as suite:
        groups = groupby(suite.tasks, lambda task: task.entry.op)
        tasks = [task for _, group in groups for task in islice(group, column.most)]
        ids = {name: (task, pose) for task in tasks for pose, name in zip(task.poses, task.ids, strict=True)}
        score = load(column, folder)
        if score and score.run.backend != suite.backend:
            score = None
        records = {
            record.id: record
            for record in (score.run.records if score else ())
            if record.id in ids
            and not (redo_failures and (failed(record) or record.result.status == "inconclusive"))
            and not any(matches(pattern, record.id) for pattern in redo)
        }
        checks = {name: check for name, check in (score.checks if score else {}).items() if name in records}

        def save() -> None:
            done = tuple(records[name] for name in ids if name in records)
            run = Run(suite.backend, done, tuple(suite.skipped), 0, EDITION, unfinished=len(ids) - len(done))
            write_atomically(checks_path, json.dumps(checks, indent=0))
            write_atomically(path, report.render(run))

        try:
            for count, name in enumerate([name for name in ids if name not in records], 1):
                records[name] = portable(suite.examine(*ids[name]), column)
                if count % SAVE_EVERY == 0:
                    save()
        finally:
            save()
    new = [(record, *ids[name]) for name, record in records.items() if failed(record) and name not in checks]
    for start in range(0, len(new), CHECK_AT_ONCE):
        checks |= cross_check(column, new[start : start + CHECK_AT_ONCE])
        save()
    statuses = Counter(record.result.status for record in records.values())
    print(column.label, dict(statuses), "cross-check:", dict(Counter(checks.values())), flush=True)


def portable(record: Record, column: Column) -> Record:
    return replace(record, rerun=record.rerun and column.rerun(record.id))


def load(column: Column, folder: Path) -> Score | None:
    path, checks = folder / f"{column.label}.json", folder / f"{column.label}.checks.json"
    if not path.exists():
        return None
    return Score(column, report.load(path), json.loads(checks.read_text()) if checks.exists() else {})


def write_pages(folder: Path, docs: Path) -> int:
    """Returns how many results nobody has examined."""
    scores = [score for column in COLUMNS if (score := load(column, folder))]
    if partial := [
        c.label for c in COLUMNS if not any(s.column is c and not s.run.unfinished for s in scores)
    ]:
        raise InputError(f"the pages need a finished report for {', '.join(partial)} in {folder}")
    write_atomically(docs / "scoreboard.md", pages.scoreboard(scores))
    write_atomically(docs / "faults.md", pages.faults(scores))
    write_atomically(docs / "scoreboard.svg", picture.render(scores))
    unexamined = [(score.column.label, record.id) for score in scores for record in score.unexamined]
    for label, name in unexamined:
        print(f"not in scripts/scoring/faults.toml: {label} {name}")
    return len(unexamined)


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
    parser.add_argument("--redo", action="append", default=[], metavar="GLOB", help="run these ids again")
    parser.add_argument("--redo-failures", action="store_true", help="run fail, error and inconclusive again")
    parser.add_argument("--reports", type=Path, default=ROOT / "build" / "scoreboard", metavar="DIR")
    parser.add_argument("--no-run", action="store_true", help="only write the pages")
    parser.add_argument("--no-pages", action="store_true", help="only update the reports")
    options = parser.parse_args()
    try:
        options.reports.mkdir(parents=True, exist_ok=True)
        for column in [] if options.no_run else chosen(options.backends):
            update(column, options.reports, options.redo, options.redo_failures)
        return 0 if options.no_pages else min(1, write_pages(options.reports, ROOT / "docs"))
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
