"""A failure as Markdown, ready to paste into an issue tracker."""

import platform

import numpy as np
import onnx

from gradcheck import __version__
from gradcheck.report.assertions import Form, Sum
from gradcheck.report.markdown import fenced, inline
from gradcheck.report.reproduction import Reproduction
from gradcheck.report.text import purpose
from gradcheck.suite import Suite

_WRONG = {
    "wrong-value": "Wrong {}",
    "imprecise": "Imprecise {}",
    "nan": "Non-finite {}",
    "shape": "Wrong shape of the {}",
    "dtype": "Wrong dtype of the {}",
    "missing": "Missing {}",
    "forward": "Wrong output",
    "exception": "Exception in the {}",
    "crash": "Crash in the {}",
    "timeout": "Stall in the {}",
}
_ORACLE = "a float64 evaluation of the same operators as [ONNX defines them](https://onnx.ai/onnx/operators/)"


def bug_report(found: Reproduction, suite: Suite, steps: str) -> str:
    """`steps` is the Markdown that says how to see the fault."""
    record, result, backend = found.record, found.record.result, suite.backend
    derivative = "second derivative" if result.order == 2 else "gradient"
    if backend.mode == "forward":
        derivative = f"forward-mode {'derivative' if result.order == 1 else derivative}"
    title = f"{_WRONG[result.reason or 'wrong-value'].format(derivative)} of {found.trigger or record.op}"
    versions = [backend.title, f"{platform.system()} on {platform.machine()}"]
    if not (suite.config.python or suite.config.command):
        versions += [
            f"Python {platform.python_version()}",
            f"NumPy {np.__version__}",
            f"onnx {onnx.__version__}",
        ]
    words = [assertion.words() for assertion in found.assertions]
    expected, actual = ("\n".join(filter(None, (pair[side] for pair in words))) for side in (0, 1))
    origin = [f"Found by gradcheck {__version__}, in {record.id}.", backend.whose_gradients, purpose(record)]
    sections = [
        f"# {inline(title)}",
        "## Versions",
        "\n".join(f"- {inline(version)}" for version in versions),
        "## To reproduce",
        steps,
        "## Expected",
        fenced(expected) if expected else "It runs to its end.",
        "## Actual",
        fenced(actual or result.message),
        "## Why the expected result is right",
        _why(found),
        " ".join(map(inline, origin)).strip(),
    ]
    return "\n\n".join(sections) + "\n"


def _why(found: Reproduction) -> str:
    if not found.assertions:
        return f"The inputs are valid: {_ORACLE} takes them."
    assertion = found.assertions[0]
    if isinstance(assertion, Form):
        return f"A derivative has the shape and the dtype of its value, and these follow from {_ORACLE}."
    sentences = [f"It comes from {_ORACLE}."]
    if not found.record.result.in_output:
        sentences = [f"It is measured by finite differences of {_ORACLE}, with no gradient formula."]
    if isinstance(assertion, Sum) and assertion.width:
        sentences.append("The point is on a kink, so every slope between those on its sides is accepted.")
    elif isinstance(assertion, Sum) and sum(map(np.count_nonzero, assertion.weights.values())) > 1:
        sentences.append("The sum is one slope of the function, however its terms share it.")
    sentences.append("The tolerance covers the rounding of the dtype and the error of the measurement.")
    if found.other:
        sentences.append("The answer is right in a first call, and an earlier call must not change it.")
    elif found.record.result.condition in ("one-sign", "partly-zero", "huge", "tiny"):
        sentences.append("A gradient is linear in its cotangent, and this one is right for an ordinary one.")
    return " ".join(sentences)
