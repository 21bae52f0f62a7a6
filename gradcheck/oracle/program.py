"""Graphs that are ready to run: sorted steps, what they read, and when each value is dead."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import count
from typing import Any, TypeAlias

import numpy as np
import onnx

from gradcheck.errors import InputError, UnsupportedError
from gradcheck.oracle.jitter import Jitter
from gradcheck.oracle.registry import Kernel, Trait, apply_trait
from gradcheck.oracle.rounding import Signature, round_outputs
from gradcheck.oracle.values import (
    MAX_ELEMENTS,
    Array,
    DivergedError,
    LimitError,
    RuntimeValue,
    TooMuchError,
    each,
    from_proto,
    lift,
    shared,
    widen,
    within_limit,
)
from gradcheck.protos import describe, in_order, is_float

# What a value is made from, for jitter. A node takes the highest kind among its inputs.
_SCALAR_WEIGHT, _EXACT, _DATA = range(3)


class Observer:
    """Sees every node run, at any depth, in an evaluation of one point."""

    def before(self, frame: Frame, step: Step) -> None:
        """The node is about to run. An InputError stops the evaluation."""

    def see(self, frame: Frame, step: Step, results: Sequence[RuntimeValue]) -> Sequence[RuntimeValue]:
        """The results to go on with. The node's inputs are still in `frame.values`."""
        return results

    def disputed(self, step: Step, why: str) -> bool:
        """The running node has met a point that can be read in two ways. Whether to take the other."""
        return False

    def made_of(self, value: RuntimeValue, parts: Sequence[RuntimeValue]) -> RuntimeValue:
        """The value to go on with, where control flow has cut or stacked it from others."""
        return value


@dataclass
class TripLimit:
    """How many trips a loop may make, beside the oracle's own limit, and the most that one has made."""

    most: float = np.inf
    seen: int = 0


@dataclass(frozen=True)
class Frame:
    """The state of one evaluation of one graph."""

    values: dict[str, RuntimeValue]
    jitter: Jitter | None = None
    pins: Mapping[str, Array] = field(default_factory=dict)
    taken: dict[str, Array] | None = None  # where to record branches
    scope: str = ""  # makes names unique inside subgraphs
    trips: Iterator[int] | None = None  # counts those of the outermost loop, and of all inside it
    observer: Observer | None = None
    limit: TripLimit = field(default_factory=TripLimit)

    def made_of(self, value: RuntimeValue, *parts: RuntimeValue) -> RuntimeValue:
        return self.observer.made_of(value, parts) if self.observer else value

    def disputed(self, step: Step, why: str) -> bool:
        return self.observer is not None and self.observer.disputed(step, why)

    def call(self, program: Program, inputs: Sequence[RuntimeValue], label: str) -> list[RuntimeValue]:
        """Run a subgraph or a function body."""
        values = {name: self.values[name] for name in program.captured}
        values.update(zip(program.inputs, inputs, strict=False))
        program.execute(program.whole, replace(self, values=values, scope=f"{self.scope}{label}/"))
        return [values[name] for name in program.outputs]

    def choose(self, name: str, calls: Iterator[int], natural: Array) -> Array:
        """Record a branch, or replace it by its pin. A node's further choices are keyed `name#1` and on."""
        key = self.scope + (f"{name}#{call}" if (call := next(calls)) else name)
        if key in self.pins:
            pin = np.asarray(self.pins[key])[None]
            if pin.shape[1:] != natural.shape[1:]:
                raise ValueError(f"its pin has shape {pin.shape[1:]} and its branches {natural.shape[1:]}")
            natural = pin.astype(natural.dtype, copy=False)
        if self.taken is not None:
            self.taken[key] = natural[0, ...]
        return natural


@dataclass(eq=False)
class Step:
    """A node with its kernel, and with its attributes bound."""

    op_type: str  # with its domain
    name: str  # the first output
    inputs: list[str]  # "" for an omitted one
    outputs: list[str]
    reads: list[str]  # the inputs, and what its subgraphs capture
    kernel: Kernel
    function: Callable[..., Any]
    signature: Signature | None
    rounded: bool
    proto: onnx.NodeProto
    opsets: Mapping[str, int]
    attributes: Mapping[str, Any] = field(default_factory=dict)

    @property
    def description(self) -> str:
        return describe(self.proto)

    def arguments(self, frame: Frame) -> list[RuntimeValue]:
        return [frame.values[name] if name else None for name in self.inputs]

    def plain_arguments(self, frame: Frame) -> list[RuntimeValue]:
        """Without their points axis, in an evaluation of one point."""
        return each(shared, self.arguments(frame))

    def trait(self, trait: Trait, frame: Frame) -> Any:
        """What one of the kernel's traits says, in an evaluation of one point."""
        return apply_trait(trait, self.plain_arguments(frame), self.attributes) if callable(trait) else trait

    def run(self, frame: Frame, jitter: Jitter | None) -> Sequence[RuntimeValue]:
        kernel, function, key = self.kernel, self.function, frame.scope + self.name
        given = arguments = self.arguments(frame)
        inside = jitter if jitter is not None and jitter.inside else None
        if self.rounded and not kernel.raw:
            arguments = [each(widen, x) for x in given]
        if jitter is not None:
            arguments = [
                x
                if index in kernel.fixed or index in kernel.unjittered
                else each(partial(jitter.apply, use=f"{key}:{index}"), x)
                for index, x in enumerate(arguments)
            ]
        results: Sequence[RuntimeValue]
        if kernel.pointwise:
            results = _point_by_point(function, arguments, self.rounded)
            if kernel.branches and frame.taken is not None:
                plain = [each(shared, x) for x in arguments]
                frame.taken[key] = np.asarray(apply_trait(kernel.branches, plain, self.attributes))
        else:
            if kernel.fixed:
                arguments = [each(shared, x) if i in kernel.fixed else x for i, x in enumerate(arguments)]
            if "choose" in kernel.parameters:
                function = partial(function, choose=partial(frame.choose, self.name, count()))
            if "inexact" in kernel.parameters:
                function = partial(
                    function, inexact=partial(inside.inexact, use=key) if inside else np.asarray
                )
            if "disputed" in kernel.parameters:
                function = partial(function, disputed=partial(frame.disputed, self))
            if "frame" in kernel.parameters:
                function = partial(function, frame=frame)
            results = function(*arguments)
            if not isinstance(results, tuple):
                results = (results,)
        if inside and kernel.absolute:
            ripple = inside.ripple(np.asarray(given[0]), key)
            results = (results[0] + (ripple * given[1] if kernel.gated else ripple), *results[1:])
        if (coarse := frame.jitter) is not None and key in coarse.coarser:
            results = [each(partial(coarse.apply, use=key, size=coarse.coarser[key]), y) for y in results]
        if any(self.outputs[len(results) :]):
            raise ValueError(f"it has {len(self.outputs)} outputs, but gives {len(results)}")
        if self.rounded and (self.signature is not None or not kernel.raw):
            return round_outputs(self.signature, given, results[: len(self.outputs)])
        return results


def _count_points(value: RuntimeValue) -> int:
    if isinstance(value, list):
        return max(map(_count_points, value), default=1)
    return len(value) if isinstance(value, np.ndarray) else 1


def _shapes(value: RuntimeValue) -> object:
    return tuple(map(_shapes, value)) if isinstance(value, list) else getattr(value, "shape", None)


def _joined(points: Sequence[RuntimeValue]) -> RuntimeValue:
    if isinstance(points[0], list):
        return [_joined(items) for items in zip(*points, strict=True)]
    return np.concatenate(points) if isinstance(points[0], np.ndarray) else points[0]


def _point_by_point(
    function: Callable[..., Any], arguments: list[RuntimeValue], rounded: bool
) -> list[RuntimeValue]:
    def at(point: int, x: Array) -> Array:
        return x[point % len(x), ...]

    rows = []
    for point in range(_count_points(arguments)):
        result = function(*(each(partial(at, point), x) for x in arguments))
        rows.append(lift(result if isinstance(result, tuple) else (result,)))
    shapes = [_shapes(row) for row in rows]
    if len(set(shapes)) > 1:
        raise DivergedError(shapes)
    results = rows[0] if len(rows) == 1 else _joined(rows)
    return results if rounded else each(widen, results)


@dataclass(frozen=True)
class Schedule:
    """The steps that some outputs need, each with the values that are dead after it."""

    steps: list[tuple[Step, list[str]]]
    sources: set[str]  # what they read and do not compute


Stored: TypeAlias = onnx.TensorProto | onnx.SparseTensorProto


class Program:
    """A graph or a function body."""

    def __init__(
        self,
        steps: list[Step],
        inputs: Sequence[str],
        outputs: Sequence[str],
        rounded: bool,
        graph: onnx.GraphProto | None = None,
    ) -> None:
        self.inputs, self.outputs, self.rounded, self.graph = list(inputs), list(outputs), rounded, graph
        self.stored: dict[str, Stored] = {}
        if graph is not None:
            self.stored.update((tensor.name, tensor) for tensor in graph.initializer)
            self.stored.update((tensor.values.name, tensor) for tensor in graph.sparse_initializer)
        self.producers = {name: step for step in steps for name in step.outputs if name}
        self.steps = in_order(
            steps,
            lambda step: [self.producers[name] for name in step.reads if name in self.producers],
            lambda step: f"the graph has a cycle through {step.name!r}",
        )
        self.names = {*self.inputs, *self.stored, *self.producers}
        self.captured = {name for step in steps for name in step.reads}.union(outputs) - self.names
        self._initializers: dict[str, Array] = {}

    def initializer(self, name: str) -> Array:
        if name not in self._initializers:
            if name not in self.stored:
                raise InputError(f"no value was given for the input {name!r}")
            x = from_proto(self.stored[name])[None]
            x = self._initializers[name] = x if self.rounded else widen(x)
            x.flags.writeable = False
        return self._initializers[name]

    def schedule(self, outputs: Iterable[str], known: Collection[str] = ()) -> Schedule:
        """How to get `outputs` when the values named in `known` are at hand."""
        live = set(outputs)
        steps = []
        for step in reversed(self.steps):
            if any(name in live and name not in known for name in step.outputs):
                dead = [name for name in {*step.reads, *step.outputs} if name not in live]
                live.update(step.reads)
                live.difference_update(step.outputs)
                steps.append((step, dead))
        return Schedule(steps[::-1], live)

    @cached_property
    def whole(self) -> Schedule:
        return self.schedule(self.outputs)

    def downstream(self, names: Iterable[str]) -> set[str]:
        """`names`, and every value that depends on one of them."""
        reached = set(names)
        for step in self.steps:
            if not reached.isdisjoint(step.reads):
                reached.update(step.outputs)
        return reached

    @cached_property
    def _exact_steps(self) -> set[Step]:
        """The steps that compute on shapes, integers, masks and constants only."""
        kinds = {}
        if self.graph is not None:
            for info in self.graph.input:
                if (elem_type := info.type.tensor_type.elem_type) and not is_float(elem_type):
                    kinds[info.name] = _EXACT
        for name, tensor in self.stored.items():
            if isinstance(tensor, onnx.TensorProto):
                if not is_float(tensor.data_type):
                    kinds[name] = _EXACT
                elif all(size == 1 for size in tensor.dims):
                    kinds[name] = _SCALAR_WEIGHT
        exact = set()
        for step in self.steps:
            structural = {name for index, name in enumerate(step.inputs) if index in step.kernel.fixed}
            kind = max(
                (kinds.get(name, _DATA) for name in step.reads if name not in structural), default=_EXACT
            )
            if kind == _EXACT:
                exact.add(step)
            kinds.update(dict.fromkeys(step.outputs, _EXACT if step.kernel.discrete else kind))
        return exact

    def execute(
        self,
        schedule: Schedule,
        frame: Frame,
        amend: Callable[[str, RuntimeValue], RuntimeValue] | None = None,
    ) -> None:
        """Run the steps on `frame.values`. Each computed value passes through `amend`."""
        values = frame.values
        for name in schedule.sources:
            if name not in values:
                values[name] = self.initializer(name)
        exact = self._exact_steps if frame.jitter else ()
        for step, dead in schedule.steps:
            try:
                if frame.observer:
                    frame.observer.before(frame, step)
                results = step.run(frame, None if step in exact else frame.jitter)
                for value in results:  # Kernels that can grow their inputs manyfold check beforehand.
                    if isinstance(value, np.ndarray) and value.size > MAX_ELEMENTS:
                        within_limit(value.shape[1:])
                if frame.observer:
                    results = frame.observer.see(frame, step, results)
            except (DivergedError, InputError, UnsupportedError):
                raise
            except Exception as error:
                kind = LimitError if isinstance(error, TooMuchError | MemoryError) else InputError
                raise kind(f"cannot evaluate {step.op_type} for {step.name!r}: {error}") from error
            for name, value in zip(step.outputs, results, strict=False):
                values[name] = amend(name, value) if amend else value
            for name in dead:
                values.pop(name, None)
