import numpy as np
import onnx
import pytest

from gradcheck.catalog import FLOAT_TYPES, case_from_model, instantiate, read_cases, write_cases
from gradcheck.catalog.values import DOMAINS, derive_seed
from gradcheck.oracle import Evaluator

TANH = 'graph = "y = Tanh(x)"\n'


def shape_of(value):
    return [
        d.dim_param or (d.dim_value if d.HasField("dim_value") else None)
        for d in value.type.tensor_type.shape.dim
    ]


def test_inputs_depend_on_the_id_and_the_seed_alone(read):
    (case,) = read(f"{TANH}inputs.x = [4]")
    (renamed,) = read(f"{TANH}inputs.x = [4]", name="Other.toml")
    draws = [
        instantiate(c, "float64", seed).inputs["x"].tobytes()
        for c, seed in [(case, 0), (case, 0), (case, 1), (renamed, 0)]
    ]
    assert draws[0] == draws[1]
    assert len(set(draws)) == 3


def test_seeds_are_the_same_in_every_process():
    assert derive_seed("abc") == 0xBA7816BF8F01CFEA >> 1  # the published SHA-256 of "abc"


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_drawn_values_are_signed_distinct_and_of_the_dtype(read, dtype):
    for size in (2, 60):
        x = instantiate(read(f"{TANH}inputs.x = [{size}]")[0], dtype).inputs["x"]
        assert x.dtype.name == dtype
        assert x.min() < 0 < x.max()
        assert len(np.unique(x.astype(float))) == size


@pytest.mark.parametrize("domain", sorted(DOMAINS.keys() - {"invertible"}))
def test_drawn_values_stay_in_their_domain(read, domain):
    x = instantiate(read(f'{TANH}inputs.x = {{ shape = [50], domain = "{domain}" }}')[0], "float64").inputs[
        "x"
    ]
    assert all(any(low < value < high for low, high in DOMAINS[domain]) for value in x)


def test_invertible_matrices_are_well_conditioned(read):
    (case,) = read(f'{TANH}inputs.x = {{ shape = [20, 4, 4], domain = "invertible" }}')
    assert np.linalg.cond(instantiate(case, "float64").inputs["x"]).max() < 4


def test_inputs_near_a_kink_are_drawn_again_unless_that_is_the_point(read):
    body = 'graph = "d = Sub(x, one)  y = Relu(d)"\nconstants.one = 1.0\n'
    body += "inputs.x = { shape = [], range = [0.9, 1.3] }\n"

    def nearest(case):
        return min(abs(float(instantiate(case, "bfloat16", seed).inputs["x"]) - 1) for seed in range(40))

    assert nearest(read(body)[0]) > 2**-6
    assert nearest(read(body + 'tags = ["kink"]')[0]) <= 2**-7


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_literals_in_graph_text_have_their_value_in_every_dtype(read, dtype):
    (case,) = read(
        'graph = "k = Constant<value = $T[2] {0.5, -3}>()  y = Mul(x, k)"\ninputs.x.values = [2.0, 1.0]'
    )
    drawn = instantiate(case, dtype)
    assert Evaluator(drawn.model).run(drawn.inputs)["y"].tolist() == [1, -3]


def test_outputs_are_the_unread_values_with_inferred_types(read):
    (case,) = read('graph = "t = Tanh(x)  v, i = TopK(t, k)"\ninputs.x = [2, 5]\nconstants.k = [3]')
    outputs = instantiate(case, "float16").model.graph.output
    assert [(o.name, o.type.tensor_type.elem_type, shape_of(o)) for o in outputs] == [
        ("v", onnx.TensorProto.FLOAT16, [2, 3]),
        ("i", onnx.TensorProto.INT64, [2, 3]),
    ]


def test_poses_hide_sizes_or_store_weights(read):
    (case,) = read(
        'graph = "y = MatMul(x, w)"\ninputs = { x = { shape = [2, 3], symbolic = ["N", 3] }, w = [3, 4] }'
    )
    drawn = instantiate(case, "float32")
    symbolic, weights = drawn.posed("symbolic").graph, drawn.posed("weights").graph
    assert [shape_of(value) for value in (*symbolic.input, *symbolic.output)] == [
        ["N", 3],
        ["w_0", "w_1"],
        ["N", "w_1"],
    ]
    assert [value.name for value in weights.input] == ["x"]
    np.testing.assert_array_equal(onnx.numpy_helper.to_array(weights.initializer[0]), drawn.inputs["w"])
    assert shape_of(drawn.model.graph.output[0]) == [2, 4]


def test_a_written_case_file_reads_back_the_same(read, tmp_path):
    cases = read(
        'graph = """\ng = Gather(x, i)\ny = Mul(g, k)\n"""\nwhy = "it\'s \\"quoted\\""\n'
        'tags = ["edge"]\nopset = [13, 18]\n'
        'inputs.x = { shape = [3, 2], domain = "positive", scale = 2, symbolic = ["N", 2] }\n'
        'inputs.i = { values = [0, -1], type = "int32" }\nconstants.k = [inf, 0.1]\nposes = ["weights"]'
    )
    write_cases(tmp_path / "saved.toml", cases)
    assert read_cases(tmp_path / "saved.toml") == cases


@pytest.mark.parametrize(("size", "name"), [(3, "x"), (1000, "/layer.0/out: $T")])
@pytest.mark.parametrize("dtype", [onnx.TensorProto.FLOAT, onnx.TensorProto.BFLOAT16])
def test_a_node_of_a_real_model_is_saved_bit_for_bit(tmp_path, size, name, dtype):
    helper, rng = onnx.helper, np.random.default_rng(0)
    x, w = (rng.normal(size=size).astype(helper.tensor_dtype_to_np_dtype(dtype)) for _ in range(2))
    x[0] = np.nan
    nodes = [
        helper.make_node("Mul", [name, "w"], ["p"]),
        helper.make_node("LeakyRelu", ["p"], ["y"], alpha=1 / 3),
    ]
    ends = [[helper.make_tensor_value_info(value, dtype, [size])] for value in (name, "y")]
    graph = helper.make_graph(nodes, "real", *ends, [onnx.numpy_helper.from_array(w, "w")])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)
    write_cases(
        tmp_path / "found.toml", [case_from_model(model, {name: x}, [name, "w"], op="Mul", name="real")]
    )

    (case,) = read_cases(tmp_path)
    drawn = instantiate(case, *case.dtypes)
    assert (case.op, case.opset, case.wrt) == ("Mul", 19, (name, "w"))
    assert {key: value.tobytes() for key, value in drawn.inputs.items()} == {
        name: x.tobytes(),
        "w": w.tobytes(),
    }
    assert drawn.model.graph.node[1].attribute[0].f == np.float32(1 / 3)
    assert (tmp_path / "found.toml").stat().st_size < 2000
