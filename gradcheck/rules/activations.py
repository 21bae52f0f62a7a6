"""Activation functions. At a kink the slope is the one of least magnitude between those of the two sides."""

import math

from gradcheck.rules import Builder, Gradients, Op, Value, rule, slope, zero_gradient
from gradcheck.rules.cost import is_large, is_worth_a_branch, masked
from gradcheck.rules.precision import largest_exponent

# The cubic coefficient in the definition of Gelu's tanh approximation.
GELU_CUBIC = 0.044715

# Up to here its exponential does not overflow. Beyond, its slope is 0 or 1 to within 1e-35 and 1e-250.
GELU_FLAT = {"float32": 10, "float64": 20}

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


@rule("Relu")
def relu(b: Builder, op: Op) -> Gradients:
    """dX = dY where X > 0, and 0 elsewhere, the kink included."""
    return masked(b, op.output > 0, op.cotangent)


@slope("LeakyRelu")
def leaky_relu(b: Builder, x: Value, y: Value, alpha: float) -> Value:
    """dX = dY where X > 0, and alpha dY where X < 0. At 0: the slope between the two that is nearest 0."""
    return (
        b.Max(b.cast(x > 0, x), alpha)
        if is_large(x) and 0 <= alpha <= 1
        else _across_zero(b, x, alpha, alpha, 1)
    )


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
    return masked(b, b.widen(op.inputs[0]) > op.attr("alpha"), op.cotangent)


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
    if low is not None and high is not None and is_worth_a_branch(g) and not (op.wants(1) or op.wants(2)):
        return masked(b, ~((x <= low) | (op.output >= high)), g)
    d_low = d_high = None
    if high is not None:
        capped = op.output >= high
        d_high, g = b.collapse_sum_like(b.Where(capped, g, 0), high), b.Where(capped, 0, g)
    if low is not None:
        raised = x <= low
        d_low, g = b.collapse_sum_like(b.Where(raised, g, 0), low), b.Where(raised, 0, g)
    return g, d_low, d_high


@rule("Sigmoid")
def sigmoid(b: Builder, op: Op) -> Gradients:
    """dX = dY * Y (1 - Y), computed as dY E / (1 + E)^2 with E = exp X, which is accurate in both tails."""
    x = b.widen(op.inputs[0])
    e = b.Exp(b.Clip(x, None, largest_exponent(x)))
    total = 1 + e
    return b.cast(b.widen(op.cotangent) * (e / total) / total, op.output)


@rule("HardSigmoid")
def hard_sigmoid(b: Builder, op: Op) -> Gradients:
    """dX = alpha dY where 0 < alpha X + beta < 1, and 0 elsewhere, both kinks included."""
    x = op.inputs[0]
    line = (
        op.output if is_large(x) and x.dtype.itemsize > 2 else b.widen(x) * op.attr("alpha") + op.attr("beta")
    )
    return masked(b, (line > 0) & (line < 1), op.cotangent) * op.attr("alpha")


@slope("HardSwish")
def hard_swish(b: Builder, x: Value, y: Value) -> Value:
    """dX = 0 where X <= -3, dY where X >= 3, and dY * (X / 3 + 1 / 2) between."""
    return b.Where(x <= -3, 0, b.Where(x >= 3, 1, x / 3 + 0.5))


@slope("Softplus")
def softplus(b: Builder, x: Value, y: Value | None) -> Value:
    """dX = dY * sigmoid X."""
    # Runtimes' Sigmoid is accurate only to the rounding of 1, and Abs would spoil the second derivative at 0.
    e = b.Exp(b.Where(x < 0, x, -x))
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
    wide = b.widen(x)
    if approximate == "tanh":  # P = (1 + tanh(u / 2)) / 2 = 1 / (1 + exp(-u)), which does not cancel.
        z, gain = b.Clip(wide, -(limit := GELU_FLAT[wide.dtype.name]), limit), math.sqrt(8 / math.pi)
        cubic = z * z * (-gain * GELU_CUBIC)
        e = b.Exp(z * (cubic - gain))
        sum_ = 1 + e
        return b.cast((1 + e / sum_ * z * (gain - 3 * cubic)) / sum_, x)
    t = wide * math.sqrt(0.5)
    # HardSigmoid takes one pass less.
    share = b.HardSigmoid(b.Erf(t), alpha=0.5, beta=0.5) if is_large(x) else (b.Erf(t) + 1) * 0.5
    return b.cast(share + t * b.Exp(-math.log(math.pi) / 2 - t * t), x)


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
