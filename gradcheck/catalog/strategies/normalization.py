"""Normalisations."""

from gradcheck.catalog.strategies.draft import Draft, recipe

_EPSILONS = (0.25, 1e-3)


def image_shape(d: Draft, least_rank: int = 1) -> list[int]:
    """A batch, channels, and up to two more axes."""
    return [d.integer(1, 2), d.integer(1, 3), *(d.integer(1, 3) for _ in range(d.integer(least_rank, 2)))]


@recipe("BatchNormalization")
def batch_normalization(d: Draft) -> None:
    shape = image_shape(d, 0)
    spatial = d.maybe(0) if d.has("spatial") else None
    training = d.maybe(1) if d.has("training_mode") else None
    each = shape[1:] if spatial == 0 else shape[1:2]
    inputs = [d.floats(shape), *(d.floats(each) for _ in range(3)), d.floats(each, "positive")]
    settings = {"epsilon": d.maybe(*_EPSILONS), "momentum": d.maybe(0.25, 1.0, 0.0)}
    outputs = d.multi(
        d.op, [True] * (3 if training else 1), *inputs, spatial=spatial, training_mode=training, **settings
    )
    d.outputs = outputs if d.flag() else outputs[:1]


@recipe("InstanceNormalization", "GroupNormalization")
def instance_normalization(d: Draft) -> None:
    shape, groups = image_shape(d), d.integer(1, 2)
    shape[1] *= groups if d.has("num_groups") else 1
    inputs = d.floats(shape), d.floats(shape[1:2]), d.floats(shape[1:2])
    d.node(*inputs, num_groups=groups, epsilon=d.maybe(*_EPSILONS), stash_type=_stash_type(d))


def _stash_type(d: Draft) -> int | None:
    """By default the statistics are float32 even in a float64 model."""
    return 11 if d.dtype == "float64" else None


@recipe("LayerNormalization", "RMSNormalization")
def layer_normalization(d: Draft) -> None:
    shape = d.shape(1)
    axis = d.maybe(d.axis(len(shape)))
    first = (-1 if axis is None else axis) % len(shape)
    shape[first:] = normalized = [size or 1 for size in shape[first:]]
    inputs = [d.floats(shape), d.floats(d.broadcastable(shape) if d.rarely() else normalized)]
    if d.op == "RMSNormalization":
        d.node(*inputs, axis=axis, epsilon=d.maybe(*_EPSILONS), stash_type=_stash_type(d))
        return
    inputs.append(d.optional(d.broadcastable(shape) if d.rarely() else normalized))
    statistics = [d.rarely(), d.rarely()]
    stash_type = None if any(statistics) else _stash_type(d)  # As outputs they cannot be float64.
    d.multi(d.op, [True, *statistics], *inputs, axis=axis, epsilon=d.maybe(*_EPSILONS), stash_type=stash_type)


@recipe("LpNormalization")
def lp_normalization(d: Draft) -> None:
    shape = d.shape(1)
    d.node(d.floats(shape, "nonzero"), axis=d.maybe(d.axis(len(shape))), p=d.maybe(1, 2))


@recipe("MeanVarianceNormalization")
def mean_variance_normalization(d: Draft) -> None:
    shape = d.shape(1, 4, empty=False)
    axes = None if len(shape) == 4 and d.flag() else d.axes(len(shape))
    shape[axes[0] if axes else 0] += 1  # Without two values there is no variance to divide by.
    d.node(d.floats(shape, ties=False), axes=axes, epsilon=d.maybe(*_EPSILONS))


@recipe("LRN")
def lrn(d: Draft) -> None:
    x = d.floats([d.integer(1, 2), d.integer(1, 5), *(d.integer(1, 2) for _ in range(d.pick(2, 2, 1, 3)))])
    d.node(
        x, size=d.pick(3, 1, 2, 4, 5), alpha=d.maybe(0.5, 2.0), beta=d.maybe(0.5, 1.0), bias=d.maybe(2.0, 0.5)
    )
