"""Normalisations. Statistics are recomputed from the input, so the gradients can be differentiated again."""

from collections.abc import Sequence
from functools import reduce
from typing import TypeAlias

import numpy as np

from gradcheck.errors import InputError
from gradcheck.rules import Builder, Gradients, Op, Size, Value, rule
from gradcheck.rules.cost import is_large
from gradcheck.rules.precision import widened

# MeanVarianceNormalization's epsilon before it became an attribute: a float32 constant in the function body.
MVN_EPSILON = float(np.float32(1e-9))

# Axes to reduce. They are a tensor only where they depend on a rank that is unknown.
Axes: TypeAlias = Sequence[int] | Value


class _Standardized:
    """`normal = (x - mean) * inverse` with `inverse = 1 / sqrt(variance + epsilon)`, and the way back."""

    def __init__(self, b: Builder, x: Value, axes: Axes, epsilon: float) -> None:
        self._b, self._axes = b, axes
        self._count = _count(b, x, axes)
        self._centred = x - self._total(x) / self._count
        self.inverse = b.Reciprocal(b.Sqrt(self._total(self._centred**2) / self._count + epsilon))
        self.normal = self._centred * self.inverse

    def _total(self, x: Value) -> Value:
        return self._b.sum(x, self._axes, keepdims=True)

    def back(self, g: Value, gain: Value | float = 1) -> tuple[Value, Value, Value]:
        """The gradients of `normal * gain + shift` for x, gain and shift, given one gain for each mean."""
        d_gain, d_shift = self._total(g * self.normal), self._total(g)
        projected = g - d_shift / self._count - self.normal * (d_gain / self._count)
        return projected * (self.inverse * gain), d_gain, d_shift

    def back_by_rows(self, g: Value, scale: Value) -> tuple[Value, Value]:
        """The gradients for x and for a scale along its last axis, in fewer passes over them."""
        b, scaled = self._b, g * scale
        products = b.Flatten(g * self._centred, axis=g.rank - 1)
        along = b.reshape_like(b.Gemm(b.Unsqueeze(scale, [0]), products, transB=1), self.inverse) * (
            self.inverse**2 / self._count
        )
        dx = (scaled - self._total(scaled) / self._count - self._centred * along) * self.inverse
        return dx, b.reshape(self.inverse, [b.size(self.inverse)]) @ products

    def through_mean(self, g: Value) -> Value:
        """What a cotangent of the mean adds to x's gradient, before broadcasting."""
        return g / self._count

    def through_variance(self, g: Value) -> Value:
        """What a cotangent of the variance adds to x's gradient."""
        return self._centred * (2 * g / self._count)


def _count(b: Builder, x: Value, axes: Axes) -> Value:
    """How many elements a reduction over `axes` joins, with the dtype of `x`."""
    if isinstance(axes, Value):
        return b.scalar(b.ReduceProd(b.Gather(b.shape(x), axes)), x)
    return b.scalar(b.product(b.dim(x, axis) for axis in axes), x)


def axes_from(b: Builder, x: Value, first: int) -> Axes:
    """The axes from `first` to the last."""
    if first < 0:
        return range(first, 0)
    if x.shape is None:
        return b.Range(b.constant(first), b.Size(b.shape(x)), b.constant(1))
    return range(first, x.rank)


def _by_channel(b: Builder, op: Op, *channels: Size) -> tuple[Value, Value]:
    """The input and the cotangent as (batch, *channels, positions), whatever their rank."""
    x = op.inputs[0]
    positions = b.ReduceProd(b.shape(x, 2)) if x.shape is None else b.product(b.dims(x)[2:])
    shape = [b.dim(x, 0), *channels, positions]
    return b.hint(b.reshape(x, shape), shape), b.hint(b.reshape(op.cotangent, shape), shape)


@rule("BatchNormalization")
@widened
def batch_normalization(b: Builder, op: Op) -> Gradients:
    """With r = 1 / sqrt(var + epsilon) and N = (X - mean) r: dScale = sum(dY N), dB = sum(dY), per channel.

    In inference dX = dY scale r, dMean = -dB scale r and dVar = -dScale scale r^2 / 2. In training the
    statistics are the batch's, so dX = scale r (dY - mean(dY) - N mean(dY N)). The cotangent of a running
    statistic goes to its input times momentum, and through the batch's statistic times 1 - momentum.
    """
    channels = b.dim(op.inputs[1], 0)
    x, g = _by_channel(b, op, channels)
    scale, _, mean, variance = (b.reshape(vector, [channels, 1]) for vector in op.inputs[1:])
    d_mean = d_variance = None
    if op.attr("training_mode"):
        batch, momentum = _Standardized(b, x, [0, 2], op.attr("epsilon")), op.attr("momentum")
        dx, d_scale, d_bias = batch.back(g, scale)
        if (running := op.cotangent_of(1)) is not None:
            dx += batch.through_mean(b.Unsqueeze(running, [1]) * (1 - momentum))
            d_mean = running * momentum
        if (running := op.cotangent_of(2)) is not None:
            dx += batch.through_variance(b.Unsqueeze(running, [1]) * (1 - momentum))
            d_variance = running * momentum
    else:
        inverse = b.Reciprocal(b.Sqrt(variance + op.attr("epsilon")))
        gain = scale * inverse
        dx = g * gain
        d_scale = b.sum(g * (x - mean), [0, 2], keepdims=True) * inverse
        d_bias = b.sum(g, [0, 2], keepdims=True)
        d_mean, d_variance = -d_bias * gain, d_scale * gain * inverse * -0.5
    gradients = (dx, d_scale, d_bias, d_mean, d_variance)
    return [None if d is None else b.reshape_like(d, v) for d, v in zip(gradients, op.inputs, strict=True)]


@rule("InstanceNormalization")
@widened
def instance_normalization(b: Builder, op: Op) -> Gradients:
    """dX = scale r (dY - mean(dY) - N mean(dY N)), dScale = sum(dY N) and dB = sum(dY).

    Here r = 1 / sqrt(var + epsilon) and N = (X - mean) r. The means run over one channel of one instance.
    """
    source, scale, _ = op.inputs
    x, g = _by_channel(b, op, b.dim(source, 1))
    dx, d_scale, d_bias = _Standardized(b, x, [2], op.attr("epsilon")).back(g, b.Unsqueeze(scale, [1]))
    return b.reshape_like(dx, source), b.sum(d_scale, [0, 2]), b.sum(d_bias, [0, 2])


@rule("GroupNormalization")
@widened
def group_normalization(b: Builder, op: Op) -> Gradients:
    """With G = dY scale: dX = r (G - mean(G) - N mean(G N)), dScale = sum(dY N) and dBias = sum(dY).

    Here r = 1 / sqrt(var + epsilon) and N = (X - mean) r. The means run over one group of one instance.
    """
    source, scale, bias = op.inputs
    groups = op.attr("num_groups")
    x, g = _by_channel(b, op, groups, b.dim(source, 1) // groups)
    gain = b.reshape(scale, [groups, b.dim(scale, 0) // groups, 1])  # Version 18 has one scale to a group.
    group = _Standardized(b, x, [2, 3], op.attr("epsilon"))
    return (
        b.reshape_like(group.back(g * gain)[0], source),
        b.reshape_like(b.collapse_sum_like(g * group.normal, gain), scale),
        b.reshape_like(b.collapse_sum_like(g, gain), bias),
    )


@rule("LayerNormalization")
@widened
def layer_normalization(b: Builder, op: Op) -> Gradients:
    """With G = dY Scale: dX = r (G - mean(G) - N mean(G N)) + (dMean - dInvStdDev r^2 N) / n.

    Here r = 1 / sqrt(var + epsilon), N = (X - mean) r, and the means run over n elements. dScale = dY N and
    dB = dY, each summed back over its broadcast axes.
    """
    x, scale, bias, g = op.inputs[0], op.inputs[1], op.input(2), op.cotangent
    layer = _Standardized(b, x, axes_from(b, x, op.attr("axis")), op.attr("epsilon"))
    if is_large(x) and op.attr("axis") in (-1, x.rank - 1) and x.shape and scale.static_shape == x.shape[-1:]:
        dx, d_scale = layer.back_by_rows(g, scale)
    else:
        dx, d_scale = layer.back(g * scale)[0], b.collapse_sum_like(b.hint(g * layer.normal, x.shape), scale)
    if (d_mean := op.cotangent_of(1)) is not None:
        dx += layer.through_mean(d_mean)
    if (d_inverse := op.cotangent_of(2)) is not None:
        dx += layer.through_variance(d_inverse * layer.inverse**2 * layer.inverse * -0.5)
    return dx, d_scale, None if bias is None else b.collapse_sum_like(g, bias)


@rule("RMSNormalization")
@widened
def rms_normalization(b: Builder, op: Op) -> Gradients:
    """With G = dY scale: dX = r (G - N mean(G N)), and dScale = dY N, summed back over its broadcast axes.

    Here r = 1 / sqrt(mean(X^2) + epsilon) and N = X r.
    """
    (x, scale), g = op.inputs, op.cotangent
    axes = axes_from(b, x, op.attr("axis"))
    count = _count(b, x, axes)
    root = b.Sqrt(b.sum(x**2, axes, keepdims=True) / count + op.attr("epsilon"))
    normal, scaled = x / root, g * scale
    dx = (scaled - normal * (b.sum(scaled * normal, axes, keepdims=True) / count)) / root
    return dx, b.collapse_sum_like(b.hint(g * normal, x.shape), scale)


@rule("MeanVarianceNormalization")
@widened
def mean_variance_normalization(b: Builder, op: Op) -> Gradients:
    """With D = X - mean and s = sqrt(var): dX = (dY - mean(dY) - D mean(dY Y) / s) / (s + epsilon).

    Where all the elements are equal, the last term has the limit zero.
    """
    x, g = op.inputs[0], op.cotangent
    axes = op.attr("axes") or axes_from(b, x, 0)
    count = _count(b, x, axes)

    def mean(value: Value) -> Value:
        return b.sum(value, axes, keepdims=True) / count

    centred = x - mean(x)
    variance = mean(centred**2)
    flat = b.Equal(variance, 0)
    deviation = b.Sqrt(b.Where(flat, 1, variance))
    divisor = b.Where(flat, 0, deviation) + op.attr("epsilon", MVN_EPSILON)
    return (g - mean(g) - centred * (mean(g * centred) / divisor / deviation)) / divisor


@rule("LpNormalization")
@widened
def lp_normalization(b: Builder, op: Op) -> Gradients:
    """dX = (dY - U sum(dY Y)) / norm, where U is sign(X) for p = 1 and Y for p = 2.

    For p = 1 the sign of 0 is 0. A vector of zeros, where the output jumps, gets a zero gradient.
    """
    x, g, order = op.inputs[0], op.cotangent, op.attr("p")
    if order not in (1, 2):
        raise InputError(f"p is {order}, and only 1 and 2 are defined")
    axes = [op.attr("axis")]
    total = b.sum(abs(x) if order == 1 else x**2, axes, keepdims=True)
    vanishes = b.Equal(total, 0)
    total = b.Where(vanishes, 1, total)
    norm = total if order == 1 else b.Sqrt(total)
    y = x / norm
    direction = b.Sign(x) if order == 1 else y
    return b.Where(vanishes, 0, (g - direction * b.sum(g * y, axes, keepdims=True)) / norm)


@rule("LRN")
@widened
def local_response_normalization(b: Builder, op: Op) -> Gradients:
    """With D = bias + alpha / size W(X^2): dX = dY D^-beta - 2 beta alpha / size X W'(dY Y / D).

    W sums a window of channels, and W' sums the mirrored window, which differs for an even size.
    """
    x, size, beta = op.inputs[0], op.attr("size"), op.attr("beta")
    weight, channels = op.attr("alpha") / size, b.dim(x, 1)

    def window(value: Value, before: int) -> Value:
        padded = b.Pad(value, [before, size - 1 - before], axes=[1])
        shifted = (b.slice(padded, 1, start, channels + start) for start in range(size))
        return b.hint(reduce(Value.__add__, shifted), x.shape)

    base = window(x**2, (size - 1) // 2) * weight + op.attr("bias")
    direct = op.cotangent * base**-beta
    return direct - x * window(direct * x / base, size // 2) * (2 * beta * weight)
