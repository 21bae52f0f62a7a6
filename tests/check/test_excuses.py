"""Right gradients that rounding makes look wrong."""

import numpy as np
import pytest

from gradcheck import gradcheck


def quietly(signature, body, *args, **options):
    text = f'<ir_version: 9, opset_import: ["" : 20]> g {signature} {{ {body} }}'
    return gradcheck(text, *args, raise_exception=False, **options)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("signature", "body"),
    [
        ("(float[1000] x) => (float[1] y)", "m = ReduceMean(x) a = Sub(x, m) y = ReduceSum(a)"),
        ("(float[20, 50] x) => (float[1, 1] y)", "a = Softmax(x) y = ReduceSum(a)"),
        (
            "(float[32, 64] q, float[64, 32] k, float[64, 1] x) => (float[32, 32] y)",
            "keys = Add(k, x) a = MatMul(q, keys) y = Softmax(a)",
        ),
    ],
)
def test_a_gradient_that_cancels_to_zero_passes(signature, body, seed, tampered):
    assert quietly(signature, body, seed=seed)
    off = tampered(lambda y, g: g.update(x=g["x"] + np.float32(0.1)))
    assert not quietly(signature, body, seed=seed, backend=off)


@pytest.mark.parametrize("body", ["y = Mish(a)", "y = Gelu(a)", "s = Sigmoid(a) y = Mul(a, s)"])
def test_saturation_behind_a_gain_passes(body, skewed):
    signature, body = "(float[70] x) => (float[70] y) <float gain = {30}>", f"a = Mul(x, gain) {body}"
    assert quietly(signature, body)
    assert quietly(signature, body, backend=skewed("y", 1.001)).status == "fail"


def test_a_gate_has_the_absolute_error_of_its_activation(tampered):
    model = """<ir_version: 9, opset_import: ["" : 29]>
        g (float[2] a, float[2] b) => (float[2] y) { y = GeGLU(a, b) }"""
    inputs = {"a": [1, -3], "b": [0.5, 8]}
    for error, status in (8 * 5e-7, "pass"), (1e-3, "fail"):  # PyTorch's Gelu is 5e-7 off at -3.
        backend = tampered(lambda y, g, error=error: y["y"].put(1, y["y"][1] + error), "precise")
        assert gradcheck(model, inputs, backend=backend, raise_exception=False).status == status


def test_a_lone_element_need_not_cancel_its_mean_exactly(tampered):
    """x * rstd - mean * rstd leaves the rounding of 1.5 * 316."""
    signature, body = (
        "(float[1] x, float[1] scale, float[1] bias) => (float[1] y)",
        "y = LayerNormalization(x, scale, bias)",
    )
    inputs = {"x": [1.5], "scale": [1], "bias": [0]}
    for residue, status in (1e-5, "pass"), (0.1, "fail"):
        backend = tampered(lambda y, g, residue=residue: g["scale"].put(0, residue * g["bias"][0]))
        assert quietly(signature, body, inputs, backend=backend).status == status


def test_a_float32_variance_may_be_rooted_in_its_own_type(times):
    signature = (
        "(double[2, 3] x, float[3] scale, float[3] bias, float[3] mean, float[3] var) => (double[2, 3] y)"
    )
    problem = signature, "y = BatchNormalization(x, scale, bias, mean, var)", {"var": [2, 3, 5]}
    assert quietly(*problem, backend="reference")
    assert quietly(*problem, backend=times(1.001, "reference")).status == "fail"


def test_the_specifications_own_formula_near_zero_passes():
    assert quietly("(float[2] x) => (float[2] y)", "y = Elu(x)", {"x": [-4e-4, -1e-5]})


@pytest.mark.parametrize("mask", [-1e9, -3e38])
def test_a_fully_masked_softmax_row_is_inconclusive(mask):
    inputs = {"mask": [[0, 0, mask], [mask] * 3]}
    signature = "(float[2, 3] x, float[2, 3] mask) => (float[2, 3] y)"
    assert quietly(signature, "a = Add(x, mask) y = Softmax(a)", inputs, wrt="x").status == "inconclusive"


@pytest.mark.parametrize(
    ("body", "bad"),
    [("s = Mul(x, x) r = Sqrt(s) y = Mul(r, x)", 0), ("e = Exp(x) y = Reciprocal(e)", 100)],
)
def test_nan_that_the_chain_rule_gives_is_inconclusive(body, bad, tampered):
    signature = "(float[2] x) => (float[2] y)"
    spoilt = tampered(lambda y, g: g["x"].put(0, np.nan))
    assert quietly(signature, body, {"x": [bad, 1]}, backend=spoilt).status == "inconclusive"
    assert quietly(signature, body, {"x": [2, 1]}, backend=spoilt).reason == "nan"


@pytest.mark.parametrize("seed", range(4))
def test_an_output_that_is_constant_by_cancellation_passes(seed, skewed):
    signature, body = "(float[8] x) => (float[8] y, float[8] z)", "a = Abs(x) y = Div(x, a) z = Sin(x)"
    inputs = {"x": np.random.default_rng(seed).uniform(3e-4, 9e-4, 8)}
    assert quietly(signature, body, inputs)
    assert quietly(signature, body, inputs, backend=skewed("z", 1.05)).status == "fail"
