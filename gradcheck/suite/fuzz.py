"""Random cases on a backend. Each failure with a new cause is reduced to the smallest case that shows it."""

import math
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count

import hypothesis
from hypothesis.configuration import set_hypothesis_home_dir

from gradcheck.catalog import POSE_KINDS, Case, case_id, derive_seed, operators_in, pose_kind
from gradcheck.catalog.strategies import cases, families
from gradcheck.errors import InputError
from gradcheck.result import Result
from gradcheck.suite.causes.accepted import AcceptedCauses, measured
from gradcheck.suite.causes.faults import Fault
from gradcheck.suite.causes.reduction import Reduction, as_case, reduce_failure
from gradcheck.suite.checks import CaseRunner
from gradcheck.suite.config import DEFAULT_DTYPES, Config
from gradcheck.suite.records import BackendInfo
from gradcheck.suite.runner import Suite
from gradcheck.suite.selection import LOWERED_OPSET, Selection, Task

ROUND = 2000
"""Examples after which Hypothesis starts afresh. It remembers each one, and keeps its first 50 trivial."""

MOST_UNSCORED = 200
"""If this many cases at the start are all beyond what native mode scores, so is the whole selection."""

SHRINK_SECONDS = 60.0
"""A failure that takes milliseconds is minimal well before this. It bounds those that hang or crash."""

_SEED = 0
"""A campaign's seed chooses the cases. Their inputs are drawn with `gradcheck run`'s default one."""


@dataclass(frozen=True)
class Example:
    """A case with its verdict. `gradcheck run` gives the same id the same inputs and cotangents."""

    case: Case
    pose: str
    result: Result
    own_fault: bool = False
    """Whether gradcheck itself failed on it."""
    reduction: Reduction | None = None
    """What made the case this small, if it has been reduced."""

    @property
    def id(self) -> str:
        return case_id(self.case, self.case.dtypes[0], self.pose)

    @property
    def failed(self) -> bool:
        return self.own_fault or self.result.status in ("fail", "error")


@dataclass(frozen=True)
class Campaign:
    backend: BackendInfo
    counts: Mapping[str, int]
    """Examples by status, or as `known` or `expected`. Those tried while reducing a failure are left out."""
    failure: Example | None
    """The first with a new cause."""
    seconds: float
    interrupted: bool = False
    later_failures: tuple[Example, ...] = ()
    """With `keep_going`: one for each further cause."""
    stepped_over: Mapping[str, int] = field(default_factory=dict)
    """How many examples had each known or expected cause."""

    @property
    def failures(self) -> tuple[Example, ...]:
        return (self.failure, *self.later_failures) if self.failure else ()

    @property
    def ok(self) -> bool:
        return self.failure is None and self.counts.get("pass", 0) > 0


def fuzz(
    config: Config,
    *,
    seconds: float | None = None,
    examples: int | None = None,
    on_example: Callable[[Example], None] = lambda example: None,
    keep_going: bool = False,
) -> Campaign:
    """Fuzz until a limit is reached, or a case fails in a new way. After Ctrl-C it returns what it has."""
    strategy = cases(*_operators(config), dtypes=config.dtypes or DEFAULT_DTYPES, max_opset=config.max_opset)
    with Suite(config.unfiltered()) as suite, _scratch_home():
        if suite.backend.mode == "lowered" and (config.max_opset or LOWERED_OPSET) < LOWERED_OPSET:
            raise InputError(f"lowered mode needs opset {LOWERED_OPSET}, which max_opset rules out")
        search = _Search(suite, config.poses or POSE_KINDS, seconds, examples, on_example, keep_going)
        interrupted = False
        try:
            search.run(strategy, config.seed)
        except KeyboardInterrupt:
            interrupted = True
        first, later = next(iter(search.failures), None), search.failures[1:]
        taken = round(time.monotonic() - search.started, 2)
        counts, stepped_over = dict(search.counts), dict(search.stepped_over)
        return Campaign(suite.backend, counts, first, taken, interrupted, tuple(later), stepped_over)


def _operators(config: Config) -> tuple[str, ...]:
    """Those that are named, or else those of which a config's patterns select some case."""
    if config.ops or not (config.include or config.exclude):
        return config.ops
    selected = {task.case.op for task in Selection(config).plan("lowered")[0]}
    found = tuple(op for members in families().values() for op in members if op in selected)
    if not found:
        raise InputError(
            f"the config selects no operator that can be fuzzed, but {', '.join(sorted(selected))}"
        )
    return found


class _Enough(BaseException):
    """Leaves Hypothesis at once. It would take an `Exception` for a failure."""


class _Search:
    def __init__(
        self,
        suite: Suite,
        poses: tuple[str, ...],
        seconds: float | None,
        examples: int | None,
        on_example: Callable[[Example], None],
        keep_going: bool,
    ) -> None:
        self.started = time.monotonic()
        self.counts: Counter[str] = Counter()
        self.stepped_over: Counter[str] = Counter()
        self.failures: list[Example] = []
        self._suite, self._poses, self._examples, self._on_example = suite, poses, examples, on_example
        self._deadline, self._keep_going = self.started + (seconds or math.inf), keep_going
        self._accepted, self._unscored = AcceptedCauses(suite), 0
        self._reported: list[Fault] = []

    def run(self, strategy: hypothesis.strategies.SearchStrategy[Case], seed: int) -> None:
        settings = hypothesis.settings(
            hypothesis.settings.get_profile("default"),
            max_examples=ROUND,
            database=None,
            deadline=None,
            phases=(hypothesis.Phase.generate,),
            suppress_health_check=list(hypothesis.HealthCheck),
            verbosity=hypothesis.Verbosity.quiet,
        )
        with suppress(_Enough):
            for number in count():

                @hypothesis.seed(derive_seed(seed, number))
                @settings
                @hypothesis.given(strategy)
                def attempt(case: Case) -> None:
                    self._try(case)

                attempt()
        if self._unscored == MOST_UNSCORED and not self.counts:
            raise InputError("in native mode none of these cases has a gradient that ONNX requires")

    def _try(self, case: Case) -> None:
        if self.counts.total() == self._examples or time.monotonic() > self._deadline:
            raise _Enough
        engine = self._suite.engine
        if not (poses := case.poses(native=engine.mode != "lowered")):
            self._unscored += 1
            if self._unscored == MOST_UNSCORED and not self.counts:
                raise _Enough
            return
        if pose_kind(pose := poses[-1]) not in self._poses:
            return
        outcome = CaseRunner(engine, _SEED).examine(Task(case, case.dtypes[0], (pose,)), pose)
        example = Example(case, pose, outcome.result, outcome.own_fault)
        self.counts[example.result.status] += 1
        self._on_example(example)
        if example.failed and self._is_new(example):
            self.failures.append(example)  # so that Ctrl-C does not lose it
            self.failures[-1] = example if example.own_fault else self._reduced(example)
            if example.own_fault or not self._keep_going:
                raise _Enough

    def _is_new(self, example: Example) -> bool:
        if example.own_fault:
            return True
        case, result = example.case, example.result
        fault = measured(self._suite, case, case.dtypes[0], example.pose, result, _SEED)
        operators = sorted({case.op, *operators_in(case.graph or "")})
        if record := self._accepted.explaining(fault, operators):
            self.counts -= Counter([result.status])
            self.counts["known" if record.known else "expected"] += 1
            self.stepped_over[f"{record.op}: {record.note}"] += 1
            return False
        if any(known.explains(fault) for known in self._reported):
            return False
        self._reported.append(fault)
        return True

    def _reduced(self, example: Example) -> Example:
        case, engine = example.case, self._suite.engine
        arguments = case, case.dtypes[0], example.pose, engine, example.result
        if not (reduction := reduce_failure(*arguments, seed=_SEED, seconds=SHRINK_SECONDS)):
            return example
        candidate = as_case(reduction, engine)
        return Example(candidate.case, candidate.pose, reduction.result, reduction=reduction)


@contextmanager
def _scratch_home() -> Iterator[None]:
    """Hypothesis writes caches to `.hypothesis` even without a database."""
    with tempfile.TemporaryDirectory(prefix="gradcheck-") as folder:
        set_hypothesis_home_dir(folder)
        try:
            yield
        finally:
            set_hypothesis_home_dir(None)
