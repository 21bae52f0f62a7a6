"""JAX's own transformations as the thing under test, with x64 off."""

import os
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest

from gradcheck import gradcheck

jax = pytest.importorskip("jax")
jnp = jax.numpy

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


def test_an_argument_whose_memory_is_donated_stays_with_its_caller():
    x = jnp.asarray(X)
    assert gradcheck(jax.jit(jnp.sin, donate_argnums=0), (x,)) and not x.is_deleted()


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit])
@pytest.mark.parametrize("role", ["function", "both", "reference"])
def test_float64_leaves_no_state_behind_that_breaks_a_numpy_index(wrap, role):
    places, weights = np.array([0, 2]), np.array([0.5, 3.0])

    def plain(x):
        return jnp.sin(x[places]) * weights

    fn = wrap(plain) if role != "reference" else lambda x: jnp.sin(x[::2]) * jnp.array([0.5, 3])
    reference = None if role == "function" else wrap(lambda x: plain(x))
    assert gradcheck(fn, (jnp.asarray(X),), reference=reference)
    assert jax.grad(lambda x: plain(x).sum())(X).dtype == jax.jit(lambda x: plain(x))(X).dtype == np.float32


def test_a_loop_that_takes_no_float64_is_still_measured_in_it():
    def fn(x, sine):
        return jax.lax.fori_loop(0, 3, lambda _, y: sine(y + x), jnp.zeros(3, np.float32))

    assert gradcheck(lambda x: fn(x, jnp.sin), (jnp.asarray(X),)).judged == 3
    assert quietly(lambda x: fn(x, with_vjp(1.0001)), (jnp.asarray(X),)).reason == "imprecise"


@pytest.mark.parametrize("forward_ad", [False, True])
def test_a_rule_must_give_the_functions_own_output(forward_ad):
    sine = jax.custom_jvp(lambda x: jnp.sin(x))
    sine.defjvp(lambda xs, ts: (jnp.sin(xs[0]) + 0.01, jnp.cos(xs[0]) * ts[0]))
    result = quietly(sine, (jnp.asarray(X),), forward_ad=forward_ad)
    assert result.reason == "forward" and "another output than the function" in result.message


def test_tensors_stay_on_their_devices():
    program = """
import jax, jax.numpy as jnp, numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from gradcheck import gradcheck
from gradcheck.jax import check_grads

def recording(fn):
    def run(*arrays):
        seen.update(frozenset(x.devices()) for x in arrays if not isinstance(x, jax.core.Tracer))
        return fn(*arrays)
    return run

for place in jax.devices()[2], NamedSharding(Mesh(jax.devices()[1:3], "rows"), PartitionSpec("rows")):
    x, w = (jax.device_put(np.float32(values), place) for values in ([1, 2, 3, 4], [0.5, -1, 2, 3]))
    seen = set()
    kernel = recording(lambda x, w: jnp.sin(x) * w * (float(x[0]) < 100))  # It cannot be traced.
    vjp = recording(lambda g, x, w: (g * jnp.cos(x) * w, g * jnp.sin(x)))
    jvp = lambda t, x, w: recording(lambda a, b: a * jnp.cos(x) * w + b * jnp.sin(x))(*t)
    assert gradcheck(kernel, (x, w), vjp=vjp, jvp=jvp)
    assert gradcheck(kernel, (x, w), vjp=vjp, reference=kernel)
    check_grads(recording(lambda x: jnp.sin(x) * w), (x,), 2)
    assert seen == {frozenset(x.devices())}, seen
"""
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "3"}
    done = subprocess.run(
        [sys.executable, "-W", "error::UserWarning", "-c", program], env=environment, capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()


def test_draws_from_a_fixed_key_are_the_same_function():
    def dropout(x):
        return x * jax.random.bernoulli(jax.random.key(0), 0.8, x.shape)

    assert gradcheck(dropout, (jnp.ones(20),)).judged == 20
