"""What one evaluation meets on its way, recorded against the values that it reaches.

Tensors are followed by identity, so a value keeps its history through subgraphs, functions and sequences.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import onnx

from gradcheck.numeric import FLOAT64, Precision, coarsest
from gradcheck.oracle.program import Frame, Observer, Program, Step
from gradcheck.oracle.registry import OpenPoint
from gradcheck.oracle.values import Array, RuntimeValue, each, shared, tensors_of
from gradcheck.protos import FLOATS

# Attributes that name the type in which a node computes.
_INNER_TYPES = ("stash_type", "softmax_precision")


@dataclass(frozen=True, order=True)
class Dispute:
    """A point that a node has met, and that can be read in more than one way."""

    node: str
    """As a message names it."""
    why: str

    @property
    def is_open(self) -> bool:
        return isinstance(self.why, OpenPoint)


@dataclass(frozen=True)
class OtherReading(Observer):
    """Takes the other reading in some disputes."""

    disputes: Collection[Dispute]

    def disputed(self, step: Step, why: str) -> bool:
        return Dispute(step.description, why) in self.disputes


@dataclass(eq=False)
class Event:
    """One run of a node that computed something, or without a `step`, a value that was only handed on."""

    sources: list[Event]
    """Of the floats that it reads."""
    settings: list[Event]
    """Of the conditions, indices and sizes that it reads."""
    key: str = ""
    """That of the node's branches: its first output, behind its place among the subgraphs."""
    step: Step | None = None
    paths: Mapping[str, Precision] = field(default_factory=dict)
    """The variables whose gradients flow through here, each with the coarsest type on its way."""
    own: Precision = FLOAT64
    """The type to which the node rounds."""
    precision: Precision = FLOAT64
    """The coarsest type that has rounded the value."""
    terms: int = 1
    """The length of the longest sum that went into the value."""
    open: frozenset[Step] = frozenset()
    """The nodes behind the value whose draws or order the standard leaves to the backend."""
    disputes: frozenset[Dispute] = frozenset()
    """Those that the nodes behind the value have met."""
    overflowed: bool = False
    """Whether some node behind the value made finite inputs into outputs that are not."""
    computed: bool = False
    """Whether a node lies between a variable and the value."""
    follows: bool = False
    """Whether the node reads such a value, or takes one branch after another itself."""
    read: bool = False
    """Whether a node that leads to an output reads the value."""
    singular: Array | None = None
    """The elements of the first output at which the chain rule meets an infinity."""
    discarded: Mapping[int, Array] = field(default_factory=dict)
    """By input, the elements whose gradient is NaN or not by convention: those that are not finite where
    the node selects, and those at which it has no derivative."""

    @property
    def choices(self) -> frozenset[Step | Dispute]:
        """All that a backend may rightly do in another way."""
        return self.open | self.disputes

    @property
    def chained(self) -> bool:
        """Whether the chain rule joins the node to another."""
        return self.follows or self.read


@dataclass(eq=False)
class Call:
    """One run of a node, with plain values."""

    step: Step
    scope: str
    inputs: dict[str, RuntimeValue]
    """What its subgraphs capture included."""
    outputs: dict[str, RuntimeValue]
    varying: list[str]
    """The inputs through which the gradient of a variable flows."""
    is_open: bool
    """Whether the node itself leaves the backend a choice: of draws, of an order or of a reading."""
    flowing: list[str] = field(default_factory=list)
    """The outputs through which one does."""

    def children(self, calls: Iterable[Call]) -> list[Call]:
        """Those among some calls that ran inside this one."""
        return [call for call in calls if call.scope.startswith(f"{self.scope}{self.step.name}/")]


class Trace(Observer):
    """The events of one rounded evaluation that lead to some outputs."""

    def __init__(
        self,
        program: Program,
        values: dict[str, RuntimeValue],
        variables: Sequence[str],
        outputs: Sequence[str],
        keep: bool,
    ) -> None:
        self._known: dict[int, tuple[weakref.ref[Array], Event]] = {}
        self._all: list[Event] = []
        self._variables = set(variables)
        self._met: set[Dispute] = set()  # by the node that is running
        self._kept: dict[tuple[Step, bool], tuple[Call, dict[str, RuntimeValue]]] | None = (
            {} if keep else None
        )
        for name in self._variables - program.producers.keys():
            values[name] = self._named(name, values[name] if name in values else program.initializer(name))
        program.execute(program.schedule(outputs), Frame(values, observer=self), self._named)
        self.results = {name: values[name] for name in outputs}
        """The outputs, with their points axis."""
        self.outputs = {name: self._joined([y]) for name, y in self.results.items()}
        self.disputes = sorted({dispute for event in self.outputs.values() for dispute in event.disputes})
        """Those behind any output."""
        live, flowing = set(self.outputs.values()), set(self.outputs.values())
        for event in (event for event in reversed(self._all) if event in live):
            live.update(event.sources, event.settings)
            if event.paths and event in flowing:
                flowing.update(source for source in event.sources if source.paths)
            for source in (*event.settings, *(event.sources if event.step or event.read else ())):
                source.read = True
        self.events = {event.key: event for event in self._all if event.step and event in live}
        """Those of the nodes that lead to an output, by key."""
        self.calls = [call for call, _ in (self._kept or {}).values()]
        """If they are kept: the first and the last run of each node, in the order in which they ended."""
        for call, results in (self._kept or {}).values():
            call.flowing = [
                name for name, y in results.items() if any(path in flowing for path in self._paths(y))
            ]
        self.unchained = {
            event.key for event in self._all if event.step and not (event in live and event.chained)
        }
        """The keys of nodes at whose kinks the chain rule cannot go wrong."""
        self._known, self._kept = {}, None

    def disputed(self, step: Step, why: str) -> bool:
        self._met.add(Dispute(step.description, why))
        return False

    def see(self, frame: Frame, step: Step, results: Sequence[RuntimeValue]) -> Sequence[RuntimeValue]:
        kernel, arguments = step.kernel, step.arguments(frame)
        settings = [x for index, x in enumerate(arguments) if index in kernel.fixed]
        event, met = None, bool(self._met)
        if met or not all(map(self._event_of, tensors_of(results))):
            data = [x for index, x in enumerate(arguments) if index not in kernel.fixed]
            event = self._joined(data, settings)
            self._note(event, frame, step, data, results)

        def marked(y: Array) -> Array:
            is_new = met or not self._event_of(y)
            return self._marked(event if event and is_new else self._joined([y], settings), y)

        results = [each(marked, y) for y in results]
        if self._kept is not None:
            inputs = {name: frame.values[name] for name in step.reads}
            outputs = {name: y for name, y in zip(step.outputs, results, strict=False) if name}
            varying = [
                name
                for name, x in inputs.items()
                if self._paths(x) and not any(x is setting for setting in settings)
            ]
            plain = [{name: each(shared, x) for name, x in side.items()} for side in (inputs, outputs)]
            fresh = {s for event in map(self._event_of, tensors_of(results)) if event for s in event.choices}
            earlier = map(self._event_of, tensors_of([*inputs.values()]))
            fresh -= {s for event in earlier if event for s in event.choices}
            key = step, (step, False) in self._kept
            self._kept.pop(key, None)
            self._kept[key] = Call(step, frame.scope, plain[0], plain[1], varying, bool(fresh)), outputs
        return results

    def _paths(self, value: RuntimeValue) -> list[Event]:
        """The events behind a value through which a variable's gradient flows."""
        return [
            source
            for x in tensors_of(value)
            if x.dtype in FLOATS and (source := self._event_of(x)) and source.paths
        ]

    def made_of(self, value: RuntimeValue, parts: Sequence[RuntimeValue]) -> RuntimeValue:
        return each(partial(self._marked, self._joined(parts)), value)

    def _named(self, name: str, value: RuntimeValue) -> RuntimeValue:
        """Start a path if a top-level value is a variable."""
        return each(partial(self._started, name), value) if name in self._variables else value

    def _started(self, name: str, x: Array) -> Array:
        event = self._joined([x])
        event.paths = {**event.paths, name: coarsest([x.dtype])}
        return self._marked(event, x)

    def _event_of(self, x: Array) -> Event | None:
        reference, event = self._known.get(id(x), (None, None))
        return event if reference and reference() is x else None

    def _marked(self, event: Event, x: Array) -> Array:
        view = x.view()
        self._known[id(view)] = weakref.ref(view), event
        return view

    def _joined(self, data: Iterable[RuntimeValue], settings: Iterable[RuntimeValue] = ()) -> Event:
        """A new event with the history of some values. Only floats among `data` carry gradients."""
        found = [(x, source) for x in tensors_of([*data]) if (source := self._event_of(x))]
        deciding = [event for x, event in found if x.dtype not in FLOATS]
        deciding += filter(None, map(self._event_of, tensors_of([*settings])))
        floats = [event for x, event in found if x.dtype in FLOATS]
        self._all.append(event := Event(floats, deciding))
        for source in (*floats, *deciding):
            event.open |= source.open
            event.disputes |= source.disputes
        for source in floats:
            event.paths = _merged(event.paths, source.paths)
            event.precision = max(event.precision, source.precision)
            event.terms = max(event.terms, source.terms)
            event.overflowed |= source.overflowed
            event.computed |= source.computed
        return event

    def _note(
        self, event: Event, frame: Frame, step: Step, data: RuntimeValue, results: RuntimeValue
    ) -> None:
        """Add a node's own traits to the history of what it reads."""
        kernel = step.kernel
        event.key, event.step = frame.scope + step.name, step
        event.follows, event.computed = event.computed or kernel.chained, bool(event.paths)
        # A user's operator may draw numbers without saying so.
        again = tensors_of(step.run(frame, None)) if kernel.opaque else []
        varies = any(
            y.tobytes() != repeated.tobytes() for y, repeated in zip(tensors_of(results), again, strict=False)
        )
        if kernel.discrete and 0 in kernel.unjittered:  # It reads only a size.
            event.open = frozenset()
        if kernel.branches and step.trait(kernel.branches, frame) is None:
            raise ValueError("its `branches` function gives None")
        if varies or step.trait(kernel.random, frame) or step.trait(kernel.unordered, frame):
            event.open |= {step}
        if why := step.trait(kernel.disputed, frame):
            self.disputed(step, OpenPoint(why))
        event.disputes, self._met = event.disputes | self._met, set()

        inputs, outputs = ([x for x in tensors_of(side) if x.dtype in FLOATS] for side in (data, results))
        if kernel.discrete or not outputs:
            event.paths, event.precision, event.terms, event.overflowed = {}, FLOAT64, 1, False
            return
        inner = [step.attributes[name] for name in _INNER_TYPES if step.attributes.get(name)]
        typed = outputs if kernel.computes_in is None else [*outputs, data[kernel.computes_in]]
        own = coarsest([*(y.dtype for y in typed), *map(onnx.helper.tensor_dtype_to_np_dtype, inner)])
        if any(precision < own for precision in event.paths.values()):
            event.paths = {name: max(precision, own) for name, precision in event.paths.items()}
        # A kernel that only moves values of one type rounds none.
        if not kernel.raw or kernel.chained or any(x.dtype != outputs[0].dtype for x in tensors_of(data[:1])):
            event.own, event.precision = own, max(event.precision, own)
        if not kernel.raw and inputs:
            ratio = max(x.size for x in inputs) // max(1, outputs[0].size)
            event.terms = max(event.terms, ratio, int(step.trait(kernel.terms, frame)))

        lost = ~np.isfinite(outputs[0][0])
        event.overflowed |= bool(lost.any()) and bool(inputs) and all(np.isfinite(x).all() for x in inputs)
        singular = lost & event.overflowed | step.trait(kernel.singular, frame)
        event.singular = singular if singular.any() else None
        if kernel.selects:
            chosen = ((i, x) for i, x in enumerate(data) if (source := self._event_of(x)) and source.computed)
            masks = ((i, ~np.isfinite(x[0])) for i, x in chosen if x.dtype in FLOATS)
            event.discarded = {index: mask for index, mask in masks if mask.any()}
        if kernel.undefined and (mask := step.trait(kernel.undefined, frame)).any():
            event.discarded = {0: mask}


def _merged(first: Mapping[str, Precision], second: Mapping[str, Precision]) -> Mapping[str, Precision]:
    if not first or not second or first is second:
        return first or second
    return {
        **first,
        **{name: max(precision, first.get(name, precision)) for name, precision in second.items()},
    }
