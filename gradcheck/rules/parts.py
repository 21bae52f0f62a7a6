"""Working in parts, where a whole table would be out of proportion to the forward pass."""

import math
from collections.abc import Callable

from gradcheck.graph import INVENTED
from gradcheck.rules import Builder, Size, Value

# A rule may hold this many copies of an image at once: as many as the taps of a 3 x 3 x 3 window, the largest
# of the common ones. Beyond that it takes a formula that is slower, or that fewer runtimes support.
MOST_COPIES = 27


def is_few(*factors: Size) -> bool:
    """Whether the product of these is known to be a number of copies that a rule may hold."""
    known = [factor for factor in factors if isinstance(factor, int)]
    return len(known) == len(factors) and math.prod(known) <= MOST_COPIES


def summed(b: Builder, count: Size, term: Callable[[Value], Value], like: Value) -> Value:
    """term(0) + term(1) + ... in the shape of `like`, in a Loop that holds one term at a time."""
    size, shape = [b.size(like)], [b.fresh_name(INVENTED)]  # A size with a name needs no record of each trip.

    def step(trip: Value, total: Value) -> list[Value]:
        return [total + b.hint(b.alias(b.reshape(term(b.ints([trip])), size)), shape)]

    return b.reshape_like(b.loop(count, step, [b.hint(b.full(size, 0, like), shape)])[0], like)
