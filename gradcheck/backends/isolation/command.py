"""A program in any language that speaks the command protocol."""

import itertools
import json
import os
import shlex
import shutil
from collections.abc import Sequence
from dataclasses import dataclass

import onnx

from gradcheck.backends.builtin import Command
from gradcheck.backends.driver import Runner
from gradcheck.backends.excerpt import EngineCall, Excerpt
from gradcheck.backends.isolation import protocol
from gradcheck.backends.isolation.driver import IsolatedDriver, Wanted
from gradcheck.backends.isolation.protocol import Message
from gradcheck.backends.nested import unnest
from gradcheck.backends.values import RuntimeValue, RuntimeValues
from gradcheck.backends.weights import PROTOBUF_BYTES, weight_bytes
from gradcheck.errors import BackendError, GarbledError, InputError, UnsupportedError
from gradcheck.protos import output_names, required_inputs


@dataclass
class _Sent:
    """The model that a process was last sent."""

    model: bytes
    user: object
    """The prepared model that it serves, if any."""
    refused: bool = False


class CommandDriver(IsolatedDriver):
    _is_worker = False

    def __init__(self, command: Command, timeout: float | None) -> None:
        text, self._copies = shlex.join(command.words), itertools.count(1)
        directory = os.path.abspath(command.directory)
        program, *arguments = command.words
        # A bare name is looked up on PATH, as a shell would.
        found = shutil.which(os.path.join(directory, program) if os.path.dirname(program) else program)
        if not found:
            hint = ". No shell reads it, so give each word by itself" if " " in program else ""
            raise InputError(f"cannot start the command {text}: {program!r} is no program to run{hint}")
        try:
            super().__init__("command", [os.path.abspath(found), *arguments], directory, timeout)
        except (BackendError, UnsupportedError) as error:
            start = protocol.line_of(protocol.START).decode().strip()
            raise InputError(f"{text} does not answer {start}: {error}") from error

    def prepare(self, model: onnx.ModelProto) -> Runner:
        user, names, wanted = object(), required_inputs(model), {"outputs": output_names(model)}

        def run(inputs: Sequence[RuntimeValue]) -> RuntimeValues:
            return self._evaluate("run", model, wanted, user, inputs=dict(zip(names, inputs, strict=True)))[0]

        return run

    def excerpt(self, call: EngineCall) -> Excerpt:
        """The line of the request."""
        parts: dict[str, RuntimeValues | list[str]] = {"inputs": call.inputs}
        if call.kind == "vjp":
            parts |= {"cotangents": call.seeds, "wrt": list(call.wrt)}
        elif call.kind == "jvp":
            parts["tangents"] = call.seeds
        if self._takes_graphs:
            from gradcheck.backends.isolation.graph_request import GraphRequest

            return Excerpt(json.dumps(GraphRequest(call.kind, call.model, parts, self.scope).message))
        model, inner = unnest(call.model)
        return Excerpt(json.dumps(protocol.request(call.kind, model.SerializeToString(), inner, **parts)))

    def _greet(self, timeout: float | None) -> None:
        self._sent: _Sent | None = None
        self._ask(dict(protocol.START), self._take_description, timeout)
        self.can_prepare, self.can_vjp = "lowered" in self.modes, "native" in self.modes

    def _take_description(self, answer: Message) -> None:
        super()._take_description(answer)
        self._takes_graphs = answer.get("graph") is True
        if self._takes_graphs and self.scope.operators is None:
            raise GarbledError('"graph": true without "operators", the list of those that it has')

    def _evaluate(
        self,
        kind: str,
        model: onnx.ModelProto,
        wanted: Wanted,
        user: object = None,
        **parts: RuntimeValues | list[str],
    ) -> list[RuntimeValues]:
        if weight_bytes(model) >= PROTOBUF_BYTES:
            raise UnsupportedError("the command protocol cannot carry a model of over 2 GB")
        if self._takes_graphs:
            from gradcheck.backends.isolation.graph_request import GraphRequest

            asked = GraphRequest(kind, model, parts, self.scope)
            with self._turn(model):
                return asked.completed(self._ask_for(asked.message, wanted))
        with self._turn(model):
            model, inner = unnest(model)
            sent = _Sent(model.SerializeToString(), user, refused=True)
            request = protocol.request(kind, self._model_to_send(sent), inner, **parts)
            self._sent = sent
            tables = self._ask_for(request, wanted)
            sent.refused = False
            return tables

    def _model_to_send(self, now: _Sent) -> bytes | None:
        last = self._sent
        if last is None or last.model != now.model:
            return now.model
        if last.user is now.user and not last.refused:
            return None
        # The program may have failed to load it, or a new instance is wanted. So it becomes another model.
        return now.model + onnx.ModelProto(doc_string=f"copy {next(self._copies)}").SerializeToString()
