"""Measuring the triggers of a run's failures, within a time budget."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from gradcheck.backends import Engine
from gradcheck.catalog import pose_kind
from gradcheck.suite.causes.grouping import plainness
from gradcheck.suite.causes.reduction import reduce_failure
from gradcheck.suite.causes.requirements import FED, POSES, WIRINGS, Kind, Trigger
from gradcheck.suite.causes.symptoms import HARMS, Symptom, kind_of
from gradcheck.suite.config import Config
from gradcheck.suite.records import Record, Run
from gradcheck.suite.selection import Task

LARGEST_SHARE = 1 / 3
"""Of the budget, for one failure, so that a slow one leaves time for others."""

WIDESPREAD = 3
"""Once this many operators have the same requirements, those are tried first on every other operator."""


def with_triggers(
    run: Run,
    tasks: Sequence[Task],
    engine: Callable[[], Engine],
    config: Config,
    seconds: float,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> Run:
    """The run with a trigger on each unexpected failure that there was time for, or before Ctrl-C."""
    places = {name: (task, pose) for task in tasks for pose, name in zip(task.poses, task.ids, strict=True)}
    # Each candidate that hangs waits for the whole timeout.
    patient = config.timeout < seconds * LARGEST_SHARE
    failures = [
        record
        for record in run.unexpected
        if Symptom.of(record.result) and (patient or record.result.reason != "timeout")
    ]
    if not failures or not seconds:
        return run
    search = _Search(run, engine(), seconds)
    with suppress(KeyboardInterrupt):
        for done, record in enumerate(_by_urgency(failures)):
            on_progress(done, len(failures))
            search.examine(record, *places[record.id])
    records = tuple(replace(record, trigger=search.triggers.get(record.id)) for record in run.records)
    return replace(run, records=records, reduce_seconds=round(time.monotonic() - search.started, 2))


def _by_urgency(failures: Sequence[Record]) -> list[Record]:
    """One for each exception and each operator's symptom in turn, silent ones first."""
    turns: Counter[object] = Counter()
    rank = {}
    for record in sorted(
        failures, key=lambda failure: (plainness(failure), failure.result.judged + failure.result.unjudged)
    ):
        kind, symptom = kind_of(record.result), Symptom.of(record.result)
        subject = WIRINGS.get(record.id.split("/")[1], record.op)
        key = symptom if kind == "exception" else (symptom, subject)
        rank[record.id] = kind == "exception" and turns[key] > 0, turns[key], HARMS.index(kind)
        turns[key] += 1
    return sorted(failures, key=lambda record: rank[record.id])


class _Search:
    def __init__(self, run: Run, engine: Engine, seconds: float) -> None:
        self.started = time.monotonic()
        self.triggers: dict[str, Trigger] = {}
        self._engine, self._seed, self._seconds = engine, run.seed, seconds
        self._passing = {record.op for record in run.records if record.result}
        self._by_case: dict[object, list[Trigger]] = defaultdict(list)
        self._by_symptom: dict[object, list[Trigger]] = defaultdict(list)

    def examine(self, record: Record, task: Task, pose: str) -> None:
        result, case = record.result, task.case
        symptom = Symptom.of(result)
        siblings = self._by_case[case.op, case.name, symptom]
        if inherited := next((sibling for sibling in siblings if _applies(sibling, task.dtype, pose)), None):
            self.triggers[record.id] = inherited
            return
        left = min(self.started + self._seconds - time.monotonic(), self._seconds * LARGEST_SHARE)
        if left <= 0:
            return
        found = self._by_symptom[symptom]
        try:
            reduction = reduce_failure(
                *(case, task.dtype, pose, self._engine, result),
                seed=self._seed,
                seconds=left,
                thorough=False,
                known=self._worth_trying(found),
            )
        except Exception:  # The verdicts stand without it. `gradcheck reduce` shows what went wrong.
            return
        if reduction and reduction.finished:
            self.triggers[record.id] = reduction.trigger
            siblings.append(reduction.trigger)
            found.append(reduction.trigger)

    def _worth_trying(self, found: Sequence[Trigger]) -> list[Trigger]:
        """A trigger without requirements explains every failure of its operator only if none of it passes."""
        sure = {
            (trigger.operators, frozenset(trigger.needs)): trigger
            for trigger in found
            if trigger.needs or (trigger.operators and self._passing.isdisjoint(trigger.operators))
        }
        spread = Counter(needs for _, needs in sure)
        general = {needs: replace(trigger, operators=()) for (_, needs), trigger in sure.items() if needs}
        widespread = [trigger for needs, trigger in general.items() if spread[needs] >= WIDESPREAD]
        return sorted([*sure.values(), *widespread], key=lambda trigger: len(trigger.needs))


def _applies(trigger: Trigger, dtype: str, pose: str) -> bool:
    """Whether another dtype and pose of a case still meet its trigger."""
    absent = [requirement for kind, requirement in POSES.items() if kind != pose_kind(pose)]
    absent += [FED] if pose == "weights" else []
    return not any(
        requirement in absent or (requirement.kind is Kind.DTYPE and requirement.value != dtype)
        for requirement in trigger.conditions
    )
