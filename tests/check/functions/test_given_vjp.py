import math
import subprocess
import sys
from collections import namedtuple
from dataclasses import dataclass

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
    assert gradcheck(lambda x: np.sin(x, out=x), x, vjp=lambda g, x: g * np.cos(x))
    assert not quietly(np.sin, x, vjp=lambda g, x: g * np.cos(x, out=x))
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


Pair = namedtuple("Pair", "w b")


@dataclass(frozen=True)
class Layer:
    w: np.ndarray
    name: str = "layer"


@pytest.mark.parametrize(
    ("wrap", "unwrap", "path"),
    [
        (lambda w: {"w": w}, lambda p: p["w"], "p['w']"),
        (lambda w: (w,), lambda p: p[0], "p[0]"),
        (lambda w: [{"a": [None, w]}], lambda p: p[0]["a"][1], "p[0]['a'][1]"),
        (lambda w: Pair(w, None), lambda p: p.w, "p.w"),
        (Layer, lambda p: p.w, "p.w"),
    ],
)
def test_nested_arguments_are_judged_and_named_by_their_path(wrap, unwrap, path):
    def check(factor, **options):
        def vjp(g, p, x):
            return wrap(factor * g * x), g * unwrap(p)

        return quietly(lambda p, x: unwrap(p) * x, (wrap(X + 2), X), vjp=vjp, **options)

    assert check(1).judged == 6
    assert check(0).mismatch.name == path
    assert check(0, wrt="x").judged == check(1, wrt="p").judged == check(1, wrt=path).judged == 3


def test_a_lone_nested_argument_takes_its_gradient_bare_or_in_a_tuple():
    for vjp in (lambda g, xs: [g * xs[1], g * xs[0]], lambda g, xs: ([g * xs[1], g * xs[0]],)):
        assert gradcheck(lambda xs: xs[0] * xs[1], ([X, X + 1],), vjp=vjp).judged == 6


def test_nested_results_get_a_cotangent_of_their_own_structure():
    def fn(x):
        return {"y": np.sin(x), "rest": [x.sum(), x.argmax()]}

    assert gradcheck(fn, (X,), vjp=lambda g, x: g["y"] * np.cos(x) + g["rest"][0])
    assert quietly(fn, (X,), vjp=lambda g, x: g["y"] * np.cos(x)).status == "fail"


def test_a_list_of_numbers_is_one_array_and_a_nested_number_may_go_without_a_gradient():
    assert gradcheck(np.sin, ([[0.5, 1], [2, 3]],), vjp=lambda g, x: g * np.cos(x)).judged == 4
    scaled, options = lambda x, options: x * options["k"], {"k": 2.0}
    result = gradcheck(scaled, (X, options), vjp=lambda g, x, options: 2 * g)
    assert (result.judged, result.unjudged_tensors) == (3, ("options['k']",))
    assert quietly(scaled, (X, options), vjp=lambda g, x, options: (2 * g, {"k": 0.0})).status == "fail"


def test_complex_values_follow_pytorchs_convention():
    z = X + 1j * X[::-1]
    assert gradcheck(np.exp, (z,), vjp=lambda g, z: g * np.exp(z).conj()).judged == 6
    assert quietly(np.exp, (z,), vjp=lambda g, z: g * np.exp(z)).status == "fail"
    assert not quietly(lambda x: (np.sin(x), np.exp(1j * x)), (X,), vjp=lambda g, x: g[0] * np.cos(x))


@pytest.mark.parametrize(
    "view", [lambda x: x.T, lambda x: x[::2, ::-1], lambda x: np.broadcast_to(x[0], (2, 3))]
)
def test_arguments_keep_their_strides(view):
    x, seen = view(np.arange(1.0, 13).reshape(4, 3)), []
    assert gradcheck(np.square, (x,), vjp=lambda g, x: seen.append(x.strides) or 2 * g * x)
    assert set(seen) == {x.strides}


def stalling_sum(g, table, rows):
    total = np.zeros_like(table)
    np.add.at(total, rows, g)
    return total


def test_a_16_bit_sum_that_stalls_fails_with_a_cotangent_of_one_sign():
    inputs = np.ones(4, np.float16), np.arange(20_000) % 4
    result = quietly(lambda table, rows: table[rows], inputs, vjp=stalling_sum)
    assert result.status == "fail" and "single sign" in result.message
    assert gradcheck(lambda t, rows: t[rows], inputs, vjp=lambda g, t, rows: np.float16(np.bincount(rows, g)))


def test_a_float32_sum_of_one_sign_may_drift():
    inputs = np.ones(2, np.float32), np.arange(20_000) % 2
    assert gradcheck(lambda t, rows: t[rows] / 3, inputs, vjp=lambda g, t, rows: stalling_sum(g / 3, t, rows))


@pytest.mark.parametrize("size", [5, 300])
def test_a_given_jvp_is_judged(size):
    x = np.linspace(-1, 2, size)
    assert gradcheck(np.sin, (x,), jvp=lambda t, x: t * np.cos(x))
    assert gradcheck(np.multiply, (x, x + 1), jvp=lambda t, a, b: t[0] * b + a * t[1])
    for jvp in (lambda t, x: 1.01 * t * np.cos(x), lambda t, x: np.abs(t) * np.cos(x)):
        result = quietly(np.sin, (x,), vjp=lambda g, x: g * np.cos(x), jvp=jvp)
        assert result.status == "fail" and result.message.startswith("forward mode: ")
    assert quietly(np.sin, (x,), jvp=lambda t, x: t[:2]).reason == "shape"


@pytest.mark.parametrize(("size", "unjudged"), [(5, 0), (300, 300)])
def test_elements_that_a_jvp_moved_only_in_groups_are_not_called_judged(size, unjudged):
    result = gradcheck(np.sin, (np.linspace(-1, 1.4, size),), jvp=lambda t, x: t * np.cos(x))
    assert result.unjudged == unjudged
    assert ("in forward mode" in result.message) == bool(unjudged)


@pytest.mark.parametrize("inner", ["float16", "bfloat16"])
def test_16_bits_inside_are_no_fault_and_excuse_no_gross_one(inner):
    x = np.random.default_rng(0).normal(size=40).astype(np.float32)

    def fn(x):
        return np.sin(x.astype(inner)).astype(np.float32)

    assert quietly(fn, (x,), vjp=lambda g, x: g * np.cos(x)).status != "fail"
    assert not quietly(fn, (x,), vjp=lambda g, x: -g * np.cos(x))


@pytest.mark.parametrize("gain", [1e-6, 1e-9])
@pytest.mark.parametrize("size", [4, 2000])
def test_a_small_slope_that_is_dropped_is_not_judged(size, gain):
    gains = np.where(np.arange(size) < 3, 1, gain)
    result = quietly(
        lambda x: x * gains, (np.float32(np.linspace(1, 2, size)),), vjp=lambda g, x: g * (gains == 1)
    )
    assert not result or result.unjudged == size - 3


def test_a_random_function_is_reported_as_random():
    rng = np.random.default_rng(0)
    for x in (X, 0 * X):
        result = quietly(lambda x: x * rng.random(3), (x,), vjp=lambda g, x: g * rng.random(3))
        assert result.status == "inconclusive" and "is random" in result.message


class Wrapped:
    """An array of a library that gradcheck does not know."""

    def __init__(self, values):
        self.values, self.shape = np.asarray(values), np.shape(values)

    def __array__(self, dtype=None, copy=None):
        return self.values


def test_other_arrays_arrive_in_their_own_type_or_are_refused():
    def vjp(g, x):
        return Wrapped(g.values * np.cos(x.values))

    assert gradcheck(lambda x: Wrapped(np.sin(x.values)), (Wrapped(X),), vjp=vjp).judged == 3

    class Sealed(Wrapped):
        def __init__(self):
            super().__init__(X)

    with pytest.raises(ValueError, match="Sealed cannot be made from a NumPy array"):
        gradcheck(np.sin, (Sealed(),), vjp=vjp)


def test_no_framework_is_loaded_for_numpy_arguments():
    code = "import sys, numpy as np, gradcheck\n"
    code += "gradcheck.gradcheck(np.exp, (1.0,), vjp=lambda g, x: g * np.exp(x))\n"
    code += "assert not {'torch', 'jax'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_vjp_may_read_what_its_last_forward_kept():
    kept = []

    def forward(x):
        kept[:] = [x]
        return np.exp(x)

    assert gradcheck(forward, (np.linspace(-1, 1.1, 9),), vjp=lambda g, _: g * np.exp(kept[0]))


@pytest.mark.parametrize("c", [0.01, 0.3, 2.7])
def test_a_gradient_that_is_dropped_behind_a_cast_fails(c):
    def function(x, c):
        return x * (np.float32(5) + np.float32(c))

    def verdict(vjp):
        return gradcheck(function, (np.float32([1, 2, 3]), np.array(c, "f")), vjp=vjp, raise_exception=False)

    assert verdict(lambda g, x, c: (g * (5 + c), (g * x).sum()))
    assert verdict(lambda g, x, c: (g * (5 + c), 0 * c)).status == "fail"
