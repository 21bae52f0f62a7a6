"""In lowered mode, finding the operator of the gradient graph that a backend lacks or gets wrong."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

import onnx

from gradcheck.autodiff import gradient_graph
from gradcheck.backends import Engine
from gradcheck.check.answers import REFUSALS, weigh_outputs
from gradcheck.check.leaves import leaves
from gradcheck.check.pieces import UntypedError, blamed, excerpt_of, exposing, inside
from gradcheck.check.problem import Problem, Values
from gradcheck.errors import InputError, UnsupportedError
from gradcheck.graph import value_types
from gradcheck.graph.editing import replace_nodes
from gradcheck.numeric import is_float
from gradcheck.oracle import Call, Evaluator
from gradcheck.protos import (
    all_nodes,
    copy_of,
    discard,
    operator_of,
    output_names,
    required_inputs,
    subgraphs,
    used_names,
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
            graph = gradient_graph(model, wrt, problem.of)
            feeds = {name: problem.inputs[name] for name in required_inputs(model)}
            feeds |= {graph.cotangents[name]: value for name, value in problem.cotangents.items()}
            search = _Search(engine, graph.model, feeds, result)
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


def _words(result: Result) -> set[str]:
    return set(re.findall(r"\w+", result.message))


def _lacked(model: onnx.ModelProto, result: Result) -> list[onnx.NodeProto]:
    """The first node of the one operator that a refusal names, and the node whose subgraph holds it."""
    words = _words(result) if result.status == "unsupported" else set()
    named = [
        (it, node)
        for node in model.graph.node
        for it in (node, *(inner for graph in subgraphs(node) for inner in all_nodes(graph)))
        if it.op_type in words
    ]
    if len({it.op_type for it, _ in named}) != 1:
        return []
    it, node = named[0]
    return [it] if it is node else [it, node]


class _Search:
    """Each search gives a node, and then those whose subgraphs hold it."""

    def __init__(self, engine: Engine, model: onnx.ModelProto, feeds: Values, result: Result) -> None:
        self.engine, self.model, self.feeds, self.result = engine, model, feeds, result
        self.nodes = [node for node in model.graph.node if used_names(node)]

    @cached_property
    def calls(self) -> list[Call]:
        return (
            Evaluator(self.model, rounded=True)
            .trace(self.feeds, [], output_names(self.model), keep=True)
            .calls
        )

    def first_wrong(self) -> list[onnx.NodeProto]:
        """The first node whose outputs on the backend do not follow from its inputs there."""
        calls = [call for call in self.calls if call.inputs and not call.scope]
        outputs = {name: value for call in calls for name, value in call.outputs.items()}
        seen = self.engine.run(exposing(self.model, outputs, outputs), self.feeds)
        for call in calls:
            inputs = {name: seen.get(name, value) for name, value in call.inputs.items()}
            if self._is_wrong(replace(call, inputs=inputs), seen):
                return self._descend(call, self._is_wrong)
        return []

    def first_refused(self) -> list[onnx.NodeProto]:
        """The node that the backend's message names, or else the last of the shortest prefix that fails."""
        if lacked := _lacked(self.model, self.result):
            return lacked
        low, high = 0, len(self.nodes) - 1
        types = value_types(self.model) if low < high else {}
        while low < high:
            middle = (low + high) // 2
            try:
                prefix = _prefix(self.model, self.nodes[: middle + 1], types)
                self.engine.run(prefix, {name: self.feeds[name] for name in required_inputs(prefix)})
                low = middle + 1
            except REFUSALS as error:
                if isinstance(error, UnsupportedError) != (self.result.status == "unsupported"):
                    return []
                high = middle
        if not self.nodes:
            return []
        node = self.nodes[low]
        # The search ends on the last node if every prefix runs, which says nothing against that node.
        unproven = 0 < low == len(self.nodes) - 1 and node.op_type not in _words(self.result)
        if not unproven and not any(attribute.HasField("g") for attribute in node.attribute):
            return [node]
        call = next((it for it in self.calls if not it.scope and it.step.proto.output == node.output), None)
        if call is None or (unproven and not self._is_refused(call)):
            return [] if unproven else [node]
        return self._descend(call, self._is_refused)

    def _descend(self, call: Call, fails: Callable[[Call], bool]) -> list[onnx.NodeProto]:
        inner = next((it for it in call.children(self.calls) if it.inputs and fails(it)), None)
        return [*(self._descend(inner, fails) if inner else ()), call.step.proto]

    def _is_refused(self, call: Call) -> bool:
        try:
            self.engine.run(*excerpt_of(self.model, call, list(call.inputs)[:1]))
        except UntypedError:
            return False
        except REFUSALS:
            return True
        return False

    def _is_wrong(self, call: Call, seen: Values | None = None) -> bool:
        """Whether a node's outputs are wrong: those that were `seen`, or else those that it gives alone."""
        try:
            piece, feeds = excerpt_of(self.model, call, list(call.inputs)[:1])
            seen = self.engine.run(piece, feeds) if seen is None else seen
        except (*REFUSALS, UntypedError):
            return False
        floats = [
            name
            for name, x in call.inputs.items()
            if any(is_float(it.dtype) for it in leaves({name: x}).values())
        ]
        problem = Problem(piece, feeds, floats[:1])
        given, expected = leaves({y: seen.get(y) for y in call.outputs}), leaves(problem.evaluator.run(feeds))
        if call.is_open or not any(y in seen for y in call.outputs):
            return False
        if given.keys() != expected.keys() or any(given[y].shape != expected[y].shape for y in given):
            return True
        if any((given[y] != expected[y]).any() for y in given if not is_float(expected[y].dtype)):
            return True
        return any(is_float(y.dtype) for y in expected.values()) and bool(
            weigh_outputs(problem, seen).outputs
        )


def _prefix(
    model: onnx.ModelProto, nodes: list[onnx.NodeProto], types: Mapping[str, onnx.TypeProto]
) -> onnx.ModelProto:
    """The model of some nodes and their constants, with the values that none of them reads as its outputs."""
    read = {name for node in nodes for name in used_names(node)}
    ends = [y for node in nodes for y in node.output if y and y not in read]
    prefix, present = copy_of(model), set(output_names(model))
    graph = prefix.graph
    graph.output.extend(onnx.ValueInfoProto(name=y, type=types.get(y)) for y in ends if y not in present)
    constants = [node for node in graph.node if not used_names(node) and not read.isdisjoint(node.output)]
    replace_nodes(graph, constants + nodes)
    for infos, wanted in ((graph.output, set(ends)), (graph.input, read), (graph.initializer, read)):
        discard(infos, lambda info, wanted=wanted: info.name not in wanted)  # type: ignore[misc]
    return prefix
