"""What ONNX's attributes mean, in the plain numbers that a framework's functions take."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from gradcheck.backends.tables.rows import Ints, Row, Tensor, require


@dataclass(frozen=True)
class Windows:
    """For each spatial axis."""

    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    before: list[int]
    after: list[int]
    overhang: list[int]
    """How far `ceil_mode` lets the last window reach beyond the pads."""

    @property
    def reach(self) -> list[tuple[int, int]]:
        """The pads that make room for every window."""
        return [(a, b + more) for a, b, more in zip(self.before, self.after, self.overhang, strict=True)]


def sliding(
    x: Tensor,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    pads: Ints = (),
    strides: Ints = (),
    dilations: Ints = (),
    ceil_mode: int = 0,
) -> Windows:
    """Of a Conv or a pool, from its attributes. `auto_pad` and `ceil_mode` are turned into pads."""
    rank = len(kernel_shape)
    found = Windows(list(kernel_shape), [*(strides or [1] * rank)], [*(dilations or [1] * rank)], [], [], [])
    for axis, size in enumerate(x.shape[2:]):
        stride, span = found.strides[axis], (kernel_shape[axis] - 1) * found.dilations[axis] + 1
        before, after = (pads[axis], pads[rank + axis]) if pads and auto_pad == "NOTSET" else (0, 0)
        if auto_pad.startswith("SAME"):
            before, after = _halves(max(0, (math.ceil(size / stride) - 1) * stride + span - size), auto_pad)
        room = before + size + after - span
        require(room >= 0, "a window that is larger than its input")
        more = -room % stride if ceil_mode and auto_pad == "NOTSET" else 0
        found.before.append(before)
        found.after.append(after)
        found.overhang.append(more if room + more < before + size else 0)  # None starts in the end pad.
    return found


def spreading(
    x: Tensor,
    w: Tensor,
    auto_pad: str,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
    dilations: Ints = (),
    output_padding: Ints = (),
    output_shape: Ints = (),
) -> Windows:
    """Of a ConvTranspose: the pads are cut from its output, and `overhang` is added to the end."""
    rank = x.ndim - 2
    extra = [*(output_padding or [0] * rank)]
    found = Windows([*w.shape[2:]], [*(strides or [1] * rank)], [*(dilations or [1] * rank)], [], [], extra)
    for axis, count in enumerate(x.shape[2:]):
        stride, span = found.strides[axis], (found.kernel[axis] - 1) * found.dilations[axis] + 1
        before, after = (pads[axis], pads[rank + axis]) if pads else (0, 0)
        if output_shape or auto_pad.startswith("SAME"):
            size = output_shape[axis - rank] if output_shape else count * stride
            total = stride * (count - 1) + extra[axis] + span - size
            require(total >= 0, "an output beyond the reach of its kernel")
            before, after = _halves(total, auto_pad)
        found.before.append(before)
        found.after.append(after)
    return found


def _halves(total: int, auto_pad: str) -> tuple[int, int]:
    small = total // 2
    return (small, total - small) if auto_pad == "SAME_UPPER" else (total - small, small)


def reduction(function: Row) -> Row:
    """The row for `function(x, axes)`, which drops those axes. There is always at least one."""

    def row(x: Tensor, axes: Ints | None = None, *, keepdims: int, noop_with_empty_axes: int = 0) -> Tensor:
        chosen = {axis % x.ndim for axis in axes or (() if noop_with_empty_axes else range(x.ndim))}
        y = function(x, tuple(sorted(chosen))) if chosen else function(x[None], (0,))
        return y.reshape([1 if axis in chosen else n for axis, n in enumerate(x.shape)]) if keepdims else y

    return row


def over_planes(function: Row, x: Tensor) -> Tensor:
    """A global pool, from `function(x, axes)`."""
    return reduction(function)(x, range(2, x.ndim), keepdims=1, noop_with_empty_axes=1)


def flattened(x: Tensor, *, axis: int) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def reshaped(x: Tensor, shape: Ints, *, allowzero: int = 0) -> Tensor:
    """The row for Reshape, in which a 0 keeps the old size."""
    return x.reshape([size if size or allowzero else x.shape[axis] for axis, size in enumerate(shape)])


def squeezed_axes(x: Tensor, axes: Ints | None) -> tuple[int, ...]:
    return tuple([axis for axis, size in enumerate(x.shape) if size == 1] if axes is None else axes)


def split_sizes(total: int, split: Ints | None, num_outputs: int | None) -> list[int]:
    """The length of each part of an axis that has `total` elements."""
    if split or not num_outputs:
        return list(split or [total])
    size = math.ceil(total / num_outputs)
    return [min(size, max(0, total - size * index)) for index in range(num_outputs)]


def slice_ranges(x: Tensor, starts: Ints, ends: Ints, axes: Ints | None, steps: Ints | None) -> list[range]:
    """The indices that a Slice keeps of each axis."""
    found = [range(size) for size in x.shape]
    for axis, start, end, step in zip(
        axes or range(x.ndim), starts, ends, steps or [1] * x.ndim, strict=False
    ):
        size, backwards = x.shape[axis], step < 0
        start, end = (bound + size * (bound < 0) for bound in (start, end))
        start, end = min(max(start, 0), size - backwards), min(max(end, -backwards), size - backwards)
        found[axis] = range(start, end, max(-size - 1, min(step, size + 1)))
    return found


def pad_widths(x: Tensor, pads: Ints, axes: Ints | None) -> tuple[Tensor, list[tuple[int, int]]]:
    """`x` without what negative pads cut off, and what is then added to each axis."""
    widths = [(0, 0)] * x.ndim
    for index, axis in enumerate(range(x.ndim) if axes is None else axes):
        widths[axis] = pads[index], pads[len(pads) // 2 + index]
    require(
        all(n + min(a, 0) + min(b, 0) >= 0 for n, (a, b) in zip(x.shape, widths, strict=True)),
        "a crop past the other end",
    )
    kept = tuple(slice(max(-a, 0), n - max(-b, 0)) for n, (a, b) in zip(x.shape, widths, strict=True))
    return x[kept], [(max(a, 0), max(b, 0)) for a, b in widths]


def resize_scales(
    x: Tensor, scales: Sequence[float] | None, sizes: Ints | None, axes: Ints | None
) -> list[Fraction]:
    """For each axis. The new length is the old one times this, rounded down."""
    found = [Fraction(1)] * x.ndim
    for axis, target in zip(axes or range(x.ndim), sizes or scales or (), strict=True):
        found[axis] = Fraction(target) / (x.shape[axis] if sizes else 1)
    return found


def resized_shape(x: Tensor, scales: Sequence[Fraction]) -> list[int]:
    """For an engine that takes sizes. A scale that gives no whole length is unsupported."""
    exact = [size * scale for size, scale in zip(x.shape, scales, strict=True)]
    require(all(length == int(length) for length in exact), "a scale other than the ratio of the lengths")
    return list(map(int, exact))


def require_exact_nearest(x: Tensor, shape: Ints, offset: float) -> None:
    """The frameworks find the nearest pixel in float32, whose rounding decides where two are as near."""
    for old, new in zip(x.shape, shape, strict=True):
        at, top, bottom = np.arange(new) + offset, np.float32(old), np.float32(new)
        for rounded in (at.astype("f4") * (top / bottom), at.astype("f4") * top / bottom):
            require((np.floor(rounded) == at * old // new).all(), "a tie between two nearest pixels")


def as_heads(x: Tensor, count: int | None) -> Tensor:
    """An input of Attention as (batch, heads, sequence, size)."""
    return x if x.ndim == 4 else x.reshape(*x.shape[:2], count, -1).swapaxes(1, 2)


def heads_like(y: Tensor, query: Tensor) -> Tensor:
    return y if query.ndim == 4 else y.swapaxes(1, 2).reshape(*query.shape[:2], -1)


def causal_bias(queries: int, keys: int, past: int) -> np.ndarray:
    return np.where(np.arange(keys) > np.arange(queries)[:, None] + past, -np.inf, 0)


def batch_indices(indices: Tensor, batch_dims: int) -> tuple[Tensor, ...]:
    """The indices of a GatherND or a ScatterND, one array for each axis that they select."""
    require(indices.shape[-1], "an index of no axes")
    leading = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    return *leading, *(indices[..., axis] for axis in range(indices.shape[-1]))


def element_indices(indices: Tensor, axis: int) -> tuple[Tensor, ...]:
    """The same for a GatherElements or a ScatterElements, whose other axes may be shorter than the data's."""
    grid = list(np.indices(indices.shape, sparse=True))
    grid[axis] = indices
    return tuple(grid)
