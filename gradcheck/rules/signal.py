"""Fourier transforms. A complex number is a pair of reals on the last axis."""

import numpy as np

from gradcheck.rules import Builder, Gradients, Op, Value, rule
from gradcheck.rules.positions import around, fit

# DFT's axis where it is neither an attribute (before opset 20) nor given as an input.
LAST_SIGNAL_AXIS = -2

# The factors that conjugate a pair of a real and an imaginary part.
CONJUGATE = np.array([1, -1])


@rule("DFT")
def dft(b: Builder, op: Op) -> Gradients:
    """dX = n * IDFT(dY) for a transform of length n, and DFT(dY) / n for an inverse one.

    A one-sided dY is continued with zeros. In a one-sided X, the bins that stand for their mirror images too
    count twice. dX is then cut or padded to the length of X, and is the real part if X is real.
    """
    x, inverse, onesided = op.inputs[0], op.attr("inverse"), op.attr("onesided")
    axis = op.attr("axis", LAST_SIGNAL_AXIS) if op.input(2) is None else op.inputs[2]
    before, given, after = around(b, x, axis)
    parts, bins = b.dim(x, -1), around(b, op.output, axis)[1]
    g = b.reshape(b.widen(op.cotangent), [before, bins, after // parts, 1 if inverse and onesided else 2])
    n = bins
    if onesided and not inverse:
        n = given if op.input(1) is None else b.ints([op.inputs[1]])
        n = n.const.item() if isinstance(n, Value) and n.const is not None else n
        g = fit(b, g, 1, n)
    shape = [before, n, after // parts, 2]
    if inverse:
        d_x = b.hint(b.DFT(g, axis=1), shape) / b.scalar(n, g)
    else:  # Conjugating twice inverts the transform without a 1 / n, which onnxruntime rounds to float32.
        d_x = b.hint(b.DFT(b.hint(g * CONJUGATE, shape), axis=1), shape) * CONJUGATE
    if inverse and onesided:
        twice = b.reshape(b.arange(n), [n, 1, 1]) * 2
        d_x = d_x * (b.cast(twice < n, g) + b.cast((twice > 0) & (twice <= n), g))
    return b.cast(b.reshape_like(fit(b, fit(b, d_x, 1, given), 3, parts), x), x)


@rule("STFT")
def stft(b: Builder, op: Op) -> Gradients:
    """Each frame's gradient is that of a DFT.

    The signal gets these times the window, added where frames overlap. The window gets their products with
    the frames, summed.
    """

    def forward(
        signal: Value, step: Value, window: Value | None = None, length: Value | None = None
    ) -> Value:
        if length is not None:
            size = b.ints([length]) if length.const is None else length.const.item()
        else:
            size = b.dim(signal, 1) if window is None else b.dim(window, 0)
        count = b.dim(op.output, 1)
        starts = b.reshape(b.arange(count) * b.ints([step]), [count, 1])
        shape = [b.dim(signal, 0), count, size, b.dim(signal, 2)]
        frames = b.hint(b.Gather(b.widen(signal), starts + b.arange(size), axis=1), shape)
        if window is not None:
            frames = b.hint(frames * b.reshape(b.widen(window), [size, 1]), shape)
        spectra = b.DFT(frames, axis=2, onesided=op.attr("onesided"))
        bins = size // 2 + 1 if op.attr("onesided") else size
        return b.cast(b.hint(spectra, [*shape[:2], bins, 2]), signal)

    return op.through(forward)
