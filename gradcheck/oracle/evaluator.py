"""The evaluator's public face."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import onnx

from gradcheck.errors import InputError
from gradcheck.oracle.compiler import compile_model
from gradcheck.oracle.jitter import Jitter
from gradcheck.oracle.program import Frame, Observer, Program, Schedule
from gradcheck.oracle.rounding import check_declared
from gradcheck.oracle.trace import Trace
from gradcheck.oracle.values import Array, DivergedError, RuntimeValue, each, lift, spread, tensors_of, widen
from gradcheck.protos import FLOATS

# Intermediate values that one bound function keeps for reuse: a ResNet-50's at batch 1, with room to spare.
REUSE_BYTES = 2**29
# Points are evaluated in groups whose largest value has about this many elements (16 MiB of float64).
GROUP_ELEMENTS = 2**21
# A draw and its negation move a near tie both ways; three pairs make it unlikely that all cancel out.
KINK_DRAWS = 3
# A point at which a loop runs this many times longer than at the base is far away, and may never end.
_MORE_TRIPS = 8


class Evaluator:
    """Evaluates a model with every float held as float64. A Cast between float types is the identity.

    With `rounded`, each node is still computed in float64, but its outputs are rounded to their ONNX types,
    and a node whose inputs break its type constraints is an error. Each `draw` has random numbers of its own.

    Raises UnsupportedError, naming them all, if operators have no forward. A node that cannot be evaluated
    raises InputError.
    """

    def __init__(self, model: onnx.ModelProto, *, rounded: bool = False, draw: int = 0) -> None:
        self._graph = model.graph
        self._program = compile_model(model, rounded, draw)

    def run(
        self,
        feeds: Mapping[str, RuntimeValue],
        outputs: Sequence[str] | None = None,
        *,
        observer: Observer | None = None,
    ) -> dict[str, RuntimeValue]:
        """The graph's outputs, or any top-level values. Feeds may override initializers."""
        program = self._program
        names = program.outputs if outputs is None else self._known(outputs)
        values = self._admit(feeds)
        self._check_types(self._graph.input, values)
        with np.errstate(all="ignore"):
            frame = Frame(values, observer=observer)
            program.execute(program.whole if outputs is None else program.schedule(names), frame)
        self._check_types(self._graph.output, values)
        return {name: each(_plain, values[name]) for name in names}

    def bind(
        self,
        feeds: Mapping[str, RuntimeValue],
        varied: Sequence[str],
        outputs: Sequence[str],
        *,
        jitter: Jitter | None = None,
        pins: Mapping[str, Array] | None = None,
    ) -> "BoundFunction":
        """`outputs` as a function of `varied`, for many points at once.

        Nodes named in `pins`, a dict like that of `branches`, follow the given branch whatever their input.
        """
        frame = Frame(self._admit(feeds), jitter, pins or {})
        return BoundFunction(self._program, frame, self._known(varied), self._known(outputs))

    def branches(
        self,
        feeds: Mapping[str, RuntimeValue],
        *,
        jitter: Jitter | None = None,
        offsets: Mapping[str, Array] | None = None,
        pins: Mapping[str, Array] | None = None,
        outputs: Sequence[str] | None = None,
        observer: Observer | None = None,
    ) -> dict[str, Array]:
        """The branch that each piecewise node takes, per element, keyed by the node's first output.

        `offsets` holds one point, without a leading axis: it replaces an input or an initializer, and is
        added to an intermediate value. With `outputs`, only the nodes that these need are run.
        """
        program = self._program
        changes = {name: each(widen, lift(x)) for name, x in (offsets or {}).items() if x is not None}
        self._known(changes)
        taken: dict[str, Array] = {}
        frame = Frame(self._admit(feeds), jitter, pins or {}, taken, observer=observer)
        with np.errstate(all="ignore"):
            _execute(program, program.whole if outputs is None else program.schedule(outputs), frame, changes)
        return taken

    def trace(
        self,
        feeds: Mapping[str, RuntimeValue],
        variables: Sequence[str],
        outputs: Sequence[str],
        *,
        keep: bool = False,
    ) -> Trace:
        """What a `rounded` evaluation meets between `variables` and `outputs`. `keep` asks for its calls."""
        with np.errstate(all="ignore"):
            return Trace(
                self._program, self._admit(feeds), self._known(variables), self._known(outputs), keep
            )

    def computes(self, name: str) -> bool:
        """Whether a top-level value comes from a node."""
        return name in self._program.producers

    def attributes(self, name: str) -> Mapping[str, Any]:
        """Those of the node that computes a top-level value, with their defaults."""
        return self._program.producers[name].attributes

    def _known(self, names: Iterable[str]) -> list[str]:
        names = list(names)
        if unknown := [name for name in names if name not in self._program.names]:
            raise InputError(f"the model has no value named {', '.join(map(repr, unknown))}")
        return names

    def _admit(self, feeds: Mapping[str, RuntimeValue]) -> dict[str, RuntimeValue]:
        program = self._program
        if computed := [name for name in self._known(feeds) if name in program.producers]:
            raise InputError(f"{computed[0]!r} is computed by a node, so it cannot be fed")
        return {name: lift(x) if program.rounded else each(widen, lift(x)) for name, x in feeds.items()}

    def _check_types(self, infos: Iterable[onnx.ValueInfoProto], values: Mapping[str, RuntimeValue]) -> None:
        if not self._program.rounded:
            return
        try:
            for info in infos:
                check_declared(info, values.get(info.name))
        except TypeError as error:
            raise InputError(str(error)) from None


class BoundFunction:
    """Some outputs of a model as a function of some of its values, around one base point."""

    def __init__(self, program: Program, frame: Frame, varied: list[str], outputs: list[str]) -> None:
        self._program, self._frame, self._varied, self._outputs = program, frame, varied, outputs
        self._schedules: dict[tuple[str, ...], Schedule] = {}
        self._kept = dict(frame.values)
        self._room = REUSE_BYTES
        self.work = 0  # the number of elements that one point computes
        self._largest = max([1, *(x.size for x in tensors_of(list(frame.values.values())))])
        values = dict(frame.values)
        with np.errstate(all="ignore"):
            program.execute(program.schedule(outputs), replace(frame, values=values), self._keep)
        frame.limit.most = _MORE_TRIPS * (frame.limit.seen + _MORE_TRIPS)
        self._base = [values[name] for name in outputs]

    def _keep(self, name: str, value: RuntimeValue) -> RuntimeValue:
        tensors = tensors_of(value)
        self.work += sum(x.size for x in tensors)
        self._largest = max([self._largest, *(x.size for x in tensors)])
        if (size := sum(x.nbytes for x in tensors)) <= self._room:
            self._room -= size
            self._kept[name] = value
        return value

    def __call__(self, arrays: Sequence[RuntimeValue]) -> list[RuntimeValue]:
        """The outputs at B points, each with a leading axis of length B.

        `arrays` has an entry for each varied name: None to leave it, or B values along a leading axis. They
        replace an input or an initializer, and are added to an intermediate value. A point at which
        evaluation fails, or an output changes its shape, gives NaN.
        """
        changes = {
            name: each(widen, x) for name, x in zip(self._varied, arrays, strict=True) if x is not None
        }
        if not changes:
            return list(self._base)
        count = max(map(len, tensors_of(list(changes.values()))), default=1)
        size = max(1, GROUP_ELEMENTS // self._largest)
        pending = [np.arange(start, min(start + size, count)) for start in range(0, count, size)]
        done = []
        while pending:
            group = pending.pop()
            part = (
                changes
                if len(group) == count
                else {k: each(partial(_take, group), x) for k, x in changes.items()}
            )
            try:
                done.append((group, self._evaluate(part)))
            except DivergedError as divergence:
                members = defaultdict(list)
                for point, label in zip(group, divergence.labels, strict=True):
                    members[label].append(point)
                # NaN differs from itself, so the labels may be equal; halving always makes progress.
                pending += map(np.array, members.values()) if len(members) > 1 else np.array_split(group, 2)
            except InputError:
                if len(group) > 1:
                    pending += np.array_split(group, 2)
        return [
            _assemble(base, count, [(group, results[index]) for group, results in done])
            for index, base in enumerate(self._base)
        ]

    def _evaluate(self, changes: dict[str, RuntimeValue]) -> list[RuntimeValue]:
        key = tuple(changes)
        if key not in self._schedules:
            reusable = self._kept.keys() - self._program.downstream(key)
            self._schedules[key] = self._program.schedule(self._outputs, reusable)
        schedule = self._schedules[key]
        values = {name: self._kept[name] for name in schedule.sources if name in self._kept}
        with np.errstate(all="ignore"):
            _execute(self._program, schedule, replace(self._frame, values=values), changes)
        return [values[name] for name in self._outputs]


def _execute(program: Program, schedule: Schedule, frame: Frame, changes: Mapping[str, RuntimeValue]) -> None:
    offsets = {name: x for name, x in changes.items() if name in program.producers}
    frame.values.update((name, x) for name, x in changes.items() if name not in offsets)

    def shifted(name: str, value: RuntimeValue) -> RuntimeValue:
        if name not in offsets:
            return value
        if isinstance(value, list):
            return [x + offset for x, offset in zip(value, offsets[name], strict=True)]
        if value.shape[1:] != offsets[name].shape[1:]:
            raise InputError(f"{name!r} has shape {value.shape[1:]} and its offset {offsets[name].shape[1:]}")
        return value + offsets[name]

    program.execute(schedule, frame, shifted if offsets else None)


def _take(group: Array, x: Array) -> Array:
    return x if len(x) == 1 else x[group]


def _plain(x: Array) -> Array:
    """The only point of `x`, as an ordinary array that the caller may write to."""
    return x[0, ...] if x.flags.writeable and x.flags.c_contiguous else x[0, ...].copy()


def _assemble(base: RuntimeValue, count: int, parts: list[tuple[Array, RuntimeValue]]) -> RuntimeValue:
    """One output at all points from its parts, with NaN where there is none that is shaped like `base`."""
    if isinstance(base, list):
        parts = [
            (group, items) for group, items in parts if isinstance(items, list) and len(items) == len(base)
        ]
        return [
            _assemble(x, count, [(group, items[i]) for group, items in parts]) for i, x in enumerate(base)
        ]
    if base is None:
        return None
    parts = [(group, y) for group, y in parts if isinstance(y, np.ndarray) and y.shape[1:] == base.shape[1:]]
    if len(parts) == 1 and len(parts[0][0]) == count:
        return spread(parts[0][1], count)
    complete = sum(len(group) for group, _ in parts) == count
    shape = (count, *base.shape[1:])
    whole = np.empty(shape, base.dtype) if complete and base.dtype not in FLOATS else np.full(shape, np.nan)
    for group, y in parts:
        whole[group] = y
    return whole


def near_kink(
    model: onnx.ModelProto | Evaluator,
    feeds: Mapping[str, RuntimeValue],
    eps: float,
    observer: Observer | None = None,
) -> bool:
    """Whether rounding of relative size `eps` changes a branch that the model takes at `feeds`."""
    evaluator = model if isinstance(model, Evaluator) else Evaluator(model)
    base = evaluator.branches(feeds, observer=observer)
    if not base:
        return False
    for jitter in (Jitter(seed, size) for seed in range(KINK_DRAWS) for size in (eps, -eps)):
        try:
            moved = evaluator.branches(feeds, jitter=jitter, observer=observer)
        except InputError:
            return True
        if moved.keys() != base.keys() or not all(
            np.array_equal(moved[k], base[k], equal_nan=True) for k in base
        ):
            return True
    return False
