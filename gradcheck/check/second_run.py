"""Whether a prepared model is still right once it has run on other inputs.

It runs on those, then on the problem's, and then on the others again. The answer in the middle is judged, and
the two around it must agree. So a sound backend costs no further model and no further finite differences.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx

from gradcheck.backends import Engine
from gradcheck.check.answers import REFUSALS, Answer, answer, weigh
from gradcheck.check.evidence import Evidence
from gradcheck.check.leaves import leaves, rebuild
from gradcheck.check.problem import Problem, Values
from gradcheck.check.verdict import decide
from gradcheck.errors import InputError, UnsupportedError
from gradcheck.numeric import signed_uniform
from gradcheck.oracle import Value, tensors_of
from gradcheck.protos import required_inputs
from gradcheck.result import SecondRun


@dataclass(frozen=True)
class OtherPoint:
    """Valid inputs and cotangents that are not the problem's."""

    differs_in: SecondRun
    inputs: Values
    cotangents: Values


def other_point(problem: Problem, inputs: Values) -> OtherPoint | None:
    """The point with these inputs, unless the oracle refuses them or they leave an output empty."""
    try:
        outputs = problem.evaluator.run(inputs, problem.of)
    except InputError:
        return None
    if _sizes(outputs).count(0) > _sizes(problem.cotangents).count(0):
        return None
    rng, cotangents = np.random.default_rng(problem.seed), {}
    for name, output in outputs.items():
        dtype = problem.types[name] or next((it.dtype for it in tensors_of(problem.cotangents[name])), None)
        drawn = {y: signed_uniform(rng, it.shape).astype(dtype) for y, it in leaves({name: output}).items()}
        cotangents[name] = rebuild(name, output, drawn)
    alike = _shapes(inputs) == _shapes(problem.inputs) and _shapes(outputs) == _shapes(problem.cotangents)
    return OtherPoint("values" if alike else "sizes", inputs, cotangents)


def answer_after(
    other: OtherPoint, problem: Problem, engine: Engine, model: onnx.ModelProto, wrt: Sequence[str]
) -> Answer:
    """The answer of a model that has run before. It counts against a backend only if a new model is right."""
    used = _UsedModel(engine, other)
    later = answer(problem, used, model, wrt)
    if not used.is_prepared or (used.is_steady and decide(later.evidence)):
        return later
    if (
        other.differs_in == "values"
        and not used.answers
        and isinstance(later.evidence.refusal, UnsupportedError)
    ):
        return later
    first = answer(problem, engine, model, wrt)
    if not decide(first.evidence):
        return first
    if not used.answers:
        return replace(first, evidence=replace(first.evidence, refused_other=other.differs_in))
    if decide(later.evidence):
        fed = {name: other.inputs[name] for name in required_inputs(model)}
        there = Problem(problem.model, problem.inputs | fed, problem.wrt, cotangents=other.cotangents)
        if not decide(weigh(there, *used.answers[0], wrt)):
            return first
        again = Evidence(refusal=used.refusal) if used.refusal else weigh(there, *used.answers[1], wrt)
        later = Answer(again, there)
    if decide(later.evidence).status in ("pass", "inconclusive"):
        return first
    return replace(later, evidence=replace(later.evidence, second_run=other.differs_in))


class _UsedModel:
    """An engine whose every answer lies between two for the other point, from one prepared model."""

    def __init__(self, engine: Engine, other: OtherPoint) -> None:
        self._engine, self._other = engine, other
        self.is_prepared = False
        self.answers: list[tuple[Values, Values]] = []
        self.refusal: Exception | None = None

    @property
    def is_steady(self) -> bool:
        if len(self.answers) < 2:
            return False
        before, after = ([leaves(values) for values in pair] for pair in self.answers)
        return all(
            a.keys() == b.keys()
            and all(np.asarray(a[it]).tobytes() == np.asarray(b[it]).tobytes() for it in a)
            for a, b in zip(before, after, strict=True)
        )

    def vjp(
        self,
        model: onnx.ModelProto,
        inputs: Mapping[str, Value],
        cotangents: Mapping[str, Value],
        wrt: Sequence[str],
    ) -> tuple[Values, Values]:
        run = self._engine.prepare_vjp(model, cotangents, wrt)
        other = {name: self._other.inputs[name] for name in inputs}, self._other.cotangents
        self.is_prepared, self.answers, self.refusal = True, [], None
        self.answers.append(run(*other))
        found = run(inputs, cotangents)
        try:
            self.answers.append(run(*other))
        except REFUSALS as error:
            self.refusal = error
        return found


def _sizes(values: Values) -> list[int]:
    return [x.size for x in leaves(values).values()]


def _shapes(values: Values) -> dict[str, tuple[int, ...]]:
    return {name: x.shape for name, x in leaves(values).items()}
