"""Matrix products."""

from gradcheck.graph import INT64
from gradcheck.rules import Builder, Gradients, Op, Value, rule
from gradcheck.rules.precision import widened

# From this version on, Gemm's A may have any rank.
BATCHED_GEMM = 29


@rule("Gemm")
def gemm(b: Builder, op: Op) -> Gradients:
    """dA = alpha dY B^T and dB = alpha A^T dY, transposed as the operand was; dC = beta dY, summed back."""
    left, right, bias, g = op.inputs[0], op.inputs[1], op.input(2), op.cotangent
    flip_left, flip_right, alpha, beta = map(op.attr, ("transA", "transB", "alpha", "beta"))

    def product(first: Value, flip_first: bool, second: Value, flip_second: bool) -> Value:
        scale = None if alpha == 1 else alpha
        return b.Gemm(first, second, alpha=scale, transA=flip_first or None, transB=flip_second or None)

    def batched(a: Value, w: Value, *_: Value) -> Value:
        a = b.move_axis(a, -1, -2) if flip_left and a.rank > 1 else a
        return a @ (b.Transpose(w) if flip_right else w) * alpha

    d_bias = b.collapse_sum_like(g, bias) * beta if bias is not None and beta and op.wants(2) else None
    if op.version >= BATCHED_GEMM and (left.shape is None or left.rank != 2):
        return (*op.through(batched)[:2], d_bias)
    return (
        product(right, flip_right, g, True) if flip_left else product(g, False, right, not flip_right),
        product(g, True, left, flip_left) if flip_right else product(left, not flip_left, g, False),
        d_bias,
    )


@rule("MatMul")
def matmul(b: Builder, op: Op) -> Gradients:
    """dA = dY B^T and dB = A^T dY, summed back over broadcast batches.

    A vector counts as a row of A or a column of B. For a matrix B the batches of A are flattened, so that dB
    is a single product.
    """
    left, right = op.inputs
    g = op.cotangent
    if left.shape is None or right.shape is None:
        return _matmul_of_any_rank(b, op)
    if right.rank == 1:
        right, g = b.Unsqueeze(right, [1]), b.Unsqueeze(g, [-1])
    if left.rank == 1:
        left, g = b.Unsqueeze(left, [0]), b.Unsqueeze(g, [-2])
    if right.rank == 2:
        rows, g_rows = (x if x.rank == 2 else b.Flatten(x, axis=x.rank - 1) for x in (left, g))
        d_left = (
            b.reshape_like(b.Gemm(g_rows, right, transB=1), left)
            if left.rank > 2
            else b.Gemm(g, right, transB=1)
        )
        d_right = b.Gemm(rows, g_rows, transA=1)
    else:
        batch = (g.shape or ())[:-2]
        d_left = b.hint(g @ b.move_axis(right, -1, -2), (*batch, *(left.shape or ())[-2:]))
        d_right = b.hint(b.move_axis(left, -1, -2) @ g, (*batch, *(right.shape or ())[-2:]))
        d_left, d_right = b.collapse_sum_like(d_left, left), b.collapse_sum_like(d_right, right)
    return (
        d_left if left is op.inputs[0] else b.Squeeze(d_left, [0]),
        d_right if right is op.inputs[1] else b.Squeeze(d_right, [1]),
    )


def _matmul_of_any_rank(b: Builder, op: Op) -> Gradients:
    """The same formula, on operands reshaped at run time to one batch axis and two matrix axes."""

    def forward(left: Value, right: Value) -> Value:
        left = b.Expand(left, [1, 1])
        column = b.Concat(b.shape(right), b.constant([1]), axis=0)
        right = b.reshape(right, b.Slice(column, [0], b.Max(b.Shape(b.shape(right)), 2)))
        corners = (b.full(b.ints([b.shape(x, 0, -2), 1, 1]), 0, x) for x in (left, right))
        batch = b.shape(b.Add(*corners), 0, -2)
        stacks = []
        for x in (left, right):
            matrix = [b.dim(x, -2), b.dim(x, -1)]
            stack = b.reshape(b.Expand(x, b.ints([batch, *matrix])), [b.ReduceProd(batch), *matrix])
            stacks.append(b.hint(stack, (None, None, None)))
        return b.reshape_like(stacks[0] @ stacks[1], op.output)

    return op.through(forward)


@rule("GroupedMatMul")
@widened
def grouped_matmul(b: Builder, op: Op) -> Gradients:
    """For each group, over the selections that name it: dInput += dY W^T, dW = input^T dY, dBias = sum(dY).

    It is a Scan over the groups. The function body would copy a weight matrix for every selection.
    """
    x, weights, indices = op.inputs[:3]
    flipped, selections = op.attr("transB"), b.dim(indices, 1)
    count = b.dim(indices, 0) * selections
    chosen = b.reshape(b.cast(indices, INT64), [count])
    g = b.reshape(op.cotangent, [count, b.dim(weights, 1 if flipped else 2)])
    every = b.arange(count)

    def step(dx: Value, matrix: Value, group: Value) -> list[Value]:
        places = b.hint(b.Compress(every, b.Equal(chosen, group)), [None])
        tokens = b.Div(places, b.ints([selections]))
        rows, g_rows = b.Gather(x, tokens), b.Gather(g, places)
        d_rows = b.Gemm(g_rows, matrix, transB=not flipped)
        d_matrix = b.Gemm(*((g_rows, rows) if flipped else (rows, g_rows)), transA=1)
        total = b.ScatterND(dx, b.Unsqueeze(tokens, [1]), d_rows, reduction="add")
        return [b.hint(total, dx.shape), d_matrix, b.sum(g_rows, [0])]

    dx, d_weights, d_bias = b.scan(step, [b.zeros_like(x)], [weights, b.arange(b.dim(weights, 0))])
    return dx, d_weights, None, d_bias
