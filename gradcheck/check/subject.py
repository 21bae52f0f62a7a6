"""What is examined: a model on an engine, or a Python function."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from gradcheck.check.evidence import Evidence, Malformed
from gradcheck.numeric import (
    Accepted,
    Array,
    Function,
    NumericGradient,
    Precision,
    State,
    VariableGroup,
    in_groups,
)
from gradcheck.result import Condition, Result

Arrays = Mapping[str, Array]
"""Real tensors by name. The items of a sequence and the parts of a complex tensor each have their own."""
AutodiffMode = Literal["reverse", "forward"]


class UnansweredError(Exception):
    """There is no answer to compare. The evidence says why."""

    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence


@dataclass(frozen=True)
class Answer:
    """The gradients that a subject claims for some cotangents."""

    cotangents: Arrays
    gradients: Arrays = field(default_factory=dict)
    outputs: Mapping[str, Any] = field(default_factory=dict)
    """Those that came with the gradients. An engine's have the values that show its draws and branches."""
    malformed: Malformed | None = None
    groups: Mapping[str, VariableGroup] = field(default_factory=dict)
    """In forward mode: the variables that moved in groups, by the name of their steps."""
    only: Arrays | None = None
    """If not all elements are in question: those that are, in the variables that have any."""

    @property
    def claims(self) -> Arrays:
        """The gradients that are in question."""
        return {
            name: gradient
            for name, gradient in self.gradients.items()
            if self.only is None or name in self.only
        }

    def claim_on(self, variable: str) -> str:
        """The name under which a variable has its claims."""
        return next((label for label, group in self.groups.items() if variable in group.weights), variable)

    def counted(self, evidence: Evidence) -> Evidence:
        """With the elements of groups counted apart: a group's slope is no evidence on any one."""
        sizes = {
            name: weights.size for group in self.groups.values() for name, weights in group.weights.items()
        }
        return evidence.leaving_out(sizes, State.GROUPED) if evidence.gradients.counts else evidence

    def measured(
        self,
        function: Function,
        precisions: Mapping[str, Precision],
        seed: int,
        accepted: Accepted | None = None,
    ) -> NumericGradient:
        """The finite differences that this answer is held against."""
        by_claim = {
            self.claim_on(name): precisions[name] for name in sorted(precisions, key=precisions.__getitem__)
        }
        return NumericGradient(in_groups(function, self.groups), self.cotangents, by_claim, seed, accepted)


class Subject(ABC):
    """A function at a point, which can be evaluated precisely, and whose derivatives are under test.

    Whatever it is asked may raise `UnansweredError`. Nothing else that the code under test does raises.
    """

    modes: Sequence[AutodiffMode]
    seed: int

    @property
    @abstractmethod
    def function(self) -> Function:
        """As finite differences see it."""

    @property
    @abstractmethod
    def cotangents(self) -> Arrays:
        """Random ones, for each output."""

    @property
    @abstractmethod
    def dtypes(self) -> Mapping[str, np.dtype[Any]]:
        """Those of the variables in question."""

    @property
    @abstractmethod
    def precisions(self) -> Mapping[str, Precision]:
        """That of each variable's gradient."""

    @property
    @abstractmethod
    def conditions(self) -> Collection[Condition]:
        """The ways in which its gradient can be asked for."""

    @property
    @abstractmethod
    def is_singular(self) -> bool:
        """Whether it has an infinite slope somewhere, which makes NaN of a tangent of zero."""

    @abstractmethod
    def vjp(self, cotangents: Arrays, condition: Condition | None = None) -> Answer:
        """Its gradients. A `condition` says in what form the cotangents arrive, or what happens before."""

    @abstractmethod
    def jvp(self, tangents: Arrays) -> tuple[Mapping[str, Any], Arrays | Malformed]:
        """The outputs that come with them, and the outputs' tangents. `absent` leaves out some tangents."""

    @abstractmethod
    def weigh(self, answer: Answer) -> Evidence:
        """Hold an answer against finite differences."""

    @abstractmethod
    def derivatives(self) -> Iterator["Subject"]:
        """Its gradients or tangents, as functions of its variables and of the cotangents or tangents."""

    def first(self, ask: Callable[[], Answer]) -> tuple[Answer, Evidence]:
        """The answer to the ordinary question, and all the evidence on it."""
        answer = ask()
        return answer, self.weigh(answer)

    def place(self, mode: AutodiffMode) -> tuple[str, ...]:
        """The words with which a message says that it is about this mode, if it needs any."""
        return ()

    def glance_at(self, answer: Answer) -> Evidence:
        """Weigh an answer in which only a fault matters, so that doubt need not be settled."""
        return self.weigh(answer)

    def vjps_at_once(self, parts: Mapping[Condition, Arrays]) -> Sequence[Answer] | None:
        """The gradients for some conditions' cotangents, asked for under all its other conditions as well.

        `None` if that cannot be done, or if something goes wrong.
        """
        return None

    def revisit(self, first: Answer) -> Evidence | None:
        """The evidence that calls at different points affect each other, if there is any."""
        return None

    def weigh_other_outputs(self, first: Answer) -> Evidence | None:
        """The evidence against the outputs that get no cotangent, if there is any."""
        return None

    def confirm(self) -> None:  # noqa: B027 - most subjects have nothing to confirm
        """Before an accusation: make sure that the answers were meant for these questions."""

    def blame(self, result: Result, evidence: Evidence) -> Result:
        """The result with the part at fault named, where that can be found."""
        return result
