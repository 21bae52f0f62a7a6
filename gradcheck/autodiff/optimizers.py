"""Momentum, Adagrad and Adam in standard operators, following the pseudo code in their definitions."""

from collections.abc import Callable

from gradcheck.autodiff.lowering import LOWERINGS
from gradcheck.errors import InputError
from gradcheck.graph import Node, Value
from gradcheck.protos import TRAINING_DOMAIN, default_attributes
from gradcheck.rules import Builder

_Update = Callable[..., tuple[Value, ...]]


def _optimizer(name: str, states: int) -> Callable[[_Update], _Update]:
    """Register `update(b, rate, count, x, g, *states, **attributes)`, which gives one tensor's new values.

    `g` already holds the regulariser's gradient, and `rate` and `count` have the dtype of `x`.
    """

    def register(update: _Update) -> _Update:
        def lowering(b: Builder, node: Node) -> list[Value]:
            inputs = [value for value in node.inputs if value is not None]
            tensors, rest = divmod(len(inputs) - 2, 2 + states)
            if rest or tensors < 1 or len(inputs) < len(node.inputs):
                raise InputError(f"{name} takes R, T and {2 + states} inputs for each tensor that it updates")
            if len(node.outputs) != tensors * (1 + states):
                raise InputError(f"{name} has {1 + states} outputs for each tensor that it updates")
            attributes = {**default_attributes(name, 1, TRAINING_DOMAIN), **node.attrs}
            decay = attributes.pop("norm_coefficient")
            rows = []
            for index in range(tensors):
                x, g, *kept = inputs[2 + index :: tensors]
                rate, count = (_scalar(b, value, x) for value in inputs[:2])
                rows.append(update(b, rate, count, x, x * decay + g if decay else g, *kept, **attributes))
            return [value for column in zip(*rows, strict=True) for value in column]

        LOWERINGS[name] = lowering
        return update

    return register


def _scalar(b: Builder, value: Value, like: Value) -> Value:
    """With rank 0, so that one of shape [1] does not change the shape of a scalar weight."""
    return b.remember(
        ("optimizer scalar", value, like.dtype),
        lambda: b.cast(value if value.shape == () else b.reshape(value, []), like),
    )


@_optimizer("Momentum", states=1)
def _momentum(
    b: Builder, rate: Value, count: Value, x: Value, g: Value, v: Value, alpha: float, beta: float, mode: str
) -> tuple[Value, ...]:
    if mode not in ("standard", "nesterov"):
        raise InputError(f"Momentum's mode is {mode!r}, not 'standard' or 'nesterov'")
    v = v * alpha + (g if beta == 1 else g * b.Where(count > 0, b.constant(beta, x), 1))
    return x - rate * (g + v * alpha if mode == "nesterov" else v), v


@_optimizer("Adagrad", states=1)
def _adagrad(
    b: Builder, rate: Value, count: Value, x: Value, g: Value, h: Value, decay_factor: float, epsilon: float
) -> tuple[Value, ...]:
    h = h + g * g
    rate = rate / (count * decay_factor + 1) if decay_factor else rate
    return x - rate * g / (b.Sqrt(h) + epsilon), h


@_optimizer("Adam", states=2)
def _adam(
    b: Builder,
    rate: Value,
    count: Value,
    x: Value,
    g: Value,
    v: Value,
    h: Value,
    alpha: float,
    beta: float,
    epsilon: float,
    norm_coefficient_post: float,
) -> tuple[Value, ...]:
    def corrected() -> Value:
        first, second = (1 - b.Pow(b.constant(decay, x), count) for decay in (alpha, beta))
        return b.Where(count > 0, rate * b.Sqrt(second) / first, rate)

    v, h = v * alpha + g * (1 - alpha), h * beta + g * g * (1 - beta)
    step = b.remember(("adam rate", rate, count, alpha, beta), corrected) * v / (b.Sqrt(h) + epsilon)
    return (x - step) * (1 - norm_coefficient_post), v, h
