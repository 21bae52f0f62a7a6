"""RNN, GRU and LSTM: three cells, and one driver for time, direction, layout and sequence lengths."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from gradcheck.oracle import special
from gradcheck.oracle.ops import activations as ops
from gradcheck.oracle.ops.linalg import product
from gradcheck.oracle.registry import Choose, Disputed, kernel
from gradcheck.oracle.values import Array, RuntimeValue, spread_all

Activation: TypeAlias = Callable[[Array], Array]

# The positions of the recurrence weights and of LSTM's peepholes among the inputs.
_R, _P = 2, 7

_CLIPPED_CELL = "the text clips the input of every activation, and onnxruntime not the cell state"
_NO_STEPS = "the last state of a sequence of length 0 may be its first, or zeros as in onnxruntime"


def _float32(value: float) -> float:
    return float(np.float32(value))


# By lower-case name: the function of (x, choose, *parameters), and the defaults of its alpha and beta.
_ACTIVATIONS: dict[str, tuple[Callable[..., Array], tuple[float, ...]]] = {
    "affine": (lambda x, _, alpha, beta: alpha * x + beta, (1.0, 0.0)),
    "elu": (lambda x, choose, alpha: ops.elu(x, alpha=alpha, choose=choose), (1.0,)),
    "hardsigmoid": (
        lambda x, choose, alpha, beta: ops.hard_sigmoid(x, alpha=alpha, beta=beta, choose=choose),
        (_float32(0.2), 0.5),
    ),
    "leakyrelu": (lambda x, choose, alpha: ops.leaky_relu(x, alpha=alpha, choose=choose), (_float32(0.01),)),
    "relu": (lambda x, choose: ops.relu(x, choose=choose), ()),
    "scaledtanh": (lambda x, _, alpha, beta: alpha * np.tanh(beta * x), (1.0, 1.0)),
    "sigmoid": (lambda x, _: special.sigmoid(x), ()),
    "softplus": (lambda x, _: special.softplus(x), ()),
    "softsign": (lambda x, _: ops.softsign(x), ()),
    "tanh": (lambda x, _: np.tanh(x), ()),
    "thresholdedrelu": (lambda x, choose, alpha: np.where(choose(x >= alpha), x, 0), (1.0,)),
}


def _activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float], choose: Choose
) -> list[Activation]:
    """Each function takes the next alpha and the next beta, if it has such a parameter."""

    def bound(function: Callable[..., Array], parameters: list[float]) -> Activation:
        return lambda x: function(x, choose, *parameters)

    supplies, functions = (iter(alphas), iter(betas)), []
    for name in names:
        function, defaults = _ACTIVATIONS[name.lower()]
        functions.append(
            bound(
                function, [next(supply, default) for supply, default in zip(supplies, defaults, strict=False)]
            )
        )
    return functions


@dataclass(frozen=True)
class _Direction:
    """What a cell needs in one direction. Gates lie side by side on the last axis."""

    index: int
    recurrence: Array  # transposed
    bias: Array  # of the recurrence
    activations: list[Activation]
    clip: Activation

    def recur(self, h: Array, gates: slice = slice(None)) -> Array:
        return product(h, self.recurrence[..., gates]) + self.bias[..., gates]

    def activate(self, which: int, x: Array) -> Array:
        return self.activations[which](self.clip(x))


Cell: TypeAlias = Callable[[_Direction, Array, list[Array]], list[Array]]


def _unroll(
    cell: Cell,
    defaults: list[str],
    x: Array,
    w: Array,
    r: Array,
    bias: Array | None = None,
    lengths: Array | None = None,
    initial_h: Array | None = None,
    initial_c: Array | None = None,
    *,
    states: int = 1,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float | None = None,
    direction: str,
    hidden_size: int | None = None,
    layout: int = 0,
    choose: Choose,
    disputed: Disputed,
) -> tuple[Array, ...]:
    """Past its length a sequence keeps its state, and gives zeros."""
    initial = [initial_h, initial_c][:states]
    if layout:
        x, initial = x.swapaxes(1, 2), [start if start is None else start.swapaxes(1, 2) for start in initial]
    (_, steps, batch, _), (_, count, width, hidden) = x.shape, r.shape
    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    if count != len(backwards) or hidden_size not in (None, hidden):
        raise ValueError(f"R has shape {r.shape[1:]}, which fits neither direction nor hidden_size")
    functions = _activations(activations or defaults * count, activation_alpha, activation_beta, choose)
    clipped = np.asarray if clip is None else partial(ops.clip, min=-clip, max=clip, choose=choose)
    bias = np.zeros((1, count, 2 * width)) if bias is None else bias
    zeros = np.zeros((1, batch, hidden))
    histories, finals = [], []
    for index, reverse in enumerate(backwards):
        own = functions[index * len(defaults) : (index + 1) * len(defaults)]
        setting = _Direction(index, r[:, index].swapaxes(1, 2), bias[:, index, None, width:], own, clipped)
        driven = product(x, w[:, index].swapaxes(1, 2)) + bias[:, index, None, None, :width]
        state, history = [zeros if start is None else start[:, index] for start in initial], [zeros] * steps
        for t in range(steps)[:: -1 if reverse else 1]:
            new = cell(setting, driven[:, t], state)
            if lengths is None:
                state, history[t] = new, new[0]
            else:
                running = (t < lengths)[:, None]
                state = [np.where(running, *pair) for pair in zip(new, state, strict=True)]
                history[t] = np.where(running, new[0], 0)
        histories.append(np.stack(spread_all(history), 1) if steps else zeros[:, None][:, :0])
        if (
            lengths is not None
            and not lengths.all()
            and any(start is not None for start in initial)
            and disputed(_NO_STEPS)
        ):
            state = [np.where(lengths[:, None] > 0, part, 0) for part in state]
        finals.append(state)
    y = np.stack(spread_all(histories), 2)
    last = [np.stack(spread_all(column), 2 if layout else 1) for column in zip(*finals, strict=True)]
    return np.moveaxis(y, 3, 1) if layout else y, *last


@kernel("RNN", does="recur", fixed=(4,), chained=True)
def rnn(*inputs: RuntimeValue, choose: Choose, disputed: Disputed, **attributes: Any) -> tuple[Array, ...]:
    def cell(direction: _Direction, driven: Array, state: list[Array]) -> list[Array]:
        return [direction.activate(0, driven + direction.recur(state[0]))]

    return _unroll(cell, ["Tanh"], *inputs, choose=choose, disputed=disputed, **attributes)


@kernel("GRU", does="recur", fixed=(4,), chained=True)
def gru(
    *inputs: RuntimeValue, linear_before_reset: int, choose: Choose, disputed: Disputed, **attributes: Any
) -> tuple[Array, ...]:
    hidden = inputs[_R].shape[-1]
    gates, rest = slice(2 * hidden), slice(2 * hidden, None)

    def cell(direction: _Direction, driven: Array, state: list[Array]) -> list[Array]:
        (h,) = state
        both = direction.activate(0, driven[..., gates] + direction.recur(h, gates))
        update, reset = both[..., :hidden], both[..., hidden:]
        recalled = (
            reset * direction.recur(h, rest) if linear_before_reset else direction.recur(reset * h, rest)
        )
        return [(1 - update) * direction.activate(1, driven[..., rest] + recalled) + update * h]

    return _unroll(cell, ["Sigmoid", "Tanh"], *inputs, choose=choose, disputed=disputed, **attributes)


@kernel("LSTM", does="recur", fixed=(4,), chained=True)
def lstm(
    *inputs: RuntimeValue, input_forget: int, choose: Choose, disputed: Disputed, **attributes: Any
) -> tuple[Array, ...]:
    """`clip` bounds the four gates' inputs, not the cell state. Coupled gates have forget = 1 - input."""
    hidden, peepholes = inputs[_R].shape[-1], inputs[_P] if len(inputs) > _P else None
    clip = attributes.get("clip")

    def cell(direction: _Direction, driven: Array, state: list[Array]) -> list[Array]:
        h, c = state
        total = driven + direction.recur(h)

        def gate(number: int, c: Array) -> Array:
            part = slice(number * hidden, (number + 1) * hidden)
            if peepholes is None:
                return direction.activate(0, total[..., part])
            return direction.activate(0, total[..., part] + peepholes[:, direction.index, None, part] * c)

        admit = gate(0, c)
        c = (1 - admit if input_forget else gate(2, c)) * c + admit * direction.activate(
            1, total[..., 3 * hidden :]
        )
        is_clipped = clip is not None and (np.abs(c) >= clip).any() and disputed(_CLIPPED_CELL)
        return [gate(1, c) * (direction.activate(2, c) if is_clipped else direction.activations[2](c)), c]

    return _unroll(
        cell,
        ["Sigmoid", "Tanh", "Tanh"],
        *inputs[:_P],
        states=2,
        choose=choose,
        disputed=disputed,
        **attributes,
    )
