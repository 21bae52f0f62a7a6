"""A Python backend in a worker process."""

import itertools
import json
import os
import shutil
import sys
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

import onnx

from gradcheck.backends.builtin import Mode
from gradcheck.backends.driver import Runner
from gradcheck.backends.isolation import launcher, wire
from gradcheck.backends.isolation.process import GarbledError
from gradcheck.backends.isolation.resident import Resident
from gradcheck.backends.values import Value, Values, to_value
from gradcheck.errors import BackendError, InputError, UnsupportedError

_ERRORS = {error.__name__: error for error in (UnsupportedError, BackendError, InputError)}


class RemoteDriver(Resident):
    version: str
    modes: tuple[Mode, ...]
    can_prepare: bool
    can_vjp: bool

    def __init__(
        self, spec: str, python: str | os.PathLike[str] | None, timeout: float | None, imports: Sequence[str]
    ) -> None:
        interpreter = sys.executable if python is None else _interpreter(os.fspath(python))
        path = [os.path.abspath(entry) for entry in sys.path] if python is None else None
        self._opening = ["open", spec, list(imports)]
        self._keys = itertools.count()
        self._prepared: set[int] = set()
        self._released: list[int] = []
        arguments = interpreter, "-u", launcher.__file__, json.dumps(path)
        try:
            super().__init__("worker", arguments, os.getcwd(), timeout)
        except BackendError as error:
            raise InputError(f"backend {spec!r} does not start in {interpreter}: {error}") from error

    def prepare(self, model: onnx.ModelProto) -> Runner:
        key = next(self._keys)

        def load() -> None:
            if key not in self._prepared:
                self._call(["prepare", key, model], self._timeout)
                self._prepared.add(key)

        def run(inputs: Sequence[Value]) -> Values:
            with self._turn():
                load()
                return self._call(["rerun", key, _plain(inputs)], self._timeout)

        with self._turn(model):
            load()
        weakref.finalize(run, self._released.append, key)
        return run

    def run(self, model: onnx.ModelProto, inputs: Sequence[Value]) -> Values:
        with self._turn(model):
            return self._call(["run", model, _plain(inputs)], self._timeout)

    def vjp(
        self, model: onnx.ModelProto, inputs: Values, cotangents: Values, wrt: Sequence[str]
    ) -> tuple[Values, Values]:
        with self._turn(model):
            request = ["vjp", model, to_value(inputs, copy=False), cotangents, list(wrt)]
            outputs, gradients = self._call(request, self._timeout)
        return outputs, gradients

    def jvp(self, model: onnx.ModelProto, inputs: Values, tangents: Values) -> tuple[Values, Values]:
        with self._turn(model):
            outputs, found = self._call(["jvp", model, to_value(inputs, copy=False), tangents], self._timeout)
        return outputs, found

    def _greet(self, timeout: float | None) -> None:
        self._prepared.clear()
        weakref.finalize(self._process, self._process.output.close).atexit = False
        with self._process.exchange(timeout):
            # An interpreter may print something before our code runs.
            if not any(line.endswith(launcher.READY) for line in self._process.output):
                raise EOFError
        self.name, self.version, modes, self.can_prepare, self.can_vjp = self._call(self._opening, timeout)
        self.modes = tuple(modes)

    def _is_spent(self) -> bool:
        return self._bloated and not self._prepared.difference(self._released)

    def _call(self, call: list[Any], timeout: float | None) -> Any:
        release = [self._released.pop() for _ in range(len(self._released))]
        self._prepared.difference_update(release)
        request, process = wire.encode({"call": call, "release": release}), self._process
        with process.exchange(timeout):
            while request:  # A large model's buffers are freed here while they pile up there.
                process.write(request.pop(0))
            try:
                reply = wire.decode(partial(wire.receive, process.output.readinto), self._launch.memory)
            except wire.WireError as error:
                raise GarbledError(error) from None
        status, answer, peak = reply
        # A slow leak would reach the limit during some innocent case, so the worker is replaced halfway.
        self._bloated: bool = peak > self._launch.memory / 2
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
