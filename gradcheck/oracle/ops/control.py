"""If, Loop, Scan and SequenceMap."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import count

import numpy as np
import onnx

from gradcheck.oracle.compiler import NodeInfo
from gradcheck.oracle.ops.shape import agree
from gradcheck.oracle.program import Frame, Program
from gradcheck.oracle.registry import kernel
from gradcheck.oracle.values import (
    MAX_ELEMENTS,
    Array,
    Ints,
    RuntimeValue,
    TooMuchError,
    axis_of,
    position,
    shared,
    spread_all,
)

# Far above the length of any sequence that is worth checking, and reached within seconds by an endless loop.
MAX_TRIPS = 100_000


@kernel("If", fixed=(0,), raw=True)
def if_(
    condition: Array, *, then_branch: Program, else_branch: Program, node: NodeInfo, frame: Frame
) -> tuple[RuntimeValue, ...]:
    body, label = (then_branch, "then") if condition.item() else (else_branch, "else")
    return tuple(frame.call(body, [], f"{node.name}/{label}"))


class _Trips:
    """Runs a loop's body within the limits. An inner loop's trips count towards the outermost loop's."""

    def __init__(self, frame: Frame, body: Program, carried: int, planned: float = 0) -> None:
        self._counter = frame.trips or count()
        self._frame, self._body, self._carried = replace(frame, trips=self._counter), body, carried
        self._planned, self._collected = planned, 0

    def run(self, inputs: Sequence[RuntimeValue], label: str) -> list[RuntimeValue]:
        limit, trip = self._frame.limit, next(self._counter)
        limit.seen = max(limit.seen, trip)
        if trip >= min(MAX_TRIPS, limit.most) or self._planned > MAX_TRIPS:
            raise TooMuchError(f"the loop is beyond the limit of {MAX_TRIPS:,} trips, nested loops included")
        results = self._frame.call(self._body, inputs, label)
        self._collected += sum(math.prod(y.shape[1:]) for y in results[self._carried :])
        if self._collected > MAX_ELEMENTS:
            raise TooMuchError(f"its scan outputs are beyond the limit of {MAX_ELEMENTS:,} elements")
        return results


def _stacked(
    rows: Sequence[Array], body: Program, index: int, node: NodeInfo, frame: Frame, axis: int = 0
) -> Array:
    """Output `index` of the body over all trips. With no trips, the body's declared type is all there is."""
    if rows:
        return frame.made_of(np.stack(spread_all(rows), position(axis, rows[0].ndim)), *rows)
    assert body.graph is not None
    declared = body.graph.output[index].type.tensor_type
    shape = [1, *(dim.dim_value for dim in declared.shape.dim)]
    shape.insert(position(axis, len(shape)), 0)
    return np.zeros(shape, node.dtype(declared.elem_type or onnx.TensorProto.FLOAT))


@kernel("Loop", fixed=(0,), sizing=(0, 1), raw=True)
def loop(
    trips: Array | None = None,
    condition: Array | None = None,
    *initial: RuntimeValue,
    body: Program,
    node: NodeInfo,
    frame: Frame,
) -> tuple[RuntimeValue, ...]:
    """Without a condition input, the condition that the body gives is ignored."""
    limit = math.inf if trips is None else trips.item()
    going = np.ones(1, bool) if condition is None else condition
    state, rows = list(initial), []
    runner = _Trips(frame, body, 1 + len(state), planned=limit if condition is None else 0)
    trip = 0
    while trip < limit and (condition is None or shared(going).item()):
        going, *results = runner.run([np.array([trip], np.int64), going, *state], f"{node.name}/{trip}")
        state = results[: len(state)]
        rows.append(results[len(state) :])
        trip += 1
    first = 1 + len(state)
    scans = (
        _stacked([row[i - first] for row in rows], body, i, node, frame)
        for i in range(first, len(body.outputs))
    )
    return tuple(y if condition is None else frame.made_of(y, y, going) for y in (*state, *scans))


@kernel("Scan", raw=True)
def scan(
    *inputs: RuntimeValue,
    body: Program,
    num_scan_inputs: int,
    directions: Ints | None = None,
    scan_input_axes: Ints | None = None,
    scan_input_directions: Ints | None = None,
    scan_output_axes: Ints | None = None,
    scan_output_directions: Ints | None = None,
    node: NodeInfo,
    frame: Frame,
) -> tuple[RuntimeValue, ...]:
    def run(inputs: Sequence[RuntimeValue], label: str) -> list[RuntimeValue]:
        state, scanned = list(inputs[:-num_scan_inputs]), inputs[-num_scan_inputs:]
        zeros = [0] * num_scan_inputs
        tapes = [
            np.moveaxis(x, axis_of(x, axis), 0)[:: -1 if backwards else 1]
            for x, axis, backwards in zip(
                scanned, scan_input_axes or zeros, scan_input_directions or directions or zeros, strict=True
            )
        ]
        runner, rows = _Trips(frame, body, len(state), planned=len(tapes[0])), []
        for trip, items in enumerate(zip(*tapes, strict=True)):
            results = runner.run([*state, *map(frame.made_of, items, scanned)], f"{label}/{trip}")
            state = results[: len(state)]
            rows.append(results[len(state) :])
        zeros = [0] * (len(body.outputs) - len(state))
        layouts = zip(scan_output_axes or zeros, scan_output_directions or zeros, strict=True)
        return state + [
            _stacked(
                [row[i] for row in rows[:: -1 if backwards else 1]], body, len(state) + i, node, frame, axis
            )
            for i, (axis, backwards) in enumerate(layouts)
        ]

    if node.version >= 9:
        return tuple(run(inputs, node.name))

    # Opset 8 scans each sample of a batch to its own length, and pads the shorter results with zeros.
    lengths, *batched = inputs
    batch, longest = batched[-1].shape[1:3]
    if lengths is not None:
        agree("the batch and the number of lengths", batch, lengths.shape[1])
    carried = len(batched) - num_scan_inputs
    samples = []
    for sample, length in enumerate([longest] * batch if lengths is None else shared(lengths).tolist()):
        own = [x[:, sample] if i < carried else x[:, sample, :length] for i, x in enumerate(batched)]
        results = run([*map(frame.made_of, own, batched)], f"{node.name}/{sample}")
        widths = [(0, 0), (0, longest - length)]
        padded = [frame.made_of(np.pad(y, widths + [(0, 0)] * (y.ndim - 2)), y) for y in results[carried:]]
        samples.append(results[:carried] + padded)
    return tuple(
        frame.made_of(np.stack(spread_all(column), 1), *column) for column in zip(*samples, strict=True)
    )


@kernel("SequenceMap", raw=True)
def sequence_map(
    *inputs: RuntimeValue, body: Program, node: NodeInfo, frame: Frame
) -> tuple[RuntimeValue, ...]:
    columns = [x if isinstance(x, list) else [x] * len(inputs[0]) for x in inputs]
    rows = [frame.call(body, items, f"{node.name}/{i}") for i, items in enumerate(zip(*columns, strict=True))]
    return tuple([row[index] for row in rows] for index in range(len(body.outputs)))
