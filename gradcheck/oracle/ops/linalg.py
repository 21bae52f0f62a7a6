"""Matrix products, Einsum and Det."""

import math
import string

import numpy as np

from gradcheck.oracle.registry import kernel
from gradcheck.oracle.values import Array, onto, with_ndim, within_limit

# Below this many elements in all, searching for a contraction order costs more than it saves.
_EINSUM_PLANNING_SIZE = 20_000


def product(a: Array, b: Array) -> Array:
    """`a @ b` for tensors of two axes or more. One matrix `b` for everything makes one call to BLAS."""
    ndim = max(a.ndim, b.ndim)
    left, right = with_ndim(a, ndim), with_ndim(b, ndim)
    within_limit([*map(max, left.shape[1:-2], right.shape[1:-2]), a.shape[-2], b.shape[-1]])
    if math.prod(b.shape[:-2]) == 1 and b.ndim <= a.ndim:
        rows = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
        return (rows @ b.reshape(b.shape[-2:])).reshape(*a.shape[:-1], b.shape[-1])
    return left @ right


@kernel("MatMul", does="contract")
def matmul(a: Array, b: Array) -> Array:
    if min(a.ndim, b.ndim) < 2:
        raise ValueError("an operand is a scalar")
    y = product(a[:, None] if a.ndim == 2 else a, b[..., None] if b.ndim == 2 else b)
    if a.ndim == 2:
        y = y[..., 0, :]
    return y[..., 0] if b.ndim == 2 else y


@kernel("Gemm", does="contract")
def gemm(
    a: Array, b: Array, c: Array | None = None, *, alpha: float, beta: float, transA: int, transB: int
) -> Array:
    if b.ndim != 3:
        raise ValueError(f"B has rank {b.ndim - 1}, not 2")
    y = matmul(a.swapaxes(-1, -2) if transA and a.ndim > 2 else a, b.swapaxes(-1, -2) if transB else b)
    if alpha != 1:
        y = alpha * y
    if c is not None and beta != 0:
        y = y + onto(c if beta == 1 else beta * c, y)
    return y.astype(a.dtype, copy=False)


def _labels(equation: str, ranks: list[int]) -> tuple[list[list[int]], list[int]]:
    """The axes of each operand and of the result as numbers, from 1 on, with any ellipsis spelt out."""
    left, arrow, right = "".join(equation.split()).partition("->")
    terms = left.split(",")
    if len(terms) != len(ranks):
        raise ValueError(f"{equation!r} does not have {len(ranks)} operands")
    letters = sorted(set(left) & set(string.ascii_letters))
    if not arrow:
        right = "..." + "".join(letter for letter in letters if left.count(letter) == 1)
    hidden = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    end = 1 + len(letters) + max(hidden)

    def numbered(term: str, count: int) -> list[int]:
        before, ellipsis, after = term.partition("...")
        first, last = ([1 + letters.index(letter) for letter in part] for part in (before, after))
        return [*first, *(range(end - count, end) if ellipsis else ()), *last]

    return [numbered(*pair) for pair in zip(terms, hidden, strict=True)], numbered(right, max(hidden))


@kernel("Einsum", does="contract")
def einsum(*inputs: Array, equation: str) -> Array:
    terms, result = _labels(equation, [x.ndim - 1 for x in inputs])
    points = [0] if max(map(len, inputs)) > 1 else []
    operands: list[object] = []
    sizes: dict[int, int] = {}
    for x, term in zip(inputs, terms, strict=True):
        sizes.update((label, n) for label, n in zip(term, x.shape[1:], strict=False) if n != 1)
        operands += (x, [0, *term]) if len(x) > 1 else (x[0, ...], term)
    within_limit([sizes.get(label, 1) for label in result])
    plan = len(inputs) > 1 and sum(x.size for x in inputs) > _EINSUM_PLANNING_SIZE
    y = np.asarray(np.einsum(*operands, points + result, optimize=plan))  # type: ignore[call-overload]
    return y if points else y[None]


@kernel("Det")
def det(x: Array) -> Array:
    """Elimination with partial pivoting. NumPy's own goes through a logarithm, which costs digits."""
    size = x.shape[-1]
    if x.ndim < 3 or x.shape[-2] != size:
        raise ValueError(f"shape {x.shape[1:]} is not that of square matrices")
    work = x.reshape(math.prod(x.shape[:-2]), size, size).copy()
    every, result = np.arange(len(work)), np.ones(len(work))
    for _ in range(size):
        best = np.abs(work[:, :, 0]).argmax(1)
        row = work[every, best]
        work[every, best] = work[:, 0]
        result *= np.where(best == 0, row[:, 0], -row[:, 0])
        factors = work[:, 1:, :1] / np.where(row[:, 0] == 0, 1, row[:, 0])[:, None, None]
        work = work[:, 1:, 1:] - factors * row[:, None, 1:]
    return result.reshape(x.shape[:-2])
