"""The oracle's side of a check: one model at one point."""

from collections.abc import Collection, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx

from gradcheck.autodiff import gradient_graph
from gradcheck.check.containers import leaves, rebuild
from gradcheck.check.dtypes import Types
from gradcheck.check.interior import ModelInterior
from gradcheck.errors import InputError
from gradcheck.numeric import (
    Accepted,
    Array,
    Function,
    NumericGradient,
    Precision,
    coarsest,
    draw_cotangents,
    is_float_dtype,
    output_allowance,
)
from gradcheck.oracle import Dispute, Evaluator, OtherReading, RuntimeValue, Step, Trace, tensors_of
from gradcheck.protos import output_names

RuntimeValues = dict[str, RuntimeValue]

# A length that is random shows another value within this many draws, unless it nearly never has one.
_REDRAWS = 8


@dataclass(frozen=True)
class Expected:
    """What a backend should give, in float64, and by how much each element may differ."""

    outputs: RuntimeValues
    output_allowed: RuntimeValues
    gradients: RuntimeValues
    """NaN where there is no single right value."""
    allowed: RuntimeValues

    @property
    def kinked(self) -> bool:
        return any(np.isnan(gradient).any() for gradient in leaves(self.gradients).values())


class Problem:
    """A model, its inputs and the values to differentiate by.

    Everything is computed on first use and kept, so one problem serves any number of backends and poses.
    `cotangents` replaces the random ones, and `pins` fixes the branches and draws of some nodes.
    `may_be_empty` says that the question is the shape of a gradient, should it have no elements.
    """

    def __init__(
        self,
        model: onnx.ModelProto,
        inputs: Mapping[str, RuntimeValue],
        wrt: Sequence[str],
        seed: int = 0,
        *,
        cotangents: Mapping[str, RuntimeValue] | None = None,
        pins: Mapping[str, Array] | None = None,
        may_be_empty: bool = False,
        accepted: Accepted | None = None,
    ) -> None:
        self.accepted = accepted
        self.model, self.inputs, self.wrt, self.seed = model, dict(inputs), list(wrt), seed
        self.types, self.pins, self.may_be_empty = Types(model), pins or {}, may_be_empty
        self._second: dict[tuple[str, ...], Problem] = {}
        self._lost = {
            name: ~np.isfinite(cotangent) | (cotangent == 0)
            for name, cotangent in leaves(cotangents or {}).items()
        }
        if cotangents is not None:
            finite = {
                name: np.where(self._lost[name], 0, cotangent).astype(cotangent.dtype)
                for name, cotangent in leaves(cotangents).items()
            }
            self.cotangents, self.of = (
                {y: rebuild(y, cotangent, finite) for y, cotangent in cotangents.items()},
                list(cotangents),
            )

    @cached_property
    def evaluator(self) -> Evaluator:
        return Evaluator(self.model)

    @cached_property
    def trace(self) -> Trace:
        """What a backend without a fault meets on its way to the outputs."""
        return Evaluator(self.model, rounded=True).trace(self.inputs, self.wrt, self.of)

    @cached_property
    def of(self) -> list[str]:
        """The outputs that get a cotangent."""
        names = dict.fromkeys(output_names(self.model))
        found = [name for name in names if (dtype := self.types[name]) is None or is_float_dtype(dtype)]
        if not found:
            raise InputError("there is nothing to differentiate: the model has no float output")
        return found

    @cached_property
    def computed(self) -> set[str]:
        """The names of the values that nodes compute."""
        return {name for node in self.model.graph.node for name in node.output if name}

    @cached_property
    def variables(self) -> RuntimeValues:
        """The value of everything in `wrt`, in float64."""
        return self.evaluator.run(self.inputs, self.wrt)

    @cached_property
    def interior(self) -> ModelInterior:
        return ModelInterior(self.evaluator, self.inputs, self.variables, self.trace, self.pins, self._lost)

    @property
    def function(self) -> Function:
        """The model as finite differences see it."""
        return self.interior.function

    @property
    def outputs(self) -> RuntimeValues:
        """The outputs in `of`, in float64."""
        return {name: rebuild(name, y, self.function.outputs) for name, y in self.trace.results.items()}

    def output_precision(self, name: str) -> Precision:
        """The coarsest type that has rounded an output, its own included."""
        dtypes = [self.types[name], *(y.dtype for y in tensors_of(self.trace.results[name]))]
        return max(self.trace.outputs[name].precision, coarsest(dtypes))

    def gradient_precision(self, name: str) -> Precision:
        """The coarsest type through which a variable's gradient flows."""
        paths = [
            (event.paths[name], self.types[y])
            for y, event in self.trace.outputs.items()
            if name in event.paths
        ]
        declared = coarsest([self.types[name], *(dtype for _, dtype in paths)])
        return max([declared, *(precision for precision, _ in paths)])

    @property
    def precision(self) -> Precision:
        """The coarsest among those of the outputs and the gradients."""
        return max(*map(self.gradient_precision, self.wrt), *map(self.output_precision, self.of))

    @cached_property
    def open_steps(self) -> list[Step]:
        """The nodes behind the outputs whose draws or order the standard leaves to the backend."""
        steps = {step for event in self.trace.outputs.values() for step in event.open}
        return sorted(steps, key=lambda step: step.name)

    @cached_property
    def has_random_shape(self) -> bool:
        """Whether other draws give the outputs other shapes, so that no cotangent is sure to fit."""
        shapes = {name: y.shape for name, y in self.function.outputs.items()}
        draws = range(1, 1 + _REDRAWS) if self.open_steps else ()
        runs = (leaves(Evaluator(self.model, draw=draw).run(self.inputs, self.of)) for draw in draws)
        try:
            return any({name: y.shape for name, y in run.items()} != shapes for run in runs)
        except InputError:
            return True

    def shifts(self, disputes: Collection[Dispute]) -> dict[str, Array] | None:
        """How far the other readings move each output. `None` if they change its shape, or one inside."""
        try:
            runs = (
                self.evaluator.run(self.inputs, self.of, observer=observer)
                for observer in (None, OtherReading(disputes))
            )
            own, other = map(leaves, runs)
        except InputError:
            return None
        if {name: y.shape for name, y in own.items()} != {name: y.shape for name, y in other.items()}:
            return None
        with np.errstate(invalid="ignore"):
            return {name: np.where(other[name] == y, 0, other[name] - y) for name, y in own.items()}

    @cached_property
    def cotangents(self) -> RuntimeValues:
        """One random cotangent for each output in `of`, in that output's dtype."""
        outputs, dtypes, precisions = self.outputs, {}, {}
        for name, result in self.trace.results.items():
            for leaf, y in leaves({name: result}).items():
                dtypes[leaf], precisions[leaf] = self.types[name] or y.dtype, self.output_precision(name)
        drawn = draw_cotangents(leaves(outputs), dtypes, precisions, self.seed)
        return {name: rebuild(name, output, drawn) for name, output in outputs.items()}

    @cached_property
    def flat_cotangents(self) -> dict[str, Array]:
        """The cotangent of each tensor among the outputs."""
        return leaves(self.cotangents)

    @cached_property
    def precisions(self) -> dict[str, Precision]:
        """Of the gradient of each tensor among the variables."""
        items = self.variables.items()
        return {
            leaf: self.gradient_precision(name) for name, value in items for leaf in leaves({name: value})
        }

    @cached_property
    def gradient(self) -> NumericGradient:
        return NumericGradient(self.function, self.flat_cotangents, self.precisions, self.seed, self.accepted)

    def pinned(self, pins: Mapping[str, Array]) -> "Problem":
        """This problem, with the same cotangents, following given branches."""
        other = copy(self)
        other.pins, other.cotangents, other.flat_cotangents = pins, self.cotangents, self.flat_cotangents
        for name in ("interior", "gradient"):
            vars(other).pop(name, None)
        return other

    def second_order(self, wrt: Sequence[str]) -> "Problem":
        """The graph of the gradients of `wrt`, as a plain model of them and of the cotangents."""
        if tuple(wrt) not in self._second:
            graph = gradient_graph(self.model, wrt, self.of)
            seeds = {graph.cotangents[name]: value for name, value in self.cotangents.items()}
            variables = [*(name for name in wrt if name not in self.computed), *seeds]
            self._second[tuple(wrt)] = Problem(
                graph.model,
                self.inputs | seeds,
                variables,
                self.seed + 1,
                may_be_empty=self.may_be_empty,
                accepted=self.accepted,
            )
        return self._second[tuple(wrt)]

    def output_allowed(self) -> RuntimeValues:
        """The error allowed in each element of each output."""
        allowed = {}
        for name, output in self.outputs.items():
            limits = self.output_precision(name), self.trace.outputs[name].terms
            tables = {leaf: output_allowance(self.function, leaf, *limits) for leaf in leaves({name: output})}
            allowed[name] = rebuild(name, output, tables)
        return allowed

    def expected(self) -> Expected:
        """The expected values in full, for a runner that has no judge. This takes each element in turn."""
        tables = {name: self.gradient.expected(name) for name in self.function.point}
        gradients, allowed = (
            {
                name: rebuild(name, like, {x: table[part] for x, table in tables.items()})
                for name, like in self.variables.items()
            }
            for part in (0, 1)
        )
        return Expected(self.outputs, self.output_allowed(), gradients, allowed)
