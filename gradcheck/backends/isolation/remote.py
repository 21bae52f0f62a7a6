"""A backend in a worker process, which is reused, and replaced when it dies."""

import itertools
import os
import shutil
import sys
import threading
import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import onnx

from gradcheck.backends.driver import Runner
from gradcheck.backends.isolation import wire
from gradcheck.backends.isolation.process import Launch, Process, memory_limit
from gradcheck.backends.values import Value, Values, to_value
from gradcheck.backends.weights import weight_bytes
from gradcheck.errors import BackendCrashError, BackendError, InputError, UnsupportedError

# Importing an engine is no part of any case, and takes the largest ones most of a minute on a cold disk.
_START_SECONDS = 120.0
# Smaller models fit the default memory limit of any machine, so it is not looked up again for them.
_LARGE_MODEL_BYTES = 2**25
_ERRORS = {error.__name__: error for error in (UnsupportedError, BackendError, InputError)}


class RemoteDriver:
    def __init__(
        self, spec: str, python: str | os.PathLike[str] | None, timeout: float | None, imports: Sequence[str]
    ) -> None:
        if not hasattr(os, "fork"):
            raise InputError("a backend in another interpreter needs Linux or macOS. On Windows, use WSL")
        self._launch = Launch(
            python=sys.executable if python is None else _interpreter(os.fspath(python)),
            path=[os.path.abspath(entry) for entry in sys.path] if python is None else None,
            directory=os.getcwd(),
            environment=dict(os.environ),
            memory=memory_limit(),
        )
        self._opening = ["open", spec, list(imports)]
        self._timeout = timeout
        self._lock = threading.RLock()
        self._keys = itertools.count()
        self._prepared: set[int] = set()
        self._released: list[int] = []
        self._process: Process | None = None
        self._closed = False
        try:
            self.name, self.version, self.can_prepare, self.can_vjp = self._start()
        except BackendError as error:
            raise InputError(f"backend {spec!r} does not start in {self._launch.python}: {error}") from error

    def prepare(self, model: onnx.ModelProto) -> Runner:
        key = next(self._keys)

        def load() -> None:
            self._revive()
            if key not in self._prepared:
                self._call(["prepare", key, model], self._timeout)
                self._prepared.add(key)

        def run(inputs: Sequence[Value]) -> Values:
            with self._lock:
                load()
                return self._call(["rerun", key, _plain(inputs)], self._timeout)

        with self._lock:
            self._make_room(model)
            load()
        weakref.finalize(run, self._released.append, key)
        return run

    def run(self, model: onnx.ModelProto, inputs: Sequence[Value]) -> Values:
        with self._lock:
            self._make_room(model)
            self._revive()
            return self._call(["run", model, _plain(inputs)], self._timeout)

    def vjp(
        self, model: onnx.ModelProto, inputs: Values, cotangents: Values, wrt: Sequence[str]
    ) -> tuple[Values, Values]:
        with self._lock:
            self._make_room(model)
            self._revive()
            request = ["vjp", model, to_value(inputs, copy=False), cotangents, list(wrt)]
            outputs, gradients = self._call(request, self._timeout)
        return outputs, gradients

    def close(self) -> None:
        """Safe from any thread: a call in progress ends at once."""
        self._closed = True
        if not self._lock.acquire(blocking=False):
            if process := self._process:
                process.interrupt()
            self._lock.acquire()
        try:
            if self._process:
                self._process.close()
        finally:
            self._lock.release()

    def _start(self) -> Any:
        self._prepared.clear()
        self._bloated = False
        self._process = Process(self._launch)
        try:
            return self._call(self._opening, self._timeout and max(self._timeout, _START_SECONDS))
        except BaseException:
            self._process.kill()
            raise

    def _make_room(self, model: onnx.ModelProto) -> None:
        """End a worker whose memory limit is too low for this model. The next one gets a higher limit."""
        assert self._process
        size = weight_bytes(model)
        if size > _LARGE_MODEL_BYTES and (limit := memory_limit(size)) > self._launch.memory:
            self._launch = replace(self._launch, memory=limit)
            self._process.close()

    def _revive(self) -> None:
        if self._closed:
            raise InputError(f"backend {self.name!r} has been closed")
        assert self._process
        in_use = self._prepared.difference(self._released)
        if self._process.alive and (in_use or not self._bloated):
            return
        self._process.close()
        try:
            self._start()
        except (InputError, BackendError) as error:
            raise BackendCrashError(f"the worker could not be restarted: {error}") from error

    def _call(self, call: list[Any], timeout: float | None) -> Any:
        assert self._process
        release = [self._released.pop() for _ in range(len(self._released))]
        self._prepared.difference_update(release)
        status, answer, peak = self._process.call(wire.encode({"call": call, "release": release}), timeout)
        # A slow leak would reach the limit during some innocent case, so the worker is replaced halfway.
        self._bloated = peak > self._launch.memory / 2
        if status != "ok":
            raise _ERRORS[status](answer)
        return answer


def _plain(inputs: Sequence[Value]) -> list[Value]:
    return [to_value(value, copy=False) for value in inputs]


def _interpreter(python: str) -> str:
    found = shutil.which(os.path.expanduser(python))
    if found is None:
        hint = f". Did you mean {os.path.join(python, 'bin', 'python')!r}?" if os.path.isdir(python) else ""
        raise InputError(f"{python!r} is not a Python interpreter that can be run{hint}")
    return os.path.abspath(found)  # links stay unresolved: a virtual environment's interpreter is one
