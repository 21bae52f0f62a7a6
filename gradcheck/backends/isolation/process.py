"""The caller's handle on one process: exchanges with a deadline, and the story of how it ended.

It needs only pipes and threads, which every system has.
"""

import contextlib
import io
import json
import math
import os
import re
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, cast

from gradcheck.backends.isolation import supervisor
from gradcheck.errors import BackendCrashError, BackendTimeoutError, GarbledError, InputError
from gradcheck.phrases import bounded, bounded_line

MEMORY_VARIABLE = "GRADCHECK_WORKER_MEMORY_MB"
# By default, three workers can run away at once and leave the machine standing.
_MEMORY_SHARE = 4
# A large model is there several times over: as sent, as parsed, as the engine lays it out, and as gradients.
_MODEL_COPIES = 8
# For a system that does not say how much it has. Nothing watches memory there, so it only bounds a message.
_ASSUMED_MEMORY = 2**35
_MB = 2**20
# A message keeps about one screen of the last output.
_TAIL_BYTES, _TAIL_LINES = 2**16, 20
# What a pipe holds on Linux, so that one read empties it.
_PIPE_BYTES = 2**16
# How long a process may take to end by itself once its channel has closed.
_GRACE_SECONDS = 2.0
# How long the supervisor may take to kill it. Freeing many gigabytes takes a few seconds.
_KILL_SECONDS = 30.0
# How often the deadline is looked at. Waking a thread for each call would cost more than most calls do.
_WATCH_SECONDS = 0.1
# The caller writes this into the log, so that what an earlier call has left in the pipe can be told apart.
_NEW_CALL = b"\0new call\0"
# Larger statuses are Windows' codes for exceptions, which are known by their hexadecimal form.
_LARGEST_STATUS = 255
# Where Python's faulthandler is on, its dump would push the cause off that screen. Three frames stay.
_FAULTHANDLER = re.compile(r"(Current thread .*\n(?:  File .*\n){0,3})(?:  .*\n)*|Extension modules: .*")
_RUST_FRAMES = re.compile(r"stack backtrace:\n(?: +.*\n)*")  # as would the frames after a Rust panic
_CONTROL = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f]")


@dataclass(frozen=True)
class Launch:
    """How to start a process. It is fixed at the first start, so that every restart is alike."""

    noun: str
    """What messages call it."""
    arguments: tuple[str, ...]
    directory: str
    environment: dict[str, str]
    memory: int

    @classmethod
    def now(cls, noun: str, arguments: Sequence[str], directory: str) -> "Launch":
        """With the present environment and memory limit."""
        return cls(noun, tuple(arguments), directory, dict(os.environ), memory_limit())


class Process:
    """A running process, which is asked on its standard input and answers on its standard output."""

    def __init__(self, launch: Launch) -> None:
        self._launch, self._owner = launch, os.getpid()
        self._supervised = hasattr(os, "killpg")
        self._scratch = tempfile.mkdtemp(prefix="gradcheck-")
        self._tail, self._deadline, self._expired = b"", math.inf, False
        self._ended = threading.Event()
        watching = [supervisor.__file__, str(self._owner), str(launch.memory), self._scratch]
        log, self._log = os.pipe()
        try:
            self._child = subprocess.Popen(
                [*([sys.executable, "-I", "-S", *watching] if self._supervised else []), *launch.arguments],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                cwd=launch.directory,
                env=launch.environment | {"GRADCHECK_SCRATCH": self._scratch},
                # Ctrl-C is for the caller, who then ends the process in good order.
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
        except OSError as error:
            os.close(log)
            os.close(self._log)
            os.rmdir(self._scratch)
            raise BackendCrashError(f"cannot start {launch.arguments[0]}: {error}") from error
        self._input = cast(IO[bytes], self._child.stdin)
        self.output = io.BufferedReader(cast(io.FileIO, self._child.stdout), _PIPE_BYTES)
        """Whoever reads it closes it: closing would wait for a read that is under way."""
        self._reader = threading.Thread(target=self._keep_tail, args=(log,), daemon=True)
        self._reader.start()
        threading.Thread(target=self._keep_deadline, daemon=True).start()

    @property
    def alive(self) -> bool:
        if self._ended.is_set() or os.getpid() != self._owner or self._child.poll() is not None:
            return False
        if not self._supervised:
            return True
        events = select.poll()  # A pipe that has lost its reader says so before the supervisor has ended.
        events.register(self._input, 0)
        return not events.poll(0)

    @contextlib.contextmanager
    def exchange(self, timeout: float | None) -> Iterator[None]:
        """Around the writing of a request and the reading of its answer. A failed one ends the process."""
        if self._tail.rpartition(_NEW_CALL)[2]:
            os.write(self._log, _NEW_CALL)
        self._deadline = time.monotonic() + (timeout or math.inf)
        try:
            yield
        except (EOFError, OSError, GarbledError) as error:
            if not self._expired and not isinstance(error, GarbledError):
                self._deadline = math.inf
                self._wait(_GRACE_SECONDS)
            self.kill()
            fate, output = self._last_words()
            if self._expired:
                raise BackendTimeoutError(f"no answer within {timeout:g} s{output}") from None
            deed = f"sent {bounded(str(error))}" if isinstance(error, GarbledError) else fate
            raise BackendCrashError(f"the {self._launch.noun} {deed}{output}") from None
        except BaseException:  # Ctrl-C, or a test's time limit: the answer is still to come.
            self.kill()
            raise
        finally:
            self._deadline = math.inf

    def write(self, data: bytes | bytearray | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[self._input.write(rest) :]

    def interrupt(self) -> None:
        """End the process, and with it a call that another thread is waiting on."""
        if os.getpid() != self._owner or self._child.poll() is not None:
            return
        if sys.platform == "win32":  # A virtual environment's python.exe only starts the real one.
            subprocess.run(["taskkill", "/F", "/T", "/PID", str(self._child.pid)], capture_output=True)
        self._child.terminate() if self._supervised else self._child.kill()

    def close(self) -> None:
        """Let it run its exit handlers, briefly."""
        try:
            if self.alive:
                self._input.close()
                self._wait(_GRACE_SECONDS)
        finally:
            self.kill()

    def kill(self) -> None:
        if self._ended.is_set() or os.getpid() != self._owner:  # a forked copy leaves it to the original
            return
        self._ended.set()
        self._was_running = self._child.poll() is None
        self.interrupt()
        if not self._wait(_KILL_SECONDS):
            self._child.kill()
            self._child.wait()
        self._input.close()
        os.close(self._log)
        self._reader.join(_GRACE_SECONDS)
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _wait(self, seconds: float) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(seconds)
        return self._child.returncode is not None

    def _keep_tail(self, log: int) -> None:
        with open(log, "rb", buffering=0) as pipe:
            while more := pipe.read(_PIPE_BYTES):
                self._tail = (self._tail + more)[-_TAIL_BYTES:]

    def _keep_deadline(self) -> None:
        while not self._ended.wait(_WATCH_SECONDS):
            if time.monotonic() > self._deadline:
                self._expired = True
                self.interrupt()
                return

    def _last_words(self) -> tuple[str, str]:
        """How it ended, and what it wrote to its log during the last call."""
        log, _, report = self._tail.rpartition(_NEW_CALL)[2].partition(supervisor.REPORT)
        ending = {} if self._was_running else {"code": self._child.returncode}
        with contextlib.suppress(ValueError):
            ending = json.loads(report)
        text = _RUST_FRAMES.sub("", _FAULTHANDLER.sub(r"\1", log.decode(errors="replace")))
        lines = (_CONTROL.sub("", line).rstrip() for line in text.splitlines())
        kept = [bounded_line(line) for line in lines if line][-_TAIL_LINES:]
        output = "".join([". Its last output:", *(f"\n  {line}" for line in kept)]) if kept else ""
        return self._fate(ending), output

    def _fate(self, ending: dict[str, int]) -> str:
        if "memory" in ending:
            limit = self._launch.memory // _MB
            return f"was killed for using more than {limit} MB of memory (see {MEMORY_VARIABLE})"
        if (code := ending.get("code")) is None:
            return "closed its channel and was killed"
        if code >= 0:
            return f"exited with status {code if code <= _LARGEST_STATUS else hex(code)}"
        name = signal.Signals(-code).name if -code in list(signal.Signals) else f"signal {-code}"
        return f"died of {name} ({signal.strsignal(-code)})"


_ahead: list[tuple[Launch, Process]] = []


@contextlib.contextmanager
def started_ahead(launch: Launch) -> Iterator[None]:
    """Start a process now, for the next `start` in this block. It ends with the block if that takes none."""
    with contextlib.suppress(BackendCrashError):  # `start` will say why.
        _ahead.append((launch, Process(launch)))
    try:
        yield
    finally:
        while _ahead:
            _ahead.pop()[1].kill()


def start(launch: Launch) -> Process:
    """A new process, or the one that was started ahead in just this way."""
    if _ahead:
        its_launch, process = _ahead.pop()
        if its_launch == launch:
            return process
        process.kill()
    return Process(launch)


def memory_limit(model_bytes: int = 0) -> int:
    """How many bytes a worker and its children may keep in memory, for a model of the given size."""
    if setting := os.environ.get(MEMORY_VARIABLE):
        if not setting.isdecimal() or not int(setting):
            raise InputError(f"{MEMORY_VARIABLE} must be a positive number of megabytes, not {setting!r}")
        return int(setting) * _MB
    total = _ASSUMED_MEMORY
    if hasattr(os, "sysconf"):
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for container in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            total = min(total, int(Path(container).read_text()))
    return min(total, max(total // _MEMORY_SHARE, _MODEL_COPIES * model_bytes))
