from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

from gradcheck import lower
from gradcheck.errors import InputError
from gradcheck.graph import load_model, opsets_of

HEADER = '<opset_import: ["" : 18, "ai.onnx.preview.training" : 1]>'


def model_of(inputs, outputs, body):
    body = body.replace("Gradient", "ai.onnx.preview.training.Gradient")
    return f"{HEADER} g ({inputs}) => ({outputs}) {{ {body} }}"


def run(model, **feeds):
    lowered = load_model(lower(model))
    assert list(opsets_of(lowered)) == [""]
    session = onnxruntime.InferenceSession(lowered.SerializeToString())
    return [result.tolist() for result in session.run(None, {k: np.asarray(v) for k, v in feeds.items()})]


@pytest.mark.parametrize("name", ["test_gradient_of_add", "test_gradient_of_add_and_mul"])
def test_the_standards_own_models_give_their_stored_outputs(name):
    folder = Path(onnx.__file__).parent / "backend" / "test" / "data" / "simple" / name

    def tensors(stem):
        paths = sorted((folder / "test_data_set_0").glob(f"{stem}_*.pb"))
        return [onnx.numpy_helper.to_array(onnx.load_tensor(str(path))) for path in paths]

    model = onnx.load(folder / "model.onnx")
    feeds = {value.name: array for value, array in zip(model.graph.input, tensors("input"), strict=True)}
    assert run(model, **feeds) == [array.tolist() for array in tensors("output")]


def test_a_tensor_y_is_summed_and_zs_get_no_gradient():
    body = 'y = Mul(a, b)  d = Gradient<xs = ["a"], zs = ["b"], y = "y">(a, b)'
    assert run(model_of("double[1] a, double[N] b", "double[1] d", body), a=[2.0], b=[1.0, 4.0]) == [[5]]


def test_a_skipped_output_is_not_computed():
    body = 'y = Mul(a, b)  "", d = Gradient<xs = ["a", "b"], y = "y">(a, b)'
    assert run(model_of("double a, double b", "double d", body), a=2.0, b=3.0) == [2]


def test_an_intermediate_variable_is_independent_of_what_computes_it():
    body = 'h = Mul(x, x)  y = Mul(h, x)  dx, dh = Gradient<xs = ["x", "h"], y = "y">(x, h)'
    assert run(model_of("double x", "double dx, double dh", body), x=3.0) == [9, 3]


def test_an_intermediate_in_zs_is_held_constant():
    body = 'h = Mul(x, x)  y = Mul(h, x)  dx = Gradient<xs = ["x"], zs = ["h"], y = "y">(x, h)'
    assert run(model_of("double x", "double dx", body), x=3.0) == [9]


def test_inputs_other_than_the_named_tensors_move_the_point_and_may_change_its_shape():
    body = 's = Mul(x, x)  y = Mul(s, z)  d = Gradient<xs = ["x"], zs = ["z"], y = "y">(p, q)'
    model = model_of("double[2] x, double[2] z, double[1] p, double[3] q", "double[2] y, double[] d", body)
    assert run(model, x=[1.0, 2.0], z=[1.0, 1.0], p=[5.0], q=[1.0, 2.0, 4.0]) == [[1, 4], [70]]


def test_one_tensor_may_be_fed_for_two_variables():
    body = 'y = Div(a, b)  da, db = Gradient<xs = ["a", "b"], y = "y">(a, a)'
    assert run(model_of("double a, double b", "double da, double db", body), a=2.0, b=7.0) == [0.5, -0.5]


def test_gradient_of_gradient_gives_higher_derivatives_in_any_node_order():
    body = """d3 = Gradient<xs = ["x"], y = "d2">(x)  d2 = Gradient<xs = ["x"], y = "d1">(x)
        d1 = Gradient<xs = ["x"], y = "y">(x)  s = Mul(x, x)  y = Mul(s, s)"""
    assert run(model_of("double x", "double d1, double d2, double d3", body), x=2.0) == [32, 48, 48]


def test_a_variable_that_y_does_not_use_gets_zeros_and_y_itself_gets_ones():
    body = 'da, db = Gradient<xs = ["a", "b"], y = "a">(a, b)'
    assert run(
        model_of("double[2] a, double[1] b", "double[2] da, double[1] db", body), a=[3.0, 4.0], b=[5.0]
    ) == [[1, 1], [0]]


def test_a_gradient_inside_a_loop_is_lowered_and_can_be_differentiated():
    body = """n = Constant<value = int64 {2}>()  rate = Constant<value = double {0.25}>()
        y = Loop(n, "", x) <body = step (int64 i, bool c, double w) => (bool again, double next) {
            again = Identity(c)  loss = Mul(w, w)  g = Gradient<xs = ["w"], y = "loss">(w)
            move = Mul(g, rate)  next = Sub(w, move) }>
        d = Gradient<xs = ["x"], y = "y">(x)"""
    assert run(model_of("double x", "double y, double d", body), x=8.0) == [2, 0.25]


def test_a_model_without_training_nodes_keeps_its_opset():
    model = load_model(
        '<opset_import: ["" : 11]> g (float[2] x) => (float[2] y) { y = Softmax<axis = 0>(x) }'
    )
    assert lower(model) == model


@pytest.mark.parametrize(
    ("node", "cause"),
    [
        ('d = Gradient<xs = ["nope"], y = "y">(x)', "'nope'"),
        ('d = Gradient<xs = ["x"], zs = ["n"], y = "y">(x)', "an input for each"),
        ('d = Gradient<xs = ["x"], zs = ["x"], y = "y">(x, x)', "twice"),
        ('d, e = Gradient<xs = ["x"], y = "y">(x)', "2 outputs"),
        ('d = Gradient<xs = ["n"], y = "y">(n)', "holds int64"),
        ('d = Gradient<xs = ["x"], y = "y">(n)', "feeds 'n'"),
        ('d = Gradient<xs = ["x"], y = "d">(x)', "own outputs"),
    ],
)
def test_a_malformed_gradient_node_is_refused_with_its_cause(node, cause):
    with pytest.raises(InputError, match=cause):
        lower(model_of("double x, int64 n", "double d", f"y = Neg(x)  {node}"))
