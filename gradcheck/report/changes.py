"""What changed between two runs."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from gradcheck.errors import InputError
from gradcheck.report.summary import labels
from gradcheck.report.text import verdict
from gradcheck.result import Result
from gradcheck.suite import Run

KINDS = ("regressed", "fixed", "changed", "added", "removed")


@dataclass(frozen=True)
class Change:
    id: str
    kind: str
    before: str
    after: str


@dataclass(frozen=True)
class RunComparison:
    before: Run
    after: Run
    changes: tuple[Change, ...]
    """In the order of `KINDS`."""

    @property
    def title(self) -> str:
        return "Changes from {} to {}".format(*labels([self.before, self.after]))

    @property
    def summary(self) -> str:
        counts = Counter(change.kind for change in self.changes)
        listed = ", ".join(f"{counts[kind]:,} {kind}" for kind in KINDS if counts[kind])
        return f"{listed or 'No verdict changed'}."

    @property
    def regressed(self) -> bool:
        return any(change.kind == "regressed" for change in self.changes)


def compare(before: Run, after: Run) -> RunComparison:
    """Verdicts are compared, not messages or expectations."""
    old, new = ({record.id: record.result for record in run.records} for run in (before, after))
    changes = []
    for name in old | new:
        was, now = (verdict(results[name]) if name in results else "not run" for results in (old, new))
        if was != now:
            changes.append(Change(name, _kind(old.get(name), new.get(name)), was, now))
    return RunComparison(before, after, tuple(sorted(changes, key=lambda change: KINDS.index(change.kind))))


def comparisons(runs: Sequence[Run], baselines: Sequence[Run] = ()) -> list[RunComparison]:
    """Each run against its backend's baseline. Without baselines, against that backend's previous run."""
    if len(runs) == len(baselines) == 1:
        return [compare(baselines[0], runs[0])]
    earlier = {(run.backend.name, run.backend.mode): run for run in baselines}
    if len(earlier) < len(baselines):
        raise InputError("there is more than one baseline for the same backend and mode")
    found = []
    for run in runs:
        key = run.backend.name, run.backend.mode
        if key in earlier:
            found.append(compare(earlier[key], run))
        if not baselines:
            earlier[key] = run
    if baselines and not found:
        raise InputError("no baseline is of the same backend and mode as a report")
    return found


def _kind(before: Result | None, after: Result | None) -> str:
    if before is None or after is None:
        return "added" if before is None else "removed"
    return "regressed" if before else "fixed" if after else "changed"
