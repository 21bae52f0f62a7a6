"""The kernels in Triton's interpreter, behind `torch.autograd.Function`s."""

import os

os.environ["TRITON_INTERPRET"] = "1"

import numpy as np
import torch
import triton
import triton.language as tl
from torch.nn import functional

from kernels import EPSILON, IGNORED, Kernel, blocks

ROWS, COLUMNS = tl.constexpr(16), tl.constexpr(128)


def array(values: np.ndarray, dtype: str) -> torch.Tensor:
    return torch.tensor(values, dtype=getattr(torch, dtype) if values.dtype.kind == "f" else torch.int64)


def with_backward(forward, backward):
    """`forward` gives the output, and what `backward` takes after the cotangent."""

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *arguments):
            assert arguments[0].itemsize == 2
            output, saved = forward(*(x.contiguous() for x in arguments))
            ctx.save_for_backward(*saved)
            return output

        @staticmethod
        def backward(ctx, g):
            return backward(g.contiguous(), *ctx.saved_tensors)

    return Function.apply


@triton.jit
def tile(start, count, width, padded: tl.constexpr):
    """The offsets of a block of rows, and which of them exist."""
    rows, columns = start + tl.arange(0, ROWS)[:, None], tl.arange(0, padded)[None, :]
    return rows * width + columns, (rows < count) & (columns < width)


@triton.jit
def load(pointer, offsets, mask):
    return tl.load(pointer + offsets, mask, 0).to(tl.float32)


@triton.jit
def norm_forward(x_ptr, w_ptr, y_ptr, count, width, epsilon):
    at, mask = tile(tl.program_id(0) * ROWS, count, width, COLUMNS)
    x, w = load(x_ptr, at, mask), load(w_ptr, at % width, mask)
    tl.store(y_ptr + at, x * tl.rsqrt(tl.sum(x * x, 1)[:, None] / width + epsilon) * w, mask)


@triton.jit
def norm_backward(g_ptr, x_ptr, w_ptr, dx_ptr, dw_ptr, count, width, divisor, epsilon):
    block, columns = tl.program_id(0), tl.arange(0, COLUMNS)
    at, mask = tile(block * ROWS, count, width, COLUMNS)
    g, x, w = load(g_ptr, at, mask), load(x_ptr, at, mask), load(w_ptr, at % width, mask)
    scale = tl.rsqrt(tl.sum(x * x, 1)[:, None] / divisor + epsilon)
    along = tl.sum(g * w * x * scale, 1)[:, None] / width
    tl.store(dx_ptr + at, scale * (g * w - x * scale * along), mask)
    tl.store(dw_ptr + block * width + columns, tl.sum(g * x * scale, 0), columns < width)


def rms_norm(fault):
    def forward(x, w):
        y = torch.empty_like(x)
        norm_forward[(blocks(len(x), ROWS.value),)](x, w, y, *x.shape, EPSILON)
        return y, (x, w)

    def backward(g, x, w):
        count, divisor = (
            blocks(len(x), ROWS.value, fault),
            COLUMNS.value if fault == "a wrong divisor" else len(w),
        )
        dx, dw = torch.zeros_like(x), torch.empty(count, len(w))
        norm_backward[(count,)](g, x, w, dx, dw, *x.shape, divisor, EPSILON)
        return dx, dw[int(fault == "a dropped block") :].sum(0).to(w.dtype)

    return with_backward(forward, backward)


@triton.jit
def scores(q, k, first_row, first_column, scale):
    is_past = first_column + tl.arange(0, ROWS)[None, :] <= first_row + tl.arange(0, ROWS)[:, None]
    return tl.where(is_past, tl.dot(q, tl.trans(k)) * scale, -float("inf"))


@triton.jit
def attention_forward(
    q_ptr, k_ptr, v_ptr, y_ptr, log_total_ptr, scale, count: tl.constexpr, width: tl.constexpr
):
    first = tl.program_id(0) * ROWS
    at, mask = tile(first, count, width, width)
    q, top = load(q_ptr, at, mask), tl.full((ROWS, 1), -float("inf"), tl.float32)
    total, mixed = tl.zeros((ROWS, 1), tl.float32), tl.zeros((ROWS, width), tl.float32)
    for start in range(0, count, ROWS):
        keys, exist = tile(start, count, width, width)
        logits, earlier = scores(q, load(k_ptr, keys, exist), first, start, scale), top
        top = tl.maximum(top, tl.max(logits, 1)[:, None])
        powers, decay = tl.exp(logits - top), tl.exp(earlier - top)
        total = decay * total + tl.sum(powers, 1)[:, None]
        mixed = decay * mixed + tl.dot(
            powers.to(q_ptr.dtype.element_ty).to(tl.float32), load(v_ptr, keys, exist)
        )
    tl.store(y_ptr + at, mixed / total, mask)
    rows = first + tl.arange(0, ROWS)[:, None]
    tl.store(log_total_ptr + rows, top + tl.log(total), rows < count)


@triton.jit
def attention_backward(
    g_ptr, q_ptr, k_ptr, v_ptr, y_ptr, log_total_ptr, found_ptr, scale, factor,
    last: tl.constexpr, count: tl.constexpr, width: tl.constexpr,
):  # fmt: skip
    first = tl.program_id(0) * ROWS
    keys, exist = tile(first, count, width, width)
    k, v = load(k_ptr, keys, exist), load(v_ptr, keys, exist)
    for start in range(0, last, ROWS):
        at, mask = tile(start, count, width, width)
        g, q, rows = load(g_ptr, at, mask), load(q_ptr, at, mask), start + tl.arange(0, ROWS)[:, None]
        shares = tl.exp(scores(q, k, start, first, scale) - load(log_total_ptr, rows, rows < count))
        slopes = shares * (tl.dot(g, tl.trans(v)) - tl.sum(g * load(y_ptr, at, mask), 1)[:, None]) * factor
        slopes = slopes.to(q_ptr.dtype.element_ty).to(tl.float32)
        tl.atomic_add(found_ptr + at, tl.dot(slopes, k), mask)
        tl.atomic_add(found_ptr + count * width + keys, tl.dot(tl.trans(slopes), q), exist)
        tl.atomic_add(found_ptr + 2 * count * width + keys, tl.dot(tl.trans(shares), g), exist)


def attention(fault):
    def forward(q, k, v):
        y, log_total = torch.empty_like(q), torch.empty(len(q))
        attention_forward[(blocks(len(q), ROWS.value),)](q, k, v, y, log_total, q.shape[1] ** -0.5, *q.shape)
        return y, (q, k, v, y, log_total)

    def backward(g, q, *saved):
        found, scale = torch.zeros(3, *q.shape), q.shape[1] ** -0.5
        factor = (2 * q.shape[1]) ** -0.5 if fault == "a wrong divisor" else scale
        last = len(q) - ROWS.value * (fault == "a dropped block")
        attention_backward[(blocks(len(q), ROWS.value, fault),)](
            g, q, *saved, found, scale, factor, last, *q.shape
        )
        return tuple(found.to(q.dtype))

    return with_backward(forward, backward)


@triton.jit
def log_totals(logits_ptr, log_total_ptr, width: tl.constexpr):
    row, top, total = tl.program_id(0), -float("inf"), 0.0
    for start in range(0, width, COLUMNS):
        columns, earlier = start + tl.arange(0, COLUMNS), top
        values = tl.where(
            columns < width, load(logits_ptr, row * width + columns, columns < width), -float("inf")
        )
        top = tl.maximum(top, tl.max(values))
        total = total * tl.exp(earlier - top) + tl.sum(tl.exp(values - top))
    tl.store(log_total_ptr + row, top + tl.log(total))


@triton.jit
def entropy_backward(logits_ptr, targets_ptr, log_total_ptr, seeds_ptr, gradient_ptr, width, skipped):
    row, columns = tl.program_id(0), (skipped + tl.program_id(1)) * COLUMNS + tl.arange(0, COLUMNS)
    shares = tl.exp(load(logits_ptr, row * width + columns, columns < width) - tl.load(log_total_ptr + row))
    slopes = shares - tl.where(columns == tl.load(targets_ptr + row), 1.0, 0.0)
    tl.store(gradient_ptr + row * width + columns, tl.load(seeds_ptr + row) * slopes, columns < width)


def cross_entropy(fault):
    def forward(logits, targets):
        log_total = torch.empty(len(logits))
        log_totals[(len(logits),)](logits, log_total, logits.shape[1])
        losses = log_total - logits[torch.arange(len(logits)), targets]
        return losses[targets != IGNORED].mean(), (logits, targets, log_total)

    def backward(g, logits, targets, log_total):
        kept, gradient, skipped = (
            targets != IGNORED,
            torch.zeros_like(logits),
            int(fault == "a dropped block"),
        )
        seeds = g * kept / (len(kept) if fault == "a wrong divisor" else kept.sum())
        grid = len(logits), blocks(logits.shape[1], COLUMNS.value, fault) - skipped
        entropy_backward[grid](logits, targets, log_total, seeds, gradient, logits.shape[1], skipped)
        return gradient, None

    return with_backward(forward, backward)


KERNELS = {
    "attention": Kernel(
        attention, lambda q, k, v: functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    ),
    "RMSNorm": Kernel(rms_norm, lambda x, w: functional.rms_norm(x, w.shape, w, EPSILON)),
    "cross-entropy": Kernel(
        cross_entropy, lambda logits, targets: functional.cross_entropy(logits, targets, ignore_index=IGNORED)
    ),
}
