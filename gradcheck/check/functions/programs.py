"""A framework's function as its operations, which can be run in float64 whatever it casts to."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from gradcheck.numeric import (
    FLOAT64,
    LEAST_JITTER,
    STENCIL,
    Array,
    Batch,
    Evaluate,
    Excuse,
    Precision,
    bends,
    signed_uniform,
    typical,
)


@dataclass(frozen=True)
class Interim:
    """One result of an operation that depends on a variable."""

    number: int
    precision: Precision | None
    """The type to which it is rounded, if it is a float."""
    link: int | None = None
    """If it lies inside a function with a derivative of its own, that call's number."""
    decides: bool = False
    """Whether the operation gives no float at all, as a comparison does."""


Visit = Callable[[Interim, Array, Callable[[], Array]], Array]
"""Takes a result's precise value and a way to get its rounded one, and gives the value to go on with."""


class Paths:
    """The variables that reach a value, by the coarsest type on their way. Each is one bit."""

    def __init__(self, masks: Mapping[Precision, int] | None = None) -> None:
        self._masks = dict(masks or {})

    @classmethod
    def through(cls, sources: Iterable["Paths"], precision: Precision) -> "Paths":
        masks: dict[Precision, int] = {}
        for source in sources:
            for earlier, mask in source._masks.items():
                coarser = earlier if earlier.eps > precision.eps else precision
                masks[coarser] = masks.get(coarser, 0) | mask
        return cls(masks)

    def detached(self, count: int) -> "Paths":
        """The same, where the gradients of so many variables stop. Each then has a second bit."""
        return Paths(
            {precision: (mask | mask << count) >> count << count for precision, mask in self._masks.items()}
        )

    def precision(self, mask: int = -1) -> Precision:
        """The coarsest type on the way of some of the variables."""
        return max((precision for precision, own in self._masks.items() if own & mask), default=FLOAT64)


@dataclass(frozen=True)
class Survey:
    """What one call of a function meets between its variables and its outputs."""

    variables: Mapping[str, Precision]
    """The coarsest type on each one's way to the outputs."""
    gradients: Mapping[str, Precision]
    """The same without the ways that are detached."""
    outputs: Mapping[str, Precision]
    """The coarsest type that has rounded each."""
    sizes: Sequence[int]
    types: Collection[Precision]
    """The sizes and the types of the values that it computes."""

    @classmethod
    def of(
        cls,
        variables: Sequence[str],
        outputs: Mapping[str, Paths],
        sizes: Sequence[int],
        types: Iterable[Precision],
    ) -> "Survey":
        whole = Paths.through(outputs.values(), FLOAT64)
        bits = {name: 1 << index for index, name in enumerate(variables)}
        return cls(
            {name: whole.precision(bit | bit << len(bits)) for name, bit in bits.items()},
            {name: whole.precision(bit) for name, bit in bits.items()},
            {name: paths.precision() for name, paths in outputs.items()},
            sizes,
            {FLOAT64, *types},
        )

    @property
    def coarsest(self) -> Precision:
        return max(self.outputs.values(), default=FLOAT64)


class FunctionProgram(Protocol):
    """One function at one point."""

    survey: Survey
    is_compiled: bool
    """Whether a `run` without a visitor is as fast as the function itself."""

    @property
    def is_whole(self) -> bool:
        """Whether nothing that depends on a variable leaves the framework, for NumPy or a native kernel."""

    def run(self, variables: Mapping[str, Array], visit: Visit | None) -> Mapping[str, Array]:
        """The outputs for other values of the variables, all in float64 or complex128."""


class ProgramInterior:
    """`evaluate(visit)` runs a program on batches of points. `is_valid` says whether that is the function.

    `is_primary` says that the finite differences are themselves taken on the program as it is rounded.
    Jitter takes every result to be rounded to the `least` precision, or to a coarser one.
    """

    def __init__(
        self,
        program: FunctionProgram,
        point: Sequence[Array],
        evaluate: Callable[[Visit | None], Evaluate],
        is_valid: Callable[["ProgramInterior"], bool],
        *,
        is_chain: bool,
        least: Precision = FLOAT64,
    ) -> None:
        self._least = least
        self._program, self._point, self._evaluate, self._is_valid = program, point, evaluate, is_valid
        self.is_chain = is_chain and len(program.survey.sizes) > 1
        self.types, self.is_primary = program.survey.types, False
        self._is_visible: bool | None = None

    @property
    def is_visible(self) -> bool:
        if self._is_visible is None:
            self._is_visible = True  # Its own jitter tells how far it may be from the function.
            self._is_visible = self._program.is_whole and self._is_valid(self)
        return self._is_visible

    def jittered(self, seed: int, size: float, coarser: bool) -> Evaluate:
        """It keeps its comparisons and indices. `as_rounded` has the branches that rounding takes."""
        base, factors = self._rounded if self.is_primary else self._precise, {}
        for result, values in base.items():
            if result.precision is not None:
                own = max(result.precision.eps, self._least.eps, LEAST_JITTER)
                error = (own if own > max(size, LEAST_JITTER) else 0) if coarser else min(size, own)
                factors[result] = 1 + error * signed_uniform(
                    np.random.default_rng([seed, result.number]), values.shape
                )

        def visit(result: Interim, values: Array, _: object) -> Array:
            if not _fits(base, result, values):
                return values
            if result.precision is None:
                return base[result]
            return (self._shifted(result, values) if self.is_primary else values) * factors[result]

        return self._evaluate(visit)

    @property
    def plain(self) -> Evaluate:
        return self._evaluate(None)

    def as_rounded(self) -> Evaluate | None:
        return None if self.is_primary else self.anchored

    @cached_property
    def anchored(self) -> Evaluate:
        shifted = self._shifted
        return self._evaluate(lambda result, values, _: shifted(result, values))

    def kink(self, points: Batch) -> Excuse | None:
        """The chain rule holds through one kink. It may fail through two, or where a comparison flips."""
        if not self._kinks:
            return None
        first, second = (self._record(_row(points, row), self._shifted) for row in (0, 1))
        met = {
            result: mask
            & ((first[result] != self._rounded[result]) | (second[result] != self._rounded[result]))
            for result, mask in self._kinks.items()
            if _fits(first, result, mask) and _fits(second, result, mask)
        }
        if not any(map(np.any, met.values())):
            return None
        if any(result.decides and result.link is None and mask.any() for result, mask in met.items()):
            return Excuse("kink")
        # A further kink counts even if its result stays put, so a NaN shows what the probe reaches.
        poisoned = [
            rows if rows is None else np.where(rows[:1] != rows[-1:], np.nan, rows[-1:]) for rows in points
        ]
        reached = self._record(poisoned, self._shifted)
        counts: Counter[object] = Counter()
        for result, mask in met.items():
            if result.precision is not None and _fits(reached, result, mask):
                count = int((mask | (self._kinks[result] & np.isnan(reached[result]))).sum())
                link = result if result.link is None else result.link
                counts[link] = max(counts[link], count)
        return Excuse("kink") if counts.total() > 1 else None

    def values(self) -> Iterator[Array]:
        return (np.abs(values) for result, values in self._precise.items() if result.precision is not None)

    @cached_property
    def _precise(self) -> dict[Interim, Array]:
        """Every result at the point."""
        return self._record([x[None] for x in self._point], lambda result, values: values)

    @cached_property
    def _rounded(self) -> dict[Interim, Array]:
        return self._record([x[None] for x in self._point], self._shifted)

    def _offsets(self) -> dict[Interim, Array]:
        """What rounding adds to each result at the point. More is a choice, as of an eigenvector's sign."""
        offsets = {}

        def visit(result: Interim, values: Array, rounded: Callable[[], Array]) -> Array:
            if result.precision is None or result.precision is FLOAT64:
                return values
            offset = rounded() - values
            offset = np.where(np.isfinite(offset), offset, 0)
            largest = np.abs(values).max(initial=0, where=np.isfinite(values))
            if (
                np.abs(offset).max(initial=0)
                > result.precision.resolution * largest + result.precision.smallest
            ):
                return values
            offsets[result] = offset
            return np.asarray(values + offset)

        self._evaluate(visit)([x[None] for x in self._point])
        return offsets

    @cached_property
    def _kinks(self) -> dict[Interim, Array]:
        """The elements at which an operation itself is not smooth. Each gets inputs that move in a line."""
        base, rng = self._rounded, np.random.default_rng(0)
        moves = {result: _small_move(values, rng) for result, values in base.items() if result.precision}
        starts = [_small_move(x, rng) for x in self._point]
        seen: dict[Interim, list[Array]] = {result: [] for result in base}
        for step in (0.0, *STENCIL):

            def visit(result: Interim, values: Array, _: object, step: float = step) -> Array:
                if not _fits(base, result, values):
                    return values
                seen[result].append(np.array(self._shifted(result, values)))
                return base[result] + step * moves[result] if result in moves else base[result]

            self._evaluate(visit)(
                [(x + step * move)[None] for x, move in zip(self._point, starts, strict=True)]
            )
        kinks = {}
        for result, rows in seen.items():
            if len(rows) == 1 + len(STENCIL):
                first, table = rows[0].reshape(-1), np.stack(rows[1:]).reshape(len(STENCIL), -1)
                mask = bends(table.real) if result.precision else (table != table[-1]).any(axis=0)
                # A workspace that is partly left unwritten differs even at the point itself.
                kinks[result] = mask.reshape(base[result].shape) & np.array_equal(first, table[-1], True)
        return {result: mask for result, mask in kinks.items() if mask.any()}

    @cached_property
    def _shifted(self) -> Callable[[Interim, Array], Array]:
        offsets = self._offsets()
        return lambda result, values: (
            np.asarray(values + offsets[result]) if _fits(offsets, result, values) else values
        )

    def _record(self, point: Batch, change: Callable[[Interim, Array], Array]) -> dict[Interim, Array]:
        seen = {}

        def visit(result: Interim, values: Array, _: object) -> Array:
            seen[result] = np.array(change(result, values))
            return seen[result]

        self._evaluate(visit)(point)
        return seen


def _fits(known: Mapping[Interim, Array], result: Interim, values: Array) -> bool:
    """A function whose control flow depends on its values may meet other operations at another point."""
    return result in known and known[result].shape == values.shape


def _row(points: Batch, row: int) -> Batch:
    return [rows if rows is None else rows[row : row + 1] for rows in points]


def _small_move(values: Array, rng: np.random.Generator) -> Array:
    sizes = np.where(np.isfinite(values), np.abs(values), 0)
    return (
        LEAST_JITTER * np.where(sizes > 0, sizes, typical(sizes) or 1.0) * signed_uniform(rng, values.shape)
    )
