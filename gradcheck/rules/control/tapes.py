"""Keeping what a subgraph computed on the way forward, and running it again on the way back.

The way back recomputes a body from its inputs, so only those are kept, and the results of random draws.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

from gradcheck.errors import InputError
from gradcheck.graph import FLOAT32, INT64, Graph, Node, Type, Value
from gradcheck.rules import Builder
from gradcheck.rules.random import kept

_DRAWS = {
    "Bernoulli",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
}


def _is_random(node: Node) -> bool:
    if node.op_type == "Dropout" and len(node.inputs) > 2 and (training := node.inputs[2]) is not None:
        return training.const is None or bool(training.const)
    return node.op_type in _DRAWS and not node.domain


def has_draws(graph: Graph) -> bool:
    """Whether running the graph twice may give two results."""
    return any(_is_random(node) or any(map(has_draws, node.graphs)) for node in graph.nodes)


def draws(b: Builder, graph: Graph) -> list[Value]:
    """The values that make the graph's result random: Dropout's masks, and the outputs of generators."""
    if any(has_draws(inner) for node in graph.nodes for inner in node.graphs):
        raise InputError("it holds a random operator two subgraphs deep, whose draws cannot be kept")
    return [b.require_output(node, node.op_type == "Dropout") for node in graph.nodes if _is_random(node)]


def recompute(b: Builder, graph: Graph, values: dict[Value, Value]) -> list[Node]:
    """Emit the graph again from `values`, which holds its inputs and draws and receives the rest."""
    start = len(b.nodes)
    for node in graph.nodes:
        if not _is_random(node):
            b.replay([node], values)
        elif node.op_type == "Dropout" and (y := node.outputs[0]) is not None:
            x, ratio, training = (None if v is None else values.get(v, v) for v in node.inputs)
            assert x is not None
            values[y] = b.hint(kept(b, x, values[b.require_output(node, 1)], ratio, training), y.shape)
    return b.nodes[start:]


class Tape:
    """Values of every trip of a Loop or a Scan, as further outputs of the forward node.

    An output is added only if the way back turns out to read it.
    """

    def __init__(self, b: Builder, node: Node) -> None:
        self._b = b
        self._node = node
        self._body = node.graphs[0]
        self._outer_sizes = {size for x in node.operands if x is not None for size in x.shape or ()}
        self._pending: list[tuple[list[Value], Callable[[], None]]] = []

    def is_steady(self, value: Value) -> bool:
        """Whether a value of the body is a tensor with one shape on all trips."""
        if value.type.containers or value.shape is None:
            return False
        return all(
            type(size) is int or (size is not None and size in self._outer_sizes) for size in value.shape
        )

    def stack(self, value: Value) -> Value:
        """A steady value of all trips, along a new first axis."""
        result = self._output(Type(value.dtype, None if value.shape is None else (None, *value.shape)))
        self._pending.append(([result], lambda: self._add_stack(value, result)))
        return result

    def read(self, value: Value, trip: Value) -> Value:
        """Any value of a Loop's body as it was on one trip."""
        if self.is_steady(value):
            result = self._b.Gather(self.stack(value), trip)
        elif not value.type.containers:
            b, dtype = self._b, FLOAT32 if value.dtype.name == "bfloat16" else value.dtype
            log = self._output(Type(dtype, None, ("sequence",)))  # A sequence cannot hold bfloat16.
            write = partial(self._add_log, log, lambda old: b.SequenceInsert(old, b.cast(value, dtype)))
            self._pending.append(([log], write))
            result = b.cast(b.SequenceAt(log, trip), value)
        else:
            result = self._read_container(value, trip)
        result.known = value.type
        return result

    def _read_container(self, value: Value, trip: Value) -> Value:
        """Sequences do not nest, so the tensors of all trips share a log, with a span for each trip."""
        b = self._b
        log = self._output(Type(value.dtype, None, ("sequence",)))
        spans = self._output(Type(INT64, (None, 3)))

        def write(old: Value) -> Value:
            new, present = _append(b, old, value)
            span = b.ints([b.SequenceLength(old), b.SequenceLength(new), present])
            self._add_stack(b.hint(span, (3,)), spans)
            return new

        self._pending.append(([log, spans], lambda: self._add_log(log, write)))
        start, end, present = (b.Gather(b.Gather(spans, trip), index) for index in range(3))

        def content(type_: Type) -> Value:
            if not type_.containers:
                return b.SequenceAt(log, start)
            if type_.containers[0] == "optional":
                full, empty = (
                    lambda: [b.Optional(content(type_.element))],
                    lambda: [b.Optional(type=type_.element)],
                )
                return b.branch(present > 0, full, empty)[0]
            return b.loop(
                end - start,
                lambda i, done: [b.SequenceInsert(done, b.SequenceAt(log, start + i))],
                [b.empty_sequence(log)],
            )[0]

        return content(value.type)

    def keep(self, used: Iterable[Value | None]) -> None:
        """Add to the forward node those outputs that are in `used`."""
        wanted = set(used)
        for outputs, add in self._pending:
            if not wanted.isdisjoint(outputs):
                self._node.proto = None
                add()
        self._pending.clear()

    def _output(self, type_: Type) -> Value:
        return Value(self._b, type_, None, self._node)

    def _add_stack(self, value: Value, result: Value) -> None:
        node = self._node
        node.outputs += [None] * (len(self._body.outputs) - (node.op_type == "Loop") - len(node.outputs))
        node.outputs.append(result)
        self._body.outputs.append(value)
        for name in ("scan_output_axes", "scan_output_directions"):
            if node.attrs.get(name):
                node.attrs[name] = [*node.attrs[name], 0]

    def _add_log(self, log: Value, write: Callable[[Value], Value]) -> None:
        b, node, body = self._b, self._node, self._body
        old = Value(b, log.type)
        with b.inside(body):
            new = write(old)
        new.known = log.type
        with b.before(node):
            node.inputs.insert(2, b.empty_sequence(log))
        node.outputs.insert(0, log)
        body.inputs.insert(2, old)
        body.outputs.insert(1, new)


def _append(b: Builder, log: Value, value: Value) -> Sequence[Value]:
    """The log with the value's tensors at its end, and 0 for an empty optional or else 1."""
    if not (containers := value.type.containers):
        return b.SequenceInsert(log, value), b.constant(1)
    if containers[0] == "optional":
        present = b.OptionalHasElement(value)
        return b.branch(
            present, lambda: _append(b, log, b.OptionalGetElement(value)), lambda: [log, b.constant(0)]
        )
    (longer,) = b.loop(
        b.SequenceLength(value), lambda i, old: [b.SequenceInsert(old, b.SequenceAt(value, i))], [log]
    )
    return longer, b.constant(1)
