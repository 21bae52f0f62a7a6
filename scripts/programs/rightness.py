"""Whether an engine's gradient is right, and how to make it wrong. The judge has no say in either."""

from collections.abc import Iterator, Mapping

import ml_dtypes
import numpy as np

from programs.forms import Fault, Form, numpy_values
from programs.program import Program, eps
from programs.truth import TIE_EPS, Gradient, true_gradients

# A right element is within this share of the resolution, beside this many eps at the size of its terms.
_CLOSE, _TERMS_EPS = 1 / 4, 4
# An element is what cancellation leaves if it is under the resolution of its terms, or if a twin's error in
# it is under this many eps of them. That is 1/100 of its terms, 1/4 in float16 and 1/2 in bfloat16.
_PLAIN_EPS = 16
# How many points around a tie are tried before an answer counts as no subgradient.
_SIDES = 24


def resolution(program: Program, name: str) -> float:
    """The error that never passes, by docs/verdicts.md."""
    return 0.25 if program.coarsest(name).itemsize == 2 else 0.01


class Answer:
    """An engine's gradients for random cotangents, beside the true ones."""

    def __init__(self, program: Program, form: Form, rng: np.random.Generator) -> None:
        self.program, self.rng = program, rng
        values = numpy_values(program, program.inputs)
        self.cotangents = [
            (rng.uniform(0.75, 1.5, output.shape) * rng.choice([-1, 1], output.shape)).astype(output.dtype)
            for output in map(values.get, program.outputs)
        ]
        self.outputs, gradients = form.answer(self.cotangents)
        self.claims = {name: g.astype(float) for name, g in zip(program.inputs, gradients, strict=True)}
        self.truths = true_gradients(program, self.cotangents)

    def flaw(self) -> str | None:
        """Why the engine's own answer is not right, if it is not."""
        if not all(
            np.isfinite(array.astype(float)).all() for array in (*self.outputs, *self.claims.values())
        ):
            return "not finite"
        for name, truth in self.truths.items():
            error = np.where(truth.at_kink, 0, np.abs(self.claims[name] - truth.value))
            if (error > self._allowed(name, truth.value)).any():
                return "an element is lost to rounding"
            largest = np.abs(truth.value).max()
            is_zero = largest <= eps(np.dtype(float)) ** 2 * truth.terms.max()
            if not is_zero and error.max() > _CLOSE * resolution(self.program, name) * largest:
                return "the gradient is lost to rounding"
        return None if self._is_between_sides() else "no subgradient"

    def _allowed(self, name: str, value: np.ndarray) -> np.ndarray:
        rounding = _TERMS_EPS * eps(self.program.coarsest(name)) * self.truths[name].terms
        least = float(ml_dtypes.finfo(self.program.dtype(name)).smallest_subnormal)
        return _CLOSE * resolution(self.program, name) * np.abs(value) + rounding + least

    def _is_between_sides(self) -> bool:
        """Whether each element at a kink lies between true gradients within rounding of the point."""
        above = {name: ~truth.at_kink for name, truth in self.truths.items()}
        below = {name: ~truth.at_kink for name, truth in self.truths.items()}
        for side in self._sides():
            for name, claim in self.claims.items():
                allowed = self._allowed(name, side[name].value)
                above[name] |= claim >= side[name].value - allowed
                below[name] |= claim <= side[name].value + allowed
            if all((above[name] & below[name]).all() for name in self.claims):
                return True
        return False

    def _sides(self) -> Iterator[Mapping[str, Gradient]]:
        yield self.truths
        point = {name: array.astype(float) for name, array in self.program.inputs.items()}
        for _ in range(_SIDES // 2):
            steps = {}
            for name, array in point.items():
                size = np.where(array == 0, np.abs(array).mean() or 1, np.abs(array))
                reach = TIE_EPS * eps(self.program.coarsest(name)) * size * self.truths[name].at_kink
                steps[name] = reach * self.rng.uniform(-1, 1, array.shape)
            for sign in (1, -1):
                moved = {name: array + sign * steps[name] for name, array in point.items()}
                yield true_gradients(self.program, self.cotangents, moved)

    def is_plain(self, name: str, gradient: np.ndarray) -> np.ndarray:
        """The elements in which a fault must show: not at a kink, tiny, or left by cancellation."""
        truth, limits = self.truths[name], ml_dtypes.finfo(self.program.dtype(name))
        error = resolution(self.program, name)
        share = max(error, _PLAIN_EPS * eps(self.program.coarsest(name)) / error)
        least = np.maximum(share * truth.terms, float(limits.smallest_normal))
        return ~truth.at_kink & (np.abs(gradient) >= least) & (np.abs(gradient) <= float(limits.max) / 2)

    def fault(self) -> Fault | None:
        """One plain element, or one input's whole gradient, off by the resolution."""
        plain = {name: self.is_plain(name, truth.value) for name, truth in self.truths.items()}
        if not (names := [name for name in plain if plain[name].any()]):
            return None
        name = names[self.rng.integers(len(names))]
        error = self.rng.choice([-1, 1]) * resolution(self.program, name)
        factors = np.ones(plain[name].shape)
        is_whole = self.rng.random() < 1 / 3
        factors.flat[slice(None) if is_whole else self.rng.choice(np.flatnonzero(plain[name]))] += error
        return Fault(name, factors)
