"""The plainest seeds that show an engine's fault, and what the judge then holds against its answer."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from gradcheck.backends.excerpt import ResultTensor, Role
from gradcheck.check import (
    ALL_TANGENTS,
    Answer,
    Arrays,
    Evidence,
    Malformed,
    ModelSubject,
    RuntimeValues,
    Tangents,
    UnansweredError,
    accuses,
    cotangents_by_condition,
    decide,
    first_answer,
    leaves,
    weighed,
)
from gradcheck.numeric import FLOAT16, Array, Discrepancy, NumericGradient, VariableGroup, step_scales
from gradcheck.report.assertions import Assertion, Close, Form, Sum
from gradcheck.result import Result

# A tensor up to this size is asserted whole. Of a larger one, the worst element is.
_MOST_ASSERTED = 16


@dataclass(frozen=True)
class Witness:
    seeds: Arrays
    """The cotangents or the tangents."""
    assertion: Assertion | None
    """There is none for an exception or a crash."""


def find_witness(subject: ModelSubject, result: Result) -> Witness | None:
    """`None` if no single call fails for the result's reason."""
    if result.reason == "timeout":  # Each try would take as long.
        is_forward = subject.engine.mode == "forward"
        return Witness(Tangents(subject).behind()[0] if is_forward else subject.cotangents, None)
    tries = _pushes(subject, result) if subject.engine.mode == "forward" else _pulls(subject, result)
    other = None
    for seeds, evidence, assertion in tries:
        verdict = decide(evidence)
        if verdict.status == result.status and (assertion or result.status == "error"):
            if verdict.reason == result.reason:
                return Witness(seeds, assertion)
            other = other or (Witness(seeds, assertion) if assertion else None)
    return other


def tensor_of(role: Role, leaf: str, values: RuntimeValues) -> ResultTensor:
    """For the name under which the judge knows a tensor, which may be an item of one of the values."""
    name, item = leaf, []
    while name not in values and "#" in name:
        name, _, index = name.rpartition("#")
        item.append(int(index))
    return ResultTensor(role, name, tuple(reversed(item)))


_Try = tuple[Arrays, Evidence, Assertion | None]


def _pulls(subject: ModelSubject, result: Result) -> Iterator[_Try]:
    special = cotangents_by_condition(subject)
    choices = [special["one-sign"], (subject.cotangents, 1.0)]
    if result.condition in special:
        choices = [special[result.condition]]
    for cotangents, scale in choices:
        seeds = {name: np.asarray(seed * seed.dtype.type(scale)) for name, seed in cotangents.items()}
        try:
            given = subject.vjp(seeds)
        except UnansweredError as error:
            yield seeds, error.evidence, None
            continue
        unscaled = {name: _scaled(claims, 1 / scale) for name, claims in given.gradients.items()}
        answer = replace(given, cotangents=cotangents, gradients=unscaled)
        evidence = _weighed(subject, answer, result)
        assertion = _on_form_or_outputs(subject, answer, evidence)
        if not assertion and (fault := evidence.gradients.fault):
            assertion = _on_gradient(subject, answer, fault, scale)
        yield seeds, evidence, assertion


def _scaled(values: Array, factor: float) -> Array:
    return values if factor == 1 else np.asarray(values.astype(np.promote_types(values.dtype, "f4")) * factor)


def _on_gradient(subject: ModelSubject, answer: Answer, fault: Discrepancy, scale: float) -> Assertion:
    name, variables = fault.mismatch.name, subject.problem.variables
    if _is_one_element(fault) and answer.gradients[name].size <= _MOST_ASSERTED:
        expected, allowed = _measured(subject, answer).expected(name)
        actual = answer.gradients[name].astype(np.float64)
        tensor = tensor_of("gradient", name, variables)
        whole = Close(tensor, expected * scale, allowed * scale, fault.precision, actual * scale)
        # An element that differs and that the judge has not counted is one that it excuses.
        if _is_sound(whole) and whole.wrong.sum() <= (fault.differing or (1,))[0]:
            return whole
    weights = _spread(subject, fault)
    return _sum({tensor_of("gradient", x, variables): part for x, part in weights.items()}, fault, scale)


def _pushes(subject: ModelSubject, result: Result) -> Iterator[_Try]:
    pushes = Tangents(subject)
    for tangents in _tangents(subject, pushes, result):
        try:
            outputs, moved = subject.jvp(tangents)
            cotangents = subject.cotangents if result.status == "error" else pushes.cotangents
        except UnansweredError as error:
            yield tangents, error.evidence, None
            continue
        if isinstance(moved, Malformed):
            answer = Answer(cotangents, outputs=outputs, malformed=moved)
            evidence = subject.weigh(answer)
            yield tangents, evidence, _on_form_or_outputs(subject, answer, evidence)
            continue
        push = _Push(subject, tangents, outputs, moved)
        evidence = _weighed(subject, answer := push.answer(cotangents), result)
        assertion = _on_form_or_outputs(subject, answer, evidence)
        if not assertion and (fault := evidence.gradients.fault):
            assertion = push.assertion(cotangents, fault)
        yield tangents, evidence, assertion


def _tangents(subject: ModelSubject, pushes: Tangents, result: Result) -> Iterator[Arrays]:
    """Ones, then those that were found at fault, and last the direction of a tie."""
    drawn = pushes.behind()[0]
    yield {name: np.ones_like(tangent) for name, tangent in drawn.items()}
    if result.mismatch and not result.in_output:
        tangents, size = pushes.behind(result.mismatch.name, result.mismatch.index)
        yield {name: (tangent / size).astype(tangent.dtype) for name, tangent in tangents.items()}
        yield tangents
    yield drawn
    yield {name: np.zeros_like(tangent) for name, tangent in drawn.items()}
    try:
        fault = first_answer(subject, "forward")[1].gradients.fault
    except UnansweredError:
        return
    if fault and all(part.name in drawn for part in fault.direction):
        weights = _spread(subject, fault)
        yield {name: weights.get(name, np.zeros(x.shape)).astype(x.dtype) for name, x in drawn.items()}


@dataclass(frozen=True)
class _Push:
    """The answer for one set of tangents. Cotangents pick from it what the judge is to look at."""

    subject: ModelSubject
    tangents: Arrays
    outputs: Mapping[str, object]
    moved: Arrays

    def answer(self, cotangents: Arrays) -> Answer:
        steps = {
            name: tangent.reshape(-1).astype(float) * self._step for name, tangent in self.tangents.items()
        }
        slope = {ALL_TANGENTS: np.array([weighed(self.moved, cotangents) * self._step])}
        return Answer(cotangents, slope, self.outputs, groups={ALL_TANGENTS: VariableGroup(steps, 1)})

    @cached_property
    def _step(self) -> float:
        """The multiple of the tangents that differences follow. Beside 1e25, a step of 1 is lost."""
        with np.errstate(all="ignore"):
            fitting = [
                step_scales(self.subject.function, name, slice(None))
                / np.abs(tangent.reshape(-1).astype(float))
                for name, tangent in self.tangents.items()
            ]
        steps = np.concatenate([np.zeros(0), *fitting])
        return float(min(steps[np.isfinite(steps)], default=1.0))

    def assertion(self, cotangents: Arrays, fault: Discrepancy) -> Assertion:
        """On as few elements as still show the fault, found by halving."""
        places = [(name, at) for name, seed in cotangents.items() for at in np.flatnonzero(seed).tolist()]
        while len(places) > 1:
            for half in (places[: len(places) // 2], places[len(places) // 2 :]):
                if found := self._fault(chosen := _only(cotangents, half)):
                    places, cotangents, fault = half, chosen, found
                    break
            else:
                break
        if len(places) == 1 and (found := self._fault(chosen := self._one_hot(*places[0]))):
            cotangents, fault = chosen, found
            if whole := self._whole(places[0][0], fault):
                return whole
        weights = {self._tensor(y): seed.astype(np.float64) for y, seed in cotangents.items() if seed.any()}
        return _sum(weights, fault, 1 / self._step)

    def _whole(self, name: str, fault: Discrepancy) -> Close | None:
        actual = self.moved[name]
        if actual.size > _MOST_ASSERTED:
            return None
        answers = (self.answer(self._one_hot(name, at)) for at in range(actual.size))
        tables = np.array([_measured(self.subject, answer).expected(ALL_TANGENTS) for answer in answers])
        expected, allowed = (tables[:, part].reshape(actual.shape) / self._step for part in (0, 1))
        whole = Close(self._tensor(name), expected, allowed, fault.precision, actual)
        is_accused = (self._fault(self._one_hot(name, at)) for at in np.flatnonzero(whole.wrong).tolist())
        return whole if _is_sound(whole) and all(is_accused) else None

    def _fault(self, cotangents: Arrays) -> Discrepancy | None:
        return self.subject.weigh(self.answer(cotangents)).gradients.fault

    def _one_hot(self, name: str, at: int) -> Arrays:
        return _only({y: np.ones_like(seed) for y, seed in self.subject.cotangents.items()}, [(name, at)])

    def _tensor(self, leaf: str) -> ResultTensor:
        return tensor_of("tangent", leaf, self.subject.problem.cotangents)


def _only(cotangents: Arrays, places: list[tuple[str, int]]) -> Arrays:
    """With zeros in all other places."""
    chosen = {name: np.zeros(seed.shape, seed.dtype) for name, seed in cotangents.items()}
    for name, at in places:
        chosen[name].flat[at] = cotangents[name].flat[at]
    return chosen


def _weighed(subject: ModelSubject, answer: Answer, result: Result) -> Evidence:
    is_about_integers = result.condition == "integer-outputs"
    return (subject.weigh_other_outputs(answer) or Evidence()) if is_about_integers else subject.weigh(answer)


def _on_form_or_outputs(subject: ModelSubject, answer: Answer, evidence: Evidence) -> Assertion | None:
    """If the verdict rests on one of them."""
    problem, verdict = subject.problem, decide(evidence)
    if not accuses(evidence):
        return None
    if (malformed := evidence.malformed) and not verdict.mismatch:
        role: Role = "output" if malformed.role == "state" else malformed.role
        values = problem.variables if role == "gradient" else problem.outputs
        name = tensor_of(role, malformed.name, values).name
        dtype = np.dtype(malformed.expected).name if malformed.reason == "dtype" else None  # type: ignore[call-overload]
        return Form(ResultTensor(role, name), values[name], dtype, str(malformed.given or malformed.reason))
    for fault in evidence.outputs:
        if fault.mismatch is verdict.mismatch:
            return _on_output(subject, answer, fault)
    return None


def _on_output(subject: ModelSubject, answer: Answer, fault: Discrepancy) -> Assertion:
    problem, mismatch = subject.problem, fault.mismatch
    tensor = tensor_of("output", mismatch.name, dict(answer.outputs))
    actual = leaves(answer.outputs)[mismatch.name]
    # In 16 bits, or at a disputed point, a right engine may differ in other elements.
    is_settled = tensor.name in problem.of and fault.precision < FLOAT16 and not problem.trace.disputes
    if is_settled and actual.size <= _MOST_ASSERTED:
        expected, allowed = (
            leaves(table)[mismatch.name] for table in (problem.outputs, problem.output_allowed())
        )
        whole = Close(tensor, expected, np.broadcast_to(allowed, actual.shape), fault.precision, actual)
        if _is_sound(whole):
            return whole
    weights = np.zeros(actual.shape)
    weights[mismatch.index] = 1
    return _sum({tensor: weights}, fault)


def _measured(subject: ModelSubject, answer: Answer) -> NumericGradient:
    return answer.measured(subject.function, subject.precisions, subject.seed)


def _is_one_element(fault: Discrepancy) -> bool:
    return sum(count for _, count in fault.moved) == 1


def _is_sound(whole: Close) -> bool:
    """Whether each element has one right value, and some element is not at it."""
    is_known = (np.abs(whole.expected) <= whole.precision.largest) & np.isfinite(whole.allowed)
    return bool(is_known.all() and whole.wrong.any())


def _spread(subject: ModelSubject, fault: Discrepancy) -> dict[str, Array]:
    """The direction of a fault, in the shapes of the variables that it moves."""
    weights = {part.name: np.zeros(subject.function.point[part.name].shape) for part in fault.direction}
    for part in fault.direction:
        weights[part.name].reshape(-1)[part.indices] = part.weights
    return weights


def _sum(weights: Mapping[ResultTensor, Array], fault: Discrepancy, scale: float = 1.0) -> Sum:
    expected, width = fault.kink or (fault.mismatch.expected, 0.0)
    numbers = expected, width, fault.mismatch.allowed, fault.mismatch.actual
    return Sum(weights, *(float(number) * scale for number in numbers))
