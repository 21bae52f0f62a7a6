"""The straight-through estimate: a gradient that treats rounding as if it were not there.

Each rounded value gets a smooth twin, and a bypass node joins them: it has the rounded value, and hands its
cotangent to the twin. Quantised integers have twins in floats, which follow them through whatever computes on
them until they are floats again. The model's own results do not change.

Where a twin cannot follow, the gradient is reported as cut, or refused if the operator has no rule.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import ml_dtypes

from gradcheck.autodiff.sweep import Sweep
from gradcheck.graph import (
    BOOL,
    FLOAT32,
    OWN_DOMAIN,
    Node,
    Type,
    Value,
    allowed_types,
    find_schema,
    live_nodes,
)
from gradcheck.oracle import operators_that
from gradcheck.rules import Builder, Gradients, Op, rule

_BYPASS = "Bypass"
_ROUNDINGS = operators_that("round")
BYPASSED = _ROUNDINGS | {"QuantizeLinear", "DynamicQuantizeLinear"}


@rule(_BYPASS, domain=OWN_DOMAIN, inputs=(1,))
def _bypass(b: Builder, op: Op) -> Gradients:
    """The twin gets dY."""
    return None, op.cotangent


def is_bypass(node: Node) -> bool:
    return node.op_type == _BYPASS and node.domain == OWN_DOMAIN


def twinned(node: Node) -> Value | None:
    """The integers for which the output of this node stands, if it is such a bypass."""
    return node.inputs[2] if is_bypass(node) and len(node.inputs) > 2 else None


def bypass_rounding(b: Sweep, nodes: Sequence[Node]) -> list[Node]:
    """Emit the builder's nodes again, with twins and bypasses."""
    b.nodes.clear()
    _Twins(b).emit(nodes)
    return list(b.nodes)


def drop_bypasses(b: Builder) -> None:
    """Leave only the rounded values, now that the gradients are built."""

    def drop(nodes: Iterable[Node]) -> None:
        for node in nodes:
            if is_bypass(node):
                node.op_type, node.domain, node.inputs = "Identity", "", node.inputs[:1]
            for graph in node.graphs:
                drop(graph.nodes)
                graph.nodes = live_nodes(graph.nodes, graph.outputs)

    drop(b.nodes)
    b.opsets.pop(OWN_DOMAIN, None)


class _Twins:
    def __init__(self, builder: Sweep) -> None:
        self._b = builder
        self._twins: dict[Value | None, Value] = {}

    def emit(self, nodes: Sequence[Node]) -> None:
        b = self._b
        for node in nodes:
            for graph in node.graphs:
                with b.rewriting(graph) as inner:
                    self.emit(inner)
            b.nodes.append(node)
            if not self._twins.keys().isdisjoint(node.inputs) and b.rule_for(node).kind == "missing":
                self._stand_in(node)
            elif not node.domain and not node.graphs and (y := node.outputs[0]) is not None:
                if (twin := self._twin(node)) is not None and y.is_float:
                    self._reroute(node, 0, twin)
                elif twin is not None:
                    self._pair(y, twin)

    def _joined(self, exact: Value, twin: Value, *integers: Value) -> Value:
        b = self._b
        (joined,) = b.add_node(
            _BYPASS, OWN_DOMAIN, [exact, b.hint(b.alias(twin), exact.shape), *integers], {}, 1
        )
        joined.known = exact.type
        return joined

    def _pair(self, integers: Value, twin: Value) -> None:
        self._twins[integers] = self._joined(self._b.cast(integers, twin), twin, integers)

    def _frozen(self, x: Value) -> Value:
        """`x` as a constant: no gradient passes, and none counts as cut."""
        return self._joined(x, self._b.zeros_like(x))

    def _stand_in(self, node: Node) -> None:
        """The same call on the twins. It never runs: a gradient that comes its way is refused by name."""
        inputs = [self._twins.get(x, x) for x in node.inputs]
        twins = self._b.add_node(node.op_type, node.domain, inputs, dict(node.attrs), len(node.outputs))
        for index, (y, twin) in enumerate(zip(node.outputs, twins, strict=True)):
            if y is None or y.type.dtype == BOOL:
                continue
            twin.known = Type(FLOAT32, y.shape)
            if y.type.dtype is None:  # It may hold integers.
                self._twins[y] = twin
            if y.is_float:
                self._reroute(node, index, twin)
            else:
                self._pair(y, twin)

    def _reroute(self, node: Node, index: int, twin: Value | None) -> None:
        """Put a bypass between a node and the readers of one output. Without a twin, that is a constant."""
        b, y = self._b, node.outputs[index]
        assert y is not None
        node.proto, node.outputs[index] = None, (exact := Value(b, y.type, None, node))
        if twin is not None and exact.type.dtype is not None:
            twin = b.cast(twin, exact)
        b.define(y, self._frozen(exact) if twin is None else self._joined(exact, twin))

    def _twin(self, node: Node) -> Value | None:
        """What the node's first output would be without rounding, if a gradient may come that way."""
        b, name, y = self._b, node.op_type, node.outputs[0]
        x: list[Any] = [*node.inputs, None, None, None]
        assert y is not None
        axis, block = node.attrs.get("axis", 1), node.attrs.get("block_size", 0)
        if name in _ROUNDINGS:
            return x[0]
        if name == "QuantizeLinear":
            scale = self._spread(x[1], x[0], axis, block)
            return self._saturated(b.cast(x[0], FLOAT32) / scale, self._spread(x[2], x[0], axis, block), y)
        if name == "DynamicQuantizeLinear":  # Its range follows its input, so nothing saturates.
            scale = b.require_output(node, 1)
            self._reroute(node, 1, None)
            zero = b.require_output(node, 2)
            self._pair(zero, b.constant(0, FLOAT32))
            return x[0] / scale
        if self._twins.keys().isdisjoint(node.inputs) or y.dtype == BOOL:
            return None
        if name == "DequantizeLinear":
            return self._centred(x[0], x[2], axis, block) * self._spread(x[1], x[0], axis, block)
        if name in ("Cast", "CastLike"):
            return self._twins.get(x[0])
        if name == "MatMulInteger":
            return self._centred(x[0], x[2], -2) @ self._centred(x[1], x[3], -1)
        if name == "ConvInteger":
            return b.Conv(self._centred(x[0], x[2]), self._centred(x[1], x[3], 0), **node.attrs)
        if name in ("QLinearConv", "QLinearMatMul"):
            return self._requantized(node, x, y)
        return self._in_floats(node)

    def _requantized(self, node: Node, x: Sequence[Any], y: Value) -> Value:
        b, is_conv = self._b, node.op_type == "QLinearConv"
        left, right = (
            self._centred(x[first], x[first + 2], axis) * self._spread(x[first + 1], x[first], axis)
            for first, axis in ((0, -2), (3, 0 if is_conv else -1))
        )
        bias = None if x[8] is None else b.cast(x[8], FLOAT32) * x[1] * x[4]
        real = b.Conv(left, right, bias, **node.attrs) if is_conv else left @ right
        return self._saturated(real / self._spread(x[6], real, -2), self._spread(x[7], real, -2), y)

    def _in_floats(self, node: Node) -> Value | None:
        """The same operator on the twins, if it moves or combines values of any one type."""
        b, schema = self._b, find_schema(node.op_type, self._b.opset)
        if schema is None or "tensor(float)" not in allowed_types(schema, schema.outputs[0]):
            return None
        formals = [schema.inputs[min(index, len(schema.inputs) - 1)] for index in range(len(node.inputs))]
        data = [
            x
            for x, formal in zip(node.inputs, formals, strict=True)
            if formal.type_str == schema.outputs[0].type_str
        ]
        if self._twins.keys().isdisjoint(data):
            return None
        inputs = [self._floats(x) if x is not None and x in data else x for x in node.inputs]
        first, *others = b.add_node(node.op_type, "", inputs, dict(node.attrs), len(node.outputs))
        for y, twin in zip(node.outputs[1:], others, strict=True):
            if y is not None and twin.is_float:
                self._pair(y, twin)
        return first

    def _floats(self, x: Value) -> Value:
        return self._twins[x] if x in self._twins else self._b.cast(x, FLOAT32)

    def _centred(self, x: Value, zero: Value | None, axis: int = 1, block: int = 0) -> Value:
        return self._floats(x) - self._spread(zero, x, axis, block)

    def _spread(self, parameter: Value | None, x: Value, axis: int, block: int = 0) -> Value | int:
        """A scale or a zero point, for all of `x`, each slice or each block, so that it broadcasts to `x`."""
        if parameter is None:
            return 0
        b, parameter = self._b, self._floats(parameter)
        if parameter.shape in ((), (1,)):
            return b.reshape(parameter, [])
        if block:
            return b.Gather(parameter, b.arange(b.dim(x, axis)) / block, axis=axis)
        trailing = x.rank - 1 - axis % x.rank
        return (
            b.Unsqueeze(parameter, list(range(1, 1 + trailing)))
            if trailing and parameter.rank == 1
            else parameter
        )

    def _saturated(self, levels: Value, zero: Value | int, y: Value) -> Value:
        """`levels` where they round into the range of `y`'s type. Elsewhere no gradient passes."""
        b = self._b
        limits: Any = (ml_dtypes.iinfo if "int" in y.dtype.name else ml_dtypes.finfo)(y.dtype)
        rounded = b.Round(self._frozen(levels)) + (self._frozen(zero) if isinstance(zero, Value) else zero)
        return b.Where((rounded >= float(limits.min)) & (rounded <= float(limits.max)), levels, 0)
