"""Shrinking a failure while it fails in the same way. What cannot be removed is its trigger."""

import math
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Literal

from gradcheck.backends import Engine
from gradcheck.catalog import STATIC, Case
from gradcheck.catalog.case import pose_kind
from gradcheck.errors import InputError
from gradcheck.numeric import is_float
from gradcheck.protos import operator_of, subgraphs
from gradcheck.result import Result
from gradcheck.suite.causes import edits, nodes, shapes
from gradcheck.suite.causes.conditions import FED, LONG_AXIS, MANY_ELEMENTS, POSES, SECOND_RUNS
from gradcheck.suite.causes.edits import Edit
from gradcheck.suite.causes.question import Question
from gradcheck.suite.causes.symptoms import Symptom, is_slight, reason_of
from gradcheck.suite.records import Condition, Trigger

SMALL_AXIS = 8
"""An axis that must be longer than this is a matter of size. Windows and groups need shorter ones."""

FEW_ELEMENTS = 31
"""The same for a tensor's elements: vector loops take 32 at a time, and few cases need more."""

MOST_REFITS = 24
"""Shapes tried to make one edit valid. A convolution's group, the hardest, needs about 10."""

Effect = Literal["fails", "cured", "unknown"]


@dataclass(frozen=True)
class Reduction:
    trigger: Trigger
    question: Question
    """The smallest that was found to fail in the same way."""
    result: Result
    tried: int
    """How many questions the backend was asked."""
    finished: bool = True
    """False if the time ran out. Conditions may then be missing from the trigger."""


def reduce_failure(
    case: Case,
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
    must be those of failures with the same symptom. The engine should be isolated, since it may crash.
    """
    symptom = Symptom.of(result)
    if symptom is None:
        raise InputError(f"only a fail or an error can be reduced, and this is {result.status}")
    native = engine.mode != "lowered"
    question = Question.of(case, dtype, pose, seed, native=native)
    question = replace(question, redrawn=bool(result.second_run))
    if question.check and result.order > 1:
        question = nodes.second_order(question)
    if not question.check:
        return None
    search = _Search(engine, question, result, time.monotonic() + seconds)
    with suppress(_OutOfTime):
        if search.attempt([question], force=True) != "fails":
            return None
        if pose_kind(pose) == "only" and result.order == 1:
            everything = replace(question, wrt=case.scored(STATIC, native))
            search.measure(Edit(POSES["only"], lambda: [everything]))
        search.isolate()
        if thorough or not any(map(search.confirm, known)):
            search.simplify(thorough)
        search.finished = True
    return Reduction(search.trigger, search.question, search.result, search.tried, search.finished)


def as_case(reduction: Reduction, engine: Engine) -> Question:
    """The reduced question in a form that a case file can hold, which always asks for some gradient."""
    question = reduction.question
    if question.wrt:
        return question
    for name in (name for name, value in question.inputs.items() if is_float(value.dtype)):
        with suppress(InputError):
            candidate = replace(question, wrt=(name,))
            if candidate.check and Symptom.of(candidate.ask(engine)) == Symptom.of(reduction.result):
                return candidate
    return nodes.with_bystander(question)


def _operators(question: Question) -> tuple[str, ...]:
    return tuple(dict.fromkeys(operator_of(it) for it in question.nodes if it.op_type != "Constant"))


class _OutOfTime(Exception):
    pass


class _Search:
    def __init__(self, engine: Engine, question: Question, result: Result, deadline: float) -> None:
        self.question, self.result, self.tried, self.finished = question, result, 0, False
        self._engine, self._first, self._deadline = engine, result, deadline
        self._needed: dict[str, Condition] = {}
        self._outcomes: dict[str, Effect] = {}
        self._emitted = False

    @property
    def trigger(self) -> Trigger:
        conditions = list(self._needed.values())
        if self._first.second_run:  # Which poses have a second run is the suite's choice.
            conditions = [condition for condition in conditions if condition not in POSES.values()]
            conditions.append(SECOND_RUNS[self._first.second_run])
        major = [condition for condition in conditions if not condition.minor]
        operators = _operators(self.question)
        return Trigger(operators, tuple(major or conditions), reason_of(self.result), self._emitted)

    def attempt(self, candidates: Iterable[Question], *, force: bool = False, keep: bool = True) -> Effect:
        """Ask the first candidate that is valid, and go on from it if it fails in the same way."""
        for candidate in candidates:
            if time.monotonic() > self._deadline:
                raise _OutOfTime
            if not candidate.check or not (force or candidate.is_finite or not self.question.is_finite):
                continue
            key = _fingerprint(candidate)
            if self._outcomes.get(key, "fails") != "fails":
                return self._outcomes[key]
            self.tried += 1
            try:
                result = candidate.ask(self._engine, in_full=bool(self._first.second_run))
            except InputError:  # The rules have no gradient for it.
                continue
            self._outcomes[key] = outcome = self._outcome(result)
            if outcome == "fails" and keep:
                self.question, self.result = candidate, result
            return outcome
        return "unknown"

    def _outcome(self, result: Result) -> Effect:
        if Symptom.of(result) == Symptom.of(self.result) and result.second_run == self._first.second_run:
            # A small case may fail by its rounding, when the fault that was being followed has gone.
            return "unknown" if is_slight(result) and not is_slight(self._first) else "fails"
        return "unknown" if result.status in ("inconclusive", "unsupported") else "cured"

    def measure(self, edit: Edit, *, keep: bool = True) -> Effect:
        """Remove a condition, or find that the failure needs it."""
        before = self.question, self.result
        outcome = self.attempt(_with_refits(edit), keep=keep and edit.keep)
        if len(_operators(self.question)) > len(_operators(before[0])):  # An upgrade may add some.
            self.question, self.result = before
        subject = edit.subject or edit.condition.words
        if outcome == "cured":
            self._needed[subject] = edit.condition
        elif outcome == "fails" and self._needed.get(subject) == edit.condition:
            del self._needed[subject]
        return outcome

    def isolate(self) -> None:
        """Get down to one node, or else to as few as fail together."""
        blame, whole = self._first.blame, self.question
        if self._engine.mode == "lowered" and blame and not self._first.second_run:
            original = self.result
            for candidate in nodes.emitted_nodes(whole, blame):
                # A gradient that is NaN or misshapen starts as an output that is simply wrong.
                self.result = Result("fail", "forward") if original.status == "fail" else original
                if self.attempt([candidate], force=True) == "fails":
                    self._emitted = blame.emitted
                    return
            self.result = original
        if len(whole.nodes) == 1 and not whole.nodes[0].domain and not any(subgraphs(whole.nodes[0])):
            return
        if not self._any(nodes.single_nodes(whole, blame)):
            while len(self.question.nodes) > 1 and self._any(nodes.fewer_nodes(self.question)):
                pass

    def _any(self, candidates: Iterable[Question]) -> bool:
        return any(self.attempt([candidate]) == "fails" for candidate in candidates)

    def confirm(self, known: Trigger) -> bool:
        """Whether this failure needs each condition of a trigger. One without operators may be any's."""
        if known.operators and known.operators != self.trigger.operators:
            return False
        before, wanted = dict(self._needed), {it.words for it in known.conditions}
        wanted -= {it.words for it in self.trigger.conditions}
        available = {it.condition.words: it for it in chain(edits.edits(self.question), self._sizes(known))}
        if wanted <= available.keys() and all(
            self.measure(available[words], keep=False) == "cured" for words in sorted(wanted)
        ):
            return True
        self._needed = before
        return False

    def _sizes(self, known: Trigger) -> Iterator[Edit]:
        """The known conditions of size that this question meets, each with the question cut to below it."""
        question = self.question
        for condition in known.conditions:
            if measure := {LONG_AXIS: _longest, MANY_ELEMENTS: _largest}.get(condition.words):
                limit = int(condition.value)
                caps = (limit >> halvings for halvings in range(limit.bit_length()))
                cut = (it for cap in caps for it in shapes.capped(question, cap) if measure(it) <= limit)
                if measure(question) > limit:
                    yield Edit(condition, lambda cut=cut: cut)  # type: ignore[misc]

    def simplify(self, thorough: bool) -> None:
        self.attempt(shapes.capped(self.question, SMALL_AXIS))  # so that all that follows is quick
        kept = self._edit(None)
        self._try_storing()
        if thorough or _is_large(self.question) or self._is_unexplained:
            self._narrow()
            self._shrink()
            small = self.question
            self._edit(kept)
            if self.question is not small:  # An attribute that has gone may have held some sizes up.
                self._shrink()
            self._explain_size()
            for edit in edits.last_resorts(self.question):
                if self._is_unexplained:
                    self.measure(edit)

    @property
    def _is_unexplained(self) -> bool:
        return all(it.minor for it in self._needed.values())

    def _edit(self, only: set[str] | None) -> set[str]:
        """Try each edit, until none is left that has not been tried since the last change."""
        done: set[tuple[str, str]] = set()
        stuck: set[tuple[str, str]] = set()
        while True:
            todo = {(it.condition.words, it.condition.value): it for it in edits.edits(self.question)}
            todo = {key: it for key, it in todo.items() if only is None or key[0] in only}
            if (key := next((it for it in todo if it not in done and it not in stuck), None)) is None:
                break
            if (outcome := self.measure(todo[key])) == "fails":
                done.add(key)
                stuck.clear()  # One attribute may have been all that made another one necessary.
            else:
                (done if outcome == "cured" else stuck).add(key)
        present = {it.condition.words for it in edits.edits(self.question)}
        measured = {words for words, _ in done}
        for subject, condition in list(self._needed.items()):
            if condition.words in measured - present:
                del self._needed[subject]
        return present

    def _try_storing(self) -> None:
        """Many importers take weights only from initializers."""
        question = self.question
        weights = frozenset(question.origin.weights).intersection(question.inputs)
        if "weights" in question.origin.poses() and weights and question.pose == STATIC:
            stored = replace(question, stored=weights)
            if weights != question.inputs.keys():
                self.measure(Edit(FED, lambda: [stored]), keep=False)

    def _narrow(self) -> None:
        """Ask for one gradient, and say which ones are at fault if some are not."""
        question = self.question
        if len(question.wrt) > 1:
            alone = {name: replace(question, wrt=(name,)) for name in question.wrt}
            outcomes = {name: self.attempt([it]) for name, it in reversed(alone.items())}
            wrong = [edits.formal_name(question, name) for name in alone if outcomes[name] == "fails"]
            if wrong and "cured" in outcomes.values():
                self._needed["wrt"] = Condition("the gradient of {}", " or ".join(wrong), minor=True)

    def _shrink(self) -> None:
        for most in (1, 2):
            if self.attempt(shapes.capped(self.question, most)) == "fails":
                break
        settled: set[tuple[shapes.Axis, ...]] = set()
        while group := next((it for it in shapes.linked_axes(self.question) if it not in settled), None):
            settled.add(group)
            self._shorten(group)
        while self._any(shapes.lower_ranks(self.question)):
            pass

    def _shorten(self, group: tuple[shapes.Axis, ...]) -> None:
        """Bisect for the shortest length that fails. The element at fault may be at either end."""
        low, size = 0, 1
        while low < size < (high := shapes.axes_of(self.question)[group[0]]):
            sizes = dict.fromkeys(group, size)
            outcome = self.attempt(shapes.resized(self.question, sizes))
            if outcome == "cured" and high <= SMALL_AXIS:
                outcome = self.attempt(shapes.resized(self.question, sizes, tail=True))
            low, high = (low, size) if outcome == "fails" else (size, high)
            size = low + 1 if high <= SMALL_AXIS else (low + high) // 2

    def _explain_size(self) -> None:
        """Name the size or the rank below which the failure goes away."""
        question = self.question
        sizes = shapes.axes_of(question)
        shorter = (
            group
            for group in shapes.linked_axes(question)
            if sizes[group[0]] > 1
            and self.attempt(shapes.resized(question, dict.fromkeys(group, sizes[group[0]] - 1)), keep=False)
            == "cured"
        )
        group = next(shorter, None)
        if group and _is_large(question):
            if self._trades(group):
                self._needed["size"] = Condition(MANY_ELEMENTS, str(_largest(self.question) - 1))
            elif sizes[group[0]] > SMALL_AXIS:
                self._needed["size"] = Condition(LONG_AXIS, str(sizes[group[0]] - 1))
        elif group:
            name, axis = group[0]
            words = f"axis {{}} of {edits.formal_name(question, name)} longer than {sizes[group[0]] - 1}"
            self._needed["size"] = Condition(words, str(axis), minor=True)
        elif self.attempt(shapes.capped(question, SMALL_AXIS), keep=False) == "cured":
            # An error that grows with the size has no sharp threshold.
            self._needed["size"] = Condition(LONG_AXIS, str(SMALL_AXIS))
        elif self.attempt(shapes.lower_ranks(question), keep=False) == "cured":
            rank = max(value.ndim for value in question.values.values())
            self._needed["size"] = Condition("rank {}", str(rank), minor=True)

    def _trades(self, group: tuple[shapes.Axis, ...]) -> bool:
        """Whether a long axis can be traded for another one, so that what counts is the elements."""
        question, (name, axis) = self.question, group[0]
        shape = question.values[name].shape
        alike = [it for it, value in question.values.items() if value.shape == shape]
        half = next(shapes.resized(question, dict.fromkeys(group, (shape[axis] + 1) // 2)))
        others = [it for it in shapes.linked_axes(half) if set(it).isdisjoint(group) and name in dict(it)]
        doubled = (
            next(shapes.resized(half, dict.fromkeys(it, 2 * shapes.axes_of(half)[it[0]]))) for it in others
        )
        stacked = shapes.with_values(half, {it: half.values[it][None] for it in alike})
        doubled_in_front = shapes.resized(stacked, {(it, 0): 2 for it in alike})
        if self.attempt(chain(doubled, doubled_in_front), keep=False) != "fails":
            return False
        # Along one axis, the count at which it starts can be found exactly.
        flat = {it: question.values[it].reshape([1] * (len(shape) - 1) + [-1]) for it in alike}
        if max(shape) < math.prod(shape) and self.attempt([shapes.with_values(question, flat)]) == "fails":
            self._shrink()
        return True


def _with_refits(edit: Edit) -> Iterator[Question]:
    first = None
    for candidate in edit.candidates():
        first = first or candidate
        yield candidate
    if first and edit.refit:
        yield from islice(shapes.refitted(first), MOST_REFITS)


def _fingerprint(question: Question) -> str:
    values = tuple((name, it.shape, it.dtype, it.tobytes()) for name, it in question.values.items())
    return str(
        hash((question.case.model, values, question.wrt, question.constants, question.stored, question.pose))
    )


def _longest(question: Question) -> int:
    return max(shapes.axes_of(question).values(), default=0)


def _largest(question: Question) -> int:
    return max((value.size for value in question.values.values()), default=0)


def _is_large(question: Question) -> bool:
    return _longest(question) > SMALL_AXIS or _largest(question) > FEW_ELEMENTS
