"""Branches and loops, with random bodies that capture values from outside."""

from gradcheck.catalog.strategies.draft import Draft, Shape, recipe
from gradcheck.catalog.strategies.graphs import mixed


def _value(d: Draft, shape: Shape) -> str:
    return d.floats(shape, "unit", large=1)  # Products of these stay small through any number of trips.


def _captured(d: Draft, shape: Shape) -> list[str]:
    return [_value(d, d.broadcastable(shape)) for _ in range(d.integer(0, 1))]


def _branch(d: Draft, values: list[str], captured: list[str], count: int, depth: int = 0) -> list[str]:
    bodies = {}
    for key in ("then_branch", "else_branch"):
        with d.subgraph() as text:
            inner = _branch(d, values, captured, 1, 1) if not depth and d.rarely(6) else []
            outputs = [mixed(d, [*inner, d.pick(*values)], *captured[: d.flag()]) for _ in range(count)]
            bodies[key] = text([], outputs)
    return d.multi("If", [True] * count, d.mask([]), **bodies)


@recipe("If")
def if_(d: Draft) -> None:
    shape = d.shape(0, 2)
    values = [_value(d, shape) for _ in range(d.integer(1, 2))]
    outputs = _branch(d, values, _captured(d, shape), d.integer(1, 2))
    d.outputs = d.some(outputs, d.integer(1, len(outputs)))


def _step(d: Draft, states: list[str], read: list[str], captured: list[str], emitted: int) -> list[str]:
    """A body's new states, which may swap places, and then the values that it emits."""
    pool = [*states, *read]
    if d.rarely(6):
        pool += _branch(d, pool, captured, 1, 1)
    values = [
        mixed(d, d.some(pool, d.integer(1, min(len(pool), 2))), *captured)
        for _ in range(len(states) + emitted)
    ]
    return [d.call("Sin", value) for value in values]


@recipe("Loop")
def loop(d: Draft) -> None:
    shape, trips = d.shape(0, 2), d.size()
    starts, captured = [_value(d, shape) for _ in range(d.integer(1, 2))], _captured(d, shape)
    emitted = d.integer(0, 2) if trips else 0  # Without a trip, the shape of what is emitted is not said.
    stops = d.maybe("early", "only") if trips else None
    with d.subgraph() as text:
        trip, going, states = d.name("trip"), d.name("going"), [d.name("state") for _ in starts]
        if stops and d.opset >= 9:
            again = d.call("Less", trip, d.setting(trips - 1))
        else:
            stops, again = None, d.call("Identity", going)
        body = text(
            [f"int64 {trip}", f"bool {going}", *states], [again, *_step(d, states, [], captured, emitted)]
        )
    limit = "" if stops == "only" else d.setting(trips + 2 * bool(stops))
    condition = d.setting(True, "bool") if stops or d.flag() else ""
    outputs = d.multi(d.op, [True] * (len(starts) + emitted), limit, condition, *starts, body=body)
    d.outputs = d.some(outputs, d.integer(1, len(outputs)))


@recipe("Scan")
def scan(d: Draft) -> None:
    shape, steps, batch = d.shape(0, 2, empty=False), d.integer(1, 3), [d.integer(1, 2)] * (d.opset < 9)
    starts, captured = [_value(d, [*batch, *shape]) for _ in range(d.integer(0, 2))], _captured(d, shape)
    rank, moved = len(shape) + 1, not batch and d.flag()
    read_axes = [d.axis(rank) * moved for _ in range(d.integer(1, 2))]
    write_axes = [d.axis(rank) * moved for _ in range(d.integer(not starts, 2))]
    scanned = [_value(d, [*batch, *shape[: axis % rank], steps, *shape[axis % rank :]]) for axis in read_axes]
    with d.subgraph() as text:
        states, rows = [d.name("state") for _ in starts], [d.name("row") for _ in scanned]
        body = text([*states, *rows], _step(d, states, rows, captured, len(write_axes)))
    backwards = d.maybe([d.pick(0, 1) for _ in scanned])
    outputs = d.multi(
        d.op,
        [True] * (len(starts) + len(write_axes)),
        *[*[""] * len(batch), *starts, *scanned],
        num_scan_inputs=len(scanned),
        directions=backwards,
        scan_input_directions=backwards,
        scan_output_directions=d.maybe([d.pick(0, 1) for _ in write_axes] or None),
        scan_input_axes=read_axes if any(read_axes) else None,
        scan_output_axes=write_axes if any(write_axes) else None,
        body=body,
    )
    d.outputs = d.some(outputs, d.integer(1, len(outputs)))
