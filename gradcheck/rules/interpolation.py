"""Reading an image between its pixels, shared by the operators that resample one."""

from collections.abc import Sequence
from typing import NamedTuple

from gradcheck.rules import Builder, Size, Value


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
    offsets = [0, 1] if cubic_a is None else [-1, 0, 1, 2]
    sides = b.constant([-1 if offset > 0 else 1 for offset in offsets], position)
    distance = (position - left - b.constant(offsets, position)) * sides
    weight = 1 - distance if cubic_a is None else cubic_weight(b, distance, cubic_a)
    return Taps(b.cast(left, "int64") + b.constant(offsets), weight)


def sample(
    b: Builder, images: Value, taps: Sequence[Taps], sizes: Sequence[Size], owners: Value | None = None
) -> Value:
    """The weighted pixels [sets, points, taps, C] of `images` [N, C, pixels]. Sum taps to interpolate.

    Each axis has taps [sets, points, n] within its size. `owners` is each set's image; by default its own.
    """
    sets, points = b.dim(taps[0].pixel, 0), b.dim(taps[0].pixel, 1)
    index = b.reshape(b.arange(sets) if owners is None else owners, [sets, 1, 1])
    weight = b.constant([[[1]]], images)
    for along, size in zip(taps, sizes, strict=True):
        shape = [sets, points, b.dim(index, 2) * b.dim(along.pixel, 2)]
        index = b.reshape(b.Unsqueeze(index * size, [3]) + b.Unsqueeze(along.pixel, [2]), shape)
        weight = b.reshape(b.Unsqueeze(weight, [3]) * b.Unsqueeze(along.weight, [2]), shape)
    return b.Gather(pixel_rows(b, images), index) * b.Unsqueeze(weight, [3])


def pixel_rows(b: Builder, images: Value) -> Value:
    """[N, C, pixels] as [N * pixels, C]."""
    return b.reshape(b.transpose(images, [0, 2, 1]), [b.dim(images, 0) * b.dim(images, 2), b.dim(images, 1)])
