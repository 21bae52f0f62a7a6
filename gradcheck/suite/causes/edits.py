"""What is special about a question, and for each such condition the same question without it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from gradcheck.autodiff import gradient_graph
from gradcheck.catalog.case import DEFAULT_OPSET
from gradcheck.catalog.values import Array, numpy_type
from gradcheck.check import Problem
from gradcheck.errors import InputError
from gradcheck.graph.editing import extract
from gradcheck.numeric import is_float
from gradcheck.protos import (
    FLOAT_CODES,
    canonical_domain,
    default_attributes,
    find_schema,
    namer,
    output_names,
    plain_attribute,
    remove_attribute,
    subgraphs,
)
from gradcheck.suite.causes import shapes
from gradcheck.suite.causes.conditions import IN_DTYPE, PLAIN_DTYPE, POSES
from gradcheck.suite.causes.question import Question, edited, without_outputs
from gradcheck.suite.records import Condition

LARGE, TINY = 10.0, 1e-3
"""Drawn values lie between 0.05 and 3, so a value beyond these was put there for its size."""

_OLD_OPSET = "opset {}"
_ABOVE_ONE = ("strides", "dilations", "group")
_ONE_BY_DEFAULT = ("strides", "dilations")
_OPTION = onnx.defs.OpSchema.FormalParameterOption
_VALUE_CLASSES: dict[str, Callable[[Array], Array]] = {
    "an input that is not finite": lambda x: ~np.isfinite(x),
    "large inputs": lambda x: np.isfinite(x) & (np.abs(x) > LARGE),
    "tiny inputs": lambda x: (x != 0) & (np.abs(x) < TINY),
    "an input of 0": lambda x: x == 0,
    "tied inputs": lambda x: _repeated(x) & (x != 0) & (np.abs(x) <= LARGE),
}


@dataclass(frozen=True)
class Edit:
    condition: Condition
    candidates: Callable[[], Iterable[Question]]
    """Ways to do without it. The first valid one counts."""
    subject: str = ""
    """Of two conditions on one subject, the later says more."""
    refit: bool = False
    """Whether shapes may have to change with it."""
    keep: bool = True
    """Whether to go on from it if the failure stays. A vector may not be allowed where a scalar is."""


def edits(question: Question) -> Iterator[Edit]:
    """From the circumstances of a model to its contents."""
    yield from _circumstances(question)
    if len(question.nodes) == 1:
        yield from _attributes(question)
        yield from _operands(question)
        yield from _integers(question)
    yield from _forms(question)
    yield from _floats(question)


def last_resorts(q: Question) -> Iterator[Edit]:
    """For a failure that nothing plainer explains. They change what the question means, so none is kept."""
    if q.opset < DEFAULT_OPSET:
        yield Edit(Condition(_OLD_OPSET, str(q.opset)), lambda: [_relabelled(q)], keep=False)
    floats = {x: it for x, it in q.inputs.items() if is_float(it.dtype)}
    nearby = {x: it * (1 + shapes.ordinary(it.shape) / LARGE) for x, it in floats.items()}
    yield Edit(Condition("particular values"), lambda: [shapes.with_values(q, nearby)], keep=False)


def _circumstances(q: Question) -> Iterator[Edit]:
    if q.symbolic:
        yield Edit(POSES["symbolic"], lambda: [replace(q, symbolic=False)])
    if q.stored:
        yield Edit(POSES["weights"], lambda: [replace(q, stored=frozenset())])
    if q.dtype != PLAIN_DTYPE:
        yield Edit(Condition(IN_DTYPE, q.dtype), lambda: [_in_plain_dtype(q)])
    if q.opset != DEFAULT_OPSET:
        words = _OLD_OPSET if q.opset < DEFAULT_OPSET else "the newer opset {}"
        yield Edit(Condition(words, str(q.opset)), partial(_at_plain_opset, q))


def _attributes(q: Question) -> Iterator[Edit]:
    (node,) = q.nodes
    schema = find_schema(node.op_type, q.opset, node.domain)
    defaults = default_attributes(node.op_type, q.opset, node.domain)
    for attribute in node.attribute:
        name, value = attribute.name, plain_attribute(attribute)
        if attribute.type in (attribute.GRAPH, attribute.GRAPHS):
            continue
        if not (schema and name in schema.attributes and schema.attributes[name].required):
            condition = Condition(f"{name} = {{}}", _spelled(value))
            if name in _ABOVE_ONE and np.max(value, initial=0) > 1:
                condition = Condition(f"{name} above 1")
            elif value == defaults.get(name) or (name in _ONE_BY_DEFAULT and set(value) == {1}):
                condition = Condition(f"its default {name} written out")
            yield Edit(condition, partial(_with_attribute, q, name, [None]), name, refit=True)
        if attribute.type in (attribute.INT, attribute.INTS):
            for condition, others in _integer_conditions(q, name, np.array(value, np.int64)):
                yield Edit(condition, partial(_with_attribute, q, name, [it.tolist() for it in others]), name)


def _operands(q: Question) -> Iterator[Edit]:
    (node,) = q.nodes
    schema = find_schema(node.op_type, q.opset, node.domain)
    if schema is None or any(subgraphs(node)):
        return
    for position, name in reversed(list(enumerate(node.input))):
        formal = schema.inputs[min(position, len(schema.inputs) - 1)]
        if name and formal.option == _OPTION.Optional:
            condition = Condition(f"the input {formal.name}")
            if name in q.constants and shapes.is_setting(q.values[name]):
                condition = Condition(f"{formal.name} = {{}}", _spelled(q.values[name].tolist()))
                condition = condition if q.values[name].size else Condition(f"empty {formal.name}")
            yield Edit(condition, partial(_without_input, q, position), formal.name)
        elif formal.option == _OPTION.Variadic and position == len(node.input) - 1 > 1:
            yield Edit(Condition("{} inputs", str(position + 1)), partial(_without_input, q, position))
        if name and name in node.input[:position]:
            yield Edit(Condition("one tensor as two inputs"), partial(_unshared, q, position))
    for position, name in reversed(list(enumerate(node.output))):
        formal = schema.outputs[min(position, len(schema.outputs) - 1)]
        if name and formal.option == _OPTION.Optional and sum(map(bool, node.output)) > 1:
            yield Edit(Condition(f"the output {formal.name}"), partial(_without_output, q, position))


def _integers(q: Question) -> Iterator[Edit]:
    for name, value in q.values.items():
        if value.dtype.kind != "i":
            continue
        formal = formal_name(q, name)
        found = list(_integer_conditions(q, formal, value))
        if formal.lower().endswith(("indices", "ids")) and _repeated(value).any():
            found.append((Condition(f"repeated {formal}"), [np.arange(value.size).reshape(value.shape)]))
        for condition, others in found:
            candidates = [{name: other} for other in others]
            yield Edit(condition, partial(map, partial(shapes.with_values, q), candidates), formal)
        if name not in q.constants:
            fixed = replace(q, constants=q.constants | {name}, stored=q.stored - {name})
            yield Edit(Condition(f"{formal} given at run time"), partial(list, [fixed]))


def _integer_conditions(q: Question, name: str, value: Array) -> Iterator[tuple[Condition, list[Array]]]:
    if name == "pads" and value.ndim == 1 and value.size % 2 == 0 and (value >= 0).all():
        starts, ends = value.reshape(2, -1)
        if (starts != ends).any():
            yield (
                Condition("asymmetric pads"),
                [np.tile(it(starts, ends), 2) for it in (np.maximum, np.minimum)],
            )
    if (value < 0).any():
        ranks = [x.ndim + more for x in list(q.values.values())[:1] for more in (0, value.size)]
        lengths = ranks if name.startswith("ax") or name.endswith(("axis", "axes")) else []
        lengths = lengths or (
            [] if name in ("pads", "steps") else [*dict.fromkeys(shapes.axes_of(q).values())]
        )
        others = [np.where(value < 0, value + length, value) for length in sorted(lengths, reverse=True)]
        others = [it for it in (others[::-1] if lengths is ranks else others) if (it >= 0).all()]
        yield Condition(f"negative {name}"), [*others, np.maximum(value, 0), np.abs(value)]


def _forms(q: Question) -> Iterator[Edit]:
    sizes = shapes.axes_of(q)
    if empty := [axis for axis, size in sizes.items() if not size]:
        grown = (it for size in (2, 1) for it in shapes.resized(q, dict.fromkeys(empty, size)))
        yield Edit(Condition("an empty tensor"), lambda: grown, refit=True)
    floats = {name: value for name, value in q.inputs.items() if is_float(value.dtype)}
    if floats and not any(value.ndim for value in floats.values()):
        vectors = {name: value.reshape(1) for name, value in floats.items()}
        yield Edit(Condition("a scalar"), lambda: [shapes.with_values(q, vectors)], keep=False)
    schema = find_schema(q.nodes[0].op_type, q.opset) if len(q.nodes) == 1 else None
    if schema and "broadcast" in (schema.doc or "").lower() + _input_docs(schema):
        yield from _broadcasts(q, floats)


def _input_docs(schema: onnx.defs.OpSchema) -> str:
    """A product's text speaks of numpy.matmul, which broadcasts."""
    return " ".join(it.description for it in schema.inputs).lower() + "broadcast" * (
        "matmul" in (schema.doc or "")
    )


def _broadcasts(q: Question, floats: dict[str, Array]) -> Iterator[Edit]:
    for kept in (0, 2):  # The last two axes of a product are not broadcast.
        leading = {name: value.shape[: max(value.ndim - kept, 0)] for name, value in floats.items()}
        with suppress(ValueError):
            common = np.broadcast_shapes(*leading.values())
            if len(set(leading.values())) > 1:
                full = {
                    x: np.broadcast_to(it, common + it.shape[len(leading[x]) :]) for x, it in floats.items()
                }
                full = {x: it * (1 + shapes.ordinary(it.shape) / LARGE) for x, it in full.items()}
                candidate = shapes.with_values(q, full)
                if candidate.check:
                    yield Edit(Condition("broadcasting"), partial(list, [candidate]))
                    return


def _floats(q: Question) -> Iterator[Edit]:
    floats = {name: it.astype(np.float64) for name, it in q.inputs.items() if is_float(it.dtype)}
    for words, select in _VALUE_CLASSES.items():
        masks = {name: mask for name, value in floats.items() if (mask := select(value)).any()}
        if masks:
            yield Edit(Condition(words), partial(_replaced, q, masks))
    if negative := {name: np.abs(value) for name, value in floats.items() if (value < 0).any()}:
        yield Edit(Condition("negative inputs", minor=True), lambda: [shapes.with_values(q, negative)])


def _replaced(q: Question, masks: dict[str, Array]) -> Iterator[Question]:
    for offset in (0, 1):  # Some operators need values below 1, and some above.
        values = {x: np.where(it, shapes.ordinary(it.shape) + offset, q.values[x]) for x, it in masks.items()}
        yield shapes.with_values(q, values)


def _repeated(value: Array) -> Array:
    """Marks each element that an earlier one equals."""
    mask = np.ones(value.size, bool)
    mask[np.unique(value, return_index=True)[1]] = False
    return mask.reshape(value.shape)


def formal_name(q: Question, name: str) -> str:
    """What the operator's specification calls the input that a value is."""
    node = q.nodes[0]
    schema = find_schema(node.op_type, q.opset, node.domain) if len(q.nodes) == 1 else None
    position = list(node.input).index(name) if name in node.input else None
    if schema is None or position is None or position >= len(schema.inputs):
        return name
    return name if schema.inputs[position].option == _OPTION.Variadic else schema.inputs[position].name


def _spelled(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_spelled, value))}]"
    if isinstance(value, onnx.TensorProto):
        return "a tensor"
    return f"{value:g}" if isinstance(value, float) else str(value)


def _with_attribute(q: Question, name: str, values: list[Any]) -> Iterator[Question]:
    for value in values:
        copy, node = edited(q)
        remove_attribute(node, name)
        if value is not None:
            node.attribute.append(helper.make_attribute(name, value))
        yield copy


def _without_input(q: Question, position: int) -> Iterator[Question]:
    copy, node = edited(q)
    node.input[position] = ""
    while node.input and not node.input[-1]:
        del node.input[-1]
    if (copy := copy.tidied()).wrt or not q.wrt:
        yield copy


def _without_output(q: Question, position: int) -> Iterator[Question]:
    copy, node = edited(without_outputs(q, {q.nodes[0].output[position]}))
    node.output[position] = ""
    while not node.output[-1]:
        del node.output[-1]
    if not copy.model.graph.output:
        copy.model.graph.output.add(name=next(filter(None, node.output)))
    yield copy


def _unshared(q: Question, position: int) -> Iterator[Question]:
    copy, node = edited(q)
    old = node.input[position]
    new = node.input[position] = namer(copy.model.graph)(old)
    yield replace(
        copy,
        values={**q.values, new: q.values[old]},
        wrt=(*q.wrt, new) if old in q.wrt else q.wrt,
        constants=q.constants | {new} if old in q.constants else q.constants,
    )


def _in_plain_dtype(q: Question) -> Question:
    copy, _ = edited(q)
    _retype(copy.model, FLOAT_CODES[q.dtype])
    with np.errstate(over="ignore"):
        values = {
            x: it.astype(PLAIN_DTYPE) if it.dtype == numpy_type(q.dtype) else it for x, it in q.values.items()
        }
    return replace(copy, values=values, dtype=PLAIN_DTYPE)


def _retype(message: Any, code: int) -> None:
    """Everything of one element type below a protobuf message becomes plain, in place."""
    plain = FLOAT_CODES[PLAIN_DTYPE]
    if isinstance(message, onnx.TensorProto) and message.data_type == code:
        message.CopyFrom(
            numpy_helper.from_array(numpy_helper.to_array(message).astype(PLAIN_DTYPE), message.name)
        )
    elif isinstance(message, onnx.TypeProto.Tensor) and message.elem_type == code:
        message.elem_type = plain
    elif isinstance(message, onnx.AttributeProto) and message.name in ("to", "dtype") and message.i == code:
        message.i = plain
    for descriptor, value in message.ListFields():
        if descriptor.message_type is not None:
            for child in [value] if hasattr(value, "ListFields") else value:
                _retype(child, code)


def _relabelled(q: Question) -> Question:
    """The same nodes at the plain opset, whatever they mean there."""
    copy, _ = edited(q)
    for entry in copy.model.opset_import:
        if not canonical_domain(entry.domain):
            entry.version = DEFAULT_OPSET
    needed = helper.find_min_ir_version_for([helper.make_opsetid("", DEFAULT_OPSET)])
    copy.model.ir_version = max(copy.model.ir_version, needed)
    return copy


def _at_plain_opset(q: Question) -> Iterator[Question]:
    """The same nodes if they mean the same there, or else those that they are upgraded to."""
    copy = _relabelled(q)
    if q.check and copy.check and _same_outputs(q.check.problem, copy.check.problem):
        yield copy
    if q.opset < DEFAULT_OPSET and q.wrt and q.check:
        with suppress(InputError):
            problem = q.check.problem
            upgraded = gradient_graph(problem.model, q.wrt, problem.of).model
            outputs = {it.name: it.type for it in upgraded.graph.output if it.name in output_names(q.model)}
            yield q.about(extract(upgraded, outputs), q.inputs, q.wrt)


def _same_outputs(one: Problem, other: Problem) -> bool:
    pairs = zip(one.function.outputs.values(), other.function.outputs.values(), strict=True)
    return all(np.array_equal(a, b, equal_nan=True) for a, b in pairs)
