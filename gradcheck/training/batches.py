"""Cutting a data set into shuffled batches."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradcheck.errors import InputError
from gradcheck.graph import Type
from gradcheck.inputs import ShapeError
from gradcheck.training.feeds import ElementError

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

    def check(self, check_batch: Callable[[Arrays], None], can_train: Callable[[Arrays], bool]) -> None:
        """Refuse data that a step would, by its place in the whole arrays.

        An infinity is no fault where the model takes one, as in an attention mask, so the first of each sign
        in each array is tried: `can_train` says whether a step on a batch stays finite.
        """
        untried = [(name, infinity) for name in self._arrays for infinity in (np.inf, -np.inf)]
        for start, batch in self._in_order():
            try:
                check_batch(batch)
                for name, infinity in [pair for pair in untried if (batch[pair[0]] == pair[1]).any()]:
                    untried.remove((name, infinity))
                    _try_infinity(batch, name, infinity, can_train)
            except ElementError as error:
                if error.name in self._cut:
                    error.index[0] += start
                raise
            except ShapeError as error:
                shape = list(self._arrays[error.name].shape)
                raise InputError(f"{error.name!r} has shape {shape}. In a batch, {error}") from None

    def _in_order(self) -> Iterator[tuple[int, Arrays]]:
        """Full batches that cover every sample, each with the number of its first."""
        for offset in range(0, self.count, self.size):
            start = max(0, min(offset, self.count - self.size))
            yield start, self._take(slice(start, start + self.size))

    def _take(self, rows: Any) -> Arrays:
        return {name: array[rows] if name in self._cut else array for name, array in self._arrays.items()}


def _try_infinity(batch: Arrays, name: str, infinity: float, can_train: Callable[[Arrays], bool]) -> None:
    """Blame it only if the batch trains without any infinity, and does not with this one alone."""
    finite = {key: np.nan_to_num(array, posinf=0, neginf=0) for key, array in batch.items()}
    places = batch[name] == infinity
    if not can_train(finite | {name: np.where(places, batch[name], finite[name])}) and can_train(finite):
        problem = f"{infinity}, and a step on it is not finite"
        raise ElementError(name, np.argwhere(places)[0].tolist(), problem)
