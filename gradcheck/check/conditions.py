"""The ways of asking for a gradient that break kernels, each tried once the ordinary answer is right.

A gradient is a linear map and holds no state, so the ordinary answer says what the others should be. Finite
differences are taken only where one is not, and must then confirm that it is wrong.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from gradcheck.check.evidence import Evidence
from gradcheck.check.subject import Answer, Subject, UnansweredError
from gradcheck.check.verdict import objects
from gradcheck.numeric import tolerance
from gradcheck.result import Condition

Test = Callable[[Subject, Answer, Condition], Evidence | None]


def faults(subject: Subject, first: Answer) -> Iterator[Evidence]:
    """The evidence of each condition under which the subject goes wrong."""
    for condition, test in _CONDITIONS:
        if condition in subject.conditions:
            try:
                found = test(subject, first, condition)
            except UnansweredError as error:
                found = error.evidence
            if found and objects(found):
                yield replace(found, condition=None if found.second_run else condition)


def _at_other_inputs(subject: Subject, first: Answer, _: Condition) -> Evidence | None:
    return subject.revisit(first)


def _again(subject: Subject, first: Answer, condition: Condition) -> Evidence | None:
    """The same cotangents, given in another way."""
    answer = subject.vjp(first.cotangents, condition)
    return None if _adds_up(subject, [answer], first) else subject.weigh(answer)


def _of_one_sign(subject: Subject, first: Answer, condition: Condition) -> Evidence | None:
    ones = {name: np.asarray(seed != 0).astype(seed.dtype) for name, seed in first.cotangents.items()}
    rest = {name: np.asarray(seed - ones[name]) for name, seed in first.cotangents.items()}
    answer = subject.vjp(ones, condition)
    return None if _adds_up(subject, [answer, subject.vjp(rest)], first) else subject.weigh(answer)


def _adds_up(subject: Subject, parts: Sequence[Answer], whole: Answer) -> bool:
    """Whether some answers together are another to within rounding."""
    if any(part.malformed for part in parts):
        return False
    for name, claimed in whole.gradients.items():
        total = reduce(partial(np.add, dtype=np.float64), (part.gradients[name] for part in parts))
        wide = claimed.astype(np.float64)
        allowed = tolerance.output_rounding(np.nan_to_num(wide), 0, subject.precisions[name])
        if not np.allclose(wide, total.astype(np.float64), 0, allowed, True):
            return False
    return True


_CONDITIONS: Sequence[tuple[Condition, Test]] = (
    ("other-inputs", _at_other_inputs),
    ("second-time", _again),
    ("strided", _again),
    ("absent", _again),
    ("batched", _again),
    ("one-sign", _of_one_sign),
    ("broadcast", _of_one_sign),
)
