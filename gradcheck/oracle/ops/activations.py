"""Activations, and the softmax family.

With a kink at zero, the branch is True on the positive side. NaN counts as positive, so it gets through.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from gradcheck.oracle import special
from gradcheck.oracle.compiler import NodeInfo
from gradcheck.oracle.registry import Choose, kernel
from gradcheck.oracle.values import FLOAT64, Array, align, axis_of, matrix, onto

# The cubic term of Gelu's tanh approximation, from the operator's text.
_GELU_CUBIC = 0.044715


@kernel("Relu")
def relu(x: Array, *, choose: Choose) -> Array:
    positive = ~(x <= 0)
    chosen = choose(positive)
    return np.maximum(x, 0) if chosen is positive else np.where(chosen, x, 0)


@kernel("LeakyRelu")
def leaky_relu(x: Array, *, alpha: float, choose: Choose) -> Array:
    return np.where(choose(~(x <= 0)), x, alpha * x)


@kernel("PRelu")
def prelu(x: Array, slope: Array, *, choose: Choose) -> Array:
    return np.where(choose(~(x <= 0)), x, onto(slope, x) * x)


@kernel("ThresholdedRelu")
def thresholded_relu(x: Array, *, alpha: float, choose: Choose) -> Array:
    return np.where(choose(~(x <= alpha)), x, 0)


@kernel("Elu", absolute=True)
def elu(x: Array, *, alpha: float, choose: Choose) -> Array:
    return np.where(choose(~(x <= 0)), x, alpha * np.expm1(x))


@kernel("Selu", absolute=True)
def selu(x: Array, *, alpha: float, gamma: float, choose: Choose) -> Array:
    return gamma * elu(x, alpha=alpha, choose=choose)


@kernel("Celu", absolute=True)
def celu(x: Array, *, alpha: float, choose: Choose) -> Array:
    return np.where(choose(~(x <= 0)), x, alpha * np.expm1(x / alpha))


def _unit_clip(x: Array, choose: Choose) -> Array:
    """The branch is -1 at 0, 1 at 1 and 0 between."""
    side = choose((x > 1).view(np.int8) - (x < 0).view(np.int8))
    return np.where(side == 0, x, side > 0)


@kernel("HardSigmoid")
def hard_sigmoid(x: Array, *, alpha: float, beta: float, choose: Choose) -> Array:
    return _unit_clip(alpha * x + beta, choose)


@kernel("HardSwish")
def hard_swish(x: Array, *, choose: Choose) -> Array:
    return x * _unit_clip((x + 3) / 6, choose)


@kernel("Shrink")
def shrink(x: Array, *, bias: float, lambd: float, choose: Choose) -> Array:
    """The branch is -1 below -lambd, 1 above lambd and 0 between."""
    side = choose(np.where(x < -lambd, np.int8(-1), (~(x <= lambd)).view(np.int8)))
    return np.where(side == 0, 0, x - side * bias).astype(x.dtype, copy=False)


@kernel("Clip")
def clip(
    x: Array, min: Array | float | None = None, max: Array | float | None = None, *, choose: Choose
) -> Array:
    """The branch is -1 at the lower bound, 1 at the upper one and 0 between. The upper wins if they cross."""
    x, low, high = align(x, *(x if bound is None else np.atleast_1d(bound) for bound in (min, max)))
    below = x < low
    above = np.where(below, low, x) > high if max is not None else np.False_
    side = np.where(above, np.int8(1), -below.view(np.int8))
    if x.dtype == FLOAT64:
        side = choose(side)
    return np.where(side > 0, high, np.where(side < 0, low, x))


kernel("Sigmoid", absolute=True)(special.sigmoid)
kernel("Softplus", absolute=True)(special.softplus)


@kernel("Softsign")
def softsign(x: Array) -> Array:
    return x / (1 + np.abs(x))


@kernel("Mish", absolute=True)
def mish(x: Array) -> Array:
    return x * np.tanh(special.softplus(x))


@kernel("Swish", absolute=True)
def swish(x: Array, *, alpha: float) -> Array:
    return x * special.sigmoid(alpha * x)


@kernel("Gelu", absolute=True)
def gelu(x: Array, *, approximate: str) -> Array:
    """1 + erf(u) is erfc(-u) and 1 + tanh(u) is 2 sigmoid(2u), neither of which cancels for negative u."""
    if approximate == "tanh":
        return x * special.sigmoid(math.sqrt(8 / math.pi) * x * (1 + _GELU_CUBIC * x * x))
    if approximate != "none":
        raise ValueError(f"unknown approximation {approximate!r}")
    return 0.5 * x * special.erfc(x * -math.sqrt(0.5))


def _gated(gate: Array, value: Array) -> Array:
    if gate.shape[1:] != value.shape[1:]:
        raise ValueError(f"the shapes {gate.shape[1:]} and {value.shape[1:]} must be equal")
    return gate * value


@kernel("SwiGLU", absolute=True, gated=True)
def swiglu(a: Array, b: Array, *, alpha: float) -> Array:
    return _gated(swish(a, alpha=alpha), b)


@kernel("GeGLU", absolute=True, gated=True)
def geglu(a: Array, b: Array, *, approximate: str) -> Array:
    return _gated(gelu(a, approximate=approximate), b)


def _along(function: Callable[[Array, int], Array], /, x: Array, axis: int, node: NodeInfo) -> Array:
    """Before opset 13 these operators work on all axes from `axis` on, taken together."""
    if node.version >= 13:
        return function(x, axis_of(x, axis))
    y = function(matrix(x, axis_of(x, axis)), 2)
    return y.reshape(len(y), *x.shape[1:])


kernel("Softmax")(partial(_along, special.softmax))
kernel("LogSoftmax")(partial(_along, special.log_softmax))


@kernel("Hardmax", discrete=True)
def hardmax(x: Array, *, axis: int, node: NodeInfo, choose: Choose) -> Array:
    """The branch is the index of the first maximum."""

    def one_hot(x: Array, axis: int) -> Array:
        y = np.zeros_like(x)
        if x.size:
            np.put_along_axis(y, choose(x.argmax(axis, keepdims=True)), 1, axis)
        return y

    return _along(one_hot, x, axis, node)
