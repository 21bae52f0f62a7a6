"""Softmax attention and rotary position embeddings."""

import math
from functools import reduce
from operator import and_

from gradcheck.errors import InputError
from gradcheck.graph.definitions.attention import inverse_root, unpack_heads
from gradcheck.graph.values import BOOL
from gradcheck.rules import Builder, Gradients, Op, Size, Value, rule
from gradcheck.rules.precision import widened

# From this version on, Attention pads a mask that is shorter than the keys. Before, it broadcasts one.
PADDED_MASK = 24


def _packed_heads(op: Op, x: Value, attribute: str) -> int | None:
    """How many heads share the last axis of a 3-D input. It is None for a 4-D input."""
    heads: int | None = op.attr(attribute)
    if x.shape is not None and x.rank == 3 and not heads:
        raise InputError(f"its input has three axes, so it needs {attribute}")
    return heads if x.shape is None or x.rank == 3 else None


@rule("Attention")
@widened
def attention(b: Builder, op: Op) -> Gradients:
    """With P = Softmax(S): dV = P^T dY, dP = dY V^T, dS = P (dP - sum(dP P)), and dMask = dS, summed back.

    Then dQ = scale dS' K and dK = scale dS'^T Q, where dS' is dS times the soft cap's slope. Grouped heads
    add up, and caches take their part of dK and dV. The cotangents of the other outputs join where those are
    taken. Masked scores, and rows that are masked throughout, pass nothing on.
    """

    def heads_first(x: Value, attribute: str) -> Value:
        if heads := _packed_heads(op, x, attribute):
            return b.Transpose(unpack_heads(b, x, heads), perm=[0, 2, 1, 3])
        return b.hint(x, x.shape or (None,) * 4)

    def forward(
        query: Value,
        key: Value,
        value: Value,
        mask: Value | None = None,
        past_key: Value | None = None,
        past_value: Value | None = None,
        lengths: Value | None = None,
    ) -> list[Value]:
        q = heads_first(query, "q_num_heads")
        k, v = heads_first(key, "kv_num_heads"), heads_first(value, "kv_num_heads")
        batch, heads, queries, size = b.dims(q)
        offset: Size = 0
        if lengths is not None:
            lengths = b.Unsqueeze(lengths, [1, 2, 3])
            offset = lengths - queries
        if (past_key is None) != (past_value is None):
            raise InputError("past_key and past_value must be given together")
        if past_key is not None:
            offset = b.dim(past_key, 2)
            k, v = b.Concat(past_key, k, axis=2), b.Concat(past_value, v, axis=2)
        groups, keys = b.dim(k, 1), b.dim(k, 2)
        # The query heads of a group lie end to end, so keys and values are never repeated.
        grouped = [batch, groups, heads // groups * queries]
        scale = inverse_root(b, size, q) if op.attr("scale") is None else op.attr("scale")
        products = b.reshape(q * scale, [*grouped, size]) @ b.Transpose(k, perm=[0, 1, 3, 2])
        raw = b.reshape(products, [batch, heads, queries, keys])
        capped = b.Tanh(raw / cap) * cap if (cap := op.attr("softcap")) else raw
        allowed = _visible(b, op, queries, keys, offset, lengths)
        biased = capped
        if mask is not None:
            mask = _full_mask(b, op, mask if mask.dtype == BOOL else b.cast(mask, q), keys)
            allowed.append(mask if mask.dtype == BOOL else mask > -math.inf)
            biased = capped if mask.dtype == BOOL else b.hint(capped + mask, capped.shape)
        biased, weights = _masked_softmax(b, biased, allowed)
        y = b.reshape(b.reshape(weights, [*grouped, keys]) @ v, [batch, heads, queries, b.dim(v, 3)])
        if _packed_heads(op, query, "q_num_heads"):
            y = b.reshape_like(b.Transpose(y, perm=[0, 2, 1, 3]), op.output)
        stages = dict(enumerate((raw, capped, biased, weights)))
        if (mode := op.attr("qk_matmul_output_mode")) not in stages:
            raise InputError(f"qk_matmul_output_mode is {mode}, and only 0 to 3 are defined")
        return [y, k, v, stages[mode]]

    return op.through(forward)


def _visible(
    b: Builder, op: Op, queries: Size, keys: Size, offset: Size, lengths: Value | None
) -> list[Value]:
    """The conditions, apart from the mask, under which a query sees a key."""
    key = b.arange(keys)
    ahead = key - (b.Unsqueeze(b.arange(queries), [1]) + offset)
    conditions = [] if lengths is None else [key < lengths]
    if op.attr("is_causal"):
        conditions.append(ahead <= 0)
    if (left := op.attr("left_window_size", -1)) >= 0:
        conditions.append(ahead >= -left)
    if (right := op.attr("right_window_size", -1)) >= 0:
        conditions.append(ahead <= right)
    return conditions


def _full_mask(b: Builder, op: Op, mask: Value, keys: Size) -> Value:
    """The mask, extended to hide the keys that it does not reach."""
    if op.version < PADDED_MASK or mask.shape == ():
        return mask
    missing = keys - b.dim(mask, -1)
    if not isinstance(missing, Value) and not missing:
        return mask
    padded = b.Pad(mask, [0, missing], False if mask.dtype == BOOL else -math.inf, axes=[-1])
    return b.hint(padded, mask.shape and (*mask.shape[:-1], keys))


def _masked_softmax(b: Builder, scores: Value, conditions: list[Value]) -> tuple[Value, Value]:
    """The scores with -inf where a condition fails, and their softmax, which is 0 for a row of -inf."""
    if not conditions:
        return scores, b.Softmax(scores)
    allowed = b.Expand(reduce(and_, conditions), [1, 1, 1, 1])
    alive = b.sum(b.cast(allowed, scores), [3], keepdims=True) > 0
    masked = b.hint(b.Where(allowed, scores, -math.inf), scores.shape)
    weights = b.Softmax(b.hint(b.Where(alive, masked, 0), scores.shape))
    return masked, b.hint(b.Where(alive, weights, 0), scores.shape)


@rule("RotaryEmbedding")
@widened
def rotary_embedding(b: Builder, op: Op) -> Gradients:
    """Each pair of dY is rotated back: dX1 = cos dY1 + sin dY2 and dX2 = cos dY2 - sin dY1.

    dCos = X1 dY1 + X2 dY2 and dSin = X1 dY2 - X2 dY1, summed over heads and over tokens that share a
    position. Elements beyond the rotary dimension pass dY on.
    """

    def forward(source: Value, cos: Value, sin: Value, positions: Value | None = None) -> Value:
        heads = _packed_heads(op, source, "num_heads")
        x = unpack_heads(b, source, heads) if heads else b.hint(source, source.shape or (None,) * 4)
        *lead, size = b.dims(x)
        rotated = op.attr("rotary_embedding_dim") or size
        cos, sin = (
            b.Unsqueeze(table if positions is None else b.Gather(table, positions), [2 if heads else 1, 3])
            for table in (cos, sin)
        )
        turned, pair_axis = b.slice(x, 3, 0, rotated), 3
        if op.attr("interleaved"):
            cos, sin = (b.Transpose(table, perm=[0, 1, 2, 4, 3]) for table in (cos, sin))
            pairs, pair_axis = b.reshape(turned, [*lead, rotated // 2, 2]), 4
        else:
            pairs = b.reshape(turned, [*lead, 2, rotated // 2])
        first, second = b.split(pairs, pair_axis, 2)
        pairs = b.Concat(cos * first - sin * second, sin * first + cos * second, axis=pair_axis)
        y = b.reshape(pairs, [*lead, rotated])
        if rotated is not size:
            y = b.Concat(y, b.slice(x, 3, rotated), axis=3)
        return b.reshape_like(y, source)

    return op.through(forward)
