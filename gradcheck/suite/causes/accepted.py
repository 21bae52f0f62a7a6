"""Whether a new failure has the cause of one that a config expects, or that ships as known."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from gradcheck.catalog import Case
from gradcheck.result import Result
from gradcheck.suite.causes.conditions import POSES
from gradcheck.suite.causes.reduction import reduce_failure
from gradcheck.suite.causes.symptoms import Symptom
from gradcheck.suite.records import Condition, Record, Trigger
from gradcheck.suite.runner import Suite

SECONDS_EACH = 10.0
"""For measuring one trigger. It takes a fraction of a second unless the backend hangs."""


@dataclass(frozen=True)
class Fault:
    """A failure, and its trigger if that could be measured."""

    result: Result
    trigger: Trigger | None = None

    def explains(self, other: "Fault") -> bool:
        """Whether the other goes wrong in the same way, and needs all that this one needs."""
        symptom = Symptom.of(self.result)
        if symptom and symptom.signature:
            return symptom == Symptom.of(other.result)
        mine, theirs = self.trigger, other.trigger
        if not (mine and theirs) or (self.result.reason == "imprecise") > (
            other.result.reason == "imprecise"
        ):
            return False
        return (mine.operators, mine.reason) == (theirs.operators, theirs.reason) and _needs(mine) <= _needs(
            theirs
        )


def measured(suite: Suite, case: Case, dtype: str, pose: str, result: Result, seed: int) -> Fault:
    """An exception is told by its words, and any other failure by its trigger."""
    if result.reason == "exception":
        return Fault(result)
    found = reduce_failure(
        case, dtype, pose, suite.engine, result, seed=seed, seconds=SECONDS_EACH, thorough=False
    )
    return Fault(found.result, found.trigger) if found else Fault(result)


class Accepted:
    """Expectations name ids, so the causes behind them are measured: an operator's, when it first fails."""

    def __init__(self, suite: Suite) -> None:
        self._suite = suite
        self._faults: dict[str, list[tuple[Record, Fault]]] = {}

    def explaining(self, fault: Fault, operators: Iterable[str]) -> Record | None:
        """An expected failure of one of these operators that has the same cause."""
        for op in operators:
            if op not in self._faults:
                self._faults[op] = list(self._measure(op))
            if found := next((record for record, it in self._faults[op] if it.explains(fault)), None):
                return found
        return None

    def _measure(self, op: str) -> Iterator[tuple[Record, Fault]]:
        """The first listed pose of each case and dtype."""
        suite = self._suite
        for task in suite.tasks:
            listed = (pose for pose, name in zip(task.poses, task.ids, strict=True) if suite.lists(name))
            if task.entry.op == op and isinstance(task.entry, Case) and (pose := next(listed, None)):
                record = suite.examine(task, pose)
                if record.expected and Symptom.of(record.result):
                    yield (
                        record,
                        measured(suite, task.entry, task.dtype, pose, record.result, suite.config.seed),
                    )


def _needs(trigger: Trigger) -> set[Condition]:
    """A choice such as `mode = edge` is a cause of its own, and a number such as `alpha = 2` is not."""
    return {
        it if it.value[:1].isalpha() else Condition(it.words)
        for it in trigger.conditions
        if not it.minor and it != POSES["only"]
    }
