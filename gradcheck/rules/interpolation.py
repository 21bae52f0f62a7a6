"""Reading an image between its pixels, shared by the operators that resample one."""

import itertools
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

from gradcheck.rules import Builder, Size, Value
from gradcheck.rules.cost import is_large
from gradcheck.rules.rows import merged


class Taps(NamedTuple):
    """The pixels along one axis that make up each point, and their weights. The taps are the last axis."""

    pixel: Value
    weight: Value

    def clamped(self, b: Builder, size: Size) -> "Taps":
        """Taps outside the image read the nearest pixel."""
        return Taps(b.Max(b.Min(self.pixel, b.scalar(size - 1)), 0), self.weight)

    def zero_outside(self, b: Builder, size: Size) -> "Taps":
        """Taps outside the image weigh nothing."""
        index = self.clamped(b, size).pixel
        return Taps(index, b.Where(b.Equal(index, self.pixel), self.weight, 0))


def cubic_weight(b: Builder, distance: Value, a: float) -> Value:
    """Keys' cubic convolution kernel, for distances from 0 to 2."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return b.Where(distance < 1, near, a * (distance - 1) * (distance - 2) ** 2)


def taps_around(b: Builder, position: Value, cubic_a: float | None = None) -> Taps:
    """Linear or cubic taps. On a pixel, the weights have the slopes of the cell to its right."""
    position = b.Unsqueeze(position, [-1])
    left = b.Floor(position)
    if cubic_a is None:
        pixel, fraction = b.cast(left, "int64"), position - left
        return Taps(b.Concat(pixel, pixel + 1, axis=-1), b.Concat(1 - fraction, fraction, axis=-1))
    offsets = [-1, 0, 1, 2]
    sides = b.constant([-1 if offset > 0 else 1 for offset in offsets], position)
    distance = (position - left - b.constant(offsets, position)) * sides
    return Taps(b.cast(left, "int64") + b.constant(offsets), cubic_weight(b, distance, cubic_a))


def sample(
    b: Builder, images: Value, taps: Sequence[Taps], sizes: Sequence[Size], owners: Value | None = None
) -> Value:
    """The weighted pixels [sets, points, taps, C] of `images` [N, C, pixels]. Sum taps to interpolate.

    Each axis has taps [sets, points, n] within its size. `owners` is each set's image; by default its own.
    """
    sets = b.dim(taps[0].pixel, 0)
    index = b.reshape(b.arange(sets) if owners is None else owners, [sets, 1, 1])
    weight = b.constant([[[1]]], images)
    for along, size in zip(taps, sizes, strict=True):
        index = _each_pair(b, "Add", index * size, along.pixel)
        weight = _each_pair(b, "Mul", weight, along.weight)
    return b.Gather(pixel_rows(b, images), index) * b.Unsqueeze(weight, [3])


def _each_pair(b: Builder, op_type: str, first: Value, second: Value) -> Value:
    """Every tap of `first` combined with every tap of `second`, whose sets and points the result has."""
    counts = b.dim(first, 2), b.dim(second, 2)
    shape = [b.dim(second, 0), b.dim(second, 1), counts[0] * counts[1]]
    if is_large(second) and isinstance(counts[0], int) and isinstance(counts[1], int):
        # Runtimes broadcast slowly along so short an axis.
        pairs = itertools.product(b.split(first, 2, counts[0]), b.split(second, 2, counts[1]))
        return b.hint(b.Concat(*(b.op(op_type, *pair) for pair in pairs), axis=2), shape)
    return b.reshape(b.op(op_type, b.Unsqueeze(first, [3]), b.Unsqueeze(second, [2])), shape)


def pixel_rows(b: Builder, images: Value) -> Value:
    """[N, C, pixels] as [N * pixels, C]."""
    return b.reshape(b.transpose(images, [0, 2, 1]), [b.dim(images, 0) * b.dim(images, 2), b.dim(images, 1)])


def spread_by_cells(b: Builder, g: Value, taps: Sequence[Taps], sizes: Sequence[Size]) -> Value:
    """The gradient [N * pixels, C] of the images, from that [N, points, C] of their linear interpolation.

    A point's taps are the corners of one cell, so its shares for them all travel as one row.
    """
    batch, points, channels = b.dims(g)
    cell, weight, steps = b.reshape(b.arange(batch), [batch, 1, 1]), b.constant([[[1]]], g), [b.ints([0])]
    for (pixel, along), size in zip(taps, sizes, strict=True):
        pair = b.split(pixel, 2, 2)
        low = b.Min(*pair)  # At a border the taps may be one pixel, or change places.
        high = b.Concat(*(b.cast(index - low, along) for index in pair), axis=2)
        corners = b.Concat(
            *(b.sum(along * weight, [2], keepdims=True) for weight in (1 - high, high)), axis=2
        )
        cell, steps = cell * size + low, [step * size + offset for step in steps for offset in (0, 1)]
        weight = _each_pair(b, "Mul", weight, b.hint(corners, [batch, points, 2]))
    count, pixels = batch * points, batch * b.product(sizes)
    rows = b.reshape(b.Unsqueeze(weight, [3]) * b.Unsqueeze(g, [2]), [count, len(steps) * channels])
    table, places = merged(b, rows, b.reshape(cell, [count]), pixels, Value.__add__, 0)
    # A pixel is corner k of the cell that lies steps[k] before it.
    shifted = (b.slice(b.Pad(places, [step, 0], b.scalar(count)), 0, 0, pixels) for step in steps)
    shares = b.reshape(table, [b.dim(table, 0) * len(steps), channels])
    return reduce(
        Value.__add__, (b.Gather(shares, shift * len(steps) + k) for k, shift in enumerate(shifted))
    )
