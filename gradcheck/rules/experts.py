"""Products with weights that are selected for each token, as in a mixture of experts."""

from gradcheck.graph.values import INT64
from gradcheck.rules import Builder, Gradients, Op, Value, rule
from gradcheck.rules.precision import widened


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
