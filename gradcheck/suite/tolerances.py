"""One rtol and one atol for a whole test, in place of the judge's allowance for each element."""

import math
from collections.abc import Sequence

import numpy as np

from gradcheck.numeric import Array, Precision, tolerance

_CANDIDATES = 24
"""Values of rtol tried. From float64's epsilon to 1 %, they are a factor of four apart."""
_SHORTENING = 0.1
"""The share of its allowance that a value's last written digit is worth at most."""
_ALL_PLACES = 340
"""Decimal places that lose nothing of any float64."""


def fit(tensors: Sequence[tuple[Array, Array]], precision: Precision) -> tuple[float, float] | None:
    """The tightest (rtol, atol) under which every right answer passes, or None if that would hide a fault.

    Each tensor is its expected values and their allowed errors. An answer passes if
    |actual - expected| <= atol + rtol * |expected|. A fault is measured as the judge does: against the
    element, or against its tensor's root mean square if that is larger, or against 1 if the tensor is zero.
    """
    parts = [(np.abs(expected).ravel(), np.ravel(allowed)) for expected, allowed in tensors if expected.size]
    if not parts:
        return 0.0, 0.0
    size, needed = (np.concatenate(column) for column in zip(*parts, strict=True))
    needed = needed + tolerance.storage(size, precision)
    scale = np.concatenate([_scale(*part) for part in parts])
    limit = tolerance.EXPORTED_SHARE * precision.resolution
    if not np.isfinite(needed).all():
        return None
    options = []
    # From two epsilons, because ONNX's runner raises a bfloat16 test's rtol to that.
    for candidate in np.geomspace(2 * precision.eps, limit, _CANDIDATES):
        rtol = _rounded_up(float(candidate))
        atol = _rounded_up(float(np.max(needed - rtol * size, initial=precision.smallest)))
        with np.errstate(over="ignore"):
            options.append((float(np.max((atol + rtol * size) / scale)), rtol, atol))
    hidden, rtol, atol = min(options)
    return (rtol, atol) if hidden <= limit else None


def _scale(size: Array, allowed: Array) -> Array:
    if (size <= allowed).all():
        return np.ones_like(size)
    largest = size.max()
    return np.maximum(size, largest * np.sqrt(np.mean((size / largest) ** 2)))


def shortened(expected: Array, allowed: Array) -> tuple[Array, Array]:
    """The values without the digits that their allowance makes meaningless, and the allowance from there."""
    with np.errstate(all="ignore"):
        places = np.ceil(-np.log10(np.broadcast_to(allowed, expected.shape) * _SHORTENING))
    pairs = zip(expected.ravel().tolist(), np.nan_to_num(places, posinf=_ALL_PLACES).ravel(), strict=True)
    short = np.reshape([round(value, int(count)) + 0.0 for value, count in pairs], expected.shape)
    return short, np.asarray(allowed + np.nan_to_num(np.abs(short - expected)))


def rounded_up(allowed: Array) -> Array:
    """To three digits, and above zero."""
    least = np.maximum(allowed, np.finfo(np.float64).tiny)
    return np.reshape([_rounded_up(value) for value in least.ravel().tolist()], least.shape)


def _rounded_up(value: float) -> float:
    """To three digits, for people who read data.json."""
    digits, exponent = f"{value:.15e}".split("e")
    return float(f"{math.ceil(float(digits) * 100)}e{int(exponent) - 2}")
