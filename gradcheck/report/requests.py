"""A command's failure as a folder: the model, the tensors, the request lines and the right answer."""

import json
import shlex
from pathlib import Path

from onnx import numpy_helper

from gradcheck.backends.isolation import protocol
from gradcheck.backends.nested import unnest
from gradcheck.check import leaves
from gradcheck.errors import InputError
from gradcheck.graph import write_together
from gradcheck.report.bug_report import bug_report
from gradcheck.report.markdown import fenced
from gradcheck.report.reproduction import Reproduction
from gradcheck.report.text import describe, printable
from gradcheck.suite import Suite

_FILES = "model.onnx and the .pb files hold the same model and tensors as those lines."
_EXPECTED = """\
expected.json has the right values, from a float64 evaluation and its finite differences, and their allowed
errors. A null stands where no single value is right. A "sum" is that of its tensors times their weights."""
_AGAIN = "Its values are for the second request. A third must give what the first did."


def save_requests(found: Reproduction, suite: Suite, folder: Path) -> None:
    assert suite.config.command
    call, requests = found.call, folder / "requests.jsonl"
    files = {"model.onnx": unnest(call.model)[0].SerializeToString(), requests.name: _lines(found, suite)}
    for side, values in (
        ("input", call.inputs),
        ("tangent" if call.kind == "jvp" else "cotangent", call.seeds),
    ):
        for index, (name, value) in enumerate(leaves(values).items()):
            files[f"{side}_{index}.pb"] = numpy_helper.from_array(value, name).SerializeToString()
    notes = [_FILES]
    if found.assertions:
        notes += [_EXPECTED, _AGAIN] if found.other else [_EXPECTED]
        table = {name: entry for assertion in found.assertions for name, entry in assertion.table().items()}
        files["expected.json"] = json.dumps(table).encode() + b"\n"
    command = shlex.join(suite.config.command.words)
    rerun = (
        f"To see it again, where the command runs:\n\n    {command} < {shlex.quote(str(requests.absolute()))}"
    )
    files["README.txt"] = printable("\n\n".join([describe(found.record), rerun, *notes]) + "\n").encode()
    steps = "\n\n".join([fenced(f"{command} < {requests.name}", "sh"), *notes])
    files["report.md"] = bug_report(found, suite, steps).encode()
    try:
        folder.mkdir(exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from None
    write_together({folder / name: content for name, content in files.items()})


def _lines(found: Reproduction, suite: Suite) -> bytes:
    """A request without a model is about the last one."""
    calls = [found.other, found.call, found.other] if found.other else [found.call]
    messages = [protocol.START]
    for call in calls:
        excerpt = suite.engine.excerpt(call)
        assert excerpt
        message = json.loads(excerpt.source)
        if len(messages) > 1:
            message.pop("model", None)
        messages.append(message)
    return b"".join(map(protocol.line_of, messages))
