"""onnxruntime's attention operators. Heads are laid out as (batch, heads, sequence, size)."""

from collections.abc import Sequence

import numpy as np

from gradcheck.errors import InputError
from gradcheck.graph.builder import GraphBuilder, Size
from gradcheck.graph.definitions.registry import define, plus, refuse
from gradcheck.graph.values import INT64, Value

# The default in onnxruntime's schemas.
_MASK_FILTER = -10000.0
# What its kernels give the score of a key that a query may not see.
_HIDDEN = float(np.finfo(np.float32).min)


def unpack_heads(b: GraphBuilder, x: Value, heads: Size) -> Value:
    """(batch, sequence, heads * size) as (batch, sequence, heads, size)."""
    shape = [b.dim(x, 0), b.dim(x, 1), heads, b.dim(x, 2) // heads]
    return b.hint(b.reshape(x, shape), shape)


def inverse_root(b: GraphBuilder, size: Size, like: Value) -> Value | float:
    """1 / sqrt(size), the default scale of a dot product."""
    return b.Reciprocal(b.Sqrt(b.scalar(size, like))) if isinstance(size, Value) else max(size, 1) ** -0.5


def _heads(b: GraphBuilder, x: Value, count: Size) -> Value:
    return b.Transpose(unpack_heads(b, x, count), perm=[0, 2, 1, 3])


def _merged(b: GraphBuilder, x: Value) -> Value:
    batch, heads, length, size = b.dims(x)
    return b.reshape(b.Transpose(x, perm=[0, 2, 1, 3]), [batch, length, heads * size])


def _parts(b: GraphBuilder, x: Value, sizes: Sequence[Size]) -> list[Value]:
    return b.multi("Split", len(sizes), x, list(sizes), axis=-1)


def _scores(b: GraphBuilder, q: Value, k: Value, scale: float) -> Value:
    """The query heads that share a key head lie end to end, so keys are never repeated."""
    batch, heads, queries, size = b.dims(q)
    groups = b.dim(k, 1)
    grouped = b.reshape(
        q * (scale or inverse_root(b, size, q)), [batch, groups, heads // groups * queries, size]
    )
    return b.reshape(grouped @ b.Transpose(k, perm=[0, 1, 3, 2]), [batch, heads, queries, b.dim(k, 2)])


def _weighted(b: GraphBuilder, weights: Value, v: Value) -> Value:
    batch, heads, queries, keys = b.dims(weights)
    groups = b.dim(v, 1)
    y = b.reshape(weights, [batch, groups, heads // groups * queries, keys]) @ v
    return _merged(b, b.reshape(y, [batch, heads, queries, b.dim(v, 3)]))


def _unpadded(b: GraphBuilder, mask: Value, batch: Size, keys: Size) -> Value:
    """Which keys a mask keeps. A vector holds the lengths, and if it is twice as long, then the starts."""
    if mask.rank > 3:
        raise InputError("its definition does not cover a mask of four axes")
    if mask.rank > 1:
        return b.Unsqueeze(mask > 0, [1, 2] if mask.rank == 2 else [1])
    mask, key = b.cast(mask, INT64), b.arange(keys)
    has_starts = b.cast(b.Equal(b.shape(mask), b.ints([2 * batch])), INT64)
    ends, starts = (
        b.reshape(b.slice(mask, 0, first, first + batch), [batch, 1, 1, 1])
        for first in (0, has_starts * batch)
    )
    return (key < ends) & (key >= starts * has_starts)


def _masked(
    b: GraphBuilder, scores: Value, mask: Value | None, filter_value: float, causal_from: Size | None
) -> Value:
    """The scores plus `filter_value` at padding. With `causal_from`, the first query has that position."""
    batch, _, queries, keys = b.dims(scores)
    penalty = b.constant(0, scores)
    if mask is not None:
        penalty = b.Where(_unpadded(b, mask, batch, keys), penalty, filter_value)
    if causal_from is not None:
        query = b.Unsqueeze(b.arange(queries), [1])
        # The last query sees every key, even where there are more new keys than queries.
        last = b.Where(query < b.scalar(queries - 1), query + causal_from, b.scalar(keys))
        penalty = b.Where(b.arange(keys) <= last, penalty, _HIDDEN)
    return scores if mask is None and causal_from is None else b.hint(scores + penalty, scores.shape)


@define("Attention")
def attention(
    b: GraphBuilder,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_sequence_length: Value | None = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    past_present_share_buffer: int = 0,
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
    unidirectional: int = 0,
    mask_filter_value: float = _MASK_FILTER,
    scale: float = 0,
) -> list[Value]:
    """A projection to queries, keys and values, then MultiHeadAttention. The cache stacks keys on values."""
    refuse(past_present_share_buffer=past_present_share_buffer, do_rotary=do_rotary)
    q, k, v = _parts(b, plus(x @ weights, bias), qkv_hidden_sizes or [b.dim(weights, 1) // 3] * 3)
    past_key, past_value = (None, None) if past is None else (b.Gather(past, 0), b.Gather(past, 1))
    y, k, v, _ = multi_head_attention(
        *(b, q, k, v, None, mask, attention_bias, past_key, past_value),
        num_heads=num_heads,
        unidirectional=unidirectional,
        mask_filter_value=mask_filter_value,
        scale=scale,
    )
    return [y, b.Concat(b.Unsqueeze(k, [0]), b.Unsqueeze(v, [0]), axis=0)]


@define("MultiHeadAttention")
def multi_head_attention(
    b: GraphBuilder,
    q: Value,
    k: Value | None = None,
    v: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_sequence_length: Value | None = None,
    cache_indirection: Value | None = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    mask_filter_value: float = _MASK_FILTER,
    scale: float = 0,
) -> list[Value]:
    """Softmax(scale Q K^T + attention bias + mask) V for each head, over the cached and the new keys."""
    refuse(past_sequence_length=past_sequence_length, cache_indirection=cache_indirection)
    if k is None or v is None:
        raise InputError("its definition does not cover keys and values that are packed into another input")
    biases: Sequence[Value | None] = [None] * 3
    if bias is not None:
        biases = _parts(b, bias, [b.dim(q, 2), b.dim(q, 2), b.dim(bias, 0) - 2 * b.dim(q, 2)])
    # Keys and values that come as heads are a cache, which holds its bias already.
    q, k, v = (
        x if x.rank == 4 else _heads(b, plus(x, shift), num_heads)
        for x, shift in zip((q, k, v), biases, strict=True)
    )
    cached = 0 if past_key is None else b.dim(past_key, 2)
    if past_key is not None and past_value is not None:
        k, v = b.Concat(past_key, k, axis=2), b.Concat(past_value, v, axis=2)
    scores = _scores(b, q, k, scale)
    scores = b.hint(plus(scores, attention_bias), scores.shape)
    scores = _masked(b, scores, mask, mask_filter_value, cached if unidirectional else None)
    return [_weighted(b, b.Softmax(scores), v), k, v, scores]


def _rotated(b: GraphBuilder, x: Value, positions: Value, cos: Value, sin: Value, interleaved: int) -> Value:
    """Heads with their first pairs turned by the angles at `positions`, which are (batch or 1, sequence)."""
    *lead, size = b.dims(x)
    half = b.dim(cos, 1)
    axis = 4 if interleaved else 3
    cos, sin = (b.Unsqueeze(b.Gather(table, positions), [1, axis]) for table in (cos, sin))
    pairs = b.reshape(b.slice(x, 3, 0, 2 * half), [*lead, *((half, 2) if interleaved else (2, half))])
    first, second = b.split(pairs, axis, 2)
    turned = b.reshape(
        b.Concat(cos * first - sin * second, sin * first + cos * second, axis=axis), [*lead, 2 * half]
    )
    rest = size - 2 * half
    if isinstance(rest, Value) or rest:
        turned = b.Concat(turned, b.slice(x, 3, 2 * half), axis=3)
    return b.hint(turned, x.shape)


@define("RotaryEmbedding")
def rotary_embedding(
    b: GraphBuilder,
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1,
) -> Value:
    """Each pair of a head turned by its position's angle. A single position is that of the first token."""
    heads = x
    if x.rank == 3:
        heads = _heads(b, x, num_heads if rotary_embedding_dim else b.dim(x, 2) // (2 * b.dim(cos, 1)))
    if positions.rank < 2:
        positions = b.Unsqueeze(b.arange(b.dim(heads, 2)) + positions, [0])
    y = _rotated(b, heads, positions, cos, sin, interleaved)
    return y if x.rank == 4 else b.hint(_merged(b, y), x.shape)


def _appended(b: GraphBuilder, past: Value | None, new: Value, cached: Value, capacity: Size) -> Value:
    """A cache of `capacity` rows: the first `cached` of each sample's past, its new ones, and then zeros."""
    batch, heads, length, size = b.dims(new)
    rows = b.Pad(new if past is None else b.Concat(past, new, axis=2), [0, 0, 0, 0, 0, 0, 1, 0])
    start, row = 0 if past is None else b.dim(past, 2), b.Unsqueeze(b.arange(capacity), [1])
    source = b.Where(row < cached, row, b.Min(row - cached, b.scalar(length)) + start)
    shape = [batch, heads, capacity, size]
    return b.hint(b.GatherElements(rows, b.Expand(source, shape), axis=2), shape)


@define("GroupQueryAttention")
def group_query_attention(
    b: GraphBuilder,
    q: Value,
    k: Value | None,
    v: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    last_keys: Value,
    total_length: Value,
    cos: Value | None = None,
    sin: Value | None = None,
    position_ids: Value | None = None,
    attention_bias: Value | None = None,
    head_sink: Value | None = None,
    k_scale: Value | None = None,
    v_scale: Value | None = None,
    q_norm: Value | None = None,
    k_norm: Value | None = None,
    query_seqlens: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: int = 1,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    scale: float = 0,
    softcap: float = 0,
    smooth_softmax: int = -1,
    qk_output: int = 0,
    qk_norm_epsilon: float = 0,
    sliding_window_cache: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
) -> list[Value]:
    """Causal attention in which several query heads share a key head, over each sample's part of a cache.

    It may rotate the heads, cap the scores, look back over a window, and add a sink to the softmax.
    """
    refuse(k_scale=k_scale, v_scale=v_scale, sliding_window_cache=sliding_window_cache)
    refuse(q_norm_weight=q_norm, k_norm_weight=k_norm, query_seqlens=query_seqlens, qk_output=qk_output)
    if k is None or v is None:
        size = b.dim(q, 2) // (num_heads + 2 * kv_num_heads)
        q, k, v = _parts(b, q, [size * num_heads, size * kv_num_heads, size * kv_num_heads])
    q, k, v = _heads(b, q, num_heads), _heads(b, k, kv_num_heads), _heads(b, v, kv_num_heads)
    batch, _, queries, _ = b.dims(q)
    total = b.reshape(b.cast(total_length, INT64), [1])
    lengths = b.reshape(b.cast(last_keys, INT64), [batch, 1, 1, 1]) + 1
    is_first = b.Equal(total, b.ints([queries]))  # A first prompt is padded on the right.
    cached = b.Where(is_first, 0, lengths - queries)
    own = cached + b.Unsqueeze(b.arange(queries), [1])
    if do_rotary and cos is not None and sin is not None:
        positions = b.reshape(own, [batch, queries])
        if position_ids is not None:
            positions = b.Where(
                is_first, positions + b.slice(b.reshape(position_ids, [-1]), 0, 0, 1), position_ids
            )
        q, k = (_rotated(b, x, positions, cos, sin, rotary_interleaved) for x in (q, k))
    capacity = total if past_key is None else b.maximum(total, b.dim(past_key, 2))
    k, v = _appended(b, past_key, k, cached, capacity), _appended(b, past_value, v, cached, capacity)
    scores = _scores(b, q, k, scale)
    shape = scores.shape
    scores = b.Tanh(scores / softcap) * softcap if softcap else scores
    if attention_bias is not None:
        scores += b.Pad(attention_bias, [0, capacity - b.dim(attention_bias, 3)], axes=[3])
    key = b.arange(capacity)
    end = b.Min(own + 1, lengths) if causal else lengths
    visible = (key < end) & (key > own - local_window_size) if local_window_size >= 0 else key < end
    scores = b.hint(b.Where(visible, scores, _HIDDEN), shape)
    if head_sink is None and smooth_softmax != 1:
        return [_weighted(b, b.Softmax(scores), v), k, v]
    sink = b.constant(0, q) if head_sink is None else b.reshape(head_sink, [num_heads, 1, 1])
    weights = b.Softmax(b.Concat(b.Expand(sink, [batch, num_heads, queries, 1]), scores, axis=3))
    return [_weighted(b, b.hint(b.slice(weights, 3, 1), shape), v), k, v]
