"""Adding nodes: scopes, constants, names, and the conversion of Python arguments."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from gradcheck.graph.convert import CACHED, constant_of
from gradcheck.graph.folding import fold
from gradcheck.graph.propagate import output_types
from gradcheck.graph.values import BOOL, INT64, Dim, DType, Graph, Node, Shape, Type, Value, live_nodes
from gradcheck.protos import SMALL_TENSOR, allowed_types, find_schema

# GridSample's modes were renamed in this opset.
_GRID_SAMPLE_RENAME = 20
_OLD_GRID_MODES = {"linear": "bilinear", "cubic": "bicubic"}
_NEW_GRID_MODES = {old: new for new, old in _OLD_GRID_MODES.items()}


@dataclass
class _Scope:
    nodes: list[Node] = field(default_factory=list)
    memo: dict[Any, Any] = field(default_factory=dict)


class _Formals(NamedTuple):
    positions: dict[str, int]  # Inputs that may be given by keyword.
    variables: list[str]  # The type variable of each input.
    fixed: list[DType | None]  # Each input's dtype, where the schema leaves no real choice.


@cache
def _formals(op_type: str, opset: int, domain: str) -> _Formals:
    schema = find_schema(op_type, opset, domain)
    if schema is None:
        if not domain:
            raise ValueError(f"opset {opset} has no operator {op_type}")
        return _Formals({}, ["T"], [None])
    fixed: list[DType | None] = []
    for formal in schema.inputs:
        names = {name.removeprefix("tensor(").removesuffix(")") for name in allowed_types(schema, formal)}
        only = {"float": "float32"}.get(min(names), min(names)) if len(names) == 1 else None
        fixed.append(np.dtype(only) if only in ("float32", "int32", "int64", "bool") else None)
    positions = {f.name: index for index, f in enumerate(schema.inputs) if f.name not in schema.attributes}
    variables = ["T" if op_type == "Pow" else formal.type_str for formal in schema.inputs]
    return _Formals(positions, variables, fixed)


def _converted(value: Any, dtype: DType | None) -> tuple[Hashable, NDArray[Any], Type, Shape | None]:
    """A constant's key within a graph, its array, its type, and its items if it could be a shape."""
    if dtype is None and isinstance(value, np.ndarray | np.generic):
        dtype = value.dtype
    elif dtype is None:
        probe = np.asarray(value)
        if probe.dtype.kind == "f" and probe.size:
            raise TypeError(f"nothing says which float type {value!r} has; use b.constant(value, like)")
        dtype = BOOL if probe.dtype == BOOL else INT64
    if dtype.kind in "iu" and isinstance(value, float) and not value.is_integer():
        raise TypeError(f"{value} is not an integer, and the other operand is {dtype}")
    array = np.array(value)
    if array.dtype != dtype:
        with np.errstate(over="ignore"):
            array = array.astype(dtype)
    array.flags.writeable = False  # Graphs share it.
    key = (repr(value), dtype) if type(value) in (int, float) else (array.tobytes(), dtype, array.shape)
    is_shape = array.ndim == 1 and dtype == INT64 and array.size <= SMALL_TENSOR
    return key, array, Type(dtype, array.shape), tuple(array.tolist()) if is_shape else None


_number = lru_cache(CACHED, typed=True)(_converted)


def _constant(value: Any, dtype: DType | None) -> tuple[Hashable, NDArray[Any], Type, Shape | None]:
    """`_converted`, which is kept for the numbers and lists of sizes that rules repeat."""
    kind = type(value)
    if kind is int or (kind is float and value):  # 0.0 would be taken for -0.0.
        return _number(value, dtype)
    if kind is list and len(value) <= SMALL_TENSOR and set(map(type, value)) == {int}:
        return _number(tuple(value), dtype)
    return _converted(value, dtype)


class Emitter:
    """Collects nodes. `emitter.Relu(x)` is `emitter.op("Relu", x)`."""

    def __init__(self, opsets: Mapping[str, int], taken: Iterable[str] = ()) -> None:
        self.opsets = dict(opsets)
        self.taken = set(taken)
        self._scopes = [_Scope()]
        self._count = 0
        self.defined_types: Callable[[Node], Sequence[Type] | None] | None = None
        """Tells the types of the outputs of operators that onnx does not know."""

    @property
    def opset(self) -> int:
        """The version of the default domain."""
        return self.opsets[""]

    @property
    def nodes(self) -> list[Node]:
        """The nodes of the graph now being built."""
        return self._scopes[-1].nodes

    def __getattr__(self, op_type: str) -> Callable[..., Value]:
        if not op_type[:1].isupper():
            raise AttributeError(f"the builder has no attribute {op_type!r}")
        return vars(self).setdefault(op_type, partial(self.op, op_type))  # Next time it is found at once.

    def op(self, op_type: str, /, *inputs: Any, domain: str = "", **attrs: Any) -> Value:
        """The first output of a new node.

        Numbers and lists become constants of the type that the other inputs imply. A keyword is an attribute
        or an input, whichever the opset makes it, and is dropped if it is None.
        """
        values = self._arguments(op_type, domain, inputs, attrs)
        if not domain and (folded := fold(op_type, values, attrs)) is not None:
            return self.constant(folded)
        return self.add_node(op_type, domain, values, attrs, 1)[0]

    def multi(self, op_type: str, count: int, /, *inputs: Any, domain: str = "", **attrs: Any) -> list[Value]:
        """The first `count` outputs of a new node."""
        return self.add_node(op_type, domain, self._arguments(op_type, domain, inputs, attrs), attrs, count)

    def add_node(
        self, op_type: str, domain: str, inputs: list[Value | None], attrs: dict[str, Any], count: int
    ) -> list[Value]:
        """Append a node exactly as given."""
        node = Node(op_type, domain, inputs, attrs, [])
        outputs = [Value(self, None, None, node) for _ in range(count)]
        node.outputs += outputs
        self._scopes[-1].nodes.append(node)
        if domain:
            self.opsets.setdefault(domain, 1)
        return outputs

    def _arguments(
        self, op_type: str, domain: str, inputs: Sequence[Any], attrs: dict[str, Any]
    ) -> list[Value | None]:
        formals = _formals(op_type, self.opsets.get(domain, 1), domain)
        given = list(inputs)
        if attrs:
            for name, value in list(attrs.items()):
                if value is None:
                    del attrs[name]
                elif (position := formals.positions.get(name)) is not None:
                    given += [None] * (position + 1 - len(given))
                    given[position] = attrs.pop(name)
        if op_type == "GridSample" and "mode" in attrs:
            modes = _OLD_GRID_MODES if self.opset < _GRID_SAMPLE_RENAME else _NEW_GRID_MODES
            attrs["mode"] = modes.get(attrs["mode"], attrs["mode"])
        while given and given[-1] is None:
            given.pop()
        for index, value in enumerate(given):
            if type(value) is Value:
                if len(self._scopes) > 1 and value.const is not None and value.const.dtype.kind in "ib":
                    given[index] = self.constant(value.const)  # Inference cannot see into outer scopes.
            elif value is not None:
                given[index] = self._literal(value, index, given, formals)
        return given

    def _literal(self, literal: Any, index: int, given: list[Any], formals: _Formals) -> Value:
        if isinstance(literal, list | tuple) and any(type(item) is Value for item in literal):
            return self.ints(literal)
        last = len(formals.variables) - 1
        variable = formals.variables[min(index, last)]
        if (dtype := formals.fixed[min(index, last)]) is not None:
            return self.constant(literal, dtype)
        for position, other in enumerate(given):
            if type(other) is Value and formals.variables[min(position, last)] == variable:
                return self.constant(literal, other)
        return self.constant(literal)

    def constant(self, value: ArrayLike, like: Value | DTypeLike | None = None) -> Value:
        """A constant with the dtype of `like`. Without it: an array's own dtype, or int64 or bool."""
        dtype = None if like is None else like.dtype if isinstance(like, Value) else np.dtype(like)
        key, array, type_, items = _constant(value, dtype)
        scope = self._scopes[-1]
        if (result := scope.memo.get(key)) is None:
            node = Node("Constant", "", [], {"value": array}, [])
            result = scope.memo[key] = Value(self, type_, None, node)
            result.const = result.stored = array
            result.items = items
            node.outputs.append(result)
            scope.nodes.append(node)
        return result

    def ints(self, parts: "Iterable[int | Value] | Value") -> Value:
        """An int64 vector joined from numbers, scalars and vectors: a constant if they all are."""
        if isinstance(parts, Value):
            return parts
        pieces: list[Value] = []
        run: list[int] = []
        for part in parts:
            if not isinstance(part, Value):
                run.append(int(part))
            elif part.const is not None:
                run += part.const.reshape(-1).tolist()
            else:
                pieces += [self.constant(run)] if run else []
                part = part if part.dtype == INT64 else self.op("Cast", part, to=INT64)
                pieces.append(self.op("Reshape", part, [1]) if part.shape == () else part)
                run = []
        pieces += [self.constant(run)] if run or not pieces else []
        if len(pieces) == 1:
            return pieces[0]
        result = self.op("Concat", *pieces, axis=0)
        if all(piece.items is not None or piece.static_shape for piece in pieces):
            items: list[Dim] = []
            for piece in pieces:
                items += piece.items if piece.items is not None else [None] * piece.static_shape[0]  # type: ignore[index]
            result.items, result.known = tuple(items), Type(INT64, (len(items),))
        return result

    def remember(self, key: Any, make: Callable[[], Any]) -> Any:
        """`make()`, called once for each key in the graph now being built."""
        memo = self._scopes[-1].memo
        if key not in memo:
            memo[key] = make()
        return memo[key]

    def graph(self, body: Callable[..., Sequence[Value]], *types: Type) -> Graph:
        """A subgraph for an attribute. `body` gets one value per type, and may use outer values."""
        inputs = [Value(self, type_) for type_ in types]
        self._scopes.append(scope := _Scope())
        try:
            outputs = list(body(*inputs))
        finally:
            self._scopes.pop()
        return Graph(inputs, live_nodes(scope.nodes, outputs), outputs)

    @contextmanager
    def inside(self, graph: Graph) -> Iterator[None]:
        """Within this block, nodes go to the end of an existing subgraph."""
        self._scopes.append(_Scope(graph.nodes))
        try:
            yield
        finally:
            self._scopes.pop()

    @contextmanager
    def rewriting(self, graph: Graph) -> Iterator[list[Node]]:
        """Yields the nodes of a subgraph, whose place is taken by those emitted within this block."""
        old, graph.nodes = graph.nodes, []
        with self.inside(graph):
            yield old

    @contextmanager
    def before(self, node: Node) -> Iterator[None]:
        """Within this block, nodes go just before one that was emitted earlier."""
        with self.inside(added := Graph([], [], [])):
            yield
        nodes = next(scope.nodes for scope in reversed(self._scopes) if node in scope.nodes)
        position = nodes.index(node)
        nodes[position:position] = added.nodes

    def visible_nodes(self) -> list[Node]:
        """The nodes so far of the graph now being built, after those of the graphs around it."""
        return [node for scope in self._scopes for node in scope.nodes]

    def define(self, value: Value, result: Value) -> None:
        """Make `value`, whose own node is being replaced, stand for `result`."""
        value.node = Node("Identity", "", [result], {}, [value])
        self.nodes.append(value.node)
        if value.known is None or value.shape is None:
            value.known = result.type if result.type.dtype is not None else value.known
        if result.name is None and result.node in self.nodes[-2:]:
            result.name = value.name  # The two are then written as one.

    def require_output(self, node: Node, index: int) -> Value:
        """An optional output of a node, which is added if it was omitted."""
        node.outputs += [None] * (index + 1 - len(node.outputs))
        if (found := node.outputs[index]) is None:
            found = node.outputs[index] = Value(self, None, None, node)
            node.proto = None
        return found

    def replay(self, nodes: Iterable[Node], values: dict[Value, Value], *, same_types: bool = True) -> None:
        """Emit copies of `nodes` that read `values[v]` for `v`. Their outputs are added to `values`.

        With `same_types` the replacements have the shapes of the originals, and so have the results.
        """
        for node in nodes:
            inputs = [None if value is None else values.get(value, value) for value in node.inputs]
            attrs = {
                name: self._replay_graph(attr, values, same_types) if type(attr) is Graph else attr
                for name, attr in node.attrs.items()
            }
            copies = self.add_node(node.op_type, node.domain, inputs, attrs, len(node.outputs))
            twin = self.nodes[-1]
            for index, (old, new) in enumerate(zip(node.outputs, copies, strict=True)):
                if old is None:
                    twin.outputs[index] = None
                elif old not in values:
                    values[old] = new
                    if same_types or find_schema(node.op_type, self.opsets[node.domain], node.domain) is None:
                        new.known = old.type if same_types else old.type._replace(shape=None)
            self.note_constants(twin)

    def _replay_graph(self, graph: Graph, values: dict[Value, Value], same_types: bool) -> Graph:
        def body(*inputs: Value) -> list[Value]:
            inner = {value: values[value] for value in graph.captured if value in values}
            inner.update(zip(graph.inputs, inputs, strict=True))
            self.replay(graph.nodes, inner, same_types=same_types)
            return [inner.get(value, value) for value in graph.outputs]

        types = [value.type for value in graph.inputs]
        if not same_types:
            types = [t if t.shape is None else t._replace(shape=(None,) * len(t.shape)) for t in types]
        return replace(self.graph(body, *types), name=graph.name)

    def note_constants(self, node: Node) -> None:
        """Record the value of an existing node's output, if it can be known."""
        if node.domain or len(node.outputs) != 1 or (output := node.outputs[0]) is None:
            return
        source = node.inputs[0] if node.inputs else None
        if node.op_type == "Constant":
            output.const = output.stored = constant_of(node)
        elif node.op_type == "Identity" and source is not None:
            output.const, output.stored, output.items = source.const, source.stored, source.items
        else:
            output.const = output.stored = fold(node.op_type, node.inputs, node.attrs)
        if output.const is not None:
            output.known = Type(output.const.dtype, output.const.shape)

    def alias(self, value: Value) -> Value:
        """The same value as a distinct variable. It adds no node to the written graph."""
        (result,) = self.add_node("Identity", "", [value], {}, 1)
        result.known, result.stored = value.type, value.stored
        return result

    def infer(self, value: Value) -> Type:
        """Work out the type of a value, and first those of the values it is computed from."""
        pending = [value]
        while pending:
            node = pending[-1].node
            if node is None:
                return Type()
            unknown = [v for v in node.inputs if v is not None and v.known is None]
            if unknown:
                pending += unknown
            elif pending.pop().known is None:
                for output, type_ in zip(node.outputs, self.output_types(node), strict=False):
                    if output is not None and output.known is None:
                        output.known = type_
        return value.known or Type()

    def output_types(self, node: Node) -> Sequence[Type]:
        """The types of a node's outputs. Those of its inputs are known."""
        return (self.defined_types and self.defined_types(node)) or output_types(self, node)

    def fresh_name(self, stem: str) -> str:
        """A value name that nothing else in the model has."""
        while True:
            self._count += 1
            if (name := f"{stem}_{self._count}") not in self.taken:
                return name

    def named(self, value: Value, name: str) -> Value:
        """The value under the given name, for an output of the main graph."""
        if value.name is not None or value.node is None:
            value = self.alias(value)
        value.name = name
        self.taken.add(name)
        return value
