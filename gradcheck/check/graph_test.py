"""A problem with the oracle's answers in full: the form in which an export and a reproducer take it along."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from gradcheck.check.problem import Expected, RuntimeValues
from gradcheck.numeric import Precision
from gradcheck.protos import GradientGraph, required_inputs


@dataclass(frozen=True)
class GraphTest:
    """A model whose outputs include gradients, its inputs, and what it should give."""

    graph: GradientGraph
    inputs: RuntimeValues
    work_out: Callable[[], Expected]
    precision: Precision

    @cached_property
    def answers(self) -> Expected:
        """They take each element in turn."""
        return self.work_out()

    def feeds(self, inputs: RuntimeValues, cotangents: RuntimeValues) -> RuntimeValues:
        """The model's inputs at another point, or with other cotangents."""
        values = inputs | {name: cotangents[y] for y, name in self.graph.cotangents.items()}
        return {name: values[name] for name in required_inputs(self.graph.model)}

    @property
    def expected(self) -> RuntimeValues:
        """By output, in float64. NaN where there is no single right value."""
        return self.answers.outputs | {y: self.answers.gradients[x] for x, y in self.graph.gradients.items()}

    @property
    def allowed(self) -> RuntimeValues:
        return self.answers.output_allowed | {
            y: self.answers.allowed[x] for x, y in self.graph.gradients.items()
        }
