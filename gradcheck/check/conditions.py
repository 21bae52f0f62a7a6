"""The ways of asking for a derivative that break kernels, each tried once the ordinary answer is right.

A gradient is a linear map and holds no state, so the ordinary answer says what the others should be. Only
where one is not are finite differences taken, as the second witness.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import numpy as np

from gradcheck.check.evidence import Evidence
from gradcheck.check.forward import Tangents
from gradcheck.check.subject import Answer, Arrays, AutodiffMode, Subject, UnansweredError
from gradcheck.check.verdict import objects
from gradcheck.numeric import (
    BFLOAT16,
    FLOAT16,
    FLOAT64_TARGET,
    Array,
    Precision,
    coarsest,
    drowned_outputs,
    tolerance,
    typical,
)
from gradcheck.result import Condition

# Loss scaling starts at 65,536, and the mean of a million losses gives each a millionth. Both scale exactly.
_HUGE, _TINY = 2.0**16, 2.0**-20
# The conditions whose cotangents add up to the ordinary ones.
_PARTS: tuple[Condition, ...] = ("huge", "partly-zero", "tiny")


def tried(
    subject: Subject, mode: AutodiffMode, first: Answer, done: Collection[Condition] = ()
) -> Iterator[Evidence]:
    """The evidence of each condition under which the subject gives another answer than it should."""
    inquiry = _Inquiry(subject, mode, first)
    for condition, modes, test in _CONDITIONS:
        if mode not in modes or condition not in subject.conditions or condition in done:
            continue
        if test in _AT_ONCE and condition != "batched" and inquiry.stands_all_at_once:
            continue
        try:
            found = test(inquiry, condition)
        except UnansweredError as error:
            found = error.evidence
        if found:
            yield replace(found, condition=None if found.second_run else condition)


def cotangents_by_condition(subject: Subject) -> dict[Condition, tuple[Arrays, float]]:
    """For each condition that has cotangents of its own: those, and the factor by which they are scaled."""
    types = _types(subject)
    # A narrow range keeps half of its exponents for the gradient itself.
    huge = min(_HUGE, *(2.0 ** (np.log2(precision.largest) // 2) for precision in types))
    tiny = _TINY if max(precision.smallest for precision in types) < _TINY**2 else 1.0
    ones, some, rest = {}, {}, {}
    for name, seed in subject.cotangents.items():
        ones[name], some[name] = np.asarray(seed != 0, seed.dtype), np.zeros(seed.shape, seed.dtype)
        odd_places_of_second_half = slice((seed.size + 1) // 2 | 1, None, 2)
        some[name].reshape(-1)[odd_places_of_second_half] = seed.reshape(-1)[odd_places_of_second_half]
        rest[name] = np.asarray(seed - ones[name] - some[name])
    return {
        "one-sign": (ones, 1.0),
        "broadcast": (ones, 1.0),
        "huge": (ones, huge),
        "partly-zero": (some, 1.0),
        "tiny": (rest, tiny),
    }


def _types(subject: Subject) -> set[Precision]:
    """Those that a cotangent may pass through. Out of sight, bfloat16's rounding would hide float16's."""
    interior = subject.function.interior
    dtypes = [*subject.dtypes.values(), *(seed.dtype for seed in subject.cotangents.values())]
    types = {*(coarsest([dtype]) for dtype in dtypes), *subject.precisions.values()}
    return types | set(interior.types if interior else [FLOAT16] if BFLOAT16 in types else [])


class _Inquiry:
    """A subject whose ordinary answer is right."""

    def __init__(self, subject: Subject, mode: AutodiffMode, first: Answer) -> None:
        self.subject, self.mode, self.first = subject, mode, first
        self._answers: dict[Condition, Answer] = {}

    @cached_property
    def _cotangents(self) -> Mapping[Condition, tuple[Arrays, float]]:
        return cotangents_by_condition(self.subject)

    def other_outputs(self, _: Condition) -> Evidence | None:
        return self.subject.weigh_other_outputs(self.first)

    def elsewhere(self, _: Condition) -> Evidence | None:
        return self.subject.revisit(self.first)

    def together(self, _: Condition, names: Sequence[str] | None = None) -> Evidence | None:
        """The tangents that were given in turn, now at once."""
        answer, parts = Tangents(self.subject).together(self.first, names)
        if not answer.malformed:
            (slope,), precision = answer.gradients.values(), max(self.subject.precisions.values())
            allowed = tolerance.rounding(np.abs(parts).sum(), precision)
            if not np.isfinite(parts).all() or abs(float(slope[0]) - parts.sum()) <= allowed:
                return None
        return self.subject.weigh(answer)

    def in_halves(self, condition: Condition) -> Evidence | None:
        """The tangents of some variables, with none at all for the others."""
        found = (self.together(condition, names) for names in Tangents(self.subject).halves)
        return next((evidence for evidence in found if evidence and objects(evidence)), None)

    def small_outputs(self, _: Condition) -> Evidence | None:
        """Each set of outputs whose slopes the larger ones would drown, with zeros for all others."""
        for names in drowned_outputs(self.subject.function, self.first.cotangents):
            cotangents = {
                name: seed if name in names else np.zeros_like(seed)
                for name, seed in self.first.cotangents.items()
            }
            if self.mode == "reverse":
                answer = self.subject.vjp(cotangents, "small-outputs")
            else:
                answer = Tangents(self.subject).together(replace(self.first, cotangents=cotangents))[0]
            if objects(evidence := self.subject.glance_at(answer)):
                return evidence
        return None

    @cached_property
    def stands_all_at_once(self) -> bool:
        """Whether a few calls under many conditions each add up, so that none need be tried alone."""
        parts = {condition: self._cotangents[condition] for condition in _PARTS}
        answers = self.subject.vjps_at_once({condition: _scaled(*part) for condition, part in parts.items()})
        if answers is None:
            return False
        scales = [scale for _, scale in parts.values()]
        return not self._apart(self.first, [*map(_scaled_back, answers, scales)])

    def again(self, condition: Condition) -> Evidence | None:
        """The same cotangents, given in another way or at another time."""
        answer = self.subject.vjp(self.first.cotangents, condition)
        return self._confirmed(answer, self._apart(self.first, [answer]))

    def broadcast(self, condition: Condition) -> Evidence | None:
        answer = self._ask(condition)
        return self._confirmed(answer, self._apart(self._ask("huge"), [answer]))

    def part(self, condition: Condition) -> Evidence | None:
        """One of the parts into which the cotangents are split, if their gradients do not add up."""
        if not self._unequal:
            return None
        answer = self._ask(condition)
        if condition == "tiny" and self._may_underflow():
            return None
        # Overflow is what loss scaling expects, and looks for.
        is_known = np.isfinite if condition == "huge" else lambda claims: True
        gradients = answer.gradients
        suspects = {name: mask & is_known(gradients.get(name, 0)) for name, mask in self._unequal.items()}
        evidence = self._confirmed(answer, suspects)
        # Stairs may come of a float16 out of sight, where a right backward loses such cotangents.
        return None if condition == "tiny" and evidence and evidence.gradients.has_stairs else evidence

    @cached_property
    def _unequal(self) -> Mapping[str, Array]:
        """Three calls try four conditions. Only if their sum is off is each looked at."""
        with suppress(UnansweredError):
            return self._apart(self.first, [*map(self._ask, _PARTS)])
        return {name: np.isfinite(claims) for name, claims in self.first.gradients.items()}

    def _ask(self, condition: Condition) -> Answer:
        if condition not in self._answers:
            cotangents, scale = self._cotangents[condition]
            answer = self.subject.vjp(_scaled(cotangents, scale), condition)
            self._answers[condition] = replace(_scaled_back(answer, scale), cotangents=cotangents)
        return self._answers[condition]

    def _apart(self, whole: Answer, parts: Sequence[Answer]) -> Mapping[str, Array]:
        """For each variable that has any, the elements in which some answers do not add up to another."""
        if any(part.malformed for part in parts):
            return {name: np.isfinite(claims) for name, claims in whole.gradients.items()}
        found, sizes = {}, {name: _largest(claims) for name, claims in whole.gradients.items()}
        usual = typical(np.array([*sizes.values()]), lower=True)  # A gradient that cancels is all rounding.
        for name, claims in whole.gradients.items():
            terms = [_divided(answer.gradients[name], 1) for answer in parts]
            size = max(sizes[name], usual, *map(_largest, terms))
            with np.errstate(all="ignore"):
                error = np.abs(sum(terms) - _divided(claims, 1))
                # No measurement could confirm a difference below its own accuracy.
                allowed = max(tolerance.rounding(size, self.subject.precisions[name]), FLOAT64_TARGET * size)
                mask = ~(error <= allowed) & np.isfinite(claims)
            if mask.any():
                found[name] = mask
        return found

    def _confirmed(self, answer: Answer, suspects: Mapping[str, Array]) -> Evidence | None:
        if not (answer.malformed or any(map(np.any, suspects.values()))):
            return None
        return self.subject.weigh(
            replace(answer, only={name: np.asarray(suspect) for name, suspect in suspects.items()})
        )

    def _may_underflow(self) -> bool:
        """Whether enough of the function's values are so far below its largest to lose these cotangents."""
        function = self.subject.function
        known = [*function.point.values(), *function.outputs.values(), *self.first.gradients.values()]
        tensors = [
            np.abs(values[np.isfinite(values) & (values != 0)].astype(np.float64))
            for values in (*known, *(function.inside.values() if function.inside else ()))
        ]
        smallest = max(precision.smallest for precision in _types(self.subject))
        least = max(sizes.max(initial=1) for sizes in tensors) * (smallest / _TINY) ** 0.5
        extreme = max((np.minimum(sizes, 1) < least).sum() / max(1, sizes.size) for sizes in tensors)
        return bool(2 * extreme >= max(mask.mean() for mask in self._unequal.values()))


def _scaled(cotangents: Arrays, scale: float) -> Arrays:
    return {name: np.asarray(seed * seed.dtype.type(scale)) for name, seed in cotangents.items()}


def _scaled_back(answer: Answer, scale: float) -> Answer:
    return replace(
        answer, gradients={name: _divided(claims, scale) for name, claims in answer.gradients.items()}
    )


def _divided(claims: Array, scale: float) -> Array:
    """In a type of at least 32 bits, in which sums and such quotients round no further."""
    wide = np.asarray(claims, np.float32 if claims.dtype.itemsize < 4 else None)
    with np.errstate(over="ignore"):
        return wide if scale == 1 else np.asarray(wide / wide.dtype.type(scale))


def _largest(claims: Array) -> float:
    largest = float(max(claims.max(initial=0), -claims.min(initial=0)))
    return largest if np.isfinite(largest) else float(np.abs(claims[np.isfinite(claims)]).max(initial=0))


_AT_ONCE = (_Inquiry.again, _Inquiry.part, _Inquiry.broadcast)
_BOTH: tuple[AutodiffMode, ...] = ("reverse", "forward")
_REVERSE, _FORWARD = _BOTH[:1], _BOTH[1:]
_CONDITIONS: Sequence[
    tuple[Condition, Sequence[AutodiffMode], Callable[[_Inquiry, Condition], Evidence | None]]
] = (
    ("integer-outputs", _BOTH, _Inquiry.other_outputs),
    ("together", _FORWARD, _Inquiry.together),
    ("small-outputs", _BOTH, _Inquiry.small_outputs),
    ("absent", _FORWARD, _Inquiry.in_halves),
    ("other-inputs", _REVERSE, _Inquiry.elsewhere),
    ("second-time", _REVERSE, _Inquiry.again),
    ("writes", _REVERSE, _Inquiry.again),
    ("interleaved", _REVERSE, _Inquiry.again),
    ("kept", _REVERSE, _Inquiry.again),
    ("strided", _REVERSE, _Inquiry.again),
    ("absent", _REVERSE, _Inquiry.again),
    ("batched", _REVERSE, _Inquiry.again),
    ("one-sign", _REVERSE, _Inquiry.part),
    ("partly-zero", _REVERSE, _Inquiry.part),
    ("huge", _REVERSE, _Inquiry.part),
    ("tiny", _REVERSE, _Inquiry.part),
    ("broadcast", _REVERSE, _Inquiry.broadcast),
)
