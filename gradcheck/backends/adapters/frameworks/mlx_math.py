"""MLX's functions for elementwise operators, reductions and linear algebra."""

from functools import reduce

import mlx.core as mx
from mlx import nn
from onnx import helper

from gradcheck.backends.tables.conventions import over_planes, reduction
from gradcheck.backends.tables.rows import Ints, Row, Table, Tensor, require


def _cast(x: Tensor, *, to: int) -> Tensor:
    return x.astype(getattr(mx, helper.tensor_dtype_to_np_dtype(to).name.replace("bool", "bool_")))


def _divide(a: Tensor, b: Tensor) -> Tensor:
    require(mx.issubdtype(a.dtype, mx.floating), "integers")
    return mx.divide(a, b)


def _leaky_relu(x: Tensor, *, alpha: float) -> Tensor:
    require(alpha <= 1, "a slope above 1")
    return nn.leaky_relu(x, alpha)


def _mod(a: Tensor, b: Tensor, *, fmod: int) -> Tensor:
    return mx.sign(a) * mx.remainder(mx.abs(a), mx.abs(b)) if fmod else mx.remainder(a, b)


def _shrink(x: Tensor, *, bias: float, lambd: float) -> Tensor:
    require(bias in (0, lambd) and lambd >= 0, "a bias other than 0 or lambd")
    return nn.softshrink(x, lambd) if bias else nn.hard_shrink(x, lambd)


def _swish(x: Tensor, *, alpha: float) -> Tensor:
    require(alpha, "an alpha of 0")
    return nn.silu(x) if alpha == 1 else nn.silu(alpha * x) / alpha


def _gelu(x: Tensor, *, approximate: str) -> Tensor:
    return nn.gelu_approx(x) if approximate == "tanh" else nn.gelu(x)


def _norm(p: float) -> Row:
    def norm(x: Tensor, axes: Ints) -> Tensor:
        if len(axes) > 1:  # Over two axes it would be a matrix norm.
            kept = [axis for axis in range(x.ndim) if axis not in axes]
            x, axes = mx.flatten(mx.transpose(x, [*kept, *axes]), len(kept)), [-1]
        return mx.linalg.norm(x, p, axes[0])

    return norm


def _cumulative(function: Row) -> Row:
    return lambda x, axis, *, exclusive, reverse: function(
        x, axis, reverse=bool(reverse), inclusive=not exclusive
    )


def _gemm(
    a: Tensor, b: Tensor, c: Tensor = None, *, alpha: float, beta: float, transA: int, transB: int
) -> Tensor:
    require(a.ndim == b.ndim == 2, "a batch of matrices")
    a, b = a.T if transA else a, b.T if transB else b
    return alpha * mx.matmul(a, b) if c is None else mx.addmm(c, a, b, alpha, beta)


def _dft(
    x: Tensor, length: int | None = None, axis: int | None = None, *, inverse: int, onesided: int
) -> Tensor:
    require(x.dtype == mx.float32, "other floats than float32, which is all that its complex type holds")
    function = [[mx.fft.fft, mx.fft.rfft], [mx.fft.ifft, mx.fft.irfft]][inverse][onesided]
    signal = x[..., 0] if x.shape[-1] == 1 else x[..., 0] + 1j * x[..., 1]
    y = function(signal, length, (-2 if axis is None else axis) % x.ndim)
    return mx.stack([mx.real(y), mx.imag(y)], -1) if y.dtype == mx.complex64 else y[..., None]


MLX_MATH: Table = {
    "Abs": mx.abs,
    "Acos": mx.arccos,
    "Acosh": mx.arccosh,
    "Add": mx.add,
    "Asin": mx.arcsin,
    "Asinh": mx.arcsinh,
    "Atan": mx.arctan,
    "Atanh": mx.arctanh,
    "Cast": _cast,
    "CastLike": lambda x, like: x.astype(like.dtype),
    "Ceil": mx.ceil,
    "Celu": nn.celu,
    "Clip": lambda x, low=None, high=None: x if low is None and high is None else mx.clip(x, low, high),
    "Cos": mx.cos,
    "Cosh": mx.cosh,
    "CumProd": _cumulative(mx.cumprod),
    "CumSum": _cumulative(mx.cumsum),
    "DFT": _dft,
    "Det": mx.linalg.det,
    "Div": _divide,
    "Einsum": lambda *xs, equation: mx.einsum(equation.replace(" ", ""), *xs),
    "Elu": nn.elu,
    "Erf": mx.erf,
    "Exp": mx.exp,
    "Expm1": mx.expm1,
    "Floor": mx.floor,
    "GeGLU": lambda a, b, *, approximate: _gelu(a, approximate=approximate) * b,
    "Gelu": _gelu,
    "Gemm": _gemm,
    "GlobalAveragePool": lambda x: over_planes(mx.mean, x),
    "GlobalLpPool": lambda x, *, p: over_planes(_norm(p), x),
    "GlobalMaxPool": lambda x: over_planes(mx.max, x),
    "HardSigmoid": lambda x, *, alpha, beta: nn.hard_tanh(alpha * x + beta, 0.0, 1.0),
    "HardSwish": nn.hardswish,
    "LeakyRelu": _leaky_relu,
    "Log": mx.log,
    "Log1p": mx.log1p,
    "LogCumSumExp": lambda x, *, axis: mx.logcumsumexp(x, axis),
    "LogSoftmax": nn.log_softmax,
    "MatMul": mx.matmul,
    "Max": lambda *xs: reduce(mx.maximum, xs),
    "Mean": lambda *xs: mx.mean(mx.stack(mx.broadcast_arrays(*xs)), 0),
    "Min": lambda *xs: reduce(mx.minimum, xs),
    "Mish": nn.mish,
    "Mod": _mod,
    "Mul": mx.multiply,
    "Neg": mx.negative,
    "PRelu": lambda x, slope: nn.prelu(x, slope),
    "Pow": lambda x, y: mx.power(x, y).astype(x.dtype),
    "Reciprocal": mx.reciprocal,
    "ReduceL1": reduction(_norm(1)),
    "ReduceL2": reduction(_norm(2)),
    "ReduceLogSum": reduction(lambda x, axes: mx.log(mx.sum(x, axes))),
    "ReduceLogSumExp": reduction(mx.logsumexp),
    "ReduceMax": reduction(mx.max),
    "ReduceMean": reduction(mx.mean),
    "ReduceMin": reduction(mx.min),
    "ReduceProd": reduction(mx.prod),
    "ReduceSum": reduction(mx.sum),
    "ReduceSumSquare": reduction(lambda x, axes: mx.sum(mx.square(x), axes)),
    "Relu": nn.relu,
    "Round": mx.round,
    # nn.selu has constants of five digits.
    "Selu": lambda x, *, alpha, gamma: gamma * nn.elu(x, alpha),
    "Shrink": _shrink,
    "Sigmoid": mx.sigmoid,
    "Sign": mx.sign,
    "Sin": mx.sin,
    "Sinh": mx.sinh,
    "Softmax": lambda x, *, axis: mx.softmax(x, axis),
    "Softplus": nn.softplus,
    "Softsign": nn.softsign,
    "Sqrt": mx.sqrt,
    "Sub": mx.subtract,
    "Sum": lambda *xs: reduce(mx.add, xs),
    "SwiGLU": lambda a, b, *, alpha: _swish(a, alpha=alpha) * b,
    "Swish": _swish,
    "Tan": mx.tan,
    "Tanh": mx.tanh,
}
