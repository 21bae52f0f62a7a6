"""Operators that write updates into a copy of a tensor."""

import math

from gradcheck.graph import END
from gradcheck.rules import Builder, Gradients, Op, Size, Value, rule
from gradcheck.rules.cost import is_worth_merging, masked
from gradcheck.rules.positions import around, flatten, positions, scattered
from gradcheck.rules.reductions import product_of_others
from gradcheck.rules.rows import merged, rows_added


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
        return b.ScatterND(g, indices, b.full(b.shape(updates), 0, g)), None, gather(g)
    length = b.dim(indices, -1)
    if op.attr("reduction") != "mean" and isinstance(length, int) and length and data.static_shape:
        lead, width = data.static_shape[:length], math.prod(data.static_shape[length:])
        keys = flatten(b, b.GatherND(b.reshape(b.arange(math.prod(lead)), lead), indices))
        if is_worth_merging(updates, width):
            return _by_rows(b, op, keys, [b.size(keys), width])
    return _reduced(b, op, flatten(b, gather(positions(b, data))))


def _by_rows(b: Builder, op: Op, keys: Value, shape: list[Size]) -> Gradients:
    """The gradients of a ScatterND by mul, max or min, whose updates of this shape go to the rows `keys`."""
    data, _, updates = op.inputs
    count = b.size(data) // shape[1]
    x, y, g = (b.reshape(b.widen(it), [count, shape[1]]) for it in (data, op.output, op.cotangent))
    rows = b.reshape(b.widen(updates), shape)
    if op.attr("reduction") == "mul":  # A tree of products divides by nothing, and so is exact at zeros.
        d_data, d_rows = b.vjp(
            lambda x, rows: x * merged(b, rows, keys, count, Value.__mul__, 1).dense(b), [x, rows], [g]
        )
    else:
        kept, taken = b.Equal(x, y), b.Equal(rows, b.Gather(y, keys))
        share = g / b.Max(b.cast(kept, g) + rows_added(b, b.cast(taken, g), keys, count, merging=True), 1)
        d_data, d_rows = masked(b, kept, share), masked(b, taken, b.Gather(share, keys))
    pairs = ((d_data, data), (None, data), (d_rows, updates))
    return [None if d is None else b.cast(b.reshape_like(d, like), like) for d, like in pairs]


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
    zeros = b.full(b.shape(indices), 0, g)
    return b.ScatterElements(g, indices, zeros, axis=axis), b.GatherElements(g, indices, axis=axis)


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

    def over(self, kind: str, values: Value) -> Value:
        """For each member, the Sum, Prod or Min of `values` over its group."""
        b, top = self._b, math.inf if values.is_float else END
        reduction, neutral = {"Sum": ("add", 0), "Prod": ("mul", 1), "Min": ("min", top)}[kind]
        return self.spread(
            scattered(b, values, self._group, [self._count], reduction=reduction, start=neutral)
        )


def _reduced(b: Builder, op: Op, targets: Value) -> Gradients:
    """The gradients of a scatter whose updates go to the flat positions `targets`."""
    data, _, updates = op.inputs
    groups = _Groups(b, data, updates, targets)
    x, g = groups.members, groups.spread(b.widen(op.cotangent))
    if op.attr("reduction") == "mul":
        shares = g * product_of_others(b, x, groups.over)
    elif op.attr("reduction") == "mean":
        shares = g / groups.over("Sum", b.full(b.shape(x), 1, x))
    else:
        chosen = b.Equal(x, groups.spread(b.widen(op.output)))
        shares = b.Where(chosen, g / b.Max(groups.over("Sum", b.cast(chosen, g)), 1), 0)
    d_data, d_updates = b.slice(shares, 0, 0, b.size(data)), b.slice(shares, 0, b.size(data))
    return b.cast(b.reshape_like(d_data, data), data), None, b.cast(b.reshape_like(d_updates, updates), data)
