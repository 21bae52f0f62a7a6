"""In lowered mode, finding the operator of the gradient graph that a backend lacks or gets wrong."""

import re
from collections.abc import Sequence

import onnx

from gradcheck.autodiff import gradient_graph
from gradcheck.backends import Engine
from gradcheck.check.answers import REFUSALS, Values, refusal
from gradcheck.check.dtypes import Types
from gradcheck.check.leaves import leaves
from gradcheck.check.pieces import UntypedError, as_typed, excerpt, exposing
from gradcheck.check.subject import Subject
from gradcheck.errors import InputError
from gradcheck.graph import required_inputs, used_names
from gradcheck.graph.editing import replace_nodes
from gradcheck.numeric import compare_outputs, is_float
from gradcheck.oracle import Evaluator
from gradcheck.result import Result

# Watching a run keeps every value of the graph, so it is for small ones only.
_MOST_ELEMENTS = 2**22


def blame_operator(
    subject: Subject, engine: Engine, model: onnx.ModelProto, wrt: Sequence[str], result: Result
) -> str | None:
    """A line that names the operator behind a failure, an error or a refusal, if one can be found."""
    if result.reason == "timeout" or subject.function.cost > _MOST_ELEMENTS:
        return None
    graph = gradient_graph(model, wrt, subject.of)
    feeds = {name: subject.inputs[name] for name in required_inputs(model)}
    feeds |= {graph.cotangents[name]: value for name, value in subject.cotangents.items()}
    try:
        if result.status == "fail":
            node, verb = _first_wrong(engine, graph.model, feeds), "computes a wrong"
        else:
            node = _first_refused(engine, graph.model, feeds, result)
            verb = "lacks this" if result.status == "unsupported" else "fails on this"
    except (*REFUSALS, InputError):
        return None
    if node is None:
        return None
    origin = "the forward model" if subject.computed.intersection(node.output) else "the gradient graph"
    return f"the backend {verb} {node.op_type} in {origin} (output {next(filter(None, node.output))!r})"


def _first_wrong(engine: Engine, model: onnx.ModelProto, feeds: Values) -> onnx.NodeProto | None:
    """The first node whose outputs on the backend do not follow from its inputs there."""
    nodes = [node for node in model.graph.node if node.op_type != "Constant"]
    seen = engine.run(exposing(model, (y for node in nodes for y in node.output if y)), feeds)
    sources = {name for node in nodes for name in used_names(node)} - seen.keys()
    values = as_typed(Evaluator(model).run(feeds, [*sources]), Types(model)) | seen
    for node in nodes:
        outputs = {name: seen[name] for name in node.output if name in seen}
        try:
            piece, _ = excerpt(model, [node], values, (), outputs)
        except UntypedError:
            continue
        if node.op_type != "Dropout" and _is_wrong(piece, values, outputs):
            return node
    return None


def _is_wrong(piece: onnx.ModelProto, values: Values, outputs: Values) -> bool:
    feeds = {name: values[name] for name in required_inputs(piece)}
    given = leaves(outputs)
    expected = leaves(Evaluator(piece).run(feeds))
    if given.keys() != expected.keys() or any(given[y].shape != expected[y].shape for y in given):
        return True
    if any((given[y] != expected[y]).any() for y in given if not is_float(given[y].dtype)):
        return True
    if not any(is_float(y.dtype) for y in given.values()):
        return False
    floats = [t.name for t in piece.graph.initializer if is_float(values[t.name].dtype)]
    subject = Subject(piece, feeds, floats[:1])
    return compare_outputs(subject.function, given, subject.precision) is not None


def _first_refused(
    engine: Engine, model: onnx.ModelProto, feeds: Values, result: Result
) -> onnx.NodeProto | None:
    """The node that the backend's message names, or else the last of the shortest prefix that fails."""
    nodes = list(model.graph.node)
    words = set(re.findall(r"\w+", result.message))
    named = [node for node in nodes if node.op_type in words]
    if result.status == "unsupported" and len({node.op_type for node in named}) == 1:
        return named[0]
    ends = [index + 1 for index, node in enumerate(nodes) if node.op_type != "Constant"]
    low, high = 0, len(ends) - 1
    while low < high:
        middle = (low + high) // 2
        try:
            prefix = _prefix(model, nodes[: ends[middle]])
            engine.run(prefix, {name: feeds[name] for name in required_inputs(prefix)})
            low = middle + 1
        except REFUSALS as error:
            if refusal(error).status != result.status:
                return None
            high = middle
    node = nodes[ends[low] - 1]
    # The search ends on the last node if every prefix runs, which says nothing against that node.
    if low == len(ends) - 1 and len(ends) > 1 and node.op_type not in words:
        return _if_refused_alone(engine, model, feeds, node)
    return node


def _if_refused_alone(
    engine: Engine, model: onnx.ModelProto, feeds: Values, node: onnx.NodeProto
) -> onnx.NodeProto | None:
    names = used_names(node)
    values = as_typed(Evaluator(model).run(feeds, [*names, *filter(None, node.output)]), Types(model))
    try:
        outputs = {name: values[name] for name in node.output if name}
        engine.run(*excerpt(model, [node], values, names[:1], outputs))
    except UntypedError:
        return None
    except REFUSALS:
        return node
    return None


def _prefix(model: onnx.ModelProto, nodes: list[onnx.NodeProto]) -> onnx.ModelProto:
    """The model of its first nodes, with the values that none of them reads as its outputs."""
    read = {name for node in nodes for name in used_names(node)}
    ends = [y for node in nodes if node.op_type != "Constant" for y in node.output if y and y not in read]
    prefix = onnx.ModelProto()
    prefix.CopyFrom(exposing(model, ends))
    graph = prefix.graph
    replace_nodes(graph, [node for node in nodes if node.op_type != "Constant" or node.output[0] in read])
    for infos, wanted in ((graph.output, set(ends)), (graph.input, read), (graph.initializer, read)):
        for index in reversed(range(len(infos))):
            if infos[index].name not in wanted:
                del infos[index]
    return prefix
