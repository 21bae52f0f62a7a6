"""Sampling an image on a grid, or inside regions of interest."""

import math

import numpy as np

from gradcheck.oracle.interpolation import (
    Taps,
    cell_of,
    cubic_weight,
    interpolate,
    linear_taps,
    weighted_corners,
    zero_outside,
)
from gradcheck.oracle.ops.reductions import extreme
from gradcheck.oracle.ops.shape import agree
from gradcheck.oracle.registry import Choose, Disputed, Inexact, kernel
from gradcheck.oracle.values import Array, ints, reshaped, shared, spread_all, within_limit

# GridSample's text names no coefficient. This is PyTorch's, to which it refers, and Resize's default.
_CUBIC_A = -0.75

_CUBIC_BORDER = (
    "onnx.reference moves a cubic sample outside the image onto its border, and onnxruntime its taps"
)
_LARGEST = "the text takes the largest interpolated sample, and onnxruntime the largest weighted corner"
_NO_AREA = "a region without area gets no sample and gives 0, but the text does not say so, and some take one"


def _reflected(at: Array, size: int, align_corners: int) -> Array:
    """Mirrored at the outermost centres, or at the outermost edges, until inside."""
    low, span = (0, size - 1) if align_corners else (-0.5, size)
    return low + span - np.abs((at - low) % (2 * span) - span) if span else 0 * at


@kernel("GridSample")
def grid_sample(
    x: Array,
    grid: Array,
    *,
    align_corners: int,
    mode: str,
    padding_mode: str,
    choose: Choose,
    inexact: Inexact,
    disputed: Disputed,
) -> Array:
    """The branch is, per axis, the cell in which each sample falls, or the nearest element."""
    _, batch, channels, *sizes = x.shape
    mode, shape = mode.removeprefix("bi"), grid.shape[2:-1]
    if mode not in ("linear", "nearest", "cubic") or padding_mode not in ("zeros", "border", "reflection"):
        raise ValueError(f"unknown mode {mode!r} or padding_mode {padding_mode!r}")
    agree("the batches and the axes", (batch, len(sizes)), (grid.shape[1], grid.shape[-1]))
    unit = reshaped(grid, batch, math.prod(shape), len(sizes))[..., ::-1]
    extent = np.array(sizes)
    at = inexact((unit * (extent - 1 if align_corners else extent) + (extent - 1)) / 2)
    if (mode, padding_mode) == ("cubic", "border") and (np.abs(unit) > 1).any() and disputed(_CUBIC_BORDER):
        at = np.where(np.abs(unit) > 1, at.clip(0, extent - 1), at)
    if mode == "nearest" and padding_mode == "reflection":
        at = np.stack([_reflected(at[..., i], size, align_corners) for i, size in enumerate(sizes)], -1)
    cells = choose(cell_of(np.rint(at) if mode == "nearest" else at))
    neighbours = []
    for size, where, cell in zip(sizes, np.moveaxis(at, -1, 0), np.moveaxis(cells, -1, 0), strict=True):
        if mode == "cubic":
            taps = [(cell + i, cubic_weight(cell + i - where, _CUBIC_A)) for i in range(-1, 3)]
        else:
            taps = linear_taps(where, cell) if mode == "linear" else [(cell, np.ones_like(where))]
        if padding_mode == "reflection":
            taps = [
                (_reflected(index, size, align_corners).astype(np.intp), weight) for index, weight in taps
            ]
        elif padding_mode == "border":
            taps = [(index.clip(0, size - 1), weight) for index, weight in taps]
        neighbours.append(zero_outside(taps, size) if padding_mode == "zeros" else taps)
    return reshaped(interpolate(x, neighbours), batch, channels, *shape).astype(x.dtype, copy=False)


@kernel("AffineGrid", fixed=(1,), sizing=(1,))
def affine_grid(theta: Array, size: Array, *, align_corners: int) -> Array:
    batch, _, *sizes = within_limit(size)
    agree("theta's shape and that for the size", theta.shape[1:], (batch, len(sizes), len(sizes) + 1))
    lines = [(2 * np.arange(n) + 1 - n) / max(n - align_corners, 1) for n in sizes]
    if align_corners:  # a single element lies on the first corner
        lines = [line if len(line) > 1 else line - 1 for line in lines]
    base = np.stack([*np.meshgrid(*lines, indexing="ij")[::-1], np.ones(sizes)], -1)
    return reshaped(base.reshape(-1, len(sizes) + 1) @ theta.swapaxes(-1, -2), batch, *sizes, len(sizes))


def _bin_taps(
    start: Array,
    extent: Array,
    bins: int,
    ratio: int,
    size: int,
    choose: Choose,
    inexact: Inexact,
    disputed: Disputed,
) -> tuple[int, Taps]:
    """The samples per bin along one axis of one region, and their taps, of shape (points, bins, samples).

    A sample up to one element outside the image moves onto its border, and one further out counts as zero.
    """
    count = ratio or int(shared(choose(np.maximum(np.ceil(extent / bins), 0))))
    count = count or int(disputed(_NO_AREA))
    steps = np.arange(bins)[:, None] + (np.arange(within_limit([count])[0]) + 0.5) / count
    at = inexact(start[:, None, None] + steps * (extent / bins)[:, None, None])
    cell = choose(np.where(at == size, size - 1, cell_of(at).clip(-2, size)))
    inside = (cell >= -1) & (cell < size)
    at = np.where(cell < 0, 0, np.where(cell >= size - 1, size - 1, at))
    taps = linear_taps(at, cell.clip(0, size - 1))
    return count, [(np.minimum(index, size - 1), weight * inside) for index, weight in taps]


def _joined(regions: list[Array], x: Array, height: int, width: int) -> Array:
    return np.stack(spread_all(regions), 1) if regions else np.zeros((1, 0, x.shape[2], height, width))


@kernel("RoiAlign", fixed=(2,), sizing=(1,), chained=True)
def roi_align(
    x: Array,
    rois: Array,
    batch_indices: Array,
    *,
    coordinate_transformation_mode: str = "output_half_pixel",
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    choose: Choose,
    inexact: Inexact,
    disputed: Disputed,
) -> Array:
    """Mode `max` takes the largest weighted corner of any sample, as the standard's own test has it."""
    agree("the regions' shape and their indices", rois.shape[1:], (len(batch_indices), 4))
    shifted = coordinate_transformation_mode == "half_pixel"
    starts = rois[..., :2] * spatial_scale - (0.5 if shifted else 0)
    extents = (rois[..., 2:] - rois[..., :2]) * spatial_scale
    if not shifted:
        extents = np.where(choose(extents < 1), 1, extents)
    regions = []
    for roi, image in enumerate(ints(batch_indices)):
        (rows, down), (columns, across) = (
            _bin_taps(
                starts[:, roi, i], extents[:, roi, i], bins, sampling_ratio, size, choose, inexact, disputed
            )
            for i, bins, size in ((1, output_height, x.shape[3]), (0, output_width, x.shape[4]))
        )
        grid = (output_height, output_width, rows, columns)

        def flat(part: Array, new: tuple[int, int], grid: tuple[int, ...] = grid) -> Array:
            return reshaped(
                np.broadcast_to(np.expand_dims(part, new), (len(part), *grid)), 1, math.prod(grid)
            )

        taps = [
            [(flat(i, new), flat(w, new)) for i, w in taps]
            for taps, new in ((down, (2, 4)), (across, (1, 3)))
        ]
        shape = (x.shape[2], output_height, output_width, rows * columns)
        terms = [reshaped(term, *shape) for term in weighted_corners(x[:, image, None], taps)]
        if mode == "max" and rows * columns:
            rivals = sum(terms[1:], terms[0]) if disputed(_LARGEST) else np.concatenate(terms, -1)
            regions.append(extreme(True, rivals, choose)[..., 0])
        else:
            regions.append(sum(terms[1:], terms[0]).sum(-1) / max(rows * columns, 1))
    return _joined(regions, x, output_height, output_width)


def _spans(first: int, last: int, bins: int, size: int) -> list[slice]:
    extent = max(last - first + 1, 1)
    ends = [(first + i * extent // bins, first - (-(i + 1) * extent // bins)) for i in range(bins)]
    return [slice(min(max(start, 0), size), min(max(stop, 0), size)) for start, stop in ends]


@kernel("MaxRoiPool", fixed=(1,))
def max_roi_pool(
    x: Array, rois: Array, *, pooled_shape: list[int], spatial_scale: float, choose: Choose
) -> Array:
    """Fast R-CNN's pooling: corners are rounded, halves away from 0, and an empty bin is 0."""
    (height, width), channels = pooled_shape, x.shape[2]
    scaled = rois[:, 1:] * spatial_scale
    corners = np.trunc(scaled + np.copysign(0.5, scaled)).astype(np.intp).tolist()
    regions = []
    for image, (left, top, right, bottom) in zip(ints(rois[:, 0].astype(np.intp)), corners, strict=True):
        maxima = []
        for rows in _spans(top, bottom, height, x.shape[3]):
            for columns in _spans(left, right, width, x.shape[4]):
                part = x[:, image, :, rows, columns]
                part = reshaped(part, channels, math.prod(part.shape[2:]))
                maxima.append(extreme(True, part, choose) if part.size else np.zeros((1, channels, 1)))
        regions.append(reshaped(np.concatenate(spread_all(maxima), -1), channels, height, width))
    return _joined(regions, x, height, width)


@kernel("NonMaxSuppression", fixed=(2, 3, 4), discrete=True)
def non_max_suppression(
    boxes: Array,
    scores: Array,
    most: Array | None = None,
    iou_threshold: Array | None = None,
    score_threshold: Array | None = None,
    *,
    center_point_box: int,
    choose: Choose,
) -> Array:
    """The branch is, per sample and class, the boxes selected in their order, followed by -1."""
    boxes, scores = spread_all([boxes, scores])
    points, batch, classes, count = scores.shape
    alive = np.ones(scores.shape, bool) if score_threshold is None else scores > score_threshold.item()
    a, b = boxes[:, :, None, :, :2], boxes[:, :, None, :, 2:]
    low, high = (a - b / 2, a + b / 2) if center_point_box else (np.minimum(a, b), np.maximum(a, b))
    areas = (high - low).prod(-1)
    selected = np.full((points, batch, classes, max(0, min(count, 0 if most is None else most.item()))), -1)
    for turn in range(selected.shape[-1]):
        if not alive.any():
            break
        best = np.where(alive, scores, -np.inf).argmax(-1, keepdims=True)
        selected[..., turn] = np.where(alive.any(-1), best[..., 0], -1)
        best_low, best_high = (np.take_along_axis(corner, best[..., None], -2) for corner in (low, high))
        common = np.maximum(np.minimum(high, best_high) - np.maximum(low, best_low), 0).prod(-1)
        overlap = common / (areas + np.take_along_axis(areas, best, -1) - common)
        alive &= ~(overlap > (0 if iou_threshold is None else iou_threshold.item())) & (
            np.arange(count) != best
        )
    selected = shared(choose(selected))
    return np.column_stack([*np.nonzero(selected >= 0)[:2], selected[selected >= 0]]).astype(np.int64)[None]
