"""A command's failure as a folder: the model, the tensors, the request lines and the right answer."""

import json
import shlex
from pathlib import Path
from typing import Any

import numpy as np
from onnx import numpy_helper

from gradcheck.backends import Command
from gradcheck.backends.isolation import protocol
from gradcheck.backends.values import Value
from gradcheck.check.leaves import leaves
from gradcheck.errors import InputError
from gradcheck.graph.writing import write_together
from gradcheck.report.reproduction import Reproduction
from gradcheck.report.text import printable

_README = """\
{heading}
To see it again, where the command runs:

    {command} < {requests}

model.onnx and the .pb files hold the same model and tensors as those lines.
"""
_EXPECTED = """\
expected.json has the right values, from a float64 evaluation and its finite differences, and their allowed
errors. A null stands where no single value is right.
"""
_AGAIN = "Its values are for the second of the three runs. The first and the third must agree.\n"


def save_requests(found: Reproduction, command: Command, folder: Path) -> None:
    model, requests = found.model.SerializeToString(), folder / "requests.jsonl"
    more = {
        "run": {},
        "vjp": {"cotangents": found.cotangents, "wrt": found.wrt},
        "jvp": {"tangents": found.tangents},
    }
    runs = [found.inputs] if found.other is None else [found.other, found.inputs, found.other]
    messages = [
        protocol.request(found.call, None if index else model, inputs=inputs, **more[found.call])  # type: ignore[arg-type]
        for index, inputs in enumerate(runs)
    ]
    files = {"model.onnx": model, requests.name: b"".join(map(protocol.line_of, [protocol.START, *messages]))}
    for side, values in (
        ("input", found.inputs),
        ("cotangent", found.cotangents),
        ("tangent", found.tangents),
    ):
        for index, (name, value) in enumerate(leaves(values).items()):
            files[f"{side}_{index}.pb"] = numpy_helper.from_array(value, name).SerializeToString()
    words = _README.format(
        heading=found.heading,
        command=shlex.join(command.words),
        requests=shlex.quote(str(requests.absolute())),
    )
    if found.wanted:
        words += _EXPECTED + _AGAIN * (found.other is not None)
        table = {
            name: {"value": _plain(it.value), "allowed": _plain(it.allowed)}
            for name, it in found.wanted.items()
        }
        files["expected.json"] = json.dumps(table).encode() + b"\n"
    files["README.txt"] = printable(words).encode()
    try:
        folder.mkdir(exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from None
    write_together({folder / name: content for name, content in files.items()})


def _plain(value: Value) -> Any:
    if value is None or isinstance(value, list):
        return value and [_plain(item) for item in value]
    numbers = np.asarray(value, np.float64)
    return np.where(np.isfinite(numbers), numbers.astype(object), np.array(None)).tolist()
