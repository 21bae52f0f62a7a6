"""Resize and Upsample, one axis at a time."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from gradcheck.oracle.compiler import NodeInfo
from gradcheck.oracle.interpolation import cubic_weight
from gradcheck.oracle.registry import Disputed, Inexact, OpenPoint, kernel
from gradcheck.oracle.values import FLOAT64, Array, Ints, axis_of, ints, within_limit

_NEAREST: dict[str, Callable[[Array], Array]] = {
    "ceil": np.ceil,
    "floor": np.floor,
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
}

# A scale with at most so many binary places stays exact in float32 when it meets an index.
_EXACT_DENOMINATOR = 2**12
# Two units in float32's last place: the rounding of a scale, and of a position made from it.
_SCALE_ROUNDING = Fraction(1, 2**22)

_RATIO = "the text's scale is the ratio of the lengths, and onnxruntime's the one before they are rounded"
_CORNERS = "align_corners may use the rounded length, as onnxruntime does, or the fractional one"
_TIE = OpenPoint(
    "a position lies halfway or on a pixel, where the rounding of the scale decides which is nearest"
)
_UNSAID = OpenPoint("before opset 11 the text does not say where the samples lie")
_CROPPED = "the text scales the length of the roi, and onnxruntime that of the whole input"
_WHOLE = "the scaled length is whole in float32, as onnxruntime computes it, and just short of that in fact"


@dataclass(frozen=True)
class _Stretch:
    """What happens to one axis. The scale is a fraction, so that a coordinate on a tie is exactly on it."""

    mode: str
    length: int
    resized: int
    scale: Fraction
    start: float = 0.0
    end: float = 1.0

    def sources(self) -> Array:
        """The input coordinate of each output element."""
        index, last = np.arange(self.resized, dtype=FLOAT64), self.length - 1
        width = self.scale * self.length
        centres = (index + 0.5) * self.scale.denominator / self.scale.numerator
        match self.mode:
            case "half_pixel":
                return centres - 0.5
            case "half_pixel_symmetric":
                return float(self.length * (1 - self.resized / width) / 2) + centres - 0.5
            case "pytorch_half_pixel":
                return centres - 0.5 if self.resized > 1 else index
            case "tf_half_pixel_for_nn":
                return centres
            case "asymmetric":
                return index * self.scale.denominator / self.scale.numerator
            case "align_corners":
                return index * last / (self.resized - 1) if self.resized > 1 else index
            case "fractional_corners":
                return index * last / float(width - 1)
            case "tf_crop_and_resize" if self.resized > 1:
                return self.start * last + index * (self.end - self.start) * last / (self.resized - 1)
            case "tf_crop_and_resize":
                return index + 0.5 * (self.start + self.end) * last
        raise ValueError(f"unknown coordinate_transformation_mode {self.mode!r}")

    def rivals(self, is_nearest: bool, version: int) -> Iterator[tuple[str, "_Stretch"]]:
        """The other ways to place the samples that the text allows, each with the point at issue."""
        if version < 11:
            yield _UNSAID, replace(self, mode="tf_half_pixel_for_nn" if is_nearest else "half_pixel")
        if self.scale * self.length != self.resized:
            # The other scale has ties of its own.
            yield (
                OpenPoint(_RATIO) if is_nearest else _RATIO,
                replace(self, scale=Fraction(self.resized, self.length)),
            )
            if self.mode == "align_corners" and self.resized > 1:
                yield _CORNERS, replace(self, mode="fractional_corners")
        if is_nearest and _EXACT_DENOMINATOR % self.scale.denominator:
            for error in (-_SCALE_ROUNDING, _SCALE_ROUNDING):
                yield _TIE, replace(self, scale=self.scale * (1 + error))


def _scaled(length: int, scale: float, region: list[float], disputed: Disputed) -> int:
    size = math.floor(length * scale)
    if region and (cropped := math.floor(length * (region[1] - region[0]) * scale)) != size:
        size = cropped if disputed(_CROPPED) else size
    return size + (float(np.float32(length * scale)) == size + 1 and disputed(_WHOLE))


def _targets(
    lengths: list[int],
    scales: Array | None,
    sizes: Array | None,
    policy: str,
    regions: list[list[float]],
    disputed: Disputed,
) -> list[tuple[int, Fraction]]:
    """The new length and the scale of each axis."""
    if sizes is None or not sizes.size:
        if scales is None or len(scales) != len(lengths) or not (scales > 0).all():
            raise ValueError(f"it needs {len(lengths)} sizes or positive scales")
        axes = zip(lengths, scales.tolist(), regions, strict=True)
        return [(_scaled(length, scale, region, disputed), Fraction(scale)) for length, scale, region in axes]
    ratios = [Fraction(size, length or 1) for size, length in zip(ints(sizes), lengths, strict=True)]
    if policy == "stretch":
        return list(zip(ints(sizes), ratios, strict=True))
    common = {"not_larger": min(ratios), "not_smaller": max(ratios)}[policy]
    return [(math.floor(common * length + Fraction(1, 2)), common) for length in lengths]


def _filter(
    at: Array, length: int, mode: str, a: float, widening: float, exclude_outside: int
) -> tuple[Array, Array]:
    """Indices and weights of shape (taps, outputs). Taps beyond an end repeat it, unless excluded."""
    reach = math.ceil({"linear": 1, "cubic": 2}[mode] * widening)
    index = np.floor(at).astype(np.intp) + np.arange(1 - reach, reach + 1)[:, None]
    distance = (index - at) / widening
    weights = cubic_weight(distance, a) if mode == "cubic" else np.maximum(1 - np.abs(distance), 0)
    if exclude_outside:
        weights[(index < 0) | (index >= length)] = 0
    return index.clip(0, length - 1), weights / weights.sum(0)


@kernel("Resize", fixed=(1, 2, 3), sizing=(1, 2, 3))
def resize(
    x: Array,
    roi: Array | None = None,
    scales: Array | None = None,
    sizes: Array | None = None,
    *,
    antialias: int = 0,
    axes: Ints | None = None,
    coordinate_transformation_mode: str = "asymmetric",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str,
    nearest_mode: str | None = None,
    node: NodeInfo,
    inexact: Inexact,
    disputed: Disputed,
) -> Array:
    """The defaults are for opset 10, whose text is silent: it rounds down to enlarge and up to shrink."""
    if node.version < 11:
        roi, scales = None, roi
    resized = list(range(1, x.ndim)) if axes is None else [axis_of(x, axis) for axis in axes]
    cropping = coordinate_transformation_mode == "tf_crop_and_resize"
    regions = roi.reshape(2, len(resized)).T.tolist() if cropping and roi is not None else [[]] * len(resized)
    lengths = [x.shape[axis] for axis in resized]
    targets = _targets(lengths, scales, sizes, keep_aspect_ratio_policy, regions, disputed)
    within_limit([size for size, _ in targets])

    def reads(stretch: _Stretch, default: str) -> tuple[Array, float]:
        """The positions, or the nearest pixels, and how much wider than usual the filter is."""
        if mode == "nearest":
            return _NEAREST[nearest_mode or default](stretch.sources()).clip(0, stretch.length - 1), 1.0
        return stretch.sources(), max(1.0, float(1 / stretch.scale)) if antialias else 1.0

    y, outside = x, np.False_
    for axis, (size, scale), region in zip(resized, targets, regions, strict=True):
        length, column = x.shape[axis], (size,) + (1,) * (x.ndim - axis - 1)
        if size == 0:
            y = y.take(np.arange(0), axis)
            continue
        stretch = _Stretch(coordinate_transformation_mode, length, size, scale, *region)
        rounding = "ceil" if scale < 1 else "floor"
        at, widening = reads(stretch, rounding)
        if scale == 1 and (not cropping or region == [0, 1]):
            continue
        for why, rival in stretch.rivals(mode == "nearest", node.version):
            elsewhere, wider = reads(rival, rounding)
            if (wider != widening or (elsewhere != at).any()) and disputed(why):
                at, widening = elsewhere, wider
                break
        if cropping:
            sources = stretch.sources()
            outside = outside | ((sources < 0) | (sources > length - 1)).reshape(column)
        if mode == "nearest":
            y = y.take(at.astype(np.intp), axis, mode="clip")
        else:
            at = inexact(at[None])[0]
            taps = zip(*_filter(at, length, mode, cubic_coeff_a, widening, exclude_outside), strict=True)
            terms = (
                source.take(index, axis) * weight.reshape(column) for source in [y] for index, weight in taps
            )
            y = sum(terms, next(terms))
    if outside.any():
        y = np.where(outside, extrapolation_value, y)
    if y.dtype != x.dtype and x.dtype.kind in "iu":
        y = np.rint(y).clip(np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    return y.astype(x.dtype, copy=False)


@kernel("Upsample", fixed=(1,), sizing=(1,))
def upsample(
    x: Array, scales: Array | list[float], *, mode: str, node: NodeInfo, inexact: Inexact, disputed: Disputed
) -> Array:
    return resize(
        x, np.asarray(scales), mode=mode.removeprefix("bi"), node=node, inexact=inexact, disputed=disputed
    )
