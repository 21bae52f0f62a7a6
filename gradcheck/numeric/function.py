"""The function whose derivative is in question."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from gradcheck.numeric.precision import FLOAT64, Precision

Array = NDArray[Any]
Batch = Sequence[Array | None]
"""One entry per variable: `None` if it stays at the point, or its values with a leading batch axis."""
Evaluate = Callable[[Batch], Sequence[Array]]
"""Gives every output with the batch axis, and NaN for a point outside the function's domain."""

# Enough elements for a median that only sets a scale.
_SAMPLE = 1024
_POSITIVE = np.array([np.nextafter(0.0, 1.0), np.inf])
# At this many elements an evaluation takes milliseconds, and a ladder with its noise scan a second.
_COSTLY = 2**18
# Far above rounding, so that the effect can be measured, and far below any curvature.
LEAST_JITTER = 1e-10
# Draws of jitter. All four fall under a twentieth of their spread about once in a million times.
JITTER_DRAWS = 4
# Steps around a point, and the point itself. They are irregular: even ones can meet stairs in a line.
STENCIL = np.array([1.0, -np.sqrt(0.83), np.sqrt(0.31), -np.sqrt(0.19), 0.0])


@dataclass(frozen=True)
class Excuse:
    """Why a right backend may differ from the oracle."""

    kind: Literal[
        "kink",
        "undeclared",
        "singular",
        "not-finite",
        "random",
        "unordered",
        "disputed",
        "rounding",
        "overflow",
        "stairs",
    ]
    node: str = ""
    """The node that it comes from, as a message names it."""
    why: str = ""
    """The point at issue in a dispute."""


class Interior(Protocol):
    """What can be seen inside a function that is made of operations."""

    @property
    def is_visible(self) -> bool:
        """Whether all of them can be run one by one. If not, nothing else may be asked."""

    @property
    def is_chain(self) -> bool:
        """Whether the chain rule joins several of them."""

    @property
    def types(self) -> Collection[Precision]:
        """Those to which they round."""

    def jittered(self, seed: int, size: float, coarser: bool) -> Evaluate:
        """The function with a relative error in every value: of `size`, or with `coarser` of its own eps.

        It takes the branches that rounding might, and at `LEAST_JITTER` its own throughout.
        """

    def as_rounded(self) -> Evaluate | None:
        """The function with each value shifted to what its type makes of it at the point, if that is another.

        It has the branches and the ties that the code under test meets.
        """

    def kink(self, points: Batch) -> Excuse | None:
        """A kink among the points of a `STENCIL` at which the chain rule need not hold."""

    def values(self) -> Iterator[Array]:
        """The floats that it computes at the point."""


class Operators(Protocol):
    """What is known of a function if we evaluate each of its operators ourselves."""

    def infinity(self, variable: str, point: Batch) -> Excuse | None:
        """A place where the variable's gradient meets an infinity, and where this point has a NaN."""

    def fan_out(self, point: Batch) -> float:
        """Into how many elements one operator spreads each NaN of this point, at most."""


def batch_size(batch: Batch) -> int:
    """The number of points in a batch. With no variable moved, it holds the point itself."""
    return next((len(rows) for rows in batch if rows is not None), 1)


def typical(values: Array, *, lower: bool = False) -> float:
    """The median magnitude of the finite, non-zero values, or 0 if there are none. Of two, the upper."""
    flat = values.reshape(-1)
    for part in (flat[:: flat.size // _SAMPLE | 1], flat):
        sizes = np.abs(part)
        sizes.sort()
        first, last = sizes.searchsorted(_POSITIVE).tolist()
        if first < last:
            return float(sizes[(first + last - lower) // 2])
    return 0.0


@dataclass
class Function:
    """A function of named float64 arrays, and the point at which it is differentiated."""

    evaluate: Evaluate
    point: Mapping[str, Array]
    output_names: Sequence[str]
    eps: float = FLOAT64.eps
    """The rounding of `evaluate` itself."""
    interior: Interior | None = None
    operators: Operators | None = None
    work: int = 0
    """How many elements one evaluation computes, if that is more than its outputs."""
    widest: int = 0
    """If it is opaque: the size of the largest value that it computes, if that is known."""
    _jittered: dict[tuple[object, ...], "Function"] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def outputs(self) -> dict[str, Array]:
        """The outputs at the point."""
        values = self.evaluate([None] * len(self.point))
        return {name: np.asarray(value[0]) for name, value in zip(self.output_names, values, strict=True)}

    @cached_property
    def flat(self) -> dict[str, Array]:
        """The point, each variable as a vector."""
        return {name: value.reshape(-1) for name, value in self.point.items()}

    @cached_property
    def scales(self) -> dict[str, float]:
        """The typical magnitude of each variable, or 1 if it is all zeros."""
        return {name: typical(value) or 1.0 for name, value in self.point.items()}

    @cached_property
    def cost(self) -> int:
        """The number of elements that one evaluation touches."""
        computed = max(self.work, sum(y.size for y in self.outputs.values()))
        return max(1, computed + sum(x.size for x in self.point.values()))

    @property
    def is_opaque(self) -> bool:
        """Whether it is someone else's code, which takes one point at a time and may round anywhere."""
        return self.operators is None

    @property
    def is_chain(self) -> bool:
        """Whether the chain rule is known to join several operations in it."""
        return self.interior is not None and self.interior.is_chain

    @property
    def inside(self) -> Interior | None:
        """Its interior, if that can be seen. Finding out may take some evaluations."""
        return self.interior if self.interior and self.interior.is_visible else None

    @property
    def is_costly(self) -> bool:
        """Whether a whole ladder of evaluations is worth avoiding."""
        return self.cost > _COSTLY

    def batch(self, moved: Mapping[str, Array]) -> Batch:
        """Arrange rows of flat variables as the argument of `evaluate`."""
        return [
            moved[name].reshape(len(moved[name]), *value.shape) if name in moved else None
            for name, value in self.point.items()
        ]

    def at(self, point: Mapping[str, Array]) -> "Function":
        """The same function at another point, seen from outside."""

        def evaluate(batch: Batch) -> Sequence[Array]:
            count = batch_size(batch)
            pairs = zip(batch, point.values(), strict=True)
            return self.evaluate(
                [np.broadcast_to(x, (count, *x.shape)) if rows is None else rows for rows, x in pairs]
            )

        return replace(self, evaluate=evaluate, point=point, interior=None, operators=None)

    def jittered(self, seed: int, size: float, coarser: bool = False) -> "Function":
        """This function as rounding of a relative size might change it inside."""
        interior = self.inside
        assert interior is not None
        return self._variant((seed, size, coarser), lambda: interior.jittered(seed, size, coarser))

    @cached_property
    def as_rounded(self) -> "Function | None":
        evaluate = self.inside and self.inside.as_rounded()
        return replace(self, evaluate=evaluate) if evaluate else None

    def roundings(self, precision: Precision) -> Iterator[tuple["Function", float]]:
        """Draws of this function as a precision might round it, each with the factor for its effect."""
        size = max(precision.eps, LEAST_JITTER)
        if self.is_opaque:
            for draw in range(JITTER_DRAWS):
                yield (
                    self._variant((draw, size), partial(self._jitter_variables, draw, size)),
                    precision.eps / size,
                )
        if interior := self.inside:
            for draw in range(JITTER_DRAWS):
                if max(interior.types) > precision:
                    yield self.jittered(draw, precision.eps, coarser=True), 1.0
                yield self.jittered(draw, size), precision.eps / size

    def _variant(self, key: tuple[object, ...], evaluate: Callable[[], Evaluate]) -> "Function":
        if key not in self._jittered:
            self._jittered[key] = replace(self, evaluate=evaluate())
        return self._jittered[key]

    def _jitter_variables(self, seed: int, size: float) -> Evaluate:
        rng = np.random.default_rng(seed)
        factors = [1 + size * signed_uniform(rng, value.shape) for value in self.point.values()]

        def evaluate(batch: Batch) -> Sequence[Array]:
            count = batch_size(batch)
            return self.evaluate(
                [
                    np.broadcast_to((value if rows is None else rows) * factor, (count, *value.shape))
                    for rows, value, factor in zip(batch, self.point.values(), factors, strict=True)
                ]
            )

        return evaluate


def signed_uniform(rng: np.random.Generator, shape: int | tuple[int, ...]) -> Array:
    """Random numbers of either sign with magnitudes from 0.5 to 1, so that none hides an element."""
    values = np.asarray(rng.random(shape))
    values -= values < 0.5
    return values
