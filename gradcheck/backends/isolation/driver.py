"""Calling a backend in a process of its own, which is reused, and replaced when it dies."""

import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar, get_args

import onnx

from gradcheck.backends.builtin import Mode, Scope
from gradcheck.backends.excerpt import EngineCall, Excerpt
from gradcheck.backends.isolation import protocol
from gradcheck.backends.isolation.channel import Channel, surplus
from gradcheck.backends.isolation.process import Launch, Process, memory_limit, start
from gradcheck.backends.isolation.protocol import Message
from gradcheck.backends.loading import UNKNOWN_VERSION
from gradcheck.backends.values import RuntimeValues
from gradcheck.backends.weights import weight_bytes
from gradcheck.errors import BackendCrashError, BackendError, GarbledError, InputError
from gradcheck.phrases import bounded_line
from gradcheck.protos import output_names

Wanted = Mapping[str, Sequence[str]]
"""The names of the tensors to take from under each key of an answer."""
_Read = TypeVar("_Read")

# Loading an engine is no part of any case, and takes the largest ones most of a minute on a cold disk.
_START_SECONDS = 120.0
# Smaller models fit the default memory limit of any machine, so it is not looked up again for them.
_LARGE_MODEL_BYTES = 2**25


class IsolatedDriver(ABC):
    """What the drivers of a worker and of a command share."""

    name: str
    version: str
    modes: tuple[Mode, ...]
    default_modes: tuple[Mode, ...]
    can_prepare: bool
    can_vjp: bool
    scope: Scope
    _is_worker: bool

    def __init__(self, noun: str, arguments: Sequence[str], directory: str, timeout: float | None) -> None:
        self._launch = Launch.now(noun, arguments, directory)
        self._timeout = timeout
        self._lock = threading.RLock()
        self._closed = False
        self._start()

    @abstractmethod
    def _greet(self, timeout: float | None) -> None:
        """The first exchange with a new process."""

    @abstractmethod
    def _evaluate(
        self, kind: str, model: onnx.ModelProto, wanted: Wanted, **parts: RuntimeValues | list[str]
    ) -> list[RuntimeValues]:
        """Take a turn, and ask about a model."""

    def _is_spent(self) -> bool:
        """Whether a living process should be replaced all the same."""
        return False

    def run(self, model: onnx.ModelProto, inputs: RuntimeValues) -> RuntimeValues:
        return self._evaluate("run", model, {"outputs": output_names(model)}, inputs=inputs)[0]

    def vjp(
        self, model: onnx.ModelProto, inputs: RuntimeValues, cotangents: RuntimeValues, wrt: Sequence[str]
    ) -> tuple[RuntimeValues, RuntimeValues]:
        wanted = {"outputs": output_names(model), "gradients": wrt}
        found = self._evaluate("vjp", model, wanted, inputs=inputs, cotangents=cotangents, wrt=list(wrt))
        return found[0], found[1]

    def jvp(
        self, model: onnx.ModelProto, inputs: RuntimeValues, tangents: RuntimeValues
    ) -> tuple[RuntimeValues, RuntimeValues]:
        wanted = dict.fromkeys(("outputs", "tangents"), output_names(model))
        found = self._evaluate("jvp", model, wanted, inputs=inputs, tangents=tangents)
        return found[0], found[1]

    def excerpt(self, call: EngineCall) -> Excerpt | None:
        return None

    def confirm(self) -> None:
        """Unless it repeats the ids, only the end of its output shows that no line of it was one too many."""
        with self._lock:
            if self._process.alive and not self._channel.has_ids:
                self._process.close()
                if stray := self._channel.rest():
                    raise BackendCrashError(f"the {self._launch.noun} sent {surplus(stray)}")

    def close(self) -> None:
        """Safe from any thread: a call in progress ends at once."""
        self._closed = True
        if not self._lock.acquire(blocking=False):
            self._process.interrupt()
            self._lock.acquire()
        try:
            self._process.close()
        finally:
            self._lock.release()

    @contextmanager
    def _turn(self, model: onnx.ModelProto | None = None) -> Iterator[None]:
        """Sole use of a living process, whose memory limit has room for the model."""
        with self._lock:
            if self._closed:
                raise InputError(f"backend {self.name!r} has been closed")
            size = 0 if model is None else weight_bytes(model)
            if size > _LARGE_MODEL_BYTES and (limit := memory_limit(size)) > self._launch.memory:
                self._launch = replace(self._launch, memory=limit)
                self._process.close()
            if not self._process.alive or self._is_spent():
                self._process.close()
                self._cleanup.detach()
                try:
                    self._start()
                except (InputError, BackendError) as error:
                    raise BackendCrashError(
                        f"the {self._launch.noun} could not be restarted: {error}"
                    ) from error
            yield

    def _start(self) -> None:
        self._process: Process = start(self._launch)
        self._cleanup: weakref.finalize[[], IsolatedDriver] = weakref.finalize(self, self._process.kill)
        try:
            self._channel = Channel(self._process, self._launch.memory, self._is_worker)
            self._greet(self._timeout and max(self._timeout, _START_SECONDS))
        except BaseException:
            self._process.kill()
            raise

    def _take_description(self, answer: Message) -> None:
        modes = answer.get("modes")
        known = [mode for mode in modes if mode in get_args(Mode)] if isinstance(modes, list) else []
        if not known or not isinstance(answer.get("name"), str):
            raise GarbledError(
                f'{protocol.quoted(protocol.line_of(answer))}, which needs a "name", and "modes" that '
                f"list some of {', '.join(get_args(Mode))}"
            )
        self.name, self.modes = bounded_line(answer["name"]), tuple(dict.fromkeys(known))
        self.scope = Scope(_words(answer, "operators"), _words(answer, "dtypes"), answer.get("nests") is True)
        if self._is_worker:
            self.default_modes = tuple(answer["default_modes"])
        else:
            self.default_modes = self.modes if answer.get("graph") is True else self.modes[:1]
        self.version = bounded_line(str(answer.get("version") or UNKNOWN_VERSION))

    def _ask_for(self, request: Message, wanted: Wanted) -> list[RuntimeValues]:
        def read(answer: Message) -> list[RuntimeValues]:
            tables = [(protocol.values_in(answer, key), names) for key, names in wanted.items()]
            return [{name: table[name] for name in names if name in table} for table, names in tables]

        return self._ask(request, read, self._timeout)

    def _ask(self, request: Message, read: Callable[[Message], _Read], timeout: float | None) -> _Read:
        """A refusal leaves the process running. An answer that cannot be read ends it."""
        with self._process.exchange(timeout):
            answer = self._answer(request)
            if (refusal := protocol.refusal_in(answer)) is None:
                return read(answer)
        raise refusal

    def _answer(self, request: Message) -> Message:
        return self._channel.ask(request)


def _words(answer: Message, key: str) -> tuple[str, ...] | None:
    words = answer.get(key)
    if words is not None and not (isinstance(words, list) and all(isinstance(word, str) for word in words)):
        raise GarbledError(f'{protocol.quoted(protocol.line_of(answer))}, whose "{key}" is no list of names')
    return None if words is None else tuple(words)
