"""Getting down to the nodes that fail together, and naming the shape of their graph."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np
import onnx

from gradcheck.catalog import numpy_type
from gradcheck.check import RuntimeValues, UntypedError, calls_of, excerpt_of, lowered_run, node_at_fault
from gradcheck.errors import InputError, UnsupportedError
from gradcheck.graph import extract
from gradcheck.numeric import is_float_dtype
from gradcheck.oracle import Call, Evaluator
from gradcheck.protos import all_graphs, all_nodes, namer, operator_of, output_names, subgraphs, used_names
from gradcheck.result import Blame, Result
from gradcheck.suite.causes.candidate import STAND_IN, Candidate, Edit, edited, without_outputs
from gradcheck.suite.causes.operands import unshared
from gradcheck.suite.causes.reducer import Reducer
from gradcheck.suite.causes.requirements import Kind, Requirement

_UNUSABLE = (InputError, UnsupportedError, UntypedError)
# The first keeps nothing for its backward, and the second its input.
_STAND_INS = ("Neg", "Sin")


def isolate(reducer: Reducer, blame: Blame | None) -> bool:
    """Get down to one node, or else to as few as fail together. True if the rules wrote that node."""
    whole = reducer.candidate
    if reducer.engine.mode == "lowered" and not reducer.result.second_run:
        blame = blame or whole.ask(reducer.engine, in_full=True).blame
        if blame and _to_emitted_node(reducer, blame):
            return blame.emitted
    first = whole.nodes[0]
    if len(whole.nodes) > 1 or first.domain or any(subgraphs(first)):
        _to_one_node(reducer, blame)
    while reducer.shrink(_fewer_nodes(reducer.candidate)):
        pass
    if len(reducer.candidate.nodes) > 1:
        plain = [op for op in _STAND_INS if reducer.ask(_alone_on_ones(reducer.candidate, op))]
        while reducer.shrink(
            chain(_with_stand_in(reducer.candidate, plain), _fewer_nodes(reducer.candidate))
        ):
            pass
    return False


def operators(candidate: Candidate) -> tuple[str, ...]:
    """Those that a failure needs. In a chain of two, one is a condition on the other."""
    subjects = candidate.subjects
    if _is_a_pair(candidate) and len(subjects) == 2:
        del subjects[0 if _is_about_the_second(candidate) else 1]
    return tuple(dict.fromkeys(map(operator_of, subjects.values())))


def edits(candidate: Candidate) -> Iterator[Edit]:
    """What ties the nodes to each other."""
    sources = {node.output[0]: node.input[0] for node in candidate.nodes if node.op_type == "Identity"}
    returned: dict[str, str] = {}
    for name in output_names(candidate.model):
        root = name
        while root in sources:
            root = sources[root]
        if returned.setdefault(root, name) != name:
            yield Edit(
                Requirement(Kind.RETURNED_TWICE), partial(_each_without, candidate, [name, returned[root]])
            )
            return
    for index, node in enumerate(candidate.nodes):
        earlier = {name for other in candidate.nodes[:index] for name in other.input}
        for position, name in enumerate(node.input):
            if name in earlier and name in candidate.floats:
                yield Edit(Requirement(Kind.SHARED_INPUT), partial(unshared, candidate, index, position))
    if _is_a_pair(candidate):
        first, second = (
            operator_of(candidate.nodes[at]) if at in candidate.subjects else "another node" for at in (0, 1)
        )
        if _is_about_the_second(candidate):
            yield Edit(
                Requirement(Kind.COMPUTED_INPUT, value=first),
                lambda: [_pruned(candidate, _made_by(candidate, candidate.nodes[0]))],
            )
        else:
            yield Edit(
                Requirement(Kind.FOLLOWED, value=second),
                lambda: [_without_last(candidate, candidate.nodes[1])],
            )


def _is_about_the_second(pair: Candidate) -> bool:
    """Unless the first only lays its input out, or is not what the case is about, that is the subject."""
    first, second = map(operator_of, pair.nodes)
    return 0 not in pair.subjects or (
        1 in pair.subjects and (first == "Transpose" or second == pair.origin.op)
    )


def _is_a_pair(candidate: Candidate) -> bool:
    """Two nodes, of which the second reads the first, and nothing else of the first's."""
    if len(candidate.nodes) != 2:
        return False
    first, second = candidate.nodes
    return not set(first.output).isdisjoint(second.input) and not set(first.input) & set(second.input) - {""}


def _each_without(candidate: Candidate, outputs: Sequence[str]) -> Iterator[Candidate]:
    return (_pruned(without_outputs(candidate, {name}), {}) for name in outputs)


def second_order(candidate: Candidate) -> Candidate:
    """The gradient graph as a forward model, which is what a check of the second order differentiates."""
    assert candidate.check is not None
    second = candidate.check.problem.second_order(candidate.wrt)
    return candidate.about(second.model, second.inputs, tuple(second.wrt))


def _to_emitted_node(reducer: Reducer, blame: Blame) -> bool:
    """To the blamed node of the whole graph that a backend ran, asked only for its outputs."""
    candidate, original = reducer.candidate, reducer.result
    assert candidate.check is not None
    with suppress(*_UNUSABLE):
        model, feeds = lowered_run(
            candidate.check.problem, candidate.check.model(candidate.pose), candidate.wrt
        )
        calls = [call for call in calls_of(model, feeds) if operator_of(call.step.proto) == blame.operator]
        fixed = _fixed_names(model) - candidate.stored
        # A gradient that is NaN or misshapen starts as an output that is simply wrong.
        reducer.result = Result("fail", "forward") if original.status == "fail" else original
        for call in [call for call in calls if blame.output in call.outputs] or calls:
            fed = tuple(name for name in call.inputs if name not in fixed)
            for names in filter(None, dict.fromkeys([fed, tuple(call.inputs)[:1]])):
                if reducer.shrink(_alone(candidate, model, call, names, ())):
                    return True
    reducer.result = original
    return False


def _to_one_node(reducer: Reducer, blame: Blame | None) -> None:
    """To a node that a gradient flows through, at its real inputs."""
    candidate = reducer.candidate
    assert candidate.check is not None
    problem = candidate.check.problem
    fixed = _fixed_names(problem.model)

    def fails(call: Call) -> bool:
        fed = tuple(name for name in call.inputs if name not in fixed or name in call.varying)
        return reducer.shrink(_alone(candidate, problem.model, call, fed, tuple(call.varying)))

    with suppress(*_UNUSABLE):
        calls = [
            call
            for call in calls_of(problem.model, problem.inputs, problem.wrt)
            if call.varying and call.flowing
        ]
        calls = [call for call in calls if call.scope or len(candidate.nodes) > 1]
        blamed = [call for call in calls if blame and blame.output in call.outputs]
        # The inner ones are tried too: a node that holds them may be no valid case by itself.
        node_at_fault([*blamed, *calls], calls, fails)


def _fewer_nodes(candidate: Candidate) -> Iterator[Candidate]:
    """The graph without one output, or without one node at either of its ends."""
    outputs = output_names(candidate.model)
    yield from _each_without(candidate, outputs if len(outputs) > 1 else ())
    if len(candidate.nodes) < 2:
        return
    for node in candidate.nodes:
        if not set(node.output).isdisjoint(outputs):
            if (shorter := _without_last(candidate, node)).nodes:
                yield shorter
        elif made := _made_by(candidate, node):
            yield _pruned(candidate, made)


def _without_last(candidate: Candidate, node: onnx.NodeProto) -> Candidate:
    """What a node reads of other nodes is returned in its place."""
    computed = {name for other in candidate.nodes for name in other.output if name}
    shorter = without_outputs(candidate, set(node.output))
    for name in dict.fromkeys(used_names(node)):
        if name in computed and name not in output_names(candidate.model):
            shorter.model.graph.output.add(name=name)
    return _pruned(shorter, {})


def _made_by(candidate: Candidate, node: onnx.NodeProto) -> RuntimeValues:
    """A node's outputs, if they are all tensors."""
    assert candidate.check is not None
    problem = candidate.check.problem
    with suppress(*_UNUSABLE):
        made = Evaluator(problem.model, rounded=True).run(problem.inputs, list(filter(None, node.output)))
        if all(isinstance(value, np.ndarray) for value in made.values()):
            return made
    return {}


def _with_stand_in(candidate: Candidate, plain: Sequence[str]) -> Iterator[Candidate]:
    """With a plain node in the place of one, which reads the same input or else a new one."""
    for index, node in reversed(candidate.subjects.items()):
        made, fresh = _made_by(candidate, node), namer(candidate.model.graph)("free")
        y = made.get(node.output[0])
        if y is None or not is_float_dtype(y.dtype):
            continue
        sources = [name for name in node.input if name and name not in candidate.constants][:1]
        is_copy = any(np.array_equal(candidate.values.get(name, ()), y) for name in sources)
        choices = [(op, name) for name in (*sources, fresh) for op in plain if op != node.op_type]
        for op, source in [("Identity", sources[0]), *choices] if is_copy else choices:
            copy, changed = edited(candidate, index)
            changed.CopyFrom(onnx.helper.make_node(op, [source], node.output[:1], doc_string=STAND_IN))
            if source == fresh:
                copy = replace(copy, values={**copy.values, fresh: np.asarray(-y)}, wrt=(*copy.wrt, fresh))
            with suppress(*_UNUSABLE):
                if (pruned := _pruned(copy, {})).wrt:
                    yield pruned


def _alone_on_ones(candidate: Candidate, op: str) -> Candidate:
    """A stand-in must be right by itself, or the search would slip to its fault."""
    copy, _ = edited(candidate)
    graph = copy.model.graph
    del graph.node[:], graph.output[:]
    graph.node.append(onnx.helper.make_node(op, ["x"], ["y"]))
    graph.output.add(name="y")
    values = {"x": np.array([1, -0.5], numpy_type(candidate.dtype))}
    return replace(copy, values=values, wrt=("x",), casts=frozenset()).tidied()


def with_bystander(candidate: Candidate) -> Candidate:
    """With one more node beside the others, and only its gradient asked for."""
    copy, _ = edited(candidate)
    graph = copy.model.graph
    x, y = map(namer(graph), ("bystander", "bystander_negated"))
    graph.node.append(onnx.helper.make_node("Neg", [x], [y]))
    graph.output.add(name=y)
    return replace(copy, values={**copy.values, x: np.ones(1, numpy_type(copy.dtype))}, wrt=(x,))


def _pruned(candidate: Candidate, cut: RuntimeValues) -> Candidate:
    """Only the nodes that the outputs need, given the values in `cut`."""
    outputs = {output.name: output.type for output in candidate.model.graph.output}
    model = extract(candidate.model, outputs, dict.fromkeys(cut, onnx.TypeProto()))
    del model.graph.input[:]
    arrays = {name: np.asarray(value) for name, value in cut.items()}
    floats = [name for name, value in arrays.items() if is_float_dtype(value.dtype)]
    return replace(
        candidate,
        model=model,
        values={**candidate.values, **arrays},
        wrt=tuple(dict.fromkeys((*candidate.wrt, *floats))),
        constants=candidate.constants | (arrays.keys() - set(floats)),
    ).tidied()


def _fixed_names(model: onnx.ModelProto) -> set[str]:
    """The values that a backend knows when it loads the model."""
    stored = {tensor.name for graph in all_graphs(model.graph) for tensor in graph.initializer}
    return stored.union(*(node.output for node in all_nodes(model.graph) if node.op_type == "Constant"))


def _alone(
    candidate: Candidate, model: onnx.ModelProto, call: Call, fed: tuple[str, ...], wrt: tuple[str, ...]
) -> Iterator[Candidate]:
    """Nothing if the node reads a sequence, which a case cannot hold."""
    if all(isinstance(value, np.ndarray) for value in call.inputs.values()):
        with suppress(UntypedError):
            piece, feeds = excerpt_of(model, call, fed)
            if not any(node.domain for node in all_nodes(piece.graph)):
                del piece.functions[:]
            integers = (
                y
                for y, value in call.outputs.items()
                if not is_float_dtype(getattr(value, "dtype", np.dtype(float)))
            )
            alone = candidate.about(piece, feeds, wrt)
            yield replace(alone, casts=frozenset(() if wrt else integers))
