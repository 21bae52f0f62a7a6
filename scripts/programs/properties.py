"""What must hold of the judge's verdicts on one random program."""

from collections.abc import Callable
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any
from unittest import mock

import numpy as np

from gradcheck import Result, gradcheck
from gradcheck.errors import BackendError
from gradcheck.numeric.function import Function
from programs.drawing import draw
from programs.forms import FORMS, Form
from programs.program import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, Program
from programs.rightness import Answer

Judge = Callable[..., Result]

# A program takes about three times as long in PyTorch as in the first two, and twenty times in JAX.
_FORM_SHARES = {"onnx": 0.43, "numpy": 0.39, "torch": 0.17, "jax": 0.01}
_VARIED_SHARE = 0.4
# A solver's gradient is off by up to this many times its tolerance.
SOLVER_MARGIN = 10


@dataclass(frozen=True)
class Verdict:
    question: str
    """`right`, `twin`, or the change that must not turn a pass into a fail."""
    result: Result
    is_wrong: bool
    detail: str = ""


@dataclass
class Trial:
    seed: int
    form: str
    kind: str
    program: Program
    flaw: str | None = None
    """Why the engine's own answer is far off. The judge is then not asked."""
    needed_rtol: bool = False
    verdicts: list[Verdict] = field(default_factory=list)


def with_idle_operations(program: Program, rng: np.random.Generator) -> None:
    """Between one value and all that read it."""
    name = str(rng.choice([*program.inputs, *(node.name for node in program.nodes)]))
    add, count = program.add, len(program.nodes)
    same = [
        lambda: add("mul", name, 1),
        lambda: add("add", name, 0),
        lambda: add("neg", add("neg", name)),
        lambda: add("transpose", add("transpose", name)),
        lambda: add("cast", add("cast", name, to=FLOAT64), to=program.dtype(name)),
    ][rng.integers(5)]()

    def renamed(names: Any) -> list[str]:
        return [same if other == name else other for other in names]

    nodes, idle = program.nodes[:count], program.nodes[count:]
    at = next((at + 1 for at, node in enumerate(nodes) if node.name == name), 0)
    readers = [replace(node, operands=tuple(renamed(node.operands))) for node in nodes[at:]]
    program.nodes, program.outputs = [*nodes[:at], *idle, *readers], renamed(program.outputs)


def with_unrelated_argument(program: Program, rng: np.random.Generator) -> None:
    """Of any type and size, with an output of its own or unused."""
    dtype = (FLOAT64, FLOAT32, FLOAT16, BFLOAT16)[rng.integers(4)]
    size = 1 if dtype == FLOAT16 else rng.choice([1e-20, 1, 1e20])
    name = program.input(rng.normal(size=(3, 3)) * size, dtype)
    if rng.random() < 0.75:
        program.outputs.append(program.add("mul", name, 3))


def with_scaled_outputs(program: Program, rng: np.random.Generator) -> None:
    has_float16 = any(FLOAT16 in (node.dtype, *node.settings.values()) for node in program.nodes)
    factor = 2.0 ** (rng.choice([-1, 1]) * rng.integers(1, 5 if has_float16 else 40))
    program.outputs = [program.add("mul", name, factor) for name in program.outputs]


_EDITS = {
    "idle operations": with_idle_operations,
    "an unrelated argument": with_unrelated_argument,
    "a power-of-two scale": with_scaled_outputs,
}
CHANGES = (*_EDITS, "a smaller budget", "as a model")


def drawn(seed: int) -> Trial:
    rng = np.random.default_rng([seed, 0])
    form = str(rng.choice(list(_FORM_SHARES), p=list(_FORM_SHARES.values())))
    return Trial(seed, form, *draw(rng))


def tried(trial: Trial, judge: Judge = gradcheck) -> Trial:
    """With the verdicts on the right gradient, on a twin and, for some, on a changed program."""
    rng = np.random.default_rng([trial.seed, 1])

    def ask(form: Form) -> Result:
        check = partial(
            judge, form.subject, form.inputs, seed=trial.seed, raise_exception=False, **form.options
        )
        try:
            result = check()
            # A solver that never changes its number of steps is another function than its implicit gradient
            # is for. Its caller is told so, and states its tolerance.
            if rtol := _advised_rtol(trial, result):
                trial.needed_rtol = True
                return check(rtol=rtol)
            return result
        except Exception as error:
            return Result("error", "exception", f"gradcheck() raised {error!r}")

    try:
        form = FORMS[trial.form](trial.program)
    except BackendError:
        return replace(trial, flaw="the engine raises")
    answer = Answer(trial.program, form, rng)
    if flaw := answer.flaw():
        return replace(trial, flaw=flaw)
    right = ask(form)
    verdicts = [Verdict("right", right, _accuses(right)), _on_twin(trial, answer, ask)]
    if right and rng.random() < _VARIED_SHARE:
        verdicts.append(_on_change(trial, rng, ask))
    return replace(trial, verdicts=list(filter(None, verdicts)))


def _advised_rtol(trial: Trial, result: Result) -> float:
    tolerances = [node.settings.get("tolerance", 0) for node in trial.program.nodes]
    is_slight = result.reason == "imprecise" and trial.form != "onnx"
    return SOLVER_MARGIN * max(tolerances) if is_slight else 0


def _accuses(result: Result) -> bool:
    return result.status in ("fail", "error")


def _on_twin(trial: Trial, answer: Answer, ask: Callable[[Form], Result]) -> Verdict | None:
    """A twin may pass only if its tensor has as many unjudged elements as the fault plainly touches."""
    if not (fault := answer.fault()):
        return None
    result = ask(FORMS[trial.form](trial.program, fault))
    touched = fault.factors != 1
    where = "" if touched.all() else np.argwhere(touched)[0].tolist()
    detail = f"{fault.name}{where} times {fault.factors[touched][0]}"
    # The judge draws cotangents of its own, under which the chosen element may happen to cancel.
    for gradient in fault.seen[:1]:
        touched &= answer.is_plain(fault.name, gradient)
        if touched.any():
            left = np.abs(gradient[touched]) / answer.truths[fault.name].terms[touched]
            detail += f", at {left.max():.2g} of its terms"
    unjudged = result.unjudged if fault.name in result.unjudged_tensors else 0
    return Verdict(
        "twin", result, result.status == "error" or (bool(result) and touched.sum() > unjudged), detail
    )


def _on_change(trial: Trial, rng: np.random.Generator, ask: Callable[[Form], Result]) -> Verdict | None:
    change = str(rng.choice(CHANGES[:-1] if trial.form == "onnx" else CHANGES))
    program, budget, detail = deepcopy(trial.program), nullcontext(), ""
    if change in _EDITS:
        _EDITS[change](program, rng)
        detail = "; ".join(str(node) for node in program.nodes if str(node) not in str(trial.program))
    if change == "a smaller budget":
        # Every budget of the judge is divided by what one evaluation costs.
        cost = 2 ** int(rng.choice([16, 20, 24]))
        budget, detail = mock.patch.object(Function, "cost", cost), f"an evaluation costs {cost}"
    try:
        form = FORMS["onnx" if change == "as a model" else trial.form](program)
    except BackendError:  # As onnxruntime does once it has dropped two casts that a Loop reads.
        return None
    if Answer(program, form, rng).flaw():
        return None
    with budget:
        result = ask(form)
    return Verdict(change, result, _accuses(result), detail)
