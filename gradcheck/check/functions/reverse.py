"""The evidence on a function's backward pass: with random cotangents, and with those that break kernels."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np

from gradcheck.check.evidence import Evidence, Malformed, wrong_form
from gradcheck.check.functions.libraries import Tensors, joined, real_parts
from gradcheck.check.functions.problem import FunctionProblem, refusal
from gradcheck.check.functions.reference import Arrays
from gradcheck.errors import InputError
from gradcheck.numeric import (
    Discrepancy,
    NumericGradient,
    State,
    is_float,
    precision_of,
    signed_uniform,
    tolerance,
)
from gradcheck.numeric.discrepancy import TIE
from gradcheck.numeric.function import JITTER_DRAWS
from gradcheck.numeric.precision import KINK_RADIUS

Backward = Callable[[Tensors], Tensors]

# A backward that errs this many times less beside the point has its trouble at the point itself.
_CLEARLY = 100


@dataclass(frozen=True)
class Extras:
    """The checks that a caller may turn off or on."""

    absent: bool = True
    batched: bool = False


class _StopError(Exception):
    """The backward gave no answer that can be compared."""

    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence


class Reverse:
    def __init__(self, problem: FunctionProblem, back: Backward, extras: Extras) -> None:
        self.problem, self.flat, self.back, self.extras = problem, problem.flat, back, extras
        self.left_out: list[str] = []
        self.overwrites = False
        self._rng = np.random.default_rng(problem.seed)

    def evidence(self) -> Evidence:
        """That for random cotangents, unless another use of the backward shows a fault."""
        problem, condition = self.problem, ""
        try:
            first = self._claims(problem.seeds(problem.cotangents), is_first=True)
            evidence = self._weigh(problem.gradient, first)
            if fault := evidence.gradients.fault:
                return replace(evidence, at_unseen_kink=self._is_at_kink(fault))
            for condition, weigh in self._others(first) if evidence.invalid is None else ():
                if (found := weigh()) and found.gradients.fault:
                    return replace(found, condition=condition)
        except _StopError as stop:
            return replace(stop.evidence, condition=condition)
        unasked = real_parts({name: self.flat.arrays[name] for name in self.left_out})
        return evidence.leaving_out({name: x.size for name, x in unasked.items()}, State.UNASKED)

    def _others(self, first: Arrays) -> Iterator[tuple[str, Callable[[], Evidence | None]]]:
        problem, library = self.problem, self.flat.library
        random, several = (
            problem.cotangents,
            {y: it.shape for y, it in problem.outputs.items() if it.size > 1},
        )

        def again(claims: Callable[[], Arrays]) -> Evidence | None:
            other = claims()
            return None if self._alike(first, other) else self._weigh(problem.gradient, other)

        yield "the second time", partial(again, lambda: self._claims(problem.seeds(random)))
        if several and library.has_strides:
            spaced = {y: np.empty((*shape[::-1], 2))[..., 0].T for y, shape in several.items()}
            yield (
                "with a non-contiguous cotangent",
                partial(again, lambda: self._claims(problem.seeds(random, spaced))),
            )
        if self.extras.absent and self.flat.vjp is None:
            yield "with absent cotangents", partial(again, partial(self._in_parts, first))
        if self.extras.batched:
            yield "with a batch of cotangents", partial(again, self._in_a_batch)

        ones = {name: np.asarray(it != 0).astype(it.dtype) for name, it in random.items()}
        seen: list[Arrays] = []

        def with_ones(layouts: Arrays) -> Evidence | None:
            seen.append(claims := self._claims(problem.seeds(ones, layouts)))
            if (
                self._alike(*seen)
                if len(seen) > 1
                else not any(map(np.any, [*claims.values(), *first.values()]))
            ):
                return None
            gradient = problem.gradient_for(ones)
            return None if gradient.agrees_on_the_whole(claims) else self._weigh(gradient, claims)

        yield "with a cotangent of a single sign", partial(with_ones, {})
        if several and library.has_strides and not self.overwrites:
            yield (
                "with a broadcast cotangent",
                partial(with_ones, {y: np.broadcast_to(0.0, it) for y, it in several.items()}),
            )

    def _in_parts(self, first: Arrays) -> Arrays:
        """The sum of the gradients for no cotangent at all, and for each half of them."""
        seeds = list(self.problem.seeds(self.problem.cotangents).items())
        halves = [self._claims(dict(seeds[half::2])) for half in (0, 1)] if len(seeds) > 1 else [first]
        parts = [self._claims({}), *halves]
        return {name: reduce(partial(np.add, dtype=np.float64), (it[name] for it in parts)) for name in first}

    def _in_a_batch(self) -> Arrays:
        library, seeds = self.flat.library, self.problem.seeds(self.problem.cotangents)
        stacked = {
            name: library.make(np.stack([-library.to_array(it), library.to_array(it)]))
            for name, it in seeds.items()
        }
        return self._claims(
            stacked, lambda seeds: {x: it if it is None else it[1] for x, it in self.back(seeds).items()}
        )

    def _alike(self, first: Arrays, other: Arrays) -> bool:
        """Whether a second answer is the first to within rounding, and so needs no look of its own."""
        pairs = (
            (x.astype(np.float64), other[name].astype(np.float64))
            for name, x in first.items()
            if not np.array_equal(x, other[name])
        )
        precision = self.problem.precision
        return all(
            np.allclose(a, b, 0, tolerance.output_rounding(np.nan_to_num(a), 0, precision), True)
            for a, b in pairs
        )

    def _weigh(self, gradient: NumericGradient, claims: Arrays) -> Evidence:
        """A backward whose terms cancel leaves noise that no output shows, but that moves with the point."""
        evidence = self.problem.weigh(gradient, claims)
        fault = evidence.gradients.fault
        if not fault or abs(fault.mismatch.expected) > fault.mismatch.allowed:
            return evidence
        if not (nearby := [it for _ in range(JITTER_DRAWS) if (it := self._beside(gradient.cotangents))]):
            return evidence
        noise = {name: np.std([it[name].astype(np.float64) for it in nearby], axis=0) for name in claims}
        precision = self.problem.precision
        cleaned = {
            name: np.where(tolerance.is_noise(x, noise[name], precision), 0, x) for name, x in claims.items()
        }
        return evidence if (found := self.problem.weigh(gradient, cleaned)).gradients.fault else found

    def _is_at_kink(self, fault: Discrepancy) -> bool:
        """Whether the slope has a kink here, or the backward is right just beside the point."""
        worst = fault.mismatch
        if fault.kink or len(fault.members) > 1:
            return bool(fault.kink) or worst.pattern == TIE
        beside = self._beside(self.problem.cotangents)
        error = abs(float(beside[worst.name][worst.index]) - worst.expected) if beside else np.inf
        return error < np.inf and not abs(worst.actual - worst.expected) <= _CLEARLY * error

    def _beside(self, cotangents: Arrays) -> Arrays | None:
        """The backward's answer at another point within rounding of this one, if it gives one."""
        flat, parts = self.flat, real_parts(self.flat.arrays)
        for name, x in real_parts({name: flat.arrays[name] for name in flat.variables}).items():
            step = KINK_RADIUS * precision_of(x.dtype).eps * np.where(x == 0, 1, np.abs(x).astype(np.float64))
            parts[name] = np.asarray(x + step * signed_uniform(self._rng, x.shape)).astype(x.dtype)
        try:
            back = flat.pullback(flat.fresh({name: joined(name, parts) for name in flat.arrays}))[1]
            return self._claims(self.problem.seeds(cotangents), back)
        except Exception:
            return None

    def _claims(self, seeds: Tensors, back: Backward | None = None, *, is_first: bool = False) -> Arrays:
        """The backward's answer by real part."""
        flat, library, claims = self.flat, self.flat.library, {}
        try:
            answer = (back or self.back)(seeds)
        except InputError:
            raise
        except Exception as error:
            raise _StopError(refusal("the vjp" if flat.vjp else "the backward", error)) from None
        if is_first:
            self.left_out = [
                name for name in flat.variables if name in flat.optional and answer[name] is None
            ]
            after = real_parts({y: library.to_array(it) for y, it in seeds.items()}, library.conjugates)
            self.overwrites = flat.vjp is not None and any(
                not np.array_equal(it, self.problem.cotangents[y]) for y, it in after.items()
            )
        for name in (name for name in flat.variables if name not in self.left_out):
            like, given = flat.arrays[name], answer[name]
            unanswered = None if flat.vjp else np.zeros_like(like)  # Autodiff leaves out a zero.
            try:
                array = unanswered if given is None else library.to_array(given)
            except (TypeError, ValueError):
                raise _StopError(
                    Evidence(malformed=Malformed("gradient", name, "dtype", like.dtype, type(given).__name__))
                ) from None
            if malformed := wrong_form(
                "gradient", name, like, array, None if self._may_hold(array, like) else like.dtype
            ):
                raise _StopError(Evidence(malformed=malformed))
            claims[name] = np.array(
                array, like.dtype if like.dtype.kind == "c" and np.isrealobj(np.asarray(array)) else None
            )
        return real_parts(claims, library.conjugates)

    def _may_hold(self, array: np.ndarray | None, like: np.ndarray) -> bool:
        """A gradient may have a wider type than its argument, and a zero may be an integer."""
        if array is None or (array.dtype.kind in "iu" and not array.any()):
            return True
        fits = (array.dtype.kind == "c") == (like.dtype.kind == "c")
        return (
            fits
            and is_float(array.real.dtype)
            and not precision_of(array.real.dtype) > self.problem.precision
        )
