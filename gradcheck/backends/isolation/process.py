"""The caller's handle on one worker: messages with a deadline, and the story of how it ended."""

import contextlib
import json
import os
import re
import select
import signal
import socket
import subprocess
import time
import weakref
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from gradcheck.backends.isolation import wire
from gradcheck.errors import BackendCrashError, BackendTimeoutError, InputError

MEMORY_VARIABLE = "GRADCHECK_WORKER_MEMORY_MB"
# By default, three workers can run away at once and leave the machine standing.
_MEMORY_SHARE = 4
# A large model is there several times over: as sent, as parsed, as the engine lays it out, and as gradients.
_MODEL_COPIES = 8
_MB = 2**20
# A message keeps about one screen of the worker's last output.
_TAIL_BYTES, _TAIL_LINES, _TAIL_COLUMNS = 2**16, 20, 300
# What a pipe holds on Linux, so that one read empties it.
_PIPE_BYTES = 2**16
# How long a worker may take to end by itself once its channel has closed.
_GRACE_SECONDS = 2.0
# How long the supervisor may take to kill it. Freeing many gigabytes takes a few seconds.
_KILL_SECONDS = 30.0
# poll() takes a C int of milliseconds, so longer waits are made in pieces.
_LONGEST_POLL_SECONDS = 3600.0
# Where Python's faulthandler is on, its dump would push the cause off that screen. Three frames stay.
_FAULTHANDLER = re.compile(r"(Current thread .*\n(?:  File .*\n){0,3})(?:  .*\n)*|Extension modules: .*")
_RUST_FRAMES = re.compile(r"stack backtrace:\n(?: +.*\n)*")  # as would the frames after a Rust panic
_CONTROL = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f]")


@dataclass(frozen=True)
class Launch:
    """How to start a worker. It is fixed at the first start, so that every restart is alike."""

    python: str
    path: list[str] | None
    """`sys.path` for the worker, or None to leave the interpreter its own."""
    directory: str
    environment: dict[str, str]
    memory: int


class Process:
    """A running worker. After any exception from `call`, it is gone."""

    def __init__(self, launch: Launch) -> None:
        self._memory = launch.memory
        self._owner = os.getpid()
        self._tail = b""
        self._deadline = float("inf")
        self._channel, channel = socket.socketpair()
        self._lifeline, lifeline = socket.socketpair()
        self._output, output = os.pipe()
        here = Path(__file__).parent
        settings = {
            "channel": channel.fileno(),
            "lifeline": lifeline.fileno(),
            "caller": self._owner,
            "memory": launch.memory,
            "package": str(here.parent.parent),
            "path": launch.path,
        }
        try:
            self._supervisor = subprocess.Popen(
                [launch.python, "-u", str(here / "supervisor.py"), json.dumps(settings)],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=launch.directory,
                env=launch.environment,
                pass_fds=(channel.fileno(), lifeline.fileno()),
                start_new_session=True,  # Ctrl-C is for the caller, who then ends the worker in good order
            )
        except OSError as error:
            _close(self._channel, self._lifeline, self._output)
            raise BackendCrashError(f"cannot start {launch.python}: {error}") from error
        finally:
            _close(channel, lifeline, output)
        self._channel.setblocking(False)
        os.set_blocking(self._output, False)
        self._events = select.poll()
        for descriptor in (self._channel, self._lifeline, self._output):
            self._events.register(descriptor, select.POLLIN)
        self.kill = weakref.finalize(
            self, _end, self._owner, self._supervisor, self._channel, self._lifeline, self._output
        )

    @property
    def alive(self) -> bool:
        if not self.kill.alive or os.getpid() != self._owner:
            return False
        # Between calls a worker has nothing to say: anything on either socket is its end.
        return all(descriptor == self._output for descriptor, _ in self._events.poll(0))

    def call(self, request: list[wire.Buffer], timeout: float | None) -> Any:
        self._deadline = time.monotonic() + (timeout or float("inf"))
        self._drain()
        self._tail = b""
        try:
            request.reverse()
            while request:  # A large model's buffers are freed here while they pile up there.
                self._write(memoryview(request.pop()))
            self._wait(select.POLLIN)
            return wire.decode(partial(wire.receive, self._read_into), self._memory)
        except BaseException as error:
            try:
                if isinstance(error, TimeoutError):
                    raise BackendTimeoutError(
                        f"no answer within {timeout:g} s{self._last_output()}"
                    ) from None
                if isinstance(error, EOFError | ConnectionError):
                    raise BackendCrashError(f"the worker {self._fate()}{self._last_output()}") from None
                if isinstance(error, wire.WireError):
                    raise BackendCrashError(f"the worker sent {error}{self._last_output()}") from None
                raise
            finally:
                self.kill()

    def interrupt(self) -> None:
        """End a call that another thread is waiting on."""
        if os.getpid() == self._owner:
            with contextlib.suppress(OSError):
                self._lifeline.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        """Let the worker run its exit handlers, briefly."""
        try:
            if self.alive:
                self._channel.shutdown(socket.SHUT_WR)
                self._ending()
        finally:
            self.kill()

    def _write(self, rest: memoryview) -> None:
        while rest:
            try:
                rest = rest[self._channel.send(rest, getattr(socket, "MSG_NOSIGNAL", 0)) :]
            except BlockingIOError:
                self._wait(select.POLLOUT)

    def _read_into(self, buffer: memoryview) -> int:
        while True:
            try:
                return self._channel.recv_into(buffer)
            except BlockingIOError:
                self._wait(select.POLLIN)

    def _wait(self, event: int) -> None:
        """Until the channel is ready, keep the worker's output flowing."""
        self._events.modify(self._channel, event)
        while True:
            left = self._deadline - time.monotonic()
            ready = dict(self._events.poll(min(max(left, 0), _LONGEST_POLL_SECONDS) * 1000))
            if self._output in ready:
                self._drain()
            if self._channel.fileno() in ready:
                return
            if self._lifeline.fileno() in ready:
                raise EOFError
            if left <= 0:
                raise TimeoutError

    def _drain(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._tail = (self._tail + os.read(self._output, _PIPE_BYTES))[-_TAIL_BYTES:]

    def _ending(self) -> dict[str, int]:
        """The supervisor's report, once the worker has ended or been ended."""
        self._events.unregister(self._channel)
        grace = time.monotonic() + _GRACE_SECONDS
        while (left := grace - time.monotonic()) > 0:
            if self._lifeline.fileno() in dict(self._events.poll(left * 1000)):
                break
            self._drain()
        self.interrupt()
        self._lifeline.settimeout(_KILL_SECONDS)
        with contextlib.suppress(OSError, ValueError, subprocess.TimeoutExpired):
            if report := self._lifeline.recv(_PIPE_BYTES):
                return json.loads(report)
            return {"code": self._supervisor.wait(_GRACE_SECONDS)}  # it never came to start a worker
        return {}

    def _fate(self) -> str:
        ending = self._ending()
        if "memory" in ending:
            return (
                f"was killed for using more than {self._memory // _MB} MB of memory (see {MEMORY_VARIABLE})"
            )
        if "code" not in ending:
            return "closed its channel and was killed"
        if ending["code"] >= 0:
            return f"exited with status {ending['code']}"
        number = -ending["code"]
        name = signal.Signals(number).name if number in list(signal.Signals) else f"signal {number}"
        return f"died of {name} ({signal.strsignal(number)})"

    def _last_output(self) -> str:
        self._drain()
        text = _RUST_FRAMES.sub("", _FAULTHANDLER.sub(r"\1", self._tail.decode(errors="replace")))
        lines = (_CONTROL.sub("", line).rstrip() for line in text.splitlines())
        kept = [_shortened(line) for line in lines if line][-_TAIL_LINES:]
        return "".join([". Its last output:", *(f"\n  {line}" for line in kept)]) if kept else ""


def memory_limit(model_bytes: int = 0) -> int:
    """How many bytes a worker and its children may keep in memory, for a model of the given size."""
    if setting := os.environ.get(MEMORY_VARIABLE):
        if not setting.isdecimal() or not int(setting):
            raise InputError(f"{MEMORY_VARIABLE} must be a positive number of megabytes, not {setting!r}")
        return int(setting) * _MB
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for container in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            total = min(total, int(Path(container).read_text()))
    return min(total, max(total // _MEMORY_SHARE, _MODEL_COPIES * model_bytes))


def _shortened(line: str) -> str:
    half = _TAIL_COLUMNS // 2
    return line if len(line) <= _TAIL_COLUMNS else f"{line[:half]} ... {line[-half:]}"


def _end(
    owner: int,
    supervisor: "subprocess.Popen[bytes]",
    channel: socket.socket,
    lifeline: socket.socket,
    output: int,
) -> None:
    try:
        if os.getpid() == owner:  # a forked copy of the caller must leave the worker to the original
            with contextlib.suppress(OSError):
                lifeline.shutdown(socket.SHUT_WR)
            try:
                supervisor.wait(_KILL_SECONDS)
            except subprocess.TimeoutExpired:
                os.killpg(supervisor.pid, signal.SIGKILL)
                supervisor.wait()
    finally:
        _close(channel, lifeline, output)


def _close(channel: socket.socket, lifeline: socket.socket, output: int) -> None:
    channel.close()
    lifeline.close()
    os.close(output)
