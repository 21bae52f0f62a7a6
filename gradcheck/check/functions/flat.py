"""A user's function as one from named tensors to named tensors, with its derivatives."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from gradcheck.check.functions.libraries import Forward, Library, Tensors
from gradcheck.numeric import Array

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
    """Variables that the user has not marked as such, whose gradient may be left out."""
    is_derived: bool = False

    @cached_property
    def arrays(self) -> dict[str, Array]:
        return {name: self.library.to_array(x).copy() for name, x in self.tensors.items()}

    def fresh(self, arrays: Mapping[str, Array] | None = None) -> Tensors:
        """Tensors that the function may write to, at the point or with other values."""
        return {name: self.library.make(x, self.tensors[name]) for name, x in (arrays or self.arrays).items()}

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
            self, run=run, tensors=tensors, variables=variables, vjp=None, jvp=None, is_derived=True
        )
