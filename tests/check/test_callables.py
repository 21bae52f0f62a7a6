import math

import numpy as np
import pytest

from gradcheck import gradcheck

X = np.array([0.5, -1.0, 2.0])


def quietly(*args, **options):
    return gradcheck(*args, raise_exception=False, **options)


def test_several_outputs_get_a_cotangent_each():
    def fn(x):
        return np.sin(x), x.sum(), x.argmax()

    assert gradcheck(fn, (X,), vjp=lambda g, x: g[0] * np.cos(x) + g[1])
    assert quietly(fn, (X,), vjp=lambda g, x: g[0] * np.cos(x)).status == "fail"


def test_arguments_that_are_not_floats_pass_through():
    def fn(x, power, where):
        return x[where] ** power

    def vjp(g, x, power, where):
        return np.bincount(where, g * power * x[where] ** (power - 1), 3), None, None

    assert gradcheck(fn, (X, 3, np.array([0, 2, 0])), vjp=vjp).judged == 3


@pytest.mark.parametrize("wrt", ["b", 1, [1]])
def test_wrt_picks_arguments(wrt):
    assert gradcheck(lambda a, b: a * b, (X, X), vjp=lambda g, a, b: (0 * g, g * a), wrt=wrt).judged == 3


def test_a_function_that_raises_outside_its_domain_is_judged():
    assert gradcheck(math.log, (1e-7,), vjp=lambda g, x: g / x)
    assert quietly(math.log, (1e-7,), vjp=lambda g, x: 1.01 * g / x).status == "fail"


def test_a_function_that_writes_into_its_arguments_disturbs_nothing():
    x = X.copy()
    assert gradcheck(lambda x: np.sin(x, out=x), x, vjp=lambda g, x: np.multiply(g, np.cos(x), out=g))
    assert (x == X).all()


def test_torch_tensors_reach_the_function_as_tensors():
    torch = pytest.importorskip("torch")
    weight, x = torch.tensor([[1.0, 2.0], [3.0, -1.0]]), torch.tensor([0.3, -0.2], requires_grad=True)

    def fn(x):
        return torch.tanh(weight @ x)  # Takes float32 only.

    assert gradcheck(fn, (x,), vjp=lambda g, x: torch.autograd.functional.vjp(fn, x, g)[1])
    assert (
        quietly(fn, (x,), vjp=lambda g, x: 1.01 * torch.autograd.functional.vjp(fn, x, g)[1]).status == "fail"
    )


def test_jax_arrays_are_differenced_in_float64():
    jax = pytest.importorskip("jax")
    sine, x = jax.numpy.sin, jax.numpy.asarray(X)
    assert gradcheck(sine, (x,), vjp=lambda g, x: jax.vjp(sine, x)[1](g))
    assert quietly(sine, (x,), vjp=lambda g, x: 1.0001 * jax.vjp(sine, x)[1](g)[0]).status == "fail"


@pytest.mark.parametrize(
    ("vjp", "status", "reason"),
    [
        (lambda g, a, b: (g * b, None), "fail", "missing"),
        (lambda g, a, b: g * b, "fail", "missing"),
        (lambda g, a, b: (g * b, (g * a).sum()), "fail", "shape"),
        (lambda g, a, b: (g * b, np.float32(g * a)), "fail", "dtype"),
        (lambda g, a, b: 1 / 0, "error", "exception"),
    ],
)
def test_each_way_of_going_wrong_has_its_reason(vjp, status, reason):
    result = quietly(lambda a, b: a * b, (X, X), vjp=vjp)
    assert (result.status, result.reason) == (status, reason)


@pytest.mark.parametrize(
    ("fn", "inputs", "options", "cause"),
    [
        (np.sin, (X,), {"vjp": None}, "pass vjp="),
        (np.sin, None, {}, "needs its inputs"),
        (np.sin, (1,), {}, "no float argument"),
        (np.sin, (X * np.nan,), {}, "NaN"),
        (np.sin, (X,), {"wrt": "z"}, "float arguments"),
        (np.sin, (X,), {"order": 2}, "for ONNX models"),
        (np.argmax, (X,), {}, "no float array"),
        (lambda x: x[9], (X,), {}, "raised IndexError"),
    ],
)
def test_a_bad_argument_names_its_cause(fn, inputs, options, cause):
    with pytest.raises(ValueError, match=cause):
        gradcheck(fn, inputs, **{"vjp": lambda g, x: g, **options})
