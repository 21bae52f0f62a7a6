"""Verdicts as plain data."""

from dataclasses import dataclass, field
from typing import Literal

Status = Literal["pass", "fail", "error", "unsupported", "inconclusive"]
Reason = Literal[
    "wrong-value",
    "imprecise",
    "nan",
    "shape",
    "dtype",
    "missing",
    "forward",
    "exception",
    "crash",
    "timeout",
]
SecondRun = Literal["values", "sizes"]
Condition = Literal[
    "integer-outputs",
    "together",
    "writes",
    "second-time",
    "interleaved",
    "kept",
    "other-inputs",
    "strided",
    "absent",
    "batched",
    "one-sign",
    "partly-zero",
    "huge",
    "tiny",
    "broadcast",
    "small-outputs",
]


@dataclass(frozen=True)
class Mismatch:
    """The worst element of a wrong gradient, or of a wrong output if the reason is `forward`."""

    name: str
    index: tuple[int, ...]
    expected: float
    allowed: float
    actual: float
    pattern: str | None = None
    shape: tuple[int, ...] = ()
    # The whole tensor in row-major order, for reports. Empty if it is large; NaN where nothing is known.
    expected_values: tuple[float, ...] = field(default=(), repr=False)
    allowed_values: tuple[float, ...] = field(default=(), repr=False)
    actual_values: tuple[float, ...] = field(default=(), repr=False)


@dataclass(frozen=True)
class Blame:
    """The operator at fault, which may lie inside a subgraph or a function."""

    operator: str
    output: str
    """The first output of its node."""
    emitted: bool = False
    """Whether it is one of the gradient graph that the rules wrote, and not of the forward model."""


@dataclass(frozen=True)
class Result:
    """The verdict of one check. Truthy only for `pass`."""

    status: Status
    reason: Reason | None = None
    message: str = ""
    mismatch: Mismatch | None = None
    judged: int = 0
    """How many gradient elements would be caught with their sign flipped, or are zero on both sides."""
    unjudged: int = 0
    """How many others there are: at a jump, lost in rounding, or left out by a budget."""
    node: str | None = None
    """The node at fault, where it is known."""
    unjudged_tensors: tuple[str, ...] = ()
    """The variables that hold the unjudged elements."""
    tensor: str | None = None
    """The variable whose gradient decided against a pass, or the output that did."""
    in_output: bool = False
    """Whether `tensor` is an output."""
    order: int = 1
    """Of the last derivative that was checked."""
    blame: Blame | None = None
    second_run: SecondRun | None = None
    """If a prepared model goes wrong only once it has run on other inputs: how those differed."""
    disputed: bool = False
    """Whether it is `inconclusive` because the backend may follow another reading of the standard."""
    refusal: str = ""
    """For `error` and `unsupported`: the backend's own words, without what `message` adds to them."""
    condition: Condition | None = None
    """If the ordinary answer was right: the other way of asking under which it was not."""
    tolerated: bool = False
    """Whether some gradient is further off than rounding, and within the caller's `rtol` and `atol`."""
    nested: bool = False
    """For a model: whether the second derivative was that of the engine's own vjp."""

    def __bool__(self) -> bool:
        return self.status == "pass"

    def __str__(self) -> str:
        verdict = f"{self.status} ({self.reason})" if self.reason else self.status
        return f"{verdict}: {self.message}" if self.message else verdict
