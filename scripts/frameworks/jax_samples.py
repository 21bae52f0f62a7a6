"""Functions of `jax.numpy`, `jax.nn` and `jax.scipy`, at inputs inside their domains."""

import zlib
from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import jax.scipy as jsp
import numpy as np
from jax import nn
from jax.test_util import check_grads

from frameworks import DTYPES, LEAST_GRADIENT, Sample

# Faults of JAX, by function or by function and dtype. tests/scripts confirms each with JAX alone.
FAULTS = {"scipy.special.spence": "its reverse-mode gradient is NaN between 1 and 2"}
CONVENTIONS: dict[str, str] = {}

_MODULES = {
    "numpy": jnp,
    "numpy.linalg": jnp.linalg,
    "numpy.fft": jnp.fft,
    "nn": nn,
    "scipy.special": jsp.special,
    "scipy.linalg": jsp.linalg,
    "scipy.signal": jsp.signal,
    "scipy.fft": jsp.fft,
    "scipy.integrate": jsp.integrate,
    "scipy.stats": jsp.stats,
}
_DRAWS = {
    "x": lambda rng: 1.5 * rng.normal(size=(3, 4)),
    "v": lambda rng: rng.normal(size=6),
    "3": lambda rng: rng.normal(size=(2, 3)),
    "m": lambda rng: rng.normal(size=(4, 4)),
    "spd": lambda rng: (a := rng.normal(size=(4, 4))) @ a.T + np.eye(4),
    "pos": lambda rng: rng.uniform(0.2, 4, (3, 4)),
    "unit": lambda rng: rng.uniform(0.05, 0.95, (3, 4)),
    "big": lambda rng: rng.uniform(1.2, 5, (3, 4)),
    "heads": lambda rng: rng.normal(size=(1, 4, 2, 3)),
}
# By module and the kinds of their arguments.
_LISTED = {
    ("numpy", "x"): "abs arcsinh arctan average cbrt cos cosh cov corrcoef cumprod cumsum deg2rad diag "
    "diagonal diff ediff1d exp exp2 expm1 flip gradient i0 max mean median min nanmean nanstd nansum "
    "negative prod ptp rot90 sin sinc sinh sort square std sum tan tanh trace transpose trapezoid tril "
    "triu unwrap var",
    ("numpy", "pos"): "log log10 log1p log2 reciprocal sqrt",
    ("numpy", "unit"): "arccos arcsin arctanh",
    ("numpy", "big"): "arccosh",
    ("numpy", "v"): "poly polyder polyint vander",
    ("numpy", "x x"): "add append arctan2 copysign divide fmax fmod hypot inner kron logaddexp logaddexp2 "
    "maximum minimum multiply outer remainder subtract vdot vecdot",
    ("numpy", "pos x"): "float_power power",
    ("numpy", "v v"): "convolve correlate dot polymul polyval",
    ("numpy", "3 3"): "cross",
    ("numpy", "m m"): "matmul tensordot",
    ("numpy.linalg", "m"): "cond det eigh eigvalsh inv matrix_norm norm pinv qr slogdet svdvals vector_norm",
    ("numpy.linalg", "spd"): "cholesky",
    ("numpy.linalg", "m m"): "solve",
    ("numpy.fft", "x"): "fft fft2 fftshift hfft ifft irfft rfft rfft2",
    ("nn", "x"): "celu elu gelu glu hard_sigmoid hard_silu hard_tanh leaky_relu log_sigmoid log_softmax "
    "logsumexp mish relu relu6 selu sigmoid silu soft_sign softmax softplus sparse_plus sparse_sigmoid "
    "squareplus standardize",
    ("nn", "heads heads heads"): "dot_product_attention",
    ("scipy.special", "x"): "erf erfc expit i0 i0e i1 i1e log_ndtr log_softmax ndtr softmax",
    ("scipy.special", "pos"): "digamma entr exp1 expi gamma gammaln spence",
    ("scipy.special", "unit"): "erfinv logit ndtri",
    ("scipy.special", "pos pos"): "beta betaln gammainc gammaincc kl_div poch rel_entr xlog1py xlogy",
    ("scipy.linalg", "m"): "block_diag det expm inv lu",
    ("scipy.linalg", "v"): "toeplitz",
    ("scipy.linalg", "spd m"): "solve solve_triangular",
    ("scipy.signal", "m m"): "convolve2d correlate2d fftconvolve",
    ("scipy.signal", "x"): "detrend",
    ("scipy.fft", "x"): "dct dctn idct",
    ("scipy.integrate", "x x"): "trapezoid",
    ("scipy.stats", "x x pos"): "norm.cdf norm.logcdf norm.logpdf norm.pdf cauchy.cdf cauchy.logpdf "
    "laplace.logpdf logistic.cdf logistic.logpdf",
    ("scipy.stats", "x pos"): "t.logpdf vonmises.logpdf",
    ("scipy.stats", "pos pos"): "chi2.logpdf gamma.logpdf",
    ("scipy.stats", "unit pos pos"): "beta.logpdf",
    ("scipy.stats", "x"): "sem",
}
_FUNCTIONS = {
    f"{module}.{name}": (module, name, kinds)
    for (module, kinds), names in _LISTED.items()
    for name in names.split()
}


@partial(jax.custom_vjp, nondiff_argnums=(1,))
def spoilt(x, twin):
    """The identity, with a gradient that is 1 % too large: everywhere, or at its largest element."""
    return x


def _spoilt_backward(twin, _, g):
    largest = jnp.arange(g.size).reshape(g.shape) == jnp.abs(g).argmax()
    return (jnp.where(largest | (twin == "times 1.01"), 1.01 * g, g),)


spoilt.defvjp(lambda x, twin: (x, None), _spoilt_backward)


def names() -> list[str]:
    return list(_FUNCTIONS)


def samples(name: str, count: int, seed: int) -> Iterator[Sample]:
    module, path, kinds = _FUNCTIONS[name]
    function = _MODULES[module]
    for part in path.split("."):
        function = getattr(function, part)

    def call(*arrays, twin="right"):
        return function(*(x if twin == "right" else spoilt(x, twin) for x in arrays))

    for index, dtype in ((index, dtype) for dtype in DTYPES for index in range(count)):
        rng = np.random.default_rng([seed, index, zlib.crc32(name.encode())])
        with jax.enable_x64(dtype == "float64"):  # For as long as the sample is in use.
            args = tuple(jnp.asarray(_DRAWS[kind](rng), dtype) for kind in kinds.split())
            outputs, back = jax.vjp(call, *args)
            gradients = back(
                jax.tree.map(lambda y, rng=rng: jnp.asarray(rng.normal(size=y.shape), y.dtype), outputs)
            )
            moves = any((jnp.abs(g) > LEAST_GRADIENT).any() for g in gradients)
            yield Sample(
                name, index, dtype, args, moves, lambda twin: partial(call, twin=twin), partial(_peer, args)
            )


def _peer(args, fn) -> str:
    try:
        check_grads(fn, args, order=1, modes=["rev"])
    except AssertionError:
        return "fail"
    return "pass"
