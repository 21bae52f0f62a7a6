"""Random cases on a backend until one fails, and then the smallest case that fails in the same way."""

import math
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count

import hypothesis
from hypothesis.configuration import set_hypothesis_home_dir

from gradcheck.backends import Engine
from gradcheck.catalog import Case, case_id
from gradcheck.catalog.strategies import cases
from gradcheck.catalog.values import derive_seed
from gradcheck.errors import InputError
from gradcheck.result import Result
from gradcheck.suite.checks import CaseRunner
from gradcheck.suite.config import DEFAULT_DTYPES, Config
from gradcheck.suite.records import BackendInfo
from gradcheck.suite.selection import LOWERED_OPSET, Task

ROUND = 2000
"""Examples after which Hypothesis starts afresh. It remembers each one, and keeps its first 50 trivial."""

MOST_UNSCORED = 200
"""If this many cases at the start are all beyond what native mode scores, so is the whole selection."""

SHRINK_SECONDS = 60.0
"""A failure that takes milliseconds is minimal well before this. It bounds those that hang or crash."""


@dataclass(frozen=True)
class Example:
    """A case with its verdict. `gradcheck run` gives the same id the same inputs and cotangents."""

    case: Case
    pose: str
    result: Result
    own_fault: bool = False
    """Whether gradcheck itself failed on it."""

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
    """Examples by status, up to the first failure. Those tried while shrinking it are left out."""
    failure: Example | None
    seconds: float
    interrupted: bool = False

    @property
    def ok(self) -> bool:
        return self.failure is None and self.counts.get("pass", 0) > 0


def fuzz(
    config: Config,
    *,
    seconds: float | None = None,
    examples: int | None = None,
    on_example: Callable[[Example], None] = lambda example: None,
) -> Campaign:
    """Fuzz until a limit is reached or a case fails. After Ctrl-C it returns what it has."""
    strategy = cases(*config.ops, dtypes=config.dtypes or DEFAULT_DTYPES, max_opset=config.max_opset)
    with config.open_engine() as engine, _scratch_home():
        if engine.mode == "lowered" and (config.max_opset or LOWERED_OPSET) < LOWERED_OPSET:
            raise InputError(f"lowered mode needs opset {LOWERED_OPSET}, which max_opset rules out")
        search, interrupted = _Search(engine, seconds, examples, on_example), False
        try:
            search.run(strategy, config.seed)
        except KeyboardInterrupt:
            interrupted = True
        taken = round(time.monotonic() - search.started, 2)
        return Campaign(BackendInfo.of(engine), dict(search.counts), search.failure, taken, interrupted)


class _Enough(BaseException):
    """Leaves Hypothesis at once. It would take an `Exception` for a failure."""


class _Failed(Exception):
    pass


class _Search:
    def __init__(
        self,
        engine: Engine,
        seconds: float | None,
        examples: int | None,
        on_example: Callable[[Example], None],
    ) -> None:
        self.started = time.monotonic()
        self.counts: Counter[str] = Counter()
        self.failure: Example | None = None
        self._engine, self._examples, self._on_example = engine, examples, on_example
        self._deadline = self.started + (math.inf if seconds is None else seconds)
        self._unscored = 0
        self._shrunk: dict[str, Example] = {}

    def run(self, strategy: hypothesis.strategies.SearchStrategy[Case], seed: int) -> None:
        settings = hypothesis.settings(
            hypothesis.settings.get_profile("default"),
            max_examples=ROUND,
            database=None,
            deadline=None,
            phases=(hypothesis.Phase.generate, hypothesis.Phase.shrink),
            report_multiple_bugs=False,
            suppress_health_check=list(hypothesis.HealthCheck),
            verbosity=hypothesis.Verbosity.quiet,
        )
        with suppress(_Enough, _Failed):
            for number in count():

                @hypothesis.seed(derive_seed(seed, number))
                @settings
                @hypothesis.given(strategy)
                def attempt(case: Case) -> None:
                    if self._fails(case):
                        raise _Failed

                attempt()
        if self._unscored == MOST_UNSCORED and not self.counts:
            raise InputError("in native mode none of these cases has a gradient that ONNX requires")

    def _fails(self, case: Case) -> bool:
        spent = self.failure is None and self.counts.total() == self._examples
        if spent or time.monotonic() > self._deadline:
            raise _Enough
        if not (poses := case.poses(native=self._engine.mode == "native")):
            self._unscored += 1
            if self._unscored == MOST_UNSCORED and not self.counts:
                raise _Enough
            return False
        if self.failure:
            return self._fails_alike(case, poses[-1], self.failure)
        example = self._examine(case, poses[-1])
        self.counts[example.result.status] += 1
        if example.failed:
            self.failure = self._shrunk[repr(case)] = example
            self._deadline = time.monotonic() + SHRINK_SECONDS
        self._on_example(example)
        return example.failed

    def _fails_alike(self, case: Case, pose: str, first: Example) -> bool:
        """Each case runs once, because Hypothesis gives up on a failure that comes and goes."""
        if (key := repr(case)) not in self._shrunk:
            self._shrunk[key] = self._examine(case, pose)
        example = self._shrunk[key]
        verdicts = {(it.result.status, it.result.reason, it.own_fault) for it in (example, first)}
        if len(verdicts) == 1:
            self.failure = example  # Hypothesis tries only simpler cases, and ends on the simplest.
        return len(verdicts) == 1

    def _examine(self, case: Case, pose: str) -> Example:
        outcome = CaseRunner(self._engine, seed=0).examine(Task(case, case.dtypes[0], (pose,)), pose)
        return Example(case, pose, outcome.result, outcome.own_fault)


@contextmanager
def _scratch_home() -> Iterator[None]:
    """Hypothesis writes caches to `.hypothesis` even without a database."""
    with tempfile.TemporaryDirectory(prefix="gradcheck-") as folder:
        set_hypothesis_home_dir(folder)
        try:
            yield
        finally:
            set_hypothesis_home_dir(None)
