"""Special functions with a small relative error, in their tails too."""

import math
from functools import cache

import numpy as np

from gradcheck.oracle.values import Array

# erf and erfc are Taylor polynomials around the nearest multiple of 1/256, whose square is exact.
_KNOTS_PER_UNIT = 256
# Beyond these, erf rounds to 1 and erfc underflows to 0.
_ERF_END, _ERFC_END = 6.0, 27.5
# Term n is about (x / 256)^n / n! of erfc(x). The first one left out is below 1e-17 of the result.
_ERF_DEGREE, _ERFC_DEGREE = 6, 10


@cache
def _taylor(complement: bool) -> Array:
    """Row n holds the coefficient of h^n in erf(knot + h), or in erfc(knot + h), for every knot."""
    end, degree = (_ERFC_END, _ERFC_DEGREE) if complement else (_ERF_END, _ERF_DEGREE)
    knots = np.arange(end * _KNOTS_PER_UNIT + 1) / _KNOTS_PER_UNIT
    slope = (-2 if complement else 2) / math.sqrt(math.pi) * np.exp(-(knots**2))
    rows = [np.array([(math.erfc if complement else math.erf)(knot) for knot in knots]), slope]
    for n in range(2, degree + 1):  # both functions solve y'' = -2 x y'
        rows.append(-2 * ((n - 1) * knots * rows[n - 1] + (n - 2) * rows[n - 2]) / (n * (n - 1)))
    return np.array(rows)


def _of_magnitude(x: Array, complement: bool) -> Array:
    rows = _taylor(complement)
    end = _ERFC_END if complement else _ERF_END
    magnitude = np.minimum(np.abs(x), end)
    nearest = np.rint(np.fmin(magnitude, end) * _KNOTS_PER_UNIT)  # NaN takes the last knot, and stays in h
    h, index = magnitude - nearest / _KNOTS_PER_UNIT, nearest.astype(np.intp)
    total = rows[-1].take(index)
    for row in rows[-2::-1]:
        total *= h
        total += row.take(index)
    return total


def erf(x: Array) -> Array:
    return np.copysign(_of_magnitude(x, complement=False), x)


def erfc(x: Array) -> Array:
    tail = _of_magnitude(x, complement=True)
    return np.where(x < 0, 2 - tail, tail)


def sigmoid(x: Array) -> Array:
    small = np.exp(-np.abs(x))
    return np.where(x < 0, small, 1.0) / (1 + small)


def softplus(x: Array) -> Array:
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


def _below_peak(x: Array, axis: int | tuple[int, ...]) -> tuple[Array, Array]:
    """The largest value (0 if it is not finite), and `x` less that."""
    peak = x.max(axis, keepdims=True, initial=-np.inf)
    peak = np.where(np.isfinite(peak), peak, 0.0)
    return peak, x - peak


def _log_total(shifted: Array, axis: int | tuple[int, ...]) -> Array:
    """log(sum(exp(shifted))). The peak's own 1 stays out of the sum, so that tiny terms keep their digits."""
    at_peak = shifted == 0
    rest = np.where(at_peak, 0.0, np.exp(shifted)).sum(axis, keepdims=True)
    return np.log1p(rest + (at_peak.sum(axis, keepdims=True) - 1))


def log_sum_exp(x: Array, axis: int | tuple[int, ...]) -> Array:
    """With the reduced axes kept."""
    peak, shifted = _below_peak(x, axis)
    return peak + _log_total(shifted, axis)


def log_softmax(x: Array, axis: int) -> Array:
    _, shifted = _below_peak(x, axis)
    return shifted - _log_total(shifted, axis)


def softmax(x: Array, axis: int) -> Array:
    weights = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    weights /= weights.sum(axis, keepdims=True)
    return weights
