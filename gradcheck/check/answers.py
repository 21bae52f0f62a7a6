"""Asking a backend for gradients, and the verdict on what it answers."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx

from gradcheck.backends import Engine
from gradcheck.check.leaves import leaves
from gradcheck.check.subject import Subject
from gradcheck.errors import BackendCrashError, BackendError, BackendTimeoutError, UnsupportedError
from gradcheck.graph import all_graphs, required_inputs
from gradcheck.numeric import Array, compare_outputs
from gradcheck.oracle import Evaluator, Value
from gradcheck.result import Result

Values = dict[str, Value]

REFUSALS = (UnsupportedError, BackendError)
"""What an engine raises in place of an answer."""

_RANDOM = ("Random", "Bernoulli", "Multinomial")


def ask(
    subject: Subject, engine: Engine, model: onnx.ModelProto, wrt: Sequence[str]
) -> tuple[Values, Values]:
    """The backend's outputs and gradients for a pose of the subject."""
    feeds = {name: subject.inputs[name] for name in required_inputs(model)}
    return engine.vjp(model, feeds, subject.cotangents, wrt)


def refusal(error: Exception) -> Result:
    """The result for one of `REFUSALS`."""
    if isinstance(error, UnsupportedError):
        return Result("unsupported", None, str(error))
    if isinstance(error, BackendTimeoutError):
        return Result("error", "timeout", str(error))
    return Result("error", "crash" if isinstance(error, BackendCrashError) else "exception", str(error))


def verdict(subject: Subject, outputs: Values, gradients: Values, wrt: Sequence[str]) -> Result:
    """Judge the outputs, and then the gradients."""
    forward = _forward(subject, outputs)
    if forward is not None and forward.reason != "imprecise":
        return forward
    result = judge_gradients(subject, gradients, wrt)
    return forward if forward is not None and result.status != "fail" else result


def judge_gradients(subject: Subject, gradients: Values, wrt: Sequence[str]) -> Result:
    """Judge the gradients of `wrt` alone."""
    claims: dict[str, Array] = {}
    for name in wrt:
        wanted, given = leaves({name: subject.variables[name]}), leaves({name: gradients.get(name)})
        if wanted and not given:
            return Result("fail", "missing", f"gradient of {name}: the backend gave none")
        if given.keys() != wanted.keys():
            message = f"gradient of {name}: expected {_structure(wanted)}, got {_structure(given)}"
            return Result("fail", "shape", message)
        for gradient in given.values():
            if (dtype := subject.types[name]) is not None and gradient.dtype != dtype:
                return Result("fail", "dtype", f"gradient of {name}: expected {dtype}, got {gradient.dtype}")
        claims |= given
    result = subject.judge.verdict(claims)
    if result.reason == "nan" and _selects_past_infinity(subject):
        return subject.judge.verdict(claims, tainted=True)
    return result


def _structure(tensors: Mapping[str, Array]) -> str:
    return f"a sequence of {len(tensors)}" if any("#" in name for name in tensors) else "a tensor"


def _forward(subject: Subject, outputs: Values) -> Result | None:
    given = leaves({name: outputs.get(name) for name in subject.of})
    if odd := sorted(given.keys() ^ subject.function.outputs.keys()):
        problem = "there should be none" if odd[0] in given else "the backend gave none"
        return Result("fail", "forward", f"forward output {odd[0]}: {problem}")
    failure = compare_outputs(subject.function, given, subject.precision)
    if failure is None or failure.reason != "forward":
        return failure
    if excuse := _forward_excuse(subject):
        return replace(failure, status="inconclusive", reason=None, message=f"{failure.message}\n{excuse}")
    return failure


def _forward_excuse(subject: Subject) -> str | None:
    """Why no backend could be expected to give the oracle's outputs."""
    for node in (node for graph in all_graphs(subject.model.graph) for node in graph.node):
        if node.op_type.startswith(_RANDOM):
            return f"{node.op_type} draws other numbers on each backend; try feeding its output as an input"
        name = node.output[0]
        unpinned = node.op_type == "Dropout" and name not in subject.pins
        if unpinned and any(key.endswith(name) and not x.all() for key, x in subject.branches.items()):
            return "the backend's Dropout mask cannot be seen; try training_mode = false"
    if subject.pins or not subject.is_compound:
        return None
    ideal = leaves(Evaluator(subject.model, rounded=True).run(subject.inputs, subject.of))
    alike = ideal.keys() == subject.function.outputs.keys()
    if alike and compare_outputs(subject.function, ideal, subject.precision) is None:
        return None
    name = subject.precision.name
    return f"the model overflows or loses this output in {name} on any backend; try smaller inputs"


def _selects_past_infinity(subject: Subject) -> bool:
    """Whether a Where chooses between computed branches that are not finite. 0 × inf is then a convention."""
    nodes = subject.model.graph.node
    varying = set(subject.wrt)
    for node in nodes:
        if not varying.isdisjoint(node.input):
            varying.update(node.output)
    choices = {name for node in nodes if node.op_type == "Where" for name in node.input[1:]}
    values = subject.evaluator.run(subject.inputs, sorted(choices & varying & subject.computed))
    return not all((np.abs(value) <= subject.precision.largest).all() for value in values.values())
