"""Attention, and the other layers of sequence models."""

from typing import Any

from gradcheck.catalog.strategies.draft import Draft, recipe


@recipe("Attention")
def attention(d: Draft) -> None:
    batch, kv_heads, size, v_size, queries = (d.integer(1, 2) for _ in range(5))
    heads, keys, past, packed = kv_heads * d.integer(1, 2), d.integer(1, 3), d.maybe(1, 2), d.flag()
    inputs = [
        d.floats([batch, length, count * width] if packed else [batch, count, length, width], large=4)
        for count, length, width in ((heads, queries, size), (kv_heads, keys, size), (kv_heads, keys, v_size))
    ]
    masked = [*d.broadcastable([batch, heads]), queries, keys + (past or 0)]
    inputs.append(d.mask(masked) if d.rarely() else d.optional(masked))
    if past:
        inputs += [d.floats([batch, kv_heads, past, width], large=4) for width in (size, v_size)]
    settings: dict[str, Any] = {"q_num_heads": heads, "kv_num_heads": kv_heads} if packed else {}
    settings |= {"is_causal": d.maybe(1), "scale": d.maybe(0.25, 2.0), "softcap": d.maybe(1.5)}
    if not past and d.has("nonpad_kv_seqlen") and d.rarely():
        settings["nonpad_kv_seqlen"] = d.data([d.integer(1, keys) for _ in range(batch)], [batch])
    if d.rarely(3):
        settings["left_window_size"] = d.maybe(0, 1)
        settings["right_window_size"] = None if settings["is_causal"] else d.maybe(0, 1)
    scores = d.rarely(3)
    settings["qk_matmul_output_mode"] = d.maybe(1, 2, 3) if scores else None
    d.multi(d.op, [True, bool(past), bool(past), scores], *inputs, **settings)


@recipe("RotaryEmbedding")
def rotary_embedding(d: Draft) -> None:
    batch, heads, length, pairs = (d.integer(1, 2) for _ in range(4))
    size, packed, table = 2 * (pairs + d.rarely()), d.flag(), d.maybe(1, 3)
    x = d.floats([batch, length, heads * size] if packed else [batch, heads, length, size])
    cos, sin = (d.floats([table, pairs] if table else [batch, length, pairs]) for _ in range(2))
    positions = d.indices([batch, length], table, signed=False, type="int64") if table else ""
    rotated = 2 * pairs if 2 * pairs < size else d.maybe(size)
    settings = {"num_heads": heads if packed else None, "interleaved": d.maybe(1)}
    d.node(x, cos, sin, positions, rotary_embedding_dim=rotated, **settings)


@recipe("LinearAttention")
def linear_attention(d: Draft) -> None:
    batch, kv_heads, size, v_size, repeat = (d.integer(1, 2) for _ in range(5))
    steps, rule = d.size(), d.pick("linear", "gated", "delta", "gated_delta")
    more_values = d.has("v_num_heads") and d.rarely(3)
    heads, v_heads = (kv_heads, kv_heads * repeat) if more_values else (kv_heads * repeat, kv_heads)
    widths = heads * size, kv_heads * size, v_heads * v_size
    inputs = [d.floats([batch, steps, width], "unit", large=1) for width in widths]
    inputs.append(d.optional([batch, v_heads, size, v_size]))
    inputs.append(d.floats([batch, steps, v_heads * d.pick(1, size)], "negative") if "gated" in rule else "")
    inputs.append(d.floats([batch, steps, d.pick(v_heads, 1)], "unit", large=1) if "delta" in rule else "")
    settings = {
        "q_num_heads": heads,
        "kv_num_heads": kv_heads,
        "v_num_heads": v_heads if more_values else None,
    }
    wanted = [True, True, d.has("states") and d.rarely()]
    outputs = d.multi(d.op, wanted, *inputs, update_rule=rule, scale=d.maybe(0.5), **settings)
    d.outputs = outputs[:1] if d.flag() else []


@recipe("CausalConvWithState")
def causal_conv(d: Draft) -> None:
    batch, channels, kernel = d.integer(1, 2), d.integer(1, 2), d.integer(1, 3)
    dilation = d.maybe(2) if d.has("dilation") else None
    inputs = [d.floats([batch, channels, d.size(4)]), d.floats([channels, 1, kernel]), d.optional([channels])]
    inputs.append(d.optional([batch, channels, (kernel - 1) * (dilation or 1)]))
    outputs = d.multi(
        d.op, [True, True], *inputs, dilation=dilation, activation=d.maybe("silu", "swish", "none")
    )
    d.outputs = outputs[:1] if d.flag() else []
