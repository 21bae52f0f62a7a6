"""Attention, rotary position embeddings, and the layers that hand a state from one call to the next."""

import math
from functools import reduce
from operator import and_

from gradcheck.errors import InputError
from gradcheck.graph import BOOL
from gradcheck.graph.definitions import inverse_root, unpack_heads
from gradcheck.rules import Builder, Gradients, Op, Size, Value, rule
from gradcheck.rules.parts import is_few, summed
from gradcheck.rules.precision import widened

# From this version on, Attention pads a mask that is shorter than the keys. Before, it broadcasts one.
PADDED_MASK = 24

# For each update rule of LinearAttention, whether it takes the inputs decay and beta.
UPDATE_RULES = {
    "linear": (False, False),
    "gated": (True, False),
    "delta": (False, True),
    "gated_delta": (True, True),
}
CONVOLUTION_ACTIVATIONS = ("none", "silu", "swish")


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


@rule("LinearAttention")
@widened
def linear_attention(b: Builder, op: Op) -> Gradients:
    """Backpropagation through time, as a Scan, of S = D + k u^T with output scale q^T S.

    D is exp(decay) S under a gated rule, and else S. u is beta (v - D^T k) under a delta rule, and else v.
    Heads that share a state, a query or a key add up. The cotangents of present_state and states join S's.
    """
    update = op.attr("update_rule")
    if update not in UPDATE_RULES:
        raise InputError(f"the update rule is {update!r}, not one of {', '.join(UPDATE_RULES)}")
    if UPDATE_RULES[update] != (op.input(4) is not None, op.input(5) is not None):
        raise InputError(f"decay is for gated rules and beta for delta rules, and the rule is {update!r}")
    key_heads, query_heads = op.attr("kv_num_heads"), op.attr("q_num_heads")
    heads = op.attr("v_num_heads") or key_heads

    def by_token(x: Value, groups: int, rows: int) -> Value:
        """As (token, batch, group, row, size)."""
        x = b.Transpose(unpack_heads(b, x, groups * rows), perm=[1, 0, 2, 3])
        tokens, batch, _, size = b.dims(x)
        return b.reshape(x, [tokens, batch, groups, rows, size])

    def for_each_state(x: Value, rows: int) -> Value:
        x = by_token(x, key_heads, rows)
        return x if heads == key_heads else b.Gather(x, b.arange(heads) // (heads // key_heads), axis=2)

    def forward(
        query: Value,
        key: Value,
        value: Value,
        past: Value | None = None,
        decay: Value | None = None,
        beta: Value | None = None,
    ) -> list[Value]:
        q, k, v = (
            for_each_state(query, query_heads // key_heads),
            for_each_state(key, 1),
            by_token(value, heads, 1),
        )
        shape = [b.dim(k, 1), heads, b.dim(k, 4), b.dim(v, 4)]
        gates = {}
        if decay is not None:
            gates["decay"] = b.move_axis(by_token(b.Exp(decay), heads, 1), 4, 3)
        if beta is not None:
            gates["beta"] = b.Unsqueeze(b.Transpose(beta, perm=[1, 0, 2]), [3, 4])

        def step(before: Value, q: Value, k: Value, v: Value, *slices: Value) -> list[Value]:
            gate = dict(zip(gates, slices, strict=True))
            state = b.hint(before * gate.get("decay", 1), before.shape)
            if "beta" in gate:
                v = gate["beta"] * (v - k @ state)
            state = b.hint(state + b.move_axis(k, 3, 2) @ v, before.shape)
            return [state, q @ state, state]

        start = b.hint(b.full(shape, 0, v) if past is None else b.reshape(past, shape), shape)
        scale = op.attr("scale") or inverse_root(b, shape[2], q)
        last, y, states = b.scan(step, [start], [q * scale, k, v, *gates.values()])
        y, states = (b.Transpose(stacked, perm=[1, 0, 2, 3, 4]) for stacked in (y, states))
        return [b.reshape_like(y, op.output), last, states]

    return op.through(forward)


@rule("CausalConvWithState")
@widened
def causal_convolution(b: Builder, op: Op) -> Gradients:
    """With P = (past_state, input) and dZ = dY times the activation's slope: dP[t + j d] += weight[j] dZ[t].

    dWeight[j] = sum(dZ[t] P[t + j d]) and dBias = sum(dZ). The cotangent of present_state joins the end of
    dP, which is then split between past_state and input.
    """
    activation, dilation = op.attr("activation"), op.attr("dilation", 1)
    if activation not in CONVOLUTION_ACTIVATIONS:
        raise InputError(f"the activation is {activation!r}, not one of {', '.join(CONVOLUTION_ACTIVATIONS)}")

    def forward(x: Value, weight: Value, bias: Value | None = None, past: Value | None = None) -> list[Value]:
        batch, channels, length = (b.dim(x, axis) for axis in range(3))
        taps = b.dim(weight, 2)
        if past is None:
            past = b.full([batch, channels, (taps - 1) * dilation], 0, x)
        samples = b.Concat(past, x, axis=2)

        def of_taps(first: Size, number: Size = 1) -> Value:
            # Gathered, as Conv needs a static number of channels for its groups, and at least one sample.
            places = b.Unsqueeze(b.arange(length), [1]) + b.arange(number) * dilation
            windows = b.Gather(b.slice(samples, 2, first * dilation), places, axis=2)
            return b.sum(windows * b.slice(weight, 2, first, first + number), [3])

        z = of_taps(0, taps) if is_few(taps) else summed(b, taps, of_taps, x)
        if bias is not None:
            z += b.Unsqueeze(bias, [1])
        return [z if activation == "none" else z * b.Sigmoid(z), b.slice(samples, 2, length)]

    return op.through(forward)
