"""Quantisation. Only scales vary smoothly. The straight-through estimate is no rule: it is asked for."""

from gradcheck.rules import Builder, Gradients, Op, Value, no_gradient, rule
from gradcheck.rules.positions import around, fit, flatten

# DynamicQuantizeLinear spreads its input's range over the steps of uint8.
UINT8_STEPS = 255

no_gradient("QuantizeLinear", why="Its output is quantised to a few discrete levels.")
no_gradient("DequantizePacked", why="Its only input is packed bytes.")


@rule("DequantizeLinear", inputs=(1,))
def dequantize_linear(b: Builder, op: Op) -> Gradients:
    """d scale = dY * (X - zero point), summed over the elements that share the scale."""
    x, scale, axis, block = op.inputs[0], op.inputs[1], op.attr("axis"), op.attr("block_size")
    g = b.widen(op.cotangent)
    ones = b.full(b.shape(scale), 1, g)
    terms = g * b.DequantizeLinear(x, ones, op.input(2), axis=axis, block_size=block or None)
    if block:
        before, _, after = sizes = around(b, x, axis)
        blocks = b.dim(scale, axis)
        whole = fit(b, b.reshape(terms, sizes), 1, blocks * block)  # The last block may be short.
        total = b.reshape_like(b.sum(b.reshape(whole, [before, blocks, block, after]), [2]), scale)
    elif () in (x.shape, scale.shape):
        total = b.reshape_like(b.sum(terms), scale)
    else:  # A single scale serves the whole tensor, and then any axis will do.
        per_index = b.sum(b.reshape(terms, around(b, x, axis)), [0, 2])
        total = b.reshape_like(b.collapse_sum_like(per_index, flatten(b, scale)), scale)
    return None, b.cast(total, scale)


@rule("DynamicQuantizeLinear")
def dynamic_quantize_linear(b: Builder, op: Op) -> Gradients:
    """Only the scale, (max(X, 0) - min(X, 0)) / 255, has a gradient. Elements that tie share it evenly."""

    def forward(x: Value) -> list[Value | None]:
        extent = b.Max(b.ReduceMax(x, keepdims=0), 0) - b.Min(b.ReduceMin(x, keepdims=0), 0)
        return [None, extent / UINT8_STEPS]

    return op.through(forward)
