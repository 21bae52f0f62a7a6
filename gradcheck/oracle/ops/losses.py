"""The two losses."""

from typing import Any

import numpy as np

from gradcheck.oracle import special
from gradcheck.oracle.registry import kernel
from gradcheck.oracle.values import Array, reshaped


@kernel("NegativeLogLikelihoodLoss", fixed=(1,))
def negative_log_likelihood(
    x: Array, target: Array, weight: Array | None = None, *, ignore_index: int | None = None, reduction: str
) -> Array:
    counted = np.ones(target.shape, bool) if ignore_index is None else target != ignore_index
    classes = np.where(counted, target, 0)
    if target.shape != (x.shape[1], *x.shape[3:]):
        raise ValueError(f"targets of shape {target.shape} do not fit an input of shape {x.shape[1:]}")
    if ((classes < 0) | (classes >= x.shape[2])).any():
        raise ValueError(f"a target is not one of the {x.shape[2]} classes")
    weights = np.where(counted, np.ones((1, *target.shape)) if weight is None else weight[:, classes], 0)
    loss = np.where(counted, -np.take_along_axis(x, classes[None, :, None], 2)[:, :, 0] * weights, 0)
    if reduction == "none":
        return loss
    total, weight_total = (reshaped(array, target.size).sum(1) for array in (loss, weights))
    return {"sum": total, "mean": total / weight_total}[reduction]


@kernel("SoftmaxCrossEntropyLoss", fixed=(1,))
def softmax_cross_entropy(
    scores: Array, labels: Array, weights: Array | None = None, **attributes: Any
) -> tuple[Array, Array]:
    log_prob = special.log_softmax(scores, 2)
    return negative_log_likelihood(log_prob, labels, weights, **attributes), log_prob
