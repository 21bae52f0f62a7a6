"""Running a reproducer, to see that it shows its fault without gradcheck."""

import json
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gradcheck.backends.isolation import protocol
from gradcheck.suite import Config

SECONDS = 120
"""For one reproducer."""
_ROLES = {"outputs": "", "gradients": "gradient of ", "tangents": "tangent of "}


def reproduces(reproducer: Path, config: Config, is_crash: bool) -> bool:
    """Whether it gets a wrong value, or for a crash, dies of a signal. An exception is neither."""
    log = reproducer.with_suffix(".log")
    if config.command:
        requests = (reproducer / "requests.jsonl").read_bytes()
        status = _status(config.command.words, requests, log, config.command.directory)
        if status is None or is_crash:
            return (status or 0) < 0
        return _is_wrong(log.read_bytes().splitlines(), reproducer / "expected.json")
    if "gradcheck.backends" in reproducer.read_text("utf-8"):
        return False
    status = _status([config.python or sys.executable, str(reproducer)], b"", log)
    return (status or 0) < 0 if is_crash else status == 1 and b"\nAssertionError" in log.read_bytes()


def _status(words: Sequence[str], given: bytes, log: Path, folder: str = ".") -> int | None:
    # A file, not a pipe: a crashed engine's children could hold a pipe open for ever.
    with log.open("wb") as output:
        try:
            done = subprocess.run(
                words, input=given, stdout=output, stderr=output, cwd=folder, timeout=SECONDS, check=False
            )
        except subprocess.TimeoutExpired:
            return None
    return done.returncode


def _is_wrong(log: list[bytes], expected: Path) -> bool:
    """Whether a command's answer to the request after `start` is not what the file says."""
    answers = [json.loads(line) for line in log if line.startswith(b"{")]
    if len(answers) < 2 or protocol.refusal_in(answers[1]) or not expected.exists():
        return False
    tensors = {
        prefix + name: value
        for key, prefix in _ROLES.items()
        if key in answers[1]
        for name, value in protocol.values_in(answers[1], key).items()
    }
    return any(_differs(name, right, tensors) for name, right in json.loads(expected.read_bytes()).items())


def _differs(name: str, right: dict[str, Any], tensors: dict[str, Any]) -> bool:
    if "shape" in right:
        given = tensors.get(name)
        return (
            given is None or list(given.shape) != right["shape"] or right["dtype"] not in (None, given.dtype)
        )
    if "weights" in right:
        terms = ((tensors[tensor], np.array(weights)) for tensor, weights in right["weights"].items())
        actual = sum((given * weights)[weights != 0].sum() for given, weights in terms)
    else:
        actual = tensors[name]
    value, allowed = np.array(right["value"], float), np.array(right["allowed"], float)
    return bool((np.isfinite(value) & ~(np.abs(actual - value) <= allowed)).any())
