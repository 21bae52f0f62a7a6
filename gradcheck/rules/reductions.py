"""The Reduce operators, and running sums and products along an axis."""

import math
from collections.abc import Callable
from functools import partial

from gradcheck.graph import END
from gradcheck.rules import Builder, Gradients, Op, Size, Value, rule
from gradcheck.rules.positions import around, fit, positions


class ReduceNode:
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
    r = ReduceNode(b, op)
    return b.expand_like(r.g, r.x)


@rule("ReduceMean")
def reduce_mean(b: Builder, op: Op) -> Gradients:
    """dX = dY / n, repeated along the reduced axes, which hold n elements."""
    r = ReduceNode(b, op)
    count = b.maximum(r.count(), 1)
    g = b.widen(r.g)
    return b.expand_like(b.cast(g / b.scalar(count, g), r.x), r.x)


@rule("ReduceMax", "ReduceMin")
def reduce_extremum(b: Builder, op: Op) -> Gradients:
    """dY goes to the element that equals Y. Elements that tie share it evenly."""
    r = ReduceNode(b, op)
    chosen, g = b.Equal(r.x, r.y), b.widen(r.g)
    return b.Where(chosen, b.cast(g / b.Max(r.sum(b.cast(chosen, g)), 1), r.x), 0)


@rule("ReduceL1")
def reduce_l1(b: Builder, op: Op) -> Gradients:
    """dX = dY * sign X, which is 0 at the kink."""
    r = ReduceNode(b, op)
    return r.g * b.Sign(r.x)


@rule("ReduceL2")
def reduce_l2(b: Builder, op: Op) -> Gradients:
    """dX = dY * X / Y, and 0 at the kink where all of X is 0."""
    r = ReduceNode(b, op)
    return r.g * (r.x / b.Where(b.Equal(r.y, 0), math.inf, r.y))


@rule("ReduceSumSquare")
def reduce_sum_square(b: Builder, op: Op) -> Gradients:
    """dX = 2 dY * X."""
    r = ReduceNode(b, op)
    return r.g * 2 * r.x


@rule("ReduceLogSum")
def reduce_log_sum(b: Builder, op: Op) -> Gradients:
    """dX = dY / sum(X), repeated along the reduced axes."""
    r = ReduceNode(b, op)
    return b.expand_like(b.cast(b.widen(r.g) / r.sum(b.widen(r.x)), r.x), r.x)


@rule("ReduceLogSumExp")
def reduce_log_sum_exp(b: Builder, op: Op) -> Gradients:
    """dX = dY * softmax(X) over the reduced axes, and 0 where all of X is minus infinity."""
    r = ReduceNode(b, op)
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
    r = ReduceNode(b, op)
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


@rule("CumSum")
def cum_sum(b: Builder, op: Op) -> Gradients:
    """dX = the running sum of dY in the opposite direction, exclusive if Y is."""
    return b.CumSum(
        op.cotangent, op.inputs[1], exclusive=op.attr("exclusive"), reverse=1 - op.attr("reverse")
    )


@rule("CumProd")
def cum_prod(b: Builder, op: Op) -> Gradients:
    """dX[i] = (X[0] ... X[i-1]) * S[i], where S[i] = dY[i] + X[i+1] * S[i+1].

    If exclusive, dY[i+1] takes the place of dY[i]. Nothing is divided, so zeros are exact at every order.
    """
    (x, axis), reverse = op.inputs, op.attr("reverse")
    factors, g = (_steps(b, value, x, axis) for value in (x, op.cotangent))
    before = b.CumProd(factors, 0, exclusive=1, reverse=reverse)
    sums = _discounted_sums(b, g, factors, exclusive=op.attr("exclusive"), from_end=not reverse)
    return _from_steps(b, before * sums, x)


@rule("LogCumSumExp")
def log_cum_sum_exp(b: Builder, op: Op) -> Gradients:
    """dX[i] = exp(X[i] - Y[i]) * S[i], where S[i] = dY[i] + exp(Y[i] - Y[i+1]) * S[i+1].

    No exponent is positive, so nothing overflows. Where X is minus infinity the gradient is 0.
    """
    terms, g = (_steps(b, value, op.inputs[0], op.attr("axis")) for value in (op.inputs[0], op.cotangent))
    y = b.hint(b.LogCumSumExp(terms), terms.shape)  # A 16-bit output is too coarse to go in an exponent.
    finite = b.Where(b.Equal(y, -math.inf), 0, y)
    previous = fit(b, b.Pad(y, [1, 0, 0, 0, 0, 0], -math.inf), 0, b.dim(y, 0))
    sums = _discounted_sums(b, g, b.Exp(previous - finite), exclusive=False, from_end=True)
    return _from_steps(b, b.Exp(terms - finite) * sums, op.inputs[0])


def _steps(b: Builder, value: Value, x: Value, axis: int | Value) -> Value:
    """A tensor that is shaped like `x`, as [along the axis, before it, after it] in at least float32."""
    return b.transpose(b.reshape(b.widen(value), around(b, x, axis)), [1, 0, 2])


def _from_steps(b: Builder, steps: Value, x: Value) -> Value:
    return b.cast(b.reshape_like(b.transpose(steps, [1, 0, 2]), x), x)


def _discounted_sums(b: Builder, terms: Value, factors: Value, *, exclusive: bool, from_end: bool) -> Value:
    """Running sums of `terms` along axis 0, where a total is multiplied by each factor that it passes."""

    def step(carried: Value, term: Value, factor: Value) -> list[Value]:
        if exclusive:
            return [term + factor * carried, carried]
        total = term + carried
        return [factor * total, total]

    def ordered(x: Value) -> Value:  # onnx.reference cannot scan backwards.
        return b.hint(b.slice(x, 0, -1, -END, -1), x.shape) if from_end else x

    length, *sizes = b.dims(terms)
    # onnxruntime cannot scan an empty axis.
    scanned = [ordered(fit(b, value, 0, b.maximum(length, 1))) for value in (terms, factors)]
    _, sums = b.scan(step, [b.full(sizes, 0, terms)], scanned)
    return fit(b, ordered(sums), 0, length)
