"""Layers that hand a state from one call to the next: linear attention and causal convolution."""

from gradcheck.errors import InputError
from gradcheck.graph.definitions.attention import inverse_root, unpack_heads
from gradcheck.rules import Builder, Gradients, Op, Size, Value, rule
from gradcheck.rules.parts import is_few, summed
from gradcheck.rules.precision import widened

# For each update rule of LinearAttention, whether it takes the inputs decay and beta.
UPDATE_RULES = {
    "linear": (False, False),
    "gated": (True, False),
    "delta": (False, True),
    "gated_delta": (True, True),
}
CONVOLUTION_ACTIVATIONS = ("none", "silu", "swish")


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
