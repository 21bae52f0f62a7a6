"""A user's function as one from named tensors to named tensors, with its derivatives."""

import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from gradcheck.check.functions.libraries import Forward, Library, Tensors, Watched
from gradcheck.errors import FunctionRaisedError, InputError
from gradcheck.numeric import Array, nudged
from gradcheck.phrases import bounded

Derivative = Callable[[Tensors, Tensors], Tensors]
"""From the tensors and the cotangents or tangents, to the gradients or the outputs' tangents."""


@dataclass(frozen=True)
class FlatFunction:
    run: Forward
    tensors: Tensors
    """Every inexact one at the point, as it was given."""
    variables: Sequence[str]
    library: Library
    vjp: Derivative | None = None
    jvp: Derivative | None = None
    """The user's own. Otherwise the library's are judged."""
    optional: frozenset[str] = field(default_factory=frozenset)
    """Variables that are mere numbers, whose gradient may be left out."""
    unmarked: frozenset[str] = field(default_factory=frozenset)
    """The float arguments that are no variables because the caller has marked others."""
    is_derived: bool = False
    reference: Forward | None = None
    """The function on which differences are taken, if that is another."""
    primal: Forward | None = None
    """The outputs as the user's own derivative computes them."""
    warned: list[warnings.WarningMessage] = field(default_factory=list)
    """The warnings of its first calls in a session. Those of our steps mean nothing."""

    @cached_property
    def arrays(self) -> dict[str, Array]:
        return {name: self.library.to_array(x).copy() for name, x in self.own().items()}

    def fresh(self, arrays: Mapping[str, Array] | None = None) -> Tensors:
        """Tensors that the function may write to, at the point or with other values."""
        arrays, self.library.has_strayed = arrays or self.arrays, True
        same = self.library.own(
            {name: self.tensors[name] for name in self._fixed if arrays[name] is self.arrays[name]}
        )
        return {
            name: same[name] if name in same else self.library.make(x, self.tensors[name])
            for name, x in arrays.items()
        }

    @cached_property
    def _fixed(self) -> Collection[str]:
        """The tensors for which the caller's own objects will do, as long as they keep their type."""
        return self.tensors.keys() - set(self.variables)

    def own(self) -> Tensors:
        """The caller's own objects, at the point."""
        return self.library.own(self.tensors)

    def elsewhere(self) -> dict[str, Array]:
        """The arrays, with other values for the variables."""
        rng = np.random.default_rng(0)
        return self.arrays | {name: nudged(self.arrays[name], rng) for name in self.variables}

    def call_at_the_point(self) -> None:
        """Make this the last call, for a function that keeps what it was given."""
        try:
            self.run(self.own())
        except Exception:  # It writes into a leaf, or needs to differentiate its arguments.
            with suppress(Exception):
                self.run(self.fresh())

    @contextmanager
    def session(self) -> Iterator[None]:
        """Spans a check, of whose steps the function keeps none."""
        with self.library.session():
            with warnings.catch_warnings(record=True, action="always") as caught:
                self.watched  # noqa: B018
            self.warned.extend(caught or ())
            yield
            if self.library.has_strayed:
                self.call_at_the_point()

    @property
    def watched(self) -> Watched:
        """The first call. It gets the caller's own objects, unless the function refuses those."""
        return self._first_call[0]

    @property
    def refuses_own(self) -> bool:
        """Whether the function raises when it is called just as its caller would."""
        return self._first_call[1]

    @cached_property
    def _first_call(self) -> tuple[Watched, bool]:
        library, errors = self.library, []

        def at(is_own: bool) -> Tensors:
            return self.fresh(None if is_own else self.elsewhere())

        def differentiable() -> Tensors:
            tensors = self.fresh()
            return tensors | {name: library.differentiable(tensors[name]) for name in self.variables}

        self.arrays  # noqa: B018 - before anything writes into them
        for tensors in (self.own, self.fresh, differentiable):
            for is_watched in (True, False) if library.has_autodiff else (True,):
                try:
                    found = (
                        library.watch(self.run, tensors(), self.variables, at)
                        if is_watched
                        else (self.run(tensors()), None)
                    )
                except InputError:
                    raise
                except Exception as error:
                    errors.append(error)
                    continue
                outputs = {name: y if library.has_autodiff else copy(y) for name, y in found[0].items()}
                if not self.is_derived:
                    library.capture(
                        self.run, self.fresh(), {name: self.tensors[name] for name in self.variables}
                    )
                return (outputs, found[1]), tensors != self.own
        raise FunctionRaisedError(
            f"the function raised {type(errors[0]).__name__} at its inputs: {bounded(str(errors[0]))}"
        ) from errors[0]

    def pullback(self, tensors: Tensors, graph: bool = False) -> tuple[Tensors, Callable[[Tensors], Tensors]]:
        if (vjp := self.vjp) is None:
            return self.library.pullback(self.run, tensors, self.variables, graph)
        return {}, lambda cotangents: vjp(tensors, cotangents)

    def pushforward(self, tensors: Tensors, tangents: Tensors) -> tuple[Tensors, Tensors]:
        if self.jvp:
            return {}, self.jvp(tensors, tangents)
        return self.library.pushforward(self.run, tensors, tangents)

    def without_optional(self) -> "FlatFunction":
        return replace(
            self, variables=[x for x in self.variables if x not in self.optional], optional=frozenset()
        )

    def derivative(
        self, seeds: Tensors, *, forward: bool = False, with_outputs: bool = False
    ) -> "FlatFunction":
        """The gradients as a function of the tensors and the cotangents, or else the same in forward mode."""
        kind, label = ("tangent", "the tangent of") if forward else ("cotangent", "the gradient of")
        names = {name: f"the {kind} of {name}" for name in seeds}

        def run(flat: FlatFunction, tensors: Tensors) -> Tensors:
            own, given = (
                {x: tensors[x] for x in self.tensors},
                {y: tensors[name] for y, name in names.items()},
            )
            if forward:
                outputs, found = flat.pushforward(own, given)
            else:
                outputs, pull = flat.pullback(own, graph=True)
                found = pull({name: seed for name, seed in given.items() if flat.vjp or name in outputs})
            derived = {
                f"{label} {name}": self.library.plain(tensor)
                for name, tensor in found.items()
                if tensor is not None
            }
            return outputs | derived if with_outputs else derived

        return FlatFunction(
            partial(run, self),
            self.tensors | {names[y]: seed for y, seed in seeds.items()},
            [*self.variables, *names.values()],
            self.library,
            optional=self.optional,
            is_derived=True,
            reference=self.reference and partial(run, replace(self, run=self.reference, vjp=None, jvp=None)),
        )


@dataclass(frozen=True)
class Widened(FlatFunction):
    """A reference, which gets its inexact tensors in other types than the function does."""

    wide: dict[str, Array] = field(default_factory=dict)

    @classmethod
    def of(cls, flat: FlatFunction, dtypes: Mapping[str, np.dtype[Any]]) -> "Widened":
        assert flat.reference is not None
        wide = {name: x.astype(dtypes[name]) for name, x in flat.arrays.items()}
        return cls(flat.reference, flat.tensors, flat.variables, flat.library, is_derived=True, wide=wide)

    @cached_property
    def arrays(self) -> dict[str, Array]:
        return self.wide

    @cached_property
    def _fixed(self) -> Collection[str]:
        return ()

    def own(self) -> Tensors:
        return self.fresh()
