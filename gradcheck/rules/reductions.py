"""The Reduce operators."""

import math
from collections.abc import Callable
from functools import partial

from gradcheck.graph import END
from gradcheck.rules import Builder, Gradients, Op, Size, Value, rule
from gradcheck.rules.positions import positions


class Reduction:
    """A Reduce node's input `x`, with its output `y` and cotangent `g` shaped to broadcast against it."""

    def __init__(self, b: Builder, op: Op) -> None:
        self._b = b
        self.x = op.inputs[0]
        self._noop = bool(op.attr("noop_with_empty_axes"))
        axes = op.input(1)
        self._axes = None if axes is None or axes.shape == (0,) else axes
        if self._axes is not None and self._axes.const is not None and self.x.shape is not None:
            self._axes = b.constant(sorted({axis % self.x.rank for axis in self._axes.const.reshape(-1)}))
        self.y, self.g = op.output, op.cotangent
        if self._axes is not None and not op.attr("keepdims"):
            self.y, self.g = (self._ranked(b.Unsqueeze(value, self._axes)) for value in (self.y, self.g))

    def _ranked(self, value: Value) -> Value:
        certain = self._axes is not None and self._axes.static_shape is not None
        if certain and value.shape is None and self.x.shape is not None:
            self._b.hint(value, (None,) * self.x.rank)
        return value

    def count(self) -> Size:
        """How many elements each result combines."""
        b = self._b
        if self._axes is not None and self._axes.const is not None and self.x.shape is not None:
            return b.product(b.dim(self.x, int(axis)) for axis in self._axes.const)
        return b.size(self.x) // b.maximum(b.size(self.y), 1)

    def over(self, kind: str, value: Value) -> Value:
        """Another reduction, such as Sum, over the same axes, which it keeps."""
        if self._axes is None and self._noop:
            return value
        noop = self._noop or None
        return self._ranked(self._b.op(f"Reduce{kind}", value, self._axes, noop_with_empty_axes=noop))

    def sum(self, value: Value) -> Value:
        """The sum over the same axes, which it keeps."""
        return self.over("Sum", value)


@rule("ReduceSum")
def reduce_sum(b: Builder, op: Op) -> Gradients:
    """dX = dY, repeated along the reduced axes."""
    r = Reduction(b, op)
    return b.expand_like(r.g, r.x)


@rule("ReduceMean")
def reduce_mean(b: Builder, op: Op) -> Gradients:
    """dX = dY / n, repeated along the reduced axes, which hold n elements."""
    r = Reduction(b, op)
    count = b.maximum(r.count(), 1)
    g = b.widen(r.g)
    return b.expand_like(b.cast(g / b.scalar(count, g), r.x), r.x)


@rule("ReduceMax", "ReduceMin")
def reduce_extremum(b: Builder, op: Op) -> Gradients:
    """dY goes to the element that equals Y. Elements that tie share it evenly."""
    r = Reduction(b, op)
    chosen, g = b.Equal(r.x, r.y), b.widen(r.g)
    return b.Where(chosen, b.cast(g / b.Max(r.sum(b.cast(chosen, g)), 1), r.x), 0)


@rule("ReduceL1")
def reduce_l1(b: Builder, op: Op) -> Gradients:
    """dX = dY * sign X, which is 0 at the kink."""
    r = Reduction(b, op)
    return r.g * b.Sign(r.x)


@rule("ReduceL2")
def reduce_l2(b: Builder, op: Op) -> Gradients:
    """dX = dY * X / Y, and 0 at the kink where all of X is 0."""
    r = Reduction(b, op)
    return r.g * (r.x / b.Where(b.Equal(r.y, 0), math.inf, r.y))


@rule("ReduceSumSquare")
def reduce_sum_square(b: Builder, op: Op) -> Gradients:
    """dX = 2 dY * X."""
    r = Reduction(b, op)
    return r.g * 2 * r.x


@rule("ReduceLogSum")
def reduce_log_sum(b: Builder, op: Op) -> Gradients:
    """dX = dY / sum(X), repeated along the reduced axes."""
    r = Reduction(b, op)
    return b.expand_like(b.cast(b.widen(r.g) / r.sum(b.widen(r.x)), r.x), r.x)


@rule("ReduceLogSumExp")
def reduce_log_sum_exp(b: Builder, op: Op) -> Gradients:
    """dX = dY * softmax(X) over the reduced axes, and 0 where all of X is minus infinity."""
    r = Reduction(b, op)
    x, y, g = b.widen(r.x), b.widen(r.y), b.widen(r.g)
    masked = b.Equal(y, -math.inf)
    # Y has been rounded, so exp(X - Y) is only proportional to the softmax.
    weights = b.Exp(x - b.Where(masked, 0, y))
    return b.cast(g / b.Where(masked, 1, r.sum(weights)) * weights, r.x)


@rule("ReduceProd")
def reduce_prod(b: Builder, op: Op) -> Gradients:
    """dX = dY * the product of the other elements.

    The smallest element is never divided by, so zeros are exact (up to the third derivative), and a
    product that underflows loses no gradient that does not.
    """
    r = Reduction(b, op)
    return r.g * b.cast(product_of_others(b, b.widen(r.x), r.over), r.x)


def product_of_others(b: Builder, x: Value, over: Callable[[str, Value], Value]) -> Value:
    """For each element, the product of the rest of its group. `over` gives groups' Sum, Prod or Min."""
    order, total = positions(b, x), partial(over, "Sum")
    tied = b.Equal(abs(x), over("Min", abs(x)))
    smallest = b.Equal(order, over("Min", b.Where(tied, order, END)))
    rest = b.Where(smallest, 1, x)
    zero = b.Equal(rest, 0)
    nonzero, zeros, flags = b.Where(zero, 1, rest), b.Where(zero, rest, 0), b.cast(zero, x)
    count = total(flags) - flags
    # One other zero enters as a factor rather than as the constant 0, so that its slope survives.
    factor = b.Where(count < 1, 1, b.Where(count < 2, total(zeros) - zeros, 0))
    others = over("Prod", nonzero) / nonzero * factor
    return b.Where(smallest, over("Prod", rest), total(b.Where(smallest, x, 0)) * others)
