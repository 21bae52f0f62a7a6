"""The two classification losses."""

from gradcheck.errors import InputError
from gradcheck.graph import INT64
from gradcheck.rules import Builder, Gradients, Op, Value, rule
from gradcheck.rules.positions import scattered
from gradcheck.rules.precision import widened

REDUCTIONS = ("none", "sum", "mean")


class _Samples:
    """How the loss weighs its samples. Each tensor has the scores' shape with one class in place of all."""

    def __init__(self, b: Builder, op: Op) -> None:
        self._b, self._table, self._ignored = b, op.input(2), None
        self._reduction = op.attr("reduction")
        if self._reduction not in REDUCTIONS:
            raise InputError(f"the reduction is {self._reduction!r}, not one of {', '.join(REDUCTIONS)}")
        self.labels = b.Unsqueeze(b.cast(op.inputs[1], INT64), [1])
        if (index := op.attr("ignore_index")) is not None:
            self._ignored = b.Equal(self.labels, index)
            self.labels = self._kept(self.labels)
        g = b.Unsqueeze(op.cotangent, [1]) if self._reduction == "none" else op.cotangent
        ones = b.full(b.shape(self.labels), 1, g)
        self._weights = self._kept(ones if self._table is None else b.Gather(self._table, self.labels))
        self._share = g / b.sum(self._weights) if self._reduction == "mean" else g
        # The cotangent of each sample's unweighted loss.
        self.cotangent = self._kept(self._share * self._weights)

    def _kept(self, x: Value) -> Value:
        return x if self._ignored is None else self._b.Where(self._ignored, 0, x)

    def weight_gradient(self, log_probabilities: Value) -> Value | None:
        """The gradient for the class weights, if there are any."""
        b = self._b
        if self._table is None:
            return None
        losses = self._kept(-b.GatherElements(log_probabilities, self.labels, axis=1))
        if self._reduction == "mean":
            losses -= b.sum(losses * self._weights) / b.sum(self._weights)
        labels, terms = (b.Reshape(x, [-1]) for x in (self.labels, self._kept(self._share * losses)))
        return scattered(b, terms, labels, [b.dim(self._table, 0)])


@rule("NegativeLogLikelihoodLoss")
@widened
def negative_log_likelihood(b: Builder, op: Op) -> Gradients:
    """dInput = -dLoss w at each sample's target and 0 elsewhere, where w is the target's weight.

    dWeight adds up dLoss times the unweighted losses of a class. A mean divides both by sum(w), and first
    takes the mean loss off each of those losses. Ignored samples add nothing, even if all are ignored.
    """
    x, samples = op.inputs[0], _Samples(b, op)
    dx = b.ScatterElements(b.zeros_like(x), samples.labels, -samples.cotangent, axis=1)
    return dx, None, samples.weight_gradient(x)


@rule("SoftmaxCrossEntropyLoss")
@widened
def softmax_cross_entropy(b: Builder, op: Op) -> Gradients:
    """With P = Softmax(scores): dScores = dLoss w (P - onehot(labels)) + dLogProb - P sum(dLogProb).

    Weights, the mean and ignored samples are as in NegativeLogLikelihoodLoss. At the label, P - 1 is taken as
    minus the sum of the other classes, which stays accurate for a confident prediction.
    """
    x = op.inputs[0]
    p = b.Softmax(x, axis=1)
    dx = d_weights = None
    if op.cotangent_of(0) is not None:
        samples = _Samples(b, op)
        others = b.ScatterElements(p, samples.labels, b.full(b.shape(samples.labels), 0, p), axis=1)
        errors = b.ScatterElements(others, samples.labels, -b.sum(others, [1], keepdims=True), axis=1)
        dx, d_weights = samples.cotangent * errors, samples.weight_gradient(b.LogSoftmax(x, axis=1))
    if (g := op.cotangent_of(1)) is not None:
        through_log = g - p * b.sum(g, [1], keepdims=True)
        dx = through_log if dx is None else dx + through_log
    return dx, None, d_weights
