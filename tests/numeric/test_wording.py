import numpy as np
import pytest

from gradcheck import gradcheck

X = np.random.default_rng(0).uniform(0.5, 2, (4, 4))


def message(vjp, fn=np.square, inputs=(X,)):
    return gradcheck(fn, inputs, vjp=vjp, raise_exception=False).message


def test_a_failure_names_the_input_the_element_and_the_numbers():
    def vjp(g, data, weight):
        wrong = g * data
        wrong[2, 1] += 0.5
        return g * weight, wrong

    result = gradcheck(lambda data, weight: data * weight, (X, X + 1), vjp=vjp, raise_exception=False)
    mismatch = result.mismatch
    assert (mismatch.name, mismatch.index) == ("weight", (2, 1))
    assert mismatch.actual - mismatch.expected == pytest.approx(0.5)
    assert mismatch.expected_values[9] == pytest.approx(mismatch.expected)
    for part in ("weight[2, 1]", f"expected {mismatch.expected:.6g} ±", "1 of 16 elements", "seed=0"):
        assert part in result.message


@pytest.mark.parametrize(
    ("change", "pattern"),
    [
        (lambda d: -d, "sign is flipped"),
        (lambda d: 2 * d, "constant factor of 2"),
        (lambda d: d / 16, "1/16"),
        (lambda d: d * (1 - 1e-7), "constant factor of 1 - 1e-07"),
        (lambda d: 0 * d, "all zeros"),
        (lambda d: d.T, "transposed"),
        (lambda d: d[::-1], "reversed along axis 0"),
        (lambda d: np.pad(d, ((0, 0), (1, 0)))[:, :-1], "shifted by 1 along axis 1"),
        (lambda d: np.stack([d, d]), "sum over the broadcast axes is missing"),
    ],
)
def test_a_failure_names_its_pattern(change, pattern):
    assert pattern in message(lambda g, x: change(2 * g * x))


def test_a_small_and_unrelated_gradient_is_no_multiple_of_the_right_one():
    noise = np.random.default_rng(1).normal(size=X.shape)
    assert "factor" not in message(lambda g, x: 1e-4 * noise * g)
    assert "factor of 0.0001" in message(lambda g, x: 2e-4 * g * x)


def test_a_missing_sum_is_named():
    assert "sum is missing" in message(lambda g, b: g[0], lambda b: X + b, (X[0],))


def test_an_error_without_a_pattern_gets_none():
    result = gradcheck(np.square, (X,), vjp=lambda g, x: g * np.cos(x), raise_exception=False)
    assert result.status == "fail" and result.mismatch.pattern is None


def test_one_wrong_element_is_no_constant_factor():
    x = np.array([0.0, -30.0, -40.0])
    assert "factor" not in message(lambda g, x: g * np.exp(x) * (x != 0), np.exp, (x,))
