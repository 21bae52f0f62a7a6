import itertools

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest

from gradcheck.graph import GraphBuilder, Type, Value
from gradcheck.graph.convert import type_to_proto, write_nodes
from gradcheck.graph.values import live_nodes

FLOAT = np.dtype(np.float64)


def build(function, *shapes, opset=18):
    b = GraphBuilder({"": opset})
    inputs = [Value(b, Type(FLOAT, shape), f"in{index}") for index, shape in enumerate(shapes)]
    output = b.named(function(b, *inputs), "out")
    graph = onnx.GraphProto(name="g", output=[onnx.ValueInfoProto(name="out")])
    graph.input.extend(onnx.ValueInfoProto(name=x.name, type=type_to_proto(x.type)) for x in inputs)
    write_nodes(b, live_nodes(b.nodes, [output]), graph.node.add)
    return onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", opset)], ir_version=9)


def run(model, *arrays):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return session.run(None, {f"in{index}": array for index, array in enumerate(arrays)})[0]


def operators(model):
    return [node.op_type for node in model.graph.node if node.op_type not in ("Constant", "Identity")]


def summed_back(g, shape):
    g = g.sum(tuple(range(g.ndim - len(shape))))
    return g.sum(tuple(axis for axis, size in enumerate(shape) if size == 1), keepdims=True)


PAIRS = [
    (spread, shape)
    for spread in [(), (2, 3, 4), (3, 0, 2), (1, 3, 1)]
    for rank in range(len(spread) + 1)
    for shape in sorted(set(itertools.product(*[(1, size) for size in spread[len(spread) - rank :]])))
]
KNOWLEDGE = {
    "static": lambda shape, name: shape,
    "symbolic": lambda shape, name: tuple(f"{name}{axis}" for axis in range(len(shape))),
    "mixed": lambda shape, name: tuple(None if axis == 1 else size for axis, size in enumerate(shape)),
    "no-rank": lambda shape, name: None,
}


@pytest.mark.parametrize("of_g", KNOWLEDGE)
@pytest.mark.parametrize("of_x", KNOWLEDGE)
def test_collapse_sum_like_undoes_every_broadcast(of_g, of_x):
    for spread, shape in PAIRS:
        g = np.random.default_rng(0).normal(size=spread)
        model = build(
            GraphBuilder.collapse_sum_like, KNOWLEDGE[of_g](spread, "g"), KNOWLEDGE[of_x](shape, "x")
        )
        np.testing.assert_allclose(run(model, g, np.zeros(shape)), summed_back(g, shape), strict=True)


def test_a_static_collapse_costs_at_most_a_sum_and_a_reshape():
    for spread, shape in PAIRS:
        used = operators(build(GraphBuilder.collapse_sum_like, spread, shape))
        assert used in ([], ["ReduceSum"], ["ReduceSum", "Reshape"])


def test_sizes_with_one_name_need_no_sum():
    assert operators(build(GraphBuilder.collapse_sum_like, ("N", "M"), ("N", "M"))) == []
    assert operators(build(GraphBuilder.collapse_sum_like, ("B", "N", 3), ("N", 3))) == ["ReduceSum"]


def test_collapse_sum_to_refuses_a_shape_that_does_not_broadcast():
    with pytest.raises(ValueError, match="does not broadcast"):
        build(lambda b, g: b.collapse_sum_to(g, (2,)), (2, 3))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_a_number_takes_the_dtype_of_its_operand(dtype):
    x = Value(GraphBuilder({"": 18}), Type(np.dtype(dtype), (2,)), "x")
    constant = (0.1 * x).node.inputs[1].const
    assert constant.dtype == dtype
    assert constant == dtype(0.1)


def test_a_float_with_no_operand_to_follow_is_refused():
    with pytest.raises(TypeError, match="which float type"):
        build(lambda b, x: b.Where(x > 0, 0.5, 1.5), (2,))


def test_size_arithmetic_folds_when_static_and_agrees_when_symbolic():
    def sizes(b, x):
        n = b.dim(x, 1)
        return b.ints([(n - 8) // 2, b.maximum(n, 7) % 4, b.size(x), b.shape(x)])

    static, symbolic = build(sizes, (2, 5)), build(sizes, ("N", "M"))
    assert operators(static) == []
    for model in (static, symbolic):
        assert run(model, np.zeros((2, 5))).tolist() == [-2, 3, 10, 2, 5]


@pytest.mark.parametrize("opset", [18, 20])
def test_a_keyword_is_an_attribute_or_an_input_as_the_opset_says(opset):
    x = np.random.default_rng(0).normal(size=(1, 3, 4, 1))
    result = run(build(lambda b, x: b.DFT(x, axis=2), x.shape, opset=opset), x)
    np.testing.assert_allclose(result[..., 0], np.fft.fft(x[..., 0], axis=2).real, atol=1e-6)


def test_reshape_reads_zero_as_a_size():
    model = build(lambda b, x, like: b.reshape_like(x, like), ("A", "B"), ("C", "D"))
    assert run(model, np.zeros((0, 3)), np.zeros((2, 0))).shape == (2, 0)
