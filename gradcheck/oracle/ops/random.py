"""Random operators. Each node draws the same numbers at every call, from its seed or else from its name."""

import zlib
from typing import Any

import numpy as np

from gradcheck.oracle import special
from gradcheck.oracle.compiler import NodeInfo
from gradcheck.oracle.registry import Choose, kernel
from gradcheck.oracle.values import Array, Ints, reshaped, scalar, within_limit

_DRAWN: dict[str, Any] = {"raw": True, "discrete": True, "random": True, "shown_by": 0}


def _generator(seed: float | None, node: NodeInfo) -> np.random.RandomState:
    """The legacy generator, because its stream is frozen, and ONNX's stored Dropout masks come from it."""
    start = zlib.crc32(node.name.encode()) if seed is None else int(seed)
    return np.random.RandomState((start + node.compiler.draw) % 2**32)


def _drops(x: Array, ratio: Array | float | None = None, training_mode: Array | None = None) -> bool:
    return training_mode is not None and bool(training_mode) and (ratio is None or bool(ratio))


@kernel("Dropout", fixed=(2,), unjittered=(1,), random=_drops, shown_by=1)
def dropout(
    x: Array,
    ratio: Array | float | None = None,
    training_mode: Array | None = None,
    *,
    seed: int | None = None,
    node: NodeInfo,
    choose: Choose,
) -> tuple[Array, Array]:
    """The branch is the mask. Training mode came with opset 12, and before opset 10 the mask is a float."""
    if training_mode is None or not scalar(training_mode):
        return x, np.broadcast_to(np.ones((), bool if node.version >= 10 else x.dtype), (1, *x.shape[1:]))
    rate = reshaped(np.atleast_1d(0.5 if ratio is None else ratio).astype(float), *[1] * (x.ndim - 1))
    mask = choose(_generator(seed, node).random_sample((1, *x.shape[1:])) >= rate)
    return (x * mask / (1 - rate)).astype(x.dtype, copy=False), mask


@kernel("RandomNormal", "RandomUniform", **_DRAWN)
@kernel("RandomNormalLike", "RandomUniformLike", does="fill", **_DRAWN)
def random_tensor(
    like: Array | None = None,
    *,
    dtype: int | None = None,
    high: float = 1.0,
    low: float = 0.0,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
    shape: Ints = (),
    node: NodeInfo,
    choose: Choose,
) -> Array:
    rng, size = _generator(seed, node), _shape(like, shape)
    draws = rng.normal(mean, scale, size) if "Normal" in node.proto.op_type else rng.uniform(low, high, size)
    return _typed(choose(draws), like, dtype, node)


def _shape(like: Array | None, shape: Ints) -> list[int]:
    return [1, *within_limit(shape if like is None else like.shape[1:])]


def _typed(draws: Array, like: Array | None, dtype: int | None, node: NodeInfo) -> Array:
    return draws.astype(node.dtype(dtype) if dtype else like.dtype if like is not None else draws.dtype)


@kernel("Bernoulli", **_DRAWN)
def bernoulli(
    p: Array, *, dtype: int | None = None, seed: float | None = None, node: NodeInfo, choose: Choose
) -> Array:
    return _typed(choose(_generator(seed, node).random_sample(_shape(p, ())) < p), p, dtype, node)


@kernel("Multinomial", discrete=True, random=True, shown_by=0)
def multinomial(
    logits: Array, *, dtype: int, sample_size: int, seed: float | None = None, node: NodeInfo, choose: Choose
) -> Array:
    draws = _generator(seed, node).random_sample(within_limit([logits.shape[1], sample_size, 1]))
    bounds = special.softmax(logits, 2).cumsum(2)[:, :, None, :-1]
    return choose((draws >= bounds).sum(-1)).astype(node.dtype(dtype))
