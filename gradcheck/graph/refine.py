"""The shapes that rules build on: worked out node by node, in place of those of onnx's whole-model inference.

That one follows shape vectors wrongly through casts and matrices, and believes whatever a subgraph declares.
It loses a rank at a computed Slice, and forgets that the result of a broadcast absorbs its operands. It drops
the shape of a value that a Loop carries, and gives one name to a size that differs between the elements of a
sequence. So its answer counts only for a rank that nothing else tells, and for a user's operator.
"""

from collections.abc import Sequence

import numpy as np

from gradcheck.graph.convert import INVENTED
from gradcheck.graph.emitter import Emitter
from gradcheck.graph.folding import fold_sizes
from gradcheck.graph.propagate import either
from gradcheck.graph.values import BOOL, INT64, Node, Type, Value


def refine_types(builder: Emitter, nodes: Sequence[Node]) -> None:
    """Correct and complete the types of the nodes' outputs."""
    _Refiner(builder).walk(nodes)


class _Refiner:
    def __init__(self, builder: Emitter) -> None:
        self._builder = builder
        self._declared: dict[Value, Type] = {}

    def walk(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            if node.graphs:
                node.proto = None  # Its subgraphs are written again, without the annotations that were wrong.
                self._enter(node)
            if node.op_type != "Constant" or node.domain:
                for value, inferred in zip(node.outputs, self._builder.output_types(node), strict=False):
                    if value is not None:
                        self._settle(value, inferred, trusted=bool(node.domain))
                self._builder.note_constants(node)
            if not node.domain and (first := node.outputs[0]) is not None and not first.is_float:
                _note_sizes(node, first)

    def _settle(self, value: Value, inferred: Type, *, trusted: bool = False) -> None:
        declared = self._declared.setdefault(value, value.known or Type())
        shape = inferred.shape
        if declared.shape is not None and shape is None:
            shape = declared.shape if trusted else (None,) * len(declared.shape)
        value.known = (inferred if declared.dtype is None else declared)._replace(shape=shape)
        self._with_names(value)

    def _enter(self, node: Node) -> None:
        given = [value.type for value in node.inputs if value is not None]
        if node.op_type == "Loop" and not node.domain:
            self._find_invariants(node)
            return
        if node.op_type == "Scan" and (count := node.attrs["num_scan_inputs"]):
            axes = node.attrs.get("scan_input_axes") or [0] * count
            given[-count:] = [
                without_axis(type_, axis) for type_, axis in zip(given[-count:], axes, strict=True)
            ]
        elif node.op_type == "SequenceMap":
            given = [type_.element for type_ in given]
        for graph in node.graphs:
            if not node.domain:
                for value, type_ in zip(graph.inputs, given, strict=False):
                    self._settle(value, type_)
            self.walk(graph.nodes)

    def _find_invariants(self, node: Node) -> None:
        """Assume that carried values keep their first shapes, and drop each size that the body changes."""
        body = node.graphs[0]
        for value, dtype in zip(body.inputs[:2], (INT64, BOOL), strict=True):
            value.known = Type(dtype, () if value.shape is None else value.shape)
        carried = body.inputs[2:]
        types = [self._with_names(value) for value in node.inputs[2:] if value is not None]
        while True:
            for value, type_ in zip(carried, types, strict=True):
                self._settle(value, type_)
            self.walk(body.nodes)
            wider = [either(old, result.type) for old, result in zip(types, body.outputs[1:], strict=False)]
            if [type_.shape for type_ in wider] == [type_.shape for type_ in types]:
                return
            types = wider

    def _with_names(self, value: Value) -> Type:
        if value.shape is not None and None in value.shape and not value.type.containers:
            fresh = (self._builder.fresh_name(INVENTED) if size is None else size for size in value.shape)
            value.known = value.type._replace(shape=tuple(fresh))
        return value.type


def _note_sizes(node: Node, vector: Value) -> None:
    """Record the sizes that an integer output holds. Those that are all numbers make it a constant."""
    if vector.const is None:
        vector.items = items = fold_sizes(node)
        if items and all(type(size) is int for size in items) and vector.static_shape is not None:
            vector.const = vector.stored = np.array(items, INT64).reshape(vector.static_shape)
    elif vector.dtype == INT64 and vector.const.ndim < 2:
        vector.items = tuple(vector.const.reshape(-1).tolist())


def without_axis(type_: Type, axis: int) -> Type:
    """The type of one slice along an axis."""
    if not type_.shape:
        return type_
    axis %= len(type_.shape)
    return type_._replace(shape=type_.shape[:axis] + type_.shape[axis + 1 :])
