"""PyTorch, JAX and MLX as backends: a failure is a fault or a convention that the framework shows alone."""

import math
from importlib import import_module

import numpy as np
import pytest

from gradcheck.catalog import STATIC, Case
from gradcheck.suite import Config, Selection, check_for

CASES = {f"{case.op}/{case.name}": case for case in Selection(Config()).cases if isinstance(case, Case)}
TESTED = {"torch": "2.13.", "torch-compile": "2.13.", "jax": "0.10.", "mlx": "0.32."}
MODULES = {"torch-compile": "torch", "mlx": "mlx.core"}


def grad(torch, function, values, dtype=None):
    x = torch.tensor(values, dtype=dtype, requires_grad=True)
    function(x).sum().backward()
    return x.grad.tolist()


def push(torch, function, values, dtype=None):
    x = torch.tensor(values, dtype=dtype)
    return torch.func.jvp(function, (x,), (torch.ones_like(x),))[1]


def singular_det(torch):
    """The gradient is the matrix of cofactors, [[4, -2], [-2, 1]]."""
    return grad(torch, torch.linalg.det, [[1.0, 2], [2, 4]]) == [[0, 0], [0, 0]]


def huge_gelu(torch):
    """The slope is 1."""
    return math.isnan(grad(torch, lambda x: torch.nn.functional.gelu(x, approximate="tanh"), 1e25))


def product_that_underflows(torch):
    """The slope is the other factor, 1e-15."""
    x, at = torch.tensor([1e-15]), torch.tensor([0])
    by_element = grad(torch, lambda u: x.scatter_reduce(0, at, u, "prod"), [1e-35])
    return by_element == grad(torch, lambda u: x.index_reduce(0, at, u, "prod"), [1e-35]) == [0]


def narrow_exponent(torch):
    """1 is taken from the exponent in float32, although the power is computed in float64."""
    n = torch.tensor([0.1])
    (slope,) = grad(torch, lambda x: x**n, [3.0], torch.float64)
    return abs(slope / (n.item() * 3 ** (n.item() - 1)) - 1) > 1e-9


def shrink_by_nothing(torch):
    """It is the identity."""
    return grad(torch, lambda x: torch.nn.functional.hardshrink(x, 0), [0.0]) == [0]


def half_precision_acosh(torch):
    """The slope is 1 / 800, which float16 holds, but not the square of 800."""
    return grad(torch, torch.acosh, 800.0, torch.float16) == 0


def large_asinh_and_acosh(torch):
    """Both slopes are 1e-22, which float32 holds, but not the square of 1e22."""
    return grad(torch, torch.asinh, 1e22) == grad(torch, torch.acosh, 1e22) == 0


def widened_tangent(torch):
    """The product is float32."""
    return push(torch, lambda x: 0.2 * x, 1.0).dtype == torch.float64


def small_log_cum_sum_exp(torch):
    """The first output is the first input, so its tangent is 1."""
    return push(torch, lambda x: x.logcumsumexp(0), [-800.0, 800.0])[0] == 0


def tangent_of_a_scattered_product(torch):
    """That of 2 * u is 2."""
    x, at = torch.tensor([2.0]), torch.tensor([0])
    return push(torch, lambda u: x.scatter_reduce(0, at, u, "prod"), [3.0]).tolist() == [0]


def overhanging_average(torch):
    """The last window holds one element, which is its average."""

    def pool(x):
        return torch.nn.functional.avg_pool1d(x, 2, ceil_mode=True)

    slopes = [grad(torch, function, [[[1.0, 2, 3]]])[0][0][2] for function in (pool, torch.compile(pool))]
    return slopes == [1, 0.5]


def large_divisor(jax):
    """The slope is -3e25 / 2e25**2 = -7.5e-26."""
    return jax.grad(lambda b: np.float32(3e25) / b)(np.float32(2e25)) == 0


def huge_jax_gelu(jax):
    """The slope is 1."""
    return math.isnan(jax.grad(jax.nn.gelu)(1e25))


def zero_to_the_zero(jax):
    """Only an integer exponent of 0 makes a constant."""
    slopes = [jax.grad(jax.lax.pow)(0.0, zero) for zero in (np.float32(0), np.int32(0))]
    return math.isnan(slopes[0]) and slopes[1] == 0


def masked_log_cum_sum_exp(jax):
    """The last output is the last input, so its tangent is 1."""
    x = np.float32([-np.inf, -np.inf, 1])
    return math.isnan(jax.jvp(jax.lax.cumlogsumexp, (x,), (np.float32([0, 0, 1]),))[1][2])


def logarithm_of_zero(torch):
    """The whole is 0 everywhere, but the logarithm in it has no slope."""
    return math.isnan(grad(torch, lambda x: (x - math.inf).logsumexp(0).exp(), [1.0])[0])


def slope(mx, function, value):
    return mx.grad(lambda x: function(x).sum())(mx.array(value)).tolist()


def unscaled_addmm(mx):
    """That of 3 * c + 2 * a @ b is 5, at ones and along c and a."""
    one = mx.ones((1, 1))
    _, (tangent,) = mx.jvp(lambda c, a: mx.addmm(c, a, one, alpha=2, beta=3), [one, one], [one, one])
    return tangent.item() == 2


def returned_twice(mx):
    """The two cotangents add up to 3."""
    _, (gradient,) = mx.vjp(lambda x: [mx.exp(x)] * 2, [mx.array(0.0)], [mx.array(1.0), mx.array(2.0)])
    return gradient.item() in (1, 2)


def celu_at_zero(mx):
    """The slope is 1 on both sides."""
    return slope(mx, import_module("mlx.nn").celu, 0.0) == 0


def prelu_at_zero(mx):
    """The slopes on its sides are 0.25 and 1."""
    return slope(mx, lambda x: import_module("mlx.nn").prelu(x, mx.array(0.25)), 0.0) == 1.25


def large_elu(mx):
    """The slope is 1."""
    return math.isnan(slope(mx, import_module("mlx.nn").elu, 100.0))


def mlx_zero_to_the_zero(mx):
    """x ** 0 is 1 everywhere."""
    return math.isnan(slope(mx, lambda x: x**0, 0.0))


def masked_mlx_log_cum_sum_exp(mx):
    """The last output is the last input, so the others have the slope 0."""
    return math.isnan(slope(mx, lambda x: mx.logcumsumexp(x)[2], [-math.inf, -math.inf, 1])[0])


def tie_in_a_scattered_maximum(mx):
    """The maximum of x and x is x."""
    return slope(mx, lambda x: x.at[mx.array([0])].maximum(x), [1.0]) == [2]


def large_mlx_divisor(mx):
    """The slope is -3e25 / 2e25**2 = -7.5e-26."""
    return slope(mx, lambda b: 3e25 / b, 2e25) == 0


def narrow_convolution(mx):
    """A kernel of 1 leaves a float64 as it is."""
    with mx.stream(mx.cpu):
        x = mx.array(np.full((1, 1, 1), 0.1), mx.float64)
        y = mx.conv_general(x, mx.ones_like(x))
        return y.dtype == mx.float64 and np.array(y).item() == float(np.float32(0.1))


def stalling_take(mx):
    """The slope is 4,000, which float16 holds. Its running sum of ones stops at 2,048."""
    gradient = mx.grad(lambda x: mx.take(x, mx.zeros(4000, mx.int32)).sum())(mx.ones(1, mx.float16))
    return gradient.item() == 2048


def through_integers(mx):
    """The function is a staircase."""
    return slope(mx, lambda x: x.astype(mx.int32).astype(mx.float32), 2.5) == 1


FAULTS = [
    ("torch", "native", "Det/singular/float32", singular_det),
    ("torch", "native", "Gelu/tanh-huge/float32", huge_gelu),
    ("torch", "native", "ScatterElements/underflow/float32", product_that_underflows),
    ("torch", "native", "ScatterND/underflow/float32", product_that_underflows),
    ("torch", "native", "Pow/narrow-exponent/float64", narrow_exponent),
    ("torch", "native", "Shrink/no-dead-zone/float64", shrink_by_nothing),
    ("torch", "native", "Acosh/edges/float16", half_precision_acosh),
    ("torch", "native", "Asinh/large/float32", large_asinh_and_acosh),
    ("torch", "native", "Acosh/large/float32", large_asinh_and_acosh),
    ("torch", "forward", "HardSigmoid/degenerate/float32", widened_tangent),
    ("torch", "forward", "LogCumSumExp/large/float32", small_log_cum_sum_exp),
    ("torch", "forward", "ScatterElements/repeated-mul/float32", tangent_of_a_scattered_product),
    ("torch-compile", "native", "AveragePool/ceil-mode-counted-pads/float32", overhanging_average),
    ("jax", "native", "Div/large-divisor/float32", large_divisor),
    ("jax", "native", "Gelu/tanh-huge/float32", huge_jax_gelu),
    ("jax", "forward", "LogCumSumExp/masked/float32", masked_log_cum_sum_exp),
    ("mlx", "forward", "Gemm/square-transA0-transB0/float32", unscaled_addmm),
    ("mlx", "native", "Exp/derived-twice/float32", returned_twice),
    ("mlx", "native", "Celu/alpha-opset12/float32", celu_at_zero),
    ("mlx", "native", "PRelu/kink/float32", prelu_at_zero),
    ("mlx", "native", "Elu/large/float32", large_elu),
    ("mlx", "native", "Pow/constant-zero/float32", mlx_zero_to_the_zero),
    ("mlx", "native", "LogCumSumExp/masked/float32", masked_mlx_log_cum_sum_exp),
    ("mlx", "native", "ScatterND/ties-max/float32", tie_in_a_scattered_maximum),
    ("mlx", "native", "Div/large-divisor/float32", large_mlx_divisor),
    ("mlx", "native", "Conv/bias/float64", narrow_convolution),
    ("mlx", "native", "Gather/sized-mean-of-many-rows/float16", stalling_take),
]
# scripts/scoring/conventions.toml has the sources which show that these are meant.
CONVENTIONS = [
    ("torch", "native", "ReduceLogSumExp/fully-masked/float32/beyond", logarithm_of_zero),
    ("jax", "native", "Pow/constant-zero/float32", zero_to_the_zero),
    ("mlx", "native", "Cast/through-integers/float32", through_integers),
]


def verdict(engine, name, dtype, pose=STATIC):
    return check_for(CASES[name], dtype, 0).examine(pose, engine)


@pytest.mark.parametrize(
    ("backend", "mode", "name", "shows"),
    [pytest.param(*row, id="-".join(row[:3])) for row in FAULTS + CONVENTIONS],
)
def test_the_framework_shows_a_failure_by_itself(engines, backend, mode, name, shows):
    engine = engines(backend, mode)
    if not engine.version.startswith(TESTED[backend]):
        pytest.skip(f"it is known in {backend} {TESTED[backend]}, and this is {engine.version}")
    op, case, *posed = name.split("/")
    assert verdict(engine, f"{op}/{case}", *posed).status == "fail"
    assert shows(pytest.importorskip(MODULES.get(backend, backend)))


@pytest.mark.parametrize(("backend", "least"), [("torch", 110), ("jax", 90)])
def test_each_operator_passes_its_first_supported_case(engines, backend, least):
    engine = engines(backend, "native")
    table = dict.fromkeys(engine.scope.operators)
    plain = {
        name: case
        for name, case in CASES.items()
        if not case.tags and "float32" in case.dtypes and case.scored(STATIC, native=True)
    }
    first = {}
    for name, case in plain.items():
        if case.op in table.keys() - first.keys():
            result = verdict(engine, name, "float32")
            first |= {} if result.status == "unsupported" else {case.op: result}
    assert {op: result for op, result in first.items() if not result} == {}
    assert len(first) >= least


@pytest.mark.parametrize(
    ("backend", "name"), [("torch", "AveragePool/dilations"), ("jax", "Resize/scales-linear-align_corners")]
)
def test_a_node_without_a_faithful_counterpart_is_unsupported(engines, backend, name):
    result = verdict(engines(backend, "native"), name, "float32")
    assert result.status == "unsupported" and "no faithful counterpart" in result.message
