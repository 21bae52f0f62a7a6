"""In lowered mode, finding the operator of the gradient graph that a backend lacks or gets wrong."""

import re
from collections.abc import Sequence
from dataclasses import replace

import onnx

from gradcheck.autodiff import gradient_graph
from gradcheck.backends import Engine
from gradcheck.check.answers import REFUSALS, weigh_outputs
from gradcheck.check.containers import leaves
from gradcheck.check.locate.search import calls_of, node_at_fault
from gradcheck.check.pieces import UntypedError, blamed, excerpt_of, exposing, inside
from gradcheck.check.problem import Problem, RuntimeValues
from gradcheck.errors import InputError, UnsupportedError
from gradcheck.numeric import is_float_dtype
from gradcheck.oracle import Call
from gradcheck.protos import (
    all_nodes,
    operator_of,
    required_inputs,
    subgraphs,
)
from gradcheck.result import Result

# Watching a run keeps every value of the graph, so it is for small ones only.
_MOST_ELEMENTS = 2**22
_VERBS = {"fail": "computes a wrong", "unsupported": "lacks this", "error": "fails on this"}


def blame_operator(
    result: Result, problem: Problem, engine: Engine, model: onnx.ModelProto, wrt: Sequence[str]
) -> Result:
    """The result, with the operator behind a failure, an error or a refusal added if one can be found."""
    if result.reason == "timeout" or problem.function.cost > _MOST_ELEMENTS:
        return result
    try:
        if not (nodes := _lacked(model, result)):
            search = _Search(engine, *lowered_run(problem, model, wrt), result)
            if result.reason == "forward":  # No node that comes after an output can have made it wrong.
                search.top = [call for call in search.top if not problem.computed.isdisjoint(call.outputs)]
            nodes = search.first_wrong() if result.status == "fail" else search.first_refused()
    except (*REFUSALS, InputError):
        return result
    if not nodes:
        return result
    node, *within = nodes
    emitted = problem.computed.isdisjoint(nodes[-1].output)
    line = f"the backend {_VERBS[result.status]} {operator_of(node)} in the "
    line += f"{'gradient graph' if emitted else 'forward model'} (output {next(filter(None, node.output))!r})"
    return blamed(result, node, line + inside(within), emitted=emitted)


def lowered_run(
    problem: Problem, model: onnx.ModelProto, wrt: Sequence[str]
) -> tuple[onnx.ModelProto, RuntimeValues]:
    """The graph that a backend runs for a pose of the problem, and its inputs."""
    graph = gradient_graph(model, wrt, problem.of)
    feeds = {name: problem.inputs[name] for name in required_inputs(model)}
    return graph.model, feeds | {graph.cotangents[name]: value for name, value in problem.cotangents.items()}


def _words(result: Result) -> set[str]:
    return set(re.findall(r"\w+", result.message))


def _lacked(model: onnx.ModelProto, result: Result) -> list[onnx.NodeProto]:
    """The first node of the one operator that a refusal names, and the node whose subgraph holds it."""
    words = _words(result) if result.status == "unsupported" else set()
    named = [
        (member, node)
        for node in model.graph.node
        for member in (node, *(inner for graph in subgraphs(node) for inner in all_nodes(graph)))
        if member.op_type in words
    ]
    if len({member.op_type for member, _ in named}) != 1:
        return []
    member, node = named[0]
    return [member] if member is node else [member, node]


class _Search:
    """Each search gives a node, and then those whose subgraphs hold it."""

    def __init__(self, engine: Engine, model: onnx.ModelProto, feeds: RuntimeValues, result: Result) -> None:
        self.engine, self.model, self.feeds, self.result = engine, model, feeds, result
        self.calls = calls_of(model, feeds)
        self.top = [call for call in self.calls if not call.scope]

    def first_wrong(self) -> list[onnx.NodeProto]:
        """The first node whose outputs on the backend do not follow from its inputs there."""
        outputs = {name: value for call in self.top for name, value in call.outputs.items()}
        seen = self.engine.run(exposing(self.model, outputs, outputs), self.feeds)

        def is_wrong_in_place(call: Call) -> bool:
            inputs = {name: seen.get(name, value) for name, value in call.inputs.items()}
            return self._is_wrong(replace(call, inputs=inputs), seen)

        return [
            call.step.proto for call in node_at_fault(self.top, self.calls, is_wrong_in_place, self._is_wrong)
        ]

    def first_refused(self) -> list[onnx.NodeProto]:
        """The node that the backend's message names, or else the first that it refuses alone."""
        if lacked := _lacked(self.model, self.result):
            return lacked
        words, distinct = _words(self.result), dict[object, Call]()
        for call in sorted(self.top, key=lambda call: call.step.proto.op_type not in words):
            distinct.setdefault(_form(call), call)
        return [call.step.proto for call in node_at_fault(distinct.values(), self.calls, self._is_refused)]

    def _is_refused(self, call: Call) -> bool:
        try:
            self.engine.run(*excerpt_of(self.model, call, list(call.inputs)[:1]))
        except UntypedError:
            return False
        except REFUSALS as error:
            return isinstance(error, UnsupportedError) == (self.result.status == "unsupported")
        return False

    def _is_wrong(self, call: Call, seen: RuntimeValues | None = None) -> bool:
        """Whether a node's outputs are wrong: those that were `seen`, or else those that it gives alone."""
        try:
            piece, feeds = excerpt_of(self.model, call, list(call.inputs)[:1])
            seen = self.engine.run(piece, feeds) if seen is None else seen
        except (*REFUSALS, UntypedError):
            return False
        floats = [
            name
            for name, x in call.inputs.items()
            if any(is_float_dtype(leaf.dtype) for leaf in leaves({name: x}).values())
        ]
        problem = Problem(piece, feeds, floats[:1])
        given, expected = leaves({y: seen.get(y) for y in call.outputs}), leaves(problem.evaluator.run(feeds))
        if call.is_open or not any(y in seen for y in call.outputs):
            return False
        if given.keys() != expected.keys() or any(given[y].shape != expected[y].shape for y in given):
            return True
        if any((given[y] != expected[y]).any() for y in given if not is_float_dtype(expected[y].dtype)):
            return True
        return any(is_float_dtype(y.dtype) for y in expected.values()) and bool(
            weigh_outputs(problem, seen).outputs
        )


def _form(call: Call) -> object:
    """What a backend's refusal of a node may depend on. One node of each form is enough to ask."""
    node, tensors = call.step.proto, leaves(call.inputs).values()
    kinds = tuple((x.dtype, x.ndim, not x.size) for x in tensors)
    return node.op_type, kinds, tuple(attribute.SerializeToString() for attribute in node.attribute)
