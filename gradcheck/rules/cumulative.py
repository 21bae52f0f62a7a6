"""Running sums and products along an axis."""

import math

from gradcheck.graph import END
from gradcheck.rules import Builder, Gradients, Op, Value, rule
from gradcheck.rules.positions import around, fit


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
