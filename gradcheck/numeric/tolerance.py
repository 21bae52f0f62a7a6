"""Every error that a right answer is allowed, each as one term with its derivation.

Gradients, ties, outputs, optimizer updates and exported tests add up these terms and no others.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from gradcheck.numeric.function import Array, typical
from gradcheck.numeric.precision import FLOAT32, FLOAT64, Precision
from gradcheck.numeric.probes import Direction, Probes
from gradcheck.numeric.projection import LARGEST_COTANGENT, Projection, root_sum_square
from gradcheck.numeric.slopes import Slopes

Magnitudes = Array | float

# A right answer may show this many times the largest shift that jitter caused, or the dtype's slack if
# that is less. Rounding errs by a fifth of an eps on average, so this is forty standard deviations.
_SENSITIVITY_MARGIN = 8
# Terms that cancel have each been through a few operations.
ROUNDINGS = 4
# A slope under this many error bounds cannot be told from zero.
_ZERO = 10
# An activation's slope times its cotangent stays under this. A steeper function, like exp, has no body.
_STEEPEST_BODY = 4
# Rounding noise matches a given small slope this closely once in 4,000 times.
_SHARP = 2.5e-4
# What is left when floats cancel is zero, or a multiple of the last place of the smallest of them.
_LEAST_RESIDUE = 1e-3
# A slope that is sampled beside a tie errs by this much: there the slope of each branch has changed a little.
_HULL_ACCURACY = 1e-5
# An update is a dozen operations, each correctly rounded to half an eps. Where the terms of a sum cancel,
# the sensitivities carry that, so 16 eps leaves a margin of two or more.
_UPDATE_SLACK = 16
# A power keeps its absolute error in 1 - decay^T: 2 eps in a good library.
_POWER_ERROR = 2
# Flipped branches move a right float32 gradient of a deep network by up to 0.8 % of its norm. With that
# allowed, only gross faults can be ruled out.
_FLIPPED, _GROSS_FAULT = 0.01, 0.25
# Whatever their sizes, errors with random signs add up to more than this many times their root sum of squares
# less than once in a thousand times. That is Hoeffding's bound.
_SPREAD = 4
# Shares of the fault that a pass must rule out. An error under half cannot hide it, and an exported answer
# is rounded once more.
PASSING_SHARE, EXPORTED_SHARE = 0.5, 0.6


@dataclass(frozen=True)
class Scale:
    """The size of a gradient, as a slope along the probes that measure it."""

    usual: float
    """The median size. Backends may err at this scale where a slope is the remainder of a cancellation."""
    overall: float
    """The root mean square."""
    identity: float = 1.0
    """The slope of the identity along these probes."""

    @classmethod
    def of(cls, sizes: Array) -> "Scale":
        """The scale of a gradient with elements of these sizes."""
        finite = np.isfinite(sizes)
        sizes = sizes if finite.all() else sizes[finite]
        return cls(typical(sizes), float(root_sum_square(sizes)) / max(1, sizes.size) ** 0.5)

    @classmethod
    def measured(cls, slopes: Slopes) -> "Scale":
        """The scale of a gradient with these slopes."""
        return cls.of(np.where(vanishes(slopes), 0.0, slopes.scale))

    @property
    def reference(self) -> float:
        """The size next to which a fault is small or large.

        A few huge elements do not excuse the rest, and a gradient that is zero is held against the identity.
        """
        return max(self.usual, min(self.overall, self.identity)) or self.identity


@dataclass(frozen=True)
class Accepted:
    """The error that a caller accepts in each partial derivative, on top of ours."""

    rtol: float = 0.0
    atol: float = 0.0
    outputs: int = 1
    """`atol` covers the derivatives of at least so many outputs, though they may not move."""

    def __bool__(self) -> bool:
        return bool(self.rtol or self.atol)

    def along(self, probes: Probes, slopes: Slopes, bin_size: int) -> Array:
        """What such errors leave in a sum of many of them, whose signs the cotangents make random."""
        moved = np.sqrt(np.maximum(slopes.terms / bin_size, 1))
        covered = np.maximum(moved, self.outputs**0.5)
        relative = np.fmax(slopes.magnitude, np.minimum(moved, _SPREAD) * slopes.scale)
        absolute = LARGEST_COTANGENT * covered * np.minimum(covered, _SPREAD) * probes.typical_weight
        return np.nan_to_num(self.rtol * relative + self.atol * absolute, posinf=0)

    def at_most(self, direction: Direction, gradients: Mapping[str, Array]) -> float:
        """What they leave along a direction if all have one sign."""
        errors = (self.atol + self.rtol * np.abs(gradients[part.name][part.indices]) for part in direction)
        return LARGEST_COTANGENT * float(
            sum(error @ np.abs(part.weights) for error, part in zip(errors, direction, strict=True))
        )


def vanishes(slopes: Slopes) -> Array:
    """Where not even the terms of a slope can be told from zero."""
    return slopes.scale <= _ZERO * slopes.bound


def rounding(size: Magnitudes, precision: Precision) -> Magnitudes:
    """What a kernel may add to terms of some size, underflow included."""
    return precision.slack * precision.eps * size + precision.smallest


def first_look(slopes: Slopes, precision: Precision) -> Array:
    """What a slope is allowed without further evidence: the oracle's bound plus a kernel's rounding."""
    return slopes.bound + rounding(slopes.scale, precision)


def passing_limit(slopes: Slopes, reference: Magnitudes, precision: Precision) -> Array:
    """However much rounding could explain, only an error under this rules out the fault that a pass must."""
    return PASSING_SHARE * precision.resolution * np.maximum(slopes.scale, reference)


def cancellation(slopes: Slopes, natural: Array, scale: Scale, precision: Precision) -> Array:
    """The rounding of a sum over many outputs, and of terms that cancel inside a kernel.

    A small slope can be what a cancellation leaves, as in 1 - tanh². It then errs at the size of the slopes
    nearby, or the identity's, though never by more than the output itself rounds: `natural` is its size over
    that of the input. In the tail of a sigmoid, kernels are only as accurate as they are in its body.
    """
    cancelled = np.minimum(np.maximum(slopes.secant, scale.identity), np.maximum(natural, scale.usual))
    cancelled = np.where(slopes.secant > 0, cancelled, scale.usual or natural)
    body = slopes.secant <= _STEEPEST_BODY * scale.identity
    tail = np.where(body, slopes.secant, min(scale.overall, scale.identity))
    # A 16-bit kernel works in float32, and rounds to its own type only values that show in some slope.
    shown = np.minimum(
        cancelled, np.where(slopes.secant > 0, np.maximum(slopes.secant, scale.overall), np.inf)
    )
    inside = np.maximum(
        rounding(cancelled, min(precision, FLOAT32)), rounding(np.maximum(shown, tail), precision)
    )
    return np.asarray(inside + precision.eps * slopes.terms**0.5 * slopes.scale)


def conditioning(shift: Magnitudes, precision: Precision) -> Magnitudes:
    """The error that rounding explains, given how far one eps in every value moves the answer."""
    return min(_SENSITIVITY_MARGIN, precision.slack) * shift


def long_sum(terms: Magnitudes, size: Array, precision: Precision) -> Array:
    """The bias of adding terms of one sign in turn: half an eps of each partial sum, on average half of all.

    A 16-bit type gets float32's, since a sum that is kept in 16 bits stalls, which is a fault.
    """
    return min(precision.eps, FLOAT32.eps) * terms / 4 * size


def constant_outputs(size: Magnitudes, eps: float) -> Magnitudes:
    """An output such as x / |x| is constant because terms of the size of output / x cancel."""
    return ROUNDINGS * eps * size


def own_stairs(projection: Projection, precision: Precision = FLOAT64) -> Array:
    """How high the stairs may be that a function's own type leaves where terms of the size of 1 cancel.

    It may round to the `precision` of its caller's arguments, whatever it is given.
    """
    return ROUNDINGS * max(projection.function.eps, precision.eps) * np.maximum(projection.sizes, 1)


def beside_a_tie(width: float, precision: Precision) -> float:
    """The error of a range of valid slopes that was found by sampling."""
    return _HULL_ACCURACY * width + float(rounding(width, precision))


def is_sharp(slopes: Slopes, claimed: Array) -> Array:
    """Where a claim matches the slope too closely for chance, however small both are."""
    size = np.abs(slopes.value)
    is_near = np.abs(claimed - slopes.value) + slopes.bound < _SHARP * size
    return is_near & (slopes.width == 0) & (slopes.accepted < size)


def is_resolved(slopes: Slopes, claimed: Array, precision: Precision) -> Array:
    """Where a claim is so near its own slope that it cannot be off by the resolution."""
    return slopes.excess(claimed) + slopes.bound <= PASSING_SHARE * precision.resolution * slopes.magnitude


def is_mirrored(slopes: Slopes, claimed: Array) -> Array:
    """Where a claim is a sharp one with its sign flipped. The slope may have been measured anew."""
    return (np.abs(claimed + slopes.value) < 2 * _SHARP * np.abs(slopes.value)) & ~vanishes(slopes)


def is_zero(slopes: Slopes, precision: Precision) -> Array:
    """Where a measurement is zero, and not for want of sight, as beside a huge element."""
    sighted = slopes.bound <= np.maximum(slopes.scale, precision.resolution)
    return sighted & (slopes.magnitude <= first_look(slopes, precision))


def is_flushed(slopes: Slopes, claimed: Array, scale: Scale, precision: Precision) -> Array:
    """Where a claim and a slope are both lost in the rounding of larger slopes nearby, as in 1 - tanh²."""
    size = np.maximum(slopes.magnitude + slopes.bound, np.abs(claimed))
    # 16-bit kernels cancel in float32.
    return size <= rounding(
        np.minimum(slopes.secant, min(scale.overall, scale.identity)), min(precision, FLOAT32)
    )


def is_steady(slopes: Slopes, secants: Array) -> Array:
    """Where a slope holds over a long step to one side or the other, as none does in a saturating tail."""
    return (np.abs(secants - slopes.value[:, None]) < _GROSS_FAULT * np.abs(slopes.value[:, None])).any(
        axis=1
    )


def is_residue(claimed: Array, terms: Magnitudes, precision: Precision) -> Array:
    """Where a claim has the size of what rounding leaves when terms of some size cancel."""
    size = np.abs(claimed)
    return (size >= _LEAST_RESIDUE * precision.eps * terms) & (size <= rounding(terms, precision))


def is_noise(claimed: Array, scatter: Array, precision: Precision) -> Array:
    """Where a claim is no larger than its `scatter` among points within rounding, and small beside 1."""
    limit = PASSING_SHARE * precision.resolution
    return np.abs(claimed) <= np.minimum(conditioning(scatter.max(initial=0), precision), limit)


def unseen_cancellation(projection: Projection, noise: Array, allowed: float, precision: Precision) -> float:
    """Outputs that are far noisier than their last digit come of terms that cancel, as their slopes do.

    Those terms are so many times larger than the ones whose rounding is `allowed` already.
    """
    gain = root_sum_square(noise) / (projection.function.eps * root_sum_square(projection.sizes))
    return float(conditioning(np.nan_to_num(gain, posinf=0) * allowed / precision.slack, precision))


def output_rounding(expected: Array, terms: int, precision: Precision) -> Array:
    """What an output is allowed without further evidence, behind a sum of so many terms."""
    size = np.abs(expected)
    return np.asarray(
        rounding(size + typical(expected, lower=True), precision) + long_sum(terms, size, precision)
    )


def output_tail(nearby: Array, precision: Precision) -> Array:
    """Kernels such as 1 + erf are accurate at the size of their outputs nearer the origin."""
    return 2 * precision.eps * nearby


def update_rounding(size: Array, precision: Precision, decays: tuple[float, ...] = ()) -> Array:
    """The error of an optimizer's update in terms of some size, divided by 1 - d for each of `decays`."""
    return (_UPDATE_SLACK + sum(_POWER_ERROR / (1 - decay) for decay in decays)) * precision.eps * size


def storage(size: Array, precision: Precision) -> Array:
    """Storing an answer in its dtype moves it by half an eps, and so may the comparison."""
    return precision.eps * size


def with_flipped_branches(precision: Precision) -> Precision:
    """The precision of a deep network on a backend whose branches are not known."""
    return replace(precision, slack=max(precision.slack, _FLIPPED / precision.eps), resolution=_GROSS_FAULT)
