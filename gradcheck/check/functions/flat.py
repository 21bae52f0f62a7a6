"""A user's function as one from named tensors to named tensors, with its derivatives."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from gradcheck.check.functions.libraries import Forward, Library, Tensors, Watched
from gradcheck.errors import InputError
from gradcheck.numeric import Array
from gradcheck.numeric.probes import nudged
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

    @cached_property
    def arrays(self) -> dict[str, Array]:
        return {name: self.library.to_array(x).copy() for name, x in self.own().items()}

    def fresh(self, arrays: Mapping[str, Array] | None = None) -> Tensors:
        """Tensors that the function may write to, at the point or with other values."""
        return {name: self.library.make(x, self.tensors[name]) for name, x in (arrays or self.arrays).items()}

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
            self.watched  # noqa: B018
            yield
            self.call_at_the_point()

    @cached_property
    def watched(self) -> Watched:
        """The first call. It gets the caller's own objects, unless the function refuses those."""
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
                return outputs, found[1]
        raise InputError(
            f"the function raised {type(errors[0]).__name__} at its inputs: {bounded(str(errors[0]))}"
        ) from errors[0]

    def pullback(self, tensors: Tensors, graph: bool = False) -> tuple[Tensors, Callable[[Tensors], Tensors]]:
        if (vjp := self.vjp) is None:
            return self.library.pullback(self.run, tensors, self.variables, graph)
        return {}, lambda cotangents: vjp(tensors, cotangents)

    def pushforward(self, tensors: Tensors, tangents: Tensors) -> Tensors:
        return (
            self.jvp(tensors, tangents) if self.jvp else self.library.pushforward(self.run, tensors, tangents)
        )

    def without_optional(self) -> "FlatFunction":
        return replace(
            self, variables=[x for x in self.variables if x not in self.optional], optional=frozenset()
        )

    def derivative(self, seeds: Tensors, forward: bool = False) -> "FlatFunction":
        """The gradients as a function of the tensors and the cotangents, or else the same in forward mode."""
        kind = "tangent" if forward else "cotangent"
        names = {name: f"the {kind} of {name}" for name in seeds}

        def run(tensors: Tensors) -> Tensors:
            own, given = {x: tensors[x] for x in self.tensors}, {y: tensors[it] for y, it in names.items()}
            found = self.pushforward(own, given) if forward else self.pullback(own, graph=True)[1](given)
            label = "the tangent of" if forward else "the gradient of"
            return {f"{label} {name}": self.library.plain(it) for name, it in found.items() if it is not None}

        tensors = self.tensors | {names[y]: seed for y, seed in seeds.items()}
        variables = [*self.variables, *names.values()]
        return replace(
            self,
            run=run,
            tensors=tensors,
            variables=variables,
            vjp=None,
            jvp=None,
            unmarked=frozenset(),
            is_derived=True,
        )
