"""PyTorch's functions for elementwise operators, reductions and linear algebra."""

from functools import reduce
from typing import Any

import numpy as np
import torch
from onnx import helper
from torch.nn import functional

from gradcheck.backends.tables.conventions import over_planes, reduction
from gradcheck.backends.tables.rows import (
    Ints,
    Row,
    Table,
    Tensor,
    binary,
    require,
    unary,
)

# From here on log(1 + exp(x)) is x in float64. PyTorch's default of 20 is a choice of less accuracy.
_SOFTPLUS_THRESHOLD = 37


def _divide(a: Tensor, b: Tensor) -> Tensor:
    return torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc")


def _hard_sigmoid(x: Tensor, *, alpha: float, beta: float) -> Tensor:
    # In float64, ONNX's slope of a rounded sixth is not that of hardsigmoid's outputs.
    if (alpha, beta) == (float(np.float32(1 / 6)), 0.5) and x.dtype != torch.float64:
        return functional.hardsigmoid(x)
    return functional.hardtanh(alpha * x + beta, 0, 1)


def _shrink(x: Tensor, *, bias: float, lambd: float) -> Tensor:
    require(bias in (0, lambd) and lambd >= 0, "a bias other than 0 or lambd")
    return functional.softshrink(x, lambd) if bias else functional.hardshrink(x, lambd)


def _swish(x: Tensor, *, alpha: float) -> Tensor:
    require(alpha, "an alpha of 0")
    return functional.silu(x) if alpha == 1 else functional.silu(alpha * x) / alpha


def _prelu(x: Tensor, slope: Tensor) -> Tensor:
    if slope.numel() == 1:
        return functional.prelu(x, slope.reshape(1))
    return functional.prelu(x.reshape(1, -1), slope.expand_as(x).reshape(-1)).reshape(x.shape)


def _clip(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    return x.clone() if min is None and max is None else torch.clamp(x, min, max)


def _product(x: Tensor, axes: Ints) -> Tensor:
    return torch.prod(x.movedim(axes, tuple(range(len(axes)))).flatten(0, len(axes) - 1), 0)


def _norm(p: float) -> Row:
    return lambda x, axes: torch.linalg.vector_norm(x, p, axes)


def _cumulative(function: Row, neutral: int) -> Row:
    def row(x: Tensor, axis: int, *, exclusive: int, reverse: int) -> Tensor:
        x = x.flip(axis) if reverse else x
        if exclusive:
            x = functional.pad(x.movedim(axis, -1), (1, 0), value=neutral)[..., :-1].movedim(-1, axis)
        return function(x, axis).flip(axis) if reverse else function(x, axis)

    return row


def _gemm(
    a: Tensor, b: Tensor, c: Tensor = None, *, alpha: float, beta: float, transA: int, transB: int
) -> Tensor:
    require(a.ndim == b.ndim == 2, "a batch of matrices")
    a, b = a.T if transA else a, b.T if transB else b
    return alpha * torch.mm(a, b) if c is None else torch.addmm(c, a, b, alpha=alpha, beta=beta)


def _as_complex(x: Tensor) -> Tensor:
    return x[..., 0] if x.shape[-1] == 1 else torch.complex(x[..., 0], x[..., 1])


def _dft(
    x: Tensor, length: int | None = None, axis: int | None = None, *, inverse: int, onesided: int
) -> Tensor:
    function = [[torch.fft.fft, torch.fft.rfft], [torch.fft.ifft, torch.fft.irfft]][inverse][onesided]
    y = function(_as_complex(x), length, (-2 if axis is None else axis) % x.ndim)
    return torch.view_as_real(y.resolve_conj()) if y.is_complex() else y[..., None]


def _stft(x: Tensor, hop: int, window: Tensor = None, length: int | None = None, *, onesided: int) -> Tensor:
    size = length or (x.shape[1] if window is None else len(window))
    window = x.new_ones(size) if window is None else window
    y = torch.stft(
        _as_complex(x), size, hop, window=window, center=False, onesided=bool(onesided), return_complex=True
    )
    return torch.view_as_real(y.swapaxes(1, 2))


TORCH_MATH: Table = {
    "Abs": unary(torch.abs),
    "Acos": unary(torch.acos),
    "Acosh": unary(torch.acosh),
    "Add": binary(torch.add),
    "And": binary(torch.logical_and),
    "Asin": unary(torch.asin),
    "Asinh": unary(torch.asinh),
    "Atan": unary(torch.atan),
    "Atanh": unary(torch.atanh),
    "Cast": lambda x, *, to: x.to(getattr(torch, helper.tensor_dtype_to_np_dtype(to).name)),
    "CastLike": lambda x, like: x.to(like.dtype),
    "Ceil": unary(torch.ceil),
    "Celu": lambda x, *, alpha: functional.celu(x, alpha),
    "Clip": _clip,
    "Cos": unary(torch.cos),
    "Cosh": unary(torch.cosh),
    "CumProd": _cumulative(torch.cumprod, 1),
    "CumSum": _cumulative(torch.cumsum, 0),
    "DFT": _dft,
    "Det": unary(torch.linalg.det),
    "Div": _divide,
    "Einsum": lambda *xs, equation: torch.einsum(equation.replace(" ", ""), *xs),
    "Elu": lambda x, *, alpha: functional.elu(x, alpha),
    "Equal": binary(torch.eq),
    "Erf": unary(torch.erf),
    "Exp": unary(torch.exp),
    "Expm1": unary(torch.expm1),
    "Floor": unary(torch.floor),
    "GeGLU": lambda a, b, *, approximate: functional.gelu(a, approximate=approximate) * b,
    "Gelu": lambda x, *, approximate: functional.gelu(x, approximate=approximate),
    "Gemm": _gemm,
    "GlobalLpPool": lambda x, *, p: over_planes(_norm(p), x),
    "Greater": binary(torch.gt),
    "GreaterOrEqual": binary(torch.ge),
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": unary(functional.hardswish),
    "LeakyRelu": lambda x, *, alpha: functional.leaky_relu(x, alpha),
    "Less": binary(torch.lt),
    "LessOrEqual": binary(torch.le),
    "Log": unary(torch.log),
    "Log1p": unary(torch.log1p),
    "LogCumSumExp": lambda x, *, axis: torch.logcumsumexp(x, axis),
    "LogSoftmax": lambda x, *, axis: torch.log_softmax(x, axis),
    "MatMul": binary(torch.matmul),
    "Max": lambda *xs: reduce(torch.maximum, xs),
    "Mean": lambda *xs: torch.stack(torch.broadcast_tensors(*xs)).mean(0),
    "Min": lambda *xs: reduce(torch.minimum, xs),
    "Mish": unary(functional.mish),
    "Mod": lambda a, b, *, fmod: torch.fmod(a, b) if fmod else torch.remainder(a, b),
    "Mul": binary(torch.mul),
    "Neg": unary(torch.neg),
    "Not": unary(torch.logical_not),
    "Or": binary(torch.logical_or),
    "PRelu": _prelu,
    "Pow": lambda x, y: torch.pow(x, y).to(x.dtype),
    "Reciprocal": unary(torch.reciprocal),
    "ReduceL1": reduction(_norm(1)),
    "ReduceL2": reduction(_norm(2)),
    "ReduceLogSum": reduction(lambda x, axes: x.sum(axes).log()),
    "ReduceLogSumExp": reduction(torch.logsumexp),
    "ReduceMax": reduction(torch.amax),
    "ReduceMean": reduction(torch.mean),
    "ReduceMin": reduction(torch.amin),
    "ReduceProd": reduction(_product),
    "ReduceSum": reduction(torch.sum),
    "ReduceSumSquare": reduction(lambda x, axes: x.square().sum(axes)),
    "Relu": unary(torch.relu),
    "Round": unary(torch.round),
    "STFT": _stft,
    # functional.selu has float64's constants, and ONNX's attributes are float32.
    "Selu": lambda x, *, alpha, gamma: torch.ops.aten.elu(x, alpha, gamma),
    "Shrink": _shrink,
    "Sigmoid": unary(torch.sigmoid),
    "Sign": unary(torch.sign),
    "Sin": unary(torch.sin),
    "Sinh": unary(torch.sinh),
    "Softmax": lambda x, *, axis: torch.softmax(x, axis),
    "Softplus": lambda x: functional.softplus(x, threshold=_SOFTPLUS_THRESHOLD),
    "Softsign": unary(functional.softsign),
    "Sqrt": unary(torch.sqrt),
    "Sub": binary(torch.sub),
    "Sum": lambda *xs: reduce(torch.add, xs),
    "SwiGLU": lambda a, b, *, alpha: _swish(a, alpha=alpha) * b,
    "Swish": _swish,
    "Tan": unary(torch.tan),
    "Tanh": unary(torch.tanh),
    "ThresholdedRelu": lambda x, *, alpha: functional.threshold(x, alpha, 0),
}
