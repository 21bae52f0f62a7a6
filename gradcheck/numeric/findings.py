"""What has been learnt about one set of claimed gradients."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Literal

import numpy as np

from gradcheck.numeric.function import Array, Excuse
from gradcheck.numeric.precision import Precision
from gradcheck.numeric.probes import Direction
from gradcheck.numeric.slopes import Slopes
from gradcheck.numeric.tolerance import PASSING_SHARE, Scale, rounding

FindingKind = Literal["agrees", "vague", "differs"]
"""`vague`: rounding explains the error, but would explain a fault as well."""


class State(IntEnum):
    """What the comparison can say of one element. The last two are judged."""

    SKIPPED = 0
    """A budget or a sample left it out, or a fault ended the work."""
    UNTIED = 1
    """It is valid alone, but a budget left out the tie that it shares."""
    NO_SLOPE = 2
    """It is at a jump or an infinite slope, or it feeds only outputs that are not finite."""
    EXCUSED = 3
    """It differs, and no backend could be expected to agree."""
    FAINT = 4
    """Rounding would hide its sign."""
    UNASKED = 5
    """Of a function's argument that is no variable, or that is a mere number and got no gradient."""
    GROUPED = 6
    """Forward mode moved it only together with others."""
    UNTRACED = 7
    """Of a function's output that moves, and that its autodiff does not follow."""
    SPARED = 8
    """A few directions left doubt, and the caller wants no more effort spent."""
    ZERO = 9
    """The claim and the measurement are both as good as zero."""
    JUDGED = 10


@dataclass(frozen=True)
class Finding:
    """What a second look at one claimed slope showed."""

    kind: FindingKind
    state: State
    cause: Excuse | None
    """Why a right backend may differ here."""
    direction: Direction
    claimed: float
    expected: float
    width: float
    allowed: float
    error: float
    """How far the claim is from the valid slopes, relative to their scale."""

    @property
    def is_fault(self) -> bool:
        return self.kind == "differs" and self.cause is None

    is_mirrored: bool = field(default=False, kw_only=True)
    """Whether the claim is the right number with the wrong sign, which no rounding gives."""

    def is_slight(self, precision: Precision) -> bool:
        """Whether its error is too small to hide a fault of the resolution."""
        return self.error < PASSING_SHARE * precision.resolution and not self.is_mirrored

    def agreeing(self, precision: Precision) -> "Finding":
        """With its error put down to the function's own."""
        is_resolved = abs(self.claimed - self.expected) <= PASSING_SHARE * precision.resolution * abs(
            self.expected
        )
        return replace(self, kind="agrees", state=State.JUDGED if is_resolved else State.FAINT)


@dataclass
class Findings:
    """The running state of one comparison."""

    gradients: dict[str, Array]
    """The claims, as flat float64 arrays."""
    excused: Mapping[str, Excuse]
    """Variables in which no difference is a fault."""
    lost: Callable[[Direction], Excuse | None] = lambda direction: None
    """Why an output that a direction feeds is wrong on any backend, if one is."""
    explain: Callable[[Finding], Finding] = lambda finding: finding
    """The last word on a finding that is about to accuse."""
    persists: Callable[[Finding], bool] = lambda finding: False
    """Whether a difference at a kink is the same beside it, where the chain rule holds."""
    only: Mapping[str, Array] = field(default_factory=dict)
    """For some variables, the elements that are in question."""
    states: dict[str, Array] = field(init=False)
    scales: dict[str, Scale] = field(default_factory=dict)
    kinks: dict[str, list[int]] = field(default_factory=dict)
    allowed: dict[tuple[str, int], float] = field(default_factory=dict)
    """The allowed error of the elements that needed more than a kernel's rounding."""
    doubt: Finding | None = None
    fault: Finding | None = None
    is_suspected: bool = False
    """Whether a direction has been off by as much as a fault in one of its elements would make it."""
    is_spared: bool = False
    """Whether some doubt was left as it is, to save effort."""
    is_leaning: bool = False
    """Whether some claim is further off than rounding, and within what the caller accepts."""

    def __post_init__(self) -> None:
        self.states = {name: np.zeros(len(gradient), np.int8) for name, gradient in self.gradients.items()}

    def in_question(self, name: str, point: Array) -> Array:
        """Which elements of a variable a step can move and should."""
        return np.isfinite(point) & self.only.get(name, True)

    def lean(self, slopes: Slopes, claimed: Array, reference: float, precision: Precision) -> bool:
        """Take note of claims that need what the caller accepts, and say whether these do."""
        if not slopes.accepted.any():
            return False
        plain = slopes.bound + rounding(np.maximum(slopes.scale, reference), precision)
        leans = bool((slopes.distance(claimed) > plain).any())
        self.is_leaning |= leans
        return leans

    def is_over(self, name: str) -> bool:
        """Whether more work on a variable can change nothing."""
        return self.fault is not None or (self.doubt is not None and name in self.excused)

    def note(self, finding: Finding, *, covers: bool = True) -> None:
        """Take in a finding, which `covers` the elements of its direction unless it is about their tie."""
        if finding.cause and finding.cause.kind == "kink" and self.persists(finding):
            finding = replace(finding, kind="differs", state=State.JUDGED, cause=None)
        if finding.kind != "agrees":
            causes = (self.excused[part.name] for part in finding.direction if part.name in self.excused)
            finding = replace(
                finding, cause=next(causes, None) or finding.cause or self.lost(finding.direction)
            )
        if finding.is_fault and (self.fault is None or finding.error > self.fault.error):
            finding = self.explain(finding)
        if covers:
            for part in finding.direction:
                self.states[part.name][part.indices] = State.EXCUSED if finding.cause else finding.state
        if finding.is_fault:
            if self.fault is None or finding.error > self.fault.error:
                self.fault = finding
        elif finding.kind != "agrees":
            self.doubt = self.doubt or finding
