"""The edits of how a model is posed: its shapes and weights, its dtype and its opset."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from gradcheck.autodiff import gradient_graph
from gradcheck.catalog import DEFAULT_OPSET, STATIC, numpy_type
from gradcheck.check import Problem
from gradcheck.errors import InputError
from gradcheck.graph import extract
from gradcheck.protos import FLOAT_CODES, canonical_domain, output_names
from gradcheck.suite.causes.candidate import Candidate, Edit, edited
from gradcheck.suite.causes.requirements import FED, PLAIN_DTYPE, POSES, Kind, Requirement


def edits(candidate: Candidate) -> Iterator[Edit]:
    if candidate.symbolic:
        yield Edit(POSES["symbolic"], lambda: [replace(candidate, symbolic=False)])
    if candidate.stored:
        yield Edit(POSES["weights"], lambda: [replace(candidate, stored=frozenset())])
    if candidate.dtype != PLAIN_DTYPE:
        yield Edit(Requirement(Kind.DTYPE, value=candidate.dtype), lambda: [_in_plain_dtype(candidate)])
    if candidate.opset != DEFAULT_OPSET:
        kind = Kind.OLD_OPSET if candidate.opset < DEFAULT_OPSET else Kind.NEW_OPSET
        yield Edit(Requirement(kind, value=str(candidate.opset)), partial(_at_plain_opset, candidate))


def probes(candidate: Candidate) -> Iterator[Edit]:
    if candidate.opset < DEFAULT_OPSET:
        yield Edit(Requirement(Kind.OLD_OPSET, value=str(candidate.opset)), lambda: [_relabelled(candidate)])
    # Many importers take weights only from initializers.
    weights = frozenset(candidate.origin.weights).intersection(candidate.inputs)
    if (
        "weights" in candidate.origin.poses()
        and candidate.pose == STATIC
        and weights
        and weights != candidate.inputs.keys()
    ):
        yield Edit(FED, lambda: [replace(candidate, stored=weights)])


def _in_plain_dtype(candidate: Candidate) -> Candidate:
    copy, _ = edited(candidate)
    _retype(copy.model, FLOAT_CODES[candidate.dtype])
    with np.errstate(over="ignore"):
        values = {
            x: value.astype(PLAIN_DTYPE) if value.dtype == numpy_type(candidate.dtype) else value
            for x, value in candidate.values.items()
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


def _relabelled(candidate: Candidate) -> Candidate:
    """The same nodes at the plain opset, whatever they mean there."""
    copy, _ = edited(candidate)
    for entry in copy.model.opset_import:
        if not canonical_domain(entry.domain):
            entry.version = DEFAULT_OPSET
    needed = helper.find_min_ir_version_for([helper.make_opsetid("", DEFAULT_OPSET)])
    copy.model.ir_version = max(copy.model.ir_version, needed)
    return copy


def _at_plain_opset(candidate: Candidate) -> Iterator[Candidate]:
    """The same nodes if they mean the same there, or else those that they are upgraded to."""
    copy = _relabelled(candidate)
    if candidate.check and copy.check and _same_outputs(candidate.check.problem, copy.check.problem):
        yield copy
    if candidate.opset < DEFAULT_OPSET and candidate.wrt and candidate.check:
        with suppress(InputError):
            problem = candidate.check.problem
            upgraded = gradient_graph(problem.model, candidate.wrt, problem.of).model
            outputs = {
                info.name: info.type
                for info in upgraded.graph.output
                if info.name in output_names(candidate.model)
            }
            yield candidate.about(extract(upgraded, outputs), candidate.inputs, candidate.wrt)


def _same_outputs(one: Problem, other: Problem) -> bool:
    pairs = zip(one.function.outputs.values(), other.function.outputs.values(), strict=True)
    return all(np.array_equal(a, b, equal_nan=True) for a, b in pairs)
