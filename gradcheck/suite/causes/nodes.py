"""Smaller graphs to try in place of a failing one."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np
import onnx

from gradcheck.autodiff import gradient_graph
from gradcheck.catalog.values import numpy_type
from gradcheck.check.pieces import UntypedError, excerpt_of
from gradcheck.check.problem import Values
from gradcheck.errors import InputError, UnsupportedError
from gradcheck.graph.editing import extract
from gradcheck.numeric import is_float
from gradcheck.oracle import Call, Evaluator
from gradcheck.protos import (
    all_graphs,
    all_nodes,
    namer,
    operator_of,
    output_names,
    required_inputs,
    used_names,
)
from gradcheck.result import Blame
from gradcheck.suite.causes.question import Question, edited, without_outputs

_UNUSABLE = (InputError, UnsupportedError, UntypedError)


def second_order(question: Question) -> Question:
    """The gradient graph as a forward model, which is what a check of the second order differentiates."""
    assert question.check is not None
    second = question.check.problem.second_order(question.wrt)
    return question.about(second.model, second.inputs, tuple(second.wrt))


def emitted_nodes(question: Question, blame: Blame) -> Iterator[Question]:
    """The blamed node of the whole graph that a backend ran in lowered mode, asked only for its outputs."""
    assert question.check is not None
    problem, posed = question.check.problem, question.check.model(question.pose)
    with suppress(*_UNUSABLE):
        graph = gradient_graph(posed, question.wrt, problem.of)
        feeds = {name: problem.inputs[name] for name in required_inputs(posed)}
        feeds |= {graph.cotangents[name]: value for name, value in problem.cotangents.items()}
        calls = [it for it in _calls(graph.model, feeds, []) if operator_of(it.step.proto) == blame.operator]
        fixed = _fixed_names(graph.model) - question.stored
        for call in [it for it in calls if blame.output in it.outputs] or calls:
            fed = [name for name in call.inputs if name not in fixed]
            for names in dict.fromkeys([tuple(fed), tuple(call.inputs)[:1]]):
                yield from _alone(question, graph.model, call, names, ()) if names else ()


def single_nodes(question: Question, blame: Blame | None) -> Iterator[Question]:
    """Each node that a gradient flows through, at its real inputs: the blamed one, then the innermost."""
    assert question.check is not None
    problem = question.check.problem
    with suppress(*_UNUSABLE):
        calls = [it for it in _calls(problem.model, problem.inputs, problem.wrt) if it.varying and it.flowing]
        calls.sort(key=lambda it: (not (blame and blame.output in it.outputs), -it.scope.count("/")))
        fixed = _fixed_names(problem.model)
        for call in calls:
            if call.scope or len(question.nodes) > 1:
                fed = tuple(name for name in call.inputs if name not in fixed or name in call.varying)
                yield from _alone(question, problem.model, call, fed, tuple(call.varying))


def fewer_nodes(question: Question) -> Iterator[Question]:
    """The graph without one output, or without one node at either of its ends."""
    assert question.check is not None
    problem, outputs = question.check.problem, output_names(question.model)
    for name in outputs if len(outputs) > 1 else ():
        yield _pruned(without_outputs(question, {name}), {})
    computed = [name for node in question.nodes for name in node.output if name]
    try:
        values = Evaluator(problem.model, rounded=True).run(problem.inputs, computed)
    except _UNUSABLE:
        return
    for node in question.nodes:
        made = {name: values[name] for name in node.output if name}
        if not made.keys().isdisjoint(outputs):
            shorter = without_outputs(question, set(made))
            for name in dict.fromkeys(used_names(node)):
                if name in computed and name not in outputs:
                    shorter.model.graph.output.add(name=name)
            yield _pruned(shorter, {})
        elif all(isinstance(value, np.ndarray) for value in made.values()):
            yield _pruned(question, made)


def with_bystander(question: Question) -> Question:
    """With one more node beside the others, and only its gradient asked for."""
    copy, _ = edited(question)
    graph = copy.model.graph
    x, y = map(namer(graph), ("bystander", "bystander_negated"))
    graph.node.append(onnx.helper.make_node("Neg", [x], [y]))
    graph.output.add(name=y)
    return replace(copy, values={**copy.values, x: np.ones(1, numpy_type(copy.dtype))}, wrt=(x,))


def _pruned(question: Question, cut: Values) -> Question:
    """Only the nodes that the outputs need, given the values in `cut`."""
    outputs = {output.name: output.type for output in question.model.graph.output}
    model = extract(question.model, outputs, dict.fromkeys(cut, onnx.TypeProto()))
    del model.graph.input[:]
    arrays = {name: np.asarray(value) for name, value in cut.items()}
    floats = [name for name, value in arrays.items() if is_float(value.dtype)]
    return replace(
        question,
        model=model,
        values={**question.values, **arrays},
        wrt=tuple(dict.fromkeys((*question.wrt, *floats))),
        constants=question.constants | (arrays.keys() - set(floats)),
    ).tidied()


def _calls(model: onnx.ModelProto, feeds: Values, wrt: list[str]) -> list[Call]:
    trace = Evaluator(model, rounded=True).trace(feeds, wrt, output_names(model), keep=True)
    return [call for call in trace.calls if call.inputs]


def _fixed_names(model: onnx.ModelProto) -> set[str]:
    """The values that a backend knows when it loads the model."""
    stored = {tensor.name for graph in all_graphs(model.graph) for tensor in graph.initializer}
    return stored.union(*(node.output for node in all_nodes(model.graph) if node.op_type == "Constant"))


def _alone(
    question: Question, model: onnx.ModelProto, call: Call, fed: tuple[str, ...], wrt: tuple[str, ...]
) -> Iterator[Question]:
    """Nothing if the node reads a sequence, which a case cannot hold."""
    if all(isinstance(value, np.ndarray) for value in call.inputs.values()):
        with suppress(UntypedError):
            piece, feeds = excerpt_of(model, call, fed)
            if not any(node.domain for node in all_nodes(piece.graph)):
                del piece.functions[:]
            integers = (
                y for y, it in call.outputs.items() if not is_float(getattr(it, "dtype", np.dtype(float)))
            )
            alone = question.about(piece, feeds, wrt)
            yield replace(alone, casts=frozenset(() if wrt else integers))
