"""The scalers, linear models and support vector machines of `ai.onnx.ml`.

Their parameters are attributes, so only the features have a gradient. Where the operators' text is silent,
as on the second score of a binary classifier, these follow onnxruntime.
"""

import math
from collections.abc import Sequence
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradcheck.errors import InputError
from gradcheck.graph.builder import GraphBuilder
from gradcheck.graph.definitions import registry
from gradcheck.graph.values import BOOL, FLOAT32, INT64, Type, Value
from gradcheck.protos import ML_DOMAIN

define = partial(registry.define, domain=ML_DOMAIN, widened=False)
Floats = Sequence[float]

# Runtimes take PROBIT from Winitzki's approximation of the inverse error function, which has this constant.
_WINITZKI = 0.147
# Below this u, so many terms of the series of -log(1 - u) / u are exact in float64.
_PROBIT_NEAR, _PROBIT_TERMS = 2.0**-5, 10
# A smaller score is zero under SOFTMAX_ZERO, and they keep pairwise probabilities this far from 0 and 1.
_TINY = 1e-7
# libsvm couples pairwise probabilities in at most so many sweeps, to an error of this over the classes.
_SWEEPS, _COUPLING_ERROR = 100, 0.005


def _floats(b: GraphBuilder, x: Value) -> Value:
    return b.widen(x) if x.is_float else b.cast(x, FLOAT32)


def _samples(b: GraphBuilder, x: Value) -> Value:
    """The features as a matrix of floats. A vector is one sample."""
    x = _floats(b, x)
    return x if x.shape is not None and x.rank == 2 else b.hint(b.Expand(x, [1, 1]), [None, b.dim(x, -1)])


@define("Scaler")
def scaler(b: GraphBuilder, x: Value, *, offset: Floats, scale: Floats) -> Value:
    """(X - offset) * scale."""
    x = _floats(b, x)
    return b.cast((x - b.constant(offset, x)) * b.constant(scale, x), FLOAT32)


@define("Normalizer")
def normalizer(b: GraphBuilder, x: Value, *, norm: str = "MAX") -> Value:
    """Each row over its largest element, its L1 norm or its L2 norm. Where that is 0, the row stays."""
    x = _floats(b, x)
    if norm not in ("MAX", "L1", "L2"):
        raise InputError(f"its norm is {norm!r}, not MAX, L1 or L2")
    divisor = b.op("ReduceMax" if norm == "MAX" else f"Reduce{norm}", x, [-1])
    return b.cast(x / b.Where(b.Equal(divisor, 0), 1, divisor), FLOAT32)


@define("Imputer")
def imputer(
    b: GraphBuilder,
    x: Value,
    *,
    imputed_value_floats: Floats = (),
    imputed_value_int64s: Sequence[int] = (),
    replaced_value_float: float = 0,
    replaced_value_int64: int = 0,
) -> Value:
    """X, with each missing value replaced by its feature's constant, or by the first if the counts differ."""
    values = imputed_value_floats or imputed_value_int64s
    fill = b.constant(values if len(values) > 1 else values[0], x)
    if len(values) > 1 and (features := b.dim(x, -1)) != len(values):
        fits = b.cast(b.Equal(b.ints([features]), len(values)), INT64)
        fill = b.Gather(fill, b.arange(features) * fits)
    registry.refuse(
        **{"a value for each feature beyond two axes": len(values) > 1 and len(x.shape or ()) > 2}
    )
    mark = replaced_value_float if x.is_float else replaced_value_int64
    missing = b.IsNaN(x) if math.isnan(mark) else b.Equal(x, mark)
    return b.hint(b.Where(missing, fill, x), x.shape)


@define("ArrayFeatureExtractor")
def array_feature_extractor(b: GraphBuilder, x: Value, indices: Value) -> Value:
    """Gather along the last axis. A vector gives one row."""
    return b.Gather(x if x.rank > 1 else b.Unsqueeze(x, [0]), b.reshape(indices, [b.size(indices)]), axis=-1)


def _probit(b: GraphBuilder, x: Value) -> Value:
    """sign(x) sqrt(2 (sqrt(m^2 + d) - m)), where d = -log(1 - x^2) / a and m = 2 / (pi a) - a d / 2.

    Near 0 the difference cancels and the root has no slope. There the difference is taken as
    d / (sqrt(m^2 + d) + m), and d as x^2 times a series, so that x comes out of the root.
    """

    def root_and_middle(d: Value) -> tuple[Value, Value]:
        middle = 2 / (math.pi * _WINITZKI) - d * (_WINITZKI / 2)
        return b.Sqrt(middle**2 + d), middle

    is_near = x * x < _PROBIT_NEAR
    near, far = b.Where(is_near, x, 0), b.Where(is_near, 0.5, x)
    square, series = near * near, b.constant(1 / (_PROBIT_TERMS * _WINITZKI), x)
    for term in range(_PROBIT_TERMS - 1, 0, -1):
        series = series * square + 1 / (term * _WINITZKI)
    root, middle = root_and_middle(series * square)
    inner = near * b.Sqrt(2 * series / (root + middle))
    root, middle = root_and_middle(b.Log((1 - far) * (1 + far)) / -_WINITZKI)
    outer = b.Sqrt(2 * (root - middle))
    return b.Where(is_near, inner, b.Where(far < 0, -outer, outer))


def _transformed(b: GraphBuilder, scores: Value, transform: str) -> Value:
    """The scores after a `post_transform`. Of a single score, onnxruntime takes only the probit."""
    if transform == "PROBIT":
        scores = _probit(b, 2 * scores - 1)
    elif transform not in ("NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO"):
        raise InputError(f"it has no post_transform {transform!r}")
    elif transform != "NONE" and b.dim(scores, 1) != 1:
        if transform == "SOFTMAX_ZERO":
            scores = b.Where(abs(scores) > _TINY, scores, -math.inf)
        scores = b.Sigmoid(scores) if transform == "LOGISTIC" else b.Softmax(scores)
    return b.cast(scores, FLOAT32)


def _of_both(b: GraphBuilder, other: Value, score: Value, transform: str) -> Value:
    """The scores of two classes from that of the second. Only LOGISTIC transforms them."""
    if transform == "PROBIT":
        raise InputError("its definition does not cover PROBIT of one score for two classes")
    pair = (b.Sigmoid(-score), b.Sigmoid(score)) if transform == "LOGISTIC" else (other, score)
    return b.cast(b.Concat(*pair, axis=1), FLOAT32)


def _affine(b: GraphBuilder, x: Value, coefficients: Floats, intercepts: Floats, count: int) -> Value:
    scores = x @ b.constant(np.reshape(coefficients, (count, -1)).T, x)
    return scores + b.constant(intercepts, x) if len(intercepts) == count else scores


def _labels(b: GraphBuilder, chosen: Value, numbers: Sequence[int], words: Sequence[str]) -> Value:
    return b.Gather(b.constant(np.array(words, object) if words else np.array(numbers, INT64)), chosen)


@define("LinearRegressor")
def linear_regressor(
    b: GraphBuilder,
    x: Value,
    *,
    coefficients: Floats,
    intercepts: Floats = (),
    targets: int = 1,
    post_transform: str = "NONE",
) -> Value:
    """X times the coefficients plus the intercepts, then the post-transform."""
    return _transformed(b, _affine(b, _samples(b, x), coefficients, intercepts, targets), post_transform)


@define("LinearClassifier")
def linear_classifier(
    b: GraphBuilder,
    x: Value,
    *,
    coefficients: Floats,
    intercepts: Floats = (),
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> list[Value]:
    """LinearRegressor's scores, and the label of the largest. Two classes may share one score."""
    classes = len(classlabels_strings or classlabels_ints)
    scores = _affine(b, _samples(b, x), coefficients, intercepts, len(intercepts) or classes)
    if b.dim(scores, 1) != 1:
        label = _labels(b, b.ArgMax(scores, axis=1, keepdims=0), classlabels_ints, classlabels_strings)
        return [label, _transformed(b, scores, post_transform)]
    if classes != 2:
        raise InputError("its definition does not cover a single score that is not for two classes")
    label = _labels(b, b.cast(b.Squeeze(scores, [1]) > 0, INT64), classlabels_ints, classlabels_strings)
    return [label, _of_both(b, 1 - scores, scores, post_transform)]


def _kernel(b: GraphBuilder, x: Value, vectors: NDArray[Any], kind: str, parameters: Floats) -> Value:
    """Between each sample and each row of `vectors`."""
    gamma, offset, degree = parameters or (0, 0, 0)
    if kind == "RBF":
        # A table of all differences would be too large. Around the vectors' centre, the squares cancel least.
        centre = vectors.mean(0).astype(x.dtype)
        x, vectors = x - centre, vectors - centre
        squares = b.sum(x * x, [1], keepdims=True) + b.constant((vectors**2).sum(1), x)
        return b.Exp((x @ b.constant(2 * vectors.T, x) - squares) * gamma)
    product = x @ b.constant(vectors.T, x)
    if kind == "LINEAR":
        return product
    if kind not in ("POLY", "SIGMOID"):
        raise InputError(f"it has no kernel_type {kind!r}")
    return (product * gamma + offset) ** degree if kind == "POLY" else b.Tanh(product * gamma + offset)


@define("SVMRegressor")
def svm_regressor(
    b: GraphBuilder,
    x: Value,
    *,
    coefficients: Floats,
    rho: Floats,
    support_vectors: Floats = (),
    n_supports: int = 0,
    kernel_type: str = "LINEAR",
    kernel_params: Floats = (),
    one_class: int = 0,
    post_transform: str = "NONE",
) -> Value:
    """The coefficients times the kernel of X and the support vectors, plus rho. For one class, its sign."""
    x = _samples(b, x)
    if n_supports:
        x = _kernel(b, x, np.reshape(support_vectors, (n_supports, -1)), kernel_type, kernel_params)
    score = b.cast(_affine(b, x, coefficients[: n_supports or None], rho[:1], 1), FLOAT32)
    return b.Where(score > 0, b.constant(1, score), -1) if one_class else score


@define("SVMClassifier")
def svm_classifier(
    b: GraphBuilder,
    x: Value,
    *,
    coefficients: Floats,
    rho: Floats,
    support_vectors: Floats = (),
    vectors_per_class: Sequence[int] = (),
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    kernel_type: str = "LINEAR",
    kernel_params: Floats = (),
    prob_a: Floats = (),
    prob_b: Floats = (),
    post_transform: str = "NONE",
) -> list[Value]:
    """A score for each pair of classes, and the label that most of them vote for.

    With `prob_a` and `prob_b` the scores become the classes' probabilities, by libsvm's iteration. Without
    support vectors it is linear, with a score for each class.
    """
    x, classes = _samples(b, x), len(classlabels_strings or classlabels_ints)
    label = partial(_labels, b, numbers=classlabels_ints, words=classlabels_strings)
    if not sum(vectors_per_class):
        scores = _affine(b, x, coefficients, [rho[0]] * classes, classes)
        best = b.ArgMax(scores, axis=1, keepdims=0)
        if classes == 2:  # The second class wins if either score is high enough.
            top = b.ReduceMax(scores, [1], keepdims=0)
            best = b.Where(top >= 0.5 if min(coefficients) >= 0 else top > 0, 1, best)
        return [label(best), _transformed(b, scores, post_transform)]
    owners = np.repeat(np.arange(classes), vectors_per_class)
    table, pairs = np.reshape(coefficients, (classes - 1, len(owners))), list(combinations(range(classes), 2))
    weights = np.ravel([table[j - 1] * (owners == i) + table[i] * (owners == j) for i, j in pairs]).tolist()
    near = _kernel(b, x, np.reshape(support_vectors, (len(owners), -1)), kernel_type, kernel_params)
    scores = _affine(b, near, weights, rho, len(pairs))
    first, second = (np.eye(classes)[list(side)] for side in zip(*pairs, strict=True))
    votes = b.cast(scores > 0, x) @ b.constant(first - second, x) + b.constant(second.sum(0), x)
    chosen = label(b.ArgMax(votes, axis=1, keepdims=0))
    if prob_a:
        wins = b.Clip(b.Sigmoid(-(scores * b.constant(prob_a, x) + b.constant(prob_b, x))), _TINY, 1 - _TINY)
        scores = _coupled(b, wins, first, second)
    elif classes == 2:
        other = -scores if post_transform == "NONE" else 1 - scores
        return [chosen, _of_both(b, other, scores, post_transform)]
    return [chosen, _transformed(b, scores, post_transform)]


def _coupled(b: GraphBuilder, wins: Value, first: NDArray[Any], second: NDArray[Any]) -> Value:
    """The class probabilities p that best fit the pairwise ones, by the second method of Wu, Lin and Weng.

    Each pair has the residual p[first] (1 - wins) - p[second] wins, and p minimises their sum of squares.
    """
    classes, count = first.shape[1], b.dim(wins, 0)
    wins = b.Unsqueeze(wins, [2])
    residuals = (1 - wins) * b.constant(first, wins) - wins * b.constant(second, wins)
    form = b.Transpose(residuals, perm=[0, 2, 1]) @ residuals

    def sweep(_: Value, __: Value, p: Value) -> list[Value]:
        def excess(p: Value) -> Value:
            pull = form @ p
            return pull - b.sum(p * pull, [1], keepdims=True)

        unsettled, moved = b.ReduceMax(abs(excess(p)), [1]) >= _COUPLING_ERROR / classes, p
        for index, unit in enumerate(np.eye(classes)[:, :, None]):
            step = b.Gather(excess(moved), [index], axis=1) / b.Gather(
                b.Gather(form, [index], axis=1), [index], axis=2
            )
            moved = (moved - step * b.constant(unit, p)) / (1 - step)
        return [b.sum(b.cast(unsettled, p)) > 0, b.hint(b.Where(unsettled, moved, p), p.shape)]

    start = b.hint(b.full([count, classes, 1], 1 / classes, wins), [count, classes, 1])
    body = b.graph(sweep, Type(INT64, ()), Type(BOOL, ()), start.type)
    return b.reshape(b.Loop(b.scalar(_SWEEPS), True, start, body=body), [count, classes])
