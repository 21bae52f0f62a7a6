import numpy as np
import onnx
import onnxruntime
import pytest

from gradcheck.cli import main


@pytest.fixture
def ops(capsys):
    def call(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(["ops", *map(str, arguments)])
        captured = capsys.readouterr()
        return stop.value.code, captured.out + captured.err

    return call


def test_the_list_has_a_line_for_every_standard_operator(ops):
    status, text = ops()
    lines = dict(line.split(maxsplit=1) for line in text.splitlines() if line)
    assert status == 0
    assert {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain} <= set(lines)
    assert (lines["Gemm"], lines["And"]) == ("rule", "none: It works on booleans.")


def test_one_operator_shows_its_formula_and_graph_in_any_letter_case(ops):
    status, text = ops("reducemax")
    assert status == 0
    assert "share it evenly" in text
    assert "ReduceMaxGrad (" in text


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["Gemn"], "Gemm"),
        (["Gemm", "--attr", "flip=1"], "no attribute 'flip'"),
        (["Gemm", "--attr", "transA=yes"], "not a value"),
        (["Gemm", "--input", "2"], "its inputs are A, B, C"),
        (["Relu", "--input", "many"], "expected a rank"),
        (["Gemm", "--input", "3", "--input", "2"], "shapes do not agree"),
        (["ArgMax", "-o", "unused.onnx"], "indices"),
    ],
)
def test_bad_usage_names_its_cause(ops, arguments, cause):
    status, text = ops(*arguments)
    assert status == 2
    assert cause in text


def call_function(path, *arrays):
    function = onnx.FunctionProto.FromString(path.read_bytes())
    node = onnx.helper.make_node(function.name, function.input, function.output, domain=function.domain)
    inputs = [
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.DOUBLE, None) for name in function.input
    ]
    graph = onnx.helper.make_graph(
        [node], "g", inputs, [onnx.ValueInfoProto(name=name) for name in function.output]
    )
    opsets = [*function.opset_import, onnx.helper.make_opsetid(function.domain, 1)]
    model = onnx.helper.make_model(graph, opset_imports=opsets, functions=[function], ir_version=9)
    return onnxruntime.InferenceSession(model.SerializeToString()).run(
        None, dict(zip(function.input, arrays, strict=True))
    )


def test_onnxruntime_calls_the_written_function(ops, tmp_path):
    ranks = ["--input", 2, "--input", 2, "--input", 1]
    assert (
        ops(
            "Gemm", *ranks, "--attr", "transB=1", "--attr", "alpha=2", "--dtype", "fp64", "-o", tmp_path / "f"
        )[0]
        == 0
    )
    x, w, bias, g = (np.random.default_rng(0).normal(size=shape) for shape in [(5, 4), (3, 4), (3,), (5, 3)])
    expected = [2 * g @ w, 2 * g.T @ x, g.sum(0)]
    for actual, right in zip(call_function(tmp_path / "f", x, w, bias, g), expected, strict=True):
        np.testing.assert_allclose(actual, right)


def test_a_constant_input_is_built_into_the_function(ops, tmp_path):
    assert (
        ops("ReduceMean", "--input", 2, "--input", "=[1]", "--dtype", "float64", "-o", tmp_path / "f")[0] == 0
    )
    (actual,) = call_function(tmp_path / "f", np.zeros((2, 4)), np.array([[4.0], [8.0]]))
    assert actual.tolist() == [[1] * 4, [2] * 4]
