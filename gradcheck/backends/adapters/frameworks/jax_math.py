"""JAX's functions for elementwise operators, reductions and linear algebra."""

from functools import reduce

import jax
import numpy as np
from jax import lax, nn
from jax import numpy as jnp
from onnx import helper

from gradcheck.backends.tables.conventions import over_planes, reduction
from gradcheck.backends.tables.rows import Row, Table, Tensor, binary, require, unary


def _swish(x: Tensor, *, alpha: float) -> Tensor:
    require(alpha, "an alpha of 0")
    return nn.silu(x) if alpha == 1 else nn.silu(alpha * x) / alpha


def _gelu(x: Tensor, *, approximate: str) -> Tensor:
    return nn.gelu(x, approximate == "tanh")


def _norm(p: float) -> Row:
    return lambda x, axes: jnp.linalg.vector_norm(x, axis=axes, ord=p)


def _cumulative(function: Row) -> Row:
    def row(x: Tensor, axis: int, *, exclusive: int, reverse: int) -> Tensor:
        y = function(jnp.flip(x, axis) if reverse else x, axis=axis, include_initial=bool(exclusive))
        y = lax.slice_in_dim(y, 0, x.shape[axis], axis=axis)
        return jnp.flip(y, axis) if reverse else y

    return row


def _gemm(
    a: Tensor, b: Tensor, c: Tensor = None, *, alpha: float, beta: float, transA: int, transB: int
) -> Tensor:
    y = alpha * jnp.matmul(a.mT if transA else a, b.mT if transB else b)
    return y if c is None else y + beta * c


def _dft(
    x: Tensor, length: int | None = None, axis: int | None = None, *, inverse: int, onesided: int
) -> Tensor:
    require(x.dtype.itemsize > 2, "16-bit floats")
    function = [[jnp.fft.fft, jnp.fft.rfft], [jnp.fft.ifft, jnp.fft.irfft]][inverse][onesided]
    signal = x[..., 0] if x.shape[-1] == 1 else lax.complex(x[..., 0], x[..., 1])
    y = function(signal, length, (-2 if axis is None else axis) % x.ndim)
    return jnp.stack([y.real, y.imag], -1) if jnp.iscomplexobj(y) else y[..., None]


JAX_MATH: Table = {
    "Abs": unary(jnp.abs),
    "Acos": unary(jnp.acos),
    "Acosh": unary(jnp.acosh),
    "Add": binary(jnp.add),
    "And": binary(jnp.logical_and),
    "Asin": unary(jnp.asin),
    "Asinh": unary(jnp.asinh),
    "Atan": unary(jnp.atan),
    "Atanh": unary(jnp.atanh),
    "Cast": lambda x, *, to: x.astype(helper.tensor_dtype_to_np_dtype(to)),
    "CastLike": lambda x, like: x.astype(like.dtype),
    "Ceil": unary(jnp.ceil),
    "Celu": lambda x, *, alpha: nn.celu(x, alpha),
    "Clip": lambda x, min=None, max=None: jnp.clip(x, min, max),
    "Cos": unary(jnp.cos),
    "Cosh": unary(jnp.cosh),
    "CumProd": _cumulative(jnp.cumulative_prod),
    "CumSum": _cumulative(jnp.cumulative_sum),
    "DFT": _dft,
    "Det": unary(jnp.linalg.det),
    "Div": lambda a, b: lax.div(*jnp.broadcast_arrays(a, b)),
    "Einsum": lambda *xs, equation: jnp.einsum(equation.replace(" ", ""), *xs),
    "Elu": lambda x, *, alpha: nn.elu(x, alpha),
    "Equal": binary(jnp.equal),
    "Erf": unary(jax.scipy.special.erf),
    "Exp": unary(jnp.exp),
    "Expm1": unary(jnp.expm1),
    "Floor": unary(jnp.floor),
    "GeGLU": lambda a, b, *, approximate: _gelu(a, approximate=approximate) * b,
    "Gelu": _gelu,
    "Gemm": _gemm,
    "GlobalAveragePool": lambda x: over_planes(jnp.mean, x),
    "GlobalLpPool": lambda x, *, p: over_planes(_norm(p), x),
    "GlobalMaxPool": lambda x: over_planes(jnp.max, x),
    "Greater": binary(jnp.greater),
    "GreaterOrEqual": binary(jnp.greater_equal),
    # nn.hard_sigmoid is relu6(x + 3) / 6.
    "HardSigmoid": lambda x, *, alpha, beta: nn.hard_sigmoid(6 * (alpha * x + beta) - 3),
    "HardSwish": unary(nn.hard_swish),
    "LeakyRelu": lambda x, *, alpha: nn.leaky_relu(x, alpha),
    "Less": binary(jnp.less),
    "LessOrEqual": binary(jnp.less_equal),
    "Log": unary(jnp.log),
    "Log1p": unary(jnp.log1p),
    "LogCumSumExp": lambda x, *, axis: lax.cumlogsumexp(x, axis % x.ndim),
    "LogSoftmax": lambda x, *, axis: nn.log_softmax(x, axis),
    "MatMul": binary(jnp.matmul),
    "Max": lambda *xs: reduce(jnp.maximum, xs),
    "Mean": lambda *xs: jnp.stack(jnp.broadcast_arrays(*xs)).mean(0),
    "Min": lambda *xs: reduce(jnp.minimum, xs),
    "Mish": unary(nn.mish),
    "Mod": lambda a, b, *, fmod: jnp.fmod(a, b) if fmod else jnp.remainder(a, b),
    "Mul": binary(jnp.multiply),
    "Neg": unary(jnp.negative),
    "Not": unary(jnp.logical_not),
    "Or": binary(jnp.logical_or),
    "PRelu": binary(nn.leaky_relu),
    "Pow": lambda x, y: jnp.power(x, y).astype(x.dtype),
    "Reciprocal": unary(jnp.reciprocal),
    "ReduceL1": reduction(_norm(1)),
    "ReduceL2": reduction(_norm(2)),
    "ReduceLogSum": reduction(lambda x, axes: jnp.log(x.sum(axes))),
    "ReduceLogSumExp": reduction(nn.logsumexp),
    "ReduceMax": reduction(lambda x, axes: jnp.max(x, axes, initial=None if x.size else -np.inf)),
    "ReduceMean": reduction(jnp.mean),
    "ReduceMin": reduction(lambda x, axes: jnp.min(x, axes, initial=None if x.size else np.inf)),
    "ReduceProd": reduction(jnp.prod),
    "ReduceSum": reduction(jnp.sum),
    "ReduceSumSquare": reduction(lambda x, axes: jnp.square(x).sum(axes)),
    "Relu": unary(nn.relu),
    "Round": unary(jnp.round),
    # nn.selu has float64's constants, and ONNX's attributes are float32.
    "Selu": lambda x, *, alpha, gamma: gamma * nn.elu(x, alpha),
    "Sigmoid": unary(nn.sigmoid),
    "Sign": unary(jnp.sign),
    "Sin": unary(jnp.sin),
    "Sinh": unary(jnp.sinh),
    "Softmax": lambda x, *, axis: nn.softmax(x, axis),
    "Softplus": unary(nn.softplus),
    "Softsign": unary(nn.soft_sign),
    "Sqrt": unary(jnp.sqrt),
    "Sub": binary(jnp.subtract),
    "Sum": lambda *xs: reduce(jnp.add, xs),
    "SwiGLU": lambda a, b, *, alpha: _swish(a, alpha=alpha) * b,
    "Swish": _swish,
    "Tan": unary(jnp.tan),
    "Tanh": unary(jnp.tanh),
}
