"""Functions of one element, and arithmetic with broadcasting.

Each formula stays accurate where the obvious one cancels or overflows.
"""

import math
from collections.abc import Callable
from functools import reduce

from gradcheck.rules import Builder, Gradients, Op, Value, rule, slope, zero_gradient
from gradcheck.rules.precision import largest_exponent

zero_gradient("Floor", "Ceil", "Round", "Sign", why="Constant between its jumps.")


@rule("Neg")
def neg(b: Builder, op: Op) -> Gradients:
    """dX = -dY."""
    return -op.cotangent


@slope("Abs")
def absolute(b: Builder, x: Value, y: Value) -> Value:
    """dX = dY * sign X, which is 0 at the kink."""
    return b.Sign(x)


@rule("Reciprocal")
def reciprocal(b: Builder, op: Op) -> Gradients:
    """dX = -dY * Y^2."""
    return -op.cotangent * op.output * op.output


@rule("Sqrt")
def sqrt(b: Builder, op: Op) -> Gradients:
    """dX = dY / (2 Y)."""
    return op.cotangent / (op.output * 2)


@slope("Exp")
def exp(b: Builder, x: Value, y: Value) -> Value:
    """dX = dY * Y."""
    return y


@slope("Expm1")
def expm1(b: Builder, x: Value, y: Value) -> Value:
    """dX = dY * exp X."""
    return b.Exp(x)


@rule("Log")
def log(b: Builder, op: Op) -> Gradients:
    """dX = dY / X."""
    return op.cotangent / op.inputs[0]


@rule("Log1p")
def log1p(b: Builder, op: Op) -> Gradients:
    """dX = dY / (1 + X)."""
    return op.cotangent / (1 + op.inputs[0])


@slope("Erf")
def erf(b: Builder, x: Value, y: Value) -> Value:
    """dX = dY * 2 / sqrt(pi) * exp(-X^2)."""
    return b.Exp(math.log(2 / math.sqrt(math.pi)) - x * x)


@slope("Sin")
def sin(b: Builder, x: Value, y: Value) -> Value:
    """dX = dY * cos X."""
    return b.Cos(x)


@slope("Cos")
def cos(b: Builder, x: Value, y: Value) -> Value:
    """dX = -dY * sin X."""
    return -b.Sin(x)


@slope("Tan")
def tan(b: Builder, x: Value, y: Value) -> Value:
    """dX = dY * (1 + Y^2)."""
    return 1 + y * y


@rule("Asin", "Acos")
def asin(b: Builder, op: Op) -> Gradients:
    """dX = dY / sqrt((1 - X)(1 + X)) for Asin, and its negative for Acos."""
    (x,) = op.inputs
    gradient = op.cotangent / b.Sqrt((1 - x) * (1 + x))
    return gradient if op.name == "Asin" else -gradient


def _hypotenuse(b: Builder, x: Value) -> Value:
    """sqrt(1 + x^2), scaled by a piecewise constant so that the square cannot overflow."""
    scale = b.Floor(abs(x)) + 1
    return scale * b.Sqrt((1 / scale) ** 2 + (x / scale) ** 2)


@rule("Atan")
def atan(b: Builder, op: Op) -> Gradients:
    """dX = dY / (1 + X^2)."""
    root = _hypotenuse(b, op.inputs[0])
    return op.cotangent / root / root


@slope("Sinh")
def sinh(b: Builder, x: Value, y: Value) -> Value:
    """dX = dY * cosh X."""
    return b.Cosh(x)


@slope("Cosh")
def cosh(b: Builder, x: Value, y: Value) -> Value:
    """dX = dY * sinh X."""
    return b.Sinh(x)


@rule("Tanh")
def tanh(b: Builder, op: Op) -> Gradients:
    """dX = dY * (1 - Y^2), computed as dY / cosh(X)^2, which is accurate in both tails."""
    x = b.widen(op.inputs[0])
    bounded = b.Clip(x, -largest_exponent(x), largest_exponent(x))
    root = (b.Exp(bounded) + b.Exp(-bounded)) * 0.5  # Engines' slope of 1 / exp X overflows far below zero.
    return b.cast(b.widen(op.cotangent) / root / root, op.output)


@rule("Asinh")
def asinh(b: Builder, op: Op) -> Gradients:
    """dX = dY / sqrt(1 + X^2)."""
    return op.cotangent / _hypotenuse(b, op.inputs[0])


@rule("Acosh")
def acosh(b: Builder, op: Op) -> Gradients:
    """dX = dY / (sqrt(X - 1) sqrt(X + 1))."""
    (x,) = op.inputs
    return op.cotangent / (b.Sqrt(x - 1) * b.Sqrt(x + 1))


@rule("Atanh")
def atanh(b: Builder, op: Op) -> Gradients:
    """dX = dY / ((1 - X)(1 + X))."""
    (x,) = op.inputs
    return op.cotangent / ((1 - x) * (1 + x))


def summed_back(b: Builder, op: Op, *terms: Callable[[], Value] | None) -> Gradients:
    """Each wanted input's term, summed over the axes along which that input was broadcast."""
    return [
        b.collapse_sum_like(term(), x) if term and op.wants(index) else None
        for index, (x, term) in enumerate(zip(op.inputs, terms, strict=True))
    ]


@rule("Add", "Sum")
def add(b: Builder, op: Op) -> Gradients:
    """Each input gets dY, summed back over its broadcast axes."""
    return [b.collapse_sum_like(op.cotangent, x) if op.wants(i) else None for i, x in enumerate(op.inputs)]


@rule("Mean")
def mean(b: Builder, op: Op) -> Gradients:
    """Each of the n inputs gets dY / n, summed back over its broadcast axes."""
    share = op.cotangent / len(op.inputs)
    return [b.collapse_sum_like(share, x) for x in op.inputs]


@rule("Sub")
def sub(b: Builder, op: Op) -> Gradients:
    """dA = dY and dB = -dY, each summed back over its broadcast axes."""
    left, right = op.inputs
    return b.collapse_sum_like(op.cotangent, left), -b.collapse_sum_like(op.cotangent, right)


@rule("Mul")
def mul(b: Builder, op: Op) -> Gradients:
    """dA = dY * B and dB = dY * A, each summed back over its broadcast axes."""
    left, right = op.inputs
    return summed_back(b, op, lambda: op.cotangent * right, lambda: op.cotangent * left)


@rule("Div")
def div(b: Builder, op: Op) -> Gradients:
    """dA = dY / B and dB = -dY * Y / B, each summed back over its broadcast axes."""
    numerator, denominator = op.inputs
    scaled = op.cotangent / denominator
    return b.collapse_sum_like(scaled, numerator), -b.collapse_sum_like(scaled * op.output, denominator)


@rule("Mod")
def mod(b: Builder, op: Op) -> Gradients:
    """dA = dY and dB = -dY * Q, with the whole quotient Q = (A - Y) / B. At a jump: the side that Y is on."""
    dividend, divisor = op.inputs
    g = op.cotangent
    negated = b.Round((b.widen(op.output) - b.widen(dividend)) / b.widen(divisor))
    return summed_back(b, op, lambda: g, lambda: g * b.cast(negated, g))


@rule("Pow")
def power(b: Builder, op: Op) -> Gradients:
    """dX = dZ * Y * X^(Y-1) and dY = dZ * Z * log X, each summed back over its broadcast axes.

    dX is 0 where Y = 0, also at X = 0. dY is 0 at X = 0, and undefined for a negative X.
    """
    base, exponent = op.inputs
    g = op.cotangent

    def d_base() -> Value:
        if exponent.const is not None and exponent.const.shape == () and not op.wants(1):
            n = float(exponent.const)
            return g * 0 if n == 0 else g if n == 1 else g * n * base ** (n - 1)
        # The exponent may be wider than the base, and Y - 1 would round in a 16-bit type.
        wide = exponent if exponent.is_float and exponent.dtype.itemsize > base.dtype.itemsize else base
        n_wide = b.cast(exponent, b.widen(wide))
        x = b.cast(base, n_wide)
        return g * b.cast(n_wide * b.Where(b.Equal(n_wide, 0) & b.Equal(x, 0), 1, x) ** (n_wide - 1), base)

    def d_exponent() -> Value:
        wide = base if base.dtype.itemsize > exponent.dtype.itemsize else exponent
        x = b.cast(base, wide)
        return b.cast(b.cast(g * op.output, wide) * b.Log(b.Where(b.Equal(x, 0), 1, x)), exponent)

    return summed_back(b, op, d_base, d_exponent)


@rule("Max", "Min")
def extremum(b: Builder, op: Op) -> Gradients:
    """dY goes to the input that equals Y. Inputs that tie share it evenly."""
    chosen = [b.Equal(x, op.output) for x in op.inputs]
    share = op.cotangent / reduce(Value.__add__, (b.cast(mask, op.output) for mask in chosen))
    return [
        b.collapse_sum_like(b.Where(mask, share, 0), x) for x, mask in zip(op.inputs, chosen, strict=True)
    ]


@rule("Where")
def where(b: Builder, op: Op) -> Gradients:
    """dY goes to the input that was selected, summed back over its broadcast axes."""
    condition, g = op.inputs[0], op.cotangent
    return summed_back(b, op, None, lambda: b.Where(condition, g, 0), lambda: b.Where(condition, 0, g))
