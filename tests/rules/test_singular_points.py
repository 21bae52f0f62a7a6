"""Choices that the judge leaves open, and points where a difference quotient says too little."""

import numpy as np
import pytest

from gradcheck.autodiff import gradient_graph
from gradcheck.backends import open_backend


def derivative(body, x, order=1, dtype="double", opset=22):
    """The gradient of the sum of y; for a higher order, the gradient of the sum of the one before."""
    x = np.array(x, "float32" if dtype == "float" else dtype)
    model = f'<opset_import: ["" : {opset}]> g ({dtype}[{len(x)}] x) => ({dtype}[] y) {{ {body} }}'
    feeds, of = {"x": x}, "y"
    with open_backend("precise") as engine:
        for _ in range(order):
            graph = gradient_graph(model, ["x"], [of])
            scalar = of == "y" and "Reduce" in body
            feeds[graph.cotangents[of]] = np.ones(1 if scalar else len(x), x.dtype)
            model, of = graph.model, graph.gradients["x"]
        return engine.run(model, feeds)[of].astype(float).tolist()


@pytest.mark.parametrize(
    ("body", "x", "expected"),
    [
        ("y = Relu(x)", [0], [0]),
        ("y = Abs(x)", [0], [0]),
        ("y = LeakyRelu<alpha = 0.25>(x)", [0], [0.25]),
        ("y = LeakyRelu<alpha = 2.0>(x)", [0], [1]),
        ("y = LeakyRelu<alpha = -1.0>(x)", [0], [0]),
        ("y = HardSwish(x)", [-3, 3], [0, 1]),
        ("y = ReduceL2(x)", [0, 0], [0, 0]),
        ("y = ReduceMax(x)", [2, 1, 2, 2, 2], [0.25, 0, 0.25, 0.25, 0.25]),
        ("one = Constant<value = double {1}>()  y = Min(x, one)", [0, 1, 2], [1, 0.5, 0]),
        ("y = Max(x, x, x, x)", [1], [1]),
    ],
)
def test_a_kink_gets_the_least_subgradient_and_a_tie_is_shared(body, x, expected):
    assert derivative(body, x) == expected


@pytest.mark.parametrize(
    ("body", "x", "order", "expected"),
    [
        ("y = ReduceProd(x)", [2, 0, 3], 1, [0, 6, 0]),
        ("y = ReduceProd(x)", [2, 0, 3], 2, [3, 5, 2]),
        ("y = ReduceProd(x)", [0, 0, 3], 2, [3, 3, 0]),
        ("y = ReduceProd(x)", [0, 0, 0], 3, [2, 2, 2]),
        ("y = ReduceProd(x)", [1e-200, 1e-200, 2], 1, [2e-200, 2e-200, 0]),
        ("n = Constant<value = double[3] {0, 1, 2}>()  y = Pow(x, n)", [0, 0, 0], 1, [0, 1, 0]),
        ("n = Constant<value = double[4] {0, 1, 2, 3}>()  y = Pow(x, n)", [0, 0, 0, 0], 2, [0, 0, 2, 0]),
        ("y = Sigmoid(x)", [0], 3, [-0.125]),
        ("y = Tanh(x)", [-30, 10, 300], 1, np.cosh([-30, 10, 300]) ** -2.0),
        ("y = Tanh(x)", [0, 10, 1e308], 2, [0, -2 * np.tanh(10) / np.cosh(10) ** 2, 0]),
        ("y = Tanh(x)", [0], 3, [-2]),
        ("n = Constant<value = double[2] {2, 1.5}>()  y = Pow(x, n)", [0, 0], 1, [0, 0]),
        ("zero = Constant<value = double {0}>()  y = Pow(zero, x)", [2, 1.5, 0.5], 1, [0, 0, 0]),
        ("zero = Constant<value = double {0}>()  y = Pow(zero, x)", [2, 1.5], 2, [0, 0]),
        ("y = Softplus(x)", [0], 2, [0.25]),
        ("y = Atan(x)", [0], 3, [-2]),
        ("y = Asinh(x)", [0], 3, [-1]),
        ("y = Gelu(x)", [0, 1e200], 2, [np.sqrt(2 / np.pi), 0]),
        ("y = Elu(x)", [1000], 2, [0]),
        ("y = ReduceLogSumExp(x)", [-np.inf, 1e300, 1e300], 1, [0, 0.5, 0.5]),
    ],
)
def test_a_singular_formula_gives_the_finite_derivative(body, x, order, expected):
    assert derivative(body, x, order) == pytest.approx(expected, rel=1e-14, abs=0)


@pytest.mark.parametrize(
    ("body", "x", "expected"),
    [
        ("y = Asinh(x)", [1000], [1e-3]),
        ("y = Acosh(x)", [1000], [1e-3]),
        ('y = Gelu<approximate = "tanh">(x)', [1000, -1000], [1, 0]),
        ("y = Selu<gamma = 2.0>(x)", [100], [2]),
        ("y = Tanh(x)", [4, 60000], [1.3410e-3, 0]),
        ("y = Sigmoid(x)", [8], [3.3524e-4]),
        ("y = ReduceMax(x)", [1] * 4096, [1 / 4096] * 4096),
        ("y = ReduceMean(x)", [1] * 2**17, [2**-17] * 2**17),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_float16_neither_overflows_nor_cancels(body, x, expected):
    np.testing.assert_allclose(derivative(body, x, dtype="float16"), expected, rtol=3e-3)


def test_the_tanh_in_gelu_keeps_its_digits_in_the_tail():
    def gelu(x):
        return x / (1 + np.exp(-np.sqrt(8 / np.pi) * (x + 0.044715 * x**3)))

    expected = gelu(-8 + 1e-20j).imag / 1e-20
    assert derivative('y = Gelu<approximate = "tanh">(x)', [-8]) == pytest.approx(
        [expected], rel=1e-12, abs=0
    )
