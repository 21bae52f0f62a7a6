"""Resize, which Upsample also becomes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from gradcheck.errors import InputError
from gradcheck.rules import Builder, Gradients, Op, Size, Value, rule
from gradcheck.rules.cost import faster_if_finite, is_worth_a_branch
from gradcheck.rules.interpolation import Taps, cubic_weight, taps_around
from gradcheck.rules.positions import scattered

# Positions are computed in this type whatever the image's: in float32, the weights at pixel 1,000 would be
# wrong from their fourth digit. They are one vector for each axis, and constant in a static model.
POSITION = np.dtype(np.float64)
# Up to this length of an axis, multiplying by a matrix of mostly zeros is faster than scattering the taps.
LONGEST_BY_MATRIX = 1024


@dataclass(frozen=True)
class _Stretch:
    """One resized axis: `size` pixels become `count`. `crop` is its part of the roi."""

    axis: int
    size: Size
    count: Size
    scale: Value
    crop: tuple[Value, Value] | None


@rule("Resize", "Upsample", inputs=(0,))
def resize(b: Builder, op: Op) -> Gradients:
    """dX = dY added to the pixels that each output read, by their weights. Extrapolated outputs add nothing.

    The roi and the scales are settings, and get no gradient.
    """
    x, g = op.inputs[0], op.cotangent
    if op.attr("mode") == "nearest":
        return _nearest(b, op)
    stretches = _stretches(b, op)

    def forward(x: Value) -> Value:
        y = b.widen(x)
        for stretch in stretches:
            taps, axis = _taps(b, op, stretch), stretch.axis
            shape = [stretch.count, b.dim(taps.pixel, 1)] + [1] * (x.rank - 1 - axis)
            y = b.sum(
                b.Gather(y, taps.pixel, axis=axis) * b.reshape(b.cast(taps.weight, y), shape), [axis + 1]
            )
        return b.cast(y, x)

    def by_matrices() -> Value:
        return _by_matrices(b, op, {stretch: _taps(b, op, stretch) for stretch in stretches})

    by_taps = partial(b.pullback, forward, x, g)
    return faster_if_finite(b, g, by_matrices, by_taps) if _suits_matrices(op, stretches) else by_taps()


def _nearest(b: Builder, op: Op) -> Value:
    """Resize the pixels' own numbers, so that halfway points round as they did on the way forward."""
    x, g = op.inputs[0], b.widen(op.cotangent)
    numbers = b.reshape_like(b.cast(b.arange(b.size(x)), "int32"), x)
    sources = b.Resize(numbers, *op.inputs[1:], **op.node.attrs | {"extrapolation_value": -1.0})
    stretches = _stretches(b, op) if is_worth_a_branch(g) and x.shape is not None else []

    def by_matrices() -> Value:
        return _by_matrices(b, op, {stretch: _nearest_taps(b, x, sources, stretch) for stretch in stretches})

    def by_scatter() -> Value:
        targets, values = (b.reshape(value, [b.size(g)]) for value in (sources, g))
        # What is extrapolated goes to the last place, which is one too many.
        places = b.maximum(b.size(x) + 1, b.size(values))
        total = b.ScatterElements(b.full([places], 0, values), targets, values, reduction="add")
        return b.cast(b.reshape_like(b.slice(total, 0, 0, b.size(x)), x), x)

    if _suits_matrices(op, stretches) and not any(stretch.crop for stretch in stretches):
        return faster_if_finite(b, g, by_matrices, by_scatter)
    return by_scatter()


def _nearest_taps(b: Builder, x: Value, sources: Value, stretch: _Stretch) -> Taps:
    """The pixels along one axis, read off the first line of the flat `sources`."""
    others = [axis for axis in range(x.rank) if axis != stretch.axis]
    line = b.Slice(sources, [0] * len(others), [1] * len(others), others) if others else sources
    step = b.product(b.dims(x)[stretch.axis + 1 :])
    pixel = b.reshape(b.cast(line, "int64") / step % stretch.size, [stretch.count, 1])
    return Taps(pixel, b.full([stretch.count, 1], 1, POSITION))


def _suits_matrices(op: Op, stretches: Sequence[_Stretch]) -> bool:
    lengths = [length for stretch in stretches for length in (stretch.size, stretch.count)]
    if not (stretches and (is_worth_a_branch(op.inputs[0]) or is_worth_a_branch(op.output))):
        return False
    return all(isinstance(length, int) and 0 < length <= LONGEST_BY_MATRIX for length in lengths)


def _by_matrices(b: Builder, op: Op, taps: Mapping[_Stretch, Taps]) -> Value:
    """Along each axis, a product with the matrix [outputs, pixels] of the weights."""
    x, g, sizes = op.inputs[0], b.widen(op.cotangent), b.dims(op.output)
    for stretch, (pixel, weight) in reversed(list(taps.items())):
        axis, shape = stretch.axis, [stretch.count, stretch.size]
        matrix = b.cast(scattered(b, b.hint(weight, [stretch.count, None]), pixel, shape, 1), g)
        before, after = b.product(sizes[:axis]), b.product(sizes[axis + 1 :])
        if axis == x.rank - 1:
            g = b.reshape(g, [before, stretch.count]) @ matrix
        else:
            g = b.Transpose(matrix) @ b.reshape(g, [before, stretch.count, after])
        sizes[axis] = stretch.size
    return b.cast(b.reshape_like(g, x), x)


def _stretches(b: Builder, op: Op) -> list[_Stretch]:
    """The axes that may change. Those known to shrink come first, so that no step outgrows X and Y."""
    x, roi, scales, sizes = op.inputs[0], op.input(1), op.input(2), op.input(3)
    axes = [axis % x.rank for axis in op.attr("axes") or range(x.rank)]
    cropping = op.attr("coordinate_transformation_mode") == "tf_crop_and_resize"
    stored = None
    if scales is not None and (sizes is None or sizes.shape == (0,)):
        factors, stored = b.cast(scales, POSITION), scales.stored
        kept = [stored is not None and stored[i] == 1 for i in range(len(axes))]
    else:
        factors = b.cast(op.inputs[3], POSITION) / b.cast(b.ints(b.dim(x, axis) for axis in axes), POSITION)
        kept = [_same_size(x, op.output, axis) for axis in axes]
        if (policy := op.attr("keep_aspect_ratio_policy")) != "stretch":
            common = b.ReduceMin(factors) if policy == "not_larger" else b.ReduceMax(factors)
            factors, kept = b.Expand(common, [len(axes)]), [False] * len(axes)
    stretches: list[_Stretch] = []
    for i, axis in enumerate(axes):
        crop = None
        if cropping and roi is not None and roi.shape != (0,):
            crop = b.Gather(b.cast(roi, POSITION), i), b.Gather(b.cast(roi, POSITION), len(axes) + i)
        if crop is not None or not kept[i]:
            size, count = b.dim(x, axis), b.dim(op.output, axis)
            shrinks = count < size if isinstance(count + size, int) else stored is not None and stored[i] < 1
            stretch = _Stretch(axis, size, count, b.Gather(factors, i), crop)
            stretches.insert(0 if shrinks else len(stretches), stretch)
    return stretches


def _same_size(x: Value, y: Value, axis: int) -> bool:
    return x.shape is not None and y.shape is not None and x.shape[axis] == y.shape[axis] is not None


def _positions(b: Builder, transformation: str, stretch: _Stretch) -> Value:
    """Where in the input each output lies."""
    size, count, scale = b.scalar(stretch.size, POSITION), b.scalar(stretch.count, POSITION), stretch.scale
    output, several = b.cast(b.arange(stretch.count), POSITION), b.scalar(stretch.count) > 1
    centred = (output + 0.5) / scale - 0.5
    fraction = output / b.Max(count - 1, 1)
    match transformation:
        case "half_pixel":
            return centred
        case "half_pixel_symmetric":
            return centred + (size - count / scale) / 2
        case "pytorch_half_pixel":
            return b.Where(several, centred, 0)
        case "asymmetric":
            return output / scale
        case "align_corners":
            return fraction * (size - 1)
        case "tf_crop_and_resize":
            start, end = stretch.crop or (b.constant(0, POSITION), b.constant(1, POSITION))
            return (start + b.Where(several, fraction, 0.5) * (end - start)) * (size - 1)
    raise InputError(f"Resize has no coordinate_transformation_mode {transformation!r}")


def _taps(b: Builder, op: Op, stretch: _Stretch) -> Taps:
    position = _positions(b, op.attr("coordinate_transformation_mode"), stretch)
    cubic_a = op.attr("cubic_coeff_a") if op.attr("mode") == "cubic" else None
    if op.attr("antialias"):
        taps = _filter_taps(b, position, b.Min(stretch.scale, 1), cubic_a)
    else:
        taps = taps_around(b, position, cubic_a)
    pixel, weight = (
        taps.zero_outside(b, stretch.size) if op.attr("exclude_outside") else taps.clamped(b, stretch.size)
    )
    weight = weight / b.sum(weight, [1], keepdims=True)
    if stretch.crop is not None:
        inside = (position >= 0) & (position <= b.scalar(stretch.size - 1, POSITION))
        weight = b.Where(b.Unsqueeze(inside, [1]), weight, 0)
    return Taps(pixel, weight)


def _filter_taps(b: Builder, position: Value, scale: Value, cubic_a: float | None) -> Taps:
    """The taps of the kernel stretched by 1 / scale. Their weights are not yet normalised."""
    radius = 1 if cubic_a is None else 2
    side = b.reshape(b.cast(b.Ceil(radius / scale), "int64"), [1])
    position = b.Unsqueeze(position, [1])
    pixel = b.cast(b.Floor(position), "int64") + (b.arange(2 * side) + 1 - side)
    distance = b.Min(abs(b.cast(pixel, POSITION) - position) * scale, radius)
    return Taps(pixel, 1 - distance if cubic_a is None else cubic_weight(b, distance, cubic_a))
