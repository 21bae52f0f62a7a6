"""What onnxruntime's dynamic quantiser writes: operators that compute on integers and give floats."""

from collections.abc import Sequence

from gradcheck.graph.builder import GraphBuilder
from gradcheck.graph.definitions.fused import FUSED_EPSILON, normalized_embedding
from gradcheck.graph.definitions.registry import define, plus, refuse
from gradcheck.graph.values import INT64, Node, Value

# Whether each of an LSTM's directions runs from the last step to the first.
_DIRECTIONS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


@define("MatMulIntegerToFloat")
def matmul_integer_to_float(
    b: GraphBuilder,
    left: Value,
    right: Value,
    left_scale: Value,
    right_scale: Value,
    left_zero: Value | None = None,
    right_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    """MatMulInteger times both scales, plus a bias."""
    product = b.cast(b.MatMulInteger(left, right, left_zero, right_zero), left_scale)
    return plus(product * (left_scale * right_scale), bias)


@define("DynamicQuantizeMatMul")
def dynamic_quantize_matmul(
    b: GraphBuilder,
    x: Value,
    right: Value,
    scale: Value,
    zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    """DynamicQuantizeLinear, then MatMulIntegerToFloat."""
    left, left_scale, left_zero = b.multi("DynamicQuantizeLinear", 3, x)
    return matmul_integer_to_float(b, left, right, left_scale, scale, left_zero, zero, bias)


@define("QEmbedLayerNormalization")
def quantized_embed_layer_normalization(
    b: GraphBuilder,
    ids: Value,
    segment_ids: Value | None,
    words: Value,
    positions: Value,
    segments: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None,
    word_scale: Value,
    position_scale: Value,
    segment_scale: Value | None,
    gamma_scale: Value,
    beta_scale: Value,
    word_zero: Value,
    position_zero: Value,
    segment_zero: Value | None,
    gamma_zero: Value,
    beta_zero: Value,
    *,
    epsilon: float = FUSED_EPSILON,
) -> list[Value]:
    """EmbedLayerNormalization whose tables, scale and bias are each dequantised."""
    total = b.DequantizeLinear(b.Gather(words, ids), word_scale, word_zero)
    total += b.DequantizeLinear(b.Gather(positions, b.arange(b.dim(ids, 1))), position_scale, position_zero)
    if segments is not None and segment_ids is not None:
        total += b.DequantizeLinear(b.Gather(segments, segment_ids), segment_scale, segment_zero)
    gamma, beta = (
        b.DequantizeLinear(gamma, gamma_scale, gamma_zero),
        b.DequantizeLinear(beta, beta_scale, beta_zero),
    )
    return normalized_embedding(b, total, ids, mask, gamma, beta, epsilon)[:2]


def _coarsened(b: GraphBuilder, x: Value) -> Value:
    """`x` at the nearest of the 256 levels that span its range."""
    return b.hint(b.DequantizeLinear(*b.multi("DynamicQuantizeLinear", 3, x)), x.shape)


def _lstm_weights(b: GraphBuilder, levels: Value, scale: Value, zero: Value) -> Value:
    """As LSTM takes them, from (direction, input, gate) and a scale for each direction or each gate."""
    scale, zero = (b.Reshape(parameter, [0, 1, -1]) for parameter in (scale, b.cast(zero, scale)))
    return b.Transpose(b.hint((b.cast(levels, scale) - zero) * scale, levels.shape), perm=[0, 2, 1])


@define("DynamicQuantizeLSTM")
def dynamic_quantize_lstm(
    b: GraphBuilder,
    x: Value,
    weights: Value,
    recurrence: Value,
    bias: Value | None,
    lengths: Value | None,
    first_h: Value | None,
    first_c: Value | None,
    peepholes: Value | None,
    weight_scale: Value,
    weight_zero: Value,
    recurrence_scale: Value,
    recurrence_zero: Value,
    *,
    node: Node,
    hidden_size: int,
    direction: str = "forward",
    activations: Sequence[str] | None = None,
    activation_alpha: Sequence[float] | None = None,
    activation_beta: Sequence[float] | None = None,
    clip: float | None = None,
    input_forget: int | None = None,
) -> list[Value]:
    """LSTM with dequantised weights. It quantises X once, and the hidden state at each step."""
    refuse(**{f"the direction {direction!r}": direction not in _DIRECTIONS})
    backwards = _DIRECTIONS[direction]
    count, (steps, batch, features) = len(backwards), b.dims(x)
    ends = b.full([batch], 0, INT64) + b.scalar(steps) if lengths is None else b.cast(lengths, INT64)
    ends_by_row = b.Unsqueeze(ends, [1])

    def in_order(sequences: Sequence[Value]) -> list[Value]:
        return [
            b.ReverseSequence(sequence, ends) if is_backward else sequence
            for sequence, is_backward in zip(sequences, backwards, strict=True)
        ]

    if lengths is not None:  # The steps that no sequence reaches have no say in the range.
        x = b.hint(b.Where(b.Unsqueeze(b.arange(steps) < b.ReduceMax(ends), [1, 2]), x, 0), x.shape)
    # One step of a standard LSTM serves both directions: their inputs lie side by side, and the weights of
    # each are zero at those of the other.
    inputs = b.Concat(*in_order([_coarsened(b, x)] * count), axis=2)
    parts = enumerate(b.split(_lstm_weights(b, weights, weight_scale, weight_zero), 0, count))
    padded = (
        b.Pad(part, [0, 0, index * features, 0, 0, (count - 1 - index) * features]) for index, part in parts
    )
    weights = b.hint(b.Concat(*padded, axis=0), [count, 4 * hidden_size, count * features])
    recurrence = _lstm_weights(b, recurrence, recurrence_scale, recurrence_zero)
    state = [count, batch, hidden_size]

    def step(h: Value, c: Value, row: Value, time: Value) -> list[Value]:
        # Where there is a Y, the kernel quantises its last step, which is zero for a sequence that had ended.
        last = h if node.outputs[0] is None else b.hint(b.Where(time <= ends_by_row, h, 0), state)
        coarse = b.Concat(*(_coarsened(b, part) for part in b.split(last, 0, count)), axis=0)
        _, new_h, new_c = b.multi(
            *("LSTM", 3, b.Unsqueeze(row, [0]), weights, recurrence, bias, None, coarse, c, peepholes),
            hidden_size=hidden_size,
            direction=direction,
            activations=activations,
            activation_alpha=activation_alpha,
            activation_beta=activation_beta,
            clip=clip,
            input_forget=input_forget,
        )
        pairs = (new_h, h), (new_c, c), (new_h, 0)
        return [b.hint(b.Where(time < ends_by_row, new, old), state) for new, old in pairs]

    start = [
        b.hint(b.full(state, 0, x) if first is None else b.alias(first), state)
        for first in (first_h, first_c)
    ]
    # onnxruntime's Scan fails on no steps. Where that can happen there is one more, which changes nothing.
    extra = int(isinstance(steps, Value) or not steps)
    inputs = b.hint(b.Pad(inputs, [0, extra], axes=[0]), [steps + extra, batch, count * features])
    *lasts, y = b.scan(step, start, [inputs, b.arange(steps + extra)])
    y = b.hint(b.slice(y, 0, 0, steps), [steps, *state])
    ys = in_order([b.Gather(y, index, axis=1) for index in range(count)])
    y = b.hint(b.Concat(*(b.Unsqueeze(part, [1]) for part in ys), axis=1), [steps, *state])
    return [y, *(b.hint(b.Where(ends_by_row > 0, last, 0), state) for last in lasts)]
