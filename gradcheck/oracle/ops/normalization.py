"""Normalisations. Every stage is computed in float64, whatever `stash_type` says."""

import math
from functools import partial

import numpy as np

from gradcheck.oracle.compiler import NodeInfo
from gradcheck.oracle.ops.reductions import p_norm
from gradcheck.oracle.ops.shape import agree, pad
from gradcheck.oracle.registry import Choose, Inexact, kernel
from gradcheck.oracle.values import Array, Ints, axis_of, onto, per_channel, reshaped

# What MeanVarianceNormalization's function body adds to the deviation, before it became an attribute.
_MVN_EPSILON = float(np.float32(1e-9))
# Further out, a step in proportion to an element would span many waves, and take them for noise.
_LAST_WAVE = 1e3


def _mean(x: Array, axes: tuple[int, ...]) -> Array:
    return x.sum(axes, keepdims=True) / math.prod(x.shape[axis] for axis in axes)


def _moments(x: Array, axes: tuple[int, ...], inexact: Inexact) -> tuple[Array, Array, Array]:
    """The mean, the population variance, and `x` less its mean.

    Backends may scale the two before they subtract, so not even a lone element has to cancel exactly.
    """
    mean = inexact(_mean(x, axes))
    centred = x - mean
    return mean, _mean(centred * centred, axes), centred


def _lone_mean(inexact: Inexact, mean: Array) -> Array:
    """A lone element is its own mean in any type, so `X - Mean` as ONNX spells it out is exactly zero.

    A backend that scales first is allowed the rounding of a value of 1, however large the element, and
    that of the two slopes of 1 which cancel. Between them, a sine and a cosine have both at any point.
    """
    phase = np.clip(mean, -_LAST_WAVE, _LAST_WAVE)
    waves = np.stack([np.sin(phase), np.cos(phase)], -1)
    return mean + (inexact(waves) - waves).sum(-1)


def _standardized(x: Array, first_axis: int, epsilon: float, inexact: Inexact) -> Array:
    _, variance, centred = _moments(x, tuple(range(first_axis, x.ndim)), inexact)
    return centred / np.sqrt(variance + epsilon)


def _affine(x: Array, scale: Array, bias: Array) -> Array:
    return x * onto(per_channel(scale, x.ndim), x) + onto(per_channel(bias, x.ndim), x)


@kernel("BatchNormalization", computes_in=4)
def batch_normalization(
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    epsilon: float,
    momentum: float,
    spatial: int = 1,
    training_mode: int | None = None,
    node: NodeInfo,
    inexact: Inexact,
) -> tuple[Array, ...]:
    """Before opset 14, a node is in training mode if it has more than one output."""
    shape, x = x.shape[1:], x[..., None] if x.ndim == 2 else x
    agree("the channels", *(parameter.shape[1] for parameter in (scale, bias, mean, variance)), x.shape[2])
    statistics: tuple[Array, ...] = ()
    if any(node.proto.output[1:]) if training_mode is None else training_mode:
        own_mean, own_variance, centred = _moments(x, (1, *range(3, x.ndim)) if spatial else (1,), inexact)
        own_mean, own_variance = (
            reshaped(statistic, *mean.shape[1:]) for statistic in (own_mean, own_variance)
        )
        running = (
            old * momentum + new * (1 - momentum) for old, new in ((mean, own_mean), (variance, own_variance))
        )
        statistics, variance = (*running, own_mean, own_variance), own_variance
    else:
        centred = x - onto(per_channel(mean, x.ndim), x)
    return reshaped(_affine(centred, scale / np.sqrt(variance + epsilon), bias), *shape), *statistics


@kernel("InstanceNormalization")
def instance_normalization(x: Array, scale: Array, bias: Array, *, epsilon: float, inexact: Inexact) -> Array:
    if x.ndim < 4:
        raise ValueError(f"its input has rank {x.ndim - 1}, and needs a batch, channels and a spatial axis")
    agree("the channels", x.shape[2:3], scale.shape[1:], bias.shape[1:])
    return _affine(_standardized(x, 3, epsilon, inexact), scale, bias)


@kernel("GroupNormalization")
def group_normalization(
    x: Array,
    scale: Array,
    bias: Array,
    *,
    epsilon: float,
    num_groups: int,
    stash_type: int = 1,
    node: NodeInfo,
    inexact: Inexact,
) -> Array:
    """Scale and bias are per group in opset 18, and per channel from opset 21."""
    groups = reshaped(x, x.shape[1], num_groups, x.shape[2] // num_groups, math.prod(x.shape[3:]))
    y = _standardized(groups, 3, epsilon, inexact)
    return reshaped(_affine(y if node.version < 21 else y.reshape(x.shape), scale, bias), *x.shape[1:])


@kernel("LayerNormalization")
def layer_normalization(
    x: Array,
    scale: Array,
    bias: Array | None = None,
    *,
    axis: int,
    epsilon: float,
    stash_type: int,
    node: NodeInfo,
    inexact: Inexact,
) -> tuple[Array, Array, Array]:
    first = axis_of(x, axis)
    rounded = partial(_lone_mean, inexact) if math.prod(x.shape[first:]) == 1 else inexact
    mean, variance, centred = _moments(x, tuple(range(first, x.ndim)), rounded)
    inverse = 1 / np.sqrt(variance + epsilon)
    y = centred * inverse * onto(scale, x)
    stash = node.dtype(stash_type)
    return y if bias is None else y + onto(bias, x), mean.astype(stash), inverse.astype(stash)


@kernel("RMSNormalization")
def rms_normalization(x: Array, scale: Array, *, axis: int, epsilon: float, stash_type: int) -> Array:
    return x / np.sqrt(_mean(x * x, tuple(range(axis_of(x, axis), x.ndim))) + epsilon) * onto(scale, x)


@kernel("MeanVarianceNormalization")
def mean_variance_normalization(
    x: Array, *, axes: Ints, epsilon: float = _MVN_EPSILON, inexact: Inexact
) -> Array:
    _, variance, centred = _moments(
        x, tuple([axis_of(x, axis) for axis in axes] or range(1, x.ndim)), inexact
    )
    return centred / (np.sqrt(variance) + epsilon)


@kernel("LpNormalization")
def lp_normalization(x: Array, *, axis: int, p: int, choose: Choose) -> Array:
    norm = p_norm(x, p, axis_of(x, axis), choose)
    return np.where(norm == 0, 0, x / norm)


@kernel("LRN")
def local_response_normalization(x: Array, *, alpha: float, beta: float, bias: float, size: int) -> Array:
    squares = pad(x * x, [(size - 1) // 2, size // 2], None, [1], mode="constant")
    total = sum(squares[:, :, i : i + x.shape[2]] for i in range(size))
    return x / (bias + alpha / size * total) ** beta
