"""An engine's Jacobian-vector products are judged as its gradients would be."""

import numpy as np
import pytest

from gradcheck import gradcheck
from gradcheck.errors import InputError

PRODUCT = "g (float[N] a, float[N] b) => (float[N] y) { y = Mul(a, b) }"


class Pushing:
    """An engine for one function of its inputs in order. `rule` takes those, and then their tangents."""

    def __init__(self, function, rule):
        self.function, self.rule = function, rule

    def jvp(self, model, inputs, tangents):
        moves = [tangents.get(name, np.zeros_like(x)) for name, x in inputs.items()]
        with np.errstate(all="ignore"):
            return [self.function(*inputs.values())], [self.rule(*inputs.values(), *moves)]


def check(rule, size, model=PRODUCT, function=np.multiply, inputs=None):
    return gradcheck(model, inputs, backend=Pushing(function, rule), dims={"N": size}, raise_exception=False)


def right(a, b, da, db):
    return da * b + a * db


def test_a_small_tensor_is_judged_by_element_and_a_large_one_says_that_it_is_not():
    small, large = check(right, 128), check(right, 5000)
    assert small and (small.judged, small.unjudged) == (256, 0)
    assert large and large.unjudged == 10_000 and "each move many elements" in large.message


@pytest.mark.parametrize("size", [5, 5000])
@pytest.mark.parametrize(
    "rule",
    [
        lambda a, b, da, db: da * b + np.float32(1.01) * a * db,
        lambda a, b, da, db: a * db,
        lambda a, b, da, db: np.abs(da) * b + a * db,
        lambda a, b, da, db: right(a, b, da, db)[::-1],
        lambda a, b, da, db: np.append(right(a, b, da, db)[:-1], np.float32(0)),
    ],
    ids=["factor", "term", "sign", "order", "tail"],
)
def test_a_wrong_tangent_fails(rule, size):
    assert check(rule, size).status == "fail"


@pytest.mark.parametrize(
    ("rule", "reason"),
    [
        (lambda *_: None, "missing"),
        (lambda *args: right(*args)[1:], "shape"),
        (lambda *args: right(*args).astype("f8"), "dtype"),
    ],
)
def test_a_malformed_tangent_is_named(rule, reason):
    result = check(rule, 3)
    assert result.reason == reason and "tangent of y" in result.message


def test_an_infinite_slope_excuses_its_own_output_and_no_other():
    model, inputs = "g (float[N] x) => (float[N] y) { y = Sqrt(x) }", {"x": np.float32([0, 1, 4])}
    assert check(lambda x, dx: dx / (2 * np.sqrt(x)), 3, model, np.sqrt, inputs).judged >= 2
    assert check(lambda x, dx: dx / np.sqrt(x), 3, model, np.sqrt, inputs).status == "fail"


def test_the_shares_of_a_tie_must_add_up():
    model, inputs = (
        "g (float[N] x) => (float y) { y = ReduceMax<keepdims = 0>(x) }",
        {"x": np.float32([2, 2, 1])},
    )
    assert check(lambda x, dx: dx[x == 2].mean(), 3, model, np.max, inputs)
    assert check(lambda x, dx: dx[x == 2].sum(), 3, model, np.max, inputs).status == "fail"


def test_an_engine_that_draws_anew_in_each_call_is_not_failed():
    class Dropping:
        rng = np.random.default_rng(0)

        def jvp(self, model, inputs, tangents):
            mask = self.rng.random(20) < 0.5
            return {"y": 2 * inputs["x"] * mask, model.graph.output[-1].name: mask}, {
                "y": 2 * tangents["x"] * mask
            }

    model = "g (float[20] x) => (float[20] y) <float r = {0.5}, bool on = {1}> { y = Dropout(x, r, on) }"
    result = gradcheck(model, backend=Dropping(), raise_exception=False)
    assert result.status == "inconclusive" and "other random numbers" in result.message


def test_the_mode_needs_the_method():
    with pytest.raises(InputError, match="has no jvp"):
        gradcheck(PRODUCT, backend="reference", mode="forward")
    with pytest.raises(InputError, match="only mode is 'forward'"):
        gradcheck(PRODUCT, backend=Pushing(np.multiply, right), mode="native")
