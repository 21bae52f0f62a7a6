"""Sliding windows: which input element each tap of each window reads."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache, reduce

import numpy as np

from gradcheck.oracle.registry import Disputed
from gradcheck.oracle.values import Array, Ints, ints, within_limit

_NEGATIVE_PADS = "the text's formula gives negative SAME pads, which some take as a crop and others as 0"
_VALID_CEIL = "with VALID pads, ceil_mode adds no window in the text, and one in onnxruntime"
_START_IN_PAD = "before opset 22 the text keeps a window that starts in the end pad, and onnxruntime drops it"


@dataclass(frozen=True)
class WindowAxis:
    """The windows along one spatial axis."""

    size: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int
    count: int

    @property
    def taps(self) -> Array:
        """The input coordinate of each (tap, window)."""
        return (
            np.arange(self.kernel)[:, None] * self.dilation
            + np.arange(self.count) * self.stride
            - self.before
        )


@dataclass(frozen=True)
class WindowGrid:
    axes: tuple[WindowAxis, ...]

    @property
    def sizes(self) -> list[int]:
        return [axis.size for axis in self.axes]

    @property
    def counts(self) -> list[int]:
        return [axis.count for axis in self.axes]

    def coordinates(self) -> list[Array]:
        """Per axis, the input coordinate of each (tap, window), with both flattened over all axes."""
        rank, kernel = len(self.axes), [axis.kernel for axis in self.axes]
        shape = within_limit([math.prod(kernel), math.prod(self.counts)])
        others = [[j for j in range(2 * rank) if j % rank != i] for i in range(rank)]
        return [
            np.broadcast_to(np.expand_dims(axis.taps, new), kernel + self.counts).reshape(shape)
            for axis, new in zip(self.axes, others, strict=True)
        ]

    @cached_property
    def places(self) -> Array:
        """The flat input position of each (tap, window), or -1 outside the input."""
        flat: Array = np.zeros((), np.intp)
        for size, at in zip(self.sizes, self.coordinates(), strict=True):
            flat = np.where((flat < 0) | (at < 0) | (at >= size), -1, flat * size + at)
        return flat

    def taps_inside(self, with_pads: bool) -> Array:
        """How many taps of each window fall on the input, or on it and its pads."""
        ends = [(-axis.before, axis.size + axis.after) if with_pads else (0, axis.size) for axis in self.axes]
        counts = [
            ((axis.taps >= a) & (axis.taps < b)).sum(0) for axis, (a, b) in zip(self.axes, ends, strict=True)
        ]
        return reduce(np.multiply.outer, counts).reshape(-1)

    def unfold(self, x: Array, fill: float) -> Array:
        """(..., *sizes) to (..., taps, windows)."""
        flat = x.reshape(*x.shape[: -len(self.axes)], math.prod(self.sizes))
        if self.places.min(initial=0) < 0:
            flat = np.concatenate([flat, np.full((*flat.shape[:-1], 1), fill, x.dtype)], -1)
        return flat.take(self.places, -1)

    def image(self, y: Array) -> Array:
        """(N, C, windows) to (N, C, *counts), at each point."""
        return y.reshape(*y.shape[:3], *self.counts)

    def fold(self, columns: Array) -> Array:
        """(..., taps, windows) to (..., *sizes), adding where windows overlap."""
        places, rows = self.places, np.moveaxis(columns, (-2, -1), (0, 1))
        if places.shape != rows.shape[:2]:
            raise ValueError(f"expected {places.shape} taps and windows, not {rows.shape[:2]}")
        if len(places) > places.shape[1]:
            places, rows = places.T, rows.swapaxes(0, 1)
        within_limit(self.sizes)
        total = np.zeros((math.prod(self.sizes) + 1, *rows.shape[2:]), columns.dtype)
        for where, row in zip(places, rows, strict=True):  # one tap, or one window, never repeats a place
            total[where] += row
        return np.moveaxis(total[:-1], 0, -1).reshape(*rows.shape[2:], *self.sizes)


# The index tables of a model's layers, or of a case's many calls, are built once.
shared_windows = lru_cache(maxsize=64)(WindowGrid)


def per_axis(values: Ints | None, rank: int, default: int = 1) -> list[int]:
    values = [] if values is None else ints(values)
    if values and len(values) != rank:
        raise ValueError(f"expected {rank} values, not {values}")
    return values or [default] * rank


def sliding(
    sizes: Ints,
    kernel_shape: Ints,
    strides: Ints | None = None,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    *,
    disputed: Disputed = lambda why: False,
    may_start_in_pad: bool = False,
) -> WindowGrid:
    """The windows of a convolution or a pool, from its attributes. The disputes are about the pools' text."""
    rank = len(sizes)
    pads = per_axis(pads, 2 * rank, 0)
    settings = (ints(sizes), per_axis(kernel_shape, rank), per_axis(strides, rank), per_axis(dilations, rank))
    axes = []
    for size, kernel, stride, dilation, before, after in zip(
        *settings, pads[:rank], pads[rank:], strict=True
    ):
        span = (kernel - 1) * dilation + 1
        if auto_pad in ("SAME_UPPER", "SAME_LOWER"):
            count = -(-size // stride)
            total = (count - 1) * stride + span - size
            if total < 0 and not ((total < -1 or auto_pad == "SAME_UPPER") and disputed(_NEGATIVE_PADS)):
                total = 0
            before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
            after = total - before
        elif auto_pad == "VALID":
            before, after, count = 0, 0, (size - span) // stride + 1
            if ceil_mode and (size - span) % stride and count * stride < size:
                count += disputed(_VALID_CEIL)
        elif auto_pad != "NOTSET":
            raise ValueError(f"unknown auto_pad {auto_pad!r}")
        elif ceil_mode:
            count = -(-(size + before + after - span) // stride) + 1
            if (count - 1) * stride >= size + before:
                count -= not (may_start_in_pad and disputed(_START_IN_PAD))
        else:
            count = (size + before + after - span) // stride + 1
        if count < 0:
            raise ValueError(f"a window of {span} does not fit a padded size of {size + before + after}")
        axes.append(WindowAxis(size, kernel, stride, dilation, before, after, count))
    return shared_windows(tuple(axes))
