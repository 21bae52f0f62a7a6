"""What the links of a backend's chain rule can and cannot say about the whole."""

import numpy as np
import pytest

from gradcheck import gradcheck

DEEP = "g (float[3000] x) => (float[3000] y) { a = Neg(x) y = Relu(a) }"


def quietly(*args, **options):
    return gradcheck(*args, raise_exception=False, **options)


@pytest.mark.parametrize("factor", [-1, 0, 1.01])
def test_links_that_agree_with_each_other_do_not_excuse_a_wrong_start(factor, times):
    assert quietly(DEEP, backend=times(factor)).status == "fail"


@pytest.mark.parametrize(
    ("dtype", "body", "x"),
    [
        ("float16", "s = Sigmoid(x) y = Reciprocal(s)", [-7, 1]),
        ("float16", "q = Mul(x, x) y = Sqrt(q)", [3e-4, 1]),
        ("float", "q = Mul(x, x) y = Sqrt(q)", [1e-21, 1]),
        ("float", "z = Sub(x, x) y = Pow(x, z)", [-2, 1]),
        ("double", "q = Mul(x, x) s = Sign(q) y = Mul(s, x)", [0, 1]),
        ("double", "y = Pow(x, x)", [0, 1]),
        ("double", "y = Sin(x)", [1e14, 1]),
        (
            "float",
            "h = Cast<to = 10>(x) i = Cast<to = 7>(h) c = Cast<to = 1>(i) y = Mul(c, x)",
            [1.9999, 1.5],
        ),
    ],
)
def test_what_any_backend_loses_is_no_fault_and_excuses_no_other_element(dtype, body, x, tampered):
    text = f"g ({dtype}[2] x) => ({dtype}[2] y) {{ {body} }}"
    assert quietly(text, {"x": x}, backend="precise").status != "fail"
    spoilt = tampered(lambda y, g: "x" in g and g["x"].put(1, 1000), "precise")
    assert quietly(text, {"x": x}, backend=spoilt).status == "fail"


def test_a_slope_that_is_no_subgradient_fails_inside_a_chain_too(register):
    rule, forward = register
    rule("Ramp")(lambda b, op: b.Where(op.inputs[0] >= 0, 3 * op.cotangent, 0))
    forward("Ramp")(lambda x: np.maximum(x, 0))
    text = '<opset_import: ["": 20, "my": 1]> g (float[2] x) => (float[2] y) { a = my.Ramp(x) y = Sin(a) }'
    result = quietly(text, {"x": [0, 0]}, backend="precise")
    assert (result.status, result.node) == ("fail", "a")


def test_a_loop_that_long_steps_make_endless_is_judged(times):
    text = """g (float x) => (float y) <bool c = {1}, float top = {50}> { y = Loop("", c, x) <body =
        b (int64 i, bool k, float v) => (bool j, float o) { o = Add(v, v) j = Less(o, top) }> }"""
    assert quietly(text, {"x": 0.6}, backend=times(-1)).status == "fail"


def test_an_output_is_not_hidden_by_a_huge_neighbour(tampered):
    spoilt = tampered(lambda y, g: "y" in y and y["y"].put(1, 2))
    assert (
        quietly("g (float[2] x) => (float[2] y) { y = Neg(x) }", {"x": [1e8, 2]}, backend=spoilt).reason
        == "forward"
    )
