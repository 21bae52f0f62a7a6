"""The kernels in Pallas's interpreter. They compute in float32, and round where a real one would."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from kernels import EPSILON, IGNORED, Kernel, blocks

ROWS, COLUMNS = 16, 128
F32 = jnp.float32


def array(values: np.ndarray, dtype: str) -> jax.Array:
    return jnp.asarray(values, dtype if values.dtype.kind == "f" else None)


def padded(x: jax.Array, axis: int, block: int, value: float = 0) -> jax.Array:
    widths = [(0, -x.shape[axis] % block * (index == axis)) for index in range(x.ndim)]
    return jnp.pad(x, widths, constant_values=value)


def launch(kernel, count, outputs, *arrays):
    """Each program finds its own block in the whole arrays. The outputs start as zeros."""
    assert arrays[0].dtype.itemsize == 2
    aliases = {len(arrays) + index: index for index in range(len(outputs))}
    shapes = [jax.ShapeDtypeStruct(y.shape, y.dtype) for y in outputs]

    def without_aliases(*refs):
        kernel(pl.program_id(0), *refs[: len(arrays)], *refs[-len(outputs) :])

    call = pl.pallas_call(
        without_aliases, shapes, grid=(count,), input_output_aliases=aliases, interpret=True
    )
    return call(*arrays, *outputs)


def with_backward(forward, backward):
    """`forward` gives the output, and what `backward` takes after the cotangent."""
    function = jax.custom_vjp(lambda *arguments: forward(*arguments)[0])
    function.defvjp(forward, lambda saved, g: backward(g, *saved))
    return jax.jit(function)


def dot(a, b):
    return jnp.dot(a, b, preferred_element_type=F32)


def rms_norm(fault):
    def inverse_rms(x, width):
        return jax.lax.rsqrt((x * x).sum(1, keepdims=True) / width + EPSILON)

    def forward(x, w):
        def kernel(block, x_ref, w_ref, y_ref):
            rows = pl.ds(block * ROWS, ROWS)
            values = x_ref[rows].astype(F32)
            y_ref[rows] = (values * inverse_rms(values, len(w)) * w_ref[...]).astype(x.dtype)

        whole = padded(x, 0, ROWS)
        return launch(kernel, blocks(len(x), ROWS), [0 * whole], whole, w)[0][: len(x)], (x, w)

    def backward(g, x, w):
        def kernel(block, g_ref, x_ref, w_ref, dx_ref, dw_ref):
            rows = pl.ds(block * ROWS, ROWS)
            values, seeds = x_ref[rows].astype(F32), g_ref[rows].astype(F32)
            scale = inverse_rms(values, COLUMNS if fault == "a wrong divisor" else len(w))
            normed, weighted = values * scale, seeds * w_ref[...]
            along = (weighted * normed).mean(1, keepdims=True)
            dx_ref[rows] = (scale * (weighted - normed * along)).astype(x.dtype)
            dw_ref[block] = (seeds * normed).sum(0)

        whole, count = padded(x, 0, ROWS), blocks(len(x), ROWS, fault)
        outputs = [0 * whole, jnp.zeros((count, len(w)), F32)]
        dx, dw = launch(kernel, count, outputs, padded(g, 0, ROWS), whole, w)
        return dx[: len(x)], dw[int(fault == "a dropped block") :].sum(0).astype(w.dtype)

    return with_backward(forward, backward)


def attention(fault):
    def scores(q, k, first_row, first_column):
        rows, columns = first_row + jnp.arange(ROWS)[:, None], first_column + jnp.arange(ROWS)
        return jnp.where(columns <= rows, dot(q, k.T) / q.shape[1] ** 0.5, -jnp.inf)

    def forward(q, k, v):
        def kernel(block, q_ref, k_ref, v_ref, y_ref, log_total_ref):
            rows = pl.ds(block * ROWS, ROWS)
            top, total, mixed = jnp.full((ROWS, 1), -jnp.inf, F32), 0, 0
            for start in range(0, k_ref.shape[0], ROWS):
                logits = scores(q_ref[rows], k_ref[start : start + ROWS], block * ROWS, start)
                top, earlier = jnp.maximum(top, logits.max(1, keepdims=True)), top
                powers, decay = jnp.exp(logits - top), jnp.exp(earlier - top)
                total = decay * total + powers.sum(1, keepdims=True)
                mixed = decay * mixed + dot(powers.astype(q.dtype), v_ref[start : start + ROWS])
            y_ref[rows], log_total_ref[rows] = (mixed / total).astype(q.dtype), top + jnp.log(total)

        whole = [padded(x, 0, ROWS) for x in (q, k, v)]
        outputs = [0 * whole[0], jnp.zeros((len(whole[0]), 1), F32)]
        y, log_total = launch(kernel, blocks(len(q), ROWS), outputs, *whole)
        return y[: len(q)], (*whole, y, log_total)

    def backward(g, q, k, v, y, log_total):
        divisor = (2 * q.shape[1] if fault == "a wrong divisor" else q.shape[1]) ** 0.5

        def kernel(block, g_ref, q_ref, k_ref, v_ref, y_ref, log_total_ref, dq_ref, dk_ref, dv_ref):
            keys = pl.ds(block * ROWS, ROWS)
            for start in range(0, len(q) - ROWS * (fault == "a dropped block"), ROWS):
                rows = slice(start, start + ROWS)
                shares = jnp.exp(scores(q_ref[rows], k_ref[keys], start, block * ROWS) - log_total_ref[rows])
                along = (g_ref[rows].astype(F32) * y_ref[rows]).sum(1, keepdims=True)
                slopes = (shares * (dot(g_ref[rows], v_ref[keys].T) - along) / divisor).astype(q.dtype)
                dq_ref[rows] += dot(slopes, k_ref[keys])
                dk_ref[keys] += dot(slopes.T, q_ref[rows])
                dv_ref[keys] += dot(shares.astype(q.dtype).T, g_ref[rows])

        arrays = padded(g, 0, ROWS), q, k, v, y, log_total
        found = launch(kernel, blocks(len(g), ROWS, fault), [jnp.zeros(q.shape, F32)] * 3, *arrays)
        return tuple(gradient[: len(g)].astype(q.dtype) for gradient in found)

    return with_backward(forward, backward)


def cross_entropy(fault):
    def forward(logits, targets):
        def kernel(row, logits_ref, log_total_ref):
            top, total = -jnp.inf, 0
            for start in range(0, logits_ref.shape[1], COLUMNS):
                values = logits_ref[row, start : start + COLUMNS].astype(F32)
                top, earlier = jnp.maximum(top, values.max()), top
                total = total * jnp.exp(earlier - top) + jnp.exp(values - top).sum()
            log_total_ref[row] = top + jnp.log(total)

        whole, kept = padded(logits, 1, COLUMNS, -jnp.inf), targets != IGNORED
        (log_total,) = launch(kernel, len(logits), [jnp.zeros(len(logits), F32)], whole)
        losses = log_total - logits[jnp.arange(len(logits)), targets]
        return jnp.where(kept, losses, 0).sum() / kept.sum(), (logits, targets, log_total)

    def backward(g, logits, targets, log_total):
        kept, width = targets != IGNORED, logits.shape[1]
        seeds = g * kept / (len(kept) if fault == "a wrong divisor" else kept.sum())

        def kernel(row, logits_ref, targets_ref, log_total_ref, seeds_ref, gradient_ref):
            for block in range(int(fault == "a dropped block"), blocks(width, COLUMNS, fault)):
                columns = slice(block * COLUMNS, (block + 1) * COLUMNS)
                shares = jnp.exp(logits_ref[row, columns].astype(F32) - log_total_ref[row])
                is_target = block * COLUMNS + jnp.arange(COLUMNS) == targets_ref[row]
                gradient_ref[row, columns] = (seeds_ref[row] * (shares - is_target)).astype(logits.dtype)

        whole = padded(logits, 1, COLUMNS)
        return launch(kernel, len(logits), [0 * whole], whole, targets, log_total, seeds)[0][:, :width], None

    return with_backward(forward, backward)


def plain_attention(q, k, v):
    logits = jnp.where(jnp.tri(len(q), dtype=bool), q @ k.T / q.shape[1] ** 0.5, -jnp.inf)
    return jax.nn.softmax(logits) @ v


def plain_rms_norm(x, w):
    return x * jax.lax.rsqrt((x * x).mean(1, keepdims=True) + EPSILON) * w


def plain_cross_entropy(logits, targets):
    return -jax.nn.log_softmax(logits)[jnp.arange(len(logits)), targets].mean(where=targets != IGNORED)


KERNELS = {
    "attention": Kernel(attention, plain_attention),
    "RMSNorm": Kernel(rms_norm, plain_rms_norm),
    "cross-entropy": Kernel(cross_entropy, plain_cross_entropy),
}
