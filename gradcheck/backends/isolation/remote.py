"""A Python backend in a worker process.

Beyond the command protocol, `start` names the backend, and `prepare` leaves a model with the worker under a
key. A `run` gives that key in place of the model, until some request lists it under "release".
"""

import itertools
import os
import shutil
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path

import onnx

from gradcheck.backends.driver import Runner
from gradcheck.backends.excerpt import EngineCall, Excerpt
from gradcheck.backends.isolation import excerpts, launcher, protocol
from gradcheck.backends.isolation.driver import IsolatedDriver, Wanted
from gradcheck.backends.isolation.protocol import Message
from gradcheck.backends.values import RuntimeValue, RuntimeValues
from gradcheck.errors import BackendCrashError, BackendError, BackendTimeoutError, InputError
from gradcheck.protos import output_names, required_inputs


class RemoteDriver(IsolatedDriver):
    _is_worker = True

    def __init__(
        self, spec: str, python: str | os.PathLike[str] | None, timeout: float | None, imports: Sequence[str]
    ) -> None:
        arguments = launcher.arguments(None if python is None else _interpreter(os.fspath(python)))
        self._opening = protocol.START | {"backend": spec, "imports": list(imports)}
        self._keys = itertools.count()
        self._prepared: set[int] = set()
        self._released: list[int] = []
        try:
            super().__init__("worker", arguments, os.getcwd(), timeout)
        except BackendError as error:
            raise InputError(f"backend {spec!r} does not start in {arguments[0]}: {error}") from error

    def prepare(self, model: onnx.ModelProto) -> Runner:
        key, names, wanted = next(self._keys), required_inputs(model), {"outputs": output_names(model)}

        def load() -> None:
            if key not in self._prepared:
                self._ask_for(_request("prepare", model, key=key), {})
                self._prepared.add(key)

        def run(inputs: Sequence[RuntimeValue]) -> RuntimeValues:
            feeds = dict(zip(names, inputs, strict=True))
            with self._turn():
                load()
                return self._ask_for(protocol.with_parts(_request("run", key=key), inputs=feeds), wanted)[0]

        with self._turn(model):
            load()
        weakref.finalize(run, self._released.append, key)
        return run

    def excerpt(self, call: EngineCall) -> Excerpt | None:
        """If it ends the worker, the last draft has the lines that did."""

        def read(answer: Message) -> Excerpt | None:
            return excerpts.excerpt_in(answer) if "source" in answer else None

        with tempfile.TemporaryDirectory() as folder, self._turn(call.model):
            draft = Path(folder, "draft")
            try:
                return self._ask(excerpts.request_for(call, draft), read, self._timeout)
            except (BackendCrashError, BackendTimeoutError):
                if not (call.is_fatal and draft.exists()):
                    raise
                return excerpts.read_draft(draft)

    def _greet(self, timeout: float | None) -> None:
        def take(answer: Message) -> None:
            if "bad_input" in answer:
                raise InputError(answer["bad_input"])
            self._take_description(answer)
            self.can_prepare, self.can_vjp = answer["can_prepare"], answer["can_vjp"]

        self._prepared.clear()
        with self._process.exchange(timeout):
            # An interpreter may print something before our code runs.
            if not any(line.endswith(launcher.READY) for line in self._process.output):
                raise EOFError
        self._ask(self._opening | {"attached": []}, take, timeout)

    def _evaluate(
        self, kind: str, model: onnx.ModelProto, wanted: Wanted, **parts: RuntimeValues | list[str]
    ) -> list[RuntimeValues]:
        with self._turn(model):
            return self._ask_for(protocol.with_parts(_request(kind, model), **parts), wanted)

    def _answer(self, request: Message) -> Message:
        if self._released:
            request["release"] = [self._released.pop() for _ in range(len(self._released))]
            self._prepared.difference_update(request["release"])
        answer = super()._answer(request)
        # A slow leak would reach the limit during some innocent case, so the worker is replaced halfway.
        self._bloated: bool = answer.get("peak_memory", 0) > self._launch.memory / 2
        return answer

    def _is_spent(self) -> bool:
        return self._bloated and not self._prepared.difference(self._released)


def _request(kind: str, model: onnx.ModelProto | None = None, key: int | None = None) -> Message:
    request: Message = {"kind": kind, "key": key, "attached": []}
    if model is not None:
        protocol.attach_model(request, model)
    return request


def _interpreter(python: str) -> str:
    found = shutil.which(os.path.expanduser(python))
    if found is None:
        hint = f". Did you mean {os.path.join(python, 'bin', 'python')!r}?" if os.path.isdir(python) else ""
        raise InputError(f"{python!r} is not a Python interpreter that can be run{hint}")
    return os.path.abspath(found)  # links stay unresolved: a virtual environment's interpreter is one
