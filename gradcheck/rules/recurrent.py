"""RNN, GRU and LSTM: each is its cell in a Scan over time, and has that Scan's gradient."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import numpy as np

from gradcheck.errors import InputError
from gradcheck.graph import INT64
from gradcheck.rules import Builder, Gradients, Op, Size, Value, rule
from gradcheck.rules.precision import widened

Activation: TypeAlias = Callable[[Value], Value]
# From a step's share of X W^T + Wb and the previous states, the next states. The hidden state is the first.
Cell: TypeAlias = Callable[..., list[Value]]

# Whether each direction runs from the last step to the first.
DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
# The activations that the schemas list, with their parameters' defaults, which are those of the operators of
# the same name. Affine and ScaledTanh are operators no more, and default to changing nothing.
ACTIVATIONS: dict[str, dict[str, float]] = {
    "Relu": {},
    "Tanh": {},
    "Sigmoid": {},
    "Softsign": {},
    "Softplus": {},
    "Affine": {"alpha": 1, "beta": 0},
    "ScaledTanh": {"alpha": 1, "beta": 1},
    "LeakyRelu": {"alpha": float(np.float32(0.01))},
    "ThresholdedRelu": {"alpha": 1},
    "HardSigmoid": {"alpha": float(np.float32(0.2)), "beta": 0.5},
    "Elu": {"alpha": 1},
}


@dataclass(frozen=True)
class _Direction:
    """What the cell of one direction is made from."""

    b: Builder
    recurrence: Value
    bias: Value  # Rb. Wb has been added to the input's product already.
    peepholes: Value | None
    activations: Sequence[Activation]
    clip: float | None
    hidden: Size

    def gates(self, x: Value, first: int, count: int = 1, axis: int = 0) -> Value:
        """The part of `x` that belongs to some adjacent gates."""
        return self.b.Slice(x, [self.hidden * first], [self.hidden * (first + count)], [axis])

    def activate(self, index: int, x: Value) -> Value:
        """A gate's value."""
        return self.activations[index](x if self.clip is None else self.b.Clip(x, -self.clip, self.clip))


@rule("RNN")
@widened
def rnn(b: Builder, op: Op) -> Gradients:
    """Backpropagation through time, as a Scan, of H = f(X W^T + H R^T + Wb + Rb).

    Past its length a sequence keeps its state and gives zeros. At the kinks of an activation or of `clip`,
    the slope is that of the operator of the same name.
    """

    def cell(d: _Direction) -> Cell:
        return lambda x, h: [d.activate(0, x + b.Gemm(h, d.recurrence, d.bias, transB=1))]

    return _through_time(b, op, cell, ["Tanh"])


@rule("GRU")
@widened
def gru(b: Builder, op: Op) -> Gradients:
    """Backpropagation through time, as a Scan, of H = (1 - z) h + z H, with gates as the schema gives them.

    Lengths and kinks are treated as in RNN.
    """

    def cell(d: _Direction) -> Cell:
        for_gates = d.gates(d.recurrence, 0, 2), d.gates(d.bias, 0, 2)
        for_candidate = d.gates(d.recurrence, 2), d.gates(d.bias, 2)

        def step(x: Value, h: Value) -> list[Value]:
            both = d.activate(0, d.gates(x, 0, 2, axis=1) + b.Gemm(h, *for_gates, transB=1))
            update, reset = b.split(both, 1, 2)
            if op.attr("linear_before_reset"):
                carried = reset * b.Gemm(h, *for_candidate, transB=1)
            else:
                carried = b.Gemm(reset * h, *for_candidate, transB=1)
            return [(1 - update) * d.activate(1, d.gates(x, 2, axis=1) + carried) + update * h]

        return step

    return _through_time(b, op, cell, ["Sigmoid", "Tanh"])


@rule("LSTM")
@widened
def lstm(b: Builder, op: Op) -> Gradients:
    """Backpropagation through time, as a Scan, of C = f C + i c and H = o h(C), with the schema's gates.

    `input_forget` sets f = 1 - i, and `clip` bounds what enters the four gates but not C, as in onnxruntime.
    Lengths and kinks are treated as in RNN.
    """

    def cell(d: _Direction) -> Cell:
        p_i, p_o, p_f = (None, None, None) if d.peepholes is None else b.split(d.peepholes, 0, 3)

        def gate(total: Value, peephole: Value | None, c: Value) -> Value:
            return d.activate(0, total if peephole is None else total + peephole * c)

        def step(x: Value, h: Value, c: Value) -> list[Value]:
            i, o, f, candidate = b.split(x + b.Gemm(h, d.recurrence, d.bias, transB=1), 1, 4)
            admit = gate(i, p_i, c)
            keep = 1 - admit if op.attr("input_forget") else gate(f, p_f, c)
            c = keep * c + admit * d.activate(1, candidate)
            return [gate(o, p_o, c) * d.activations[2](c), c]

        return step

    return _through_time(b, op, cell, ["Sigmoid", "Tanh", "Tanh"], states=2)


def _through_time(
    b: Builder, op: Op, cell: Callable[[_Direction], Cell], defaults: list[str], states: int = 1
) -> Gradients:
    """The gradients of a recurrent operator whose cell has these default activations."""
    if (directions := DIRECTIONS.get(op.attr("direction"))) is None:
        raise InputError(f"the direction is {op.attr('direction')!r}, not one of {', '.join(DIRECTIONS)}")
    activations = _activations(b, op, defaults * len(directions))
    batch_first = op.attr("layout")

    def forward(*inputs: Value) -> list[Value]:
        x, weights, recurrence = inputs[:3]
        optional = dict(enumerate(inputs)).get
        bias, lengths, peepholes = optional(3), optional(4), optional(7)
        initial = [optional(5 + state) for state in range(states)]
        x = b.Transpose(x, perm=[1, 0, 2]) if batch_first else x
        steps, batch, features = (b.dim(x, axis) for axis in range(3))
        hidden, width = b.dim(recurrence, 2), b.dim(recurrence, 1)
        running = []
        if lengths is not None:
            running = [b.Unsqueeze(b.arange(steps), [1, 2]) < b.Unsqueeze(b.cast(lengths, INT64), [1])]
            x = b.Where(running[0], x, 0)  # The padding may hold anything, NaN included.
        rows = b.reshape(x, [steps * batch, features])

        def run(index: int, reverse: bool) -> list[Value]:
            def own(stacked: Value, *shape: Size, axis: int = 0) -> Value:
                return b.hint(b.reshape(b.slice(stacked, axis, index, index + 1), shape), shape)

            biases = b.full([2 * width], 0, x) if bias is None else own(bias, 2 * width)
            input_bias, recurrent_bias = b.split(biases, 0, 2)
            direction = _Direction(
                b,
                own(recurrence, width, hidden),
                recurrent_bias,
                None if peepholes is None else own(peepholes, 3 * hidden),
                activations[index * len(defaults) :],
                op.attr("clip"),
                hidden,
            )
            start = [
                b.hint(b.full([batch, hidden], 0, x), [batch, hidden])
                if state is None
                else own(state, batch, hidden, axis=1 if batch_first else 0)
                for state in initial
            ]
            products = b.Gemm(rows, own(weights, width, features), input_bias, transB=1)
            scanned = [b.reshape(products, [steps, batch, width]), *running]
            *last, y = b.scan(partial(_step, b, cell(direction), states), start, scanned, reverse=reverse)
            return [b.hint(y, [steps, batch, hidden]), *last]

        ys, *lasts = zip(*(run(index, reverse) for index, reverse in enumerate(directions)), strict=True)
        y = _stack(b, ys, 1)
        if batch_first:
            return [b.move_axis(y, 2, 0), *(_stack(b, last, 1) for last in lasts)]
        return [y, *(_stack(b, last, 0) for last in lasts)]

    return op.through(forward)


def _step(b: Builder, cell: Cell, count: int, *values: Value) -> list[Value]:
    """The Scan's body: from the states, a step's input and perhaps who is running, the states and Y."""
    before, (x, *running) = values[:count], values[count:]
    after = [b.hint(new, old.shape) for new, old in zip(cell(x, *before), before, strict=True)]
    if not running:
        return [*after, after[0]]
    kept = [b.Where(running[0], new, old) for new, old in zip(after, before, strict=True)]
    return [b.hint(value, before[0].shape) for value in (*kept, b.Where(running[0], after[0], 0))]


def _stack(b: Builder, parts: Sequence[Value], axis: int) -> Value:
    return b.Concat(*(b.Unsqueeze(part, [axis]) for part in parts), axis=axis)


def _activations(b: Builder, op: Op, defaults: list[str]) -> list[Activation]:
    """The node's activations. Each takes the next alpha and the next beta only if it has such a parameter."""
    names = op.attr("activations") or defaults
    if len(names) < len(defaults):
        raise InputError(f"it needs {len(defaults)} activations, and lists {len(names)}")
    given = {key: iter(op.attr(f"activation_{key}", ())) for key in ("alpha", "beta")}
    spelling = {name.lower(): name for name in ACTIVATIONS}
    found: list[Activation] = []
    for written in names:
        if (name := spelling.get(written.lower())) is None:
            raise InputError(f"the activation {written!r} is not one of {', '.join(ACTIVATIONS)}")
        parameters = {key: next(given[key], default) for key, default in ACTIVATIONS[name].items()}
        found.append(partial(_activate, b, name, parameters))
    return found


def _activate(b: Builder, name: str, parameters: dict[str, float], x: Value) -> Value:
    if name == "Affine":
        return x * parameters["alpha"] + parameters["beta"]
    if name == "ScaledTanh":
        return b.Tanh(x * parameters["beta"]) * parameters["alpha"]
    if name == "ThresholdedRelu":  # Unlike the operator of that name, it keeps x at the threshold.
        return b.Where(x >= parameters["alpha"], x, 0)
    return b.op(name, x, domain="", **parameters)
