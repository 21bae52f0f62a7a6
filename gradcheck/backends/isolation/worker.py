"""The process in which the backend runs: one reply to each request, until the channel closes."""

import io
import sys
from functools import partial
from typing import Any

from gradcheck.backends.driver import LocalDriver, Runner
from gradcheck.backends.isolation import wire
from gradcheck.errors import BackendCrashError, BackendError, InputError, UnsupportedError


class _Server:
    def __init__(self) -> None:
        self._runners: dict[int, Runner] = {}

    def handle(self, request: dict[str, Any]) -> Any:
        for key in request["release"]:
            self._runners.pop(key, None)
        match request["call"]:
            case ["open", spec, imports]:
                # What comes off the wire is this process's own, so there is nothing to protect.
                self._driver = driver = LocalDriver(spec, imports, copy=False)
                return [driver.name, driver.version, driver.modes, driver.can_prepare, driver.can_vjp]
            case ["prepare", key, model]:
                self._runners[key] = self._driver.prepare(model)
                return None
            case ["rerun", key, inputs]:
                return self._runners[key](inputs)
            case ["run", model, inputs]:
                return self._driver.run(model, inputs)
            case ["vjp", model, inputs, cotangents, wrt]:
                return self._driver.vjp(model, inputs, cotangents, wrt)
            case ["jvp", model, inputs, tangents]:
                return self._driver.jvp(model, inputs, tangents)
        raise wire.WireError("unknown request")


def serve(requests: io.BufferedReader, replies: io.BufferedWriter) -> None:
    read = partial(wire.receive, requests.readinto)
    server = _Server()
    while True:
        try:
            reply = wire.encode(["ok", server.handle(wire.decode(read)), _peak_memory()])
        except EOFError:
            return
        except BackendCrashError as error:
            # The backend called exit() and may have torn itself down: let it have its way.
            raise (error.__cause__ or error) from None
        except (UnsupportedError, BackendError, InputError) as error:
            reply = wire.encode([type(error).__name__, str(error), _peak_memory()])
        while reply:
            replies.write(reply.pop(0))
        replies.flush()


def _peak_memory() -> int:
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
