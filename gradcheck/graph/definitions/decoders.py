"""The rotary embedding and the grouped attention of onnxruntime's language models."""

from gradcheck.graph.builder import GraphBuilder, Size
from gradcheck.graph.definitions.attention import (
    HIDDEN,
    as_heads,
    dot_scores,
    keeps_cache,
    merged_heads,
    parts,
    refuse_unkept_cache,
    weighted_values,
)
from gradcheck.graph.definitions.registry import define, refuse
from gradcheck.graph.values import INT64, Node, Value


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


def _in_rows(b: GraphBuilder, table: Value, width: int) -> Value:
    """The first elements of a table, as one with as many rows and this width."""
    if b.dim(table, 1) == width:
        return table
    rows = b.dim(table, 0)
    return b.hint(
        b.reshape(b.slice(b.Reshape(table, [-1]), 0, 0, rows * width), [rows, width]), [rows, width]
    )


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
    refuse(**{"an odd rotary_embedding_dim": rotary_embedding_dim % 2})
    heads = x
    if x.rank == 3:
        heads = as_heads(b, x, num_heads if rotary_embedding_dim else b.dim(x, 2) // (2 * b.dim(cos, 1)))
    if positions.rank < 2:
        positions = b.Unsqueeze(b.arange(b.dim(heads, 2)) + positions, [0])
    if half := rotary_embedding_dim // 2:  # The kernel reads rows of this length, even from wider tables.
        cos, sin = (_in_rows(b, table, half) for table in (cos, sin))
    y = _rotated(b, heads, positions, cos, sin, interleaved)
    return y if x.rank == 4 else b.hint(merged_heads(b, y), x.shape)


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
    node: Node,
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
    q_norm_epsilon: float = 0,
    k_norm_epsilon: float = 0,
    sliding_window_cache: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
) -> list[Value]:
    """Causal attention in which several query heads share a key head, over each sample's part of a cache.

    It may rotate the heads, cap the scores, look back over a window, and add a sink to the softmax.
    """
    refuse(k_scale=k_scale, v_scale=v_scale, sliding_window_cache=sliding_window_cache)
    refuse(k_quant_type=k_quant_type != "NONE", v_quant_type=v_quant_type != "NONE")
    refuse(kv_cache_bit_width=kv_cache_bit_width)
    refuse(q_norm_weight=q_norm, k_norm_weight=k_norm, query_seqlens=query_seqlens, qk_output=qk_output)
    refuse(output_qk=any(y is not None for y in node.outputs[3:]))
    if k is None or v is None:
        size = b.dim(q, 2) // (num_heads + 2 * kv_num_heads)
        q, k, v = parts(b, q, [size * num_heads, size * kv_num_heads, size * kv_num_heads])
    if (keys := (k.shape or (None, None))[1]) and (type(keys) is int or keys == (q.shape or (None, None))[1]):
        refuse_unkept_cache(node, past_key)  # There are new keys for certain.
    q, k, v = as_heads(b, q, num_heads), as_heads(b, k, kv_num_heads), as_heads(b, v, kv_num_heads)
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
        q = _rotated(b, q, positions, cos, sin, rotary_interleaved)
        k = _rotated(b, k, b.slice(positions, 1, 0, b.dim(k, 2)), cos, sin, rotary_interleaved)
    # A layer that shares another's cache has no new keys: those of its queries are there already.
    cached = b.Where(b.Equal(b.ints([b.dim(k, 2)]), 0), lengths, cached)
    capacity = total if past_key is None else b.maximum(total, b.dim(past_key, 2))
    k, v = _appended(b, past_key, k, cached, capacity), _appended(b, past_value, v, cached, capacity)
    scores = dot_scores(b, q, k, scale)
    shape = scores.shape
    scores = b.Tanh(scores / softcap) * softcap if softcap else scores
    if attention_bias is not None:
        scores += b.Pad(attention_bias, [0, capacity - b.dim(attention_bias, 3)], axes=[3])
    key = b.arange(capacity)
    end = b.Min(own + 1, lengths) if causal else lengths
    visible, has_sink = key < end, head_sink is not None or smooth_softmax == 1
    if local_window_size >= 0:
        # The kernel has two methods. Only the tiled one moves the window of a padded query past the keys.
        is_wide = node.inputs[0] is not None and node.inputs[0].dtype == q.dtype
        is_tiled = is_wide and (keeps_cache(node) or past_key is not None) and not (softcap or has_sink)
        visible &= key > (own if is_tiled else end - 1) - local_window_size
    scores = b.hint(b.Where(visible, scores, HIDDEN), shape)
    if not has_sink:
        weights = b.Softmax(scores)
        if local_window_size >= 0:  # A query whose window holds no key gives zeros.
            weights = b.hint(b.Where(visible, weights, 0), shape)
        return [weighted_values(b, weights, v), k, v]
    sink = b.constant(0, q) if head_sink is None else b.reshape(head_sink, [num_heads, 1, 1])
    weights = b.Softmax(b.Concat(b.Expand(sink, [batch, num_heads, queries, 1]), scores, axis=3))
    return [weighted_values(b, b.hint(b.slice(weights, 3, 1), shape), v), k, v]
