"""Fourier transforms and window functions. A last axis of length 2 holds real and imaginary parts."""

from functools import partial

import numpy as np

from gradcheck.oracle.compiler import NodeInfo
from gradcheck.oracle.registry import kernel
from gradcheck.oracle.values import Array, axis_of, scalar, within_limit


def _complex(x: Array) -> Array:
    if x.shape[-1] not in (1, 2):
        raise ValueError(f"the last axis has length {x.shape[-1]}, not 1 or 2")
    return x[..., 0] if x.shape[-1] == 1 else np.ascontiguousarray(x).view(np.complex128)[..., 0]


def _spectrum(signal: Array, length: int, axis: int, inverse: int, onesided: int) -> Array:
    y = (np.fft.ifft if inverse else np.fft.fft)(signal, length, axis)
    if onesided:
        y = y.take(np.arange(length // 2 + 1), axis)
    return np.stack([y.real, y.imag], -1)


@kernel("DFT", fixed=(1, 2), sizing=(1,))
def dft(
    x: Array, length: Array | None = None, axis: Array | int = -2, *, inverse: int, onesided: int
) -> Array:
    at = axis_of(x, scalar(axis))
    default = 2 * (x.shape[at] - 1) if inverse and onesided else x.shape[at]
    (size,) = within_limit([default] if length is None else length)
    if inverse and onesided:
        return np.fft.irfft(_complex(x), size, at)[..., None]
    return _spectrum(_complex(x), size, at, inverse, onesided)


@kernel("STFT", fixed=(1, 3), sizing=(1, 3))
def stft(
    x: Array, step: Array, window: Array | None = None, length: Array | None = None, *, onesided: int
) -> Array:
    size = length.item() if length is not None else x.shape[2] if window is None else window.shape[1]
    frames = np.lib.stride_tricks.sliding_window_view(_complex(x), size, 2)[:, :, :: step.item()]
    return _spectrum(frames if window is None else frames * window[:, None, None], size, 3, 0, onesided)


def _cosine_window(
    coefficients: tuple[float, ...], /, size: Array, *, output_datatype: int, periodic: int, node: NodeInfo
) -> Array:
    (length,) = within_limit(size)
    angle = 2 * np.pi * np.arange(length)[None] / (length if periodic else length - 1)
    terms = [coefficient * np.cos(k * angle) for k, coefficient in enumerate(coefficients)]
    return np.sum(terms, 0).astype(node.dtype(output_datatype))


# The coefficients are those of the operators' definitions.
kernel("HannWindow", fixed=(0,), sizing=(0,))(partial(_cosine_window, (0.5, -0.5)))
kernel("BlackmanWindow", fixed=(0,), sizing=(0,))(partial(_cosine_window, (0.42, -0.5, 0.08)))


@kernel("HammingWindow", fixed=(0,), sizing=(0,))
def hamming_window(
    size: Array,
    *,
    alpha: float = 25 / 46,
    beta: float = 21 / 46,
    output_datatype: int,
    periodic: int,
    node: NodeInfo,
) -> Array:
    return _cosine_window((alpha, -beta), size, output_datatype=output_datatype, periodic=periodic, node=node)
