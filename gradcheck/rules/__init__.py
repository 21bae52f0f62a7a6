"""The gradient of each operator. A module added to this package is found without being listed."""

from gradcheck.graph import Size, Value
from gradcheck.rules.context import Builder, Gradients, Op, Update
from gradcheck.rules.cost import is_large
from gradcheck.rules.registry import (
    Rule,
    RuleKind,
    differentiable_inputs,
    find_rule,
    has_rule,
    no_gradient,
    own_operators,
    rule,
    slope,
    zero_gradient,
)

__all__ = [
    "Builder",
    "Gradients",
    "Op",
    "Rule",
    "RuleKind",
    "Size",
    "Update",
    "Value",
    "differentiable_inputs",
    "find_rule",
    "has_rule",
    "is_large",
    "no_gradient",
    "own_operators",
    "rule",
    "slope",
    "zero_gradient",
]
