"""The shapes that rules build on: worked out node by node, in place of those of onnx's whole-model inference.

That one follows shape vectors wrongly through casts and matrices, and believes whatever a subgraph declares.
It loses a rank at a computed Slice, and forgets that the result of a broadcast absorbs its operands. It drops
the shape of a value that a Loop carries, and gives one name to a size that differs between the elements of a
sequence. So its answer counts only for a value whose rank nothing else tells.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from onnx import GraphProto

from gradcheck.graph.convert import INVENTED
from gradcheck.graph.emitter import Emitter
from gradcheck.graph.folding import fold_sizes
from gradcheck.graph.propagate import either, output_types
from gradcheck.graph.values import BOOL, INT64, Node, Type, Value
from gradcheck.protos import all_graphs


def refine_types(builder: Emitter, nodes: Sequence[Node], source: GraphProto) -> None:
    """Correct and complete the types of the nodes' outputs, which were read from `source`."""
    if any("Sequence" in node.op_type or node.graphs for node in nodes):
        loose = _sequence_size_names(source)
        for value in _outputs(nodes):
            if (shape := value.shape) is not None and not loose.isdisjoint(shape):
                value.known = value.type._replace(shape=tuple(None if s in loose else s for s in shape))
    _Refiner(builder).walk(nodes, trusted=True)


def _sequence_size_names(graph: GraphProto) -> set[str]:
    """The size names in the element types of a graph's sequences."""
    names: set[str] = set()
    for inner in all_graphs(graph):
        for value in (*inner.input, *inner.value_info, *inner.output):
            type_ = value.type.optional_type.elem_type if value.type.HasField("optional_type") else value.type
            names.update(dim.dim_param for dim in type_.sequence_type.elem_type.tensor_type.shape.dim)
    return names - {""}


def _outputs(nodes: Sequence[Node]) -> Iterator[Value]:
    for node in nodes:
        yield from (value for value in node.outputs if value is not None and value.known is not None)
        for graph in node.graphs:
            yield from graph.inputs
            yield from _outputs(graph.nodes)


class _Refiner:
    def __init__(self, builder: Emitter) -> None:
        self._builder = builder
        self._declared: dict[Value, Type] = {}

    def walk(self, nodes: Sequence[Node], trusted: bool) -> None:
        """Where declared sizes are not `trusted`, only their number is."""
        for node in nodes:
            if node.graphs:
                node.proto = None  # Its subgraphs are written again, without the annotations that were wrong.
                self._enter(node, trusted)
            if node.op_type != "Constant" or node.domain:
                for value, inferred in zip(node.outputs, output_types(self._builder, node), strict=False):
                    if value is not None:
                        self._settle(
                            value, inferred, bool(node.domain) or (trusted and node.op_type != "Loop")
                        )
                self._builder.note_constants(node)
            if not node.domain and (first := node.outputs[0]) is not None and not first.is_float:
                _note_sizes(node, first)

    def _settle(self, value: Value, inferred: Type, trusted: bool) -> None:
        declared = self._declared.setdefault(value, value.known or Type())
        shape = inferred.shape
        if declared.shape is not None and shape is None:
            shape = declared.shape if trusted else (None,) * len(declared.shape)
        value.known = (inferred if declared.dtype is None else declared)._replace(shape=shape)
        self._with_names(value)

    def _enter(self, node: Node, trusted: bool) -> None:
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
                    self._settle(value, type_, trusted)
            self.walk(graph.nodes, trusted)

    def _find_invariants(self, node: Node) -> None:
        """Assume that carried values keep their first shapes, and drop each size that the body changes."""
        body = node.graphs[0]
        for value, dtype in zip(body.inputs[:2], (INT64, BOOL), strict=True):
            value.known = Type(dtype, () if value.shape is None else value.shape)
        carried = body.inputs[2:]
        types = [self._with_names(value) for value in node.inputs[2:] if value is not None]
        while True:
            for value, type_ in zip(carried, types, strict=True):
                self._settle(value, type_, trusted=False)
            self.walk(body.nodes, trusted=False)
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
