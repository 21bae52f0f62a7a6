"""Reducing one failure. What cannot be removed is its trigger."""

import math
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice

from gradcheck.backends import Engine
from gradcheck.catalog import STATIC, AnyCase, Case, TrainingCase, pose_kind
from gradcheck.errors import InputError
from gradcheck.numeric import is_float_dtype
from gradcheck.result import Result
from gradcheck.suite.causes import circumstances, data, graphs, operands, settings, shapes, sizes
from gradcheck.suite.causes.candidate import Candidate, Edit
from gradcheck.suite.causes.reducer import Effect, OutOfTime, Reducer
from gradcheck.suite.causes.requirements import (
    POSES,
    SIZES,
    VALUES,
    WIRINGS,
    Kind,
    Requirement,
    Trigger,
    topics,
)
from gradcheck.suite.causes.symptoms import TOGETHER, Symptom, reason_of

MOST_REFITS = 24
"""Shapes tried to make one edit valid. A convolution's group, the hardest, needs about 10."""


@dataclass(frozen=True)
class Reduction:
    trigger: Trigger
    candidate: Candidate
    """The smallest that was found to fail in the same way."""
    result: Result
    tried: int
    """How many candidates the backend ran."""
    finished: bool = True
    """False if the time ran out. Conditions may then be missing from the trigger."""


def reduce_failure(
    case: AnyCase,
    dtype: str,
    pose: str,
    engine: Engine,
    result: Result,
    *,
    seed: int = 0,
    seconds: float = math.inf,
    thorough: bool = True,
    known: Collection[Trigger] = (),
) -> Reduction | None:
    """Reduce a `fail` or an `error`. None if it does not happen again.

    Without `thorough` it stops once the trigger is known. It then first tries the `known` triggers, which
    must be those of failures with the same symptom.
    """
    symptom = Symptom.of(result)
    if symptom is None:
        raise InputError(f"only a fail or an error can be reduced, and this is {result.status}")
    candidate = _first_candidate(case, dtype, pose, seed, engine, result)
    if not candidate.check:
        return None
    reducer = Reducer(engine, candidate, result, time.monotonic() + seconds)
    inquiry, finished = _Inquiry(reducer, symptom), False
    with suppress(OutOfTime):
        # At a kink the whole may be excused, and the failure be that of the blamed node alone.
        if not (is_repeated := reducer.shrink([candidate])) and not result.blame:
            return None
        if pose_kind(pose) == "only" and isinstance(case, Case) and result.order == 1:
            everything = replace(candidate, wrt=case.scored(STATIC, engine.mode != "lowered"))
            inquiry.note(POSES["only"], reducer.attempt([everything]))
        if thorough or not any(map(inquiry.confirm_in_any_operator, known)):
            inquiry.emitted = graphs.isolate(reducer, result.blame)
            if not is_repeated and reducer.candidate is candidate:
                return None
            if thorough or not any(map(inquiry.confirm, known)):
                inquiry.explain()
        finished = True
        if thorough:
            inquiry.polish()
    return Reduction(inquiry.trigger, reducer.candidate, reducer.result, reducer.tried, finished)


def _first_candidate(
    case: AnyCase, dtype: str, pose: str, seed: int, engine: Engine, result: Result
) -> Candidate:
    if isinstance(case, TrainingCase):
        return Candidate.of_training(case, dtype, seed)
    assert isinstance(case, Case)
    candidate = Candidate.of(case, dtype, pose, seed, native=engine.mode != "lowered")
    is_rerun = bool(result.second_run) or result.condition == "other-inputs"
    candidate = replace(candidate, redrawn=is_rerun, order=result.order if result.nested else 1)
    return graphs.second_order(candidate) if candidate.check and result.order > candidate.order else candidate


def as_case(reduction: Reduction, engine: Engine) -> Candidate:
    """The reduced candidate in a form that a case file can hold, which always asks for some gradient."""
    reduced = reduction.candidate
    if reduced.wrt:
        return reduced
    for name in (name for name, value in reduced.inputs.items() if is_float_dtype(value.dtype)):
        with suppress(InputError):
            candidate = replace(reduced, wrt=(name,))
            if candidate.check and Symptom.of(candidate.ask(engine)) == Symptom.of(reduction.result):
                return candidate
    return graphs.with_bystander(reduced)


def _edits(candidate: Candidate) -> Iterator[Edit]:
    """Everything that is special about a candidate, from how it is posed to its values."""
    for module in (circumstances, graphs, settings, operands, data):
        yield from module.edits(candidate)


def _probes(candidate: Candidate) -> Iterator[Edit]:
    """The same for what is no simpler once it is gone, such as an absent input."""
    yield from circumstances.probes(candidate)
    yield from data.probes(candidate)
    yield from operands.probes(candidate)


class _Inquiry:
    """Each requirement is tested both ways: the candidate that fails has it, and one without it passes."""

    def __init__(self, reducer: Reducer, symptom: Symptom) -> None:
        self._reducer, self._asked = reducer, symptom.asked
        self._effects: dict[Requirement, Effect] = {}
        self._operators: tuple[str, ...] | None = None
        self.emitted = False

    @property
    def trigger(self) -> Trigger:
        needed = self._with("cured")
        if any(requirement.kind is Kind.SECOND_RUN for requirement in self._asked):
            # Which poses have a second run is the suite's choice.
            needed = [requirement for requirement in needed if requirement not in POSES.values()]
        operators = graphs.operators(self._reducer.candidate) if self._operators is None else self._operators
        reason = reason_of(self._reducer.result)
        # An empty tensor has no element whose tangent could have been given alone.
        asked = [way for way in self._asked if way != TOGETHER or Requirement(Kind.EMPTY) not in needed]
        return Trigger(operators, (*needed, *asked), reason, self.emitted, tuple(self._with("unknown")))

    def note(self, requirement: Requirement, effect: Effect) -> None:
        """A cure stands, however another way of doing without the same thing turns out."""
        if self._effects.get(requirement) != "cured" and (
            effect != "unknown" or requirement not in self._effects
        ):
            self._effects[requirement] = effect

    def confirm(self, known: Trigger) -> bool:
        """Whether this failure needs each requirement of a trigger. One without operators may be any's."""
        candidate, before = self._reducer.candidate, dict(self._effects)
        if known.operators and known.operators != graphs.operators(candidate):
            return False
        available = {edit.requirement.topic: edit for edit in chain(_edits(candidate), _probes(candidate))}
        available |= {edit.requirement.topic: edit for edit in settings.omissions(candidate)}
        for size in (requirement for requirement in known.conditions if requirement.kind in SIZES):
            available[size.topic] = Edit(size, lambda size=size: sizes.below(candidate, size))  # type: ignore[misc]
        wanted = known.needs - self.trigger.needs
        if wanted <= available.keys():
            for edit in (edit for topic, edit in available.items() if topic in wanted):
                self.note(edit.requirement, self._reducer.attempt(_with_refits(edit), keep=False))
            if known.needs <= self.trigger.needs:
                for requirement in (
                    requirement for requirement in known.untested if requirement.topic in available
                ):
                    self.note(requirement, "unknown")
                return True
        self._effects = before
        return False

    def confirm_in_any_operator(self, known: Trigger) -> bool:
        """A fault of the engine's graphs shows in every operator, and need not be isolated in each."""
        is_wiring = any(requirement in WIRINGS.values() for requirement in known.conditions)
        if known.operators or not is_wiring or not self.confirm(known):
            return False
        self._operators = ()
        return True

    def explain(self) -> None:
        """Conditions are measured before the shapes shrink: at the least size, everything looks necessary."""
        reducer = self._reducer
        reducer.attempt(
            shapes.capped(reducer.candidate, sizes.SMALL_AXIS)
        )  # so that all that follows is quick
        reducer.shrink(settings.rewrites(reducer.candidate))
        self._narrow()
        for requirement, effect in self._simplify().items():
            self.note(requirement, effect)
        candidate, self._operators = reducer.candidate, graphs.operators(reducer.candidate)
        untested = topics(self._with("unknown"))
        self._probe(
            edit
            for edit in settings.choices(candidate, at_default=False)
            if edit.requirement.topic in untested
        )
        self._probe(_probes(candidate))
        self._explain_defaults(candidate)
        self._explain_rank(strictly=True)
        if sizes.is_large(reducer.candidate):
            self._explain_size()
        for module in (operands, data):
            if self._is_unexplained:
                self._probe(module.last_resorts(reducer.candidate))
        if self._is_unexplained:
            self._explain_rank(strictly=False)
        if self._is_unexplained:
            self._explain_size()

    def polish(self) -> None:
        """Once the trigger is known, make the candidate short to write."""
        reducer = self._reducer
        self._narrow()
        sizes.shrink(reducer, self._keeps)
        small = reducer.candidate
        self._simplify()
        if reducer.candidate is not small:  # An attribute that has gone may have held some sizes up.
            sizes.shrink(reducer, self._keeps)
        sizes.lower_rank(reducer, self._keeps)
        special = _present(reducer.candidate)
        reducer.shrink(short for short in data.rounded(reducer.candidate) if _present(short) == special)

    def _with(self, effect: Effect) -> list[Requirement]:
        return [requirement for requirement, found in self._effects.items() if found == effect]

    @property
    def _is_unexplained(self) -> bool:
        return not self._asked and all(requirement.minor for requirement in self._with("cured"))

    @property
    def _needs_values(self) -> bool:
        """Then nearly any change may cure it, by moving those values, or an empty axis, out of the way."""
        return any(requirement.kind in (*VALUES, Kind.EMPTY) for requirement in self._with("cured"))

    def _keeps(self, candidate: Candidate) -> bool:
        """Whether it still has what the failure needs, so that a cure is due to what else has changed."""
        needed = topics(self._with("cured")) & _present(self._reducer.candidate)
        return not needed or (bool(candidate.check) and needed <= _present(candidate))

    def _simplify(self) -> dict[Requirement, Effect]:
        """Take every edit that keeps the failure. Gives the effect of each that is left in the end."""
        reducer, taken = self._reducer, set[Requirement]()
        while True:
            start, effects = reducer.candidate, dict[Requirement, Effect]()
            while edit := _next_edit(reducer.candidate, effects, taken):
                before = reducer.candidate, reducer.result
                effects[edit.requirement] = reducer.attempt(_with_refits(edit))
                if len(graphs.operators(reducer.candidate)) > len(graphs.operators(before[0])):
                    reducer.candidate, reducer.result = before  # An upgrade has added some.
                if effects[edit.requirement] == "fails":
                    taken.add(edit.requirement)
            if reducer.candidate is start:
                return effects

    def _probe(self, edits: Iterable[Edit]) -> None:
        for edit in edits:
            is_telling = not self._needs_values or edit.requirement.kind in (Kind.SETTING, Kind.FED)
            candidates = filter(self._keeps, edit.candidates()) if is_telling else ()
            self.note(edit.requirement, self._reducer.probe(candidates))

    def _explain_defaults(self, candidate: Candidate) -> None:
        """An attribute at its default may matter by its absence, or else by its value."""
        if self._needs_values:
            return
        for edit in settings.omissions(candidate):
            if self._reducer.probe(edit.candidates()) == "cured":
                self.note(edit.requirement, "cured")
        absent = {found.subject for found in self._with("cured") if found.kind is Kind.LEFT_OUT}
        choices = settings.choices(candidate, at_default=True)
        self._probe(edit for edit in choices if edit.requirement.subject not in absent)

    def _explain_rank(self, *, strictly: bool) -> None:
        if Requirement(Kind.UNIT_AXIS) in self._with("cured"):
            return
        sizes.lower_rank(self._reducer, self._keeps)
        if rank := sizes.needed_rank(self._reducer, self._keeps, strictly=strictly):
            self.note(rank, "cured")

    def _explain_size(self) -> None:
        sizes.shrink(self._reducer, self._keeps)
        if size := sizes.needed_size(self._reducer, self._keeps):
            self.note(size, "cured")

    def _narrow(self) -> None:
        """Ask for one gradient, and say which ones are at fault if some are not."""
        candidate = self._reducer.candidate
        if len(candidate.wrt) > 1:
            effects = {
                x: self._reducer.attempt([replace(candidate, wrt=(x,))]) for x in reversed(candidate.wrt)
            }
            wrong = [candidate.formal_name(x) for x in candidate.wrt if effects[x] == "fails"]
            if wrong and "cured" in effects.values():
                self.note(Requirement(Kind.GRADIENT_OF, value=" or ".join(wrong)), "cured")


def _next_edit(
    candidate: Candidate, effects: dict[Requirement, Effect], taken: set[Requirement]
) -> Edit | None:
    """Once one kind of value is needed, the later ones only go along with it."""
    has_values = any(
        requirement.kind in VALUES and effect == "cured" for requirement, effect in effects.items()
    )
    for edit in _edits(candidate):
        if edit.requirement not in (*effects, *taken) and not (
            has_values and edit.requirement.kind in VALUES
        ):
            return edit
    return None


def _present(candidate: Candidate) -> set[tuple[Kind, str]]:
    return topics(edit.requirement for edit in chain(_edits(candidate), _probes(candidate)))


def _with_refits(edit: Edit) -> Iterator[Candidate]:
    first = None
    for candidate in edit.candidates():
        first = first or candidate
        yield candidate
    if first and edit.refit:
        yield from islice(shapes.refitted(first), MOST_REFITS)
