"""Operators that gather, scatter, select or generate elements."""

import math

from gradcheck.graph import END
from gradcheck.rules import Builder, Gradients, Op, Size, Value, rule
from gradcheck.rules.cost import is_large, is_worth_merging, masked
from gradcheck.rules.positions import add_at, around, flatten, positions, scattered
from gradcheck.rules.reductions import product_of_others
from gradcheck.rules.rows import merged, rows_added


@rule("Gather")
def gather(b: Builder, op: Op) -> Gradients:
    """dX = zeros with dY added at the indices, so a repeated index accumulates."""
    (x, indices), axis = op.inputs, op.attr("axis")
    of_rows = x.shape is not None and x.rank > 1 and axis % x.rank == 0
    large = is_large(x) or is_large(op.output)
    if of_rows and large and isinstance(width := b.product(b.dims(x)[1:]), int):
        return _gather_rows(b, op, width)
    if x.shape is not None:
        before, after = b.dims(x)[:axis], b.dims(x)[axis % x.rank + 1 :]
    else:
        before = [b.ReduceProd(b.ints([1, b.shape(x, 0, axis)]))]
        after = [] if axis == -1 else [b.ReduceProd(b.ints([1, b.shape(x, axis + 1)]))]
    count = b.size(indices)
    g = b.reshape(b.widen(op.cotangent), [*before, count, *after])
    targets, shape = b.reshape(indices, [count, *[1] * len(after)]), [*before, b.dim(x, axis), *after]
    total = scattered(b, g, targets, shape, len(before), signed=True)
    return b.cast(total if x.shape is not None else b.reshape_like(total, x), x)


def _gather_rows(b: Builder, op: Op, width: int) -> Value:
    x, indices = op.inputs
    keys, count = b.cast(flatten(b, indices), "int64"), b.dim(x, 0)
    rows = b.reshape(b.widen(op.cotangent), [b.size(indices), width])
    keys = keys + b.cast(keys < 0, keys) * count
    return b.cast(
        b.reshape_like(rows_added(b, rows, keys, count, merging=is_worth_merging(op.output, width)), x), x
    )


@rule("GatherElements")
def gather_elements(b: Builder, op: Op) -> Gradients:
    """dX = zeros with dY added at the indices, so a repeated index accumulates."""
    x, indices = op.inputs
    g, axis = b.widen(op.cotangent), op.attr("axis")
    if x.shape is None:
        return b.cast(b.ScatterElements(b.full(b.shape(x), 0, g), indices, g, axis=axis, reduction="add"), x)
    return b.cast(scattered(b, g, indices, b.dims(x), axis, signed=True), x)


@rule("TopK")
def top_k(b: Builder, op: Op) -> Gradients:
    """dX = dY at the returned indices, and 0 elsewhere. Elements that tie share evenly, returned or not."""
    axis, largest = op.attr("axis"), op.attr("largest")
    x, y, g, indices = (
        b.reshape(value, around(b, value, axis))
        for value in (*map(b.widen, (op.inputs[0], op.output, op.cotangent)), op.require_output(1))
    )
    if not op.attr("sorted"):
        y, order = b.multi("TopK", 2, y, b.ints([b.dim(y, 1)]), axis=1, largest=largest)
        g, indices = (b.GatherElements(value, order, axis=1) for value in (g, indices))
    # Sorted, equal results are neighbours. Each run of them is numbered, and evens out its cotangents.
    before = b.Gather(y, b.Max(b.arange(b.dim(y, 1)) - 1, 0), axis=1)
    runs = b.CumSum(b.cast((y < before) | (y > before), "int32"), 1)
    means = _added_at(b, g, runs, g) / b.Max(_added_at(b, b.full(b.shape(g), 1, g), runs, g), 1)
    dx = _added_at(b, b.GatherElements(means, runs, axis=1), indices, x)
    # Only the last result can tie with elements that were left out. The pad stands in for it if k is 0.
    last = b.slice(b.Pad(y, [0, 1, 0, 0, 0, 0]), 1, -1)
    tied = b.Equal(x, last)
    total, count = (b.sum(value, [1], keepdims=True) for value in (b.Where(tied, dx, 0), b.cast(tied, dx)))
    return b.cast(b.reshape_like(b.Where(tied, total / b.Max(count, 1), dx), op.inputs[0]), op.inputs[0])


def _added_at(b: Builder, values: Value, indices: Value, shaped: Value) -> Value:
    return b.ScatterElements(b.full(b.shape(shaped), 0, values), indices, values, axis=1, reduction="add")


@rule("GatherND")
def gather_nd(b: Builder, op: Op) -> Gradients:
    """dX = zeros with each slice of dY added at its index tuple, so a repeated tuple accumulates."""
    x, indices = op.inputs
    return add_at(b, op.cotangent, b.GatherND(positions(b, x), indices, **op.attrs), x)


@rule("Compress")
def compress(b: Builder, op: Op) -> Gradients:
    """dX = dY at the slices that were kept, and 0 at the others."""
    axis = op.attr("axis")

    def forward(x: Value, condition: Value) -> Value:
        kept = b.hint(b.Compress(b.arange(b.size(condition)), condition, axis=0), [None])
        return b.Gather(flatten(b, x), kept) if axis is None else b.Gather(x, kept, axis=axis)

    return op.through(forward)


@rule("Unique")
def unique(b: Builder, op: Op) -> Gradients:
    """Each element or slice gets the dY of its value. Duplicates share it evenly."""
    x, axis, g = op.inputs[0], op.attr("axis"), b.widen(op.cotangent)
    _, inverse, counts = (flatten(b, op.require_output(index)) for index in (1, 2, 3))
    g = b.reshape(g, around(b, g, axis or 0))
    shares = g / b.Unsqueeze(b.cast(counts, g), [1])
    return b.cast(b.reshape_like(b.Gather(shares, inverse, axis=1), x), x)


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
    x, y, g = (b.reshape(b.widen(value), [count, shape[1]]) for value in (data, op.output, op.cotangent))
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


@rule("Range")
def range_(b: Builder, op: Op) -> Gradients:
    """d start = sum(dY) and d delta = sum(i * dY[i]). The limit only decides the length, and gets 0."""
    start, _, delta = op.inputs
    g = b.widen(op.cotangent)
    d_start, d_delta = b.sum(g), b.sum(g * b.cast(b.arange(b.size(g)), g))
    return b.cast(b.reshape_like(d_start, start), start), None, b.cast(b.reshape_like(d_delta, delta), delta)


@rule("OneHot", inputs=(2,))
def one_hot(b: Builder, op: Op) -> Gradients:
    """The off value gets the sum of dY where it was written, and so does the on value."""
    indices, depth, values = op.inputs
    g = b.widen(op.cotangent)
    hot = b.cast(b.OneHot(indices, depth, b.constant([0, 1], values), **op.attrs), g)
    sums = [b.reshape(b.sum(g * mask), [1]) for mask in (1 - hot, hot)]
    return None, None, b.cast(b.Concat(*sums, axis=0), values)
