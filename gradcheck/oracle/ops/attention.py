"""Attention and rotary embeddings."""

import math

import numpy as np

from gradcheck.oracle import special
from gradcheck.oracle.compiler import NodeInfo
from gradcheck.oracle.ops.shape import agree, concat, pad_constant
from gradcheck.oracle.registry import kernel
from gradcheck.oracle.values import Array, onto, reshaped


def _heads(x: Array, count: int | None) -> Array:
    """(batch, sequence, heads * size) to (batch, heads, sequence, size), unless it has four axes already."""
    if x.ndim == 5:
        return x
    if not count:
        raise ValueError("an input of rank 3 needs the number of heads")
    return reshaped(x, *x.shape[1:3], count, x.shape[3] // count).swapaxes(2, 3)


def _merged(x: Array) -> Array:
    _, batch, heads, length, size = x.shape
    return reshaped(x.swapaxes(2, 3), batch, length, heads * size)


@kernel("Attention", fixed=(6,))
def attention(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None = None,
    past_key: Array | None = None,
    past_value: Array | None = None,
    valid_keys: Array | None = None,
    *,
    is_causal: int,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: int,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float,
    softmax_precision: int | None = None,
    node: NodeInfo,
) -> tuple[Array, Array, Array, Array]:
    """A query that may attend to no key gives zeros. A short mask is padded from opset 24 on."""
    packed = q.ndim == 4
    q, k, v = _heads(q, q_num_heads), _heads(k, kv_num_heads), _heads(v, kv_num_heads)
    agree("the batches", q.shape[1], k.shape[1], v.shape[1])
    offset: Array | int = 0
    if (past_key is None) != (past_value is None):
        raise ValueError("past_key and past_value must be given together")
    if past_key is not None and past_value is not None:
        k, v, offset = concat(past_key, k, axis=2), concat(past_value, v, axis=2), past_key.shape[3]
    elif valid_keys is not None:
        offset = valid_keys.reshape(-1, 1, 1, 1) - q.shape[3]
    keys, values = (np.repeat(heads, q.shape[2] // heads.shape[2], 2) for heads in (k, v))
    raw = q @ keys.swapaxes(-1, -2) * (1 / math.sqrt(q.shape[-1]) if scale is None else scale)
    capped = softcap * np.tanh(raw / softcap) if softcap else raw

    key = np.arange(k.shape[3])
    ahead = key - np.arange(q.shape[3])[:, None] - offset
    hidden = np.zeros(ahead.shape, bool)
    if is_causal or right_window_size >= 0:
        hidden |= ahead > (0 if is_causal else right_window_size)
    if left_window_size >= 0:
        hidden |= ahead < -left_window_size
    if valid_keys is not None:
        if (valid_keys > len(key)).any():
            raise ValueError(f"nonpad_kv_seqlen counts {valid_keys.max()} keys, but there are {len(key)}")
        hidden = hidden | (key >= valid_keys.reshape(-1, 1, 1, 1))
    bias = np.where(hidden, -np.inf, 0.0)
    if mask is not None:
        mask = np.where(mask, 0.0, -np.inf) if mask.dtype == bool else mask.astype(raw.dtype, copy=False)
        if node.version >= 24 and mask.ndim > 1:
            mask = pad_constant(mask, [(0, len(key) - mask.shape[-1])], -np.inf)
        bias = bias + onto(mask, raw)
    biased = capped + bias
    weights = np.where(np.isneginf(bias).all(-1, keepdims=True), 0, special.softmax(biased, -1))
    y = weights @ values
    return _merged(y) if packed else y, k, v, (raw, capped, biased, weights)[qk_matmul_output_mode]


@kernel("RotaryEmbedding", fixed=(3,))
def rotary_embedding(
    x: Array,
    cos: Array,
    sin: Array,
    positions: Array | None = None,
    *,
    interleaved: int = 0,
    num_heads: int | None = None,
    rotary_embedding_dim: int = 0,
) -> Array:
    heads = _heads(x, num_heads)
    width = rotary_embedding_dim or heads.shape[-1]
    agree("the caches' shapes", cos.shape[1:], sin.shape[1:])
    cos, sin = ((table if positions is None else table[:, positions])[:, :, None] for table in (cos, sin))
    agree("the angles and the pairs", cos.shape[1:], (heads.shape[1], 1, heads.shape[3], width // 2))
    first, second = (
        (slice(0, width, 2), slice(1, width, 2))
        if interleaved
        else (slice(width // 2), slice(width // 2, width))
    )
    y = np.empty((max(len(x), len(cos), len(sin)), *heads.shape[1:]))
    y[..., first] = cos * heads[..., first] - sin * heads[..., second]
    y[..., second] = sin * heads[..., first] + cos * heads[..., second]
    y[..., width:] = heads[..., width:]
    return _merged(y) if x.ndim == 4 else y
