"""Asking a subject in forward mode.

The cotangents times the outputs' tangents are a claim about one slope, so the judge of gradients serves.
"""

from functools import cached_property

import numpy as np

from gradcheck.check.evidence import Malformed
from gradcheck.check.subject import Answer, Arrays, Subject
from gradcheck.numeric import Array, signed_uniform
from gradcheck.numeric.groups import Group
from gradcheck.numeric.probes import step_scales

# Each tangent takes a call. A tensor up to this size gets one for each element, and a larger one so many.
MOST_SINGLE, GROUPS = 128, 8
# The tangents of single elements. They divide exactly, and show an engine that ignores a size or a sign.
_SINGLE_WEIGHTS = (-2.0, -0.5, 0.5, 2.0)
_ALL = "the step along all tangents"


def _steps_of(name: str) -> str:
    """The variable that says how far each group of a large one has moved along its weights, plus 1."""
    return f"the steps of {name}"


class Tangents:
    """The tangents that a subject is given: one for each element, or for each group of a large variable."""

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._zeros = {
            name: np.zeros(subject.function.point[name].shape, dtype)
            for name, dtype in subject.dtypes.items()
        }
        rng = np.random.default_rng([subject.seed, 0, 2])
        self._weights = {name: self._draw(name, rng) for name in self._zeros}
        self._groups = {
            _steps_of(name): Group({name: weights}, GROUPS)
            for name, weights in self._weights.items()
            if weights.size > MOST_SINGLE
        }

    @cached_property
    def cotangents(self) -> Arrays:
        """Behind an infinite slope even a tangent of zero gives NaN. Such outputs get no weight."""
        subject = self._subject
        moved = subject.jvp(self._zeros)[1]
        if isinstance(moved, Malformed) or all(np.isfinite(tangent).all() for tangent in moved.values()):
            return subject.cotangents
        if not subject.is_singular:
            return subject.cotangents
        return {
            name: np.where(np.isfinite(moved[name]), cotangent, 0).astype(cotangent.dtype)
            for name, cotangent in subject.cotangents.items()
        }

    def answer(self) -> Answer:
        """The slopes that the tangents claim, as a gradient would."""
        cotangents, outputs, claims = self.cotangents, None, {}
        for name, weights in self._weights.items():
            slopes, is_large = [], weights.size > MOST_SINGLE
            for number in range(GROUPS if is_large else weights.size):
                outputs, moved = self._subject.jvp(self._moving(name, number))
                if isinstance(moved, Malformed):
                    return Answer(cotangents, outputs=outputs, malformed=moved)
                slopes.append(weighed(moved, cotangents))
            with np.errstate(all="ignore"):
                if is_large:
                    claims[_steps_of(name)] = np.array(slopes).astype(weights.dtype)
                else:
                    claimed = (slopes / weights.astype(float)).astype(weights.dtype)
                    claims[name] = claimed.reshape(self._zeros[name].shape)
        if outputs is None:  # Every variable is empty.
            outputs, moved = self._subject.jvp(self._zeros)
            if isinstance(moved, Malformed):
                return Answer(cotangents, outputs=outputs, malformed=moved)
        return Answer(cotangents, claims, outputs, groups=self._groups)

    def together(self, first: Answer) -> tuple[Answer, Array]:
        """The slope that all tangents claim at once, and those that they claimed in turn in `first`."""
        outputs, moved = self._subject.jvp(self.behind()[0])
        parts = [
            first.gradients[_steps_of(name)].astype(float)
            if weights.size > MOST_SINGLE
            else first.gradients[name].reshape(-1).astype(float) * weights.astype(float)
            for name, weights in self._weights.items()
        ]
        if isinstance(moved, Malformed):
            return Answer(first.cotangents, outputs=outputs, malformed=moved), np.zeros(0)
        slope = {_ALL: np.array([weighed(moved, first.cotangents)])}
        answer = Answer(first.cotangents, slope, outputs, groups={_ALL: Group(self._weights, 1)})
        return answer, np.concatenate([np.zeros(0), *parts])

    def behind(self, claim: str = _ALL, index: tuple[int, ...] = ()) -> tuple[Arrays, float]:
        """The tangents behind one claim, and the size that the claim is divided by."""
        if claim in self._groups:
            (name,) = self._groups[claim].weights
            return self._moving(name, index[0]), 1.0
        if claim not in self._weights:
            return {
                name: self._weights[name].reshape(zeros.shape) for name, zeros in self._zeros.items()
            }, 1.0
        number = int(np.arange(self._zeros[claim].size).reshape(self._zeros[claim].shape)[index])
        return self._moving(claim, number), float(self._weights[claim][number])

    def _draw(self, name: str, rng: np.random.Generator) -> Array:
        zeros = self._zeros[name]
        if zeros.size <= MOST_SINGLE:
            return rng.choice(_SINGLE_WEIGHTS, zeros.size).astype(zeros.dtype)
        sizes = np.nan_to_num(step_scales(self._subject.function, name, slice(None)), posinf=0)
        return (sizes * signed_uniform(rng, zeros.size)).astype(zeros.dtype)

    def _moving(self, name: str, number: int) -> Arrays:
        """The tangents that move one element of a variable, or one group of a large one."""
        weights = self._weights[name]
        group = self._groups.get(_steps_of(name))
        places = group.numbers(name) if group else np.arange(weights.size)
        tangent = np.where(places == number, weights, 0).astype(weights.dtype)
        return self._zeros | {name: tangent.reshape(self._zeros[name].shape)}


def weighed(moved: Arrays, cotangents: Arrays) -> float:
    """The slope that the outputs' tangents claim. A cotangent of zero hides even a NaN."""
    with np.errstate(all="ignore"):
        terms = (np.where(g == 0, 0, g.astype(float) * moved[y].astype(float)) for y, g in cotangents.items())
        return float(sum(map(np.sum, terms)))
