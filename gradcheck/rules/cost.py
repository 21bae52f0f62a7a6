"""When a rule takes a formula that is faster on large tensors.

A product is several times faster than a selection or a scatter. But it turns an infinite cotangent times zero
into NaN, so it serves only where the cotangent has come through no operator with an unbounded slope.
"""

import math

from gradcheck.graph import Node, Size, Value
from gradcheck.rules.context import Builder

# Elements. Below this, the time goes on starting each node, so the formula with the fewest is the best.
LARGE = 2**14
# Elements in all, and in a row, from which merging rows pays for its sort, and for needing a Loop.
MANY_ELEMENTS, LONG_ROW = 2**19, 16
# What a symbolic size counts as: a small batch.
_UNKNOWN_SIZE = 8

_STEEP = {
    *("Acos", "Acosh", "Asin", "Atanh", "Cosh", "CumProd", "Div", "Exp", "Expm1", "Log", "Log1p", "Mod"),
    *("Pow", "Reciprocal", "ReduceLogSum", "ReduceProd", "Sinh", "Sqrt", "Tan"),
}


def likely_size(x: Value) -> int:
    """A guess at the number of elements."""
    return math.prod(n if isinstance(n, int) else _UNKNOWN_SIZE for n in x.shape or ())


def is_large(x: Value) -> bool:
    return x.shape is not None and likely_size(x) >= LARGE


def is_worth_merging(x: Value, width: Size) -> bool:
    """Whether to merge the rows of this width that a tensor holds."""
    return isinstance(width, int) and width >= LONG_ROW and likely_size(x) >= MANY_ELEMENTS


def keeps_finite(node: Node) -> bool:
    """Whether the node's gradients are finite wherever its operands and cotangents are."""
    if node.op_type == "Div" and (divisor := node.inputs[1]) is not None and divisor.const is not None:
        return bool(divisor.const.all())
    return not (node.domain or node.graphs or node.op_type in _STEEP)


def may_multiply(b: Builder, g: Value) -> bool:
    """Whether a cotangent is worth multiplying by zeros, and safe to."""
    return g in b.finite and is_large(g)


def masked(b: Builder, mask: Value, g: Value) -> Value:
    """`g` where the mask holds, and 0 elsewhere."""
    return g * b.cast(mask, g) if may_multiply(b, g) else b.Where(mask, g, 0)
