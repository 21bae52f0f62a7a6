"""The error bound of a measured slope covers its true error, on functions whose derivatives are known."""

import zlib
from functools import partial

import ml_dtypes
import numpy as np
import pytest

from gradcheck import gradcheck
from gradcheck.numeric import Function, precision_of
from gradcheck.numeric.differences import Differences
from gradcheck.numeric.noise import measure_noise
from gradcheck.numeric.probes import Elements
from gradcheck.numeric.projection import Projection

DTYPES = [np.float64, np.float32, np.float16, ml_dtypes.bfloat16]
SIZE = 12

# A function, its derivative, and the range of its inputs.
SMOOTH = {
    "sin": (np.sin, np.cos, (-3, 3)),
    "exp": (np.exp, np.exp, (-8, 8)),
    "log": (np.log, np.reciprocal, (1e-3, 2)),
    "tanh": (np.tanh, lambda x: np.cosh(x) ** -2, (-20, 20)),
    "cube": (lambda x: x**3, lambda x: 3 * x**2, (-2, 2)),
    "root": (np.sqrt, lambda x: 0.5 / np.sqrt(x), (1e-3, 4)),
    "wave": (lambda x: np.sin(40 * x), lambda x: 40 * np.cos(40 * x), (-1, 1)),
    "pole": (lambda x: 1 / (x + 1.01), lambda x: -((x + 1.01) ** -2), (-1, 1)),
}


def scatter(x):
    """A number from -1 to 1 that depends on every bit of `x`."""
    bits = x.view(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)
    return (bits >> np.uint64(11)) / 2.0**52 - 1


NOISES = {
    "none": lambda f, x, rng: f,
    "offset": lambda f, x, rng: partial(lambda c, x: f(x) + c, 10 ** rng.uniform(2, 10)),
    "cancelled offset": lambda f, x, rng: partial(lambda c, x: (f(x) + c) - c, 10 ** rng.uniform(2, 9)),
    "added": lambda f, x, rng: partial(lambda a, x: f(x) + a * scatter(x), 10 ** rng.uniform(-14, -6)),
    "rounded output": lambda f, x, rng: lambda x: f(x).astype(np.float32).astype(float),
    "rounded input": lambda f, x, rng: lambda x: f(x.astype(np.float32).astype(float)),
}


def measured(fn, x, dtype, eps=2.0**-52):
    function = Function(lambda batch: [fn(x[None] if batch[0] is None else batch[0])], {"x": x}, ["y"], eps)
    projection = Projection(function, {"y": np.ones(x.size)}, np.inf)
    differences = Differences(projection, precision_of(dtype), partial(measure_noise, projection))
    probes = Elements(function, "x", np.arange(x.size))
    return differences.measure(probes), differences.climb(probes)[0]


def draw(name, dtype, *keys):
    rng = np.random.default_rng(zlib.crc32(repr((name, np.dtype(dtype).name, keys)).encode()))
    return rng, rng.uniform(*SMOOTH[name][2], SIZE).astype(dtype).astype(float)


def assert_covered(slopes, true):
    """No slope at all is an honest answer, but it must be a rare one."""
    known = np.isfinite(slopes.value)
    assert known.mean() > 0.5
    missed = known & (slopes.excess(true) > slopes.bound + 4e-16 * np.abs(true))
    assert not missed.any(), (true[missed], slopes.select(missed))


def noisy_problem(name, noise, dtype, seed):
    f, slope, _ = SMOOTH[name]
    rng, x = draw(name, dtype, noise, seed)
    return NOISES[noise](f, x, rng), x, slope(x)


def kinked_problem(name, noise, dtype, seed):
    """A kink of any strength beside each element, at any distance down to a few units in its last place."""
    f, slope, _ = SMOOTH[name]
    rng, x = draw(name, dtype, noise, seed, "kink")
    nearest = np.log10(4 * max(precision_of(dtype).eps, 1e-12))
    at = x + np.maximum(np.abs(x), 1e-3) * 10 ** rng.uniform(nearest, 0, SIZE) * rng.choice([-1, 1], SIZE)
    strength = 10 ** rng.uniform(-3, 1, SIZE) * rng.choice([-1, 1], SIZE)
    fn = NOISES[noise](lambda x: f(x) + strength * np.abs(x - at), x, rng)
    return fn, x, slope(x) + strength * np.sign(x - at)


@pytest.fixture(autouse=True)
def quiet():
    with np.errstate(all="ignore"):
        yield


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize("problem", [noisy_problem, kinked_problem])
def test_the_ladders_bound_covers_the_true_error(problem, noise, dtype):
    for name in SMOOTH:
        fn, x, true = problem(name, noise, dtype, 0)
        assert_covered(measured(fn, x, dtype)[1], true)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("problem", [noisy_problem, kinked_problem])
def test_without_noise_the_cheapest_bound_covers_it_too(problem, dtype):
    for name in SMOOTH:
        fn, x, true = problem(name, "none", dtype, 0)
        assert_covered(measured(fn, x, dtype)[0], true)


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("name", ["sin", "exp", "log", "tanh", "cube", "root"])
def test_the_bound_covers_a_function_that_takes_only_its_own_type(name, dtype):
    f, slope, _ = SMOOTH[name]
    x, eps = draw(name, dtype)[1], precision_of(dtype).eps
    assert_covered(measured(lambda x: f(x.astype(dtype)).astype(float), x, dtype, eps)[0], slope(x))


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize("name", SMOOTH)
def test_through_noise_a_right_gradient_never_fails_and_a_wrong_one_never_passes(name, noise):
    fn, x, true = noisy_problem(name, noise, np.float64, 1)
    right = gradcheck(fn, x, vjp=lambda g, x: g * true, raise_exception=False)
    wrong = gradcheck(fn, x, vjp=lambda g, x: 1.01 * g * true, raise_exception=False)
    assert right.status in ("pass", "inconclusive")
    assert wrong.status in ("fail", "inconclusive")


def test_the_bound_is_tight_where_the_function_is_tame():
    x = draw("sin", np.float64)[1]
    assert all(slopes.bound.max() < 1e-9 for slopes in measured(np.sin, x, np.float64))
