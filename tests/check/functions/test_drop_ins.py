"""A drop-in breaks no passing test without a confirmed fault, and is never weaker than its peer."""

import inspect
import warnings
from functools import partial

import numpy as np
import pytest

from gradcheck import UnconfirmedWarning

torch, jax = pytest.importorskip("torch"), pytest.importorskip("jax")
for_torch, for_jax = pytest.importorskip("gradcheck.torch"), pytest.importorskip("gradcheck.jax")
jnp, Wrong = jax.numpy, for_torch.GradcheckError

pytestmark = pytest.mark.filterwarnings("error::gradcheck.UnconfirmedWarning")
either_mode = pytest.mark.parametrize("fast_mode", [False, True])
X = np.float32([0.5, -1.0, 2.0])


def leaf(*values, dtype=torch.float64):
    return torch.tensor(values or (0.3, 0.9, 0.5), dtype=dtype, requires_grad=True)


def off_by(factor, scale=1.0):
    return lambda x: scale * (factor * x.exp() + (1 - factor) * x.exp().detach())


def sine(backward):
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, angle):
            ctx.save_for_backward(angle)
            return angle.sin()

        @staticmethod
        def backward(ctx, g):
            return backward(g, *ctx.saved_tensors)

    return Sine.apply


def with_vjp(factor):
    sine = jax.custom_vjp(lambda x: jnp.sin(x))
    sine.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (factor * g * jnp.cos(x),))
    return sine


@pytest.mark.parametrize("name", ["gradcheck", "gradgradcheck", "check_grads", "check_jvp", "check_vjp"])
def test_they_have_their_peers_signatures(name):
    from jax import test_util

    modules = (for_torch, torch.autograd) if hasattr(for_torch, name) else (for_jax, test_util)
    ours, theirs = (inspect.signature(getattr(module, name)).parameters.values() for module in modules)
    assert [(p.name, p.kind, p.default) for p in ours] == [(p.name, p.kind, p.default) for p in theirs]


@either_mode
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("fn", [torch.erf, torch.relu, torch.abs, torch.amax, lambda x: (30 * x).tanh()])
def test_a_right_gradient_is_confirmed_without_a_word(fn, dtype, fast_mode):
    x = leaf(0.0, 0.02, 0.02, -0.04, -0.3, dtype=dtype)
    assert for_torch.gradcheck(fn, x, fast_mode=fast_mode) is True


@either_mode
@pytest.mark.parametrize(
    ("fn", "options"),
    [
        (off_by(1.0001), {}),
        (off_by(2, 1e-7), {}),
        (off_by(1.1), {"rtol": 0.05}),
        (off_by(2, 1e-3), {"atol": 1e-5}),
        (sine(lambda g, x: g.view(-1).contiguous().view(3) * x.cos() * (g.stride() == (1,))), {}),
    ],
)
def test_a_wrong_gradient_raises_unless_the_caller_accepts_it(fn, options, fast_mode):
    with pytest.raises(Wrong, match="gradient of"):
        for_torch.gradcheck(fn, (leaf(),), fast_mode=fast_mode, **options)
    assert for_torch.gradcheck(fn, (leaf(),), fast_mode=fast_mode, raise_exception=False, **options) is False


@either_mode
def test_one_wrong_element_raises_among_many_that_the_caller_accepts(fast_mode):
    factors = torch.full((3000,), 1.00001, dtype=torch.float64).index_fill(0, torch.tensor(7), 1.5)
    x = torch.linspace(0, 1, 3000, dtype=torch.float64, requires_grad=True)
    with pytest.raises(Wrong, match=r"x\[7\]"):
        for_torch.gradcheck(off_by(factors), (x,), rtol=1e-4, fast_mode=fast_mode)


@either_mode
@pytest.mark.parametrize(
    ("fn", "options", "why"),
    [
        (off_by(1 + 1e-6), {}, "imprecise"),
        (off_by(1.01), {"rtol": 0.05}, "imprecise"),
        (sine(lambda g, x: g * x.cos() + 0.009 * g.sum()), {"atol": 0.01}, "imprecise"),
        (off_by(2, 1e-7), {"atol": 1e-5}, "inconclusive|imprecise"),
        (torch.sin, {"check_forward_ad": True, "check_batched_forward_grad": True}, "batched_forward"),
        (lambda x: x.argmax(), {}, "no float"),
    ],
)
def test_what_is_neither_confirmed_nor_refuted_is_left_to_the_peer(fn, options, why, fast_mode):
    with pytest.warns(UnconfirmedWarning, match=f"torch.autograd.gradcheck decided.*({why})") as caught:
        assert for_torch.gradcheck(fn, (leaf(),), fast_mode=fast_mode, **options) is True
    assert [warning.filename for warning in caught] == [__file__]


def test_the_peer_may_still_object():
    noisy = sine(lambda g, x: g * x.cos() * (1 + 1e-7 * torch.rand_like(x)))
    with pytest.warns(UnconfirmedWarning), pytest.raises(Wrong, match="not reentrant"):
        for_torch.gradcheck(noisy, (leaf(),))
    with pytest.warns(UnconfirmedWarning), pytest.raises(Wrong, match="Jacobian mismatch"):
        for_torch.gradcheck(off_by(1 + 1e-6), (leaf(),), rtol=1e-8, atol=0)
    with pytest.warns(UnconfirmedWarning), pytest.raises(ValueError, match="require gradient"):
        for_torch.gradcheck(torch.sin, leaf().detach())


def test_the_functions_own_exception_comes_through():
    with pytest.raises(RuntimeError, match="invalid for input of size 3"):
        for_torch.gradcheck(lambda x: x.view(2, 2), (leaf(),), raise_exception=False)
    with pytest.raises(RuntimeError, match="in-place"):
        for_torch.gradcheck(lambda x: x.sin_(), (leaf(),))
    with pytest.raises(TypeError, match="reshape"):
        for_jax.check_grads(lambda x: jnp.reshape(x, (2, 2)), (X,), 1)


def test_the_functions_own_warnings_come_through_once():
    def deprecated(x):
        warnings.warn("use another", DeprecationWarning, stacklevel=1)
        return x.sin()

    with pytest.warns(DeprecationWarning, match="use another") as caught:
        assert for_torch.gradcheck(deprecated, (leaf(),))
    assert len(caught) == 1


def test_a_pass_with_most_elements_unjudged_warns():
    with pytest.warns(UnconfirmedWarning, match="most elements"):
        assert for_torch.gradcheck(torch.sqrt, (leaf(0.0, 0.0, 4.0),))


def test_arguments_that_are_not_marked_are_no_reason_to_warn():
    assert for_torch.gradcheck(torch.mul, (leaf(), torch.ones(50, 3)), check_batched_grad=True)


def test_a_jvp_is_also_asked_with_absent_tangents():
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b):
            ctx.set_materialize_grads(False)
            ctx.save_for_forward(a, b)
            return a * b

        @staticmethod
        def jvp(ctx, ta, tb):
            a, b = ctx.saved_tensors
            return ta * b + tb * a if ta is not None and tb is not None else 0 * a

    with pytest.raises(Wrong, match="absent tangents"):
        for_torch.gradcheck(Product.apply, (leaf(), leaf()), check_forward_ad=True, check_backward_ad=False)


def test_second_derivatives():
    x = leaf()
    assert for_torch.gradgradcheck(torch.sin, (x,), gen_non_contig_grad_outputs=True, check_fwd_over_rev=True)
    assert for_torch.gradgradcheck(torch.sin, (x,), leaf(1, -2, 3))
    flat = sine(lambda g, x: g * x.detach().cos())
    assert for_torch.gradcheck(flat, (x,))
    with pytest.raises(Wrong, match="gradient of angle"):
        for_torch.gradgradcheck(flat, (x,))


def test_jaxs_modes_and_orders():
    assert for_jax.check_grads(jnp.sin, (X,), 2, modes=("fwd", "rev", "lin"), atol=0, eps=1) is None
    assert for_jax.check_grads(with_vjp(1), (0.5,), order=3, modes=["rev"]) is None
    with pytest.warns(UnconfirmedWarning, match="modes"):
        for_jax.check_grads(jnp.sin, (X,), 1, modes=["forward"])


@pytest.mark.parametrize("frozen", ["slope", "output"])
def test_what_a_rule_freezes_shows_at_second_order(frozen):
    stop = {"slope": lambda x: x, "output": lambda x: x} | {frozen: jax.lax.stop_gradient}
    sine = jax.custom_jvp(lambda x: jnp.sin(x))
    sine.defjvp(lambda xs, ts: (stop["output"](jnp.sin(xs[0])), stop["slope"](jnp.cos(xs[0])) * ts[0]))
    for_jax.check_grads(sine, (X,), 1)
    with pytest.raises(AssertionError, match="second order"):
        for_jax.check_grads(sine, (X,), 2, modes=["fwd"])


@pytest.mark.parametrize("rtol", [0.05, {np.float32: 0.05, np.float64: 1e-9}])
def test_jaxs_tolerances_are_for_one_element(rtol):
    with pytest.warns(UnconfirmedWarning, match="jax.test_util.check_grads decided"):
        for_jax.check_grads(with_vjp(1.01), (X,), 1, ["rev"], rtol=rtol)
    with pytest.raises(AssertionError, match="gradient of x"):
        for_jax.check_grads(with_vjp(1.1), (X,), 1, ["rev"], rtol=rtol)


@pytest.mark.parametrize("args", [(X,), (X, {"w": 2 * X})])
@pytest.mark.parametrize("mode", ["vjp", "jvp"])
def test_a_given_vjp_or_jvp_is_held_against_the_function(mode, args):
    def fn(x, more=None, factor=1.0, shift=0.0):
        return [factor * jnp.sin(x) + shift, jnp.cos(more["w"] if more else x)]

    def check(**changes):
        given = partial(getattr(jax, mode), partial(fn, **changes))
        getattr(for_jax, f"check_{mode}")(fn, given, args, err_msg="my own words")

    check()
    with pytest.raises(AssertionError, match=r"(?s)another output.*my own words"):
        check(shift=0.01)
    with pytest.raises(AssertionError, match="gradient of x"):
        check(factor=1.01, shift=-0.01 * np.sin(X))


@pytest.mark.parametrize("modes", [["fwd"], ["rev"], ["fwd", "rev"]])
def test_a_large_output_does_not_drown_a_small_one(modes):
    def fn(factor):
        return lambda x: (1e6 * x, factor * jnp.sin(x) + (1 - factor) * jax.lax.stop_gradient(jnp.sin(x)))

    for_jax.check_grads(fn(1), (X,), 1, modes)
    with pytest.raises(AssertionError, match="far smaller"):
        for_jax.check_grads(fn(1.1), (X,), 1, modes)


def test_a_few_nans_are_not_passed_in_silence():
    with pytest.warns(UnconfirmedWarning, match="NaN"), pytest.raises(Wrong):
        for_torch.gradcheck(lambda x: x.exp().log1p(), (leaf(800, 1, 2),))


def test_a_cotangent_may_be_an_input_or_a_constant():
    x = leaf()
    assert for_torch.gradgradcheck(torch.exp, (x,), (x,))
    by_the_input_alone = sine(lambda g, x: g.detach() * x.cos())
    assert for_torch.gradgradcheck(by_the_input_alone, (x,), (x.detach(),))
    assert not for_torch.gradgradcheck(by_the_input_alone, (x,), raise_exception=False)


def test_a_tensor_in_a_container_may_be_meant_as_a_constant():
    with pytest.warns(UnconfirmedWarning, match=r"settings\['gain'\]"):
        assert for_torch.gradcheck(
            lambda x, settings: x * settings["gain"].item(), (leaf(), {"gain": leaf(2)})
        )


def test_a_given_vjp_must_return_the_functions_outputs_in_their_form():
    with pytest.raises(AssertionError, match="shape"):
        for_jax.check_vjp(jnp.sum, lambda x: (x.sum(keepdims=True), lambda g: (g * jnp.ones(3),)), (X,))


def test_a_tolerance_may_be_given_for_an_outputs_type():
    turn = jax.custom_jvp(lambda x: jnp.exp(1j * x))
    turn.defjvp(lambda xs, ts: (turn(*xs), 1.01j * ts[0] * turn(*xs)))
    with pytest.warns(UnconfirmedWarning):
        for_jax.check_grads(turn, (X,), 1, ["fwd"], rtol={np.complex64: 0.05})


def test_an_empty_input_and_forward_mode_alone_are_confirmed():
    assert for_torch.gradcheck(torch.sin, torch.zeros(0, requires_grad=True))
    assert for_torch.gradcheck(torch.sin, leaf(), eps=1, atol=0, check_forward_ad=True) is True
    assert for_torch.gradcheck(torch.sin, leaf(), check_backward_ad=False, check_forward_ad=True)


def test_a_sparse_input_that_is_not_masked_is_left_to_the_peer():
    x = torch.rand(2, 2, dtype=torch.float64).to_sparse().requires_grad_()
    with pytest.warns(UnconfirmedWarning, match="masked"):
        assert for_torch.gradcheck(torch.sparse.sum, x)
