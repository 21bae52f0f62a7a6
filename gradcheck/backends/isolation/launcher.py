"""The script that makes any interpreter a worker, whether or not gradcheck is installed in it."""

import importlib.util
import json
import os
import sys

READY = b"gradcheck's worker\n"
"""What it writes before any message."""

# The worker's code uses `match`.
_OLDEST_PYTHON = (3, 10)


def arguments(interpreter: "str | None" = None) -> "tuple[str, ...]":
    """What starts a worker. In the caller's own interpreter, it gets the caller's path."""
    path = [os.path.abspath(entry) for entry in sys.path] if interpreter is None else None
    return interpreter or sys.executable, "-u", __file__, json.dumps(path)


def main() -> None:
    if sys.version_info < _OLDEST_PYTHON:
        sys.exit(f"gradcheck's worker needs Python 3.10 or later, not {sys.version.split()[0]}")
    # The backend gets an empty input, and its output goes to the log.
    with open(os.dup(0), "rb") as requests, open(os.dup(1), "wb") as replies:
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), 0)
        os.dup2(2, 1)
        replies.write(READY)
        replies.flush()
        _load_package(json.loads(sys.argv.pop(1)))
        try:
            from gradcheck.backends.isolation.worker import serve
        except ModuleNotFoundError as error:
            sys.exit(f"{error}: a backend's interpreter needs numpy and onnx")
        serve(requests, replies)


def _load_package(path: "list[str] | None") -> None:
    """By location: the directory above it holds the caller's numpy, which must stay out of reach."""
    here = os.path.dirname(os.path.abspath(__file__))
    own = [entry for entry in sys.path if os.path.realpath(entry) != os.path.realpath(here)]
    sys.path[:] = own if path is None else path
    package = os.path.dirname(os.path.dirname(here))
    spec = importlib.util.spec_from_file_location("gradcheck", os.path.join(package, "__init__.py"))
    assert spec and spec.loader
    sys.modules["gradcheck"] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


if __name__ == "__main__":
    main()
