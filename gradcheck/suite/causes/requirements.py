"""What a failure needs, as plain data."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum

PLAIN_DTYPE = "float32"


class Kind(Enum):
    """Each with its words. Of two kinds that hold for one subject, the later says more."""

    # Attributes, and the inputs that are settings
    WRITTEN_OUT = "its default {subject} written out"
    SETTING = "{subject} = {value}"
    LEFT_OUT = "{subject} left out"
    ABOVE_ONE = "{subject} above 1"
    NONZERO = "nonzero {subject}"
    SEVERAL = "several {subject}"
    NOT_LEADING = "{subject} other than 0, 1, ..."
    UNEQUAL = "unequal {subject}"
    ASYMMETRIC = "asymmetric {subject}"
    UNSORTED = "{subject} out of order"
    REPEATED = "repeated {subject}"
    NEGATIVE = "negative {subject}"
    EMPTY_SETTING = "empty {subject}"
    RUN_TIME = "{subject} given at run time"
    # A node's inputs and outputs
    INPUT = "the input {subject}"
    NO_INPUT = "no input {subject}"
    INPUT_COUNT = "{bound} or more inputs"
    SAME_INPUT = "one tensor as two inputs"
    OUTPUT = "the output {subject}"
    NO_OUTPUT = "no output {subject}"
    UNUSED_OUTPUT = "an unused output"
    # The graph around it
    COMPUTED_INPUT = "an input that comes from {value}"
    FOLLOWED = "its output read by {value}"
    SHARED_INPUT = "an input that another node also reads"
    RETURNED_TWICE = "one value as two outputs"
    # Shapes
    BROADCAST = "broadcasting"
    EMPTY = "an empty tensor"
    SCALAR = "a scalar"
    UNIT_AXIS = "an axis of length 1"
    RANK_FROM = "rank {bound} or more"
    RANK = "rank {bound}"
    VECTOR = "{value} of rank 1"
    LONG_AXIS = "an axis longer than {bound:,}"
    MANY_ELEMENTS = "more than {bound:,} elements"
    # Values
    SINGULAR = "a singular matrix"
    NOT_FINITE = "an input that is not finite"
    LARGE = "large inputs"
    TINY = "tiny inputs"
    ZERO = "an input of 0"
    PARTICULAR = "particular values"
    TIE = "tied inputs"
    # How the engine is asked
    DTYPE = "{value}"
    OLD_OPSET = "opset {value}"
    NEW_OPSET = "the newer opset {value}"
    SYMBOLIC = "symbolic shapes"
    STORED = "stored weights"
    FED = "fed weights"
    ONLY = "only some gradients asked for"
    SECOND_RUN = "a second run on other {value}"
    SECOND_ORDER = "a second derivative"
    ASKING = "{subject}"
    # True of so many cases that they are named only where nothing else is
    GRADIENT_OF = "the gradient of {value}"
    NEGATIVE_INPUTS = "negative inputs"
    AXIS = "axis {value} of {subject} longer than {bound}"
    # A stored report may have only a requirement's words, with {} for its value
    WORDS = "{words}"
    MINOR_WORDS = "{words!s}"


_ORDER = {kind: place for place, kind in enumerate(Kind)}
_MINOR = (Kind.GRADIENT_OF, Kind.NEGATIVE_INPUTS, Kind.AXIS, Kind.MINOR_WORDS)
SIZES = (Kind.LONG_AXIS, Kind.MANY_ELEMENTS)
VALUES = (Kind.SINGULAR, Kind.NOT_FINITE, Kind.LARGE, Kind.TINY, Kind.ZERO, Kind.PARTICULAR, Kind.TIE)


@dataclass(frozen=True)
class Requirement:
    """Something about a case, without which a failure may go away."""

    kind: Kind
    subject: str = ""
    """An attribute, an input or an output, as the operator's specification calls it."""
    value: str = ""
    bound: int = 0

    @property
    def minor(self) -> bool:
        """Whether it never sets two causes apart."""
        return self.kind in _MINOR

    @property
    def topic(self) -> tuple[Kind, str]:
        """What two failures of one cause have in common. Their values may differ, but for a dtype."""
        if self.kind in (Kind.DTYPE, Kind.SECOND_RUN):
            return self.kind, self.value
        kind = Kind.RANK_FROM if self.kind is Kind.RANK else self.kind
        # Operators spell one thing in the singular or the plural.
        return kind, "axis" if self.subject == "axes" else re.sub(r"(?<!axi)s$", "", self.subject)

    def __str__(self) -> str:
        return self.kind.value.format(**vars(self), words=self.subject.replace("{}", self.value))


POSES = {
    "symbolic": Requirement(Kind.SYMBOLIC),
    "weights": Requirement(Kind.STORED),
    "only": Requirement(Kind.ONLY),
}
FED = Requirement(Kind.FED)
WIRINGS = {
    "derived-shared": Requirement(Kind.SHARED_INPUT),
    "derived-summed": Requirement(Kind.FOLLOWED, value="ReduceSum"),
    "derived-transposed": Requirement(Kind.COMPUTED_INPUT, value="Transpose"),
    "derived-twice": Requirement(Kind.RETURNED_TWICE),
}
"""What these cases put around every operator."""


@dataclass(frozen=True)
class Trigger:
    """What is left of a failure when all that it does not need has been taken away."""

    operators: tuple[str, ...]
    """Empty if any operator will do."""
    conditions: tuple[Requirement, ...]
    """The engine fails with them, and has been seen to pass without each. Reports store this name."""
    reason: str
    """How what is left fails."""
    emitted: bool = False
    """Whether the node is one of the gradient graph that the rules wrote."""
    untested: tuple[Requirement, ...] = ()
    """They hold too, but there was no valid case without them that the engine runs."""

    @property
    def needs(self) -> set[tuple[Kind, str]]:
        return topics(requirement for requirement in self.conditions if not requirement.minor)

    @property
    def may_need(self) -> set[tuple[Kind, str]]:
        return topics((*self.conditions, *self.untested))


def topics(requirements: Iterable[Requirement]) -> set[tuple[Kind, str]]:
    return {requirement.topic for requirement in requirements}


def shared_requirements(triggers: Iterable[Trigger]) -> list[list[Requirement]]:
    """What some failures all need, as a title would name it: each topic with the forms that it takes."""
    triggers = list(triggers)
    forms: dict[tuple[Kind, str], list[Requirement]] = {}
    for trigger in triggers:
        for requirement in trigger.conditions:
            forms.setdefault(requirement.topic, []).append(requirement)
    shared = [topic for topic in forms if all(topic in trigger.may_need for trigger in triggers)]
    major = [topic for topic in shared if topic[0] not in _MINOR]

    def is_implied(kind: Kind, subject: str) -> bool:
        return any(subject == other and _ORDER[kind] < _ORDER[later] for later, other in major)

    kept = [topic for topic in major if not (topic[1] and is_implied(*topic))]
    return [forms[topic] for topic in sorted(kept or shared, key=lambda topic: _ORDER[topic[0]])]
