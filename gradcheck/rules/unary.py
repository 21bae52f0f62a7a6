"""Elementwise mathematics. Each formula stays accurate where the obvious one would cancel or overflow."""

import math

from gradcheck.rules import Builder, Gradients, Op, Value, rule, slope, zero_gradient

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
