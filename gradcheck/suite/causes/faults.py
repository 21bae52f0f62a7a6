"""When two failures have the same cause. Reports, `init` and the fuzzer all ask here."""

from dataclasses import dataclass
from functools import cached_property

from gradcheck.result import Result
from gradcheck.suite.causes.requirements import POSES, SIZES, Kind, Requirement, Trigger, shared_requirements
from gradcheck.suite.causes.symptoms import Symptom

# One fault may give a wrong number in one case, and no number or another shape in the next.
_WRONG_GRADIENTS = ("wrong-value", "nan", "shape", "missing")
# A search for a threshold may end this factor apart in two cases.
_SAME_SIZE = 2


@dataclass(frozen=True)
class Fault:
    """A failure, and its trigger if that could be measured."""

    result: Result
    trigger: Trigger | None = None

    @cached_property
    def symptom(self) -> Symptom | None:
        return Symptom.of(self.result)

    def explains(self, other: "Fault") -> bool:
        """Whether the other raises the same exception, or fails alike and needs all that this one does."""
        if self.symptom and self.symptom.signature and self.symptom == other.symptom:
            return True
        mine, theirs = self.trigger, other.trigger
        if not (mine and theirs):
            return False
        if not mine.needs:  # It says too little to speak for a failure that needs more.
            is_alike = (mine.operators, mine.reason) == (theirs.operators, theirs.reason)
            return is_alike and mine.reason != "exception" and theirs.needs <= {POSES["only"].topic}
        if not (mine.needs <= theirs.may_need and _agree_on_sizes(mine, theirs)):
            return False
        if set(mine.operators) <= set(theirs.operators):
            return mine.reason == theirs.reason or {mine.reason, theirs.reason} <= set(_WRONG_GRADIENTS)
        return mine.reason == theirs.reason != "exception" and _named(mine) == _named(theirs)


def _agree_on_sizes(mine: Trigger, theirs: Trigger) -> bool:
    bounds = [
        requirement.bound + 1
        for requirement in (*mine.conditions, *theirs.conditions)
        if requirement.kind in SIZES
    ]
    return max(bounds, default=0) < _SAME_SIZE * min(bounds, default=1)


def _named(trigger: Trigger) -> set[object]:
    """For another operator. A name such as `mode` may mean something else there, so its word counts too."""

    def name(requirement: Requirement) -> object:
        is_word = (
            requirement.kind in (Kind.SETTING, Kind.FOLLOWED, Kind.COMPUTED_INPUT)
            and requirement.value[:1].isalpha()
        )
        return requirement.topic, requirement.value if is_word else None

    return {name(forms[0]) for forms in shared_requirements([trigger])}
