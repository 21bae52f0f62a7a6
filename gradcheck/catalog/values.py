"""The values of a case's tensors: literal, stored beside it, or drawn."""

import hashlib
import math
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from gradcheck.catalog.case import TensorSpec
from gradcheck.catalog.feeds import read_arrays
from gradcheck.errors import InputError

Array = NDArray[Any]
Intervals = Sequence[tuple[float, float]]

# Each domain keeps clear of its edges, where slopes are infinite, and of zero, where many vanish or jump.
# The signed ones are lopsided, because a mean of zero hides a missing mean term.
DOMAINS: dict[str, Intervals] = {
    "any": ((-1.5, -0.1), (0.1, 2.0)),
    "nonzero": ((-1.7, -0.5), (0.5, 2.0)),
    "positive": ((0.3, 2.5),),
    "negative": ((-2.5, -0.3),),
    "unit": ((-0.8, -0.05), (0.05, 0.9)),
    "probability": ((0.1, 0.9),),
    "above-one": ((1.2, 3.0),),
    "invertible": ((-0.9, -0.1), (0.1, 1.0)),
}


def numpy_type(name: str) -> np.dtype[Any]:
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


def float_info(name: str) -> Any:
    return ml_dtypes.finfo(numpy_type(name))  # type: ignore[no-untyped-call, unused-ignore]


def derive_seed(*parts: object) -> int:
    """A 63-bit seed that is the same on every machine and in every process."""
    digest = hashlib.sha256("\0".join(map(str, parts)).encode()).digest()
    return int.from_bytes(digest[:8]) >> 1


def realize(name: str, tensor: TensorSpec, dtype: str, seed: int) -> Array:
    """The tensor's values, rounded to its type."""
    if tensor.is_drawn:
        values = _draw(tensor, np.random.default_rng(derive_seed(seed, name)))
    else:
        values = _load(name, tensor) if tensor.file else np.asarray(tensor.values)
        if tensor.shape is not None and values.shape != tensor.shape:
            if values.size not in (1, math.prod(tensor.shape)):
                raise InputError(f"{name} has {values.size} values, but the shape {list(tensor.shape)}")
            values = np.full(tensor.shape, values.flat[0]) if values.size == 1 else values
            values = values.reshape(tensor.shape)
    with np.errstate(all="ignore"):
        return np.array(values).astype(numpy_type(tensor.type or dtype))


def _draw(tensor: TensorSpec, rng: np.random.Generator) -> Array:
    shape = tensor.shape or ()
    count = math.prod(shape)
    if tensor.type == "bool":
        return rng.permutation((np.arange(count) + rng.integers(2)) % 2).reshape(shape)
    if not tensor.is_float:
        assert tensor.range is not None
        return rng.integers(int(tensor.range[0]), int(tensor.range[1]), shape, endpoint=True)
    intervals = [tensor.range] if tensor.range else DOMAINS[tensor.domain or "any"]
    values = _spread(intervals, count, rng).reshape(shape)
    if tensor.domain == "invertible":
        # Entries below 1/n beside a diagonal of 1.5 make a matrix diagonally dominant.
        values = values / max(shape[-1], 1) + 1.5 * np.eye(shape[-1]) * np.sign(values)
    return values * tensor.scale


def _spread(intervals: Intervals, count: int, rng: np.random.Generator) -> Array:
    """One value from the middle of each of `count` cells, shuffled: distinct, and in every interval."""
    shares = np.full(len(intervals), count // len(intervals))
    shares[rng.integers(len(intervals))] += count % len(intervals)
    parts = []
    for (low, high), share in zip(intervals, shares, strict=True):
        position = (np.arange(share) + rng.uniform(0.15, 0.85, share)) / max(share, 1)
        parts.append(low * (1 - position) + high * position)
    return rng.permutation(np.concatenate(parts))


def _load(name: str, tensor: TensorSpec) -> Array:
    assert tensor.file is not None
    arrays = read_arrays(tensor.file)
    if name not in arrays and "" not in arrays:
        raise InputError(f"{tensor.file} holds no array named {name!r}")
    return arrays[name if name in arrays else ""]
