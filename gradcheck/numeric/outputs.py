"""Comparing forward outputs, so that a wrong forward kernel is not blamed on a gradient."""

from collections.abc import Iterator, Mapping

import numpy as np

from gradcheck.numeric import wording
from gradcheck.numeric.function import Array, Function, typical
from gradcheck.numeric.gauge import JITTER_DRAWS
from gradcheck.numeric.noise import LEAST_JITTER
from gradcheck.numeric.precision import Precision
from gradcheck.numeric.scrutiny import Scale
from gradcheck.result import Mismatch, Result

# Kernels such as sigmoid and 1 + erf are accurate at the size of their outputs nearer the origin, and not
# in their tails. These multiples of the point show that size.
_SHRUNK = np.array([0.5, 0.0])


def compare_outputs(function: Function, outputs: Mapping[str, Array], precision: Precision) -> Result | None:
    """A failure if some output is wrong: `forward`, or `imprecise` if it is right to a lower precision."""
    imprecise = None
    for name, expected in function.outputs.items():
        if outputs[name].shape != expected.shape:
            shapes = f"expected shape {list(expected.shape)}, got {list(outputs[name].shape)}"
            return Result("fail", "forward", f"forward output {name}: {shapes}")
        with np.errstate(all="ignore"):
            failure = _compare(function, name, np.asarray(outputs[name], dtype=np.float64), precision)
        if failure is not None and failure.reason == "forward":
            return failure
        imprecise = failure if imprecise is None else imprecise
    return imprecise


def output_allowance(function: Function, name: str, precision: Precision) -> Array:
    """The error allowed in each element of an output."""
    with np.errstate(all="ignore"):
        *_, allowed = _allowances(function, name, precision)
    return np.asarray(allowed)


def _compare(function: Function, name: str, actual: Array, precision: Precision) -> Result | None:
    expected = function.outputs[name]
    error = np.abs(actual - expected)
    beyond = ~(np.abs(expected) <= precision.largest)
    for allowed in _allowances(function, name, precision):
        right = (error <= allowed) | beyond
        if right.all():
            return None
    ratios = np.where(right, 0, np.nan_to_num(error / allowed, nan=np.inf, posinf=np.inf))
    index = wording.locate(int(ratios.argmax()), expected.shape)
    numbers = float(expected[index]), float(np.asarray(allowed)[index]), float(actual[index])
    mismatch = Mismatch(name, index, *numbers, None, expected.shape, *wording.kept(expected, allowed, actual))
    message = f"forward output {wording.element(name, index)}: {wording.comparison(*numbers)}"
    size = abs(numbers[0]) + Scale.of(expected.reshape(-1)).overall
    if error[index] <= precision.imprecise * size:
        message += f"\nthe relative error of {error[index] / size:.1g} is too large for {precision.name}"
        return Result("fail", "imprecise", message, mismatch)
    return Result("fail", "forward", f"{message}\nthe gradient was not judged", mismatch)


def _allowances(function: Function, name: str, precision: Precision) -> Iterator[Array]:
    """Ever larger allowed errors, each at the cost of another evaluation."""
    expected, rounding = function.outputs[name], precision.slack * precision.eps
    plain = rounding * (np.abs(expected) + typical(expected)) + precision.smallest
    yield plain

    size, extra = max(precision.eps, LEAST_JITTER), np.zeros(expected.shape)
    for draw in range(JITTER_DRAWS):
        shift = np.abs(function.jittered(draw, size).outputs[name] - expected)
        extra = np.fmax(extra, np.where(np.isnan(shift), np.inf, shift) * (rounding / size))
        yield plain + extra

    batch = [np.multiply.outer(_SHRUNK, value) for value in function.point.values()]
    nearby = np.abs(function.evaluate(batch)[list(function.output_names).index(name)])
    yield plain + extra + precision.eps * np.where(np.isfinite(nearby), nearby, 0).max(axis=0) * 2
