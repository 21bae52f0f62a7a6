"""Asking a backend for gradients, and the verdict on what it answers."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import onnx

from gradcheck.backends import Engine
from gradcheck.check.excuses import forward_excuse, nan_excuse, rounding_excuse, selects_past_infinity
from gradcheck.check.leaves import leaves
from gradcheck.check.subject import Subject
from gradcheck.errors import BackendCrashError, BackendError, BackendTimeoutError, UnsupportedError
from gradcheck.graph import required_inputs
from gradcheck.numeric import Array, coarsest, compare_outputs
from gradcheck.oracle import Value
from gradcheck.result import Result

Values = dict[str, Value]

REFUSALS = (UnsupportedError, BackendError)
"""What an engine raises in place of an answer."""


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
    if result.reason == "nan" and selects_past_infinity(subject):
        result = subject.judge.verdict(claims, tainted=True)
    if subject.is_compound and result.reason in ("nan", "wrong-value", "imprecise"):
        return _excused(result, (nan_excuse if result.reason == "nan" else rounding_excuse)(subject))
    if result and any(coarsest([x.dtype]).eps < subject.precision.eps for x in claims.values()):
        note = f"judged at {subject.precision.name}, the coarsest type that the model computes in"
        return replace(result, message=f"{result.message}\n{note}".lstrip())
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
    return _excused(failure, forward_excuse(subject))


def _excused(failure: Result, excuse: str | None) -> Result:
    if excuse is None:
        return failure
    return replace(failure, status="inconclusive", reason=None, message=f"{failure.message}\n{excuse}")
