"""Trying a draw on the oracle: filling the inputs that have a role, and measuring what is wrong."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import numpy as np
import onnx

from gradcheck.errors import InputError
from gradcheck.graph import Shape, inline_functions, type_from_proto, without_weights
from gradcheck.inputs.given import RuntimeValues
from gradcheck.inputs.meter import MOST_ADDED, Dependence, Meter
from gradcheck.inputs.missing import MOST_AXES, MOST_ELEMENTS, MissingInputs
from gradcheck.inputs.roles import ROLES, Reader, Site, forbidden, readers_of
from gradcheck.numeric import is_float_dtype
from gradcheck.oracle import (
    ELEMENT_LIMIT,
    KINK_DRAWS,
    MAX_ELEMENTS,
    Evaluator,
    Frame,
    LimitError,
    Observer,
    RuntimeValue,
    Step,
    each,
    from_proto,
    near_kink,
    shared,
    tensors_of,
)
from gradcheck.protos import required_inputs, used_names

# The flaws of a draw, the worst first: nodes that were not reached; sizes that are not the declared numbers;
# empty values, or sizes that are not the declared names; outputs that are not finite; no gradient.
BROKEN, MISFIT, ODD, NOT_FINITE, FLAT = range(5)
# Once a draw has shown what the model needs, generated values may add a few times that work, or this much.
# So the search cannot drift to a huge draw, such as a minute of speech, for the sake of a lesser flaw.
_FEW_TIMES, _MODEST = 4, 2**25
# A relative step that float64 resolves well, and that seldom crosses a jump.
_STEP = 2.0**-20
# What a role raises on inputs that cannot fit their node. The oracle goes on to say why.
_UNFIT = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


@dataclass
class Draw:
    sizes: dict[str, int]
    domains: dict[str, int]
    values: dict[str, RuntimeValue]
    flaws: list[int] = field(default_factory=list)
    causes: list[str] = field(default_factory=list)  # of the flaws that rule it out
    clues: list[int] = field(default_factory=list)  # sizes that met where it went wrong
    node: int = 0  # the last that was reached


class DrawRunner(Observer):
    def __init__(self, model: onnx.ModelProto, given: RuntimeValues, missing: MissingInputs) -> None:
        light = inline_functions(without_weights(model))
        self.readers = readers_of(light)
        self.work = self.added = 0  # of all runs, as a `Meter` counts them
        for index, reader in enumerate(self.readers):
            reader.node.name = f"{__name__}/{index}"
        self._indices = {reader.node.name: index for index, reader in enumerate(self.readers)}
        self._declared = {info.name: type_from_proto(info.type).shape for info in model.graph.output}
        # A backend may also run the nodes that the outputs do not need.
        read = {name for node in light.graph.node for name in used_names(node)}
        self._ends = [name for node in light.graph.node for name in node.output if name and name not in read]
        self._evaluator, fed = Evaluator(light), set(required_inputs(light))
        self._given = {t.name: from_proto(t) for t in model.graph.initializer if t.name in fed} | given
        self._missing, self._known, self._rng = missing, missing.known, missing.rng
        self._fed = max((x.size for x in tensors_of(given.values())), default=0)
        self._dependence = Dependence(light.graph)
        self._by_values, self._most_by_values = self._dependence.nodes("value", missing.types), MOST_ADDED

    def run(self, draw: Draw, pending: set[str], start: int) -> dict[str, RuntimeValue]:
        """The outputs. A pending input is filled by the first node from `start` on that has a role for it."""
        feeds, waiting, first = self._given | draw.values, len(pending), not self.work
        self._draw, self._pending, self._start = draw, pending, start
        self._unreached, self._last = set(range(len(self.readers))), list[RuntimeValue]()
        outputs: RuntimeValues = {name: feeds.get(name) for name in self._declared}
        self._outputs = outputs
        draw.flaws = [0] * (FLAT + 1)
        try:
            with self._metered(draw) as self._meter:
                self._evaluator.branches(feeds, outputs=[*outputs, *self._ends], observer=self)
        except InputError as error:
            if len(pending) < waiting:
                return self.run(draw, pending, start)
            if isinstance(error, LimitError):
                if self.readers and self.readers[draw.node].node.name in self._by_values:
                    self._most_by_values = _MODEST
                elif first:
                    raise
            draw.flaws[BROKEN], draw.causes = 1 + len(self._unreached), [str(error)]
            for x in tensors_of(self._last):
                numbers = x.ravel().tolist() if x.dtype == np.int64 and 0 < x.size <= MOST_AXES else []
                sizes = {*x.shape, x.ndim, x.size, *numbers, abs(math.prod(numbers))}
                draw.clues += (size for size in sizes if 0 < size <= MOST_ELEMENTS)
            return {}
        self._most_by_values = min(
            self._most_by_values, max(_FEW_TIMES * self._meter.added_by_values, _MODEST)
        )
        for y in tensors_of(outputs.values()):
            draw.flaws[ODD] += not y.size
            draw.flaws[NOT_FINITE] += is_float_dtype(y.dtype) and int((~np.isfinite(y)).sum())
        for name, y in outputs.items():
            if (declared := self._declared[name]) is not None and isinstance(y, np.ndarray):
                self._compare(draw, name, declared, y.shape)
        return outputs

    def is_flat(self, draw: Draw, floats: list[str], outputs: dict[str, RuntimeValue]) -> bool:
        """Whether no output moves with the floats."""
        rng, data = np.random.default_rng(0), {x: np.asarray(draw.values[x]) for x in floats}
        moved = {name: x * (1 + _STEP * rng.random(x.shape)) for name, x in data.items()}
        moved = {name: list(x) if isinstance(draw.values[name], list) else x for name, x in moved.items()}
        after = self.run(Draw(draw.sizes, {}, draw.values | moved), set(), 0)
        return all(map(np.array_equal, tensors_of(outputs.values()), tensors_of(after.values())))

    def is_near_kink(self, draw: Draw, margin: float) -> bool:
        with suppress(LimitError), self._metered(draw, runs=1 + 2 * KINK_DRAWS) as meter:
            return near_kink(self._evaluator, self._given | draw.values, margin, meter)
        return True

    @contextmanager
    def _metered(self, draw: Draw, runs: int = 1) -> Iterator[Meter]:
        """The first sizes are the least that the model or the caller asks for. Any others are guesses."""
        missing, sizes = self._missing, self._missing.sizes()
        guessed = [x for x in missing.types if missing.shape(x, draw.sizes) != missing.shape(x, sizes)]
        fed = max([self._fed, *(math.prod(missing.shape(name, sizes)) for name in missing.types)])
        by_sizes = self._dependence.nodes("size", guessed)
        meter = Meter(self._indices, self._by_values, by_sizes, self._most_by_values, fed, runs)
        token = ELEMENT_LIMIT.set(MAX_ELEMENTS)
        try:
            yield meter
        finally:
            ELEMENT_LIMIT.reset(token)
            self.work += meter.work
            self.added += meter.added

    def before(self, frame: Frame, step: Step) -> None:
        self._meter.before(frame, step)
        if (index := self._indices.get(step.proto.name)) is not None:
            self._unreached.discard(index)
            self._draw.node, self._last = index, step.plain_arguments(frame)
            self._draw.flaws[ODD] += any(
                is_float_dtype(x.dtype) and not x.size for x in tensors_of(self._last[:1])
            )
            self._serve(self.readers[index], frame, step, self._pending if index >= self._start else set())

    def see(self, frame: Frame, step: Step, results: Sequence[RuntimeValue]) -> Sequence[RuntimeValue]:
        self._meter.see(frame, step, results)
        for name, y in zip(step.outputs, results, strict=False):
            if name in self._outputs and not frame.scope:
                self._outputs[name] = each(shared, y)
        return results

    def _serve(self, reader: Reader, frame: Frame, step: Step, pending: set[str]) -> None:
        """Stop the run if the node fills an input, or if the standard forbids what it is given."""
        draw, arguments = self._draw, self._last
        inputs = {formal: x for formal, x in zip(reader.formals, arguments, strict=False) if x is not None}
        site = Site(reader.node.op_type, arguments[0], None, {**step.attributes, **inputs}, [], self._rng)
        for role, position, name in reversed(reader.roles):  # Axes come last in a node, and decide the rest.
            if name in pending:
                pending.remove(name)
                shapes, sizes = [(), *self._declared.values()], {**self._known, **draw.sizes}
                shape = self._declared.get(reader.node.output[0]) or shapes[self._rng.integers(len(shapes))]
                target = [n if isinstance(n, int) else sizes.get(n or "", 0) for n in shape or ()]
                with suppress(*_UNFIT):
                    proposal = ROLES[role](site._replace(value=arguments[position], target=target))
                    old = draw.values[name]
                    if np.size(proposal) > old.size:  # It arrives as one part of several, or as copies.
                        part = np.ravel(proposal)[self._rng.integers(np.size(proposal) - old.size + 1) :]
                        proposal = self._rng.permutation(np.unique(part)) if self._rng.integers(2) else part
                    draw.values[name] = np.resize(proposal, old.shape).astype(old.dtype)
                raise InputError(f"{name!r} has changed")
        causes = []
        with suppress(*_UNFIT):
            causes = [
                forbidden(name, site._replace(value=x)) for name, x in inputs.items() if x.dtype.kind in "iu"
            ]
            if "updates" in inputs and step.trait(step.kernel.unordered, frame):
                causes.append("its indices repeat")
        for cause in filter(None, causes):
            raise InputError(f"{site.op_type} for {reader.node.output[0]!r} is undefined: {cause}")

    def _compare(self, draw: Draw, name: str, declared: Shape, shape: tuple[int, ...]) -> None:
        sizes = {**self._known, **draw.sizes}
        pairs = (
            zip(declared, shape, strict=True)
            if len(declared) == len(shape)
            else [(len(declared), len(shape))]
        )
        for axis, (size, got) in enumerate(pairs):
            if (want := size if isinstance(size, int) else sizes.get(size or "", got)) != got:
                draw.flaws[MISFIT if want == size else ODD] += abs(got - want)
                draw.clues += want, got
                if want == size:
                    what = f"size {got} at axis {axis}" if len(declared) == len(shape) else f"rank {got}"
                    draw.causes.append(f"{name!r} has {what}, but is declared with {want}")
