"""What it takes to show a failure without gradcheck: one call, and what it should give."""

from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
import onnx

from gradcheck.backends.values import Value
from gradcheck.check import ModelSubject
from gradcheck.check.forward import Tangents
from gradcheck.check.leaves import leaves, rebuild
from gradcheck.check.problem import Problem, Values
from gradcheck.check.trial import Trial
from gradcheck.errors import BackendError, InputError
from gradcheck.protos import output_names
from gradcheck.report.text import purpose, verdict
from gradcheck.result import Result
from gradcheck.suite import CaseCheck, Check, Record, Suite

SLOPE = "sum of cotangents times tangents"


@dataclass(frozen=True)
class Wanted:
    """The right answer for one tensor."""

    value: Value
    """NaN where no single one is right."""
    allowed: Value
    dtype: str | None = None
    refused: Value = None
    """At a kink: the answer that was found invalid."""


@dataclass(frozen=True)
class Reproduction:
    heading: str
    call: Literal["run", "vjp", "jvp"]
    model: onnx.ModelProto
    inputs: Values
    wanted: dict[str, Wanted]
    """By output, `gradient of x`, `tangent of y` or `SLOPE`. Empty where any answer would do."""
    cotangents: Values = field(default_factory=dict)
    wrt: list[str] = field(default_factory=list)
    tangents: Values = field(default_factory=dict)
    other: Values | None = None
    """Inputs on which the prepared model runs before and after."""


def reproduction(suite: Suite, check: Check, pose: str, record: Record, remark: str = "") -> Reproduction:
    """It raises `InputError` if no single call can show the fault."""
    result, engine = record.result, suite.engine
    if result.condition:
        raise InputError(f"a script makes one ordinary call, and the fault needs another: {result.condition}")
    mode = engine.mode if engine.prepares_gradients else "vjp"
    problem = check.posed(pose, result.order, mode)[0] if isinstance(check, CaseCheck) else None
    if problem and problem.open_steps and result.status == "fail":
        raise InputError("its right answer depends on the random numbers or the order of the backend")
    if mode == "vjp" and not problem:
        raise InputError("a training step through a backend's vjp needs gradcheck's own trainer")
    trial = check.trial(pose, result.order, mode)
    if not problem and not _fails_at_once(suite, trial):
        raise InputError("a script runs one plain training step, and that does not show the fault")

    about = "\n".join(filter(None, (remark, purpose(record), suite.backend.whose_gradients)))
    heading = f"{record.id}: {verdict(result)}\n{about}\n\n{record.message}\n"
    found = Reproduction(heading, "run", trial.graph.model, trial.inputs, {})
    if problem and engine.mode == "forward":
        found = _pushed(
            found, ModelSubject(problem, engine, found.model, list(trial.graph.gradients)), result
        )
    elif problem and mode == "vjp":
        found = replace(found, call="vjp", cotangents=problem.cotangents, wrt=list(trial.graph.gradients))
    elif isinstance(check, CaseCheck) and result.second_run and (other := check.other_point(pose, engine)):
        feeds = other.inputs | {name: other.cotangents[y] for y, name in trial.graph.cotangents.items()}
        found = replace(found, other={name: feeds[name] for name in trial.inputs})
    if result.status != "fail" or found.wanted:
        return found
    wanted = _wanted(trial, result, problem)
    if found.call == "jvp":  # It gives no gradients.
        wanted = {name: it for name, it in wanted.items() if name in trial.answers.outputs}
    return replace(found, wanted=wanted)


def _pushed(found: Reproduction, subject: ModelSubject, result: Result) -> Reproduction:
    mismatch, wanted, cotangents = None if result.in_output else result.mismatch, {}, {}
    pushed, problem = Tangents(subject), subject.problem
    tangents, size = pushed.behind(mismatch.name, mismatch.index) if mismatch else pushed.behind()
    if mismatch:
        if np.isnan(mismatch.expected) or abs(mismatch.actual - mismatch.expected) <= mismatch.allowed:
            raise InputError(
                "the fault is in how the elements of a tie share a slope, which takes several calls"
            )
        cotangents = {y: rebuild(y, like, pushed.cotangents) for y, like in problem.cotangents.items()}
        wanted[SLOPE] = Wanted(np.array(size * mismatch.expected), np.array(abs(size) * mismatch.allowed))
    elif result.status == "fail" and not result.in_output:
        for y, like in problem.cotangents.items():
            if result.tensor in leaves({y: like}) and isinstance(like, np.ndarray):
                wanted[f"tangent of {y}"] = Wanted(np.full(like.shape, np.nan), np.zeros(()), like.dtype.name)
    return replace(found, call="jvp", tangents=subject.nested(tangents), cotangents=cotangents, wanted=wanted)


def _fails_at_once(suite: Suite, trial: Trial) -> bool:
    """A training case takes several steps, of which a script has the first."""
    try:
        results = suite.engine.run(trial.graph.model, trial.inputs)
    except BackendError:
        return True
    return not all(
        name in results
        and np.shape(results[name]) == np.shape(trial.expected[name])
        and np.all(np.abs(results[name] - trial.expected[name]) <= trial.allowed[name])
        for name in output_names(trial.graph.model)
    )


def _wanted(trial: Trial, result: Result, problem: Problem | None) -> dict[str, Wanted]:
    """For the tensor at fault, or for all of them if there is none."""
    mismatch, largest = result.mismatch, trial.precision.largest
    dtypes = {name: problem.types[x] for x, name in trial.graph.gradients.items()} if problem else {}
    outputs = {y: y for y in trial.answers.outputs} if result.in_output else trial.graph.gradients
    tensor = result.tensor or ""
    blamed = [outputs[name] for name in (tensor, tensor.rpartition("#")[0]) if name in outputs][:1]
    found = {}
    for name in blamed or trial.expected:
        value, allowed, refused = trial.expected[name], trial.allowed[name], None
        if not isinstance(value, list | None):
            value = np.where(np.abs(value) <= largest, value, np.nan)
            allowed = np.array(np.broadcast_to(allowed, value.shape), np.float64)
            if mismatch and blamed and value.shape == mismatch.shape:
                at = mismatch.index
                if np.isnan(value[at]) and not mismatch.actual_values:
                    raise InputError("the fault is at a kink of a tensor too large to have been kept")
                if np.isnan(value[at]):
                    refused = np.reshape(mismatch.actual_values, mismatch.shape)
                elif abs(mismatch.actual - value[at]) <= allowed[at]:
                    allowed[at] = mismatch.allowed  # the judge's second look is finer than the table
        dtype = dtypes.get(name)
        found[name] = Wanted(value, allowed, None if dtype is None else dtype.name, refused)
    return found
