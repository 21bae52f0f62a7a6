"""Resize and Upsample, one axis at a time."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from gradcheck.oracle.compiler import NodeInfo
from gradcheck.oracle.interpolation import cubic_weight
from gradcheck.oracle.registry import Inexact, kernel
from gradcheck.oracle.values import FLOAT64, Array, Ints, axis_of, ints, within_limit

_NEAREST: dict[str, Callable[[Array], Array]] = {
    "ceil": np.ceil,
    "floor": np.floor,
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
}


@dataclass(frozen=True)
class _Stretch:
    """What happens to one axis. The scale is a fraction, so that a coordinate on a tie is exactly on it."""

    length: int
    resized: int
    scale: Fraction
    start: float = 0.0
    end: float = 1.0

    def sources(self, mode: str) -> Array:
        """The input coordinate of each output element."""
        index, last = np.arange(self.resized, dtype=FLOAT64), self.length - 1
        width = self.scale * self.length
        centres = (index + 0.5) * self.scale.denominator / self.scale.numerator
        match mode:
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
            case "tf_crop_and_resize" if self.resized > 1:
                return self.start * last + index * (self.end - self.start) * last / (self.resized - 1)
            case "tf_crop_and_resize":
                return index + 0.5 * (self.start + self.end) * last
        raise ValueError(f"unknown coordinate_transformation_mode {mode!r}")


def _targets(
    lengths: list[int], scales: Array | None, sizes: Array | None, policy: str
) -> list[tuple[int, Fraction]]:
    """The new length and the scale of each axis."""
    if sizes is None or not sizes.size:
        if scales is None or len(scales) != len(lengths) or not (scales > 0).all():
            raise ValueError(f"it needs {len(lengths)} sizes or positive scales")
        pairs = zip(lengths, scales.tolist(), strict=True)
        return [(math.floor(length * scale), Fraction(scale)) for length, scale in pairs]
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


@kernel("Resize", fixed=(1, 2, 3))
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
) -> Array:
    """The defaults are for opset 10, whose text is silent: it rounds down to enlarge and up to shrink."""
    if node.version < 11:
        roi, scales = None, roi
    resized = list(range(1, x.ndim)) if axes is None else [axis_of(x, axis) for axis in axes]
    cropping = coordinate_transformation_mode == "tf_crop_and_resize"
    regions = roi.reshape(2, len(resized)).T.tolist() if cropping and roi is not None else [[]] * len(resized)
    targets = _targets([x.shape[axis] for axis in resized], scales, sizes, keep_aspect_ratio_policy)
    within_limit([size for size, _ in targets])
    y, outside = x, np.False_
    for axis, (size, scale), region in zip(resized, targets, regions, strict=True):
        length, column = x.shape[axis], (size,) + (1,) * (x.ndim - axis - 1)
        if size == 0:
            y = y.take(np.arange(0), axis)
            continue
        at = _Stretch(length, size, scale, *region).sources(coordinate_transformation_mode)
        if scale == 1 and (not cropping or region == [0, 1]):
            continue
        if cropping:
            outside = outside | ((at < 0) | (at > length - 1)).reshape(column)
        if mode == "nearest":
            nearest = _NEAREST[nearest_mode or ("ceil" if scale < 1 else "floor")]
            y = y.take(nearest(at).astype(np.intp), axis, mode="clip")
        else:
            at = inexact(at[None])[0]
            widening = max(1.0, float(1 / scale)) if antialias else 1.0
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


@kernel("Upsample", fixed=(1,))
def upsample(x: Array, scales: Array | list[float], *, mode: str, node: NodeInfo, inexact: Inexact) -> Array:
    return resize(x, np.asarray(scales), mode=mode.removeprefix("bi"), node=node, inexact=inexact)
