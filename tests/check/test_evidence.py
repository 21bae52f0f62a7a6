"""A pass needs evidence: what counts as judged, and what the counts in a result say."""

import numpy as np
import pytest

from gradcheck import gradcheck
from gradcheck.backends import open_backend
from gradcheck.catalog import bundled_cases
from gradcheck.suite import check_for


def quietly(*args, **options):
    return gradcheck(*args, raise_exception=False, **options)


def chain(depth, dtype="float", size=4):
    nodes = " ".join(f"v{i + 1} = Sigmoid(v{i})" for i in range(depth))
    return f"g ({dtype}[{size}] v0) => ({dtype}[{size}] v{depth}) {{ {nodes} }}"


@pytest.mark.parametrize("factor", [-1, 1.01, 1e6])
@pytest.mark.parametrize("dtype", ["float", "double"])
@pytest.mark.parametrize(("depth", "size"), [(12, 4), (20, 4), (26, 4), (40, 4), (20, 600)])
def test_a_wrong_gradient_that_vanishes_does_not_pass(depth, size, dtype, factor, times):
    assert not quietly(chain(depth, dtype, size), backend=times(factor))


def test_a_right_gradient_that_vanishes_passes_for_as_long_as_it_can_be_measured(times):
    assert gradcheck(chain(12)).judged == 4
    assert quietly(chain(12), backend=times(-1)).status == "fail"
    assert not quietly(chain(20), backend=times(0))
    result = quietly(chain(40))
    assert (result.status, result.judged, result.unjudged_tensors) == ("inconclusive", 0, ("v0",))


@pytest.mark.parametrize(
    ("body", "x"),
    [
        ("y = Sigmoid(x)", [-30, -40]),
        ("y = Tanh(x)", [12, -25]),
        ("y = Erf(x)", [5, -7]),
        ("r = Relu(x) y = Tanh(r)", [-1, 30]),
    ],
)
def test_a_flipped_sign_in_a_tail_does_not_pass(body, x, times):
    assert not quietly(f"g (float[2] x) => (float[2] y) {{ {body} }}", {"x": x}, backend=times(-1, "precise"))


def test_an_empty_gradient_is_no_evidence():
    result = quietly("g (float[N] x) => (float[N] y) { y = Sin(x) }", dims={"N": 0})
    assert result.status == "inconclusive" and "no elements" in result.message
    assert quietly(np.sin, (np.zeros(0),), vjp=lambda g, x: g).status == "inconclusive"


@pytest.mark.parametrize("size", [40, 3000])
def test_slopes_that_16_bits_would_hide_are_counted_and_named(size, tampered):
    as_relu = tampered(lambda ys, gs: gs.update(x=gs["x"] * (ys["y"] > 0)))
    x = np.random.default_rng(0).normal(size=size)
    result = quietly(
        f"g (float16[{size}] x) => (float16[{size}] y) {{ y = LeakyRelu(x) }}", {"x": x}, backend=as_relu
    )
    assert not result or (result.unjudged >= 0.95 * (x < 0).sum() and "in x" in result.message)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize(
    ("fn", "slope"), [(np.tanh, lambda x: np.cosh(x) ** -2), (np.exp, np.exp), (np.sin, np.cos)]
)
def test_each_judged_element_is_caught_with_its_sign_flipped(fn, slope, dtype):
    x = np.array([-6, -4, -2.5, 1e-3, 0.7, 1.57, 3, 5], dtype)

    def check(signs):
        return quietly(fn, (x,), vjp=lambda g, x: (signs * g * slope(x.astype(float))).astype(dtype))

    right = check(1)
    assert right and right.judged + right.unjudged == 8
    assert sum(not check(1 - 2 * flip) for flip in np.eye(8)) >= right.judged >= 4


@pytest.mark.parametrize("dtype", ["float", "double"])
@pytest.mark.parametrize(
    "body",
    [
        "s = Softmax(x) y = ReduceSum(s)",
        "m = ReduceMean(x) c = Sub(x, m) y = ReduceSum(c)",
        "s = Sin(x) c = Cos(x) a = Mul(s, s) b = Mul(c, c) t = Add(a, b) y = ReduceSum(t)",
    ],
)
def test_a_gradient_whose_terms_cancel_passes(body, dtype):
    assert gradcheck(f"g ({dtype}[3,5] x) => ({dtype}[1,1] y) {{ {body} }}", backend="precise").judged > 7


@pytest.mark.parametrize("power", [[2, 1.5], [3, 2], [1.25, 4], [2.5, 1]])
def test_a_power_at_base_zero_passes(power, tampered):
    text, inputs = "g (float[2] x, float[2] p) => (float[2] y) { y = Pow(x, p) }", {"x": [0, 0], "p": power}
    assert gradcheck(text, inputs)
    assert quietly(text, inputs, backend=tampered(lambda y, g: g["x"].put(0, 0.1))).status == "fail"


def test_thousands_of_kinks_are_sampled_and_the_rest_counted(times):
    text = "g (float[5000] x) => (float[5000] y) { y = Relu(x) }"
    x = np.maximum(np.random.default_rng(0).normal(size=5000), 0)
    result = gradcheck(text, {"x": x})
    assert (x > 0).sum() <= result.judged == 5000 - result.unjudged
    assert quietly(text, {"x": x}, backend=times(1.01)).status == "fail"


@pytest.mark.parametrize("scale", [1, 2])
@pytest.mark.parametrize("bad", [0, 50, 69])
def test_every_tie_is_added_up(bad, scale):
    x, shares = np.linspace(1, 2, 70), np.full(70, 0.5)

    def check():
        return quietly(
            lambda a, b: np.maximum(a, scale * b),
            (x, x / scale),
            vjp=lambda g, a, b: (g * shares, g * shares * scale),
        )

    assert check().judged == 140
    shares[bad] = 1
    assert check().status == "fail"


def test_ties_beyond_the_budget_are_counted(monkeypatch):
    monkeypatch.setattr("gradcheck.numeric.ties._BUDGET", 0)
    x = np.linspace(1, 2, 100)
    result = gradcheck(np.maximum, (x, x), vjp=lambda g, a, b: (g / 4, 3 * g / 4))
    assert result.unjudged == 2 * (100 - 48) and "ties" in result.message


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("size", "wrong", "words"),
    [
        (1000, 1000, "1,000 of 1,000 elements"),
        (1000, 37, "37 of 1,000 elements"),
        (50, 7, "7 of 50 elements"),
    ],
)
def test_the_number_of_elements_that_differ_is_true(size, wrong, words, dtype, tampered):
    x, offset = (
        np.random.default_rng(0).normal(size=size).astype(dtype),
        dtype(0.1) * (np.arange(size) < wrong),
    )
    assert words in quietly(np.sin, (x,), vjp=lambda g, x: g * np.cos(x) + offset).message
    kind = "float" if dtype is np.float32 else "double"
    text = f"g ({kind}[{size}] x) => ({kind}[{size}] y) {{ y = Sin(x) }}"
    assert (
        words in quietly(text, backend=tampered(lambda y, g: g.update(x=g["x"] + offset), "precise")).message
    )


def test_a_count_from_a_sample_says_so():
    x = np.random.default_rng(0).normal(size=3000)
    message = quietly(np.sin, (x,), vjp=lambda g, x: g * np.cos(x) + 0.1).message
    assert "measured elements of x differ" in message


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_a_value_exactly_at_a_threshold_excuses_nothing(dtype, times):
    (case,) = (case for case in bundled_cases() if (case.op, case.name) == ("RNN", "at-threshold"))
    check = check_for(case, dtype, 0)
    assert check.examine("static", open_backend("precise"))
    assert check.examine("static", open_backend(times(-1, "precise"))).status == "fail"


@pytest.mark.parametrize(("size", "status"), [(1, "pass"), (30, "pass"), (1e6, "fail")])
@pytest.mark.parametrize("seed", range(4))
def test_a_lone_element_is_normalised_to_zero_within_the_rounding_of_its_slopes(size, status, seed):
    """PyTorch scales before it subtracts. At 1e6, that leaves the scale a gradient of several units."""
    pytest.importorskip("torch")
    model = "g (float[3,1] x, float[1] s, float[1] b) => (float[3,1] y) { y = LayerNormalization(x, s, b) }"
    x = np.float32(size * np.random.default_rng(seed).normal(size=(3, 1)))
    assert quietly(model, {"x": x}, backend="torch", seed=seed).status == status


@pytest.mark.parametrize("classes", [1, 3])
@pytest.mark.parametrize("seed", range(8))
def test_a_residue_under_a_condition_does_not_set_its_own_scale(classes, seed, tampered):
    """The one weight of a weighted mean cancels, and so do the large losses."""
    model = f"""g (float[2, {classes}, 1] x, float[{classes}] w) => (float y) <int64[2, 1] i = {{0, 0}}> {{
        y = NegativeLogLikelihoodLoss(x, i, w) }}"""
    rng = np.random.default_rng(seed)
    large = rng.uniform(30, 90, (classes, 1))
    inputs = {"x": np.float32([-large, large + 5]), "w": np.float32(rng.uniform(1, 130, classes))}
    assert quietly(model, inputs, wrt=["w"], backend="precise", seed=seed).status == "pass"
    leaking = tampered(lambda outputs, gradients: gradients.update(w=gradients["w"] + np.float32(1e-3)))
    assert quietly(model, inputs, wrt=["w"], backend=leaking, seed=seed).status == "fail"
