"""One working precision for rules that chain many operators or mix float types."""

import math
from collections.abc import Sequence
from functools import wraps

import numpy as np

from gradcheck.graph import FLOAT32, Node
from gradcheck.rules import Builder, Gradients, Op, Value
from gradcheck.rules.context import Update
from gradcheck.rules.registry import RuleFunction


def widened(function: RuleFunction) -> RuleFunction:
    """Run a rule in the widest float type among its inputs, and in at least float32.

    Fused kernels keep their intermediates in float32, so squares, sums and long recurrences that overflow or
    drown in a 16-bit type are fine on the way forward. Each gradient is rounded once, to its input's type.
    """

    @wraps(function)
    def gradient(b: Builder, op: Op) -> Gradients:
        floats = (x.dtype for x in op.inputs if x is not None and x.is_float)
        working = max(FLOAT32, *floats, key=lambda dtype: dtype.itemsize)

        def widen(values: Sequence[Value | None]) -> list[Value | None]:
            return [b.cast(x, working) if x is not None and x.is_float else x for x in values]

        node = Node(op.name, op.node.domain, widen(op.inputs), op.node.attrs)
        node.outputs = widen(op.outputs)
        found = function(b, Op(b, node, widen(op.cotangents), op.wanted))
        assert not isinstance(found, Update)
        pairs = zip([found] if isinstance(found, Value) else found or (), op.inputs, strict=False)
        return [None if g is None or x is None else b.cast(g, x) for g, x in pairs]

    return gradient


def largest_exponent(x: Value) -> int:
    """Up to here, neither exp(x) nor exp(-x) leaves the normal numbers of its type."""
    return math.floor(-math.log(np.finfo(x.dtype).tiny))
