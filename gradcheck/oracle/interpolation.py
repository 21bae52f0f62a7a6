"""Reading a tensor between its elements."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np

from gradcheck.oracle.values import Array

# Along one axis: for each neighbour, its index (in range) and its weight.
Taps: TypeAlias = list[tuple[Array, Array]]

# Coordinates are cut off here before they become integers: far outside any tensor, and exact in float64.
_FAR = 2.0**52


def cubic_weight(distance: Array, a: float) -> Array:
    """Keys' cubic convolution kernel."""
    d = np.abs(distance)
    return np.where(
        d <= 1, (d - 1) * (((a + 2) * d - 1) * d - 1), np.where(d < 2, a * (d - 1) * (d - 2) ** 2, 0)
    )


def cell_of(coordinate: Array) -> Array:
    return np.floor(np.fmax(np.fmin(coordinate, _FAR), -_FAR)).astype(np.intp)


def linear_taps(coordinate: Array, cell: Array) -> Taps:
    return [(cell, cell + 1 - coordinate), (cell + 1, coordinate - cell)]


def zero_outside(taps: Taps, size: int) -> Taps:
    return [(i.clip(0, size - 1), np.where((i < 0) | (i >= size), 0 * weight, weight)) for i, weight in taps]


def weighted_corners(x: Array, taps: Sequence[Taps]) -> Iterator[Array]:
    """The terms of an interpolation of `x` (points, N, C, *sizes), each of shape (points, N, C, samples).

    Indices and weights have the shape (points, N, samples).
    """
    points, batch, channels, *sizes = x.shape
    flat = np.ascontiguousarray(x).reshape(-1)
    planes = np.arange(points * batch * channels).reshape(points, batch, channels, 1) * math.prod(sizes)
    for corner in itertools.product(*taps):
        place, weight = corner[0]
        for size, (index, factor) in zip(sizes[1:], corner[1:], strict=True):
            place, weight = place * size + index, weight * factor
        if len(place) == 1 and batch == 1:
            values = flat.reshape(points, batch, channels, math.prod(sizes)).take(place[0, 0], -1)
        else:
            values = flat.take(planes + place[:, :, None])
        yield values * weight[:, :, None]


def interpolate(x: Array, taps: Sequence[Taps]) -> Array:
    terms = weighted_corners(x, taps)
    return sum(terms, next(terms))
