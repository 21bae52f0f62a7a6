"""What the judge has learnt about one set of claimed gradients."""

from dataclasses import dataclass, field

from gradcheck.numeric.function import Array
from gradcheck.numeric.scrutiny import Finding, Scale


@dataclass
class Tally:
    """The running state of one verdict."""

    gradients: dict[str, Array]
    """The claims, as flat float64 arrays."""
    tainted: bool = False
    """Whether a value inside the function is not finite, which the chain rule may rightly turn into NaN."""
    scales: dict[str, Scale] = field(default_factory=dict)
    judged: int = 0
    unjudged: int = 0
    unsampled: int = 0
    """Elements at kinks of a large input, beyond those that were looked at one by one."""
    kinks: dict[str, list[int]] = field(default_factory=dict)
    allowed: dict[tuple[str, int], float] = field(default_factory=dict)
    """The allowed error of the elements that needed more than a kernel's rounding."""
    doubt: Finding | None = None
    fault: Finding | None = None

    def note(self, finding: Finding, count: int = 1) -> None:
        """Take in the finding for a probe that covers `count` elements."""
        if finding.kind == "singular":
            self.unjudged += count
            return
        self.judged += count
        if finding.kind == "wrong":
            if self.fault is None or finding.error > self.fault.error:
                self.fault = finding
        elif finding.kind != "right":
            self.doubt = self.doubt or finding
