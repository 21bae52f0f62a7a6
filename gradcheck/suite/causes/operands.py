"""The edits of which inputs and outputs a node has."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import onnx

from gradcheck.backends.tables.signatures import is_number, is_setting
from gradcheck.catalog.values import Array, numpy_type
from gradcheck.protos import allowed_types, find_schema, namer, output_names, subgraphs, used_names
from gradcheck.suite.causes import shapes
from gradcheck.suite.causes.conditions import Condition, Kind
from gradcheck.suite.causes.question import Edit, Question, edited, without_outputs
from gradcheck.suite.causes.ranks import rank_of
from gradcheck.suite.causes.settings import presence

_OPTION = onnx.defs.OpSchema.FormalParameterOption


def edits(q: Question) -> Iterator[Edit]:
    for index, node, schema in _with_schemas(q):
        yield from _inputs(q, index, schema)
        read = {name for other in q.nodes for name in used_names(other)}.union(output_names(q.model))
        for position, name in reversed(list(enumerate(node.output))):
            formal = schema.outputs[min(position, len(schema.outputs) - 1)]
            if name and formal.option == _OPTION.Optional and sum(map(bool, node.output)) > 1:
                yield Edit(Condition(Kind.OUTPUT, formal.name), partial(_without_output, q, index, position))
        if unused := [name for name in node.output if name and name not in read]:
            yield Edit(Condition(Kind.UNUSED_OUTPUT), partial(_returning, q, unused))


def probes(q: Question) -> Iterator[Edit]:
    """The optional inputs that are left out."""
    for index, node, schema in _with_schemas(q):
        for position, formal in enumerate(schema.inputs):
            if formal.option == _OPTION.Optional and not any(node.input[position : position + 1]):
                guesses = partial(_guesses, q, node, position)
                yield Edit(
                    Condition(Kind.NO_INPUT, formal.name), partial(_with_input, q, index, position, guesses)
                )
                if formal.name == "axes" and node.op_type.startswith("Reduce") and rank_of(q) > 1:
                    first = partial(np.zeros, (1, 1), np.int64)  # One guess: the list of axis 0.
                    yield Edit(
                        Condition(Kind.SEVERAL, "axes"), partial(_with_input, q, index, position, first)
                    )


def last_resorts(q: Question) -> Iterator[Edit]:
    """The optional outputs that are left out."""
    for index, node, schema in _with_schemas(q):
        for position, formal in enumerate(schema.outputs):
            if formal.option == _OPTION.Optional and not any(node.output[position : position + 1]):
                yield Edit(Condition(Kind.NO_OUTPUT, formal.name), partial(_with_output, q, index, position))


def _with_schemas(q: Question) -> Iterator[tuple[int, onnx.NodeProto, onnx.defs.OpSchema]]:
    for index, node in q.subjects.items():
        if (schema := find_schema(node.op_type, q.opset, node.domain)) and not any(subgraphs(node)):
            yield index, node, schema


def _inputs(q: Question, index: int, schema: onnx.defs.OpSchema) -> Iterator[Edit]:
    node = q.nodes[index]
    for position, name in reversed(list(enumerate(node.input))):
        formal = schema.inputs[min(position, len(schema.inputs) - 1)]
        without = partial(_without_input, q, index, position)
        if name and formal.option == _OPTION.Optional:
            condition = Condition(Kind.INPUT, formal.name)
            if name in q.constants and name in q.settings:
                condition = presence(formal.name, q.values[name].tolist())
            yield Edit(condition, without)
        elif formal.option == _OPTION.Variadic and position == len(node.input) - 1 > 1:
            yield Edit(Condition(Kind.INPUT_COUNT, bound=position + 1), without)
        if name in node.input[:position] and name in q.values:
            yield Edit(Condition(Kind.SAME_INPUT), partial(unshared, q, index, position))


def _without_input(q: Question, index: int, position: int) -> Iterator[Question]:
    """If only that input's gradient was asked for, those of the others are."""
    copy, node = edited(q, index)
    node.input[position] = ""
    while node.input and not node.input[-1]:
        del node.input[-1]
    copy = copy.tidied()
    yield copy if copy.wrt or not q.wrt else replace(copy, wrt=tuple(copy.floats)[:1])


def _with_input(
    q: Question, index: int, position: int, guesses: Callable[[], Iterable[Array]]
) -> Iterator[Question]:
    """Frozen, in each form that the checker and the oracle accept. Of a setting, the first says all."""
    for value in guesses():
        copy, node = edited(q, index)
        node.input.extend([""] * (position + 1 - len(node.input)))
        name = node.input[position] = namer(copy.model.graph)("given")
        if (given := replace(copy, values={**q.values, name: value}, constants=q.constants | {name})).check:
            yield given
            if name in given.settings:
                return


def _guesses(q: Question, node: onnx.NodeProto, position: int) -> Iterator[Array]:
    schema = find_schema(node.op_type, q.opset, node.domain)
    assert schema is not None and q.check is not None
    types = allowed_types(schema, schema.inputs[position])
    if is_setting(node.op_type, position) and "tensor(int64)" in types:
        counts = range(1, 1 + max(value.ndim for value in q.values.values()))
        lists = [make(count, dtype=np.int64) for count in reversed(counts) for make in (np.arange, np.ones)]
        yield from (np.array(1), np.array(0)) if is_number(node.op_type, position) else lists
    elif "tensor(float)" in types:
        near = [x.shape for x in (*q.check.problem.function.outputs.values(), *q.floats.values())]
        vectors = [(size,) for shape in near for size in shape]
        biases = [(shape[0], 2 * shape[1]) for shape in near if len(shape) == 3]  # of a recurrent layer
        for shape in dict.fromkeys([*vectors, (), *near, *(shape[1:] for shape in near), *biases]):
            yield shapes.ordinary(shape).astype(numpy_type(q.dtype))


def _without_output(q: Question, index: int, position: int) -> Iterator[Question]:
    copy, node = edited(without_outputs(q, {q.nodes[index].output[position]}), index)
    node.output[position] = ""
    while not node.output[-1]:
        del node.output[-1]
    if not copy.model.graph.output:
        copy.model.graph.output.add(name=next(filter(None, node.output)))
    yield copy


def _with_output(q: Question, index: int, position: int) -> Iterator[Question]:
    copy, node = edited(q, index)
    node.output.extend([""] * (position + 1 - len(node.output)))
    node.output[position] = namer(copy.model.graph)("further")
    yield from _returning(copy, [node.output[position]])


def _returning(q: Question, names: list[str]) -> Iterator[Question]:
    copy, _ = edited(q)
    copy.model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    yield copy


def unshared(q: Question, index: int, position: int) -> Iterator[Question]:
    """One input of a node reads a copy."""
    copy, node = edited(q, index)
    old = node.input[position]
    new = node.input[position] = namer(copy.model.graph)(old)
    yield replace(
        copy,
        values={**q.values, new: q.values[old]},
        wrt=(*q.wrt, new) if old in q.wrt else q.wrt,
        constants=q.constants | {new} if old in q.constants else q.constants,
    )
