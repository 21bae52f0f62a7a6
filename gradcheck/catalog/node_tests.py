"""ONNX's own node tests, posed as gradient cases. Their stored outputs are not used."""

import warnings
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import onnx

from gradcheck.autodiff import active_values, default_of, default_wrt
from gradcheck.catalog.case import FLOAT_TYPES, INTEGER_TYPES, STATIC, Case
from gradcheck.catalog.writer import case_from_model
from gradcheck.graph import find_schema, is_float, opsets_of, required_inputs
from gradcheck.oracle import Evaluator
from gradcheck.protos import canonical_domain, output_names


class _LeftOut(Exception):
    """A test cannot be posed. The message completes "N skipped: "."""


@cache
def node_test_cases() -> tuple[list[Case], dict[str, str]]:
    """The cases, and for each test that is left out, by `Op/onnx-<test name>`, the reason."""
    from onnx.backend.test.loader import load_model_tests

    state = np.random.get_state()
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        tests = load_model_tests(kind="node")
        if any(test.model is None for test in tests):  # older releases list files instead
            from onnx.backend.test.case.node import collect_testcases

            tests = collect_testcases(None)  # type: ignore[arg-type, unused-ignore]
    np.random.set_state(state)  # onnx seeds the global generator for each test

    models: dict[str, Any] = {test.name: test.model for test in tests}
    cases, left_out = [], {}
    for test in sorted(tests, key=lambda test: test.name):
        original = test.name.partition("_expanded")[0]
        op = (models.get(original) or models[test.name]).graph.node[-1].op_type
        try:
            if original != test.name:
                raise _LeftOut("repeats another node test with the operator's function body written out")
            cases.append(_case(test, op))
        except _LeftOut as reason:
            left_out[f"{op}/onnx-{test.name}"] = str(reason)
    return cases, left_out


def _case(test: Any, op: str) -> Case:
    model: onnx.ModelProto = test.model
    graph = model.graph
    if any(canonical_domain(node.domain) for node in graph.node):
        raise _LeftOut("its operator is outside the default domain")
    if not all(value.type.HasField("tensor_type") for value in (*graph.input, *graph.output)):
        raise _LeftOut("an input or output is a sequence or an optional, and gradients are of tensors")
    names = required_inputs(model)
    inputs = {name: _array(value) for name, value in zip(names, test.data_sets[0][0], strict=True)}
    if not any(value.dtype.name in FLOAT_TYPES for value in inputs.values()):
        raise _LeftOut("it has no input of type float16, bfloat16, float32 or float64")
    if not any(is_float(value.type.tensor_type.elem_type) for value in graph.output) or not default_of(model):
        raise _LeftOut("it has no output of type float16, bfloat16, float32 or float64")
    if any(value.dtype.name not in (*FLOAT_TYPES, *INTEGER_TYPES, "bool") for value in inputs.values()):
        raise _LeftOut("an input is text, or of a type narrower than a byte or a 16-bit float")
    if _is_random(model, inputs):
        raise _LeftOut("its output is random")
    wrt = [name for name in default_wrt(model) if name in active_values(model, name, default_of(model))]
    if not wrt:
        raise _LeftOut("no gradient flows through its float inputs")
    case = case_from_model(model, inputs, wrt, op=op, name=f"onnx-{test.name}")
    tensors = {name: replace(t, beyond_spec=_is_beyond_spec(model, name)) for name, t in case.inputs.items()}
    return replace(case, inputs=tensors, pose_kinds=(STATIC,))


def _array(value: Any) -> Any:
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def _is_random(model: onnx.ModelProto, inputs: dict[str, Any]) -> bool:
    trace = Evaluator(model, rounded=True).trace(inputs, [], output_names(model))
    return any(step.kernel.random for event in trace.outputs.values() for step in event.open)


def _is_beyond_spec(model: onnx.ModelProto, name: str) -> bool:
    for node in model.graph.node:
        schema = find_schema(node.op_type, opsets_of(model)[""])
        if schema is not None and name in node.input:
            parameter = schema.inputs[min(list(node.input).index(name), len(schema.inputs) - 1)]
            if parameter.differentiation_category == schema.DifferentiationCategory.NonDifferentiable:
                return True
    return False
