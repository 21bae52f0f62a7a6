"""Cutting a data set into shuffled batches."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradcheck.errors import InputError
from gradcheck.graph import Type

Arrays = dict[str, NDArray[Any]]

DEFAULT_BATCH_SIZE = 32
"""The customary size, for a model that leaves it open."""


class Batches:
    """The batch for each step. It depends only on the seed and the step, so a run resumes exactly."""

    def __init__(self, arrays: Arrays, inputs: Mapping[str, Type], size: int | None, seed: int) -> None:
        if missing := [name for name in inputs if name not in arrays]:
            held = ", ".join(repr(name) for name in arrays if name) or "no named array"
            raise InputError(f"there is no array {', '.join(map(repr, missing))}; the file holds {held}")
        self._arrays = {name: arrays[name] for name in inputs}
        lengths = {name: len(array) for name, array in self._arrays.items() if array.ndim}
        firsts = {name: (inputs[name].shape or (None,))[0] for name in lengths}
        # An array that fits its input as it is, beside others that have to be cut, goes whole into a batch.
        cut = [name for name in lengths if firsts[name] != lengths[name]] or list(lengths)
        if len({lengths[name] for name in cut}) > 1:
            listed = ", ".join(f"{lengths[name]} in {name!r}" for name in cut)
            raise InputError(f"the arrays differ in their number of samples: {listed}")
        self._cut, self._seed = cut, seed
        self.count = lengths[cut[0]] if cut else 1
        fixed = next((first for name in cut if isinstance(first := firsts[name], int)), None)
        if fixed and size not in (None, fixed):
            raise InputError(f"the model's batch size is fixed at {fixed}, so it cannot be {size}")
        if self.count < (fixed or 1):
            raise InputError(f"there are {self.count} samples, too few for one batch")
        self.size = fixed or size or DEFAULT_BATCH_SIZE
        self.left_out = self.count % self.size if fixed else 0
        self.per_epoch = math.ceil((self.count - self.left_out) / self.size)
        self._order: tuple[int, NDArray[Any]] | None = None

    def at(self, step: int) -> tuple[int, Arrays]:
        """How many samples the batch of a step has, and the batch."""
        epoch, index = divmod(step, self.per_epoch)
        if self._order is None or self._order[0] != epoch:
            self._order = epoch, np.random.default_rng([self._seed, epoch]).permutation(self.count)
        rows = self._order[1][index * self.size : (index + 1) * self.size]
        return len(rows), self._take(rows)

    def in_order(self) -> Iterator[Arrays]:
        """Full batches that cover every sample."""
        for start in range(0, self.count, self.size):
            yield self._take(slice(max(0, min(start, self.count - self.size)), start + self.size))

    def _take(self, rows: Any) -> Arrays:
        return {name: array[rows] if name in self._cut else array for name, array in self._arrays.items()}
