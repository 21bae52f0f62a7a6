"""A problem with the oracle's answers worked out beforehand, for use where gradcheck is not."""

from dataclasses import dataclass

from gradcheck.check.problem import Expected, Values
from gradcheck.numeric import Precision
from gradcheck.protos import GradientGraph


@dataclass(frozen=True)
class Trial:
    """A model whose outputs include gradients, its inputs, and what it should give."""

    graph: GradientGraph
    inputs: Values
    answers: Expected
    precision: Precision

    @property
    def expected(self) -> Values:
        """By output, in float64. NaN where there is no single right value."""
        return self.answers.outputs | {y: self.answers.gradients[x] for x, y in self.graph.gradients.items()}

    @property
    def allowed(self) -> Values:
        return self.answers.output_allowed | {
            y: self.answers.allowed[x] for x, y in self.graph.gradients.items()
        }
