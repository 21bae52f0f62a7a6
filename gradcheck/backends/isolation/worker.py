"""The process in which the backend runs: one answer to each request, until the channel closes."""

import gc
import io
import os
import sys
from dataclasses import asdict
from functools import partial
from typing import NoReturn

from gradcheck.backends.driver import LocalDriver, Runner
from gradcheck.backends.isolation import excerpts, protocol
from gradcheck.backends.isolation.protocol import Message
from gradcheck.backends.values import RuntimeValues
from gradcheck.errors import BackendCrashError, BackendError, InputError, UnsupportedError


class _Server:
    def __init__(self) -> None:
        self._runners: dict[int, Runner] = {}

    def answer(self, request: Message) -> Message:
        for key in request.get("release", ()):
            self._runners.pop(key, None)
        try:
            if request["kind"] == "start":
                return self._start(request)
            if request["kind"] == "excerpt":
                draft = partial(excerpts.write_draft, request["draft"])
                excerpt = self._driver.excerpt(excerpts.call_in(request), draft)
                return excerpts.answer_with(excerpt) if excerpt else {}
            return protocol.with_parts({"attached": []}, **self._evaluate(request))
        except BackendCrashError as error:
            # The backend called exit() and may have torn itself down: let it have its way.
            raise (error.__cause__ or error) from None
        except UnsupportedError as error:
            return {"unsupported": str(error)}
        except BackendError as error:
            return {"error": str(error)}
        except InputError as error:
            return {"bad_input": str(error)}

    def _start(self, request: Message) -> Message:
        # What comes off the channel is this process's own, so there is nothing to protect.
        self._driver = LocalDriver(request["backend"], request["imports"], copy=False)
        facts = "name", "version", "modes", "default_modes", "can_prepare", "can_vjp"
        return {fact: getattr(self._driver, fact) for fact in facts} | asdict(self._driver.scope)

    def _evaluate(self, request: Message) -> dict[str, RuntimeValues]:
        kind, key = request["kind"], request["key"]
        if kind == "prepare":
            self._runners[key] = self._driver.prepare(protocol.attached_model(request))
            return {}
        inputs = protocol.values_in(request, "inputs")
        if key is not None:
            return {"outputs": self._runners[key](list(inputs.values()))}
        model = protocol.attached_model(request)
        if kind == "run":
            return {"outputs": self._driver.run(model, inputs)}
        if kind == "vjp":
            cotangents = protocol.values_in(request, "cotangents")
            outputs, gradients = self._driver.vjp(model, inputs, cotangents, request["wrt"])
            return {"outputs": outputs, "gradients": gradients}
        outputs, tangents = self._driver.jvp(model, inputs, protocol.values_in(request, "tangents"))
        return {"outputs": outputs, "tangents": tangents}


def serve(requests: io.BufferedReader, replies: io.BufferedWriter) -> None:
    server, worker = _Server(), os.getpid()
    while line := requests.readline():
        request = protocol.message_of(line)
        protocol.read_attached(request, requests)
        answer = {"id": request["id"], "attached": []} | server.answer(request)
        del request  # Its arrays would count against the memory limit during the next call.
        if os.getpid() != worker:
            _end_forked_child(answer.get("error"))
        answer["peak_memory"] = _peak_memory()
        protocol.send(answer, replies.write)
        replies.flush()
    gc.freeze()  # The caller is waiting for the exit, most of which would go into collecting the modules.


def _end_forked_child(error: str | None) -> NoReturn:
    """One that returns from the backend, as after a failed exec, would answer too and take later requests."""
    if error:
        print(error, file=sys.stderr, flush=True)
    os._exit(1 if error else 0)


def _peak_memory() -> int:
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
