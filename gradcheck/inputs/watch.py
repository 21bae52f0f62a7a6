"""Running a model on the oracle while seeing the inputs of each node, in subgraphs and functions too."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import onnx
from onnx import helper, numpy_helper

from gradcheck.graph import without_weights
from gradcheck.graph.upgrade import inline_functions
from gradcheck.inputs.roles import CARRIERS, ROLES
from gradcheck.oracle import Evaluator, Value, forward
from gradcheck.protos import find_schema, opsets_of, output_names, required_inputs, subgraphs, used_names

Watcher = Callable[[int, Sequence[Value]], None]
_watcher: ContextVar[Watcher] = ContextVar("watcher")


@forward("Watch", __name__)
def _watch(*arguments: Value, index: int) -> tuple[Value, ...]:
    _watcher.get()(index, arguments)
    return arguments


class Reader(NamedTuple):
    node: onnx.NodeProto
    formals: list[str]  # the schema's name for each input
    attributes: dict[str, Any]
    roles: list[tuple[str, int, str]]  # a role, its position, and an input of the model that ends up there


class WatchedModel:
    def __init__(self, model: onnx.ModelProto) -> None:
        light = inline_functions(without_weights(model))
        self.readers: list[Reader] = []
        self._carried = defaultdict(list, {name: [name] for name in required_inputs(model)})
        self._add_watches(light.graph, opsets_of(light))
        read = {name for node in light.graph.node for name in used_names(node)}
        self._outputs = output_names(model)  # A backend may also run the nodes that these do not need.
        self._ends = [name for node in light.graph.node for name in node.output if name and name not in read]
        self._evaluator, fed = Evaluator(light), set(required_inputs(light))
        self._weights = {t.name: numpy_helper.to_array(t) for t in model.graph.initializer if t.name in fed}

    def run(self, feeds: Mapping[str, Value], watcher: Watcher) -> dict[str, Value]:
        """The outputs. Before each node, `watcher` gets its index among the readers, and its inputs."""
        token = _watcher.set(watcher)
        try:
            values = self._evaluator.run({**self._weights, **feeds}, self._outputs + self._ends)
        finally:
            _watcher.reset(token)
        return {name: values[name] for name in self._outputs}

    def _add_watches(self, graph: onnx.GraphProto, opsets: Mapping[str, int]) -> None:
        for node in [node for node in graph.node if any(node.input) and node.output]:
            inputs, index = list(node.input), len(self.readers)
            schema = find_schema(node.op_type, opsets.get(node.domain, 1), node.domain)
            formals = [formal.name for formal in schema.inputs] if schema else []
            defaults = [it.default_value for it in schema.attributes.values()] if schema else []
            attributes = {
                a.name: helper.get_attribute_value(a) for a in (*defaults, *node.attribute) if a.type
            }
            roles = [
                (role, position, source)
                for position, formal in enumerate(formals[: len(inputs)])
                for role in ROLES.keys() & {formal, f"{node.op_type}.{formal}"}
                for source in self._carried[inputs[position]]
            ]
            self.readers.append(Reader(node, formals, attributes, roles))
            passed = inputs if node.op_type == "Concat" else inputs[:1] if node.op_type in CARRIERS else []
            self._carried[node.output[0]] = sorted({it for name in passed for it in self._carried[name]})
            for body in subgraphs(node):
                self._carried |= {
                    it.name: self._carried[x] for it, x in zip(body.input, inputs, strict=False)
                }
                self._add_watches(body, opsets)
            node.input[:] = [name and f"{__name__}/{index}/{name}" for name in inputs]
            graph.node.append(helper.make_node("Watch", inputs, node.input, domain=__name__, index=index))
