"""Activations, with and without parameters."""

from typing import Any

from gradcheck.catalog.strategies.draft import Draft, recipe

_APPROXIMATE = {"approximate": ("tanh", "none")}
_ATTRIBUTES: dict[str, dict[str, tuple[Any, ...]]] = {
    **{op: {} for op in ("HardSwish", "Mish", "Relu", "Sigmoid", "Softplus", "Softsign")},
    "Celu": {"alpha": (2.0, 0.3)},
    "Elu": {"alpha": (2.0, 0.3, 0.0, -1.0)},
    "GeGLU": _APPROXIMATE,
    "Gelu": _APPROXIMATE,
    "HardSigmoid": {"alpha": (0.5, 2.0, -0.25), "beta": (0.0, 0.3, 1.0)},
    "LeakyRelu": {"alpha": (0.3, 2.0, 0.0, -0.5)},
    "Selu": {"alpha": (2.0, 0.3), "gamma": (0.5, 3.0)},
    "Shrink": {"lambd": (1.0, 0.0, 0.3), "bias": (0.5, 1.0, -0.3)},
    "SwiGLU": {"alpha": (2.0, 0.0, -0.5)},
    "Swish": {"alpha": (2.0, 0.0, -0.5)},
    "ThresholdedRelu": {"alpha": (0.0, 0.3, -1.0)},
}


@recipe(*_ATTRIBUTES)
def activation(d: Draft) -> None:
    shape = d.shape()
    inputs = [d.floats(shape) for _ in range(2 if d.op.endswith("GLU") else 1)]
    d.node(*inputs, **{name: d.maybe(*values) for name, values in _ATTRIBUTES[d.op].items()})


@recipe("PRelu")
def prelu(d: Draft) -> None:
    shape = d.shape()
    d.node(d.floats(shape), d.floats(d.broadcastable(shape)))


@recipe("Clip")
def clip(d: Draft) -> None:
    x = d.floats(d.shape())
    if d.opset < 11:
        d.node(x, min=d.maybe(0.0, -1.0, -0.3), max=d.maybe(1.0, 0.0, 0.7))
    elif d.opset < 13:  # Bounds that cross were not defined yet.
        d.node(x, d.optional([], "negative"), d.optional([], "positive"))
    else:
        d.node(x, d.optional([]), d.optional([]))


@recipe("Softmax", "LogSoftmax", "Hardmax")
def softmax(d: Draft) -> None:
    shape = d.shape(1, 4)
    has_default = len(shape) > 1 or d.opset >= 13
    d.node(d.floats(shape), axis=None if has_default and d.rarely() else d.axis(len(shape)))
