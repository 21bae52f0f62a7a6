"""Asking a subject in forward mode.

The cotangents times the outputs' tangents are a claim about one slope, so the judge of gradients serves.
"""

from collections.abc import Collection
from dataclasses import replace
from functools import cached_property

import numpy as np

from gradcheck.check.evidence import Evidence, Malformed
from gradcheck.check.subject import Answer, Arrays, Subject
from gradcheck.numeric import (
    FLOAT32,
    FLOAT64,
    Array,
    Part,
    State,
    VariableGroup,
    feeds,
    root_sum_square,
    signed_uniform,
    step_scales,
    tolerance,
)

# Each tangent takes a call. A tensor up to this size gets one for each element, and a larger one so many.
MOST_SINGLE, GROUPS = 128, 8
# The tangents of single elements. They divide exactly, and show an engine that ignores a size or a sign.
_SINGLE_WEIGHTS = (-2.0, -0.5, 0.5, 2.0)
ALL_TANGENTS = "the step along all tangents"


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
            _steps_of(name): VariableGroup({name: weights}, GROUPS)
            for name, weights in self._weights.items()
            if weights.size > MOST_SINGLE
        }

    @cached_property
    def cotangents(self) -> Arrays:
        """Behind an infinite slope even a tangent of zero gives NaN. Such outputs get no weight."""
        subject = self._subject
        return (
            _without(subject.cotangents, self._spoilt)
            if self._spoilt and subject.is_singular
            else subject.cotangents
        )

    @cached_property
    def _spoilt(self) -> Arrays:
        """The outputs' elements that have no finite tangent although nothing moves, if there are any."""
        moved = self._subject.jvp(self._zeros)[1]
        masks = {} if isinstance(moved, Malformed) else {name: ~np.isfinite(y) for name, y in moved.items()}
        return masks if any(mask.any() for mask in masks.values()) else {}

    @cached_property
    def _culprits(self) -> Arrays:
        """The elements on which those outputs depend. If none shows, all are."""
        function = self._subject.function
        lost = {name: mask for name, mask in self._spoilt.items() if name in function.outputs}
        found = {
            name: np.array(
                [
                    bool(feeds(function, lost, [Part(name, np.array([at]), np.ones(1))]))
                    for at in range(weights.size)
                ]
            )
            for name, weights in self._weights.items()
            if weights.size <= MOST_SINGLE
        }
        return found if any(mask.any() for mask in found.values()) else {}

    def _reached(self, name: str, number: int) -> Arrays:
        """The cotangents for one element's slope. A spoilt output counts only for those that it reads."""
        is_innocent = self._spoilt and name in self._culprits and not self._culprits[name][number]
        return _without(self.cotangents, self._spoilt) if is_innocent else self.cotangents

    def answer(self) -> Answer:
        """The slopes that the tangents claim, as a gradient would."""
        cotangents, outputs, claims = self.cotangents, None, {}
        for name, weights in self._weights.items():
            slopes, is_large = [], weights.size > MOST_SINGLE
            for number in range(GROUPS if is_large else weights.size):
                outputs, moved = self._subject.jvp(self._moving(name, number))
                if isinstance(moved, Malformed):
                    return Answer(cotangents, outputs=outputs, malformed=moved)
                slopes.append(weighed(moved, self._reached(name, number)))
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

    @property
    def halves(self) -> list[list[str]]:
        """If tangents may be absent: the variables in two sets, each of which can go without the other's."""
        names = [*self._weights]
        return [names[::2], names[1::2]] if len(names) > 1 and "absent" in self._subject.conditions else []

    def together(self, first: Answer, names: Collection[str] | None = None) -> tuple[Answer, Array]:
        """The slope that some variables' tangents claim at once, and its parts as `first` claims them."""
        chosen = {name: weights for name, weights in self._weights.items() if names is None or name in names}
        outputs, moved = self._subject.jvp(
            {name: chosen[name].reshape(self._zeros[name].shape) for name in chosen}
        )
        if isinstance(moved, Malformed):
            return Answer(first.cotangents, outputs=outputs, malformed=moved), np.zeros(0)
        parts = [
            first.gradients[_steps_of(name)].astype(float)
            if _steps_of(name) in first.groups
            else first.gradients[name].reshape(-1).astype(float) * weights.astype(float)
            for name, weights in chosen.items()
        ]
        slope = {ALL_TANGENTS: np.array([weighed(moved, first.cotangents)])}
        answer = Answer(first.cotangents, slope, outputs, groups={ALL_TANGENTS: VariableGroup(chosen, 1)})
        return answer, np.concatenate([np.zeros(0), *parts])

    def as_transpose(self, reverse: Answer, evidence: Evidence) -> Evidence | None:
        """The evidence on reverse mode, if a few calls with many tangents each give just what it implies."""
        precision = max(self._subject.precisions.values(), default=FLOAT64)
        if precision > FLOAT32 or reverse.gradients.keys() != self._weights.keys():
            return None
        counts = dict(evidence.gradients.counts)
        for names in (*self.halves, [*self._weights]):
            answer, parts = self.together(reverse, names)
            if answer.malformed or self._subject.weigh_other_outputs(answer):
                return None
            allowed = tolerance.rounding(root_sum_square(parts), precision) / tolerance.ROUNDINGS
            if not abs(float(answer.gradients[ALL_TANGENTS][0]) - parts.sum()) <= allowed:
                return None
        start = 0
        for name, weights in self._weights.items():
            shares, start = np.abs(parts[start : start + weights.size]), start + weights.size
            hidden = (shares > 0) & (shares * tolerance.PASSING_SHARE * precision.resolution < allowed)
            if hidden.any() and weights.size <= MOST_SINGLE:
                return None
            if name in counts:
                counts[name] = counts[name].copy()
                lost = min(int(hidden.sum()), counts[name][State.JUDGED])
                counts[name][[State.JUDGED, State.GROUPED]] += -lost, lost
        return replace(evidence, gradients=replace(evidence.gradients, counts=counts))

    def behind(self, claim: str = ALL_TANGENTS, index: tuple[int, ...] = ()) -> tuple[Arrays, float]:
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


def _without(cotangents: Arrays, masks: Arrays) -> Arrays:
    return {name: np.where(masks[name], 0, seed).astype(seed.dtype) for name, seed in cotangents.items()}


def weighed(moved: Arrays, cotangents: Arrays) -> float:
    """The slope that the outputs' tangents claim. A cotangent of zero hides even a NaN."""
    with np.errstate(all="ignore"):
        terms = (np.where(g == 0, 0, g.astype(float) * moved[y].astype(float)) for y, g in cotangents.items())
        return float(sum(map(np.sum, terms)))
