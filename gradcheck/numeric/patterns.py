"""Recognising the common ways in which a gradient is wrong."""

from collections.abc import Iterator
from itertools import combinations

import numpy as np

from gradcheck.numeric.function import Array

# A pattern must explain the claim this much better than the expected gradient does.
_FIT = 0.02
# Any two numbers are related by a factor, so it takes this many to be a pattern.
_LEAST_ELEMENTS = 2
_LONGEST_SHIFT = 3
# Past this count, any small factor is close to the inverse of some whole number.
_LONGEST_MEAN = 500


def find_pattern(expected: Array, actual: Array, allowed: Array) -> str | None:
    """Describe how `actual` relates to `expected`, which is NaN where it is not known."""
    known = np.isfinite(expected) & np.isfinite(actual)
    if not known.any():
        return None
    error = np.abs(actual - expected)[known].max()
    # Whatever is near zero would fit a factor near zero, if it were held to the error alone.
    misfit = _FIT * min(error, np.abs(actual[known]).max())

    def fits(candidate: Array) -> bool:
        both = np.isfinite(candidate) & np.isfinite(actual)
        enough = 2 * both.sum() >= known.sum() and np.any(candidate[both])
        return bool(enough and np.abs(actual - candidate)[both].max() <= misfit)

    if not np.any(actual):
        return "the gradient is all zeros"
    if fits(-expected):
        return "the sign is flipped"
    # Only elements that are wrong, and large enough for the fit to see, are evidence of a factor.
    if (np.abs(actual - expected) > np.maximum(allowed, _FIT * error)).sum() >= _LEAST_ELEMENTS:
        unit = expected[known] / np.abs(expected[known]).max()
        factor = float(unit @ actual[known] / (unit @ expected[known]))
        if fits(factor * expected):
            return _describe_factor(factor, expected.shape)
    if expected.size > _LEAST_ELEMENTS:
        return next((text for text, candidate in _rearrangements(expected) if fits(candidate)), None)
    return None


def _describe_factor(factor: float, shape: tuple[int, ...]) -> str:
    if abs(factor - 1) < 1e-3:
        return f"every element is off by a constant factor of 1 {'+-'[factor < 1]} {abs(factor - 1):.2g}"
    text = f"every element is off by a constant factor of {factor:.5g}"
    count = round(1 / factor) if factor > 0 else 0
    if 1 < count <= _LONGEST_MEAN and abs(count * factor - 1) < 1e-4:
        return f"{text} = 1/{count}, as if a sum were a mean"
    return text


def _rearrangements(expected: Array) -> Iterator[tuple[str, Array]]:
    for first, second in combinations(range(expected.ndim), 2):
        swapped = expected.swapaxes(first, second).reshape(expected.shape)
        yield f"the gradient is transposed (axes {first} and {second})", swapped
    for axis, length in enumerate(expected.shape):
        if length > 1:
            yield f"the gradient is reversed along axis {axis}", np.flip(expected, axis)
        for distance in range(1, min(_LONGEST_SHIFT, length - 2) + 1):
            for shift in (distance, -distance):
                # What enters at the edge is unknown.
                moved = np.roll(expected, shift, axis)
                moved.swapaxes(0, axis)[slice(shift) if shift > 0 else slice(shift, None)] = np.nan
                yield f"the gradient is shifted by {shift} along axis {axis}", moved


def is_partial_sum(terms: Array, claimed: float, allowed: float) -> bool:
    """Whether a claimed slope is just one of the several terms that should add up to it."""
    terms = terms[np.abs(terms) > allowed]
    return len(terms) > 1 and bool((np.abs(terms - claimed) <= allowed).any())


def describe_shape(expected: tuple[int, ...], actual: tuple[int, ...]) -> str | None:
    """Describe how a gradient came by a wrong shape."""
    if len(actual) >= len(expected) and all(
        want in (1, got) for want, got in zip(expected[::-1], actual[::-1], strict=False)
    ):
        return "a sum over the broadcast axes is missing"
    return "the gradient is transposed" if sorted(actual) == sorted(expected) else None
