"""Running tasks in several processes, each with an engine of its own.

The standard pools hang or give up when a process dies, and cannot close an engine when they stop one.
"""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from typing import cast

from gradcheck.backends import Engine
from gradcheck.errors import InputError
from gradcheck.garbage import collecting_rarely
from gradcheck.suite.checks import CaseRunner, Outcome, own_fault
from gradcheck.suite.selection import Task

STOP_SECONDS = 5.0
"""How long a process gets to close its engine before it is killed. Closing takes milliseconds."""


def run_in_pool(
    tasks: Sequence[Task], open_engine: Callable[[], Engine], seed: int, jobs: int
) -> Generator[tuple[Task, str, Outcome], None, None]:
    """Each task, pose and outcome, as they finish. Closing the iterator ends every process."""
    waiting = deque(tasks)
    workers: dict[Connection, _Worker] = {}
    try:
        while waiting or any(worker.poses for worker in workers.values()):
            while waiting and len(workers) < jobs:
                with _inheriting_no_interrupts():
                    worker = _Worker(open_engine, seed)
                    workers[worker.connection] = worker
            for worker in workers.values():
                if waiting and not worker.poses:
                    worker.assign(waiting.popleft())
            busy = [worker.connection for worker in workers.values() if worker.poses]
            for ready in cast(list[Connection], wait(busy)):
                worker = workers[ready]
                task, pose = worker.task, worker.poses.popleft()
                try:
                    answer = ready.recv()
                except (EOFError, OSError):
                    answer = workers.pop(ready).post_mortem()
                    if worker.poses:
                        waiting.appendleft(Task(task.case, task.dtype, tuple(worker.poses)))
                if isinstance(answer, InputError):
                    raise answer
                yield task, pose, answer
    finally:
        for worker in workers.values():
            worker.ask_to_stop()
        for worker in workers.values():
            worker.join()


class _Worker:
    task: Task

    def __init__(self, open_engine: Callable[[], Engine], seed: int) -> None:
        # Forking a process that has started BLAS or a progress bar's thread can deadlock.
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self.poses: deque[str] = deque()
        self._process = context.Process(target=_serve, args=(theirs, open_engine, seed), daemon=True)
        self._process.start()
        theirs.close()

    def assign(self, task: Task) -> None:
        self.task, self.poses = task, deque(task.poses)
        with suppress(OSError):  # if it has died, the next read says so
            self.connection.send(task)

    def ask_to_stop(self) -> None:
        self.connection.close()
        if self.poses:
            self._process.terminate()

    def join(self) -> None:
        self._process.join(STOP_SECONDS)
        self._process.kill()
        self._process.join()

    def post_mortem(self) -> Outcome:
        self.connection.close()
        self.join()
        message = (
            f"gradcheck's own process ended with status {self._process.exitcode} on this case. "
            "If memory ran out, try fewer --jobs."
        )
        return own_fault(message)


def _serve(connection: Connection, open_engine: Callable[[], Engine], seed: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    threading.Thread(target=_follow_parent, daemon=True).start()
    gc.freeze()
    with collecting_rarely(), suppress(EOFError, OSError):
        try:
            engine = open_engine()
        except InputError as error:
            connection.send(InputError(str(error)))
            return
        with engine:
            runner = CaseRunner(engine, seed)
            while True:
                for outcome in runner.run(connection.recv()):
                    connection.send(outcome)


def _follow_parent() -> None:
    """Stop when the parent is killed, even in the middle of a backend's hang."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)


@contextmanager
def _inheriting_no_interrupts() -> Iterator[None]:
    """A process started inside ignores Ctrl-C from its first instruction, so only the parent reacts to it."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
