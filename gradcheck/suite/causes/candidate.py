"""A failing case as the reducer holds it: a value that can be edited and run again."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import onnx
from onnx import helper, numpy_helper

from gradcheck.backends import Engine
from gradcheck.backends.signatures import input_names, is_setting
from gradcheck.catalog import BEYOND, STATIC, Array, Case, TensorSpec, TrainingCase, case_id, instantiate
from gradcheck.check import (
    REFUSALS,
    Evidence,
    Expected,
    GraphTest,
    ModelSubject,
    Problem,
    decide,
    examine,
    leaves,
    open_shape,
    weigh_outputs,
)
from gradcheck.check.training import TrainingCheck
from gradcheck.numeric import is_float_dtype, signed_uniform
from gradcheck.protos import (
    FREE_INITIALIZERS_IR,
    GradientGraph,
    copy_of,
    discard,
    find_schema,
    namer,
    opsets_of,
    output_names,
    required_inputs,
    used_names,
)
from gradcheck.result import Result
from gradcheck.suite.causes.requirements import Requirement
from gradcheck.suite.checks import CaseCheck

_STEP = 1e-7
"""Over this, a slope moves an output far more, and curvature far less, than its power 1.5."""

STAND_IN = "any operator"
"""The `doc_string` of a plain node that has taken the place of another."""


@dataclass(frozen=True, eq=False)
class Candidate:
    """A model in one pose, at given values. Without `wrt` it asks only for the outputs."""

    origin: Case
    dtype: str
    seed: int
    model: onnx.ModelProto
    """Its nodes and the names of its outputs. Inputs, initializers and shapes follow from `values`."""
    values: Mapping[str, Array]
    wrt: tuple[str, ...]
    constants: frozenset[str] = frozenset()
    stored: frozenset[str] = frozenset()
    """The inputs that are posed as initializers."""
    symbolic: bool = False
    hidden: Mapping[str, tuple[int | str, ...] | bool | None] = field(default_factory=dict)
    """What each input says of its sizes in the symbolic pose."""
    casts: frozenset[str] = frozenset()
    """The outputs that are no floats, and are cast to be compared."""
    redrawn: bool = False
    """Whether inputs are drawn where the origin draws them, as a second run needs."""
    order: int = 1
    """2 asks for the engine's own second derivative."""
    optional: frozenset[str] = frozenset()
    """The inputs whose gradients an engine need not have."""

    @classmethod
    def of(cls, case: Case, dtype: str, pose: str, seed: int, *, native: bool) -> "Candidate":
        drawn = instantiate(case, dtype, seed)
        return cls(
            case,
            dtype,
            seed,
            drawn.model,
            {},
            (),
            symbolic=pose == "symbolic",
            hidden={name: tensor.symbolic for name, tensor in case.inputs.items()},
            stored=frozenset(case.weights if pose == "weights" else ()),
            optional=frozenset(case.optional(pose)),
        ).about(drawn.model, drawn.inputs, case.scored(pose, native))

    @classmethod
    def of_training(cls, case: TrainingCase, dtype: str, seed: int) -> "Candidate":
        """The gradient of the loss in the first step."""
        problem = TrainingCheck(*case.instantiate(dtype, seed), seed).first_loss()
        origin = Case(case.op, case.name, {}, (), opset=case.opset)
        return cls(origin, dtype, seed, problem.model, {}, ()).about(
            problem.model, problem.inputs, tuple(problem.wrt)
        )

    def about(self, model: onnx.ModelProto, feeds: Mapping[str, Array], wrt: tuple[str, ...]) -> "Candidate":
        """Another model, in this pose."""
        initial = {
            tensor.name: numpy_helper.to_array(tensor)
            for tensor in model.graph.initializer
            if tensor.name not in feeds
        }
        bare = copy_of(model)
        bare.ir_version = max(bare.ir_version, FREE_INITIALIZERS_IR)
        del bare.graph.input[:], bare.graph.initializer[:], bare.graph.value_info[:]
        for output in bare.graph.output:
            if output.type.HasField("tensor_type"):
                output.ClearField("type")
        return replace(
            self,
            model=bare,
            values={name: np.asarray(value) for name, value in {**feeds, **initial}.items()},
            wrt=wrt,
            constants=frozenset(initial.keys() - set(wrt)),
            stored=self.stored | (initial.keys() & set(wrt)),
        ).tidied()

    def tidied(self) -> "Candidate":
        """Without the values that nothing reads."""
        nodes = self.model.graph.node
        read = {name for node in nodes for name in used_names(node)}.union(output_names(self.model))
        known = read.intersection(self.values).union(*(node.output for node in nodes))
        return replace(
            self,
            values={name: value for name, value in self.values.items() if name in read},
            wrt=tuple(name for name in self.wrt if name in known),
            constants=self.constants & read,
            stored=self.stored & read,
        )

    @property
    def nodes(self) -> list[onnx.NodeProto]:
        return list(self.model.graph.node)

    @property
    def subjects(self) -> dict[int, onnx.NodeProto]:
        """The nodes whose operators matter, by position. Beside others, an Identity only repeats a value."""
        nodes = dict(enumerate(self.nodes))
        idle = ("Constant", "Identity") if len(nodes) > 1 else ()
        return {
            at: node for at, node in nodes.items() if node.op_type not in idle and node.doc_string != STAND_IN
        }

    @property
    def floats(self) -> dict[str, Array]:
        """The inputs that hold data."""
        settings = self.settings
        return {
            x: value for x, value in self.inputs.items() if is_float_dtype(value.dtype) and x not in settings
        }

    @property
    def settings(self) -> dict[str, str]:
        """The values that say how a node computes, such as axes, each with its name in the specification."""
        return {
            name: input_names(node.op_type)[position]
            for node in self.nodes
            for position, name in enumerate(node.input)
            if name in self.values and not node.domain and is_setting(node.op_type, position)
        }

    def formal_name(self, name: str) -> str:
        """What the specification of the first operator that reads a value calls it."""
        for node in self.subjects.values():
            schema = find_schema(node.op_type, self.opset, node.domain)
            if schema and name in node.input[: len(schema.inputs)]:
                formal = schema.inputs[list(node.input).index(name)]
                return name if formal.option == formal.option.Variadic else formal.name
        return name

    @property
    def opset(self) -> int:
        return opsets_of(self.model).get("", self.origin.opset)

    @property
    def inputs(self) -> dict[str, Array]:
        return {name: value for name, value in self.values.items() if name not in self.constants}

    @property
    def pose(self) -> str:
        if self.symbolic or self.stored:
            return "symbolic" if self.symbolic else "weights"
        return BEYOND if self.optional.intersection(self.wrt, self.values) else STATIC

    @property
    def id(self) -> str:
        return case_id(self.case, self.dtype, self.pose)

    @cached_property
    def case(self) -> Case:
        """It keeps its origin's name, and so its seed."""
        model = copy_of(self.model)
        fresh = namer(model.graph)
        for output in (info for info in model.graph.output if info.name in self.casts):
            cast = helper.make_node("Cast", [output.name], [fresh("as_float")], to=onnx.TensorProto.FLOAT)
            model.graph.node.append(cast)
            output.name = cast.output[0]
        return Case(
            op=self.origin.op,
            name=self.origin.name,
            inputs={name: self._tensor(name) for name in self.inputs},
            constants={name: self._tensor(name) for name in self.values if name in self.constants},
            wrt=self.wrt,
            model=model.SerializeToString(),
            opset=self.opset,
            dtypes=(self.dtype,),
            pose_kinds=() if self.pose == STATIC else (self.pose,),
            stored=tuple(name for name in self.inputs if name in self.stored),
            tags=self.origin.tags & {"kink"} | ({"second-order"} if self.order > 1 else set()),
            imports=self.origin.imports,
        )

    @cached_property
    def check(self) -> "CaseCheck | ForwardCheck | None":
        """None unless ONNX's checker, its strict inference and the oracle all accept the candidate."""
        if self.symbolic and self._has_a_label_of_two_sizes():
            return None
        try:
            check = (CaseCheck if self.wrt else ForwardCheck)(self.case, self.dtype, self.seed)
            check.model(self.pose)
            check.problem.outputs  # noqa: B018 - it runs the oracle
        except Exception:  # An edit may make any nonsense of a model.
            return None
        return check

    @property
    def is_finite(self) -> bool:
        """Whether it is valid, and its outputs are numbers."""
        outputs = leaves(self.check.problem.outputs).values() if self.check else ()
        return self.check is not None and all(np.isfinite(y).all() for y in outputs)

    @cached_property
    def is_trivial(self) -> bool:
        """Whether its gradient is zero, or it only moves its input's elements. A pass then says little."""
        assert self.check is not None
        function, inputs = self.check.problem.function, list(self.floats.values())
        outputs = list(function.outputs.values())
        if len(inputs) == len(outputs) == 1 and np.array_equal(
            np.sort(outputs[0], None), np.sort(inputs[0], None)
        ):
            return True
        rng = np.random.default_rng(0)
        moved = {name: (x + _STEP * signed_uniform(rng, x.size))[None] for name, x in function.flat.items()}
        pairs = zip(outputs, function.evaluate(function.batch(moved)), strict=True)
        return bool(self.wrt) and all(np.allclose(y, near[0], 0, _STEP**1.5) for y, near in pairs)

    def ask(self, engine: Engine, *, in_full: bool = False) -> Result:
        """`in_full` asks as the suite does: with the search for the node at fault, and with a second run."""
        check = self.check
        assert check is not None
        if in_full or isinstance(check, ForwardCheck):
            return check.examine(self.pose, engine)
        model, optional = check.model(self.pose), self.case.optional(self.pose)
        return examine(
            ModelSubject(check.problem, engine, model, locate=False, optional=optional), self.order
        )

    def _has_a_label_of_two_sizes(self) -> bool:
        sizes: dict[str, int] = {}
        for name, value in self.inputs.items():
            if isinstance(labels := self._tensor(name).symbolic, tuple):
                for label, size in zip(labels, value.shape, strict=True):
                    if isinstance(label, str) and sizes.setdefault(label, size) != size:
                        return True
        return False

    def _tensor(self, name: str) -> TensorSpec:
        value, hidden = self.values[name], self.hidden.get(name)
        fits = not isinstance(hidden, tuple) or len(hidden) == value.ndim
        kind = None if value.dtype.name == self.dtype else value.dtype.name
        tensor = self.origin.inputs.get(name)
        if not (self.redrawn and tensor and tensor.is_drawn):
            tensor = TensorSpec(type=kind, values=value)
        return replace(
            tensor,
            shape=value.shape,
            symbolic=hidden if fits and self.symbolic else None,
            beyond_spec=self.pose == BEYOND and name in self.optional,
        )


@dataclass(frozen=True)
class Edit:
    """Something that holds for a candidate, and the same candidate without it."""

    requirement: Requirement
    candidates: Callable[[], Iterable[Candidate]]
    """The first valid one counts."""
    refit: bool = False
    """Whether shapes may have to change with it."""


def edited(candidate: Candidate, index: int = -1) -> tuple[Candidate, onnx.NodeProto]:
    """A copy whose model may be changed in place, and one of its nodes."""
    model = copy_of(candidate.model)
    return replace(candidate, model=model), model.graph.node[index]


def without_outputs(candidate: Candidate, names: set[str]) -> Candidate:
    copy, _ = edited(candidate)
    discard(copy.model.graph.output, lambda output: output.name in names)
    return copy


class ForwardCheck:
    """A case's outputs alone, for a node that a backend gets wrong whatever is differentiated."""

    def __init__(self, case: Case, dtype: str, seed: int) -> None:
        self.drawn = drawn = instantiate(case, dtype, seed)
        floats = [name for name, value in drawn.inputs.items() if is_float_dtype(value.dtype)]
        self.problem = Problem(drawn.model, drawn.inputs, floats[:1], drawn.seed, may_be_empty=True)

    def examine(self, pose: str, engine: Engine) -> Result:
        model = self.model(pose)
        try:
            outputs = engine.run(model, {name: self.problem.inputs[name] for name in required_inputs(model)})
        except REFUSALS as error:
            evidence = Evidence(refusal=error)
        else:
            evidence = replace(weigh_outputs(self.problem, outputs), may_be_empty=True)
        return decide((evidence.malformed and open_shape(self.problem)) or evidence)

    def model(self, pose: str) -> onnx.ModelProto:
        return self.drawn.posed(pose)

    def graph_test(self, pose: str, order: int, mode: str) -> GraphTest:
        problem, model = self.problem, self.model(pose)
        inputs = {name: problem.inputs[name] for name in required_inputs(model)}
        answers = Expected(problem.outputs, problem.output_allowed(), {}, {})
        precision = max(map(problem.output_precision, problem.of))
        return GraphTest(GradientGraph(model, {}, {}), inputs, lambda: answers, precision)
