"""Trying a draw on the oracle: filling the inputs that have a role, and measuring what is wrong."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import onnx

from gradcheck.errors import InputError
from gradcheck.graph.convert import type_from_proto
from gradcheck.graph.values import Shape
from gradcheck.inputs.blanks import MOST_AXES, MOST_ELEMENTS
from gradcheck.inputs.given import tensors_in
from gradcheck.inputs.roles import ROLES, Site, forbidden
from gradcheck.inputs.watch import Reader, WatchedModel
from gradcheck.numeric import is_float
from gradcheck.oracle import LimitError, Value

# The flaws of a draw, the worst first: nodes that were not reached; sizes that are not the declared numbers;
# empty values, or sizes that are not the declared names; outputs that are not finite; no gradient.
BROKEN, MISFIT, ODD, NOT_FINITE, FLAT = range(5)
# Work is counted in elements. Calling a kernel takes about as long as its work on this many.
_NODE_WORK = 2**13
# A relative step that float64 resolves well, and that seldom crosses a jump.
_STEP = 2.0**-20
# What a role raises on inputs that cannot fit their node. The oracle goes on to say why.
_UNFIT = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


@dataclass
class Draw:
    sizes: dict[str, int]
    domains: dict[str, int]
    values: dict[str, Value]
    flaws: list[int] = field(default_factory=list)
    causes: list[str] = field(default_factory=list)  # of the flaws that rule it out
    clues: list[int] = field(default_factory=list)  # sizes that met where it went wrong
    node: int = 0  # the last that was reached


class Trials:
    def __init__(
        self,
        model: onnx.ModelProto,
        given: Mapping[str, Value],
        known: Mapping[str, int],
        rng: np.random.Generator,
    ) -> None:
        self.model, self.work = WatchedModel(model), 0
        self._given, self._known, self._rng = given, known, rng
        self._declared = {info.name: type_from_proto(info.type).shape for info in model.graph.output}

    def run(self, draw: Draw, pending: set[str], start: int) -> dict[str, Value]:
        """The outputs. A pending input is filled by the first node from `start` on that has a role for it."""
        unreached, waiting, first = set(range(len(self.model.readers))), len(pending), not self.work
        draw.flaws, last = [0] * (FLAT + 1), list[Value]()

        def watch(index: int, arguments: Sequence[Value]) -> None:
            unreached.discard(index)
            draw.node, last[:] = index, arguments
            self.work += _NODE_WORK + sum(x.size for x in tensors_in(arguments))
            draw.flaws[ODD] += any(is_float(x.dtype) and not x.size for x in tensors_in(arguments[:1]))
            self._serve(self.model.readers[index], arguments, draw, pending if index >= start else set())

        try:
            outputs = self.model.run({**self._given, **draw.values}, watch)
        except InputError as error:
            if len(pending) < waiting:
                return self.run(draw, pending, start)
            if first and isinstance(error, LimitError):
                raise
            draw.flaws[BROKEN], draw.causes = 1 + len(unreached), [str(error)]
            for x in tensors_in(last):
                numbers = x.ravel().tolist() if x.dtype == np.int64 and 0 < x.size <= MOST_AXES else []
                sizes = {*x.shape, x.ndim, x.size, *numbers, abs(math.prod(numbers))}
                draw.clues += (size for size in sizes if 0 < size <= MOST_ELEMENTS)
            return {}
        for y in tensors_in(outputs.values()):
            draw.flaws[ODD] += not y.size
            draw.flaws[NOT_FINITE] += is_float(y.dtype) and int((~np.isfinite(y)).sum())
        for name, y in outputs.items():
            if (declared := self._declared[name]) is not None and isinstance(y, np.ndarray):
                self._compare(draw, name, declared, y.shape)
        return outputs

    def is_flat(self, draw: Draw, floats: list[str], outputs: dict[str, Value]) -> bool:
        """Whether no output moves with the floats."""
        rng, data = np.random.default_rng(0), {x: np.asarray(draw.values[x]) for x in floats}
        moved = {name: x * (1 + _STEP * rng.random(x.shape)) for name, x in data.items()}
        moved = {name: list(x) if isinstance(draw.values[name], list) else x for name, x in moved.items()}
        after = self.run(Draw(draw.sizes, {}, draw.values | moved), set(), 0)
        return all(map(np.array_equal, tensors_in(outputs.values()), tensors_in(after.values())))

    def _serve(self, reader: Reader, arguments: Sequence[Value], draw: Draw, pending: set[str]) -> None:
        """Stop the run if the node fills an input, or if the standard forbids what it is given."""
        inputs = {formal: x for formal, x in zip(reader.formals, arguments, strict=False) if x is not None}
        site = Site(reader.node.op_type, arguments[0], None, reader.attributes | inputs, [], self._rng)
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
                forbidden(it, site._replace(value=x)) for it, x in inputs.items() if x.dtype.kind in "iu"
            ]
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
