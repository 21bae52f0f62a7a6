"""JAX's own transformations as the thing under test, with x64 off."""

import inspect
from dataclasses import dataclass

import numpy as np
import pytest

from gradcheck import gradcheck

jax = pytest.importorskip("jax")
jnp = jax.numpy
check_grads = pytest.importorskip("gradcheck.jax").check_grads

X = np.float32([0.5, -1.0, 2.0])


def quietly(*args, **options):
    return gradcheck(*args, raise_exception=False, **options)


def with_vjp(factor):
    sine = jax.custom_vjp(lambda x: jnp.sin(x))
    sine.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (factor * g * jnp.cos(x),))
    return sine


def with_jvp(slope):
    sine = jax.custom_jvp(lambda x: jnp.sin(x))
    sine.defjvp(lambda xs, ts: (sine(xs[0]), slope(xs[0]) * ts[0]))
    return sine


def test_custom_derivatives_are_judged_in_float64_without_the_user_enabling_it():
    assert gradcheck(with_vjp(1), (jnp.asarray(X),), order=2)
    assert quietly(with_vjp(1.0001), (jnp.asarray(X),)).reason == "imprecise"
    assert gradcheck(with_jvp(jnp.cos), (jnp.asarray(X),), order=2, forward_ad=True)
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize("x", [X, np.float64(X), 0.5])
def test_a_jax_function_shows_itself_by_its_result(x):
    assert gradcheck(jax.jit(jnp.tanh), (x,))
    assert quietly(with_vjp(1.01), (x,)).status == "fail"


def test_pytrees_name_their_paths():
    @jax.tree_util.register_dataclass
    @dataclass
    class Layer:
        w: jax.Array

    def fn(params):
        return {"y": params["a"] * with_vjp(2)(params["b"][0].w), "n": jnp.argmax(params["a"])}

    params = {"a": jnp.asarray(X), "b": [Layer(jnp.ones(3))]}
    assert quietly(fn, (params,)).mismatch.name == "params['b'][0].w"
    assert gradcheck(fn, (params,), wrt="params['a']").judged == 3


def test_complex_values_follow_jaxs_convention():
    z = jnp.asarray(X + 1j * X[::-1])
    assert gradcheck(lambda z: (jnp.exp(z), jnp.abs(z)), (z,), forward_ad=True)
    assert gradcheck(jnp.exp, (z,), vjp=lambda g, z: g * jnp.exp(z))
    assert quietly(jnp.exp, (z,), vjp=lambda g, z: g * jnp.exp(z).conj()).status == "fail"


def test_draws_from_a_fixed_key_are_the_same_function():
    def dropout(x):
        return x * jax.random.bernoulli(jax.random.key(0), 0.8, x.shape)

    assert gradcheck(dropout, (jnp.ones(20),)).judged == 20


def test_the_drop_in_has_jaxs_signature_and_exception():
    from jax import test_util

    ours, theirs = (inspect.signature(it).parameters.values() for it in (check_grads, test_util.check_grads))
    assert [(it.name, it.default) for it in ours] == [(it.name, it.default) for it in theirs]
    assert check_grads(jnp.sin, (X,), 2, modes=("fwd", "rev", "lin"), atol=0, eps=1) is None
    assert check_grads(with_vjp(1), (0.5,), order=3, modes=["rev"]) is None
    with pytest.raises(AssertionError, match="gradient of x"):
        check_grads(with_vjp(1.001), (X,), 1, modes=["rev"], rtol=1)

    flat = with_jvp(lambda x: jax.lax.stop_gradient(jnp.cos(x)))
    check_grads(flat, (X,), 1)
    with pytest.raises(AssertionError, match="second order"):
        check_grads(flat, (X,), 2, modes=["fwd"])
    with pytest.raises(ValueError, match="modes"):
        check_grads(jnp.sin, (X,), 1, modes=["forward"])
