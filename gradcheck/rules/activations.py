"""Activation functions. At a kink the slope is the one of least magnitude between those of the two sides."""

import math

from gradcheck.rules import Builder, Gradients, Op, Value, rule, slope, zero_gradient

# The cubic coefficient in the definition of Gelu's tanh approximation.
GELU_CUBIC = 0.044715

# Beyond this, the slope of either Gelu is 0 or 1 to float64, since exp(-40^2 / 2) underflows.
GELU_FLAT = 40

zero_gradient("Hardmax", why="Constant between its jumps.")


def _across_zero(b: Builder, x: Value, left: Value | float, left_at_zero: float, right: float) -> Value:
    """The slope `left` below zero and `right` above it."""
    upper = b.constant(right, x)
    if left_at_zero * right < 0:
        return b.Where(x > 0, upper, b.Where(x < 0, left, b.constant(0, x)))
    return b.Where(x > 0 if abs(left_at_zero) <= abs(right) else x >= 0, upper, left)


def _exp_below_zero(b: Builder, x: Value, scale: float = 1) -> Value:
    """exp(x / scale) where x <= 0. Elsewhere it is 1, so the branch that is not taken cannot overflow."""
    return b.Exp(b.Where(x > 0, 0, x) / scale)


def _exp_of_minus_abs(b: Builder, x: Value) -> Value:
    """Abs would give slope 0 at x = 0, and so a wrong higher derivative. Where takes one smooth side."""
    return b.Exp(b.Where(x < 0, x, -x))


@rule("Relu")
def relu(b: Builder, op: Op) -> Gradients:
    """dX = dY where X > 0, and 0 elsewhere, the kink included."""
    return b.Where(op.output > 0, op.cotangent, 0)


@slope("LeakyRelu")
def leaky_relu(b: Builder, x: Value, y: Value, alpha: float) -> Value:
    """dX = dY where X > 0, and alpha dY where X < 0. At 0: the slope between the two that is nearest 0."""
    return _across_zero(b, x, alpha, alpha, 1)


@rule("PRelu")
def prelu(b: Builder, op: Op) -> Gradients:
    """dX = dY where X > 0, and slope * dY where X < 0; dSlope = dY * min(X, 0), summed back.

    At 0, X gets the slope between the two sides that is nearest 0.
    """
    (x, leak), g = op.inputs, op.cotangent
    return (
        g * b.Where(x < 0, leak, b.Where(x > 0, 1, b.Clip(leak, 0, 1))),
        b.collapse_sum_like(b.Where(x < 0, g * x, 0), leak),
    )


@slope("Elu")
def elu(b: Builder, x: Value, y: Value, alpha: float) -> Value:
    """dX = dY where X > 0, and dY * alpha exp X where X < 0. At 0: the slope between them nearest 0."""
    return _across_zero(b, x, alpha * _exp_below_zero(b, x), alpha, 1)


@slope("Selu")
def selu(b: Builder, x: Value, y: Value, alpha: float, gamma: float) -> Value:
    """dX = gamma dY where X > 0, and dY * gamma alpha exp X where X < 0. At 0: the slope nearest 0."""
    return _across_zero(b, x, gamma * alpha * _exp_below_zero(b, x), gamma * alpha, gamma)


@rule("Celu")
def celu(b: Builder, op: Op) -> Gradients:
    """dX = dY where X > 0, and dY * exp(X / alpha) elsewhere."""
    (x,) = op.inputs
    return b.cast(b.widen(op.cotangent) * _exp_below_zero(b, b.widen(x), op.attr("alpha")), x)


@rule("ThresholdedRelu")
def thresholded_relu(b: Builder, op: Op) -> Gradients:
    """dX = dY where X > alpha, and 0 elsewhere, the jump included."""
    return b.Where(b.widen(op.inputs[0]) > op.attr("alpha"), op.cotangent, 0)


@rule("Shrink")
def shrink(b: Builder, op: Op) -> Gradients:
    """dX = dY where |X| > lambd, and 0 elsewhere, the two edges included."""
    (x,) = op.inputs
    outside = abs(b.widen(x)) > op.attr("lambd")
    if op.attr("lambd") == op.attr("bias") == 0:  # The identity, which has no edge.
        return op.cotangent
    return b.cast(b.Where(outside, b.widen(op.cotangent), 0), x)


@rule("Clip")
def clip(b: Builder, op: Op) -> Gradients:
    """dY goes to X strictly between the bounds, and otherwise to the bound that Y equals, summed.

    Exactly at a bound X gets 0. Where min >= max everything goes to max.
    """
    x, low, high, g = op.inputs[0], op.input(1), op.input(2), op.cotangent
    d_low = d_high = None
    if high is not None:
        capped = op.output >= high
        d_high, g = b.collapse_sum_like(b.Where(capped, g, 0), high), b.Where(capped, 0, g)
    if low is not None:
        raised = x <= low
        d_low, g = b.collapse_sum_like(b.Where(raised, g, 0), low), b.Where(raised, 0, g)
    return g, d_low, d_high


@slope("Sigmoid")
def sigmoid(b: Builder, x: Value, y: Value | None) -> Value:
    """dX = dY * Y (1 - Y), computed as E / (1 + E)^2 with E = exp(-|X|), which is accurate in both tails."""
    e = _exp_of_minus_abs(b, x)
    return e / (1 + e) ** 2


@slope("Tanh")
def tanh(b: Builder, x: Value, y: Value) -> Value:
    """dX = dY * (1 - Y^2), computed as four times Sigmoid's slope at 2 X, which is accurate in both tails."""
    return 4 * sigmoid(b, 2 * x, None)


@rule("HardSigmoid")
def hard_sigmoid(b: Builder, op: Op) -> Gradients:
    """dX = alpha dY where 0 < alpha X + beta < 1, and 0 elsewhere, both kinks included."""
    line = b.widen(op.inputs[0]) * op.attr("alpha") + op.attr("beta")
    return b.Where((line > 0) & (line < 1), op.cotangent * op.attr("alpha"), 0)


@slope("HardSwish")
def hard_swish(b: Builder, x: Value, y: Value) -> Value:
    """dX = 0 where X <= -3, dY where X >= 3, and dY * (X / 3 + 1 / 2) between."""
    return b.Where(x <= -3, 0, b.Where(x >= 3, 1, x / 3 + 0.5))


@slope("Softplus")
def softplus(b: Builder, x: Value, y: Value | None) -> Value:
    """dX = dY * sigmoid X."""
    e = _exp_of_minus_abs(b, x)  # Runtimes' Sigmoid is accurate only to the rounding of 1.
    return b.Where(x < 0, e, 1) / (1 + e)


@rule("Softsign")
def softsign(b: Builder, op: Op) -> Gradients:
    """dX = dY / (1 + |X|)^2."""
    root = 1 + abs(op.inputs[0])
    return op.cotangent / root / root


@slope("Mish")
def mish(b: Builder, x: Value, y: Value) -> Value:
    """dX = dY * (T + X (1 - T^2) sigmoid X), with T = tanh softplus X."""
    wide = b.widen(x)
    t = b.Tanh(b.Softplus(wide))
    return b.cast(t + wide * ((1 - t * t) * b.Sigmoid(wide)), x)


@slope("Swish")
def swish(b: Builder, x: Value, y: Value | None, alpha: float) -> Value:
    """dX = dY * S (1 + alpha X (1 - S)), with S = sigmoid(alpha X)."""
    wide = b.widen(x)
    s = b.Sigmoid(wide * alpha)
    return b.cast(s + wide * (s * (1 - s) * alpha), x)


@slope("Gelu")
def gelu(b: Builder, x: Value, y: Value | None, approximate: str) -> Value:
    """dX = dY * (P + X P'), where P is the normal distribution function, or its tanh approximation."""
    z = b.Clip(b.widen(x), -GELU_FLAT, GELU_FLAT)
    if approximate == "tanh":
        line = math.sqrt(8 / math.pi) * z
        u = line * (1 + GELU_CUBIC * z * z)  # P = (1 + tanh(u / 2)) / 2 = sigmoid u, which does not cancel.
        return b.cast(softplus(b, u, None) + sigmoid(b, u, None) * line * (1 + 3 * GELU_CUBIC * z * z), x)
    density = b.Exp(-0.5 * z * z) / math.sqrt(2 * math.pi)
    return b.cast(0.5 * (1 + b.Erf(z / math.sqrt(2))) + z * density, x)


@rule("SwiGLU")
def swiglu(b: Builder, op: Op) -> Gradients:
    """dA = dY * B * Swish'(A) and dB = dY * Swish(A)."""
    (gate, linear), g = op.inputs, op.cotangent
    return g * (linear * swish(b, gate, None, **op.attrs)), g * (gate * b.Sigmoid(gate * op.attr("alpha")))


@rule("GeGLU")
def geglu(b: Builder, op: Op) -> Gradients:
    """dA = dY * B * Gelu'(A) and dB = dY * Gelu(A)."""
    (gate, linear), g = op.inputs, op.cotangent
    activated = b.cast(b.Gelu(b.widen(gate), **op.attrs), gate)
    return g * (linear * gelu(b, gate, None, **op.attrs)), g * activated


@rule("Softmax")
def softmax(b: Builder, op: Op) -> Gradients:
    """dX = Y * (dY - sum(dY * Y)), summed along the axis."""
    y, g = op.output, op.cotangent
    return y * (g - b.sum(g * y, [op.attr("axis")], keepdims=True))


@rule("LogSoftmax")
def log_softmax(b: Builder, op: Op) -> Gradients:
    """dX = dY - softmax(X) * sum(dY), summed along the axis."""
    g, axis = op.cotangent, op.attr("axis")
    return g - b.Softmax(op.inputs[0], axis=axis) * b.sum(g, [axis], keepdims=True)
