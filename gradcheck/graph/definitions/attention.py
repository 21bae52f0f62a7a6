"""onnxruntime's attention operators. Heads are laid out as (batch, heads, sequence, size)."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gradcheck.errors import InputError
from gradcheck.graph.builder import GraphBuilder, Size
from gradcheck.graph.definitions.dynamic import matmul_integer_to_float
from gradcheck.graph.definitions.registry import define, plus, refuse
from gradcheck.graph.values import INT64, Node, Value

# The default in onnxruntime's schemas.
_MASK_FILTER = -10000.0
# What its kernels give the score of a key that a query may not see.
HIDDEN = float(np.finfo(np.float32).min)


def unpack_heads(b: GraphBuilder, x: Value, heads: Size) -> Value:
    """(batch, sequence, heads * size) as (batch, sequence, heads, size)."""
    shape = [b.dim(x, 0), b.dim(x, 1), heads, b.dim(x, 2) // heads]
    return b.hint(b.reshape(x, shape), shape)


def inverse_root(b: GraphBuilder, size: Size, like: Value) -> Value | float:
    """1 / sqrt(size), the default scale of a dot product."""
    return b.Reciprocal(b.Sqrt(b.scalar(size, like))) if isinstance(size, Value) else max(size, 1) ** -0.5


def as_heads(b: GraphBuilder, x: Value, count: Size) -> Value:
    return b.Transpose(unpack_heads(b, x, count), perm=[0, 2, 1, 3])


def merged_heads(b: GraphBuilder, x: Value) -> Value:
    batch, heads, length, size = b.dims(x)
    return b.reshape(b.Transpose(x, perm=[0, 2, 1, 3]), [batch, length, heads * size])


def parts(b: GraphBuilder, x: Value, sizes: Sequence[Size]) -> list[Value]:
    return b.multi("Split", len(sizes), x, list(sizes), axis=-1)


def dot_scores(b: GraphBuilder, q: Value, k: Value, scale: float) -> Value:
    """The query heads that share a key head lie end to end, so keys are never repeated."""
    batch, heads, queries, size = b.dims(q)
    groups = b.dim(k, 1)
    grouped = b.reshape(
        q * (scale or inverse_root(b, size, q)), [batch, groups, heads // groups * queries, size]
    )
    return b.reshape(grouped @ b.Transpose(k, perm=[0, 1, 3, 2]), [batch, heads, queries, b.dim(k, 2)])


def weighted_values(b: GraphBuilder, weights: Value, v: Value) -> Value:
    batch, heads, queries, keys = b.dims(weights)
    groups = b.dim(v, 1)
    y = b.reshape(weights, [batch, groups, heads // groups * queries, keys]) @ v
    return merged_heads(b, b.reshape(y, [batch, heads, queries, b.dim(v, 3)]))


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
        penalty = b.Where(b.arange(keys) <= last, penalty, HIDDEN)
    return scores if mask is None and causal_from is None else b.hint(scores + penalty, scores.shape)


class _Softmax(NamedTuple):
    """What turns dot products into weights."""

    mask: Value | None
    attention_bias: Value | None
    unidirectional: int
    mask_filter_value: float
    scale: float


def _attended(
    b: GraphBuilder,
    q: Value,
    k: Value,
    v: Value,
    past_key: Value | None,
    past_value: Value | None,
    softmax: _Softmax,
) -> list[Value]:
    """From heads: the result, all keys and values, and the scores."""
    cached = 0 if past_key is None else b.dim(past_key, 2)
    if past_key is not None and past_value is not None:
        k, v = b.Concat(past_key, k, axis=2), b.Concat(past_value, v, axis=2)
    scores = dot_scores(b, q, k, softmax.scale)
    scores = b.hint(plus(scores, softmax.attention_bias), scores.shape)
    causal_from = cached if softmax.unidirectional else None
    scores = _masked(b, scores, softmax.mask, softmax.mask_filter_value, causal_from)
    return [weighted_values(b, b.Softmax(scores), v), k, v, scores]


def _self_attention(
    b: GraphBuilder, projections: Sequence[Value], heads: int, past: Value | None, softmax: _Softmax
) -> list[Value]:
    """The result, and the cache, which stacks keys on values."""
    past_key, past_value = (None, None) if past is None else (b.Gather(past, 0), b.Gather(past, 1))
    q, k, v = (as_heads(b, x, heads) for x in projections)
    y, k, v, _ = _attended(b, q, k, v, past_key, past_value, softmax)
    return [y, b.Concat(b.Unsqueeze(k, [0]), b.Unsqueeze(v, [0]), axis=0)]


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
    refuse(past_present_share_buffer=past_present_share_buffer, past_sequence_length=past_sequence_length)
    refuse(do_rotary=do_rotary)
    projections = parts(b, plus(x @ weights, bias), qkv_hidden_sizes or [b.dim(weights, 1) // 3] * 3)
    softmax = _Softmax(mask, attention_bias, unidirectional, mask_filter_value, scale)
    return _self_attention(b, projections, num_heads, past, softmax)


@define("QAttention")
def quantized_attention(
    b: GraphBuilder,
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    weight_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    weight_zero: Value | None = None,
    past: Value | None = None,
    *,
    num_heads: int,
    past_present_share_buffer: int = 0,
    do_rotary: int = 0,
    unidirectional: int = 0,
    mask_filter_value: float = _MASK_FILTER,
    scale: float = 0,
) -> list[Value]:
    """Attention whose projection is a MatMulIntegerToFloat."""
    refuse(past_present_share_buffer=past_present_share_buffer, do_rotary=do_rotary)
    projected = matmul_integer_to_float(b, x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    projected = b.hint(projected, [b.dim(x, 0), b.dim(x, 1), b.dim(weights, 1)])
    softmax = _Softmax(mask, None, unidirectional, mask_filter_value, scale)
    return _self_attention(b, parts(b, projected, [b.dim(weights, 1) // 3] * 3), num_heads, past, softmax)


def keeps_cache(node: Node) -> bool:
    """Whether it has present_key and present_value, in which a kernel joins the cache and the new keys."""
    return len(node.outputs) > 2 and None not in node.outputs[1:3]


def refuse_unkept_cache(node: Node, past: Value | None) -> None:
    if past is not None and not keeps_cache(node):
        raise InputError("it has a past but no present_key and present_value, and so onnxruntime misreads it")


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
    node: Node,
    num_heads: int,
    unidirectional: int = 0,
    mask_filter_value: float = _MASK_FILTER,
    scale: float = 0,
) -> list[Value]:
    """Softmax(scale Q K^T + attention bias + mask) V for each head, over the cached and the new keys."""
    refuse(past_sequence_length=past_sequence_length, cache_indirection=cache_indirection)
    refuse_unkept_cache(node, past_key)
    if k is None or v is None:
        raise InputError("its definition does not cover keys and values that are packed into another input")
    biases: Sequence[Value | None] = [None] * 3
    if bias is not None:
        biases = parts(b, bias, [b.dim(q, 2), b.dim(q, 2), b.dim(bias, 0) - 2 * b.dim(q, 2)])
    # Keys and values that come as heads are a cache, which holds its bias already.
    q, k, v = (
        x if x.rank == 4 else as_heads(b, plus(x, shift), num_heads)
        for x, shift in zip((q, k, v), biases, strict=True)
    )
    softmax = _Softmax(mask, attention_bias, unidirectional, mask_filter_value, scale)
    return _attended(b, q, k, v, past_key, past_value, softmax)
