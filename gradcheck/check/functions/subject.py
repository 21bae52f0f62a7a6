"""A Python function with its derivatives, as a subject."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from gradcheck.check.calls import are_equal
from gradcheck.check.evidence import Evidence, Malformed, wrong_form
from gradcheck.check.functions.agreement import Agreement
from gradcheck.check.functions.backward import Backward, answering
from gradcheck.check.functions.beside import Beside
from gradcheck.check.functions.flat import FlatFunction
from gradcheck.check.functions.libraries import Tensors, joined, real_parts
from gradcheck.check.functions.reach import moving, precisions_of
from gradcheck.check.functions.reference import (
    RANDOM,
    FunctionReference,
    at_point,
    is_random,
    of_reference,
    remembering,
)
from gradcheck.check.subject import Answer, Arrays, AutodiffMode, Subject, UnansweredError
from gradcheck.errors import InputError
from gradcheck.numeric import (
    Accepted,
    Array,
    Effort,
    Excuse,
    Function,
    Precision,
    State,
    draw_cotangents,
    precision_of,
)
from gradcheck.result import Condition


@dataclass(frozen=True)
class CheckOptions:
    """How a function and its derivatives are examined."""

    derived: Sequence[AutodiffMode] = ("reverse",)
    """The modes whose results the next order differentiates."""
    derives_outputs: bool = False
    """Whether it also differentiates the outputs that come with those."""
    skipped: Sequence[Condition] = ("batched",)
    may_be_empty: bool = False
    accepted: Accepted = field(default_factory=Accepted)
    effort: Effort = Effort.FULL
    doubts_nan: bool = False
    """Whether a pass that would hide a few claims of NaN among the unjudged is `inconclusive`."""


class FunctionSubject(Subject):
    """It is examined inside its library's session."""

    def __init__(
        self, flat: FlatFunction, modes: Sequence[AutodiffMode], options: CheckOptions, seed: int = 0
    ) -> None:
        self.flat, self.modes, self.seed, self._options = flat, modes, seed, options
        if not flat.watched[0] and not flat.is_derived:
            raise InputError("there is nothing to differentiate: the function returns no float array")
        self.backward = Backward(flat)
        self._beside = Beside(flat, self.backward, seed)

    @cached_property
    def function(self) -> Function:
        return remembering(self._called)

    @cached_property
    def cotangents(self) -> Arrays:
        parts = real_parts(self._outputs)
        return draw_cotangents(parts, {name: y.dtype for name, y in parts.items()}, self._types[1], self.seed)

    @cached_property
    def dtypes(self) -> Mapping[str, np.dtype[Any]]:
        parts = real_parts({name: self.flat.arrays[name] for name in self._variables})
        return {name: x.dtype for name, x in parts.items()}

    @property
    def precisions(self) -> Mapping[str, Precision]:
        return self._types[0]

    @cached_property
    def conditions(self) -> Collection[Condition]:
        """A given vjp may have been made for this point alone."""
        library, has_graph = self.flat.library, self.flat.vjp is None
        has_strides = library.has_strides and any(y.size > 1 for y in self._outputs.values())
        possible: dict[Condition, bool] = {
            **dict.fromkeys(("together", "small-outputs", "second-time", "batched"), True),
            **dict.fromkeys(("one-sign", "partly-zero", "huge", "tiny"), True),
            **dict.fromkeys(("writes", "kept"), library.has_strides),
            **dict.fromkeys(("interleaved", "absent"), has_graph),
            "other-inputs": has_graph and self._options.effort > Effort.LEAST,
            **dict.fromkeys(("strided", "broadcast"), has_strides),
        }
        return [
            name
            for name, is_possible in possible.items()
            if is_possible and name not in self._options.skipped
        ]

    @property
    def is_singular(self) -> bool:
        return Answer(self.cotangents).measured(self.function, self.precisions, self.seed).is_rough()

    def place(self, mode: AutodiffMode) -> tuple[str, ...]:
        return ("forward mode",) if mode == "forward" else ()

    def vjp(self, cotangents: Arrays, condition: Condition | None = None) -> Answer:
        outputs = {} if condition else self._repeated(self.backward.outputs)
        return Answer(cotangents, self.backward.claims(cotangents, condition), outputs)

    def vjps_at_once(self, parts: Mapping[Condition, Arrays]) -> Sequence[Answer] | None:
        if "interleaved" in self.conditions and "other-inputs" not in self.conditions:
            self.backward.go_elsewhere()
        with suppress(Exception):
            found = self.backward.claims_at_once(parts, absent="absent" in self.conditions)
            return [*map(Answer, parts.values(), found)]
        return None

    def jvp(self, tangents: Arrays) -> tuple[Mapping[str, Any], Arrays | Malformed]:
        """A library gives no tangent for an output that does not move."""
        flat, library = self.flat, self.flat.library
        with answering("the jvp"):
            if flat.jvp:
                flat.call_at_the_point()
            seeds = self._tangents(tangents)
            outputs, found = flat.pushforward(flat.own() if flat.jvp else flat.fresh(), seeds)
            given = {
                y: library.to_array(tangent) for y in self._outputs if (tangent := found.get(y)) is not None
            }
        still = {} if flat.jvp else {name: np.zeros_like(y) for name, y in self._outputs.items()}
        moved = real_parts(still | given)
        forms = (wrong_form("tangent", y, like, moved.get(y)) for y, like in self.cotangents.items())
        return self._repeated(outputs), next(filter(None, forms), moved)

    def weigh(self, answer: Answer) -> Evidence:
        evidence = self.weigh_other_outputs(answer) if answer.only is None else None
        return evidence or self._weigh(answer, self.function, self._options.effort)

    def glance_at(self, answer: Answer) -> Evidence:
        return self._weigh(answer, self.function, Effort.LEAST)

    def weigh_other_outputs(self, first: Answer) -> Evidence | None:
        """Those that came with an answer, or with a reference the function's own."""
        if self.flat.reference and self.flat.is_derived:  # They are gradients, which have been judged.
            return None
        if self.flat.reference:
            return self._agreement.of_the_function or self._agreement.of(first.outputs, "reference")
        return self._agreement.of(first.outputs, "function") if first.outputs else None

    def revisit(self, first: Answer) -> Evidence | None:
        """At another point, a gradient may be wrong for reasons that the caller's would never meet.

        So it is held against finite differences only if it has not changed at all.
        """
        arrays = self.flat.elsewhere()
        claims = self.backward.claims_at(arrays, first.cotangents)
        if claims is None or not are_equal(claims, first.gradients) or not any(map(np.any, claims.values())):
            return None
        return self._weigh(first, at_point(self.function, self.flat, arrays), Effort.LEAST)

    def derivatives(self) -> Iterator[Subject]:
        flat = replace(self.flat, variables=self._variables)
        for mode in self._options.derived:
            if mode == "reverse":
                seeds = self.backward.seeds(self.cotangents)
            else:
                parts = real_parts({name: flat.arrays[name] for name in flat.variables})
                drawn = draw_cotangents(parts, self.dtypes, self.precisions, self.seed)
                seeds = self._tangents(drawn)
            derivative = flat.derivative(
                seeds, forward=mode == "forward", with_outputs=self._options.derives_outputs
            )
            yield FunctionSubject(derivative, self.modes, self._options, self.seed + 1)

    def _tangents(self, parts: Arrays) -> Tensors:
        """As the library takes them, for the variables that have one."""
        still = {
            name: np.zeros_like(x) for name, x in real_parts(self.flat.arrays).items() if name not in parts
        }
        names = [
            name for name in self._variables if any(name + end in parts for end in ("", ".real", ".imag"))
        ]
        parts = still | dict(parts)
        return {
            name: self.flat.library.beside(joined(name, parts), self.flat.tensors[name]) for name in names
        }

    def _repeated(self, outputs: Tensors) -> Arrays:
        """The outputs as a derivative has computed them, where those may be other than the function's."""
        flat = self.flat
        if flat.primal:
            with answering("the derivative"):
                outputs = flat.primal(flat.own())
        elif not flat.library.repeats_outputs:
            return {}
        arrays = {name: flat.library.to_array(y) for name, y in outputs.items() if name in self._outputs}
        if outputs or flat.primal:
            for name, like in self._outputs.items():
                if malformed := wrong_form("output", name, like, arrays.get(name)):
                    raise UnansweredError(Evidence(malformed=malformed))
        return real_parts(arrays)

    @cached_property
    def _agreement(self) -> Agreement:
        return Agreement(self.flat, self.function, self._outputs, self._types[1], self._options.accepted)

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
        is_traced = "reverse" in self.modes and not flat.library.repeats_outputs
        results = (self.backward.outputs if is_traced else {}) or flat.watched[0]
        return {
            name: flat.library.to_array(y).copy() for name, y in results.items() if name not in self._untraced
        }

    @cached_property
    def _types(self) -> tuple[Mapping[str, Precision], Mapping[str, Precision]]:
        return precisions_of(self.flat, self._outputs)

    @cached_property
    def _called(self) -> Function:
        if self.flat.reference:
            function = of_reference(self.flat, self._outputs, max(self.precisions.values()))
        else:
            function = FunctionReference(self.flat, real_parts(self._outputs), self._types[1]).best()
        if function is None:
            raise UnansweredError(RANDOM)
        return function

    def _weigh(self, answer: Answer, function: Function, effort: Effort) -> Evidence:
        if answer.malformed:
            return Evidence(malformed=answer.malformed)
        is_here = function is self.function and not answer.groups
        gradient = answer.measured(function, self.precisions, self.seed, self._options.accepted)
        beside = partial(self._beside.claims, answer.cotangents) if is_here else lambda power: ()
        comparison = gradient.compare(answer.claims, only=answer.only, beside=beside, effort=effort)
        unclear = comparison.fault or comparison.doubt or comparison.count(State.NO_SLOPE)
        if unclear and is_random(self._called, max(self.precisions.values())):
            raise UnansweredError(RANDOM)
        is_sound = (
            not (comparison.fault or comparison.doubt)
            and comparison.judged >= comparison.count(State.NO_SLOPE) > 0
        )
        if self._options.doubts_nan and is_sound and any(np.isnan(x).any() for x in answer.claims.values()):
            raise UnansweredError(
                Evidence(invalid="the gradient is NaN where the function has no finite value or slope")
            )
        is_precise = self.flat.reference or (unclear and function.inside)
        fault = comparison.fault if is_here and answer.only is None else None
        at_a_kink = bool(fault and self._beside.shows_a_kink(fault, self.cotangents))
        if fault and at_a_kink and self._is_an_unseen_chain and np.isfinite(fault.mismatch.actual):
            comparison = replace(comparison, fault=None, doubt=replace(fault, cause=Excuse("undeclared")))
            at_a_kink = False
        evidence = Evidence(
            gradients=comparison,
            coarser={
                x: precision.name
                for x, precision in self.precisions.items()
                if x in self.dtypes and precision > precision_of(self.dtypes[x])
            },
            may_be_empty=self._options.may_be_empty,
            outputs_against="reference" if self.flat.reference else "oracle",
            arguments=["rtol"] if is_precise else ["rtol", "reference"],
            at_unseen_kink=at_a_kink,
        )
        unasked = real_parts(
            {x: self.flat.arrays[x] for x in (*sorted(self.flat.unmarked), *(self.backward.left_out or ()))}
        )
        evidence = answer.counted(evidence).leaving_out(
            {name: x.size for name, x in unasked.items()}, State.UNASKED
        )
        return evidence.leaving_out(self._cut, State.UNTRACED)

    @property
    def _is_an_unseen_chain(self) -> bool:
        """Whether the claims come of the chain rule, through operations that the library never shows."""
        library = self.flat.library
        return library.has_autodiff and not (library.shows_operations or self.flat.vjp or self.flat.jvp)

    @cached_property
    def _cut(self) -> Mapping[str, int]:
        """The sizes of the outputs that autodiff does not follow although they move."""
        moved = moving(self.flat, self.flat.variables) if self._untraced else set()
        outputs = {name: self.flat.watched[0][name] for name in self._untraced if name in moved}
        return {name: self.flat.library.to_array(y).size for name, y in outputs.items()}
