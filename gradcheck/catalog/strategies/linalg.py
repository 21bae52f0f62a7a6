"""Matrix products and determinants."""

from gradcheck.catalog.strategies.draft import Draft, recipe


@recipe("MatMul")
def matmul(d: Draft) -> None:
    batch, inner = d.shape(0, 2), d.size()
    left = [inner] if d.rarely() else [*d.broadcastable(batch), d.size(), inner]
    right = [inner] if d.rarely() else [*d.broadcastable(batch), inner, d.size()]
    d.node(d.floats(left), d.floats(right))


@recipe("Gemm")
def gemm(d: Draft) -> None:
    rows, inner, columns = d.size(), d.size(), d.size()
    flip_a, flip_b = d.maybe(1), d.maybe(1)
    batch = d.shape(0, 2) if d.opset >= 29 else []
    vector = d.opset >= 29 and d.rarely()
    a = d.floats([inner] if vector else [*batch, *([inner, rows] if flip_a else [rows, inner])])
    b = d.floats([columns, inner] if flip_b else [inner, columns])
    product = [columns] if vector else [*batch, rows, columns]
    c = d.floats(d.broadcastable(product)) if d.opset < 11 or d.flag() else ""
    d.node(a, b, c, transA=flip_a, transB=flip_b, alpha=d.maybe(0.3, -2.0, 0.0), beta=d.maybe(0.7, -1.0, 0.0))


@recipe("Einsum")
def einsum(d: Draft) -> None:
    sizes = {label: d.size() for label in "ijkA"}
    batch = d.shape(0, 2) if d.rarely(3) else None
    terms, inputs = [], []
    for _ in range(d.pick(2, 1, 3)):
        labels = [d.pick(*sizes) for _ in range(d.pick(2, 1, 3, 0))]
        stretched = d.pick(*sizes) if d.rarely(3) else None
        shape = [1 if label == stretched else sizes[label] for label in labels]
        if batch is not None:
            at = d.integer(0, len(labels))
            labels.insert(at, "...")
            shape[at:at] = [1 if d.rarely() else size for size in batch]
        terms.append("".join(labels))
        inputs.append(d.floats(shape))
    equation = ",".join(terms)
    if not equation or not d.rarely():
        used = [label for label in sizes if label in equation]
        output = d.some(used, d.integer(0, len(used)))
        if batch is not None:
            output.insert(d.integer(0, len(output)), "...")
        equation += "->" + "".join(output)
    d.node(*inputs, equation=equation)


@recipe("Det")
def det(d: Draft) -> None:
    size = d.integer(1, 5)
    d.node(d.floats([*d.shape(0, 2 if size < 3 else 1), size, size], large=8))


@recipe("GroupedMatMul")
def grouped_matmul(d: Draft) -> None:
    tokens, picks, flip = d.size(), d.size(2), d.maybe(1)
    groups, inner, columns = (d.integer(1, 3) for _ in range(3))
    x, w = d.floats([tokens, inner]), d.floats([groups, *([columns, inner] if flip else [inner, columns])])
    d.node(x, w, d.indices([tokens, picks], groups, signed=False), d.optional([groups, columns]), transB=flip)
