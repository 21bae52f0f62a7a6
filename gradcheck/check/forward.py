"""Asking an engine in forward mode.

The cotangents times the outputs' tangents are a claim about one slope, so the judge of gradients serves.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx
from onnx import helper, numpy_helper

from gradcheck.backends import Engine
from gradcheck.check.evidence import Evidence, Malformed, wrong_form
from gradcheck.check.leaves import leaves, rebuild
from gradcheck.check.problem import Problem, Values
from gradcheck.errors import UnsupportedError
from gradcheck.graph.editing import replace_nodes
from gradcheck.numeric import Array, State, signed_uniform
from gradcheck.numeric.probes import step_scales
from gradcheck.oracle import Value
from gradcheck.protos import all_nodes, copy_of, declaration, namer, opsets_of, required_inputs

# Each tangent takes a call. A tensor up to this size gets one for each element, and a larger one so many.
MOST_SINGLE, GROUPS = 128, 8
# The tangents of single elements. They divide exactly, and show an engine that ignores a size or a sign.
_SINGLE_WEIGHTS = (-2.0, -0.5, 0.5, 2.0)
# From here on Add, Sub and Mul broadcast.
_BROADCASTING_OPSET = 7

_REDRAWN = "the backend draws other random numbers in each call, and forward mode needs several calls"


def seeds(weights: Array, count: int) -> Iterator[Array]:
    """Flat tangents, each of which has every `count`th of the weights."""
    group_of = np.arange(weights.size) % max(count, 1)
    return (np.where(group_of == group, weights, 0).astype(weights.dtype) for group in range(count))


def steps_of(name: str) -> str:
    """The variable that says how far each group of a large one has moved along its weights, plus 1."""
    return f"the steps of {name}"


def with_grouped(evidence: Evidence, sizes: Mapping[str, int]) -> Evidence:
    """With the elements of large variables counted apart: a group's slope is no evidence on any one."""
    return evidence.leaving_out(sizes, State.GROUPED) if evidence.gradients.counts else evidence


class Pushforward:
    """An engine's `jvp` as the `vjp` of `problem` by `wrt`, where large variables give way to their steps."""

    def __init__(self, problem: Problem, engine: Engine, model: onnx.ModelProto, wrt: Sequence[str]) -> None:
        if inner := [name for name in wrt if name in problem.computed]:
            raise UnsupportedError(
                f"only inputs and initializers take a tangent, and {inner[0]!r} is computed"
            )
        self._engine, self._malformed, self._redraws = engine, list[Malformed](), False
        self._variables = {name: problem.variables[name] for name in wrt}
        self._zeros = {
            leaf: np.zeros(x.shape, problem.types[name] or x.dtype)
            for name, value in self._variables.items()
            for leaf, x in leaves({name: value}).items()
        }
        can_step = opsets_of(problem.model).get("", 0) >= _BROADCASTING_OPSET
        self._large = [x for x in wrt if can_step and x in self._zeros and self._zeros[x].size > MOST_SINGLE]
        rng = np.random.default_rng([problem.seed, 0, 2])
        self._weights = {name: self._draw(problem, name, rng) for name in self._zeros}
        self.wrt = [steps_of(name) if name in self._large else name for name in wrt]
        self.problem = self._restated(problem, self._usable_cotangents(problem, model))

    def vjp(
        self,
        model: onnx.ModelProto,
        inputs: Mapping[str, Value],
        cotangents: Mapping[str, Value],
        wrt: Sequence[str],
    ) -> tuple[Values, Values]:
        """A call for each element or group."""
        outputs, claims, weighing = None, {}, leaves(cotangents)
        for name, weights in self._weights.items():
            slopes = []
            for seed in seeds(weights, GROUPS if name in self._large else weights.size):
                again, moved = self._engine.jvp(model, inputs, self._tangents({name: seed}))
                outputs = outputs or again
                self._redraws |= bool(self.problem.open_steps) and not _equal(outputs, again)
                if not self._is_well_formed(moved):
                    return outputs, {}
                slopes.append(weighed(leaves(moved), weighing))
            zeros = self._zeros[name]
            with np.errstate(all="ignore"):
                if name in self._large:
                    claims[steps_of(name)] = np.array(slopes).astype(zeros.dtype)
                else:
                    claims[name] = (slopes / weights.astype(float)).astype(zeros.dtype).reshape(zeros.shape)
        if outputs is None:  # Every variable is empty.
            outputs, moved = self._engine.jvp(model, inputs, self._tangents({}))
            if not self._is_well_formed(moved):
                return outputs, {}
        return outputs, {name: rebuild(name, self.problem.variables[name], claims) for name in wrt}

    def completed(self, evidence: Evidence) -> Evidence:
        """The evidence on `vjp`, with what only the calls behind it have shown."""
        if self._redraws:
            return Evidence(invalid=_REDRAWN)
        if self._malformed and evidence.malformed and evidence.malformed.role == "gradient":
            return replace(evidence, malformed=self._malformed[-1])
        return with_grouped(evidence, {x: self._zeros[x].size for x in self._large})

    def probe(self, name: str | None = None, index: tuple[int, ...] = ()) -> tuple[Values, float]:
        """The tangents behind one claim, or all at once, and the size that the claim is divided by."""
        for large in self._large:
            if name == steps_of(large):
                return self._tangents({large: list(seeds(self._weights[large], GROUPS))[index[0]]}), 1.0
        if name not in self._weights:
            return self._tangents(self._weights), 1.0
        seed = np.zeros_like(self._zeros[name])
        seed[index] = self._weights[name].reshape(seed.shape)[index]
        return self._tangents({name: seed}), float(seed[index])

    def _draw(self, problem: Problem, name: str, rng: np.random.Generator) -> Array:
        zeros = self._zeros[name]
        if name not in self._large:
            return rng.choice(_SINGLE_WEIGHTS, zeros.size).astype(zeros.dtype)
        sizes = np.nan_to_num(step_scales(problem.function, name, slice(None)), posinf=0)
        return (sizes * signed_uniform(rng, zeros.size)).astype(zeros.dtype)

    def _tangents(self, moving: Mapping[str, Array]) -> Values:
        tensors = {x: moving[x].reshape(it.shape) if x in moving else it for x, it in self._zeros.items()}
        return {name: rebuild(name, like, tensors) for name, like in self._variables.items()}

    def _is_well_formed(self, moved: Values) -> bool:
        given = leaves(moved)
        for name, cotangent in self.problem.cotangents.items():
            for leaf, like in leaves({name: cotangent}).items():
                if found := wrong_form("tangent", leaf, like, given.get(leaf), self.problem.types[name]):
                    self._malformed.append(found)
                    return False
        return True

    def _usable_cotangents(self, problem: Problem, model: onnx.ModelProto) -> Values:
        """Behind an infinite slope even a tangent of zero gives NaN. Such outputs get no weight."""
        marks = (
            it
            for event in problem.trace.events.values()
            for it in (event.singular, *event.discarded.values())
        )
        if not any(it is not None and it.any() for it in marks):
            return problem.cotangents
        feeds = {name: problem.inputs[name] for name in required_inputs(model)}
        moved = leaves(self._engine.jvp(model, feeds, self._tangents({}))[1])
        weighing = leaves(problem.cotangents)
        lost = {
            y: ~np.isfinite(moved[y])
            for y, it in weighing.items()
            if not wrong_form("tangent", y, it, moved.get(y))
        }
        if not any(map(np.any, lost.values())):
            return problem.cotangents
        kept = {y: np.where(lost.get(y, False), 0, it).astype(it.dtype) for y, it in weighing.items()}
        return {name: rebuild(name, like, kept) for name, like in problem.cotangents.items()}

    def _restated(self, problem: Problem, cotangents: Values) -> Problem:
        if not self._large and cotangents is problem.cotangents:
            return problem
        model, inputs = copy_of(problem.model), dict(problem.inputs)
        for name in self._large:
            inputs[steps_of(name)] = np.ones(GROUPS, self._zeros[name].dtype)
            _step_along(model.graph, name, self._weights[name].reshape(self._zeros[name].shape))
        return Problem(
            model, inputs, self.wrt, problem.seed, cotangents=cotangents, may_be_empty=problem.may_be_empty
        )


def _step_along(graph: onnx.GraphProto, name: str, weights: Array) -> None:
    """Make the nodes read `name + (steps - 1)[group] * weights`, with the steps as a new input."""
    fresh = namer(graph)
    constants = {
        "one": np.ones((), weights.dtype),
        "group": (np.arange(weights.size, dtype=np.int64) % GROUPS).reshape(weights.shape),
        "weights": weights,
    }
    one, group, along, steps, spread, shift, moved = (
        fresh(f"{name}_{it}") for it in (*constants, "steps", "spread", "shift", "moved")
    )
    for node in all_nodes(graph):
        node.input[:] = [moved if it == name else it for it in node.input]
    graph.input.append(declaration(steps_of(name), np.ones(GROUPS, weights.dtype)))
    graph.initializer.extend(map(numpy_helper.from_array, constants.values(), (one, group, along)))
    first = [
        helper.make_node("Sub", [steps_of(name), one], [steps]),
        helper.make_node("Gather", [steps, group], [spread]),
        helper.make_node("Mul", [spread, along], [shift]),
        helper.make_node("Add", [name, shift], [moved]),
    ]
    replace_nodes(graph, [*first, *graph.node])


def weighed(moved: Mapping[str, Array], cotangents: Mapping[str, Array]) -> float:
    """The slope that the outputs' tangents claim. A cotangent of zero hides even a NaN."""
    with np.errstate(all="ignore"):
        terms = (np.where(g == 0, 0, g.astype(float) * moved[y].astype(float)) for y, g in cotangents.items())
        return float(sum(map(np.sum, terms)))


def _equal(one: Values, other: Values) -> bool:
    return [it.tobytes() for it in leaves(one).values()] == [it.tobytes() for it in leaves(other).values()]
