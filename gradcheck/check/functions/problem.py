"""The oracle's side of a function's check, and how claims about its derivatives compare."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from unittest import SkipTest

from gradcheck.check.evidence import Evidence
from gradcheck.check.functions.flat import FlatFunction
from gradcheck.check.functions.libraries import Tensors, is_foreign, joined, real_parts
from gradcheck.check.functions.reference import Arrays, is_random, reference, remembering
from gradcheck.errors import BackendError, InputError, UnsupportedError
from gradcheck.numeric import Comparison, Excuse, Function, NumericGradient, State, coarsest, draw_cotangents
from gradcheck.numeric.noise import coarse_stairs
from gradcheck.numeric.precision import FLOAT16

RANDOM = Evidence(
    invalid="the function is random: it gives other outputs for the same arguments\n"
    "seed it inside the function, or put a module into eval() mode"
)


def refusal(what: str, error: Exception) -> Evidence:
    kind = UnsupportedError if isinstance(error, NotImplementedError | SkipTest) else BackendError
    return Evidence(refusal=kind(f"{what} raised {type(error).__name__}: {error}"))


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


class FunctionProblem:
    """A function with the outputs that it really gives, by path."""

    def __init__(self, flat: FlatFunction, outputs: Tensors, sizes: list[int], seed: int) -> None:
        self.flat, self.seed = flat, seed
        self.outputs = {name: flat.library.to_array(y).copy() for name, y in outputs.items()}
        self._foreign = {name: y for name, y in outputs.items() if is_foreign(y)}
        self.parts = real_parts(self.outputs)
        inputs = real_parts({name: flat.arrays[name] for name in flat.variables})
        self.precision = coarsest(x.dtype for x in (*self.parts.values(), *inputs.values()))
        self._called = reference(flat, self.parts, self.precision, sizes)
        self.function = self._called and remembering(self._called)

    @cached_property
    def cotangents(self) -> Arrays:
        """Random ones, by real part."""
        dtypes = {name: y.dtype for name, y in self.parts.items()}
        return draw_cotangents(self.parts, dtypes, dict.fromkeys(dtypes, self.precision), self.seed)

    @cached_property
    def gradient(self) -> NumericGradient:
        return self.gradient_for(self.cotangents)

    def gradient_for(self, cotangents: Arrays, function: Function | None = None) -> NumericGradient:
        function = function or self.function
        assert function is not None
        return NumericGradient(function, cotangents, dict.fromkeys(function.point, self.precision), self.seed)

    def seeds(self, cotangents: Arrays, layouts: Mapping[str, object] | None = None) -> Tensors:
        """Cotangents as the library takes them."""
        library = self.flat.library
        arrays = {name: joined(name, cotangents, library.conjugates) for name in self.outputs}
        return {
            name: library.make(it, self._foreign.get(name, (layouts or {}).get(name)))
            for name, it in arrays.items()
        }

    def weigh(self, gradient: NumericGradient, claims: Arrays) -> Evidence:
        """Compare some claims, and look in the function for what else may explain a difference."""
        function, comparison = gradient.function, gradient.compare(claims)
        unclear = comparison.fault or comparison.doubt or comparison.count(State.NO_SLOPE)
        if unclear and self._called and is_random(self._called, self.precision):
            return RANDOM
        # Stairs hide a large share of a slope from short steps.
        fault = comparison.fault
        hidden = fault and abs(fault.mismatch.actual) > (1 + FLOAT16.resolution) * abs(
            fault.mismatch.expected
        )
        flipped = fault and fault.mismatch.actual * fault.mismatch.expected < 0
        if fault and (hidden or flipped) and (coarse := coarse_stairs(function)) and coarse > self.precision:
            loose = NumericGradient(
                replace(function, eps=coarse.eps),
                gradient.cotangents,
                dict.fromkeys(function.point, coarse),
                self.seed,
            )
            if not loose.compare(claims).fault:
                comparison = Comparison(
                    comparison.counts, doubt=replace(fault, cause=Excuse("stairs"), differing=None)
                )
        return Evidence(gradients=comparison)
