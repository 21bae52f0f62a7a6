"""What it takes to show a failure without gradcheck: one call, and what it should give."""

from dataclasses import dataclass, replace

import numpy as np

from gradcheck.backends.excerpt import EngineCall, ResultTensor, Role
from gradcheck.check import GraphTest, ModelSubject, OtherPoint, RuntimeValues, leaves, rebuild
from gradcheck.errors import BackendError, InputError
from gradcheck.numeric import Array
from gradcheck.protos import required_inputs
from gradcheck.report.assertions import Assertion, Close, Form, Sum
from gradcheck.report.witness import Witness, find_witness, tensor_of
from gradcheck.suite import CaseCheck, Check, Record, Suite


@dataclass(frozen=True)
class Reproduction:
    record: Record
    call: EngineCall
    assertions: list[Assertion]
    """None where any answer would do."""
    other: EngineCall | None = None
    """The call that comes first, on other inputs. A prepared model also gets it afterwards."""
    trigger: str = ""
    """Of a reduced failure."""


def reproduction(suite: Suite, check: Check, pose: str, record: Record, trigger: str = "") -> Reproduction:
    """It raises `InputError` if no script can show the fault."""
    if isinstance(check, CaseCheck):
        call, assertions, other = _of_case(suite, check, pose, record)
    else:
        (call, assertions), other = _of_one_run(suite, check, pose, record), None
    call = replace(
        call,
        wanted=list(dict.fromkeys(tensor for assertion in assertions for tensor in assertion.tensors)),
        is_about_dtypes=any(isinstance(assertion, Form) and assertion.dtype for assertion in assertions),
        is_fatal=record.result.reason in ("crash", "timeout"),
    )
    return Reproduction(record, call, assertions, other, trigger)


def _of_case(
    suite: Suite, check: CaseCheck, pose: str, record: Record
) -> tuple[EngineCall, list[Assertion], EngineCall | None]:
    result, engine = record.result, suite.engine
    mode = engine.mode if engine.prepares_gradients else "vjp"
    wrt, optional = check.posed(pose, 1, mode)[2], check.case.optional(pose)
    subject = ModelSubject(check.problem, engine, check.model(pose), wrt, locate=False, optional=optional)
    if result.order == 2:
        second = next(subject.derivatives())
        assert isinstance(second, ModelSubject)
        subject = second
    problem, test = subject.problem, check.graph_test(pose, result.order, mode)
    if problem.open_steps and result.status == "fail":
        raise InputError("its right answer depends on the random numbers or the order of the backend")

    def call_at(inputs: RuntimeValues, seeds: RuntimeValues) -> EngineCall:
        if engine.prepares_gradients:
            return EngineCall("run", test.graph.model, test.feeds(inputs, seeds))
        feeds = {name: inputs[name] for name in required_inputs(subject.model)}
        return EngineCall(
            "jvp" if engine.mode == "forward" else "vjp", subject.model, feeds, seeds, subject.wrt
        )

    other: OtherPoint | None = None
    if result.second_run or result.condition == "other-inputs":
        other = check.other_point(pose, engine)
    witness = None if other else find_witness(subject, result)
    if witness:
        assertions = [_as_given(witness.assertion, test)] if witness.assertion else []
    elif engine.mode == "forward":
        raise InputError("no single call with one set of tangents shows the fault")
    elif other or result.status == "error":
        witness = Witness(subject.cotangents, None)
        assertions = _tables(test, result.tensor, result.in_output) if result.status == "fail" else []
    else:
        raise InputError("no single call for the whole model shows the fault")
    if engine.mode == "forward":
        seeds = subject.nested(witness.seeds)
    else:
        seeds = {name: rebuild(name, like, witness.seeds) for name, like in problem.cotangents.items()}
    return (
        call_at(problem.inputs, seeds),
        assertions,
        call_at(other.inputs, other.cotangents) if other else None,
    )


def _of_one_run(suite: Suite, check: Check, pose: str, record: Record) -> tuple[EngineCall, list[Assertion]]:
    """For a training step, or for a model of which only the outputs are in question."""
    result, engine = record.result, suite.engine
    test = check.graph_test(pose, result.order, engine.mode)
    if test.graph.gradients and not engine.prepares_gradients:
        raise InputError("a training step through a backend's vjp needs gradcheck's own trainer")
    call = EngineCall("run", test.graph.model, test.inputs)
    if result.reason == "timeout":
        return call, []
    try:
        results = engine.run(call.model, call.inputs)
    except BackendError:
        return call, []
    given, allowed = leaves(results), leaves(test.allowed)
    for name, value in leaves(test.expected).items():
        tensor, expected = tensor_of("output", name, test.expected), _within_range(value, test)
        if name not in given or given[name].shape != expected.shape:
            actual = str(given[name].shape) if name in given else "missing"
            return call, [Form(ResultTensor("output", tensor.name), test.expected[tensor.name], None, actual)]
        whole = Close(
            tensor, expected, np.broadcast_to(allowed[name], expected.shape), test.precision, given[name]
        )
        if (whole.wrong & np.isfinite(expected)).any():
            return call, [whole]
    raise InputError("a script makes one plain run of the model, and that does not show the fault")


def _within_range(expected: Array, test: GraphTest) -> Array:
    return np.where(np.abs(expected) <= test.precision.largest, expected, np.nan)


def _tables(test: GraphTest, leaf: str | None, in_output: bool) -> list[Assertion]:
    """For a fault that was not seen again: the tensor at fault, or all of them if there is none."""
    answers = test.answers
    sides: dict[Role, tuple[RuntimeValues, RuntimeValues]] = {
        "output": (answers.outputs, answers.output_allowed),
        "gradient": ({x: answers.gradients[x] for x in test.graph.gradients}, answers.allowed),
    }
    tables, blamed = [], []
    for role, (values, allowed) in sides.items():
        for name, value in leaves(values).items():
            expected = _within_range(value, test)
            bound = np.broadcast_to(leaves(allowed)[name], expected.shape)
            tables.append(Close(tensor_of(role, name, values), expected, bound, test.precision))
            if name == leaf and in_output == (role == "output"):
                blamed.append(tables[-1])
    return [_as_given(table, test) for table in blamed or tables]


def _as_given(assertion: Assertion, test: GraphTest) -> Assertion:
    """A model that computes the gradients has them as outputs."""

    def output(tensor: ResultTensor) -> ResultTensor:
        if tensor.role != "gradient" or not test.graph.cotangents:
            return tensor
        return ResultTensor("output", test.graph.gradients[tensor.name], tensor.item)

    if isinstance(assertion, Sum):
        return replace(
            assertion, weights={output(tensor): part for tensor, part in assertion.weights.items()}
        )
    return replace(assertion, tensor=output(assertion.tensor))
