"""The one runner behind the command line and the pytest plugin."""

import os
import sys
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from importlib.machinery import PathFinder

from gradcheck.backends import Engine
from gradcheck.catalog import EDITION, Case, case_id, instantiate
from gradcheck.result import Result
from gradcheck.suite.checks import CaseRunner, Outcome
from gradcheck.suite.config import DEFAULT_REDUCE_SECONDS, Config
from gradcheck.suite.expectations import Expectations
from gradcheck.suite.patterns import literal
from gradcheck.suite.records import BackendInfo, Record, Run
from gradcheck.suite.selection import Selection, Task

TASKS_PER_PROCESS = 40
"""Unless told otherwise, a process is started only for this many tasks: its start-up costs about as much."""


class Suite(AbstractContextManager["Suite"]):
    """A config with its backend open and its ids selected, in its first mode.

    Close it to end the backend's process.
    """

    def __init__(self, config: Config, selection: Selection | None = None) -> None:
        self.config = config
        self.selection = selection or Selection(config)
        self._needs_config = _expose_backend_beside(config) or config.runs_elsewhere
        self._open_engine = partial(config.open_engine, self.selection.imports)
        self._runner: CaseRunner | None = None
        engine = self._ready_runner().engine
        try:
            self.modes = config.modes or engine.default_modes
            """All that the config asks for."""
            if len(self.modes) > 1:  # A command that reruns an id must name the mode.
                self.config = replace(config, mode=engine.mode)
            self.backend = BackendInfo.of(engine)
            self.tasks, self.skipped = self.selection.plan(engine.mode, engine.scope.dtypes)
            self._expectations = Expectations(config, self.backend, self.selection.index)
            if config.cases:
                self._check_cases()
        except BaseException:
            self.close()
            raise

    @property
    def engine(self) -> Engine:
        return self._ready_runner().engine

    @property
    def size(self) -> int:
        return sum(len(task.poses) for task in self.tasks)

    def lists(self, name: str) -> bool:
        """Whether an id is expected, or known, to get a `fail` or an `error`."""
        return self._expectations.lists(name)

    def examine(self, task: Task, pose: str) -> Record:
        """Run one id."""
        return self._record(task, pose, self._ready_runner().examine(task, pose))

    def run(self, jobs: int | None = 1, on_record: Callable[[Record], None] = lambda record: None) -> Run:
        """Run every id; `jobs=None` uses all cores. After Ctrl-C it returns what has finished."""
        started = time.monotonic()
        records = {}
        with suppress(KeyboardInterrupt), closing(self._records(jobs)) as stream:
            for record in stream:
                records[record.id] = record
                on_record(record)
        return replace(
            self.not_run(),
            records=tuple(records[name] for task in self.tasks for name in task.ids if name in records),
            unfinished=self.size - len(records),
            seconds=round(time.monotonic() - started, 2),
        )

    def not_run(self) -> Run:
        """The run that was interrupted before its first id."""
        return Run(
            backend=self.backend,
            records=(),
            skipped=tuple(self.skipped),
            seed=self.config.seed,
            edition=EDITION,
            shard=self.config.shard,
            unfinished=self.size,
        )

    def reduced(
        self,
        run: Run,
        seconds: float = DEFAULT_REDUCE_SECONDS,
        on_progress: Callable[[int, int], None] = lambda done, total: None,
    ) -> Run:
        """The run with the triggers of its unexpected failures, as many as are found in that time."""
        if run.unfinished or not run.unexpected:
            return run
        from gradcheck.suite.causes.search import with_triggers

        return with_triggers(run, self.tasks, lambda: self.engine, self.config, seconds, on_progress)

    def retry(self, run: Run) -> dict[str, Result]:
        """A second result for each failure, to find those that come and go. Hangs get no second wait."""
        again = {
            r.id for r in run.records if r.result.status in ("fail", "error") and r.result.reason != "timeout"
        }
        return {
            name: self.examine(task, pose).result
            for task in self.tasks
            for pose, name in zip(task.poses, task.ids, strict=True)
            if name in again
        }

    def close(self) -> None:
        runner, self._runner = self._runner, None
        if runner:
            runner.engine.close()

    def __exit__(self, *_: object) -> None:
        self.close()

    def _ready_runner(self) -> CaseRunner:
        self._runner = self._runner or CaseRunner(self._open_engine(), self.config.seed)
        return self._runner

    def _records(self, jobs: int | None) -> Generator[Record, None, None]:
        jobs = process_count(jobs, len(self.tasks))
        if jobs <= 1:
            yield from (self.examine(task, pose) for task in self.tasks for pose in task.poses)
            return
        from gradcheck.suite.pool import run_in_pool

        self.close()
        with closing(run_in_pool(self.tasks, self._open_engine, self.config.seed, jobs)) as outcomes:
            yield from (self._record(*finished) for finished in outcomes)

    def _record(self, task: Task, pose: str, outcome: Outcome) -> Record:
        name = case_id(task.case, task.dtype, pose)
        ruling = self._expectations.rule(name, task.case.edition(pose), outcome.result)
        # Without the config file where that works, so that the command can go in a bug report.
        rerun = self.config.command_line(task.dtype, literal(name), with_file=self._needs_config)
        return Record(
            id=name,
            op=task.case.op,
            dtype=task.dtype,
            result=outcome.result,
            expected=ruling.expected,
            known=ruling.known,
            note=ruling.note,
            graph=outcome.graph,
            rerun="" if outcome.result and ruling.expected else rerun,
            why=getattr(task.case, "why", "") if outcome.graph else "",
            stated_cause=ruling.cause if outcome.result.status in ("fail", "error") else "",
            seconds=outcome.seconds,
        )

    def _check_cases(self) -> None:
        """Build a user's cases once before the run, so that a mistake in one is reported as bad input."""
        for task in self.tasks:
            if isinstance(task.case, Case) and task.case.path:
                drawn = instantiate(task.case, task.dtype, avoid_kinks=False)
                if "symbolic" in task.poses:
                    drawn.posed("symbolic")


@contextmanager
def open_suites(config: Config) -> Iterator[list[Suite]]:
    """A suite for each mode. All are opened first, so that a mode that the backend lacks costs no run."""
    with ExitStack() as stack:
        first = stack.enter_context(Suite(config))
        others = [
            stack.enter_context(Suite(replace(config, mode=mode), first.selection))
            for mode in first.modes[1:]
        ]
        yield [first, *others]


def process_count(jobs: int | None, tasks: int) -> int:
    """How many processes to use for this many tasks. `jobs=None` means up to one per core."""
    return min(jobs, tasks) if jobs else min(_cores(), tasks // TASKS_PER_PROCESS)


def _expose_backend_beside(config: Config) -> bool:
    """Make a backend's module that lies beside the config file importable. True if there is one."""
    if config.path is None or config.command:
        return False
    folder = os.path.abspath(config.path.parent)
    package = config.backend.partition(":")[0].partition(".")[0]
    if folder == os.getcwd() or not package.isidentifier() or not PathFinder.find_spec(package, [folder]):
        return False
    if folder not in sys.path:
        sys.path.append(folder)
    return True


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
