"""One rtol and one atol for a whole test, in place of the judge's allowance for each element."""

import math
from collections.abc import Sequence

import numpy as np

from gradcheck.numeric import Array, Precision, tolerance

_CANDIDATES = 24
"""Values of rtol tried. From float64's epsilon to 1 %, they are a factor of four apart."""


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


def _rounded_up(value: float) -> float:
    """To three digits, for people who read data.json."""
    digits, exponent = f"{value:.15e}".split("e")
    return float(f"{math.ceil(float(digits) * 100)}e{int(exponent) - 2}")
