"""Resizing, and sampling at computed positions."""

import math
from fractions import Fraction
from typing import Any

from hypothesis import assume

from gradcheck.catalog.case import TensorSpec
from gradcheck.catalog.strategies.draft import Draft, recipe

_HALF = Fraction(1, 2)
_NEAREST_MODES = ("floor", "ceil", "round_prefer_ceil", "round_prefer_floor")
_CROP = "tf_crop_and_resize"


@recipe("Upsample")
def upsample(d: Draft) -> None:
    """Also Resize at opset 10. Neither says where a sample lies, on which engines agree only for these."""
    mode, sizes = d.maybe("linear", "nearest"), d.shape(1, 2, empty=False)
    scales = [1.0, 1.0, *(d.pick(2.0, 1.0, 3.0) for _ in sizes)]
    x = d.floats([d.integer(1, 2), d.integer(1, 2), *sizes])
    d.node(x, scales=scales if d.opset < 9 else d.setting(scales, "float32"), mode=mode)


@recipe("Resize")
def resize(d: Draft) -> None:
    if d.opset < 11:
        upsample(d)
        return
    mode = d.pick(None, "linear", "cubic")
    transform = d.maybe(
        *("asymmetric", "align_corners", "pytorch_half_pixel", _CROP),
        *(["half_pixel_symmetric"] if d.opset >= 19 else ["tf_half_pixel_for_nn"] if d.opset < 13 else []),
    )
    # Scales are left to the transforms that do not use the new length, which may be meant unrounded.
    by_scales = transform not in ("align_corners", "pytorch_half_pixel", _CROP) and d.flag()
    old = [d.integer(1, 4) for _ in range(d.pick(2, 1))]
    scales = [
        Fraction(d.pick(2, 1, 0.5, 1.5, 0.75, 2.5)) if by_scales else Fraction(d.integer(1, 6), n)
        for n in old
    ]
    new = [math.floor(n * scale) for n, scale in zip(old, scales, strict=True)]
    boxes = [(d.pick(0.0, 0.25, -0.5), d.pick(1.0, 0.625, 1.5)) for _ in old] if transform == _CROP else None
    rounding = d.maybe(*_NEAREST_MODES) if mode is None else None
    for axis, (n, m, scale) in enumerate(zip(old, new, scales, strict=True)):
        assume(m > (transform == "align_corners") and (m != n or scale == 1))
        positions = _positions(transform, n, m, scale, boxes[axis] if boxes else (0, 1))
        assume(_is_settled(positions, n, scale, transform, mode, rounding))

    shape = [d.integer(1, 2), d.integer(1, 2), *old]
    axes = (
        [d.signed(axis, len(shape)) for axis in range(2, len(shape))] if d.has("axes") and d.flag() else None
    )
    kept = 0 if axes else 2
    settings: dict[str, Any] = {"mode": mode, "coordinate_transformation_mode": transform, "axes": axes}
    if mode:
        settings |= {"antialias": d.maybe(1) if transform != _CROP else None, "exclude_outside": d.maybe(1)}
    if mode == "cubic":
        settings["cubic_coeff_a"] = d.maybe(-0.5)
    x, roi, factors = d.floats(shape), "", ""
    if boxes:
        corners = [*[0.0] * kept, *(box[0] for box in boxes), *[1.0] * kept, *(box[1] for box in boxes)]
        roi, settings["extrapolation_value"] = d.setting(corners, "float32"), d.maybe(1.5)
    if by_scales:
        factors = d.setting([*[1.0] * kept, *map(float, scales)], "float32")
    else:
        if axes and len(set(scales)) == 1 and d.flag():
            settings["keep_aspect_ratio_policy"] = policy = d.pick("not_larger", "not_smaller")
            new[-1] += 0 if len(new) == 1 else 1 if policy == "not_larger" else -(new[-1] > 1)
        settings["sizes"] = [*shape[:kept], *new]
    if d.opset < 13:  # These inputs were not optional yet.
        roi, factors = (name or d.setting([], "float32") for name in (roi, factors))
    d.node(x, roi, factors, nearest_mode=rounding, **settings)


def _positions(
    transform: str | None, n: int, m: int, scale: Fraction, box: tuple[float, float]
) -> list[Fraction]:
    """Where each of m samples lies among n pixels, exactly."""
    start, end = map(Fraction, box)
    if transform in ("align_corners", _CROP):
        steps = [Fraction(i, m - 1) for i in range(m)] if m > 1 else [_HALF]
        return [(start + step * (end - start)) * (n - 1) for step in steps]
    if transform == "asymmetric":
        return [i / scale for i in range(m)]
    if transform == "pytorch_half_pixel" and m == 1:
        return [Fraction(0)]
    shift = {"tf_half_pixel_for_nn": _HALF, "half_pixel_symmetric": (n - m / scale) / 2}.get(
        transform or "", 0
    )
    return [(i + _HALF) / scale - _HALF + shift for i in range(m)]


def _is_settled(
    positions: list[Fraction],
    n: int,
    scale: Fraction,
    transform: str | None,
    mode: str | None,
    rounding: str | None,
) -> bool:
    """Whether rounding in an engine's own arithmetic cannot move a sample across a jump."""
    if transform == "tf_half_pixel_for_nn" and scale == 1:
        return False  # Engines leave such an axis alone, although the formula shifts it.
    if transform not in ("align_corners", _CROP) and scale in (Fraction(1, 4), _HALF, 1, 2, 4):
        return True
    inner = (
        positions[1:]
        if positions[0] == 0 and transform in ("asymmetric", "align_corners", _CROP)
        else positions
    )
    if (
        transform == _CROP
        and n > 1
        and any(at in (0, n - 1) for at in inner)
        and len(positions) not in (2, 3, 5)
    ):
        return False
    jump = 0 if rounding in ("floor", "ceil") else _HALF
    return mode is not None or n == 1 or all(at % 1 != jump for at in inner)


@recipe("GridSample")
def grid_sample(d: Draft) -> None:
    rank = d.pick(2, 1, 3) if d.opset >= 20 else 2
    prefix = "" if d.opset >= 20 else "bi"
    mode = d.maybe("nearest", f"{prefix}linear", *([f"{prefix}cubic"] if rank < 3 else []))
    padding, corners = d.maybe("border", "reflection", "zeros"), d.maybe(1)
    # Beyond the outer pixels, it is not said whether a cubic clamps its position or its taps.
    inside = padding == "border" and "cubic" in (mode or "")
    batch, least = d.integer(1, 2), 2 if padding == "reflection" else 1
    x = d.floats([batch, d.integer(1, 2), *(d.integer(least, 3) for _ in range(rank))])
    points = [batch, *(d.integer(1, 2) for _ in range(rank)), rank]
    hidden = (*(f"n{axis}" for axis in range(rank + 1)), rank)
    grid = d.floats(points, "unit" if inside else "any", large=1, ties=mode != "nearest", symbolic=hidden)
    d.node(x, grid, mode=mode, padding_mode=padding, align_corners=1 if inside else corners)


@recipe("AffineGrid")
def affine_grid(d: Draft) -> None:
    batch, rank, corners = d.integer(1, 2), d.pick(2, 3), d.maybe(1)
    size = [batch, d.integer(1, 2), *(d.integer(2 if corners else 1, 3) for _ in range(rank))]
    d.node(d.floats([batch, rank, rank + 1]), size=size, align_corners=corners)


def _image(d: Draft) -> tuple[str, int]:
    batch = d.integer(1, 2)
    return d.floats(
        [batch, d.integer(1, 2), d.integer(1, 3), d.integer(1, 4)], d.pick("any", "negative")
    ), batch


@recipe("RoiAlign")
def roi_align(d: Draft) -> None:
    (x, batch), count, whole = _image(d), d.integer(1, 2), d.flag()
    starts, lengths = (
        ((0.0, 1.0, 0.5), (1.0, 2.0, 3.0)) if whole else ((0.31, 1.13, -0.83), (1.27, 2.41, 0.57))
    )
    boxes = []
    for _ in range(count):
        corner = [d.pick(*starts), d.pick(*starts)]
        boxes.append([*corner, *(round(at + d.pick(*lengths), 2) for at in corner)])
    if whole:
        d.tags.add("kink")
    rois = d.add(TensorSpec((count, 4), values=boxes, symbolic=("boxes", 4)))
    d.node(
        *(x, rois, d.indices([count], batch, signed=False, type="int64")),
        mode=d.maybe("max", "avg"),
        output_height=d.maybe(2),
        output_width=d.maybe(2),
        sampling_ratio=d.maybe(1, 2),
        spatial_scale=d.maybe(0.5),
        coordinate_transformation_mode=d.maybe("output_half_pixel", "half_pixel"),
    )


@recipe("MaxRoiPool")
def max_roi_pool(d: Draft) -> None:
    (x, batch), scale, boxes = _image(d), d.maybe(0.5), []
    for _ in range(d.integer(1, 2)):
        corner = [d.integer(0, 2), d.integer(0, 2)]
        pixels = [*corner, *(at + d.integer(0, 3) for at in corner)]
        boxes.append([float(d.integer(0, batch - 1)), *(at / (scale or 1.0) for at in pixels)])
    d.node(x, d.setting(boxes, None), pooled_shape=[d.integer(1, 2), d.integer(1, 2)], spatial_scale=scale)
