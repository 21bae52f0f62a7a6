"""Whether a new failure has the cause of one that a config expects, or that ships as known."""

from collections.abc import Iterable, Iterator

from gradcheck.catalog import Case
from gradcheck.result import Result
from gradcheck.suite.causes.faults import Fault
from gradcheck.suite.causes.reduction import reduce_failure
from gradcheck.suite.causes.symptoms import Symptom
from gradcheck.suite.records import Record
from gradcheck.suite.runner import Suite

SECONDS_EACH = 10.0
"""For measuring one trigger. It takes a fraction of a second unless the backend hangs."""


def measured(suite: Suite, case: Case, dtype: str, pose: str, result: Result, seed: int) -> Fault:
    """An exception is told by its words, and any other failure by its trigger."""
    if result.reason == "exception":
        return Fault(result)
    found = reduce_failure(
        case, dtype, pose, suite.engine, result, seed=seed, seconds=SECONDS_EACH, thorough=False
    )
    return Fault(found.result, found.trigger) if found else Fault(result)


class AcceptedCauses:
    """Expectations name ids, so the causes behind them are measured: an operator's, when it first fails."""

    def __init__(self, suite: Suite) -> None:
        self._suite = suite
        self._faults: dict[str, list[tuple[Record, Fault]]] = {}

    def explaining(self, fault: Fault, operators: Iterable[str]) -> Record | None:
        """An expected failure of one of these operators that has the same cause."""
        for op in operators:
            if op not in self._faults:
                self._faults[op] = list(self._measure(op))
            for record, accepted in self._faults[op]:
                # An accepted loss of digits excuses no plain error.
                is_worse = accepted.result.reason == "imprecise" != fault.result.reason
                if accepted.explains(fault) and not is_worse:
                    return record
        return None

    def _measure(self, op: str) -> Iterator[tuple[Record, Fault]]:
        """The first listed pose of each case and dtype."""
        suite = self._suite
        for task in suite.tasks:
            listed = (pose for pose, name in zip(task.poses, task.ids, strict=True) if suite.lists(name))
            if task.case.op == op and isinstance(task.case, Case) and (pose := next(listed, None)):
                record = suite.examine(task, pose)
                if record.expected and Symptom.of(record.result):
                    yield (
                        record,
                        measured(suite, task.case, task.dtype, pose, record.result, suite.config.seed),
                    )
