"""Forms of the scalers, linear models and support vector machines of `ai.onnx.ml`."""

from functools import partial
from itertools import product

import numpy as np

from . import forms
from .forms import ML

lists = partial(forms.lists, domain=ML)
# onnxruntime's own exponential is an approximation, and its probit cancels.
form = partial(forms.form, atol=2e-4)

TRANSFORMS = ("NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO", "PROBIT")
KERNELS = ("LINEAR", "POLY", "RBF", "SIGMOID")


def probabilities(draw, n, count):
    """Features, coefficients and intercepts that give scores between 0 and 1."""
    return draw.between(0.1, 0.4, n, 2), draw.between(0.2, 1, 2 * count).tolist(), [0.1] * count


@lists("Scaler")
def scaler(draw, n, s):
    yield form(draw.floats(n, 2), offset=[1.0, 2.0], scale=[0.5, -3.0])
    yield form(draw.ints(0, 9, s), offset=[1.0], scale=[0.5])
    yield form(draw.floats(n, 2, 2), offset=[1.0, 2.0], scale=[0.5, -3.0])


@lists("Normalizer")
def normalizer(draw, n, s):
    yield form(draw.floats(n, s))
    for norm in ("MAX", "L1", "L2"):
        yield form(np.float32([[0, 0], [-3, -1], [-4, 2]]), norm=norm)
        yield form(draw.ints(-9, 9, s), norm=norm)
    yield form(draw.floats(n, s), norm="L3", refused="L3")


@lists("Imputer")
def imputer(draw, n, s):
    x = np.float32([[np.nan, 1], [0, np.nan]])[:n]
    yield form(x, imputed_value_floats=[7.0, 8.0], replaced_value_float=np.nan)
    yield form(x, imputed_value_floats=[7.0])
    yield form(x, imputed_value_floats=[7.0, 8.0, 9.0], replaced_value_float=1.0)
    yield form(draw.floats(n, 2, 3), imputed_value_floats=[7.0, 8.0], refused="beyond two axes")
    yield form(np.int64([[3, 1], [1, 3]])[:n], imputed_value_int64s=[7, 8], replaced_value_int64=3)


@lists("ArrayFeatureExtractor")
def array_feature_extractor(draw, n, s):
    yield form(draw.floats(n, 2, 5), draw.ints(0, 5, s, dtype=np.int64))
    yield form(np.arange(5), np.array([[1], [3]]))
    yield form(np.array(list("abc"), object), np.array(2))


@lists("LinearRegressor")
def linear_regressor(draw, n, s):
    for transform, count in product(TRANSFORMS, (1, 3)):
        x, weights, shifts = probabilities(draw, n, count)
        yield form(x, coefficients=weights, intercepts=shifts, targets=count, post_transform=transform)
    yield form(draw.floats(3), coefficients=[1.0, 2.0, 3.0])
    edges = np.float32([0, 1e-4, 0.3, 0.411, 0.412, 0.5, 0.55, 0.9999, 1, 2])[:, None]
    yield form(edges, coefficients=[1.0], post_transform="PROBIT")
    for scores in ([0, 1], [0, 0]):
        yield form(np.float32(scores), coefficients=[1.0, 0, 0, 1], targets=2, post_transform="SOFTMAX_ZERO")
    yield form(edges, coefficients=[1.0], post_transform="LOGIT", refused="LOGIT")


@lists("LinearClassifier")
def linear_classifier(draw, n, s):
    for transform, count in product(TRANSFORMS, (1, 2, 3)):
        x, weights, shifts = probabilities(draw, n, count)
        labels = {"classlabels_strings": ["a", "b", "c"][: max(count, 2)]}
        refused = "PROBIT" if (transform, count) == ("PROBIT", 1) else ""
        yield form(
            x, coefficients=weights, intercepts=shifts, post_transform=transform, refused=refused, **labels
        )
    settings = {"coefficients": weights, "intercepts": shifts, "classlabels_ints": [4, 5, 6]}
    yield form(draw.ints(-9, 9, n, 2), multi_class=1, **settings)
    yield form(draw.floats(2), **settings)
    yield form(draw.floats(4 * n, 2), coefficients=[1.0, -2.0], intercepts=[0.1], classlabels_ints=[4, 5])


@lists("SVMRegressor")
def svm_regressor(draw, n, s):
    x, weights, rho = probabilities(draw, n, 1)
    for transform in TRANSFORMS:
        yield form(x, coefficients=weights, rho=rho, kernel_params=[0.0] * 3, post_transform=transform)
    settings = {"coefficients": [1.0, -2.0, 0.5], "rho": rho, "kernel_params": [0.5, 0.3, 3.0]}
    vectors = {"n_supports": 3, "support_vectors": draw.floats(6).tolist()}
    for kernel in KERNELS:
        yield form(draw.floats(n, 2), kernel_type=kernel, **vectors, **settings)
    yield form(draw.floats(4 * n, 2), kernel_type="RBF", one_class=1, **vectors, **settings)
    yield form(draw.floats(3), kernel_type="RBF", **settings)


@lists("SVMClassifier")
def svm_classifier(draw, n, s):
    for transform, count in product(TRANSFORMS, (2, 3)):
        x, weights, _ = probabilities(draw, n, count)
        settings = {"classlabels_ints": [4, 5, 6][:count], "post_transform": transform}
        yield form(x, coefficients=weights, rho=[0.1], kernel_params=[0.0] * 3, **settings)
    for count, kernel in product((2, 3), KERNELS):
        pairs = count * (count - 1) // 2
        x, settings = (
            draw.floats(4 * n, 2),
            {
                "classlabels_strings": ["a", "b", "c"][:count],
                "coefficients": draw.floats((count - 1) * 2 * count).tolist(),
                "kernel_params": [0.5, 0.3, 2.0],
                "kernel_type": kernel,
                "rho": draw.floats(pairs).tolist(),
                "support_vectors": draw.floats(4 * count).tolist(),
                "vectors_per_class": [2] * count,
            },
        )
        yield form(x, **settings)
        if kernel == "RBF":
            positive = {"coefficients": np.abs(settings["coefficients"]).tolist(), "rho": [-0.4] * pairs}
            yield form(x, **settings | positive)
            platt = {"prob_a": [-1.5] * pairs, "prob_b": [0.2] * pairs}
            yield form(x, **settings, **platt)
            for transform in TRANSFORMS[1:4]:
                yield form(x, post_transform=transform, **settings)
            yield form(x, post_transform="LOGISTIC", **settings, **platt)
