"""Holding an engine's answer against the oracle."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from weakref import WeakKeyDictionary

import numpy as np

from gradcheck.check.containers import leaves, rebuild
from gradcheck.check.evidence import Evidence, Malformed, wrong_form
from gradcheck.check.problem import Problem, RuntimeValues
from gradcheck.check.subject import Answer, Arrays
from gradcheck.errors import BackendError, UnsupportedError
from gradcheck.numeric import Array, Discrepancy, Excuse, coarsest, compare_output
from gradcheck.oracle import Dispute, RuntimeValue

REFUSALS = (UnsupportedError, BackendError)
"""What an engine raises in place of an answer."""

_RANDOM_SHAPE = (
    "the shape of an output is random, so no cotangent is sure to fit; try feeding the draws as inputs"
)
# A backend's rounding may undo one allowance of a shift, so half of it must still exceed another.
_SURE_SHARE = 0.5
# Each combination of readings takes an evaluation. A node meets two or three disputes at most.
_MOST_DISPUTES = 4
# Elements of a model whose answers are remembered. That copies each, and only small cases have poses.
_MOST_REMEMBERED = 2**16
_WEIGHED: WeakKeyDictionary[Problem, dict[Hashable, Evidence]] = WeakKeyDictionary()


def read_answer(
    problem: Problem,
    outputs: RuntimeValues,
    gradients: RuntimeValues,
    wrt: Sequence[str],
    cotangents: Arrays | None = None,
) -> Answer:
    """What an engine gave, for the problem's own cotangents unless there are others."""
    cotangents = cotangents or problem.flat_cotangents
    claims: dict[str, Array] = {}
    for name in wrt:
        wanted, given = leaves({name: problem.variables[name]}), leaves({name: gradients.get(name)})
        if given and given.keys() != wanted.keys():
            structure = Malformed("gradient", name, "shape", _structure(wanted), _structure(given))
            return Answer(cotangents, outputs=outputs, malformed=structure)
        for leaf, like in wanted.items():
            label = leaf if given else name
            if malformed := wrong_form("gradient", label, like, given.get(leaf), problem.types[name]):
                return Answer(cotangents, outputs=outputs, malformed=malformed)
        claims |= given
    return Answer(cotangents, claims, outputs)


def weigh(problem: Problem, answer: Answer, wrt: Sequence[str]) -> Evidence:
    """Compare the outputs, and unless one is plainly wrong, the gradients.

    The poses of a case mostly give one answer to the bit, which is then weighed once.
    """
    is_ordinary = answer.cotangents is problem.flat_cotangents and answer.only is None
    if not is_ordinary or answer.groups or answer.malformed or problem.function.cost > _MOST_REMEMBERED:
        return _weigh(problem, answer, wrt)
    key = tuple(wrt), _bits(answer.gradients), _bits({name: answer.outputs.get(name) for name in problem.of})
    weighed = _WEIGHED.setdefault(problem, {})
    if key not in weighed:
        weighed[key] = _weigh(problem, answer, wrt)
    return weighed[key]


def _bits(values: Mapping[str, RuntimeValue]) -> Hashable:
    arrays = {name: np.asarray(tensor) for name, tensor in leaves(values).items()}
    return tuple((name, x.dtype, x.shape, x.tobytes()) for name, x in arrays.items())


def _weigh(problem: Problem, answer: Answer, wrt: Sequence[str]) -> Evidence:
    outputs = answer.outputs
    evidence = weigh_outputs(problem, outputs, wrt)
    if any(output.is_disputed for output in evidence.outputs) and _follows_no_reading(problem, outputs):
        evidence = weigh_outputs(problem, outputs, wrt, problem.trace.disputes)
    if evidence.malformed or any(not output.cause and not output.is_imprecise for output in evidence.outputs):
        return evidence
    lost = {output.mismatch.name: output.lost for output in evidence.outputs if output.lost is not None}
    found = weigh_gradients(problem, answer, wrt, lost)
    if (doubt := found.gradients.doubt) and doubt.is_disputed and not evidence.outputs:
        settled = [dispute for dispute in problem.trace.disputes if _would_show(problem, dispute)]
        found = weigh_gradients(problem, answer, wrt, lost, settled) if settled else found
    return replace(found, outputs=evidence.outputs, unrelated=evidence.unrelated)


def weigh_outputs(
    problem: Problem,
    outputs: Mapping[str, RuntimeValue],
    wrt: Sequence[str] = (),
    settled: Collection[Dispute] = (),
) -> Evidence:
    """Compare the outputs alone."""
    if malformed := malformed_output(problem, outputs):
        return Evidence(malformed=malformed)
    related: list[Discrepancy] = []
    unrelated: list[Discrepancy] = []
    for name, event in problem.trace.outputs.items():
        ideal, limits = (
            leaves({name: problem.trace.results[name]}),
            (problem.output_precision(name), event.terms),
        )
        for leaf, given in leaves({name: outputs.get(name)}).items():
            # A backend without a fault draws its own numbers, so it is no witness where there are any.
            witness = None if event.open else ideal[leaf][0, ...]
            if found := compare_output(problem.function, leaf, given, *limits, witness, problem.accepted):
                found = replace(found, cause=_open_choice(problem, name, settled) or found.cause)
                (unrelated if found.cause and event.paths.keys().isdisjoint(wrt) else related).append(found)
    return Evidence(outputs=tuple(related), unrelated=tuple(unrelated))


def weigh_gradients(
    problem: Problem,
    answer: Answer,
    wrt: Sequence[str],
    lost: Mapping[str, Array] | None = None,
    settled: Collection[Dispute] = (),
) -> Evidence:
    """Compare the gradients of `wrt` alone. `lost` marks the outputs that are wrong on any backend.

    In the `settled` disputes, the backend's outputs have shown that it takes the oracle's side.
    """
    if answer.malformed:
        return Evidence(malformed=answer.malformed)
    excused: dict[str, Excuse] = {}
    coarser = {}
    for name in wrt:
        precision = problem.gradient_precision(name)
        outputs = [y for y, event in problem.trace.outputs.items() if name in event.paths]
        causes = list(filter(None, (_open_choice(problem, y, settled) for y in outputs)))
        for claim in map(answer.claim_on, leaves({name: problem.variables[name]})):
            if causes:
                excused[claim] = causes[-1]
            if precision > coarsest([answer.gradients[claim].dtype]):
                coarser[claim] = precision.name
    if answer.cotangents is problem.flat_cotangents and not answer.groups:
        gradient = problem.gradient
    else:
        gradient = answer.measured(problem.function, problem.precisions, problem.seed, problem.accepted)
    comparison = gradient.compare(answer.claims, excused, lost, only=answer.only)
    return answer.counted(Evidence(gradients=comparison, coarser=coarser, may_be_empty=problem.may_be_empty))


def _open_choice(problem: Problem, output: str, settled: Collection[Dispute] = ()) -> Excuse | None:
    """A draw, an order or a reading behind an output that the backend has not shown."""
    for step in problem.open_steps:
        if step in problem.trace.outputs[output].open and step.name not in problem.pins:
            return Excuse("unordered" if step.kernel.unordered else "random", step.description)
    disputes = sorted(problem.trace.outputs[output].disputes.difference(settled))
    return Excuse("disputed", disputes[0].node, disputes[0].why) if disputes else None


def open_shape(problem: Problem) -> Evidence | None:
    """That a backend's outputs may rightly have other shapes, which the cotangents do not fit."""
    if problem.has_random_shape:
        return Evidence(invalid=_RANDOM_SHAPE)
    for dispute in problem.trace.disputes:
        if problem.shifts([dispute]) is None:
            return Evidence(disputed_shape=Excuse("disputed", dispute.node, dispute.why))
    return None


def _follows_no_reading(problem: Problem, outputs: Mapping[str, RuntimeValue]) -> bool:
    """Whether the outputs are wrong however the disputes are settled."""
    disputes, given = problem.trace.disputes, leaves({y: outputs[y] for y in problem.of})
    if len(disputes) > _MOST_DISPUTES or any(dispute.is_open for dispute in disputes):
        return False
    for chosen in (subset for count in range(len(disputes)) for subset in combinations(disputes, count + 1)):
        if (shifts := problem.shifts(chosen)) is not None:
            back = {name: y.astype(np.float64) - shifts[name] for name, y in given.items()}
            if all(
                difference.is_imprecise or not difference.is_disputed
                for difference in _differences(problem, back)
            ):
                return False
    return True


def _would_show(problem: Problem, dispute: Dispute) -> bool:
    """Whether the outputs of a backend that took the other reading would differ."""
    if (shifts := problem.shifts([dispute])) is None:
        return True
    moved = {name: y + _SURE_SHARE * shifts[name] for name, y in problem.function.outputs.items()}
    return bool(_differences(problem, moved))


def _differences(problem: Problem, tensors: Mapping[str, Array]) -> tuple[Discrepancy, ...]:
    outputs = {name: rebuild(name, y, tensors) for name, y in problem.outputs.items()}
    return weigh_outputs(problem, outputs, problem.wrt).outputs


def _structure(tensors: Mapping[str, Array]) -> str:
    return f"a sequence of {len(tensors)}" if any("#" in name for name in tensors) else "a tensor"


def malformed_output(problem: Problem, outputs: Mapping[str, RuntimeValue]) -> Malformed | None:
    given, expected = leaves({name: outputs.get(name) for name in problem.of}), problem.function.outputs
    for name in sorted(given.keys() - expected.keys()):
        return Malformed("output", name, "shape", "none", "one")
    found = (wrong_form("output", name, like, given.get(name)) for name, like in expected.items())
    return next(filter(None, found), None)
