"""The ways of asking for a derivative that break kernels, each tried once the ordinary answer is right.

A gradient is a linear map and holds no state, so the ordinary answer says what the others should be. Only
where one is not are finite differences taken, as the second witness.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import numpy as np

from gradcheck.check.evidence import Evidence
from gradcheck.check.forward import Tangents
from gradcheck.check.subject import Answer, Arrays, Mode, Subject, UnansweredError
from gradcheck.check.verdict import objects
from gradcheck.numeric import Array, Precision, coarsest, tolerance
from gradcheck.numeric.function import typical
from gradcheck.numeric.precision import BFLOAT16, FLOAT16
from gradcheck.result import Condition

# Loss scaling starts at 65,536, and the mean of a million losses gives each a millionth. Both scale exactly.
_HUGE, _TINY = 2.0**16, 2.0**-20


def faults(subject: Subject, mode: Mode, first: Answer) -> Iterator[Evidence]:
    """The evidence of each condition under which the subject goes wrong."""
    inquiry = _Inquiry(subject, first)
    for condition, modes, test in _CONDITIONS:
        if mode in modes and condition in subject.conditions:
            try:
                found = test(inquiry, condition)
            except UnansweredError as error:
                found = error.evidence
            if found and objects(found):
                yield replace(found, condition=None if found.second_run else condition)


def cotangents_under(condition: Condition, subject: Subject) -> tuple[Arrays, float]:
    """The cotangents that a condition takes, and the factor by which they are scaled."""
    types = _types(subject)
    # A narrow range keeps half of its exponents for the gradient itself.
    huge = min(_HUGE, *(2.0 ** (np.log2(precision.largest) // 2) for precision in types))
    tiny = _TINY if max(precision.smallest for precision in types) < _TINY**2 else 1.0
    parts = {}
    for name, seed in subject.cotangents.items():
        ones, places = (seed != 0).astype(seed.dtype), np.arange(seed.size).reshape(seed.shape)
        some = np.where((2 * places >= seed.size) & (places % 2 == 1), seed, np.zeros_like(seed))
        chosen = {
            "one-sign": ones,
            "broadcast": ones,
            "huge": ones,
            "partly-zero": some,
            "tiny": seed - ones - some,
        }
        parts[name] = np.asarray(chosen.get(condition, seed))
    return parts, {"huge": huge, "tiny": tiny}.get(condition, 1.0)


def _types(subject: Subject) -> set[Precision]:
    """Those that a cotangent may pass through. Out of sight, bfloat16's rounding would hide float16's."""
    interior = subject.function.interior
    dtypes = [*subject.dtypes.values(), *(seed.dtype for seed in subject.cotangents.values())]
    types = {*(coarsest([dtype]) for dtype in dtypes), *subject.precisions.values()}
    return types | set(interior.types if interior else [FLOAT16] if BFLOAT16 in types else [])


class _Inquiry:
    """A subject whose ordinary answer is right."""

    def __init__(self, subject: Subject, first: Answer) -> None:
        self.subject, self.first = subject, first
        self._answers: dict[Condition, Answer] = {}

    def other_outputs(self, _: Condition) -> Evidence | None:
        return self.subject.weigh_other_outputs(self.first)

    def elsewhere(self, _: Condition) -> Evidence | None:
        return self.subject.revisit(self.first)

    def together(self, _: Condition) -> Evidence | None:
        """The tangents that were given in turn, now at once."""
        answer, parts = Tangents(self.subject).together(self.first)
        if not answer.malformed:
            (slope,), precision = answer.gradients.values(), max(self.subject.precisions.values())
            allowed = tolerance.rounding(np.abs(parts).sum(), precision)
            if not np.isfinite(parts).all() or abs(float(slope[0]) - parts.sum()) <= allowed:
                return None
        return self.subject.weigh(answer)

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
        return self._confirmed(
            answer, {x: mask & is_known(gradients.get(x, 0)) for x, mask in self._unequal.items()}
        )

    @cached_property
    def _unequal(self) -> Mapping[str, Array]:
        """Three calls try four conditions. Only if their sum is off is each looked at."""
        with suppress(UnansweredError):
            return self._apart(self.first, [self._ask("huge"), self._ask("partly-zero"), self._ask("tiny")])
        return {name: np.isfinite(claims) for name, claims in self.first.gradients.items()}

    def _ask(self, condition: Condition) -> Answer:
        if condition not in self._answers:
            cotangents, scale = cotangents_under(condition, self.subject)
            scaled = {name: np.asarray(seed * seed.dtype.type(scale)) for name, seed in cotangents.items()}
            answer = self.subject.vjp(scaled, condition)
            gradients = {name: _divided(claims, scale) for name, claims in answer.gradients.items()}
            self._answers[condition] = replace(answer, cotangents=cotangents, gradients=gradients)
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
                mask = ~(error <= tolerance.rounding(size, self.subject.precisions[name])) & np.isfinite(
                    claims
                )
            if mask.any():
                found[name] = mask
        return found

    def _confirmed(self, answer: Answer, suspects: Mapping[str, Array]) -> Evidence | None:
        if not (answer.malformed or any(map(np.any, suspects.values()))):
            return None
        return self.subject.weigh(
            replace(answer, only={name: np.asarray(it) for name, it in suspects.items()})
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


def _divided(claims: Array, scale: float) -> Array:
    """In a type of at least 32 bits, in which sums and such quotients round no further."""
    wide = np.asarray(claims, np.float32 if claims.dtype.itemsize < 4 else None)
    return wide if scale == 1 else np.asarray(wide / wide.dtype.type(scale))


def _largest(claims: Array) -> float:
    return float(np.abs(claims).max(initial=0, where=np.isfinite(claims)))


_BOTH: tuple[Mode, ...] = ("reverse", "forward")
_REVERSE, _FORWARD = _BOTH[:1], _BOTH[1:]
_CONDITIONS: Sequence[tuple[Condition, Sequence[Mode], Callable[[_Inquiry, Condition], Evidence | None]]] = (
    ("integer-outputs", _BOTH, _Inquiry.other_outputs),
    ("together", _FORWARD, _Inquiry.together),
    ("second-time", _REVERSE, _Inquiry.again),
    ("writes", _REVERSE, _Inquiry.again),
    ("interleaved", _REVERSE, _Inquiry.again),
    ("kept", _REVERSE, _Inquiry.again),
    ("other-inputs", _REVERSE, _Inquiry.elsewhere),
    ("strided", _REVERSE, _Inquiry.again),
    ("absent", _REVERSE, _Inquiry.again),
    ("batched", _REVERSE, _Inquiry.again),
    ("one-sign", _REVERSE, _Inquiry.part),
    ("partly-zero", _REVERSE, _Inquiry.part),
    ("huge", _REVERSE, _Inquiry.part),
    ("tiny", _REVERSE, _Inquiry.part),
    ("broadcast", _REVERSE, _Inquiry.broadcast),
)
