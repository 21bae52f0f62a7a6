"""The reducer: it holds the smallest candidate that fails, and tries others against one predicate."""

import time
from collections.abc import Iterable, Iterator
from typing import Literal

from gradcheck.backends import Engine
from gradcheck.errors import InputError
from gradcheck.result import Result
from gradcheck.suite.causes.candidate import Candidate
from gradcheck.suite.causes.symptoms import Symptom, is_slight, kind_of

Effect = Literal["fails", "cured", "unknown"]
"""`cured` is a pass. Another failure, a refusal, or no valid candidate at all is `unknown`."""


class OutOfTime(Exception):
    pass


class Reducer:
    """It knows nothing of operators or shapes. The engine should be isolated, since it may crash."""

    def __init__(self, engine: Engine, candidate: Candidate, result: Result, deadline: float) -> None:
        self.engine, self.candidate, self.result, self.tried = engine, candidate, result, 0
        self._first, self._deadline = result, deadline
        self._answers: dict[int, Result | None] = {}

    def attempt(self, candidates: Iterable[Candidate], *, keep: bool = True) -> Effect:
        """Ask the first candidate that is valid, and go on from it if it fails in the same way."""
        return next(self._effects(candidates, keep), "unknown")

    def shrink(self, candidates: Iterable[Candidate]) -> bool:
        """Go on from the first candidate that fails in the same way, if there is one."""
        return "fails" in self._effects(candidates, keep=True)

    def probe(self, candidates: Iterable[Candidate]) -> Effect:
        """Whether any candidate passes. None is kept."""
        found: Effect = "unknown"
        for effect in self._effects(candidates, keep=False):
            if effect == "cured":
                return effect
            found = "fails" if effect == "fails" else found
        return found

    def ask(self, candidate: Candidate) -> Result | None:
        """None if it is no valid candidate."""
        if time.monotonic() > self._deadline:
            raise OutOfTime
        if (key := _fingerprint(candidate)) not in self._answers:
            in_full = bool(self._first.second_run) or self._first.condition == "other-inputs"
            try:
                self._answers[key] = candidate.ask(self.engine, in_full=in_full) if candidate.check else None
            except InputError:  # The rules have no gradient for it.
                self._answers[key] = None
            self.tried += self._answers[key] is not None
        return self._answers[key]

    def _effects(self, candidates: Iterable[Candidate], keep: bool) -> Iterator[Effect]:
        for candidate in candidates:
            if candidate.check and self.candidate.is_finite and not candidate.is_finite:
                continue
            if (result := self.ask(candidate)) is None:
                continue
            effect = self._effect(candidate, result)
            if effect == "fails" and keep:
                self.candidate, self.result = candidate, result
            yield effect

    def _effect(self, candidate: Candidate, result: Result) -> Effect:
        if Symptom.of(result) == Symptom.of(self.result):
            if not self._is_same_harm(result):
                return "unknown"
            # A small case may fail by its rounding, when the fault that was being followed has gone.
            return "unknown" if is_slight(result) and not is_slight(self._first) else "fails"
        is_telling = self.result.status == "error" or self.candidate.is_trivial or not candidate.is_trivial
        return "cured" if result and is_telling else "unknown"

    def _is_same_harm(self, result: Result) -> bool:
        """A wrong output and a wrong gradient are two faults, unless one node's output makes the gradient."""
        before, now = kind_of(self.result), kind_of(result)
        is_made = self.engine.mode == "lowered" or self._first.order > 1 or bool(self._first.blame)
        return before == now or (before == "wrong-gradient" and is_made)


def _fingerprint(candidate: Candidate) -> int:
    values = tuple((name, x.shape, x.dtype, x.tobytes()) for name, x in candidate.values.items())
    asked = candidate.wrt, candidate.constants, candidate.stored, candidate.pose, candidate.casts
    return hash((candidate.model.SerializeToString(), values, asked))
