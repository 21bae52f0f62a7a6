"""Fourier transforms."""

from gradcheck.catalog.strategies.draft import Draft, Shape, recipe


def _signal(d: Draft, shape: Shape, parts: int) -> str:
    """The last axis says whether it is real or complex, so it stays static."""
    return d.floats([*shape, parts], symbolic=(*(f"n{axis}" for axis in range(len(shape))), parts))


@recipe("DFT")
def dft(d: Draft) -> None:
    shape, inverse, onesided = d.shape(2, 3, empty=False), d.maybe(1), d.maybe(1)
    axis = d.maybe(d.signed(d.integer(1, len(shape) - 1), len(shape) + 1))
    along = (1 if d.opset < 20 else len(shape) - 1) if axis is None else axis % (len(shape) + 1)
    shape[along] = d.integer(2 if inverse and onesided else 1, 5)
    x = _signal(d, shape, (2 if inverse else 1) if onesided else d.pick(1, 2))
    d.node(x, dft_length=d.maybe(d.integer(1, 6)), axis=axis, inverse=inverse, onesided=onesided)


@recipe("STFT")
def stft(d: Draft) -> None:
    frame, parts = d.integer(1, 4), d.pick(1, 2)
    x, window = _signal(d, [d.integer(1, 2), frame + d.integer(0, 5)], parts), d.optional([frame])
    length = d.maybe(frame) if window else frame
    onesided = d.pick(0, 1) if parts == 1 else 0
    d.node(x, frame_step=d.integer(1, 4), window=window, frame_length=length, onesided=onesided)
