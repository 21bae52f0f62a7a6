"""What case files cannot say: unknown ranks, large sizes, and choices that the judge leaves open."""

import numpy as np
import onnx
import pytest

from gradcheck import differentiate, gradcheck
from gradcheck.autodiff import gradient_graph
from gradcheck.backends import open_backend
from gradcheck.catalog import bundled_cases, installed_opset, instantiate
from gradcheck.check import ModelSubject, Problem, examine

RANKLESS = [
    *("CenterCropPad/axes", "Compress/axis-axis-1", "Compress/flattened-opset18", "CumProd/square-axis-1"),
    *("CumSum/square-axis-1", "DFT/length-inverse0-length8", "DFT/real-inverse-opset20", "Det/size-n3"),
    *("DepthToSpace/mode-CRD", "DequantizeLinear/blocked", "DequantizeLinear/per-axis-axis-1"),
    *("DequantizeLinear/per-tensor-opset19", "DequantizeLinear/one-scale-matrix", "Einsum/two-diagonals"),
    *("GatherElements/repeated-axis-1", "GatherND/repeated-rows", "LogCumSumExp/axis-axis-1"),
    *("Pad/axes-reflect", "Pad/transposed", "Pad/value-axes", "STFT/complex", "ScatterElements/repeated-mul"),
    *("ScatterND/extreme-max", "TensorScatter/circular", "Tile/distinct-opset18", "Unique/slices-axis-2"),
    "TopK/ties",
]


def gradient(graph, cotangent, backend="precise", **inputs):
    """The gradient for x in a graph whose output is y."""
    with open_backend(backend) as engine:
        return engine.run(differentiate(graph, ["x"], ["y"]), {**inputs, "y_grad": cotangent})["x_grad"]


@pytest.mark.parametrize("name", RANKLESS)
def test_a_rule_needs_no_rank(name):
    (case,) = (case for case in bundled_cases() if f"{case.op}/{case.name}" == name)
    if case.opset > installed_opset():
        pytest.skip(f"the installed onnx has no opset {case.opset}")
    drawn = instantiate(case, "float32")
    model = onnx.ModelProto.FromString(drawn.model.SerializeToString())
    del model.graph.value_info[:]
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.ClearField("shape")
    wrt = [name for name, x in drawn.inputs.items() if x.dtype == np.float32]
    with open_backend("precise") as engine:
        result = examine(ModelSubject(Problem(drawn.model, drawn.inputs, wrt, 0), engine, model))
    assert result, result.message


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("ij,ij->ij", [(1, 3), (2, 1)]),
        ("ij,jk->ik", [(2, 1), (3, 4)]),
        ("ii,i->i", [(1, 1), (3,)]),
    ],
)
@pytest.mark.parametrize("symbolic", [False, True])
def test_einsum_broadcasts_as_numpy_does_where_the_standard_is_silent(equation, shapes, symbolic):
    random = np.random.default_rng(0)
    x, w = (random.normal(size=shape) for shape in shapes)
    types = [f"double[{','.join('?' if symbolic else str(n) for n in shape)}]" for shape in shapes]
    graph = f'g ({types[0]} x, {types[1]} w) => (double[] y) {{ y = Einsum<equation = "{equation}">(x, w) }}'
    assert gradcheck(graph, {"x": x, "w": w}, backend="precise")


@pytest.mark.parametrize("backend", ["precise", "onnxruntime"])
@pytest.mark.parametrize("rank", [40, 39])
def test_det_of_a_large_matrix_has_the_cofactors_that_its_singular_values_give(rank, backend):
    random = np.random.default_rng(0)
    u, v = (np.linalg.qr(random.normal(size=(40, 40)))[0] for _ in range(2))
    values = random.uniform(0.5, 2, 40) * (np.arange(40) < rank)
    others = np.array([np.delete(values, index).prod() for index in range(40)])
    expected = np.linalg.det(u @ v) * (u * others) @ v
    graph = "g (float[40,40] x) => (float y) { y = Det(x) }"
    found = gradient(graph, np.ones((), np.float32), backend, x=((u * values) @ v).astype(np.float32))
    np.testing.assert_allclose(found, expected, atol=1e-4 * abs(expected).max())


@pytest.mark.parametrize(
    "node",
    [
        "y = Det(x)",
        "y = CumProd(x, one)",
        'y = Pad<mode = "reflect">(x, pads)',
        'y = Einsum<equation = "ii,ij->j">(x, x)',
    ],
)
def test_the_gradient_graph_does_not_grow_with_the_tensor(node):
    def length(n):
        header = f'<opset_import: ["" : 26]> g (float[{n},{n}] x) => (float[] y)'
        return differentiate(
            f"{header} <int64 one = {{1}}, int64[4] pads = {{1,2,3,4}}> {{ {node} }}"
        ).ByteSize()

    assert length(5000) < 1.1 * length(500)


@pytest.mark.parametrize("reduction", ["max", "min"])
def test_data_and_updates_that_tie_share_evenly(reduction):
    graph = f"""g (double[2] x) => (double[2] y) <int64[3] i = {{0, 0, 1}}, double[3] u = {{1, 1, 2}}>
        {{ y = ScatterElements<reduction = "{reduction}">(x, i, u) }}"""
    assert gradient(graph, np.array([6.0, 1]), x=np.array([1.0, 2])).tolist() == [2, 0.5]


def test_duplicates_share_the_cotangent_of_their_unique_value_evenly():
    graph = "g (double[4] x) => (double[N] y) { y = Unique(x) }"
    assert gradient(graph, np.array([1.0, 6]), x=np.array([5.0, 5, 2, 5])).tolist() == [2, 2, 1, 2]


@pytest.mark.parametrize("attributes", ["", "<sorted = 0>", "<largest = 0>"])
def test_top_k_shares_ties_evenly_among_returned_and_other_elements(attributes):
    graph = f"g (double[7] x) => (double[4] y) <int64[1] k = {{4}}> {{ y, i = TopK{attributes}(x, k) }}"
    x = np.array([2.0, 5, 1, 2, 5, 3, 2]) * (-1 if "largest" in attributes else 1)
    assert gradient(graph, np.array([1.0, 7, 5, 9]), x=x).tolist() == [3, 4, 0, 3, 4, 5, 3]


@pytest.mark.parametrize("node", ["GatherElements(x, i)", "GatherND(x, i)"])
def test_float16_cotangents_add_up_beyond_where_float16_stops_counting(node):
    indices = np.zeros((4096, 1), np.int64)
    graph = f"g (float16[1,1] x, int64[4096,1] i) => (float16[4096,1] y) {{ y = {node} }}"
    ones = np.ones((4096, 1), np.float16)
    assert gradient(graph, ones, "onnxruntime", x=ones[:1], i=indices).item() == 4096


@pytest.mark.parametrize("rank", [6, 5, 4, 3])
@pytest.mark.parametrize("seed", range(3))
def test_det_has_its_second_derivative_where_rounding_leaves_tiny_pivots_for_zeros(rank, seed):
    random = np.random.default_rng(seed)
    x = (random.integers(-2, 3, (6, rank)) @ random.integers(-2, 3, (rank, 6))).astype(float)
    direction = random.integers(-2, 3, (6, 6))
    expected = np.zeros((6, 6))
    for i, j, row in np.ndindex(6, 6, 6):  # A determinant is linear in each row.
        if row != i:
            changed = x.copy()
            changed[i], changed[row] = np.eye(6)[j], direction[row]
            expected[i, j] += round(np.linalg.det(changed))
    second = gradient_graph(
        differentiate("g (double[6,6] x) => (double y) { y = Det(x) }"), ["x"], ["x_grad"]
    )
    feeds = {"x": x, "y_grad": np.ones(()), second.cotangents["x_grad"]: direction.astype(float)}
    with open_backend("precise") as engine:
        found = engine.run(second.model, feeds)[second.gradients["x"]]
    np.testing.assert_allclose(found, expected, atol=1e-8)
