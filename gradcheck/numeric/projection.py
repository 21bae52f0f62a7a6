"""A function's outputs weighted by cotangents: the scalar whose gradient is judged, kept as its terms."""

from collections.abc import Callable, Mapping
from functools import cached_property

import numpy as np
from numpy.typing import DTypeLike

from gradcheck.numeric.function import Array, Function, signed_uniform
from gradcheck.numeric.precision import Precision
from gradcheck.numeric.probes import Probes

# Past this many output elements, neighbours are summed into bins, which bounds the memory of a ladder.
_MOST_COLUMNS = 2048
# Elements per batch of evaluations: 4 MB of float64, which stays in the processor's cache.
_BATCH_ELEMENTS = 2**19
LARGEST_COTANGENT = 1.5


def draw_cotangents(
    outputs: Mapping[str, Array],
    dtypes: Mapping[str, DTypeLike],
    precisions: Mapping[str, Precision],
    seed: int,
) -> dict[str, Array]:
    """Random cotangents with magnitudes from 0.75 to 1.5. An output that is not finite gets zero."""
    rng = np.random.default_rng([seed, len(outputs)])
    cotangents = {}
    for name, output in outputs.items():
        values = signed_uniform(rng, output.size)
        values *= LARGEST_COTANGENT
        # Both signs must occur, and a lone value is negative: some faults show only then.
        if values.size and values.min() > 0:
            values[0] *= -1
        elif values.size > 1 and values.max() < 0:
            values[-1] *= -1
        values[~(np.abs(output.reshape(-1)) <= precisions[name].largest)] = 0
        cotangents[name] = values.reshape(output.shape).astype(dtypes[name], copy=False)
    return cotangents


class Projection:
    """The terms cotangent × output, one per column.

    Each term is differenced before any are summed. An output that a step leaves alone then adds no
    rounding, and each term shows its own kinks.
    """

    def __init__(self, function: Function, cotangents: Mapping[str, Array], largest: float) -> None:
        self.function, self.cotangents = function, cotangents
        weights = _joined([cotangents[name] for name in function.output_names])
        self._centre = _joined(list(function.outputs.values()))
        self._ignored = np.flatnonzero(weights == 0)
        self.partial = bool(self._ignored.size) and not all(
            (np.abs(output) <= largest).all() for output in function.outputs.values()
        )
        """Whether some outputs are left out, because they are beyond `largest`."""
        self.bin = max(1, -(-2 * weights.size // _MOST_COLUMNS)) if weights.size > _MOST_COLUMNS else 1
        """The number of outputs summed into a column."""
        self._count = weights.size
        self._padded = weights.size + -weights.size % self.bin
        terms = np.abs(weights * self._centre)
        terms[self._ignored] = 0
        self.largest = float(terms.max(initial=0.0))
        self.least = float(terms.min(where=weights != 0, initial=self.largest))
        if self.bin == 1:
            self._weights, self.sizes = weights, terms
        else:
            # Positive and negative cotangents get separate columns, so that kinks do not cancel in a bin.
            binned = self._pad(weights)
            self._weights = np.stack([np.maximum(binned, 0), np.minimum(binned, 0)], axis=1)
            self.sizes = np.repeat(root_sum_square(self._pad(terms)), 2)

    def _pad(self, values: Array) -> Array:
        return np.pad(values, (0, self._padded - self._count)).reshape(-1, self.bin)

    @cached_property
    def _rows(self) -> int:
        return max(1, _BATCH_ELEMENTS // self.function.cost)

    def changes(self, probes: Probes, steps: Array) -> Array:
        """How each term changes, as [probe, step, column], for steps given as [probe, step]."""
        rows, flat = np.repeat(np.arange(len(probes)), steps.shape[1]), steps.reshape(-1)
        changes = self.changes_at(len(flat), lambda part: probes.move(rows[part], flat[part]))
        return changes.reshape(*steps.shape, len(self.sizes))

    def changes_at(self, count: int, points: Callable[[slice], Mapping[str, Array]]) -> Array:
        """How each term changes at `count` points, which are asked for a slice at a time."""
        changes = np.empty((count, len(self.sizes)))
        for start in range(0, count, self._rows):
            part = slice(start, min(start + self._rows, count))
            outputs = self.function.evaluate(self.function.batch(points(part)))
            changes[part] = self.weigh([*outputs])
        return changes

    def weigh(self, outputs: list[Array]) -> Array:
        """The change of each term, given a batch of outputs."""
        count = len(outputs[0])
        moved = np.empty((count, self._padded))
        start = 0
        for output in outputs:
            part = slice(start, start + output.size // count)
            np.subtract(output.reshape(count, part.stop - start), self._centre[part], out=moved[:, part])
            start = part.stop
        moved[:, start:] = 0
        moved[:, self._ignored] = 0
        if self.bin == 1:
            return moved * self._weights
        binned = self._weights @ moved.reshape(count, -1, self.bin).transpose(1, 2, 0)
        return binned.reshape(-1, count).T


def _joined(arrays: list[Array]) -> Array:
    vectors = [np.asarray(array, dtype=np.float64).reshape(-1) for array in arrays]
    return vectors[0] if len(vectors) == 1 else np.concatenate(vectors)


def root_sum_square(values: Array) -> Array:
    """The Euclidean norm along the last axis, safe from overflow and underflow."""
    norms = np.sqrt(np.einsum("...i,...i", values, values))
    # Squares of numbers between these bounds, and sums of them, stay well inside float64.
    if norms.max(initial=0.0) < 1e100 and (
        norms.min(initial=1.0) > 1e-100 or not values[norms <= 1e-100].any()
    ):
        return norms
    largest = np.abs(values).max(axis=-1, initial=0.0)
    scaled = values / np.where(largest > 0, largest, 1.0)[..., None]
    return largest * np.sqrt(np.einsum("...i,...i", scaled, scaled))
