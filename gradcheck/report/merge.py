"""Putting the shards of a run together again."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from gradcheck.errors import InputError
from gradcheck.report import json
from gradcheck.suite import Run

MOST_NAMED = 20
"""Missing shards that are named one by one: more than fit on a line say no more than their number."""


def load_runs(paths: Sequence[Path]) -> list[Run]:
    """A run for each mode of a whole report, and for the shards of each version and mode of a backend."""
    groups: dict[object, list[tuple[Path, Run]]] = defaultdict(list)
    for path in paths:
        for run in json.load_modes(path):
            key = run.backend if run.shard else (path.resolve(), run.backend.mode)
            if not run.shard and key in groups:
                raise InputError(f"{path} is given twice")
            groups[key].append((path, run))
    return [_merge(parts) for parts in groups.values()]


def _merge(parts: list[tuple[Path, Run]]) -> Run:
    _check_one_run(parts)
    first = parts[0][1]
    if not first.shard:
        return first
    runs = sorted((run for _, run in parts), key=lambda run: run.shard or ())
    count, present = first.shard[1], {run.shard[0] for run in runs if run.shard}
    absent = [i for i in range(1, min(count, len(present) + MOST_NAMED) + 1) if i not in present]
    more = count - len(present) - len(absent)
    records = (record for run in runs for record in run.records)
    return replace(
        first,
        records=tuple(sorted(records, key=lambda record: record.op.casefold())),
        skipped=tuple(dict.fromkeys(item for run in runs for item in run.skipped)),
        shard=None,
        passed_in_another_mode=any(run.passed_in_another_mode for run in runs),
        unfinished=sum(run.unfinished for run in runs),
        seconds=round(sum(run.seconds for run in runs), 2),
        reduce_seconds=round(sum(run.reduce_seconds for run in runs), 2),
        missing_shards=(*(f"{i}/{count}" for i in absent), *([f"and {more} more"] if more else [])),
    )


def _check_one_run(parts: list[tuple[Path, Run]]) -> None:
    first_path, first = parts[0]
    shards: dict[int, Path] = {}
    ids: dict[str, Path] = {}
    for path, run in parts:
        if twice := [name for name, count in Counter(r.id for r in run.records).items() if count > 1]:
            raise InputError(f"{path} has more than one result for {twice[0]}")
        if not run.shard or not first.shard:
            continue
        index, count = run.shard
        if not 1 <= index <= count:
            raise InputError(f"{path} calls itself shard {index}/{count}, which cannot be")
        settings = {
            "number of shards": (first.shard[1], count),
            "seed": (first.seed, run.seed),
            "suite edition": (first.edition, run.edition),
        }
        for what, (one, other) in settings.items():
            if one != other:
                raise InputError(
                    f"{first_path} and {path} are not shards of one run: the {what} is {one} and {other}"
                )
        if index in shards:
            raise InputError(
                f"shard {index}/{count} is given twice: {shards[index]} and {path}. "
                "To compare two runs, give the older one's reports with --baseline."
            )
        if shared := next((record.id for record in run.records if record.id in ids), None):
            raise InputError(f"{ids[shared]} and {path} are not shards of one run: both have {shared}")
        shards[index] = path
        ids |= {record.id: path for record in run.records}
