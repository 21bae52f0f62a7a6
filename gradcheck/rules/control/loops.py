"""Loop, Scan and SequenceMap. The gradient of each is one loop that walks the same trips backwards."""

from collections.abc import Sequence

from gradcheck.errors import InputError
from gradcheck.graph import BOOL, INT64, Graph, Node, Type, without_axis
from gradcheck.rules import Builder, Gradients, Op, Value, rule
from gradcheck.rules.control.tapes import Tape, draws, has_draws, recompute
from gradcheck.rules.positions import add_at, flatten, positions
from gradcheck.rules.sequence import add_to_element

# The operators that read a part of their first input.
_READS = ("Gather", "GatherElements", "GatherND", "SequenceAt", "Slice")


class _Reversal:
    """One trip backwards, for a node whose inputs from `first` on are `count` states and then slices.

    The way back carries the cotangent of each active state and a running total for each captured value.
    The parts of a captured tensor that the body reads are the exception: adding a whole tensor on each trip
    would take quadratic time, so their cotangents are stacked and scattered once at the end.
    """

    def __init__(self, b: Builder, op: Op, first: int, count: int) -> None:
        self.b, self.op, self.first = b, op, first
        self.body: Graph = op.attr("body")
        self.operands = op.node.operands
        self.tape = Tape(b, op.node)
        self.draws = draws(b, self.body)
        self.states, self.slices = self.body.inputs[first : first + count], self.body.inputs[first + count :]
        results = self.body.outputs[first > 0 :]
        self.results = results[:count]
        padded = [*op.cotangents, *[None] * len(results)]
        self.seeds = [
            (i, y, g)
            for i, (y, g) in enumerate(zip(results[count:], padded[count:], strict=False))
            if g is not None
        ]
        self.sliced = [i for i in range(len(self.slices)) if op.wants(first + count + i)]
        outer = range(len(op.inputs), len(self.operands))
        captured = {x: i for i in outer if op.wants(i) and (x := self.operands[i]) is not None}
        varying, reaching = self._activity(list(captured))
        self.active = [
            i
            for i, state in enumerate(self.states)
            if (state in varying and self.results[i] in reaching) or state in varying & reaching
        ]
        self.captured = {x: i for x, i in captured.items() if x in reaching}
        reads = [node for node in self.body.nodes if self._is_read(node) and node.outputs[0] in reaching]
        self.rows = [node for node in reads if node.op_type != "SequenceAt"]
        self.items = [node for node in reads if node.op_type == "SequenceAt"]
        self.pieces = {
            node: _Pieces(b, self.body, self.tape, node) for node in self.rows if not self._is_steady(node)
        }
        dense = b.reaching(
            [node for node in self.body.nodes if node not in self.rows], reaching - captured.keys()
        )
        self.totals = [x for x in self.captured if x in dense or x in self.body.outputs]

    def _activity(self, captured: list[Value]) -> tuple[set[Value], set[Value]]:
        """The body's values that vary on some trip, and those that affect an output on some trip."""
        b, op, nodes = self.b, self.op, self.body.nodes
        links = list(zip(self.states, self.results, strict=True))
        sources = {*captured, *(x for i, x in enumerate(self.body.inputs) if i >= self.first and op.wants(i))}
        while True:
            varying = b.varying(nodes, sources)
            if not (more := {state for state, result in links if result in varying} - sources):
                break
            sources |= more
        targets = {y for _, y, _ in self.seeds}
        targets |= {y for i, y in enumerate(self.results) if op.cotangent_of(i) is not None}
        while True:
            reaching = b.reaching(nodes, targets)
            if not (more := {result for state, result in links if state in reaching} - targets):
                return varying, reaching
            targets |= more

    def _is_read(self, node: Node) -> bool:
        """Whether a node reads a small part of a captured value."""
        if node.domain or node.op_type not in _READS or node.inputs[0] not in self.captured:
            return False
        # A slice with one end fixed takes half of the tensor on average, and each would have to be kept.
        fixed = [value is not None and value.const is not None for value in node.inputs[1:3]]
        return node.op_type != "Slice" or fixed[0] == fixed[1]

    def _is_steady(self, node: Node) -> bool:
        """Whether a read gathers as many whole rows on every trip."""
        source, indices = node.inputs[:2]
        assert source is not None and indices is not None
        return node.op_type == "Gather" and source.shape is not None and self.tape.is_steady(indices)

    def carried(self) -> list[Value]:
        """What the way back starts with."""
        start = []
        for index in self.active:
            self.op.require_output(index)
            given = self.op.cotangent_of(index)
            start.append(self.b.alias(self.b.zeros_like(self.op.outputs[index]) if given is None else given))
            start[-1].known = self.states[index].type._replace(containers=self.results[index].type.containers)
        return [*start, *map(self.b.zeros_like, self.totals)]

    def trip(
        self, values: dict[Value, Value], carried: Sequence[Value], cotangents: Sequence[Value]
    ) -> list[Value]:
        """The next carried values, the slices' gradients, and the indices and cotangent of each gathered row.

        `values` holds the body's inputs and draws on this trip, and `cotangents` the slices of `seeds`.
        """
        b = self.b
        values |= {x: b.alias(x) for x in self.totals}
        nodes = recompute(b, self.body, values)
        seeds = [(self.results[index], g) for index, g in zip(self.active, carried, strict=False)]
        seeds += [(y, g) for (_, y, _), g in zip(self.seeds, cotangents, strict=True)]
        reads = [y for node in (*self.rows, *self.items) if (y := node.outputs[0]) is not None]
        wrt = [
            *(self.states[i] for i in self.active),
            *(self.slices[i] for i in self.sliced),
            *self.totals,
            *reads,
        ]
        gradients = b.backward(
            nodes,
            [(values.get(y, y), g) for y, g in seeds],
            [values[x] for x in wrt],
            {values[y] for y in reads},
        )
        found: dict[Value | None, Value] = {
            x: g for x, g in zip(wrt, gradients, strict=True) if g is not None
        }

        def dense(x: Value | None) -> Value:
            assert x is not None
            return found[x] if x in found else b.zeros_like(values[x])

        def operand(node: Node) -> Value:
            assert node.inputs[1] is not None
            return values.get(node.inputs[1], node.inputs[1])

        def stacked(node: Node) -> Sequence[Value]:
            g = dense(node.outputs[0])
            return self.pieces[node].padded(values, g) if node in self.pieces else (operand(node), g)

        totals = dict[Value | None, Value](zip(self.totals, carried[len(self.active) :], strict=True))
        totals = {x: b.add(total, found[x]) if x in found else total for x, total in totals.items()}
        for node in self.items:
            totals[node.inputs[0]] = add_to_element(
                b, totals[node.inputs[0]], operand(node), dense(node.outputs[0])
            )
        return [
            *(_like_result(b, dense(self.states[i]), self.results[i]) for i in self.active),
            *totals.values(),
            *(dense(self.slices[i]) for i in self.sliced),
            *(value for node in self.rows for value in stacked(node)),
        ]

    def gradients(self, outputs: Sequence[Value]) -> Gradients:
        """The gradient of each operand, from the outputs of the way back."""
        b, remaining = self.b, iter(outputs)
        found: list[Value | None] = [None] * len(self.operands)
        for index in self.active:
            found[self.first + index] = _like_initial(b, next(remaining), self.operands[self.first + index])
        for x in self.totals:
            found[self.captured[x]] = next(remaining)
        for index in self.sliced:
            found[self.first + len(self.states) + index] = next(remaining)
        for node in self.rows:
            x = node.inputs[0]
            assert x is not None
            total, places, g = found[self.captured[x]], next(remaining), next(remaining)
            scattered = (
                add_at(b, g, places, x) if node in self.pieces else _scatter_rows(b, node, x, places, g)
            )
            found[self.captured[x]] = scattered if total is None or scattered is None else total + scattered
        return found


class _Pieces:
    """A read whose size may change from trip to trip, as flat positions and cotangents of one length."""

    def __init__(self, b: Builder, body: Graph, tape: Tape, node: Node) -> None:
        self._b, self._node = b, node
        assert node.inputs[0] is not None
        self._positions = positions(b, node.inputs[0])
        with b.inside(body):
            size = b.Size(node.outputs[0])
        self.sizes = tape.stack(size)
        self._longest = b.ReduceMax(b.ints([1, self.sizes]))

    def padded(self, values: dict[Value, Value], g: Value) -> list[Value]:
        """The padding adds zeros to the first element."""
        b, node = self._b, self._node
        settings = [None if x is None else values.get(x, x) for x in node.inputs[1:]]
        flat = (
            flatten(b, x) for x in (b.op(node.op_type, self._positions, *settings, **node.attrs), b.widen(g))
        )
        return [b.hint(b.Pad(x, [0, self._longest - b.size(x)]), [None]) for x in flat]


def _scatter_rows(b: Builder, node: Node, x: Value, indices: Value, rows: Value) -> Value | None:
    axis = node.attrs.get("axis", 0) % x.rank
    cotangent = b.move_axis(rows, 0, axis) if axis else rows
    return b.vjp(lambda source: b.Gather(source, indices, axis=axis), [x], [cotangent])[0]


def _like_result(b: Builder, g: Value, result: Value) -> Value:
    """A body may take an optional and give back a plain value. Only its first trip can find it empty."""
    if g.type.containers[1:] != result.type.containers or not g.type.containers:
        return g
    return b.branch(
        b.OptionalHasElement(g),
        lambda: [b.OptionalGetElement(g)],
        lambda: [b.empty_sequence(g) if result.type.containers else b.full([0] * len(g.shape or ()), 0, g)],
    )[0]


def _like_initial(b: Builder, g: Value, initial: Value | None) -> Value:
    if initial is None or initial.type.containers == g.type.containers:
        return g
    return b.map_optionals(lambda _: g, initial)


def _read_from_tape(b: Builder, tape: Tape, node: Node, values: dict[Value, Value], trip: Value) -> None:
    """Turn the recomputed copy of a node, once differentiated, into a read of its recorded output."""
    if (y := node.outputs[0]) is not None and (copy := values[y].node) is not None:
        with b.before(copy):
            copy.op_type, copy.inputs = "Identity", [tape.read(y, trip)]


@rule("Loop")
def loop(b: Builder, op: Op) -> Gradients:
    """A Loop over the same trips in reverse, which applies the gradient of the body.

    The forward Loop also records the values it carries, and each trip is recomputed from them. Captured
    values sum their gradients over the trips. The number of trips counts as a constant.
    """
    back = _Reversal(b, op, 2, len(op.inputs[2:]))
    if not (back.active or back.captured):
        return None
    counter, going = back.body.inputs[:2]
    numbers = back.tape.stack(counter)
    trips = b.scalar(b.dim(numbers, 0))
    last = trips - 1

    def body(index: Value, still_going: Value, *carried: Value) -> list[Value]:
        trip = last - index
        values = {x: back.tape.read(x, trip) for x in (going, *back.states, *back.draws)}
        values[counter] = b.reshape(trip, counter.static_shape or ())
        results = back.trip(values, carried, [b.Gather(g, trip) for _, _, g in back.seeds])
        # What was read from a sequence of the body is recorded, so that the whole sequence need not be.
        outer = set(back.operands)
        for node in back.body.nodes:
            if (
                node.op_type in ("SequenceAt", "SequenceLength")
                and not node.domain
                and node.inputs[0] not in outer
            ):
                _read_from_tape(b, back.tape, node, values, trip)
        return [still_going, *results]

    start = back.carried()
    graph = b.graph(body, Type(INT64, ()), Type(BOOL, ()), *(value.type for value in start))
    gradients = back.gradients(b.multi("Loop", len(graph.outputs) - 1, trips, True, *start, body=graph))
    back.tape.keep([numbers, *graph.captured, *(piece.sizes for piece in back.pieces.values())])
    return gradients


@rule("Scan")
def scan(b: Builder, op: Op) -> Gradients:
    """A Scan in the opposite direction, which applies the gradient of the body.

    The forward Scan also records its states, and each step is recomputed from them. Captured values sum
    their gradients over the steps.
    """
    count = len(op.inputs) - op.attr("num_scan_inputs")
    back = _Reversal(b, op, 0, count)
    if not (back.active or back.captured or back.sliced):
        return None
    in_axes, in_directions, out_axes, out_directions = (
        op.attr(f"scan_{side}_{name}") or [0] * (len(op.inputs) + len(back.body.outputs))
        for side in ("input", "output")
        for name in ("axes", "directions")
    )
    recorded = [*back.states, *back.draws]
    # Each tensor to scan, with its axis and the direction in which the forward Scan read or wrote it.
    scanned = list(zip(op.inputs[count:], in_axes, in_directions, strict=False))
    scanned += [(back.tape.stack(value), 0, 0) for value in recorded]
    scanned += [(g, out_axes[index], out_directions[index]) for index, _, g in back.seeds]
    start = back.carried()
    known = [*back.slices, *recorded]

    def body(*inputs: Value) -> list[Value]:
        slices = inputs[len(start) :]
        return back.trip(dict(zip(known, slices, strict=False)), inputs[: len(start)], slices[len(known) :])

    types = [value.type for value in (*start, *known)]
    graph = b.graph(body, *types, *(without_axis(g.type, axis) for g, axis, _ in scanned[len(known) :]))
    used = {*graph.outputs, *(x for node in graph.nodes for x in node.operands)}
    kept = [index for index, value in enumerate(graph.inputs[len(start) :]) if value in used] or [0]
    graph.inputs[len(start) :] = [graph.inputs[len(start) + index] for index in kept]
    tensors, axes, directions = zip(*(scanned[index] for index in kept), strict=True)
    rows = [0] * (2 * len(back.rows))
    outputs = b.multi(
        "Scan",
        len(graph.outputs),
        *start,
        *tensors,
        body=graph,
        num_scan_inputs=len(tensors),
        scan_input_axes=list(axes) if any(axes) else None,
        scan_input_directions=[1 - direction for direction in directions],
        scan_output_axes=[in_axes[i] for i in back.sliced] + rows
        if any(in_axes[i] for i in back.sliced)
        else None,
        scan_output_directions=[1 - in_directions[i] for i in back.sliced] + rows or None,
    )
    back.tape.keep([*tensors, *(piece.sizes for piece in back.pieces.values())])
    return back.gradients(outputs)


@rule("SequenceMap")
def sequence_map(b: Builder, op: Op) -> Gradients:
    """The gradient of the body, for each element. Tensors that all elements share sum their gradients."""
    body: Graph = op.attr("body")
    operands, count = op.node.operands, len(op.inputs)
    if has_draws(body):
        raise InputError("its body holds a random operator, whose draws cannot be kept")

    def forward(*given: Value) -> list[Value]:
        def step(index: Value, *done: Value) -> list[Value]:
            values = {
                old: new for old, new in zip(operands[count:], given[count:], strict=True) if old is not None
            }
            for formal, x in zip(body.inputs, given, strict=False):
                values[formal] = b.hint(b.SequenceAt(x, index), formal.shape) if x.type.containers else x
            b.replay(body.nodes, values)
            return [
                b.SequenceInsert(old, values.get(y, y)) for old, y in zip(done, body.outputs, strict=True)
            ]

        return b.loop(b.SequenceLength(given[0]), step, [b.empty_sequence(y) for y in body.outputs])

    return b.vjp(forward, operands, op.cotangents, op.wanted)
