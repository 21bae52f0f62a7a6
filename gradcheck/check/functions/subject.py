"""A Python function with its derivatives, as a subject."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from gradcheck.check.calls import are_equal
from gradcheck.check.evidence import Evidence, Malformed, wrong_form
from gradcheck.check.functions.backward import Backward, answering
from gradcheck.check.functions.flat import FlatFunction
from gradcheck.check.functions.libraries import joined, real_parts
from gradcheck.check.functions.reach import moving, precisions_of
from gradcheck.check.functions.reference import Reference, is_random, remembering
from gradcheck.check.subject import Answer, Arrays, Mode, Subject, UnansweredError
from gradcheck.errors import InputError
from gradcheck.numeric import (
    Array,
    Discrepancy,
    Function,
    Precision,
    State,
    draw_cotangents,
    precision_of,
    signed_uniform,
)
from gradcheck.numeric.discrepancy import TIE
from gradcheck.numeric.function import JITTER_DRAWS
from gradcheck.numeric.precision import KINK_RADIUS
from gradcheck.result import Condition

_RANDOM = Evidence(
    invalid="the function is random: it gives other outputs for the same arguments\n"
    "seed it inside the function, or put a module into eval() mode"
)
# A backward that errs this many times less beside the point has its trouble at the point itself.
_BETTER_BESIDE = 100
_ONLY_ON_REQUEST: tuple[Condition, ...] = ("batched",)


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
    ) -> None:
        self.flat, self.modes, self.seed = flat, modes, seed
        self._derived, self._skipped, self._may_be_empty = derived, skipped, may_be_empty
        if not flat.watched[0] and not flat.is_derived:
            raise InputError("there is nothing to differentiate: the function returns no float array")
        self.backward = Backward(flat)
        self._rng = np.random.default_rng(seed)

    @cached_property
    def function(self) -> Function:
        return remembering(self._called)

    @cached_property
    def cotangents(self) -> Arrays:
        parts = real_parts(self._outputs)
        return draw_cotangents(parts, {name: y.dtype for name, y in parts.items()}, self._types[1], self.seed)

    @property
    def dtypes(self) -> Mapping[str, np.dtype[Any]]:
        parts = real_parts({name: self.flat.arrays[name] for name in self._variables})
        return {name: x.dtype for name, x in parts.items()}

    @property
    def precisions(self) -> Mapping[str, Precision]:
        return self._types[0]

    @property
    def conditions(self) -> Collection[Condition]:
        """A given vjp may have been made for this point alone."""
        library, has_graph = self.flat.library, self.flat.vjp is None
        has_strides = library.has_strides and any(y.size > 1 for y in self._outputs.values())
        possible: dict[Condition, bool] = {
            **dict.fromkeys(("together", "second-time", "batched"), True),
            **dict.fromkeys(("one-sign", "partly-zero", "huge", "tiny"), True),
            **dict.fromkeys(("writes", "kept"), library.has_strides),
            **dict.fromkeys(("interleaved", "other-inputs", "absent"), has_graph),
            **dict.fromkeys(("strided", "broadcast"), has_strides),
        }
        return [name for name, is_possible in possible.items() if is_possible and name not in self._skipped]

    @property
    def is_singular(self) -> bool:
        return Answer(self.cotangents).measured(self.function, self.precisions, self.seed).is_rough()

    def place(self, mode: Mode) -> tuple[str, ...]:
        return ("forward mode",) if mode == "forward" else ()

    def vjp(self, cotangents: Arrays, condition: Condition | None = None) -> Answer:
        return Answer(cotangents, self.backward.claims(cotangents, condition))

    def jvp(self, tangents: Arrays) -> tuple[Mapping[str, Any], Arrays | Malformed]:
        """A library gives no tangent for an output that does not move."""
        flat, library = self.flat, self.flat.library
        with answering("the jvp"):
            if flat.jvp:
                flat.call_at_the_point()
            seeds = {name: library.make(joined(name, tangents)) for name in self._variables}
            found = flat.pushforward(flat.own() if flat.jvp else flat.fresh(), seeds)
            given = {
                y: library.to_array(tangent) for y in self._outputs if (tangent := found.get(y)) is not None
            }
        still = {} if flat.jvp else {name: np.zeros_like(y) for name, y in self._outputs.items()}
        moved = real_parts(still | given)
        forms = (wrong_form("tangent", y, like, moved.get(y)) for y, like in self.cotangents.items())
        return {}, next(filter(None, forms), moved)

    def weigh(self, answer: Answer) -> Evidence:
        return self._weigh(answer, self.function)

    def revisit(self, first: Answer) -> Evidence | None:
        """At another point, a gradient may be wrong for reasons that the caller's would never meet.

        So it is held against finite differences only if it has not changed at all.
        """
        arrays = self.flat.elsewhere()
        claims = self.backward.claims_at(arrays, first.cotangents)
        if claims is None or not are_equal(claims, first.gradients):
            return None
        point = real_parts({name: arrays[name] for name in self.flat.variables})
        there = self.function.at({name: x.astype(np.float64) for name, x in point.items()})
        if first.measured(there, self.precisions, self.seed).agrees_on_the_whole(claims):
            return None
        return self._weigh(first, there)

    def derivatives(self) -> Iterator[Subject]:
        flat = replace(self.flat, variables=self._variables)
        for mode in self._derived:
            if mode == "reverse":
                seeds = self.backward.seeds(self.cotangents)
            else:
                parts = real_parts({name: flat.arrays[name] for name in flat.variables})
                drawn = draw_cotangents(parts, self.dtypes, self.precisions, self.seed)
                seeds = {name: flat.library.make(joined(name, drawn)) for name in flat.variables}
            yield FunctionSubject(
                flat.derivative(seeds, forward=mode == "forward"),
                self.modes,
                self.seed + 1,
                derived=self._derived,
                skipped=self._skipped,
                may_be_empty=self._may_be_empty,
            )

    @property
    def _variables(self) -> list[str]:
        return [name for name in self.flat.variables if name not in (self.backward.left_out or ())]

    @cached_property
    def _untraced(self) -> list[str]:
        """Autodiff may decline some outputs. If it declines all, it claims that the gradient is zero."""
        traced = self.backward.outputs if "reverse" in self.modes and not self.flat.is_derived else {}
        declined = [name for name, y in traced.items() if not self.flat.library.is_traced(y)]
        return declined if len(declined) < len(traced) else []

    @cached_property
    def _outputs(self) -> dict[str, Array]:
        """Those that get a cotangent."""
        flat = self.flat
        if not flat.watched[0]:  # No gradient depends on anything.
            raise UnansweredError(Evidence(may_be_empty=True))
        results = (self.backward.outputs if "reverse" in self.modes else {}) or flat.watched[0]
        return {
            name: flat.library.to_array(y).copy() for name, y in results.items() if name not in self._untraced
        }

    @cached_property
    def _types(self) -> tuple[Mapping[str, Precision], Mapping[str, Precision]]:
        return precisions_of(self.flat, self._outputs)

    @cached_property
    def _called(self) -> Function:
        function = Reference(self.flat, real_parts(self._outputs), self._types[1]).best()
        if function is None:
            raise UnansweredError(_RANDOM)
        return function

    def _weigh(self, answer: Answer, function: Function) -> Evidence:
        if answer.malformed:
            return Evidence(malformed=answer.malformed)
        is_here = function is self.function and not answer.groups
        gradient = answer.measured(function, self.precisions, self.seed)
        scatter = partial(self._scatter, answer.cotangents) if is_here else dict
        comparison = gradient.compare(answer.claims, only=answer.only, scatter=scatter)
        unclear = comparison.fault or comparison.doubt or comparison.count(State.NO_SLOPE)
        if unclear and is_random(self._called, max(self.precisions.values())):
            raise UnansweredError(_RANDOM)
        is_first = is_here and answer.only is None
        evidence = Evidence(
            gradients=comparison,
            coarser={
                x: it.name
                for x, it in self.precisions.items()
                if x in self.dtypes and it > precision_of(self.dtypes[x])
            },
            may_be_empty=self._may_be_empty,
            at_unseen_kink=bool(is_first and comparison.fault and self._is_at_kink(comparison.fault)),
        )
        unasked = real_parts(
            {x: self.flat.arrays[x] for x in (*sorted(self.flat.unmarked), *(self.backward.left_out or ()))}
        )
        evidence = answer.counted(evidence).leaving_out(
            {name: x.size for name, x in unasked.items()}, State.UNASKED
        )
        return evidence.leaving_out(self._cut, State.UNTRACED)

    @cached_property
    def _cut(self) -> Mapping[str, int]:
        """The sizes of the outputs that autodiff does not follow although they move."""
        moved = moving(self.flat, self.flat.variables) if self._untraced else set()
        outputs = {name: self.flat.watched[0][name] for name in self._untraced if name in moved}
        return {name: self.flat.library.to_array(y).size for name, y in outputs.items()}

    def _scatter(self, cotangents: Arrays) -> Arrays:
        """How far each claim moves among points within rounding of this one."""
        nearby = [claims for _ in range(JITTER_DRAWS) if (claims := self._beside(cotangents))]
        return (
            {name: np.std([it[name].astype(np.float64) for it in nearby], axis=0) for name in nearby[0]}
            if nearby
            else {}
        )

    def _is_at_kink(self, fault: Discrepancy) -> bool:
        """Whether the slope has a kink here, or the backward is right just beside the point."""
        worst = fault.mismatch
        if fault.kink or len(fault.members) > 1:
            return bool(fault.kink) or worst.pattern == TIE
        beside = self._beside(self.cotangents)
        error = abs(float(beside[worst.name][worst.index]) - worst.expected) if beside else np.inf
        return error < np.inf and not abs(worst.actual - worst.expected) <= _BETTER_BESIDE * error

    def _beside(self, cotangents: Arrays) -> Arrays | None:
        """The backward's answer at another point within rounding of this one, if it gives one."""
        flat, parts = self.flat, real_parts(self.flat.arrays)
        for name, x in real_parts({name: flat.arrays[name] for name in flat.variables}).items():
            step = KINK_RADIUS * precision_of(x.dtype).eps * np.where(x == 0, 1, np.abs(x).astype(np.float64))
            parts[name] = np.asarray(x + step * signed_uniform(self._rng, x.shape)).astype(x.dtype)
        return self.backward.claims_at({name: joined(name, parts) for name in flat.arrays}, cotangents)
