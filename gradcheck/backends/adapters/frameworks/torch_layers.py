"""PyTorch's functions for normalisations, losses, attention and recurrent layers."""

import math
from collections.abc import Sequence

import torch
from torch.nn import functional

from gradcheck.backends.tables.conventions import as_heads, causal_bias, heads_like
from gradcheck.backends.tables.rows import Ints, Row, Table, Tensor, require

# PyTorch always ignores some class. No tensor has this many.
_NO_CLASS = 2**62


def _batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    var: Tensor,
    *,
    epsilon: float,
    momentum: float,
    training_mode: int = 0,
    varies: list[bool],
) -> Tensor:
    require(scale.dtype == mean.dtype == x.dtype, "mixed types")
    if not training_mode:
        require(not any(varies[3:]), "a derivative by the running statistics")
        return functional.batch_norm(x, mean, var, scale, bias, eps=epsilon)
    # Its own running variance is the unbiased one.
    own_var, own_mean = torch.var_mean(x, [0, *range(2, x.ndim)], correction=0)
    y = functional.batch_norm(x, None, None, scale, bias, training=True, eps=epsilon)
    return y, torch.lerp(own_mean, mean, momentum), torch.lerp(own_var, var, momentum)


def _trailing_norm(function: Row) -> Row:
    def row(x: Tensor, *affine: Tensor, axis: int, epsilon: float, stash_type: int) -> Tensor:
        shape = x.shape[axis:]
        require(all(it.dtype == x.dtype for it in affine), "mixed types")
        return function(x, shape, *(it.expand(shape) for it in affine), eps=epsilon)

    return row


def _group_norm(
    x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float, num_groups: int, stash_type: int = 1
) -> Tensor:
    return functional.group_norm(x, num_groups, scale, bias, epsilon)


def _lrn(x: Tensor, *, alpha: float, beta: float, bias: float, size: int) -> Tensor:
    """A window of even size leans the other way."""
    return functional.local_response_norm(x.flip(1), size, alpha, beta, bias).flip(1)


def _loss(function: Row, *, with_log_prob: bool = False) -> Row:
    def row(
        x: Tensor,
        target: Tensor,
        weights: Tensor = None,
        *,
        reduction: str,
        ignore_index: int = _NO_CLASS,
        varies: list[bool],
    ) -> Tensor:
        require(not any(varies[2:]), "a derivative by the weights of the classes")
        loss = function(x, target.long(), weights, ignore_index=ignore_index, reduction=reduction)
        return (loss, torch.log_softmax(x, 1)) if with_log_prob else loss

    return row


def _dropout(
    x: Tensor, ratio: float | None = None, training_mode: bool | None = False, *, seed: int = 0
) -> Tensor:
    return torch.native_dropout(x, 0.5 if ratio is None else ratio, bool(training_mode))


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor = None,
    past_key: Tensor = None,
    past_value: Tensor = None,
    *,
    is_causal: int,
    kv_num_heads: int | None = None,
    q_num_heads: int | None = None,
    scale: float | None = None,
) -> Tensor:
    q, k, v = as_heads(query, q_num_heads), as_heads(key, kv_num_heads), as_heads(value, kv_num_heads)
    if past_key is not None:
        k, v = torch.cat([past_key, k], 2), torch.cat([past_value, v], 2)
    require(mask is None or mask.shape[-1:] == k.shape[2:3], "a mask that is shorter than the keys")
    if is_causal and (mask is not None or past_key is not None):
        bias = q.new_tensor(causal_bias(q.shape[2], k.shape[2], 0 if past_key is None else past_key.shape[2]))
        if mask is not None:
            bias = torch.where(mask, bias, -math.inf) if mask.dtype == torch.bool else mask + bias
        mask, is_causal = bias, 0
    y = functional.scaled_dot_product_attention(
        q, k, v, mask, is_causal=bool(is_causal), scale=scale, enable_gqa=q.shape[1] != k.shape[1]
    )
    return heads_like(y, query), k, v


def _recurrent(functions: dict[str, Row], gates: Ints) -> Row:
    """`functions` are by the activations, the default first. `gates` puts ONNX's in PyTorch's order."""

    def row(
        x: Tensor,
        w: Tensor,
        r: Tensor,
        bias: Tensor = None,
        lengths: Ints | None = None,
        h: Tensor = None,
        c: Tensor = None,
        *,
        direction: str,
        hidden_size: int = 0,
        layout: int = 0,
        activations: Sequence[str] = (),
        linear_before_reset: int = 1,
    ) -> Tensor:
        def time_first(it: Tensor) -> Tensor:
            return it.swapaxes(0, 1) if layout else it

        x, count, hidden = time_first(x), len(w), r.shape[-1]
        fitting = (
            it
            for name, it in functions.items()
            if list(activations) in ([], name.split() * count, name.split() * 2)
        )
        require(function := next(fitting, None), "these activations")
        require(linear_before_reset, "a reset before the linear step")
        require(set(lengths or ()) <= {len(x)}, "sequences of several lengths")
        parts = [w, r, *(() if bias is None else bias.chunk(2, 1))]
        weights = [
            torch.cat([it[d].chunk(len(gates))[g] for g in gates]) for d in range(count) for it in parts
        ]
        states = [x.new_zeros(count, x.shape[1], hidden) if it is None else time_first(it) for it in (h, c)]
        x = x.flip(0) if direction == "reverse" else x
        start = states if function is torch.lstm else states[0]
        y, *ends = function(x, start, weights, bias is not None, 1, 0.0, True, count == 2, False)  # type: ignore[misc]
        y = (y.flip(0) if direction == "reverse" else y).unflatten(2, (count, hidden))
        return y.swapaxes(0, 1) if layout else y.swapaxes(1, 2), *map(time_first, ends)

    return row


TORCH_LAYERS: Table = {
    "Attention": _attention,
    "BatchNormalization": _batch_norm,
    "Dropout": _dropout,
    "GRU": _recurrent({"Sigmoid Tanh": torch.gru}, (1, 0, 2)),
    "GroupNormalization": _group_norm,
    "InstanceNormalization": lambda x, w, b, *, epsilon: functional.instance_norm(
        x, None, None, w, b, eps=epsilon
    ),
    "LRN": _lrn,
    "LSTM": _recurrent({"Sigmoid Tanh Tanh": torch.lstm}, (0, 2, 3, 1)),
    "LayerNormalization": _trailing_norm(functional.layer_norm),
    "LpNormalization": lambda x, *, axis, p: functional.normalize(x, p, axis, torch.finfo(x.dtype).tiny),
    "NegativeLogLikelihoodLoss": _loss(functional.nll_loss),
    "RMSNormalization": _trailing_norm(functional.rms_norm),
    "RNN": _recurrent({"Tanh": torch.rnn_tanh, "Relu": torch.rnn_relu}, (0,)),
    "SoftmaxCrossEntropyLoss": _loss(functional.cross_entropy, with_log_prob=True),
}
