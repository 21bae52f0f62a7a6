"""A Python function with its derivatives, as a subject."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial, reduce
from typing import Any
from unittest import SkipTest

import numpy as np

from gradcheck.check.evidence import Evidence, Malformed, wrong_form
from gradcheck.check.functions.flat import FlatFunction
from gradcheck.check.functions.libraries import Tensors, is_foreign, joined, real_parts
from gradcheck.check.functions.reference import is_random, reference, remembering
from gradcheck.check.subject import Answer, Arrays, Mode, Subject, UnansweredError
from gradcheck.errors import BackendError, InputError, UnsupportedError
from gradcheck.numeric import (
    Array,
    Comparison,
    Discrepancy,
    Excuse,
    Function,
    NumericGradient,
    Precision,
    State,
    coarsest,
    draw_cotangents,
    is_float,
    precision_of,
    signed_uniform,
    tolerance,
)
from gradcheck.numeric.discrepancy import TIE
from gradcheck.numeric.function import JITTER_DRAWS
from gradcheck.numeric.noise import coarse_stairs
from gradcheck.numeric.precision import FLOAT16, KINK_RADIUS
from gradcheck.phrases import bounded
from gradcheck.result import Condition

Backward = Callable[[Tensors], Tensors]

_RANDOM = Evidence(
    invalid="the function is random: it gives other outputs for the same arguments\n"
    "seed it inside the function, or put a module into eval() mode"
)
# A backward that errs this many times less beside the point has its trouble at the point itself.
_CLEARLY = 100
_ONLY_ON_REQUEST: tuple[Condition, ...] = ("batched",)


def at_the_point(flat: FlatFunction) -> tuple[Tensors, list[int]]:
    """The outputs, and the sizes of the values on the way. It also finds the arguments that are captured."""
    library, errors = flat.library, []
    for traced in (False, True):
        try:
            tensors = flat.fresh()
            if traced:  # It may call autodiff on its arguments.
                tensors |= {name: library.differentiable(tensors[name]) for name in flat.variables}
            outputs, sizes = library.sizes(flat.run, tensors)
        except InputError:
            raise
        except Exception as error:
            errors.append(error)
            continue
        library.capture(outputs, [flat.tensors[name] for name in flat.variables])
        return outputs, sizes
    raise InputError(
        f"the function raised {type(errors[0]).__name__} at its inputs: {errors[0]}"
    ) from errors[0]


class FunctionSubject(Subject):
    """It is examined inside its library's session. Higher orders differentiate the `derived` modes."""

    def __init__(
        self,
        flat: FlatFunction,
        modes: Sequence[Mode],
        seed: int = 0,
        *,
        derived: Sequence[Mode] = ("reverse",),
        skipped: Collection[Condition] = _ONLY_ON_REQUEST,
        may_be_empty: bool = False,
        point: tuple[Tensors, list[int]] | None = None,
    ) -> None:
        self.flat, self.modes, self.seed = flat, modes, seed
        self._derived, self._skipped, self._may_be_empty = derived, skipped, may_be_empty
        self._results, self._sizes = point or at_the_point(flat)
        if not self._results and not flat.is_derived:
            raise InputError("there is nothing to differentiate: the function returns no float array")
        self._left_out: list[str] | None = None
        """The optional variables that got no gradient."""
        self._overwrites = False
        self._rng = np.random.default_rng(seed)

    @cached_property
    def function(self) -> Function:
        return remembering(self._called)

    @cached_property
    def cotangents(self) -> Arrays:
        parts = real_parts(self._outputs)
        dtypes = {name: y.dtype for name, y in parts.items()}
        self.function  # noqa: B018
        return draw_cotangents(parts, dtypes, dict.fromkeys(dtypes, self._precision), self.seed)

    @property
    def dtypes(self) -> Mapping[str, np.dtype[Any]]:
        parts = real_parts({name: self.flat.arrays[name] for name in self._variables})
        return {name: x.dtype for name, x in parts.items()}

    @property
    def precisions(self) -> Mapping[str, Precision]:
        return dict.fromkeys(self.function.point, self._precision)

    @property
    def conditions(self) -> Collection[Condition]:
        has_strides = self.flat.library.has_strides and any(y.size > 1 for y in self._outputs.values())
        possible: dict[Condition, bool] = {
            "second-time": True,
            "strided": has_strides,
            "absent": self.flat.vjp is None,
            "batched": True,
            "one-sign": True,
            "broadcast": has_strides and not self._overwrites,
        }
        return [name for name, is_possible in possible.items() if is_possible and name not in self._skipped]

    @property
    def is_singular(self) -> bool:
        return True

    def place(self, mode: Mode) -> tuple[str, ...]:
        return ("forward mode",) if mode == "forward" else ()

    def vjp(self, cotangents: Arrays, condition: Condition | None = None) -> Answer:
        shapes = {name: y.shape for name, y in self._outputs.items() if y.size > 1}
        layouts: Arrays = {}
        if condition == "strided":
            layouts = {name: np.empty((*shape[::-1], 2))[..., 0].T for name, shape in shapes.items()}
        elif condition == "broadcast":
            layouts = {name: np.broadcast_to(0.0, shape) for name, shape in shapes.items()}
        seeds = self.seeds(cotangents, layouts)
        if condition == "absent":
            return Answer(cotangents, self._in_parts(seeds))
        if condition == "batched":
            return Answer(cotangents, self._in_a_batch(seeds))
        return Answer(cotangents, self._claims(seeds, self._pulled_back[1]))

    def jvp(self, tangents: Arrays) -> tuple[Mapping[str, Any], Arrays | Malformed]:
        """A library gives no tangent for an output that does not move."""
        flat, library = self.flat, self.flat.library
        with _answering("the jvp"):
            seeds = {name: library.make(joined(name, tangents)) for name in self._variables}
            found = flat.pushforward(flat.fresh(), seeds)
            given = {
                y: library.to_array(tangent) for y in self._outputs if (tangent := found.get(y)) is not None
            }
        still = {} if flat.jvp else {name: np.zeros_like(y) for name, y in self._outputs.items()}
        moved = real_parts(still | given)
        forms = (wrong_form("tangent", y, like, moved.get(y)) for y, like in self.cotangents.items())
        return {}, next(filter(None, forms), moved)

    def weigh(self, answer: Answer) -> Evidence:
        if answer.malformed:
            return Evidence(malformed=answer.malformed)
        gradient = answer.measured(self.function, self.precisions, self.seed)
        comparison = self._compare(gradient, answer.gradients)
        fault = comparison.fault
        if fault and not answer.groups and abs(fault.mismatch.expected) <= fault.mismatch.allowed:
            comparison = self._without_noise(gradient, answer, comparison)
        evidence = Evidence(
            gradients=comparison,
            may_be_empty=self._may_be_empty,
            at_unseen_kink=bool(
                comparison.fault and not answer.groups and self._is_at_kink(comparison.fault)
            ),
            untraced=tuple(self._untraced),
        )
        unasked = real_parts({name: self.flat.arrays[name] for name in self._left_out or ()})
        return answer.counted(evidence).leaving_out(
            {name: x.size for name, x in unasked.items()}, State.UNASKED
        )

    def derivatives(self) -> Iterator[Subject]:
        flat = replace(self.flat, variables=self._variables)
        for mode in self._derived:
            if mode == "reverse":
                seeds = self.seeds(self.cotangents)
            else:
                parts = real_parts({name: flat.arrays[name] for name in flat.variables})
                drawn = draw_cotangents(parts, self.dtypes, dict.fromkeys(parts, self._precision), self.seed)
                seeds = {name: flat.library.make(joined(name, drawn)) for name in flat.variables}
            yield FunctionSubject(
                flat.derivative(seeds, forward=mode == "forward"),
                self.modes,
                self.seed + 1,
                derived=self._derived,
                skipped=self._skipped,
                may_be_empty=self._may_be_empty,
            )

    def seeds(self, cotangents: Arrays, layouts: Mapping[str, object] | None = None) -> Tensors:
        """Cotangents as the library takes them."""
        library, foreign = self.flat.library, {y: it for y, it in self._results.items() if is_foreign(it)}
        arrays = {name: joined(name, cotangents, library.conjugates) for name in self._outputs}
        return {
            name: library.make(array, foreign.get(name, (layouts or {}).get(name)))
            for name, array in arrays.items()
        }

    @property
    def _variables(self) -> list[str]:
        return [name for name in self.flat.variables if name not in (self._left_out or ())]

    @cached_property
    def _pulled_back(self) -> tuple[Tensors, Backward]:
        """The outputs and the backward. The optional variables get no gradient if autodiff refuses them."""
        flat = self.flat
        if flat.vjp:
            return {}, lambda seeds: flat.pullback(flat.fresh())[1](seeds)
        with _answering("the backward"):
            try:
                outputs, back = flat.pullback(flat.fresh())
                if flat.optional:
                    back({name: flat.library.make(flat.library.to_array(y)) for name, y in outputs.items()})
                    outputs, back = flat.pullback(flat.fresh())
                return outputs, back
            except Exception:
                if not flat.optional:
                    raise
            outputs, part = flat.without_optional().pullback(flat.fresh())
            return outputs, lambda seeds: dict.fromkeys(flat.optional) | part(seeds)

    @cached_property
    def _untraced(self) -> list[str]:
        """Autodiff may decline some outputs. If it declines all, it claims that the gradient is zero."""
        traced = self._pulled_back[0] if "reverse" in self.modes and not self.flat.is_derived else {}
        declined = [name for name, y in traced.items() if not self.flat.library.is_traced(y)]
        return declined if len(declined) < len(traced) else []

    @cached_property
    def _outputs(self) -> dict[str, Array]:
        """Those that get a cotangent."""
        if not self._results:  # No gradient depends on anything.
            raise UnansweredError(Evidence(may_be_empty=True))
        results = (self._pulled_back[0] if "reverse" in self.modes else {}) or self._results
        return {
            name: self.flat.library.to_array(y).copy()
            for name, y in results.items()
            if name not in self._untraced
        }

    @cached_property
    def _precision(self) -> Precision:
        inputs = {name: self.flat.arrays[name] for name in self.flat.variables}
        return coarsest(x.dtype for tensors in (self._outputs, inputs) for x in real_parts(tensors).values())

    @cached_property
    def _called(self) -> Function:
        function = reference(self.flat, real_parts(self._outputs), self._precision, self._sizes)
        if function is None:
            raise UnansweredError(_RANDOM)
        return function

    def _compare(self, gradient: NumericGradient, claims: Arrays) -> Comparison:
        """Compare some claims, and look in the function for what else may explain a difference."""
        function, comparison = gradient.function, gradient.compare(claims)
        unclear = comparison.fault or comparison.doubt or comparison.count(State.NO_SLOPE)
        if unclear and is_random(self._called, self._precision):
            raise UnansweredError(_RANDOM)
        if not (fault := comparison.fault):
            return comparison
        # Stairs hide a large share of a slope from short steps.
        actual, expected = fault.mismatch.actual, fault.mismatch.expected
        hidden = abs(actual) > (1 + FLOAT16.resolution) * abs(expected) or actual * expected < 0
        if hidden and (coarse := coarse_stairs(function)) and coarse > self._precision:
            precisions = dict.fromkeys(function.point, coarse)
            loose = NumericGradient(
                replace(function, eps=coarse.eps), gradient.cotangents, precisions, self.seed
            )
            if not loose.compare(claims).fault:
                return Comparison(
                    comparison.counts, doubt=replace(fault, cause=Excuse("stairs"), differing=None)
                )
        return comparison

    def _without_noise(self, gradient: NumericGradient, answer: Answer, comparison: Comparison) -> Comparison:
        """A backward whose terms cancel leaves noise that no output shows, but that moves with the point."""
        if not (nearby := [it for _ in range(JITTER_DRAWS) if (it := self._beside(answer.cotangents))]):
            return comparison
        cleaned = {}
        for name, claimed in answer.gradients.items():
            noise = np.std([it[name].astype(np.float64) for it in nearby], axis=0)
            cleaned[name] = np.where(tolerance.is_noise(claimed, noise, self._precision), 0, claimed)
        return comparison if (found := self._compare(gradient, cleaned)).fault else found

    def _is_at_kink(self, fault: Discrepancy) -> bool:
        """Whether the slope has a kink here, or the backward is right just beside the point."""
        worst = fault.mismatch
        if fault.kink or len(fault.members) > 1:
            return bool(fault.kink) or worst.pattern == TIE
        beside = self._beside(self.cotangents)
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
            return self._claims(self.seeds(cotangents), back)
        except Exception:
            return None

    def _in_parts(self, seeds: Tensors) -> Arrays:
        """The sum of the gradients for no cotangent at all, and for each half of them."""
        items = list(seeds.items())
        choices = [{}, *(dict(items[half::2]) for half in (0, 1)[: len(items)])]
        parts = [self._claims(chosen, self._pulled_back[1]) for chosen in choices]
        add = partial(np.add, dtype=np.float64)
        return {name: reduce(add, (part[name] for part in parts)) for name in parts[0]}

    def _in_a_batch(self, seeds: Tensors) -> Arrays:
        library, back = self.flat.library, self._pulled_back[1]
        arrays = {name: library.to_array(seed) for name, seed in seeds.items()}
        stacked = {name: library.make(np.stack([-array, array])) for name, array in arrays.items()}
        return self._claims(
            stacked, lambda given: {x: g if g is None else g[1] for x, g in back(given).items()}
        )

    def _claims(self, seeds: Tensors, back: Backward) -> Arrays:
        """The backward's answer by real part."""
        flat, library, claims = self.flat, self.flat.library, {}
        with _answering("the vjp" if flat.vjp else "the backward"):
            answer = back(seeds)
        if self._left_out is None:
            self._left_out = [
                name for name in flat.variables if name in flat.optional and answer[name] is None
            ]
            after = real_parts({y: library.to_array(it) for y, it in seeds.items()}, library.conjugates)
            self._overwrites = flat.vjp is not None and any(
                not np.array_equal(it, self.cotangents[y]) for y, it in after.items()
            )
        for name in self._variables:
            like, given = flat.arrays[name], answer[name]
            unanswered = None if flat.vjp else np.zeros_like(like)  # Autodiff leaves out a zero.
            try:
                array = unanswered if given is None else library.to_array(given)
            except (TypeError, ValueError):
                no_array = Malformed("gradient", name, "dtype", like.dtype, type(given).__name__)
                raise UnansweredError(Evidence(malformed=no_array)) from None
            dtype = None if self._may_hold(array, like) else like.dtype
            if malformed := wrong_form("gradient", name, like, array, dtype):
                raise UnansweredError(Evidence(malformed=malformed))
            is_real_zero = like.dtype.kind == "c" and np.isrealobj(np.asarray(array))
            claims[name] = np.array(array, like.dtype if is_real_zero else None)
        return real_parts(claims, library.conjugates)

    def _may_hold(self, array: Array | None, like: Array) -> bool:
        """A gradient may have a wider type than its argument, and a zero may be an integer."""
        if array is None or (array.dtype.kind in "iu" and not array.any()):
            return True
        fits = (array.dtype.kind == "c") == (like.dtype.kind == "c")
        return fits and is_float(array.real.dtype) and not precision_of(array.real.dtype) > self._precision


@contextmanager
def _answering(what: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        kind = UnsupportedError if isinstance(error, NotImplementedError | SkipTest) else BackendError
        raise UnansweredError(
            Evidence(refusal=kind(f"{what} raised {type(error).__name__}: {bounded(str(error))}"))
        ) from None
