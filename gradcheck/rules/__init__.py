"""The gradient of each operator. A module added to this package is found without being listed."""

from gradcheck.graph import Size, Value
from gradcheck.rules.context import Builder, Gradients, Op
from gradcheck.rules.registry import (
    Rule,
    differentiable_inputs,
    find_rule,
    no_gradient,
    rule,
    slope,
    zero_gradient,
)

__all__ = [
    "Builder",
    "Gradients",
    "Op",
    "Rule",
    "Size",
    "Value",
    "differentiable_inputs",
    "find_rule",
    "no_gradient",
    "rule",
    "slope",
    "zero_gradient",
]
