"""Det. ONNX has no matrix inverse, and a singular matrix has a gradient all the same."""

import numpy as np

from gradcheck.rules import Builder, Gradients, Op, Size, Value, rule
from gradcheck.rules.positions import fit

# Up to this static size the cofactors are taken from minors, which needs no Scan. Minors cost n^2 times
# the forward pass, so larger matrices are eliminated instead.
LARGEST_BY_MINORS = 4


@rule("Det")
def det(b: Builder, op: Op) -> Gradients:
    """dX = dY * the cofactor matrix of X, which is det(X) X^-T where X has an inverse.

    The cofactors come from minors up to 4 x 4, and otherwise from Gaussian elimination with full pivoting in
    O(n^3). The last pivot is never divided by, so singular matrices are exact, to second order too.
    """
    x, g = op.inputs[0], b.widen(op.cotangent)
    n, count = b.dim(x, -1), b.size(g)
    matrices = b.reshape(b.widen(x), [count, n, n])
    if isinstance(n, Value) or n > LARGEST_BY_MINORS:
        steps = b.maximum(n, 1)  # onnxruntime cannot scan an empty axis.
        cofactors = _resized(b, _by_elimination(b, _resized(b, matrices, steps), count, steps), n)
    else:
        cofactors = _by_minors(b, matrices, n)
    return b.cast(b.reshape_like(b.reshape(g, [count, 1, 1]) * cofactors, x), x)


def _by_minors(b: Builder, matrices: Value, n: int) -> Value:
    if n < 2:
        return b.full([n, n], 1, matrices)
    others = np.array([np.delete(np.arange(n, dtype=np.int64), index) for index in range(n)])
    minors = b.transpose(b.Gather(b.Gather(matrices, others, axis=2), others, axis=1), [0, 1, 3, 2, 4])
    return b.Det(minors) * (-1.0) ** np.indices((n, n)).sum(axis=0)


def _by_elimination(b: Builder, matrices: Value, count: Size, n: Size) -> Value:
    """With L X R^T = D diagonal and det L = det R = 1 but for their signs, cof X = sign * L^T cof(D) R."""
    index = b.arange(n)
    diagonal = b.Equal(b.Unsqueeze(index, [1]), index)
    pivots, left, right, rows, columns = _eliminate(b, matrices, b.cast(diagonal, matrices), count, n)
    others = b.ReduceProd(b.Where(diagonal, 1, _flipped(b, pivots)), [2])
    # Two zero pivots leave a 2 x 2 block of D uneliminated. It is zero, but its slopes are not.
    zero = b.Equal(pivots, 0)
    block = b.ReduceProd(b.Where(b.Unsqueeze(index, [1]) < n - 2, pivots, 1), [1]) * (
        right @ _flipped(b, left @ matrices)
    )
    cofactors = b.Where(diagonal, others, b.Where(b.And(zero, _flipped(b, zero)), -block, 0))
    sign = b.Det(b.cast(b.Equal(rows, _flipped(b, columns)), matrices))
    return b.reshape(sign, [count, 1, 1]) * (_flipped(b, left) @ cofactors @ right)


def _eliminate(b: Builder, matrices: Value, identity: Value, count: Size, n: Size) -> list[Value]:
    """Along axis 1, for each step: the pivot, its rows of L and of R, and its row and column number.

    Nothing is swapped. `free_rows` and `free_columns` hold 1 for those that have had no pivot yet.
    """

    def step(
        rest: Value, left: Value, right: Value, free_rows: Value, free_columns: Value, _: Value
    ) -> list[Value]:
        free = free_rows @ _flipped(b, free_columns)
        candidates = abs(rest) * free + (free - 1)
        best = b.ArgMax(b.reshape(candidates, [count, 1, n * n]), axis=2)
        i, j = best / n, best % n
        at_row, at_column = (b.cast(b.Equal(k, b.arange(n)), rest) for k in (i, j))
        row, column = at_row @ rest, rest @ _flipped(b, at_column)
        pivot = at_row @ column
        divisor = b.Where(b.Equal(pivot, 0), 1, pivot)  # Then all that is left is zero.
        free_rows, free_columns = free_rows - _flipped(b, at_row), free_columns - _flipped(b, at_column)
        down, across = free_rows * column / divisor, free_columns * _flipped(b, row) / divisor
        left_row, right_row = at_row @ left, at_column @ right
        states = [rest - down @ row, left - down @ left_row, right - across @ right_row]
        return [*states, free_rows, free_columns, pivot, left_row, right_row, i, j]

    identities, free = b.Expand(identity, [count, n, n]), b.full([count, n, 1], 1, matrices)
    states = [matrices, b.hint(identities, matrices.shape), identities, free, free]
    stacked = b.scan(step, states, [b.arange(n)])[len(states) :]
    return [
        b.transpose(b.reshape(value, [n, count, width]), [1, 0, 2])
        for value, width in zip(stacked, (1, n, n, 1, 1), strict=True)
    ]


def _resized(b: Builder, matrices: Value, n: Size) -> Value:
    return fit(b, fit(b, matrices, 1, n), 2, n)


def _flipped(b: Builder, matrices: Value) -> Value:
    return b.transpose(matrices, [0, 2, 1])
