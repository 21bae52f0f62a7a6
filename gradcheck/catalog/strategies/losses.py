"""The two classification losses."""

import math

from gradcheck.catalog.strategies.draft import Draft, recipe
from gradcheck.catalog.strategies.normalization import image_shape


@recipe("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
def loss(d: Draft) -> None:
    batch, classes, *rest = image_shape(d, 0)
    ignored = d.maybe(-1, classes, *range(1, classes))
    labels = [d.integer(0, classes - 1) for _ in range(math.prod([batch, *rest]))]
    if ignored is not None:  # The first sample counts, as the mean of none is not defined.
        labels = [0, *(ignored if d.rarely(3) else label for label in labels[1:])]
    x, target = d.floats([batch, classes, *rest]), d.data(labels, [batch, *rest], d.index_type())
    weights, wanted = d.optional([classes], "positive"), [True, d.has("log_prob") and d.flag()]
    d.multi(d.op, wanted, x, target, weights, ignore_index=ignored, reduction=d.maybe("none", "sum", "mean"))
