"""Tangent graphs, Jacobians and Hessians, all from the reverse sweep.

A gradient is linear in its cotangents, so its own gradient by them is the tangent.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from operator import add

from onnx import ModelProto

from gradcheck.autodiff.cuts import warn_of_cuts
from gradcheck.autodiff.editable import EditableModel, Named, Names
from gradcheck.autodiff.gradients import names_of, require_names, seed_of_sum
from gradcheck.errors import InputError
from gradcheck.graph import BOOL, INT64, Graph, ModelSource, Size, Type, Value, live_nodes
from gradcheck.protos import claim
from gradcheck.rules import Builder

# A linear map from a seed in the shape of some value, to results of which None is zero.
Linear = Callable[[Value, Value], Sequence[Value | None]]


def jvp(
    model: ModelSource,
    wrt: Names | None = None,
    of: Names | None = None,
    *,
    weights: bool = False,
    suffix: str = "_tangent",
    straight_through: bool = False,
) -> ModelProto:
    """The model with inputs `<x>_tangent` for `x` in `wrt`, and outputs `<y>_tangent` for `y` in `of`.

    The other arguments are those of `differentiate`.
    """
    editable = EditableModel(model, straight_through)
    outputs = editable.outputs(of)
    variables = editable.variables(wrt, outputs, weights)
    editable.check_question(variables, outputs)
    warn_of_cuts(editable, variables, outputs)
    seeds = {name: editable.new_input(name + suffix, x) for name, x in variables.items()}
    declared = [seed.type for seed in seeds.values()]
    push = _Pushforward(editable.builder, list(variables.values()), list(outputs.values()))
    found = push(*zip(variables.values(), seeds.values(), strict=True))
    tangents = {
        name: editable.new_output(name + suffix, tangent, y)
        for (name, y), tangent in zip(outputs.items(), found, strict=True)
    }
    for seed, type_ in zip(seeds.values(), declared, strict=True):
        seed.known = type_
    require_names(editable, names_of(seeds), suffix)
    require_names(editable, names_of(tangents), suffix)
    return editable.write(list(seeds.values()), list(tangents.values()))


def jacobian(
    model: ModelSource,
    wrt: Names | None = None,
    of: Names | None = None,
    *,
    weights: bool = False,
    straight_through: bool = False,
) -> ModelProto:
    """The model with an output `<y>_jacobian_<x>` of shape `y.shape + x.shape` for each `y`, then `x`.

    One run computes them all, by rows or by columns, whichever are fewer at its sizes. The other arguments
    are those of `differentiate`.
    """
    editable = EditableModel(model, straight_through)
    outputs = editable.outputs(of)
    variables = editable.variables(wrt, outputs, weights)
    _check_tensors(editable, variables, outputs)
    warn_of_cuts(editable, variables, outputs)
    b, xs, ys = editable.builder, list(variables.values()), list(outputs.values())

    def by_rows() -> list[Value]:
        return [block for y in ys for block in _stacked(b, partial(_pulled, b, xs), y, xs)]

    def by_columns() -> list[Value]:
        push = _Pushforward(b, xs, ys)
        columns = [_stacked(b, lambda x, seed: push((x, seed)), x, ys) for x in xs]
        return [
            b.cast(b.Transpose(column[index]), x)
            for index in range(len(ys))
            for x, column in zip(xs, columns, strict=True)
        ]

    rows, columns = (reduce(add, map(b.size, values)) for values in (ys, xs))
    if isinstance(rows, Value) or isinstance(columns, Value):
        blocks = b.branch(b.scalar(rows) <= b.scalar(columns), by_rows, by_columns)
    else:
        blocks = by_rows() if rows <= columns else by_columns()
    pairs = [(f"{y}_jacobian_{x}", outputs[y], variables[x]) for y in outputs for x in variables]
    return editable.write([], [_named(b, block, *pair) for block, pair in zip(blocks, pairs, strict=True)])


def hessian(
    model: ModelSource,
    wrt: Names | None = None,
    of: Names | None = None,
    *,
    weights: bool = False,
    straight_through: bool = False,
) -> ModelProto:
    """The model with an output `<y>_hessian_<x>_<z>` of shape `x.shape + z.shape` for `x`, `z` in `wrt`.

    `of` names the one output `y`, which is summed. The other arguments are those of `differentiate`.
    """
    editable = EditableModel(model, straight_through)
    outputs = editable.outputs(of)
    if len(outputs) > 1:
        raise InputError(f"a Hessian is that of one output; name one of {', '.join(outputs)} in `of`")
    variables = editable.variables(wrt, outputs, weights)
    _check_tensors(editable, variables, outputs)
    warn_of_cuts(editable, variables, outputs)
    b, xs, ((name, y),) = editable.builder, list(variables.values()), outputs.items()
    gradients = dict(zip(xs, _pulled(b, xs, y, seed_of_sum(b, y)), strict=True))

    def second(x: Value, seed: Value) -> Sequence[Value | None]:
        return [None] * len(xs) if (gradient := gradients[x]) is None else _pulled(b, xs, gradient, seed)

    blocks = [block for x in xs for block in _stacked(b, second, x, xs)]
    pairs = [(f"{name}_hessian_{x}_{z}", variables[x], variables[z]) for x in variables for z in variables]
    return editable.write([], [_named(b, block, *pair) for block, pair in zip(blocks, pairs, strict=True)])


def _check_tensors(editable: EditableModel, wrt: Named, of: Named) -> None:
    editable.check_question(wrt, of)
    for name, value in (wrt | of).items():
        if value.type.containers:
            raise InputError(f"{name!r} is not a tensor, so it has no matrix of derivatives; leave it out")


def _pulled(b: Builder, wrt: Sequence[Value], y: Value, cotangent: Value) -> list[Value | None]:
    return b.backward(b.visible_nodes(), [(y, cotangent)], wrt)


class _Pushforward:
    """Gives the tangents of `of` from pairs of a value in `wrt` and its tangent."""

    def __init__(self, b: Builder, wrt: Sequence[Value], of: Sequence[Value]) -> None:
        self._b = b
        self._cotangents = [b.alias(b.zeros_like(y)) for y in of]
        found = b.backward(b.visible_nodes(), list(zip(of, self._cotangents, strict=True)), wrt)
        self._gradients = dict(zip(wrt, found, strict=True))

    def __call__(self, *tangents: tuple[Value, Value]) -> list[Value | None]:
        seeds = [(g, tangent) for x, tangent in tangents if (g := self._gradients[x]) is not None]
        return self._b.backward(self._b.visible_nodes(), seeds, self._cotangents)


def _stacked(b: Builder, linear: Linear, source: Value, targets: Sequence[Value]) -> list[Value]:
    """For each target, the matrix whose row i is what `linear` makes of a 1 in element i of `source`.

    It is a Loop over the rows. What does not depend on the row is computed once, before it.
    """
    count, row, going = b.size(source), Value(b, Type(INT64, ())), Value(b, Type(BOOL, ()))
    with b.inside(body := Graph([row, going], [], [going])):
        unit = b.reshape_like(b.cast(b.Equal(b.arange(count), row), source), source)
        for result, target in zip(linear(source, b.hint(unit, source.shape)), targets, strict=True):
            dense = b.zeros_like(target) if result is None else result
            body.outputs.append(b.hint(b.alias(b.reshape(dense, [b.size(target)])), [b.size(target)]))
    moving: set[Value | None] = {row}
    nodes, body.nodes = live_nodes(body.nodes, body.outputs), []
    for node in nodes:
        if not moving.isdisjoint(node.operands):
            moving.update(filter(lambda y: y is not None, node.outputs))
        (b.nodes if moving.isdisjoint(node.outputs) else body.nodes).append(node)
    trips: Size = b.maximum(count, 1)  # Without a trip, runtimes do not know the width of a row.
    matrices = b.multi("Loop", len(targets), b.scalar(trips), True, body=body)
    return [
        b.slice(matrix, 0, 0, count) if isinstance(count, Value) or not count else matrix
        for matrix in matrices
    ]


def _named(b: Builder, block: Value, wish: str, rows: Value, columns: Value) -> Value:
    result = b.named(b.alias(b.reshape(block, [b.shape(rows), b.shape(columns)])), claim(wish, b.taken))
    shape = None if rows.shape is None or columns.shape is None else rows.shape + columns.shape
    result.known = Type(columns.dtype, shape)
    return result
