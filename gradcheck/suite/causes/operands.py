"""The edits of which inputs and outputs a node has."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import onnx

from gradcheck.backends.signatures import is_number, is_setting
from gradcheck.catalog import Array, numpy_type
from gradcheck.protos import allowed_types, find_schema, namer, output_names, subgraphs, used_names
from gradcheck.suite.causes import shapes
from gradcheck.suite.causes.candidate import Candidate, Edit, edited, without_outputs
from gradcheck.suite.causes.ranks import rank_of
from gradcheck.suite.causes.requirements import Kind, Requirement
from gradcheck.suite.causes.settings import presence

_OPTION = onnx.defs.OpSchema.FormalParameterOption


def edits(candidate: Candidate) -> Iterator[Edit]:
    for index, node, schema in _with_schemas(candidate):
        yield from _inputs(candidate, index, schema)
        read = {name for other in candidate.nodes for name in used_names(other)}.union(
            output_names(candidate.model)
        )
        for position, name in reversed(list(enumerate(node.output))):
            formal = schema.outputs[min(position, len(schema.outputs) - 1)]
            if name and formal.option == _OPTION.Optional and sum(map(bool, node.output)) > 1:
                yield Edit(
                    Requirement(Kind.OUTPUT, formal.name),
                    partial(_without_output, candidate, index, position),
                )
        if unused := [name for name in node.output if name and name not in read]:
            yield Edit(Requirement(Kind.UNUSED_OUTPUT), partial(_returning, candidate, unused))


def probes(candidate: Candidate) -> Iterator[Edit]:
    """The optional inputs that are left out."""
    for index, node, schema in _with_schemas(candidate):
        for position, formal in enumerate(schema.inputs):
            if formal.option == _OPTION.Optional and not any(node.input[position : position + 1]):
                guesses = partial(_guesses, candidate, node, position)
                yield Edit(
                    Requirement(Kind.NO_INPUT, formal.name),
                    partial(_with_input, candidate, index, position, guesses),
                )
                if formal.name == "axes" and node.op_type.startswith("Reduce") and rank_of(candidate) > 1:
                    first = partial(np.zeros, (1, 1), np.int64)  # One guess: the list of axis 0.
                    yield Edit(
                        Requirement(Kind.SEVERAL, "axes"),
                        partial(_with_input, candidate, index, position, first),
                    )


def last_resorts(candidate: Candidate) -> Iterator[Edit]:
    """The optional outputs that are left out."""
    for index, node, schema in _with_schemas(candidate):
        for position, formal in enumerate(schema.outputs):
            if formal.option == _OPTION.Optional and not any(node.output[position : position + 1]):
                yield Edit(
                    Requirement(Kind.NO_OUTPUT, formal.name),
                    partial(_with_output, candidate, index, position),
                )


def _with_schemas(candidate: Candidate) -> Iterator[tuple[int, onnx.NodeProto, onnx.defs.OpSchema]]:
    for index, node in candidate.subjects.items():
        if (schema := find_schema(node.op_type, candidate.opset, node.domain)) and not any(subgraphs(node)):
            yield index, node, schema


def _inputs(candidate: Candidate, index: int, schema: onnx.defs.OpSchema) -> Iterator[Edit]:
    node = candidate.nodes[index]
    for position, name in reversed(list(enumerate(node.input))):
        formal = schema.inputs[min(position, len(schema.inputs) - 1)]
        without = partial(_without_input, candidate, index, position)
        if name and formal.option == _OPTION.Optional:
            requirement = Requirement(Kind.INPUT, formal.name)
            if name in candidate.constants and name in candidate.settings:
                requirement = presence(formal.name, candidate.values[name].tolist())
            yield Edit(requirement, without)
        elif formal.option == _OPTION.Variadic and position == len(node.input) - 1 > 1:
            yield Edit(Requirement(Kind.INPUT_COUNT, bound=position + 1), without)
        if name in node.input[:position] and name in candidate.values:
            yield Edit(Requirement(Kind.SAME_INPUT), partial(unshared, candidate, index, position))


def _without_input(candidate: Candidate, index: int, position: int) -> Iterator[Candidate]:
    """If only that input's gradient was asked for, those of the others are."""
    copy, node = edited(candidate, index)
    node.input[position] = ""
    while node.input and not node.input[-1]:
        del node.input[-1]
    copy = copy.tidied()
    yield copy if copy.wrt or not candidate.wrt else replace(copy, wrt=tuple(copy.floats)[:1])


def _with_input(
    candidate: Candidate, index: int, position: int, guesses: Callable[[], Iterable[Array]]
) -> Iterator[Candidate]:
    """Frozen, in each form that the checker and the oracle accept. Of a setting, the first says all."""
    for value in guesses():
        copy, node = edited(candidate, index)
        node.input.extend([""] * (position + 1 - len(node.input)))
        name = node.input[position] = namer(copy.model.graph)("given")
        if (
            given := replace(
                copy, values={**candidate.values, name: value}, constants=candidate.constants | {name}
            )
        ).check:
            yield given
            if name in given.settings:
                return


def _guesses(candidate: Candidate, node: onnx.NodeProto, position: int) -> Iterator[Array]:
    schema = find_schema(node.op_type, candidate.opset, node.domain)
    assert schema is not None and candidate.check is not None
    types = allowed_types(schema, schema.inputs[position])
    if is_setting(node.op_type, position) and "tensor(int64)" in types:
        counts = range(1, 1 + max(value.ndim for value in candidate.values.values()))
        lists = [make(count, dtype=np.int64) for count in reversed(counts) for make in (np.arange, np.ones)]
        yield from (np.array(1), np.array(0)) if is_number(node.op_type, position) else lists
    elif "tensor(float)" in types:
        near = [
            x.shape for x in (*candidate.check.problem.function.outputs.values(), *candidate.floats.values())
        ]
        vectors = [(size,) for shape in near for size in shape]
        biases = [(shape[0], 2 * shape[1]) for shape in near if len(shape) == 3]  # of a recurrent layer
        for shape in dict.fromkeys([*vectors, (), *near, *(shape[1:] for shape in near), *biases]):
            yield shapes.ordinary(shape).astype(numpy_type(candidate.dtype))


def _without_output(candidate: Candidate, index: int, position: int) -> Iterator[Candidate]:
    copy, node = edited(without_outputs(candidate, {candidate.nodes[index].output[position]}), index)
    node.output[position] = ""
    while not node.output[-1]:
        del node.output[-1]
    if not copy.model.graph.output:
        copy.model.graph.output.add(name=next(filter(None, node.output)))
    yield copy


def _with_output(candidate: Candidate, index: int, position: int) -> Iterator[Candidate]:
    copy, node = edited(candidate, index)
    node.output.extend([""] * (position + 1 - len(node.output)))
    node.output[position] = namer(copy.model.graph)("further")
    yield from _returning(copy, [node.output[position]])


def _returning(candidate: Candidate, names: list[str]) -> Iterator[Candidate]:
    copy, _ = edited(candidate)
    copy.model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    yield copy


def unshared(candidate: Candidate, index: int, position: int) -> Iterator[Candidate]:
    """One input of a node reads a copy."""
    copy, node = edited(candidate, index)
    old = node.input[position]
    new = node.input[position] = namer(copy.model.graph)(old)
    yield replace(
        copy,
        values={**candidate.values, new: candidate.values[old]},
        wrt=(*candidate.wrt, new) if old in candidate.wrt else candidate.wrt,
        constants=candidate.constants | {new} if old in candidate.constants else candidate.constants,
    )
