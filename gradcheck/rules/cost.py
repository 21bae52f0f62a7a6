"""When a rule takes a formula that is faster on large tensors.

Such a formula must give what the plain one does. A product with zeros is several times faster than a
selection or a scatter, but turns an infinite cotangent into NaN. Any cotangent may overflow, so only run time
can choose between them.
"""

import math
from collections.abc import Callable

from gradcheck.graph import Size, Value
from gradcheck.protos import SHORTCUT
from gradcheck.rules.context import Builder

# Elements. Below this, the time goes on starting each node, so the formula with the fewest is the best.
LARGE = 2**14
# Elements in all, and in a row, from which merging rows pays for its sort, and for needing a Loop.
MANY_ELEMENTS, LONG_ROW = 2**19, 16
# Elements from which a product saves far more than an If costs. Smaller graphs need no control flow.
WORTH_A_BRANCH = 2**17
# What a symbolic size counts as: a small batch.
_UNKNOWN_SIZE = 8


def likely_size(x: Value) -> int:
    """A guess at the number of elements."""
    return math.prod(n if isinstance(n, int) else _UNKNOWN_SIZE for n in x.shape or ())


def is_large(x: Value) -> bool:
    return x.shape is not None and likely_size(x) >= LARGE


def is_worth_merging(x: Value, width: Size) -> bool:
    """Whether to merge the rows of this width that a tensor holds."""
    return isinstance(width, int) and width >= LONG_ROW and likely_size(x) >= MANY_ELEMENTS


def is_worth_a_branch(x: Value) -> bool:
    return x.shape is not None and likely_size(x) >= WORTH_A_BRANCH


def faster_if_finite(b: Builder, g: Value, fast: Callable[[], Value], plain: Callable[[], Value]) -> Value:
    """`plain()`, or at run time `fast()` if the cotangent is so small that no sum of it overflows."""
    shortcut, otherwise = b.graph(lambda: [fast()]), b.graph(lambda: [plain()])
    shortcut.name = SHORTCUT
    is_finite = b.ReduceSumSquare(b.widen(g), keepdims=0) < math.inf
    return b.If(is_finite, then_branch=shortcut, else_branch=otherwise)


def masked(b: Builder, mask: Value, g: Value) -> Value:
    """`g` where the mask holds, and 0 elsewhere."""
    if not (is_worth_a_branch(mask) or is_worth_a_branch(g)):
        return b.Where(mask, g, 0)
    return faster_if_finite(b, g, lambda: g * b.cast(mask, g), lambda: b.Where(mask, g, 0))
