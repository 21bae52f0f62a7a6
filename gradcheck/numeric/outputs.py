"""Comparing forward outputs, so that a wrong forward kernel is not blamed on a gradient."""

from collections.abc import Iterator

import numpy as np

from gradcheck.numeric import tolerance
from gradcheck.numeric.discrepancy import Discrepancy, worst_element
from gradcheck.numeric.function import Array, Excuse, Function, typical
from gradcheck.numeric.precision import Precision

# These multiples of the point show the size of the outputs nearer the origin.
_SHRUNK = np.array([0.5, 0.0])


def compare_output(
    function: Function,
    name: str,
    actual: Array,
    precision: Precision,
    terms: int = 1,
    ideal: Array | None = None,
    accepted: tolerance.Accepted | None = None,
) -> Discrepancy | None:
    """The worst element of an output that has the right shape, if any is wrong.

    `terms` is the length of the longest sum behind it. `ideal` is what a backend without a fault gives:
    where that is wrong too, the model's types are the cause.
    """
    expected = function.outputs[name]
    with np.errstate(all="ignore"):
        actual = np.asarray(actual, dtype=np.float64)
        error, known = np.abs(actual - expected), np.abs(expected) <= precision.largest
        more = accepted.atol + accepted.rtol * np.abs(expected) if accepted else 0
        for allowed in (own + more for own in _allowances(function, name, precision, terms)):
            if not (wrong := known & ~(error <= allowed)).any():
                return None
        cause = None
        if ideal is not None:
            own = wrong & (
                ideal.shape == expected.shape and np.abs(ideal.astype(np.float64) - expected) <= allowed
            )
            wrong, cause = (own, None) if own.any() else (wrong, Excuse("overflow"))
        mismatch = worst_element(name, expected, allowed, actual, wrong)
        size = abs(mismatch.expected) + typical(expected, lower=True)
        return Discrepancy(
            mismatch,
            precision,
            float(np.divide(error[mismatch.index], size)),
            cause,
            lost=wrong if cause else None,
        )


def output_allowance(function: Function, name: str, precision: Precision, terms: int = 1) -> Array:
    """The error allowed in each element of an output."""
    with np.errstate(all="ignore"):
        *_, allowed = _allowances(function, name, precision, terms)
    return np.asarray(allowed)


def _allowances(function: Function, name: str, precision: Precision, terms: int) -> Iterator[Array]:
    """Ever larger allowed errors, each at the cost of another evaluation."""
    expected = function.outputs[name]
    yield (plain := tolerance.output_rounding(expected, terms, precision))

    shift = np.zeros(expected.shape)
    for rounded, gain in function.roundings(precision):
        moved = np.abs(rounded.outputs[name] - expected)
        shift = np.fmax(shift, np.where(np.isnan(moved), np.inf, moved) * gain)
        yield (allowed := plain + tolerance.rounding(shift / precision.eps, precision))

    batch = [np.multiply.outer(_SHRUNK, value) for value in function.point.values()]
    nearby = np.abs(function.evaluate(batch)[list(function.output_names).index(name)])
    yield allowed + tolerance.output_tail(np.where(np.isfinite(nearby), nearby, 0).max(axis=0), precision)
