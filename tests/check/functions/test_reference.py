"""`reference=`, `rtol=` and `atol=`."""

import re

import numpy as np
import pytest

from gradcheck import InputError, gradcheck

torch = pytest.importorskip("torch")
F = torch.nn.functional


def quietly(*args, **options):
    return gradcheck(*args, raise_exception=False, **options)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def kernel(plain, factor=1.0):
    """It takes bfloat16 alone, and works out of PyTorch's sight."""

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *arguments):
            assert all(x.dtype == torch.bfloat16 for x in arguments)
            ctx.save_for_backward(*arguments)
            return torch.from_numpy(plain(*(x.float() for x in arguments)).numpy()).bfloat16()

        @staticmethod
        def backward(ctx, g):
            gradients = torch.func.vjp(plain, *(x.float() for x in ctx.saved_tensors))[1](g.float())
            return tuple((factor * gradient).bfloat16() for gradient in gradients)

    return Kernel.apply


def norm(x, w):
    return F.rms_norm(x, w.shape, w, 1e-6)


ARGUMENTS = tuple(torch.from_numpy(x).bfloat16() for x in (normal(6, 32), normal(32, seed=1)))


@pytest.mark.parametrize("reference", [norm, lambda x, w: norm(x.float(), w.float()).to(x.dtype)])
@pytest.mark.parametrize(("factor", "wanted"), [(1, "pass"), (1.35, "fail")])
def test_a_kernel_is_judged_by_differences_on_its_reference(factor, wanted, reference):
    assert quietly(kernel(norm, factor), ARGUMENTS, reference=reference).status == wanted


def test_without_one_the_message_asks_for_it():
    result = quietly(kernel(norm), ARGUMENTS)
    assert result.status == "inconclusive" and "reference=" in result.message


def test_the_reference_gets_every_float_in_float64():
    seen = set()

    def reference(x, w, places):
        seen.add((x.dtype, w.dtype, places.dtype))
        return norm(x, w)[places]

    arguments = (*ARGUMENTS, torch.tensor([0, 2]))
    assert gradcheck(lambda x, w, places: kernel(norm)(x, w)[places], arguments, wrt="x", reference=reference)
    assert seen == {(torch.float64, torch.float64, torch.int64)}


def test_another_function_is_no_reference():
    result = quietly(kernel(norm), ARGUMENTS, reference=lambda x, w: norm(x, w) + 0.5)
    assert result.reason == "forward" and "its reference differ" in result.message
    result = quietly(kernel(norm), ARGUMENTS, reference=lambda x, w: norm(x, w)[0])
    assert result.status == "inconclusive" and "[6, 32]" in result.message
    with pytest.raises(InputError, match="the reference raised ZeroDivisionError"):
        gradcheck(kernel(norm), ARGUMENTS, reference=lambda x, w: 1 / 0)


def test_a_reference_that_ignores_an_argument_accuses_nobody():
    result = quietly(
        kernel(norm), ARGUMENTS, reference=lambda x, w: norm(x, ARGUMENTS[1].double().detach().clone())
    )
    assert result.status == "inconclusive" and "not beside it" in result.message


@pytest.mark.parametrize(("factor", "wanted"), [(1, "pass"), (1.35, "fail")])
def test_a_module_lends_its_parameters_to_a_reference_that_is_one(factor, wanted):
    class Fused(torch.nn.RMSNorm):
        def forward(self, x):
            return kernel(norm, factor)(x, self.weight)

    fused, plain = Fused(32, dtype=torch.bfloat16), torch.nn.RMSNorm(32, 1e-6)
    fused.weight.data = ARGUMENTS[1].clone()
    assert quietly(fused, ARGUMENTS[:1], weights=True, reference=plain).status == wanted
    assert fused.weight.dtype == torch.bfloat16 and torch.equal(plain.weight, torch.ones(32))


def test_second_derivatives_are_measured_on_the_reference_too():
    def cube(x, frozen):
        assert x.dtype == torch.float16
        return x**3 if not frozen else x.detach() ** 3 + 3 * x.detach() ** 2 * (x - x.detach())

    x = torch.from_numpy(normal(5)).half()
    assert gradcheck(cube, (x, False), order=2, reference=lambda x, _: x**3)
    result = quietly(cube, (x, True), order=2, reference=lambda x, _: x**3)
    assert (result.status, result.order) == ("fail", 2)


def sine(error):
    return {"vjp": lambda g, x: g * (np.cos(x) + error(x))}


@pytest.mark.parametrize("size", [9, 400, 5000])
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize(
    ("name", "error"),
    [("rtol", np.cos), ("rtol", lambda x: np.cos(x) * np.sin(99 * x)), ("atol", np.ones_like)],
)
def test_an_error_passes_up_to_what_the_caller_accepts(name, error, dtype, size):
    x = normal(size).astype(dtype)
    result = quietly(np.sin, (x,), **sine(lambda x: 9e-4 * error(x)), **{name: 1e-3})
    assert result and result.tolerated and result.judged > 0.9 * size
    assert quietly(np.sin, (x,), **sine(lambda x: 5e-3 * error(x)), **{name: 1e-3}).status == "fail"
    assert not quietly(np.sin, (x,), **sine(np.zeros_like), **{name: 1e-3}).tolerated


def test_what_a_tolerance_hides_is_not_judged():
    result = quietly(np.sin, (normal(9),), **sine(np.zeros_like), atol=5)
    assert result.status == "inconclusive" and not result.judged


def test_the_rtol_that_a_message_names_is_enough():
    inexact = sine(lambda x: 3e-6 * np.cos(x))
    result = quietly(np.sin, (normal(9),), **inexact)
    (rtol,) = re.findall(r"pass rtol=(\S+)", result.message)
    assert result.reason == "imprecise" and gradcheck(np.sin, (normal(9),), **inexact, rtol=float(rtol))
    assert "rtol" not in quietly(np.sin, (normal(9),), **sine(np.cos)).message


def test_a_model_takes_the_tolerances_too():
    class Inexact:
        def vjp(self, model, inputs, cotangents, wrt):
            return {"y": np.sin(inputs["x"])}, {"x": cotangents["y"] * np.cos(inputs["x"]) * (1 + 1e-6)}

    model = "g (double[6] x) => (double[6] y) { y = Sin(x) }"
    assert "rtol=1e-05" in quietly(model, backend=Inexact()).message
    assert gradcheck(model, backend=Inexact(), rtol=1e-5).tolerated


@pytest.mark.parametrize("options", [{"rtol": -1}, {"atol": np.nan}, {"rtol": "1e-3"}, {"reference": 3}])
def test_bad_arguments_are_named(options):
    with pytest.raises(InputError, match=next(iter(options))):
        gradcheck(torch.sin, (torch.ones(3),), **options)


def test_a_reference_that_only_meets_the_function_at_the_point_gives_no_pass():
    result = quietly(np.square, (np.ones(5),), vjp=lambda g, x: g, reference=lambda x: x)
    assert result.status == "inconclusive" and "not beside it" in result.message


@pytest.mark.parametrize("seed", range(6))
def test_a_tolerance_is_for_each_partial_derivative(seed):
    matrix, x = normal(40, 40, seed=seed), normal(40)
    near = matrix * (1 + 0.009 * np.sign(normal(40, 40, seed=9)))
    assert gradcheck(lambda x: matrix @ x, (x,), vjp=lambda g, x: g @ near, rtol=0.01, seed=seed)
    lone = sine(lambda x: 0.08 * (np.arange(16) == 2))
    assert quietly(np.sin, (np.linspace(0, 1, 16),), **lone, atol=0.01, seed=seed).status == "fail"
