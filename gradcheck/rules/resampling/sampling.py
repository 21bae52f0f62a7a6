"""GridSample, AffineGrid, and pooling over regions of interest."""

import math
from collections.abc import Callable

import numpy as np

from gradcheck.rules import Builder, Gradients, Op, Size, Value, rule
from gradcheck.rules.cost import faster_if_finite, is_worth_merging
from gradcheck.rules.interpolation import Taps, pixel_rows, sample, spread_by_cells, taps_around
from gradcheck.rules.parts import is_few, summed
from gradcheck.rules.precision import widened
from gradcheck.rules.windows import spatial_sizes

# The coefficient of PyTorch's bicubic kernel, to which GridSample's definition refers.
GRID_CUBIC_A = -0.75


@rule("GridSample")
def grid_sample(b: Builder, op: Op) -> Gradients:
    """dX = dY added to the pixels around each point by their weights; dGrid = dY * the interpolant's slope.

    A point on the edge between two cells gets the slope of the higher one. With mode nearest, dGrid = 0.
    """
    image, points = op.inputs
    rank = (points if image.shape is None else image).rank - 2
    sizes = spatial_sizes(b, image, rank)
    batch, count = b.dim(image, 0), b.product(b.dim(points, 1 + axis) for axis in range(rank))

    def taps_of(grid: Value) -> list[Taps]:
        grid = b.reshape(b.widen(grid), [batch, count, rank])
        grid = b.cast(grid, image) if image.dtype.itemsize > grid.dtype.itemsize else grid
        return [_grid_taps(b, op, b.Gather(grid, rank - 1 - i, axis=2), sizes[i]) for i in range(rank)]

    def forward(x: Value, grid: Value) -> Value:
        taps = taps_of(grid)
        images = b.reshape(b.cast(x, taps[0].weight), [batch, b.dim(x, 1), b.product(sizes)])
        values = b.transpose(b.sum(sample(b, images, taps, sizes), [2]), [0, 2, 1])
        return b.cast(b.reshape_like(values, op.output), op.output)

    def by_cells() -> Value:
        taps = taps_of(points)
        g = b.transpose(b.reshape(b.cast(op.cotangent, taps[0].weight), [batch, channels, count]), [0, 2, 1])
        rows = b.reshape(spread_by_cells(b, g, taps, sizes), [batch, b.product(sizes), channels])
        return b.cast(b.reshape_like(b.transpose(rows, [0, 2, 1]), image), image)

    def by_taps() -> Value:
        return b.pullback(lambda x: forward(x, points), image, op.cotangent)

    gradients, channels = op.through(forward), b.dim(image, 1)
    if op.wants(0) and op.attr("mode").endswith("linear") and is_worth_merging(op.output, 2**rank * channels):
        gradients[0] = faster_if_finite(b, op.cotangent, by_cells, by_taps)
    return gradients


def _grid_taps(b: Builder, op: Op, coordinate: Value, size: Size) -> Taps:
    aligned, mode, padding = map(op.attr, ("align_corners", "mode", "padding_mode"))
    extent = size - 1 if aligned else size
    position = ((coordinate + 1) * b.scalar(extent, coordinate) - (0 if aligned else 1)) / 2
    if mode == "nearest":
        pixel = b.cast(b.Unsqueeze(b.Round(position), [2]), "int64")
        taps = Taps(pixel, b.full(b.shape(pixel), 1, position))
    else:
        taps = taps_around(b, position, GRID_CUBIC_A if mode.endswith("cubic") else None)
    if padding == "zeros":
        return taps.zero_outside(b, size)
    if padding == "border":
        return taps.clamped(b, size)
    period = b.maximum(2 * extent, 1)
    # Engines differ on the remainder of a negative number.
    phase = b.Max(taps.pixel, (0 if aligned else -1) - taps.pixel) % period
    return Taps(b.Min(phase, (period if aligned else period - 1) - phase), taps.weight)


@rule("AffineGrid")
def affine_grid(b: Builder, op: Op) -> Gradients:
    """dTheta = the sum over points of dGrid [p, 1]^T, where p is the point before the transformation."""
    (theta, size), g = op.inputs, b.widen(op.cotangent)
    rank = size.static_shape[0] - 2 if size.static_shape else g.rank - 2
    flat = [b.dim(g, 0), b.product(b.dim(g, 1 + axis) for axis in range(rank)), rank]
    identity = b.expand_like(b.constant(np.eye(rank, rank + 1), g), theta)
    points = b.AffineGrid(identity, size, align_corners=op.attr("align_corners"))
    homogeneous = b.Pad(b.reshape(points, flat), [0, 0, 0, 0, 0, 1], 1)
    return b.cast(b.transpose(b.reshape(g, flat), [0, 2, 1]) @ homogeneous, theta)


@rule("RoiAlign")
@widened
def roi_align(b: Builder, op: Op) -> Gradients:
    """The chain rule through the bilinear samples of each bin and their mean, for X and for the boxes.

    Mode max takes the largest weighted pixel of any sample, as ONNX's tests do, and ties share evenly. A
    sample on the edge between two cells gets the slope of the higher one. The number of samples is constant.
    """
    bins = [op.attr("output_height"), op.attr("output_width")]
    sizes = spatial_sizes(b, op.inputs[0], 2)

    def forward(x: Value, rois: Value, owners: Value) -> Value:
        boxes = b.dim(rois, 0)
        (rows, used_rows), (columns, used_columns) = (_bin_samples(b, op, rois, i, bins[i]) for i in (0, 1))
        used = _each_pair(b, used_rows, used_columns)
        (down, down_slopes), (across, across_slopes) = (
            _roi_taps(b, b.reshape(position, [boxes, b.product(b.dims(position)[1:])]), size)
            for position, size in zip(_each_pair(b, rows, columns), sizes, strict=True)
        )
        shape = [boxes, bins[0] * bins[1], b.dim(rows, 2) * b.dim(columns, 2)]
        planes = _planes(b, x)

        def terms(*taps: Taps) -> Value:
            return b.reshape(sample(b, planes, taps, sizes, owners), [*shape, 4, b.dim(x, 1)])

        weighted = terms(down, across)
        valid = b.reshape(used[0] & used[1], [boxes, 1, shape[2], 1, 1])
        if op.attr("mode") == "max":
            weighted = b.Where(valid, weighted, -math.inf)
            if op.wants(1):
                # Pixels without weight tie at 0. The slope towards the higher cell is the fastest riser's.
                tied = b.Equal(weighted, 0)
                rise = b.Where(tied, terms(down_slopes, across) + terms(down, across_slopes), -math.inf)
                weighted = b.Where(tied & (rise < b.ReduceMax(rise, [2, 3])), -math.inf, weighted)
            return b.ReduceMax(weighted, [2, 3], keepdims=0)
        count = b.sum(b.cast(valid, weighted), [2, 3])
        return b.sum(b.Where(valid, weighted, 0), [2, 3]) / b.Max(count, 1)

    return _by_boxes(b, op, forward, [_bin_samples(b, op, op.inputs[1], i, bins[i])[0] for i in (0, 1)])


def _by_boxes(b: Builder, op: Op, pool: Callable[..., Value], tables: list[Value]) -> Gradients:
    """The gradients of `pool`, which gives [boxes, bins, C] from the points of two tables [boxes, bins, n].

    Many boxes with many points are taken in runs, each with about as many points as X and Y have pixels.
    """
    boxes, points = b.dim(op.inputs[1], 0), b.product(b.dim(table, 2) for table in tables)
    size, y = b.size(op.output), op.output

    def forward(x: Value, *per_box: Value) -> Value:
        def of_run(run: Value) -> Value:
            first, stop = run * length, b.minimum((run + 1) * length, boxes)
            pooled = b.transpose(pool(x, *(b.slice(value, 0, first, stop) for value in per_box)), [0, 2, 1])
            return b.Pad(pooled, [first, 0, 0, boxes - stop, 0, 0])

        if is_few(4, boxes) or is_few(4, points):  # A point reads up to four pixels.
            return b.reshape_like(b.transpose(pool(x, *per_box), [0, 2, 1]), y)
        length = (b.size(x) + size) * boxes // b.maximum(size * points, 1) + 1
        return summed(b, b.maximum(boxes - 1, 0) // length + 1, of_run, y)  # Some runtimes need a trip.

    return op.through(forward)


def _bin_samples(b: Builder, op: Op, rois: Value, axis: int, bins: int) -> tuple[Value, Value]:
    """The positions [boxes, bins, n] along one axis, and which of the n each box uses: [boxes, 1, n]."""
    corners = rois * op.attr("spatial_scale")
    start, end = (b.Gather(corners, [[first - axis]], axis=1) for first in (1, 3))
    length = end - start
    if op.attr("coordinate_transformation_mode") == "half_pixel":
        start = start - 0.5
    else:
        length = b.Where(length > 1, length, 1)  # Just above 1 the number of samples may jump.
    if (most := op.attr("sampling_ratio")) > 0:
        samples = b.full([b.dim(corners, 0), 1, 1], most, "int64")
    else:
        samples = b.cast(b.Ceil(length / bins), "int64")
        most = _longest(b, samples)
    within = (b.cast(b.arange(most), start) + 0.5) / b.cast(b.Max(samples, 1), start)
    steps = b.cast(b.Unsqueeze(b.arange(bins), [1]), start) + within
    return start + steps * (length / bins), b.arange(most) < samples


def _roi_taps(b: Builder, position: Value, size: Size) -> tuple[Taps, Taps]:
    """The taps of each sample, and the same with the weights' slopes in place of the weights.

    A sample within one pixel of the image moves onto it, and one further out counts as 0.
    """
    end = b.scalar(size, position)
    inside = b.Where(position < 0, 0, b.Where(position >= end - 1, end - 1, position))
    taps = taps_around(b, inside).clamped(b, size)
    near = b.Unsqueeze((position >= -1) & (position <= end), [2])
    moves = b.Unsqueeze((position >= 0) & (position < end - 1), [2])
    slopes = b.cast(moves, position) * b.constant([-1, 1], position)
    return Taps(taps.pixel, b.Where(near, taps.weight, 0)), Taps(taps.pixel, slopes)


@rule("MaxRoiPool", inputs=(0,))
@widened
def max_roi_pool(b: Builder, op: Op) -> Gradients:
    """Each bin's dY goes to its largest pixel, and pixels that tie share it evenly. The boxes get none."""
    bins, (height, width) = op.attr("pooled_shape"), spatial_sizes(b, op.inputs[0], 2)

    def forward(x: Value, rois: Value) -> Value:
        (rows, used_rows), (columns, used_columns) = (_bin_pixels(b, op, rois, i) for i in (0, 1))
        shape = [b.dim(rois, 0), bins[0] * bins[1], b.dim(rows, 2) * b.dim(columns, 2)]
        owners = b.cast(b.Gather(rois, [[0]], axis=1), "int64")
        index = b.reshape(b.Add(*_each_pair(b, (owners * height + rows) * width, columns)), shape)
        used = b.reshape(b.And(*_each_pair(b, used_rows, used_columns)), [*shape, 1])
        pixels = b.Where(used, b.Gather(pixel_rows(b, _planes(b, x)), index), -math.inf)
        return b.ReduceMax(pixels, [2], keepdims=0)

    return _by_boxes(b, op, forward, [_bin_pixels(b, op, op.inputs[1], i)[0] for i in (0, 1)])


def _bin_pixels(b: Builder, op: Op, rois: Value, axis: int) -> tuple[Value, Value]:
    """The pixels [boxes, bins, n] along one axis, and which of them are in their bin."""
    bins, size = op.attr("pooled_shape")[axis], b.dim(op.inputs[0], 2 + axis)
    scaled = rois * op.attr("spatial_scale")
    corners = b.cast(b.Sign(scaled) * b.Floor(abs(scaled) + 0.5), "int64")
    start, last = (b.Gather(corners, [[first - axis]], axis=1) for first in (2, 4))
    length, number = b.Max(last - start + 1, 1), b.Unsqueeze(b.arange(bins), [1])
    low = b.Max(start + number * length / bins, 0)
    high = b.Min(start + ((number + 1) * length + (bins - 1)) / bins, b.scalar(size))
    pixels = low + b.arange(_longest(b, high - low))
    return b.Where(pixels < high, pixels, 0), pixels < high


def _planes(b: Builder, x: Value) -> Value:
    return b.reshape(x, [b.dim(x, 0), b.dim(x, 1), b.dim(x, 2) * b.dim(x, 3)])


def _each_pair(b: Builder, rows: Value, columns: Value) -> tuple[Value, Value]:
    """Two tables [boxes, bins, n], both spread to [boxes, row bins, column bins, row n, column n]."""
    shape = [b.dim(rows, 0), *(b.dim(table, axis) for axis in (1, 2) for table in (rows, columns))]
    return b.Expand(b.Unsqueeze(rows, [2, 4]), shape), b.Expand(b.Unsqueeze(columns, [1, 3]), shape)


def _longest(b: Builder, counts: Value) -> Value:
    """The largest count, and at least 1, as a size."""
    return b.ReduceMax(b.ints([1, b.reshape(counts, [b.size(counts)])]))
