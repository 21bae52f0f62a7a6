"""The oracle's side of a check: one model at one point."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx

from gradcheck.autodiff import gradient_graph
from gradcheck.check.dtypes import Types
from gradcheck.check.leaves import leaves, rebuild
from gradcheck.errors import InputError
from gradcheck.numeric import (
    Array,
    Batch,
    Evaluate,
    Function,
    Judge,
    Precision,
    batch_size,
    coarsest,
    draw_cotangents,
    is_float,
    output_allowance,
)
from gradcheck.numeric.noise import LEAST_JITTER
from gradcheck.oracle import Evaluator, Jitter, Value
from gradcheck.oracle.evaluator import BoundFunction

# Operators that take one branch after another, so that their kinks are interior ones.
_CHAINS = ("RNN", "GRU", "LSTM", "RoiAlign")


@dataclass(frozen=True)
class Expected:
    """What a backend should give, in float64, and by how much each element may differ."""

    outputs: dict[str, Value]
    output_allowed: dict[str, Value]
    gradients: dict[str, Value]
    allowed: dict[str, Value]
    kinked: bool
    """Whether some gradient element has no single right value."""


class Subject:
    """A model, its inputs and the values to differentiate by.

    Everything is computed on first use and kept, so one subject serves any number of backends and poses.
    `cotangents` replaces the random ones, and `pins` fixes the branches of piecewise nodes.
    """

    def __init__(
        self,
        model: onnx.ModelProto,
        inputs: Mapping[str, Value],
        wrt: Sequence[str],
        seed: int = 0,
        *,
        cotangents: Mapping[str, Value] | None = None,
        pins: Mapping[str, Array] | None = None,
    ) -> None:
        self.model, self.inputs, self.wrt, self.seed = model, dict(inputs), list(wrt), seed
        self.types = Types(model)
        self.pins = pins or {}
        self._second: dict[tuple[str, ...], Subject] = {}
        if cotangents is not None:
            self.cotangents, self.of = dict(cotangents), list(cotangents)

    @cached_property
    def evaluator(self) -> Evaluator:
        return Evaluator(self.model)

    @cached_property
    def of(self) -> list[str]:
        """The outputs that get a cotangent."""
        names = dict.fromkeys(info.name for info in self.model.graph.output)
        found = [name for name in names if (dtype := self.types[name]) is None or is_float(dtype)]
        if not found:
            raise InputError("there is nothing to differentiate: the model has no float output")
        return found

    @cached_property
    def computed(self) -> set[str]:
        """The names of the values that nodes compute."""
        return {name for node in self.model.graph.node for name in node.output if name}

    @cached_property
    def variables(self) -> dict[str, Value]:
        """The value of everything in `wrt`, in float64."""
        return self.evaluator.run(self.inputs, self.wrt)

    @cached_property
    def branches(self) -> dict[str, Array]:
        """The branch that each piecewise node takes."""
        return self.evaluator.branches(self.inputs)

    @cached_property
    def is_compound(self) -> bool:
        """Whether the chain rule joins several operators here."""
        nodes = [node for node in self.model.graph.node if node.op_type != "Constant"]
        nested = any(it.type == onnx.AttributeProto.GRAPH for node in nodes for it in node.attribute)
        return len(nodes) > 1 or nested or bool(self.model.functions)

    @property
    def _chains_branches(self) -> bool:
        return any(node.op_type in _CHAINS for node in self.model.graph.node)

    @cached_property
    def precision(self) -> Precision:
        """The coarsest type that the model computes in."""
        dtypes = [*(self.types[name] for name in (*self.wrt, *self.of)), *self.types.interior()]
        return coarsest(dtype for dtype in dtypes if dtype is not None)

    @cached_property
    def _exact(self) -> BoundFunction:
        return self._bind(None)

    @cached_property
    def _unmoved(self) -> dict[str, Value]:
        return dict(zip(self.of, self._exact([None] * len(self.wrt)), strict=True))

    @property
    def outputs(self) -> dict[str, Value]:
        """The outputs in `of`, in float64."""
        return {name: rebuild(name, like, self.function.outputs) for name, like in self._unmoved.items()}

    @cached_property
    def function(self) -> Function:
        """The model as the judge sees it."""
        return Function(
            self._flattened(self._exact),
            leaves(self.variables),
            list(leaves(self._unmoved)),
            jitter=self._jittered,
            crosses_kink=self._crosses_kink if self.is_compound or self._chains_branches else None,
            work=self._exact.work,
        )

    @cached_property
    def cotangents(self) -> dict[str, Value]:
        """One random cotangent for each output in `of`, in that output's dtype."""
        outputs = self.outputs
        dtypes = {
            leaf: self.types[name] or np.dtype(self.precision.name)
            for name in outputs
            for leaf in leaves({name: outputs[name]})
        }
        drawn = draw_cotangents(leaves(outputs), dtypes, self.precision, self.seed)
        return {name: rebuild(name, output, drawn) for name, output in outputs.items()}

    @cached_property
    def judge(self) -> Judge:
        return Judge(self.function, leaves(self.cotangents), self.precision, self.seed)

    def pinned(self, pins: Mapping[str, Array]) -> "Subject":
        """This subject, with the same cotangents, following given branches."""
        other = copy(self)
        other.pins, other.cotangents = pins, self.cotangents
        for name in ("_exact", "_unmoved", "function", "judge"):
            vars(other).pop(name, None)
        return other

    def second_order(self, wrt: Sequence[str]) -> "Subject":
        """The graph of the gradients of `wrt`, as a plain model of them and of the cotangents."""
        if tuple(wrt) not in self._second:
            graph = gradient_graph(self.model, wrt, self.of)
            seeds = {graph.cotangents[name]: value for name, value in self.cotangents.items()}
            variables = [*(name for name in wrt if name not in self.computed), *seeds]
            subject = Subject(graph.model, self.inputs | seeds, variables, self.seed + 1)
            subject.precision = self.precision
            self._second[tuple(wrt)] = subject
        return self._second[tuple(wrt)]

    def expected(self) -> Expected:
        """The expected values in full, for a runner that has no judge. This takes each element in turn."""
        tables = {name: self.judge.expected(name) for name in self.function.point}
        gradients, allowed = ({name: table[part] for name, table in tables.items()} for part in (0, 1))
        errors = {y: output_allowance(self.function, y, self.precision) for y in self.function.outputs}
        return Expected(
            self.outputs,
            {name: rebuild(name, like, errors) for name, like in self.outputs.items()},
            {name: rebuild(name, like, gradients) for name, like in self.variables.items()},
            {name: rebuild(name, like, allowed) for name, like in self.variables.items()},
            any(kinks.any() or np.isnan(value).any() for value, _, kinks in tables.values()),
        )

    def _bind(self, jitter: Jitter | None) -> BoundFunction:
        pins = self._pins_under(jitter)
        return self.evaluator.bind(self.inputs, self.wrt, self.of, jitter=jitter, pins=pins)

    def _jittered(self, seed: int, size: float) -> Evaluate:
        try:
            return self._flattened(self._bind(Jitter(seed, size, absolute=True)))
        except InputError:
            # The model computes an index from floats that it keeps exact. This draw then allows nothing.
            return self._flattened(self._exact)

    def _flattened(self, bound: BoundFunction) -> Evaluate:
        def evaluate(batch: Batch) -> list[Array]:
            outputs = bound(list(self._changes(batch).values()))
            return list(leaves(dict(zip(self.of, outputs, strict=True))).values())

        return evaluate

    def _pins_under(self, jitter: Jitter | None) -> Mapping[str, Array]:
        """Jitter may flip a branch as rounding would, but not part a value from its own copy.

        Jitter that is coarser than the rounding it stands for may flip none.
        """
        if jitter is None:
            return self.pins
        if jitter.size <= LEAST_JITTER:
            return {**self.branches, **self.pins}
        equal = {node.output[0] for node in self.model.graph.node if node.op_type == "Equal"}
        return {**{key: self.branches[key] for key in equal if key in self.branches}, **self.pins}

    @cached_property
    def _plain(self) -> bool:
        """Whether every variable is a tensor that is fed or stored."""
        return self.computed.isdisjoint(self.wrt) and list(leaves(self.variables)) == self.wrt

    def _changes(self, batch: Batch) -> dict[str, Value]:
        """A batch of the judge's points as the evaluator takes them: offsets, for computed values."""
        if self._plain:
            return dict(zip(self.wrt, batch, strict=True))
        moved, count = dict(zip(leaves(self.variables), batch, strict=True)), batch_size(batch)
        changes: dict[str, Value] = {}
        for name, value in self.variables.items():
            own = leaves({name: value})
            if all(moved[leaf] is None for leaf in own):
                changes[name] = None
                continue
            rows = {}
            for leaf, base in own.items():
                given = moved[leaf]
                rows[leaf] = np.broadcast_to(base, (count, *base.shape)) if given is None else given
                if name in self.computed:
                    rows[leaf] = np.where(np.isfinite(base), rows[leaf] - base, 0.0)
            changes[name] = rebuild(name, value, rows)
        return changes

    def _crosses_kink(self, batch: Batch) -> bool:
        changes = {name: rows for name, rows in self._changes(batch).items() if rows is not None}
        ends = []
        for end in (0, 1):
            point = {leaf: rows[end] for leaf, rows in leaves(changes).items()}
            offsets = {name: rebuild(name, rows, point) for name, rows in changes.items()}
            try:
                ends.append(self.evaluator.branches(self.inputs, offsets=offsets, pins=self.pins))
            except InputError:
                return True
        first, last = ends
        return first.keys() != last.keys() or not all(
            np.array_equal(first[key], last[key], equal_nan=True) for key in first
        )
