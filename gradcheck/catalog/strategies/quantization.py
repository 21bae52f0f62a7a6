"""Quantisation, where only scales have gradients."""

from gradcheck.catalog.case import TensorSpec
from gradcheck.catalog.strategies.draft import Draft, Shape, recipe

_LEVELS = {"int8": (-128, 127), "uint8": (0, 255), "int32": (-200, 200)}


@recipe("DequantizeLinear")
def dequantize(d: Draft) -> None:
    shape, kind = d.shape(1, empty=False), d.pick(*_LEVELS)
    axis = d.maybe(d.axis(len(shape))) if d.has("axis") else None
    block = d.maybe(2, 3) if axis is not None and d.has("block_size") and shape[axis] > 1 else None
    scales: list[int] = [] if axis is None else [shape[axis]]
    if axis is not None and block:
        scales = list(shape)
        scales[axis] = -(-shape[axis] // block)

    def levels(sizes: Shape) -> str:
        return d.add(TensorSpec(tuple(sizes), kind, range=_LEVELS[kind]))

    x, scale = levels(shape), d.floats(scales, "positive")
    d.node(x, scale, levels(scales) if kind != "int32" and d.flag() else "", axis=axis, block_size=block)


@recipe("DynamicQuantizeLinear")
def dynamic_quantize(d: Draft) -> None:
    x = d.floats(d.shape(1, empty=False), d.pick("nonzero", "positive", "negative"))
    d.outputs = d.multi(d.op, [True] * 3, x)[1:2]
