"""Each way in which checkers go wrong: a right gradient that must pass, and a wrong twin that must fail."""

import numpy as np
import pytest

from gradcheck import gradcheck

BOTH = [np.float32, np.float64]


def draw(*shape, low=-2.0, high=2.0, seed=0):
    return np.random.default_rng(seed).uniform(low, high, shape)


def check(fn, vjp, *inputs, seed=0):
    return gradcheck(fn, inputs, vjp=vjp, seed=seed, raise_exception=False)


def relu(x):
    return np.maximum(x, 0)


def sine_vjp(g, x):
    return g * np.cos(x)


def softmax(x):
    e = np.exp(x - x.max())
    return e / e.sum()


def softmax_vjp(g, x):
    return softmax(x) * (g - (g * softmax(x)).sum())


HARD = {
    "ordinary": (np.sin, sine_vjp, draw(6)),
    "at a kink": (relu, lambda g, x: g * (x > 0), [0.0, 1.0, -1.0]),
    "near a kink": (relu, lambda g, x: g * (x > 0), [1e-5, -1e-5, 1e-12, -1e-12]),
    "near a kink away from zero": (lambda x: abs(x - 1), lambda g, x: g * np.sign(x - 1), [1.00001, 0.99999]),
    "a tie": (np.max, lambda g, x: g * (x == 2) / 2, [2.0, 1.0, 2.0]),
    "near a tie": (np.max, lambda g, x: g * (x == x.max()), [2.0, 1.0, 2.00001]),
    "log at 1e-7": (np.log, lambda g, x: g / x, [1e-7, 0.1, 30.0]),
    "log at 1e-30": (np.log, lambda g, x: g / x, [1e-30]),
    "acos near 1": (np.arccos, lambda g, x: -g / np.sqrt((1 - x) * (1 + x)), [0.9999, -0.9999]),
    "huge inputs": (np.square, lambda g, x: 2 * g * x, 1e15 * draw(4)),
    "sine of huge inputs": (np.sin, sine_vjp, 1e3 * draw(4)),
    "tiny inputs": (np.exp, lambda g, x: g * np.exp(x), 1e-20 * draw(4)),
    "huge offset": (lambda x: 1e8 + np.sin(x), sine_vjp, draw(4)),
    "fast oscillation": (lambda x: np.sin(8192 * x), lambda g, x: 8192 * g * np.cos(8192 * x), draw(4)),
    "a period of the steps": (lambda x: np.sin(64 * np.pi * x), lambda g, x: 64 * np.pi * g, [0.5, 1.0]),
    "small gradient": (lambda x: 1e-12 * np.sin(x), lambda g, x: 1e-12 * g * np.cos(x), draw(4)),
    "small tail": (np.exp, lambda g, x: g * np.exp(x), [-30.0, -31.0]),
    "partly saturated": (np.tanh, lambda g, x: g * (1 - np.tanh(x) ** 2), [0.5, 6.0, 9.5, 19.0, 50.0]),
    "large logits": (softmax, softmax_vjp, [1000.0, 1001.0, 999.5, 900.0]),
    "curvature jumps": (lambda x: x + x * abs(x), lambda g, x: g * (1 + 2 * abs(x)), [0.0]),
    "beside a jump": (lambda x: x + np.floor(x), lambda g, x: g, [0.99999, 2.00001]),
}


@pytest.mark.parametrize("dtype", BOTH)
@pytest.mark.parametrize("name", HARD)
def test_a_hard_point_passes_and_its_wrong_twin_fails(name, dtype):
    fn, vjp, x = HARD[name]
    x = np.array(x, dtype)
    result = check(fn, vjp, x)
    assert result, result
    assert (result.judged, result.unjudged) == (x.size, 0)
    assert check(fn, lambda g, x: 1.03 * vjp(g, x), x).status == "fail"


@pytest.mark.parametrize("dtype", BOTH)
@pytest.mark.parametrize("seed", range(5))
def test_an_ill_conditioned_point_passes_when_the_gradient_is_exact(dtype, seed):
    x = (1e5 * draw(4, seed=seed)).astype(dtype)
    assert check(np.sin, sine_vjp, x)
    assert check(np.sin, lambda g, x: 1.01 * sine_vjp(g, x), x).status in ("fail", "inconclusive")


@pytest.mark.parametrize("size", [1, 12, 1000, 100_000])
@pytest.mark.parametrize(("dtype", "error"), [(np.float64, 1e-8), (np.float32, 1e-4)])
def test_the_smallest_promised_error_is_caught(size, dtype, error):
    x = draw(size, low=-1, high=1).astype(dtype)
    assert check(np.sin, sine_vjp, x)
    result = check(np.sin, lambda g, x: sine_vjp(g, x) * (1 + error), x)
    assert (result.status, result.reason) == ("fail", "imprecise")


@pytest.mark.parametrize("dtype", BOTH)
@pytest.mark.parametrize("index", [0, 317, 999])
def test_one_wrong_element_in_a_thousand_is_found(dtype, index):
    factors = np.ones(1000, dtype)
    factors[index] = 1.01
    result = check(np.sin, lambda g, x: sine_vjp(g, x) * factors, draw(1000).astype(dtype))
    assert (result.reason, result.mismatch.index) == ("wrong-value", (index,))


@pytest.mark.parametrize("dtype", BOTH)
def test_a_small_element_is_not_hidden_by_a_large_one(dtype):
    x = np.array([1e-7, 1.0, 100.0], dtype)
    result = check(np.log, lambda g, x: g / x * np.array([1, 1, 1.01], dtype), x)
    assert (result.status, result.mismatch.index) == ("fail", (2,))


def test_a_float32_constant_in_a_float64_gradient_is_imprecise():
    assert check(lambda x: x / 3, lambda g, x: g / 3, draw(5))
    assert check(lambda x: x / 3, lambda g, x: g * np.float32(1 / 3), draw(5)).reason == "imprecise"


@pytest.mark.parametrize("shape", [(), (2,), (7,)])
@pytest.mark.parametrize("mangle", [np.abs, np.square, np.ones_like, np.sign, relu])
@pytest.mark.parametrize("seed", range(3))
def test_a_rule_for_some_cotangents_only_fails(shape, mangle, seed):
    assert check(np.exp, lambda g, x: mangle(g) * np.exp(x), draw(*shape), seed=seed).status == "fail"


@pytest.mark.parametrize(("slope", "valid"), [(0, 1), (0.5, 1), (1, 1), (1.01, 0), (-0.01, 0), (np.nan, 0)])
def test_at_a_kink_exactly_the_subgradients_pass(slope, valid):
    result = check(relu, lambda g, x: g * np.where(x == 0, slope, x > 0), np.array([0.0, 1.0, 0.0]))
    assert result.status == ("pass" if valid else "fail")


@pytest.mark.parametrize(
    ("shares", "valid"),
    [
        ((1, 0, 0), 1),
        ((0.2, 0.3, 0.5), 1),
        ((1, 1, 1), 0),
        ((0, 0, 0), 0),
        ((0.5, 0.5, 0.1), 0),
        ((2, -1, 0), 0),
    ],
)
@pytest.mark.parametrize("fn", [np.max, np.min, np.median])
def test_the_shares_of_a_tie_must_add_up(fn, shares, valid):
    assert check(fn, lambda g, x: g * np.array(shares, float), np.ones(3)).status == (
        "pass" if valid else "fail"
    )


def test_a_tie_between_unequal_inputs_must_add_up():
    def fn(x, y):
        return np.maximum(x, 2 * y)

    assert check(fn, lambda g, x, y: (g / 2, g), 2.0, 1.0)
    assert check(fn, lambda g, x, y: (g, 2 * g), 2.0, 1.0).status == "fail"


def test_a_norm_at_zero_takes_only_subgradients_within_the_unit_ball():
    assert check(np.linalg.norm, lambda g, x: g * np.array([0.6, -0.8]), np.zeros(2))
    assert check(np.linalg.norm, lambda g, x: g * np.array([0.9, -0.8]), np.zeros(2)).status == "fail"


@pytest.mark.parametrize("size", [1, 1e-5])
def test_kinks_that_cancel_along_a_joint_step_are_no_fault(size):
    def fn(x, y):
        return 1 + size * (relu(x) - abs(y) / 2)

    assert check(fn, lambda g, x, y: (0 * g, 0 * g), 0.0, 0.0)
    assert check(fn, lambda g, x, y: (2 * size * g, 0 * g), 0.0, 0.0).status == "fail"


@pytest.mark.parametrize("dtype", BOTH)
def test_a_large_input_full_of_kinks_is_judged(dtype):
    x = (draw(3000) * (np.arange(3000) % 3 > 0)).astype(dtype)
    result = check(relu, lambda g, x: g * (x > 0), x)
    assert result and result.judged > 2000
    assert check(relu, lambda g, x: g * (x > 0) + 2 * g * (x == 0), x).status == "fail"
    assert check(relu, lambda g, x: g * (x > 0) * np.where(x == x.max(), 1.01, 1), x).status == "fail"


def test_ties_counted_twice_fail_in_a_large_input():
    x = np.ones((1500, 2))
    assert check(lambda x: x.max(1), lambda g, x: g[:, None] * x / 2, x)
    assert check(lambda x: x.max(1), lambda g, x: g[:, None] * x, x).status == "fail"


@pytest.mark.parametrize(
    ("fn", "vjp", "bad"),
    [
        (np.floor, lambda g, x: 0 * g, 1.0),
        (np.sign, lambda g, x: 0 * g, 0.0),
        (np.sqrt, lambda g, x: g / (2 * np.sqrt(x)), 0.0),
        (np.cbrt, lambda g, x: g / (3 * np.cbrt(x) ** 2), 0.0),
        (np.log, lambda g, x: g / x, -1.0),
        (np.exp, lambda g, x: g * np.exp(x), 1000.0),
        (np.exp, lambda g, x: g * np.exp(x), -np.inf),
    ],
)
def test_elements_without_a_slope_are_counted_and_the_rest_decide(fn, vjp, bad):
    result = check(fn, vjp, np.array([bad, 0.5]))
    assert (result.status, result.judged, result.unjudged) == ("pass", 1, 1)
    assert "1 of 2 elements" in result.message
    assert check(fn, lambda g, x: vjp(g, x) + g, np.array([bad, 0.5])).status == "fail"
    assert check(fn, vjp, np.array([bad])).status == "inconclusive"


def test_a_zero_gradient_passes_only_as_zero():
    assert check(lambda x: x / x, lambda g, x: g / x - g * x / x**2, draw(6).astype(np.float32))
    assert check(np.floor, lambda g, x: 1e-3 * g, draw(6)).status == "fail"


@pytest.mark.parametrize("vjp", [sine_vjp, lambda g, x: 1.01 * sine_vjp(g, x), lambda g, x: 0 * g])
@pytest.mark.parametrize("offset", [1e15, 1e30])
def test_doubt_does_not_widen_into_a_pass(vjp, offset):
    result = check(lambda x: offset + np.sin(x), vjp, draw(4))
    assert result.status in (["inconclusive"] if vjp is sine_vjp else ["fail", "inconclusive"])


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: np.sin(x.astype(np.float32)),
        lambda x: np.sin(x.astype(np.float32)).astype(np.float64),
        lambda x: (np.sin(x) - x).astype(np.float32) + x,
        lambda x: (np.sin(x) + 1e7) - 1e7,
        lambda x: np.sin(x) + 1e-9 * np.random.default_rng(abs(hash(x.tobytes()))).standard_normal(x.shape),
    ],
)
@pytest.mark.parametrize("seed", range(5))
def test_a_function_noisier_than_its_dtype_is_still_judged(fn, seed):
    result = check(fn, sine_vjp, draw(8, seed=seed))
    assert result, result
    assert check(fn, lambda g, x: 1.01 * sine_vjp(g, x), draw(8, seed=seed)).status == "fail"


def test_stairs_from_rounding_have_a_slope_and_those_of_floor_have_none():
    assert check(lambda x: np.log(1 + np.exp(x)), lambda g, x: g / (1 + np.exp(-x)), draw(6) - 21)
    assert check(lambda x: np.log(1 + np.exp(x)), lambda g, x: 0 * g, draw(6) - 21).status == "fail"
    assert check(np.floor, lambda g, x: 0 * g, 1e5 * draw(6))
    assert check(np.floor, lambda g, x: g, draw(6)).status == "fail"
    # Such fine stairs are a quantiser's, and 1 is their slope over long steps.
    assert check(np.floor, lambda g, x: g, 1e5 * draw(6))
    assert check(np.floor, lambda g, x: 1.01 * g, 1e5 * draw(6)).status == "fail"


def test_a_fine_ripple_is_not_taken_for_noise():
    def fn(x):
        return x + 1e-6 * np.sin(1e6 * x)

    assert check(fn, lambda g, x: g * (1 + np.cos(1e6 * x)), draw(4))
    assert check(fn, lambda g, x: g, draw(4)).status == "fail"


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_gradients_pass_and_a_quarter_off_fails(dtype):
    import ml_dtypes  # noqa: F401 - registers bfloat16

    x = draw(12).astype(dtype)
    assert check(np.sin, sine_vjp, x)
    assert check(np.sin, lambda g, x: (1.25 * sine_vjp(g, x)).astype(dtype), x).status == "fail"


@pytest.mark.parametrize("dtype", BOTH)
def test_a_huge_output_excuses_no_other_element(dtype):
    x, flip = np.array([60, 0.5, -1, 2], dtype), np.array([1, -1, -1, -1], dtype)
    assert check(np.exp, lambda g, x: g * np.exp(x), x).judged == 4
    assert check(np.exp, lambda g, x: flip * g * np.exp(x), x).status == "fail"
    assert check(lambda x: np.exp(x).sum(), lambda g, x: g * np.exp(x), x).unjudged == 3


def test_a_non_finite_output_excuses_only_the_elements_that_feed_it():
    def fn(x, y):
        return np.log(x), np.sin(y), y[0] / x

    def vjp(g, x, y):
        return g[0] / x - g[2] * y[0] / x**2, g[1] * np.cos(y) + np.array([(g[2] / x).sum(), 0])

    x, y = np.array([0.0, 1.0]), np.array([1.0, 2.0])
    assert check(fn, vjp, x, y).judged == 2
    assert check(fn, lambda g, x, y: (vjp(g, x, y)[0], y * np.nan), x, y).reason == "nan"
    assert check(relu, lambda g, x: g, np.array([np.inf, 1, -1])).status == "fail"


def test_one_huge_input_does_not_own_a_direction():
    x = draw(300_000).astype(np.float32)
    x[0] = 1e6
    assert check(lambda x: 2 * x, lambda g, x: 2 * g, x)
    assert check(lambda x: 2 * x, lambda g, x: np.where(x < 10, 2.04 * g, 2 * g), x).status == "fail"


@pytest.mark.parametrize(("dtype", "size", "factor"), [("float32", 100_000, 1.01), ("float16", 4000, 0)])
def test_a_lone_fault_is_found_in_the_rounding_of_a_large_gradient(dtype, size, factor):
    factors = np.ones(size, dtype)
    factors[-1] = factor
    result = check(lambda x: 2 * x, lambda g, x: 2 * g * factors, draw(size).astype(dtype))
    assert result.mismatch.index == (size - 1,)


@pytest.mark.parametrize("place", range(4))
def test_rounding_far_along_the_ray_excuses_no_slight_fault(place):
    factors = 1 + 1e-6 * (np.arange(4) == place)
    assert check(np.exp, lambda g, x: g * np.exp(x) * factors, np.array([-2.5, 0.7, 3, 5])).status == "fail"
