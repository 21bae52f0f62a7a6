"""A program in any language that speaks the command protocol."""

import itertools
import os
import queue
import shlex
import shutil
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, get_args

import onnx

from gradcheck.backends.builtin import Command, Mode
from gradcheck.backends.driver import Runner
from gradcheck.backends.isolation import protocol
from gradcheck.backends.isolation.process import GarbledError, Process, shortened
from gradcheck.backends.isolation.resident import Resident
from gradcheck.backends.loading import UNKNOWN_VERSION
from gradcheck.backends.values import Value, Values, by_name
from gradcheck.backends.weights import PROTOBUF_BYTES, weight_bytes
from gradcheck.errors import BackendCrashError, BackendError, InputError, UnsupportedError
from gradcheck.protos import output_names, required_inputs

# So much of a line is read before it has to look like an answer.
_GLANCE_BYTES = 2**16
# An answer is in memory as a line, as JSON and as arrays, so it may take only this part of the limit.
_ANSWER_SHARE = 4
# The output of a process that has ended is read at once, unless a child of it holds the pipe open.
_DRAIN_SECONDS = 2.0


@dataclass
class _Sent:
    """The model that a process was last sent."""

    model: bytes
    user: object
    """The prepared model that it serves, if any."""
    refused: bool = False


class CommandDriver(Resident):
    version: str
    modes: tuple[Mode, ...]
    can_prepare: bool
    can_vjp: bool

    def __init__(self, command: Command, timeout: float | None) -> None:
        self._text, self._copies = shlex.join(command.words), itertools.count(1)
        directory = os.path.abspath(command.directory)
        program, *arguments = command.words
        # A bare name is looked up on PATH, as a shell would.
        found = shutil.which(os.path.join(directory, program) if os.path.dirname(program) else program)
        if not found:
            hint = ". No shell reads it, so give each word by itself" if " " in program else ""
            raise InputError(f"cannot start the command {self._text}: {program!r} is no program to run{hint}")
        try:
            super().__init__("command", [os.path.abspath(found), *arguments], directory, timeout)
        except (BackendError, UnsupportedError) as error:
            start = protocol.line_of(protocol.START).decode().strip()
            raise InputError(f"{self._text} does not answer {start}: {error}") from error

    def prepare(self, model: onnx.ModelProto) -> Runner:
        user = object()
        return lambda inputs: self.run(model, inputs, user)

    def run(self, model: onnx.ModelProto, inputs: Sequence[Value], user: object = None) -> Values:
        feeds = dict(zip(required_inputs(model), inputs, strict=True))
        return self._ask("run", model, user, {}, inputs=feeds)[0]

    def vjp(
        self, model: onnx.ModelProto, inputs: Values, cotangents: Values, wrt: Sequence[str]
    ) -> tuple[Values, Values]:
        wanted = {"gradients": wrt}
        found = self._ask("vjp", model, None, wanted, inputs=inputs, cotangents=cotangents, wrt=list(wrt))
        return found[0], found[1]

    def jvp(self, model: onnx.ModelProto, inputs: Values, tangents: Values) -> tuple[Values, Values]:
        wanted = {"tangents": output_names(model)}
        found = self._ask("jvp", model, None, wanted, inputs=inputs, tangents=tangents)
        return found[0], found[1]

    def confirm(self) -> None:
        """Unless it repeats the ids, only the end of its output shows that no line of it was one too many."""
        with self._lock:
            if self._process.alive and not self._lines.has_ids:
                self._process.close()
                if stray := self._lines.rest():
                    raise BackendCrashError(f"the command sent {_surplus(stray)}")

    def _greet(self, timeout: float | None) -> None:
        self._sent: _Sent | None = None
        self._lines = _Lines(self._process, self._launch.memory // _ANSWER_SHARE)
        with self._process.exchange(timeout):
            answer = self._lines.ask(protocol.START)
            _raise_refusal(answer)
            modes = answer.get("modes")
            known = [mode for mode in modes if mode in get_args(Mode)] if isinstance(modes, list) else []
            if not known or not isinstance(answer.get("name"), str):
                raise GarbledError(
                    f'{protocol.quoted(protocol.line_of(answer))}, which needs a "name", and "modes" that '
                    f"list some of {', '.join(get_args(Mode))}"
                )
        self.name, self.version = shortened(answer["name"]), str(answer.get("version") or UNKNOWN_VERSION)
        self.modes, self.can_prepare, self.can_vjp = tuple(known), "lowered" in known, "native" in known

    def _ask(
        self,
        kind: str,
        model: onnx.ModelProto,
        user: object,
        wanted: Mapping[str, Sequence[str]],
        **parts: Values | list[str],
    ) -> list[Values]:
        """The outputs, and then the tensors that are `wanted` under each further key."""
        if weight_bytes(model) >= PROTOBUF_BYTES:
            raise UnsupportedError("the command protocol cannot carry a model of over 2 GB")
        with self._turn(model):
            sent = _Sent(model.SerializeToString(), user, refused=True)
            request = protocol.request(kind, self._model_to_send(sent), **parts)
            self._sent = sent
            with self._process.exchange(self._timeout):
                answer = self._lines.ask(request)
                _raise_refusal(answer)
                sent.refused = False
                tables = {"outputs": output_names(model), **wanted}.items()
                return [by_name(protocol.values_in(answer, key), it, key, copy=False) for key, it in tables]

    def _model_to_send(self, now: _Sent) -> bytes | None:
        last = self._sent
        if last is None or last.model != now.model:
            return now.model
        if last.user is now.user and not last.refused:
            return None
        # The program may have failed to load it, or a new instance is wanted. So it becomes another model.
        return now.model + onnx.ModelProto(doc_string=f"copy {next(self._copies)}").SerializeToString()


def _raise_refusal(answer: dict[str, Any]) -> None:
    for key, error in (("unsupported", UnsupportedError), ("error", BackendError)):
        if answer.get(key) not in (None, False):
            raise error(str(answer[key]).strip() or f"it answered {key} and gave no reason")


def _surplus(line: bytes) -> str:
    advice = "Each request gets one line, and logs belong on standard error"
    return f"a line after its last answer: {protocol.quoted(line)}. {advice}"


class _Lines:
    """A command's standard output. A thread reads it, so that a line which answers nothing is noticed."""

    def __init__(self, process: Process, limit: int) -> None:
        self._process, self._limit, self._asked = process, limit, 0
        self.has_ids = False
        self._lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()

    def ask(self, request: dict[str, Any]) -> dict[str, Any]:
        self._asked += 1
        if not self._lines.empty() and (stray := self._lines.get()):
            raise GarbledError(_surplus(stray))
        with suppress(BrokenPipeError):  # What it wrote before it ended may say why.
            self._process.write(protocol.line_of(request | {"id": self._asked}))
        if not (line := self._lines.get()):
            raise EOFError
        if len(line) >= self._limit:
            raise GarbledError(
                f"a line of over {self._limit >> 20} MB, which begins {protocol.quoted(line[:80])}"
            )
        if not line.endswith(b"\n") and line.lstrip().startswith(b"{"):
            raise EOFError
        answer = protocol.message_of(line)
        if answer.get("id", self._asked) != self._asked:
            raise GarbledError(f'an answer with the "id" of another request than number {self._asked}')
        self.has_ids = "id" in answer
        return answer

    def rest(self) -> bytes:
        """Of a process that has ended: a line that nothing asked for, unless it is a mere farewell."""
        with suppress(queue.Empty):
            if (line := self._lines.get(timeout=_DRAIN_SECONDS)).lstrip().startswith(b"{"):
                return line
        return b""

    def _listen(self) -> None:
        with self._process.output as output:
            count = 0
            while count <= self._asked and (line := output.readline(_GLANCE_BYTES)):
                if not line.endswith(b"\n") and line.lstrip().startswith(b"{"):
                    line += output.readline(self._limit)
                if line.strip():
                    count += 1
                    self._lines.put(line)
            # Twice, since one may be taken for a stray line. The rest is dropped, so that no write blocks.
            self._lines.put(b"")
            self._lines.put(b"")
            while output.read1():
                pass
