"""The optimizers of the training domain."""

import math
from collections.abc import Iterator

import numpy as np

from gradcheck.oracle.registry import kernel
from gradcheck.oracle.values import Array, align, widen
from gradcheck.protos import TRAINING_DOMAIN


def _per_tensor(rate: Array, inputs: tuple[Array, ...], roles: int) -> Iterator[list[Array]]:
    """The inputs list all tensors, then all their gradients, and so on. Yields the rate and those of one."""
    count = len(inputs) // roles
    return (align(rate, *map(widen, inputs[index::count])) for index in range(count))


def _by_role(rows: list[tuple[Array, ...]], inputs: tuple[Array, ...]) -> tuple[Array, ...]:
    """All new tensors, then all new states, each in the type of the tensor that it belongs to."""
    return tuple(
        y.astype(x.dtype) for column in zip(*rows, strict=True) for y, x in zip(column, inputs, strict=False)
    )


@kernel("Momentum", does="optimize", domain=TRAINING_DOMAIN, fixed=(1,), raw=True)
def momentum(
    rate: Array, step: Array, *inputs: Array, alpha: float, beta: float, mode: str, norm_coefficient: float
) -> tuple[Array, ...]:
    rows: list[tuple[Array, ...]] = []
    for r, x, g, v in _per_tensor(rate, inputs, 3):
        g = norm_coefficient * x + g
        v = alpha * v + (beta if step.item() > 0 else 1) * g
        rows.append((x - r * (g + alpha * v if mode == "nesterov" else v), v))
    return _by_role(rows, inputs)


@kernel("Adagrad", does="optimize", domain=TRAINING_DOMAIN, fixed=(1,), raw=True)
def adagrad(
    rate: Array, step: Array, *inputs: Array, decay_factor: float, epsilon: float, norm_coefficient: float
) -> tuple[Array, ...]:
    rows: list[tuple[Array, ...]] = []
    for r, x, g, h in _per_tensor(widen(rate) / (1 + step.item() * decay_factor), inputs, 3):
        g = norm_coefficient * x + g
        h = h + g * g
        rows.append((x - r * g / (np.sqrt(h) + epsilon), h))
    return _by_role(rows, inputs)


@kernel("Adam", does="optimize", domain=TRAINING_DOMAIN, fixed=(1,), raw=True)
def adam(
    rate: Array,
    step: Array,
    *inputs: Array,
    alpha: float,
    beta: float,
    epsilon: float,
    norm_coefficient: float,
    norm_coefficient_post: float,
) -> tuple[Array, ...]:
    if (count := step.item()) > 0:
        rate = widen(rate) * math.sqrt(1 - beta**count) / (1 - alpha**count)
    rows: list[tuple[Array, ...]] = []
    for r, x, g, v, h in _per_tensor(rate, inputs, 4):
        g = norm_coefficient * x + g
        v, h = alpha * v + (1 - alpha) * g, beta * h + (1 - beta) * g * g
        rows.append(((1 - norm_coefficient_post) * (x - r * v / (np.sqrt(h) + epsilon)), v, h))
    return _by_role(rows, inputs)
