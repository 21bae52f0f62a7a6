"""How a result went wrong, in a form that two failures can share."""

import re
from dataclasses import dataclass
from typing import Literal, get_args

from gradcheck.catalog import standard_operators
from gradcheck.result import Result
from gradcheck.suite.causes.requirements import Kind, Requirement

Harm = Literal["wrong-gradient", "wrong-output", "crash", "exception"]
HARMS: tuple[Harm, ...] = get_args(Harm)
"""Worst first: nothing else would tell a user of a wrong gradient."""

_VARIABLE_PARTS = (
    r"(?<!\w)'[^']*'|\"[^\"]*\"|`[^`]*`",  # quoted names
    r"[\[({][-\d\s,.x?]*[\])}]",  # shapes and other lists of numbers
    r"(?<![\w.])-?\w*\d\w*(?:\.\d\w*)?",  # numbers, addresses and numbered names
)
# A few words that only announce the next line, such as "Caused by:".
_PREAMBLE = re.compile(r"(\S+ ){0,9}\S*:")
_VARIABLE = re.compile("|".join(_VARIABLE_PARTS))

_ASKING = {
    "together": "several tangents at once",
    "other-inputs": "an earlier call on other inputs",
    "one-sign": "a cotangent of one sign",
    "partly-zero": "a cotangent that is partly zero",
    "huge": "a huge cotangent",
    "tiny": "a tiny cotangent",
}
TOGETHER = Requirement(Kind.ASKING, _ASKING["together"])

CLEAR = 10
"""Times the allowed error. A sound formula that cancels, such as a one-pass variance, gets to a few."""


@dataclass(frozen=True)
class Symptom:
    """Two results with equal symptoms fail in the same way. It is the reducer's one predicate."""

    reason: str
    signature: str = ""
    """Of an exception."""
    asked: tuple[Requirement, ...] = ()
    """If the ordinary question got the right answer: how the engine had to be asked."""

    @classmethod
    def of(cls, result: Result) -> "Symptom | None":
        """None unless the status is `fail` or `error`."""
        if result.status == "error":
            reason = result.reason or "exception"
            return cls(reason, signature(headline(result)) if reason == "exception" else "", _asked(result))
        if result.status != "fail":
            return None
        # A node that computes a wrong output makes a wrong gradient of the graph that it is part of.
        is_special = result.reason in ("nan", "shape", "dtype", "missing")
        return cls(str(result.reason) if is_special else "wrong-value", "", _asked(result))


def _asked(result: Result) -> tuple[Requirement, ...]:
    found = []
    if result.nested:
        found.append(Requirement(Kind.SECOND_ORDER))
    if result.second_run:
        found.append(Requirement(Kind.SECOND_RUN, value=result.second_run))
    if result.condition in _ASKING:
        found.append(Requirement(Kind.ASKING, _ASKING[result.condition]))
    return tuple(found)


def is_slight(result: Result) -> bool:
    """Whether a failure is so small that another way of rounding could be all that is behind it."""
    mismatch = result.mismatch
    return result.reason == "imprecise" or bool(
        mismatch and abs(mismatch.actual - mismatch.expected) < CLEAR * mismatch.allowed
    )


def kind_of(result: Result) -> Harm:
    if result.status == "error":
        return "crash" if result.reason in ("crash", "timeout") else "exception"
    return "wrong-output" if result.in_output or result.reason == "forward" else "wrong-gradient"


def reason_of(result: Result) -> str:
    """A failure's reason, without the distinctions that one fault falls on both sides of."""
    symptom = Symptom.of(result)
    return "forward" if kind_of(result) == "wrong-output" else symptom.reason if symptom else ""


def headline(result: Result) -> str:
    """The line of a backend's exception or refusal that says what went wrong."""
    text = (result.refusal or result.message).partition("Stack backtrace")[0]
    lines = [" ".join(line.split()) for line in text.splitlines() if line.strip()]
    if "Caused by" in text or "Traceback (most recent" in text:
        lines.reverse()
    return next((line for line in lines if not _PREAMBLE.fullmatch(line)), lines[0] if lines else "")


def signature(line: str) -> str:
    """A message without what differs from case to case: names, numbers, shapes and operators."""
    operators = standard_operators()
    return re.sub(r"\w+", lambda word: "_" if word[0] in operators else word[0], _VARIABLE.sub("_", line))
