"""Forms of onnxruntime's attention operators."""

from itertools import product

import numpy as np

from .forms import at, form, lists


def masks(draw, n, queries, keys):
    """None, lengths, ends and starts, a flag for each key, and one for each query and key."""
    first = np.eye(1, keys, dtype=np.int32)
    yield None
    yield draw.ints(1, max(keys, 1) + 1, n)
    yield np.int32([keys] * n + [min(keys, 1)] * n + [0] * (n + 2))
    yield draw.ints(0, 2, n, keys) | first
    yield draw.ints(0, 2, n, queries, keys) | first


def steps(draw, n, s):
    """Each mask, both ways and causal, for a prompt and for a token after two cached ones."""
    for (queries, cached), causal in product([(s, 0), (1, 2), (s, 2)], (0, 1)):
        for mask in list(masks(draw, n, queries, queries + cached))[:: 3 if cached and queries > 1 else 1]:
            past = draw.floats(2, n, 2, cached, 3) if cached else None
            yield queries, mask, past, {"num_heads": 2, "unidirectional": causal, "mask_filter_value": -3.0}


@lists("Attention")
def attention(draw, n, s):
    weights = draw.floats(4, 18), draw.floats(18)
    for queries, mask, past, settings in steps(draw, n, s):
        yield form(draw.floats(n, queries, 4), *weights, mask, past, **settings)
    inputs = [draw.floats(n, s, 4), *weights]
    yield form(*at(inputs, x5=draw.floats(n, 1, s, s)), num_heads=2, scale=0.2, unidirectional=1)
    yield form(*at(inputs, x3=np.int32([s] * n), x5=draw.floats(1, 2, s, s)), num_heads=2)
    yield form(*at(inputs, x3=draw.ints(0, 2, n, s) | np.eye(1, s, dtype=np.int32)), num_heads=2)
    yield form(*inputs, num_heads=2, qkv_hidden_sizes=[4, 4, 10], outputs=(0,))
    yield form(*inputs, np.int32([s] * n + [min(s, 1)] * n), num_heads=2, unidirectional=1)
    yield form(*inputs[:2], num_heads=2, rotary_embedding_dim=32)
    yield form(*inputs, num_heads=2, do_rotary=1, refused="do_rotary")
    yield form(*inputs, num_heads=2, past_present_share_buffer=1, refused="past_present_share_buffer")
    yield form(*at(inputs, x6=np.int32(0)), num_heads=2, refused="past_sequence_length")
    yield form(*inputs, draw.ints(0, 2, n, 1, s, s), num_heads=2, refused="mask of four axes")


@lists("QAttention")
def quantized_attention(draw, n, s):
    inputs = [None, draw.levels(4, 18), draw.floats(18), draw.scales(), draw.scales() / 4, None]
    inputs += [np.uint8(120), np.uint8(130)]
    for queries, mask, past, settings in list(steps(draw, n, s))[::3]:
        yield form(*at(inputs, x0=draw.levels(n, queries, 4), x5=mask, x8=past), **settings)
    inputs[0] = draw.levels(n, s, 4)
    yield form(*at(inputs, x4=draw.scales(18) / 4, x7=draw.levels(18)), num_heads=2, scale=0.2)
    yield form(*at(inputs[:5], x1=draw.levels(4, 18, dtype=np.int8)), num_heads=3)
    yield form(*inputs, num_heads=2, do_rotary=1, refused="do_rotary")
    yield form(*inputs, num_heads=2, past_present_share_buffer=1, refused="past_present_share_buffer")


@lists("MultiHeadAttention")
def multi_head_attention(draw, n, s):
    for index, (queries, mask, past, settings) in enumerate(steps(draw, n, s)):
        pasts = [] if past is None else list(past)
        shift = draw.floats(n, 1, queries, queries + len(pasts)) if index % 2 else None
        qkv = draw.floats(3, n, queries, 6)
        yield form(*qkv, draw.floats(18), mask, shift, *pasts, outputs=(0, 1, 2), **settings)
    q, k, v = draw.floats(n, s, 4), draw.floats(n, 5, 4), draw.floats(n, 5, 6)
    yield form(q, k, v, draw.floats(14), num_heads=2, scale=0.2, outputs=(0,))
    yield form(q, k, k, num_heads=2, unidirectional=1)
    yield form(q, k[:, :2], k[:, :2], num_heads=2, unidirectional=1, outputs=(0,))
    yield form(
        q, k, k, None, draw.ints(1, 6, n), draw.floats(1, 2, s, 5), num_heads=2, mask_filter_value=-2.0
    )
    yield form(q, *draw.floats(2, n, 2, 5, 2), num_heads=2, outputs=(0,))
    yield form(q, *draw.floats(2, n, 2, 5, 2), draw.floats(12), num_heads=2, outputs=(0, 1, 2))
    yield form(
        q,
        k,
        k,
        None,
        None,
        None,
        *draw.floats(2, n, 2, 1, 2),
        num_heads=2,
        outputs=(0,),
        refused="present_key",
    )
    yield form(draw.floats(n, s, 2, 3, 2), num_heads=2, refused="packed")
    yield form(*at([q, k, k], x8=np.int32([0])), num_heads=2, refused="past_sequence_length")
    yield form(*at([q, k, k], x9=draw.ints(0, 1, n, 1, 5)), num_heads=2, refused="cache_indirection")


@lists("RotaryEmbedding")
def rotary_embedding(draw, n, s):
    shapes, places = [(n, s, 16), (n, 2, s, 8)], [np.array([2]), draw.ints(0, 6, n, s, dtype=np.int64)]
    for shape, (interleaved, positions) in product(shapes, enumerate(places)):
        x = draw.floats(*shape)
        yield form(x, positions, *draw.floats(2, 6, 4), interleaved=interleaved)
        for width in (2, 4):  # Tables for the part that is turned, and for the whole head.
            partial = {"num_heads": 2, "rotary_embedding_dim": 4, "interleaved": 1 - interleaved}
            yield form(x, positions, *draw.floats(2, 6, width), **partial)
    inputs = draw.floats(n, s, 16), places[1], *draw.floats(2, 6, 4)
    yield form(*inputs, num_heads=2, scale=0.5, is_packed_batching=1)
    yield form(inputs[0], np.array(1), *inputs[2:])
    yield form(*inputs, num_heads=2, rotary_embedding_dim=5, refused="rotary_embedding_dim")


@lists("GroupQueryAttention")
def group_query_attention(draw, n, s):
    heads = {"num_heads": 4, "kv_num_heads": 2, "outputs": (0, 1, 2)}
    # The queries, the new keys, the cache's rows, and each sample's length afterwards.
    steps = [
        (s, s, 0, [s, max(s - 1, 0)]),  # A prompt, padded in the second sample.
        (s, s, 5, [s, s]),  # A prompt into a buffer.
        (1, 1, 3, [4, 2]),  # A token.
        (1, 1, 6, [4, 3]),  # A token into a buffer.
        (2, 2, 3, [5]),  # A second prompt.
        (1, 0, 4, [4, 3]),  # A token, a prompt and a second prompt in a layer that shares another's cache.
        (s, 0, s, [s, max(s - 1, 0)]),
        (2, 0, 6, [5]),
    ]
    for queries, keys, rows, lengths in steps:
        batch, total = len(lengths[:n]), max(lengths)
        pasts = draw.floats(2, batch, 2, rows, 32) if rows else (None, None)
        inputs = [draw.floats(batch, queries, 128), *draw.floats(2, batch, keys, 64), *pasts]
        inputs += [np.int32(lengths[:n]) - 1, np.int32(total)]
        turned = [*inputs, *draw.floats(2, 9, 8)]
        yield form(*inputs, scale=0.1, **heads)
        yield form(*turned, do_rotary=1, local_window_size=2, smooth_softmax=1, **heads)
        yield form(*inputs, local_window_size=1, **heads)
        if rows and queries == 1:
            yield form(*inputs, refused="present_key" if keys else "", **heads | {"outputs": (0,)})
        positions = draw.ints(1, 5, batch, queries, dtype=np.int64)
        shift = draw.floats(1, 4, queries, total)
        yield form(*turned, positions, shift, do_rotary=1, rotary_interleaved=1, softcap=1.5, **heads)
        yield form(
            *at(inputs, x10=draw.floats(batch, 1, queries, total), x11=draw.floats(4)), causal=0, **heads
        )
    inputs = [draw.floats(n, s, 256), *[None] * 4, np.int32([s - 1] * n), np.int32(s)]
    yield form(*inputs, **heads)
    yield form(*inputs, *draw.floats(2, 9, 16), do_rotary=1, **heads)
    yield form(*inputs, *draw.floats(2, 9, 16), **heads)
    yield form(*inputs, qk_norm_epsilon=0.1, q_norm_epsilon=0.2, k_norm_epsilon=0.3, **heads)
    for name, x in {"k_scale": 12, "v_scale": 13, "q_norm_weight": 14, "k_norm_weight": 15}.items():
        yield form(*at(inputs, **{f"x{x}": draw.floats(32)}), refused=name, **heads)
    yield form(*at(inputs, x16=np.int32([s] * n)), refused="query_seqlens", **heads)
    quantised = {"k_quant_type": "PER_TENSOR", "v_quant_type": "PER_TENSOR", "kv_cache_bit_width": 8}
    for name, value in {**quantised, "sliding_window_cache": 1}.items():
        yield form(*inputs, refused=name, **{name: value}, **heads)
    yield form(*inputs, num_heads=4, kv_num_heads=2, qk_output=1, refused="qk_output")
    yield form(*inputs, num_heads=4, kv_num_heads=2, refused="output_qk")
