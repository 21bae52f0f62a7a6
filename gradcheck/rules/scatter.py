"""Operators that write updates into a copy of a tensor."""

import math

from gradcheck.graph import END
from gradcheck.rules import Builder, Gradients, Op, Value, rule
from gradcheck.rules.positions import around, flatten, positions


@rule("ScatterElements", "Scatter")
def scatter_elements(b: Builder, op: Op) -> Gradients:
    """Each element of dY goes to the data element and the updates that met there.

    none: all to the update, or to the data if there was none. add: dY to each. mean: dY / their number.
    mul: dY * the product of the others, exact at zeros. max, min: to those that equal Y, in even shares.
    """
    data, indices, _ = op.inputs
    axis, reduction = op.attr("axis"), op.attr("reduction", "none")
    if reduction == "add":
        return op.cotangent, None, b.GatherElements(op.cotangent, indices, axis=axis)
    if reduction == "none":
        d_data, d_updates = _assigned(b, op.cotangent, indices, axis)
        return d_data, None, d_updates
    return _reduced(b, op, flatten(b, b.GatherElements(positions(b, data), indices, axis=axis)))


@rule("ScatterND")
def scatter_nd(b: Builder, op: Op) -> Gradients:
    """Each slice of dY goes to the data slice and the updates that met there.

    none: all to the update, or to the data if there was none. add: dY to each. mean: dY / their number.
    mul: dY * the product of the others, exact at zeros. max, min: to those that equal Y, in even shares.
    """
    (data, indices, updates), g = op.inputs, op.cotangent

    def gather(x: Value) -> Value:
        length = b.dim(indices, -1)
        if not isinstance(length, Value) and length:
            return b.GatherND(x, indices)
        # GatherND refuses empty index tuples, so start each with the index into a new axis of size 1.
        first = b.full([b.shape(indices, 0, -1), 1], 0, indices)
        return b.GatherND(b.Unsqueeze(x, [0]), b.Concat(first, indices, axis=-1))

    if op.attr("reduction") == "add":
        return g, None, gather(g)
    if op.attr("reduction") == "none":
        return b.ScatterND(g, indices, _zeros(b, updates, g)), None, gather(g)
    return _reduced(b, op, flatten(b, gather(positions(b, data))))


@rule("TensorScatter")
def tensor_scatter(b: Builder, op: Op) -> Gradients:
    """The update gets dY where it was written, and the past cache gets dY everywhere else."""
    cache, update, starts, axis = op.inputs[0], op.inputs[1], op.input(2), op.attr("axis")
    before, capacity, after = around(b, cache, axis)
    length, batch = b.dim(update, axis), b.dim(cache, 0)
    slots = b.reshape(b.arange(length), [length, 1])
    if starts is not None:
        slots = slots + b.reshape(starts, [batch, 1, 1, 1])
    if op.attr("mode") == "circular":
        slots = slots % capacity
    between = before // b.maximum(batch, 1)
    g = b.reshape(op.cotangent, [batch, between, capacity, after])
    d_cache, d_update = _assigned(b, g, b.Expand(slots, [batch, between, length, after]), 2)
    return b.reshape_like(d_cache, cache), b.reshape_like(d_update, update)


def _assigned(b: Builder, g: Value, indices: Value, axis: int) -> tuple[Value, Value]:
    """The gradients for the data and the updates of an assignment along one axis."""
    return (
        b.ScatterElements(g, indices, _zeros(b, indices, g), axis=axis),
        b.GatherElements(g, indices, axis=axis),
    )


def _zeros(b: Builder, shaped: Value, typed: Value) -> Value:
    # onnxruntime scatters bfloat16, but cannot Expand it.
    return b.cast(b.full(b.shape(shaped), 0, b.widen(typed)), typed)


class _Groups:
    """The data and the updates as one vector of `members`, grouped by the output element that they go to."""

    def __init__(self, b: Builder, data: Value, updates: Value, targets: Value) -> None:
        self._b = b
        self._count = b.size(data)
        self._group = b.Concat(b.arange(self._count), targets, axis=0)
        self.members = b.Concat(*(flatten(b, b.widen(x)) for x in (data, updates)), axis=0)

    def spread(self, y: Value) -> Value:
        """For each member, its group's element of a tensor that is shaped like the output."""
        return self._b.Gather(flatten(self._b, y), self._group)

    def over(self, reduction: str, values: Value) -> Value:
        """For each member, the reduction of `values` over its group."""
        b = self._b
        neutral = {"add": 0, "mul": 1, "min": math.inf if values.is_float else END}[reduction]
        start = b.full([self._count], neutral, values)
        return self.spread(b.ScatterElements(start, self._group, values, reduction=reduction))


def _reduced(b: Builder, op: Op, targets: Value) -> Gradients:
    """The gradients of a scatter whose updates go to the flat positions `targets`."""
    data, _, updates = op.inputs
    groups = _Groups(b, data, updates, targets)
    x, g = groups.members, groups.spread(b.widen(op.cotangent))
    if op.attr("reduction") == "mul":
        shares = g * _product_of_others(b, groups)
    elif op.attr("reduction") == "mean":
        shares = g / groups.over("add", b.full(b.shape(x), 1, x))
    else:
        chosen = b.Equal(x, groups.spread(b.widen(op.output)))
        shares = b.Where(chosen, g / b.Max(groups.over("add", b.cast(chosen, g)), 1), 0)
    d_data, d_updates = b.slice(shares, 0, 0, b.size(data)), b.slice(shares, 0, b.size(data))
    return b.cast(b.reshape_like(d_data, data), data), None, b.cast(b.reshape_like(d_updates, updates), data)


def _product_of_others(b: Builder, groups: _Groups) -> Value:
    """For each member, the product of the rest of its group, without dividing by the group's smallest."""
    x = groups.members
    order = positions(b, x)
    tied = b.Equal(abs(x), groups.over("min", abs(x)))
    smallest = b.Equal(order, groups.over("min", b.Where(tied, order, END)))
    rest = b.Where(smallest, 1, x)
    zero = b.Equal(rest, 0)
    divisor, flags = b.Where(zero, 1, rest), b.cast(zero, x)
    # Beside two zeros a product and its slopes all vanish, so a constant 0 is right to second order.
    others = b.Where(groups.over("add", flags) > flags, 0, groups.over("mul", divisor) / divisor)
    return b.Where(smallest, groups.over("mul", rest), groups.over("add", b.Where(smallest, x, 0)) * others)
