"""Each adapter against its real engine, on calling conventions. The engines' gradients are the suite's job.

An engine that is absent is skipped. Those in other interpreters are named by GRADCHECK_<NAME>_PYTHON.
"""

import numpy as np
import pytest

from gradcheck.backends import BUILTINS
from gradcheck.errors import BackendCrashError, UnsupportedError

ADAPTERS = [builtin for builtin in BUILTINS.values() if builtin.install != BUILTINS["precise"].install]
EVERY = [(builtin.name, mode) for builtin in ADAPTERS for mode in builtin.modes if mode != "forward"]
NATIVE = [name for name, mode in EVERY if mode == "native"]
LOWERED = [name for name, mode in EVERY if mode == "lowered"]


def floats(*values):
    return np.array(values, np.float32)


@pytest.mark.parametrize(("name", "mode"), EVERY)
def test_gradients_of_a_dense_layer_reach_the_right_names(engines, name, mode, parse):
    """With a weight among the initializers, an unused input, two outputs, and `wrt` out of order."""
    model = parse(
        """(float[2, 3] x, float[1] unused, float[2] b) => (float[2, 3] z, float[2, 2] y)
        <float[2, 3] w = {1, 2, 3, -4, 5, 6}, float[2] c = {0, 0}>
        { p = Gemm<transB = 1>(x, w, c) y = Add(p, b) z = Neg(x) }"""
    )
    x, w, b = floats([1, -2, 3], [0, 5, 7]), floats([1, 2, 3], [-4, 5, 6]), floats(10, 20)
    dy, dz = floats([2, -1], [3, 5]), floats([1, 0, 2], [4, 8, -3])
    engine = engines(name, mode)
    outputs, gradients = engine.vjp(
        model, {"x": x, "unused": floats(9), "b": b}, {"y": dy, "z": dz}, ["w", "b", "x"]
    )
    expected = {"y": x @ w.T + b, "z": -x, "x": dy @ w - dz, "w": dy.T @ x, "b": dy.sum(0)}
    assert (engine.name, engine.mode) == (name, mode)
    assert engine.version[0].isdigit(), f"the version is {engine.version!r}: give the adapter a `version`"
    assert (outputs | gradients).keys() == expected.keys()
    for key, value in (outputs | gradients).items():
        np.testing.assert_allclose(value, expected[key], rtol=1e-6, strict=True, err_msg=key)


@pytest.mark.parametrize(("name", "mode"), EVERY)
def test_equal_scalars_stay_scalars_and_stay_apart(engines, name, mode, parse):
    two = np.array(2, np.float32)
    model = parse("(float a, float b) => (float y) { y = Sub(a, b) }")
    outputs, gradients = engines(name, mode).vjp(model, {"a": two, "b": two}, {"y": two + 1}, ["a", "b"])
    assert {key: value.tolist() for key, value in (outputs | gradients).items()} == {"y": 0, "a": 3, "b": -3}


@pytest.mark.parametrize("name", NATIVE)
def test_an_output_that_is_also_read_gets_both_cotangents(engines, name, parse):
    model = parse("(float[1] x) => (float[1] y, float[1] z) { y = Neg(x) z = Neg(y) }")
    _, gradients = engines(name, "native").vjp(
        model, {"x": floats(1)}, {"y": floats(2), "z": floats(7)}, ["x"]
    )
    assert gradients["x"].tolist() == [5]


@pytest.mark.parametrize("name", NATIVE)
def test_a_missing_gradient_rule_is_unsupported(engines, name, parse):
    lacks_det = name in ("tvm", "tinygrad", "onnxsim", "onnx2torch", "ort-training", "mxnet", "singa")
    operator = "Det" if lacks_det else "Invented"
    model = parse(f"(float[1, 2, 2] x) => (float[1] y) {{ y = {operator}(x) }}")
    x = floats([[1, 2], [3, 4]])
    with pytest.raises(UnsupportedError, match=operator):
        engines(name, "native").vjp(model, {"x": x}, {"y": floats(1)}, ["x"])


@pytest.mark.parametrize("name", LOWERED)
def test_a_missing_operator_is_unsupported(engines, name, parse):
    with pytest.raises(UnsupportedError, match="Invented"):
        engines(name, "lowered").run(
            parse("(float[1] x) => (float[1] y) { y = Invented(x) }"), {"x": floats(1)}
        )


@pytest.mark.parametrize("name", LOWERED)
def test_a_session_follows_new_shapes_and_keeps_ranks_and_integer_types(engines, name, parse):
    model = parse("(float[N, 2, 3] x) => (float[N, 2, 3] y, int64[3] s) { y = Neg(x) s = Shape(x) }")
    session = engines(name, "lowered").prepare(model)
    for size in (2, 1):
        x = np.arange(size * 6, dtype=np.float32).reshape(size, 2, 3)
        outputs = session.run({"x": x})
        np.testing.assert_array_equal(outputs["y"], -x, strict=True)
        np.testing.assert_array_equal(outputs["s"], np.array(x.shape, np.int64), strict=True)


@pytest.mark.parametrize("name", ["mxnet", "singa"])
def test_an_old_importer_gets_nodes_in_its_own_spelling_or_not_at_all(engines, name, parse):
    engine, x = engines(name, "native"), np.arange(12, dtype=np.float32).reshape(2, 3, 2) / 8
    model = parse(
        """(float[2, 3, 2] x) => (float[2, 3, 2, 1] y) {
            axes = Constant<value_ints = [3]>() p = Softmax(x) y = Unsqueeze(p, axes) }"""
    )
    outputs, _ = engine.vjp(model, {"x": x}, {"y": x[..., None]}, ["x"])
    np.testing.assert_allclose(outputs["y"][..., 0], np.exp(x) / np.exp(x).sum(-1, keepdims=True), rtol=1e-6)
    model = parse("(float[2, 3, 2] x) => (float[2, 3, 2] y) { y = Softmax<axis = 1>(x) }")
    with pytest.raises(UnsupportedError, match="an axis other than the last"):
        engine.vjp(model, {"x": x}, {"y": x}, ["x"])


@pytest.mark.parametrize(
    ("name", "training"), [("mxnet", 0), ("mxnet", 1), ("tvm", 0), ("tvm", 1), ("singa", 1)]
)
def test_an_engines_global_training_switch_follows_the_node(engines, name, training, parse):
    model = parse(
        f"""(float[2, 2, 1, 1] x) => (float[2, 2, 1, 1] y)
        <float[2] scale = {{1, 1}}, float[2] bias = {{0, 0}}, float[2] mean = {{0, 0}},
         float[2] var = {{4, 4}}>
        {{ y{", m, v" * training} = BatchNormalization<training_mode = {training}, epsilon = 1e-5>(
            x, scale, bias, mean, var) }}"""
    )
    x = floats(2, 2, 6, 6).reshape(2, 2, 1, 1)
    outputs, _ = engines(name, "native").vjp(model, {"x": x}, {"y": x}, ["x"])
    np.testing.assert_allclose(outputs["y"].ravel(), [-1, -1, 1, 1] if training else [1, 1, 3, 3], rtol=1e-4)


def test_mxnet_remembers_which_element_was_the_maximum(engines, parse):
    model = parse("(float[1, 1, 2, 2] x) => (float[1, 1, 1, 1] y) { y = MaxPool<kernel_shape = [2, 2]>(x) }")
    _, gradients = engines("mxnet", "native").vjp(
        model, {"x": floats([[[1, 4], [3, 2]]])}, {"y": floats([[[5]]])}, ["x"]
    )
    assert gradients["x"].ravel().tolist() == [0, 5, 0, 0]


def test_singa_is_not_left_to_narrow_float64(engines, parse):
    model = parse("(double[1] x) => (double[1] y) { y = Neg(x) }")
    with pytest.raises(UnsupportedError, match="float32 only"):
        engines("singa", "native").vjp(model, {"x": np.ones(1)}, {"y": np.ones(1)}, ["x"])


def test_ort_training_can_differentiate_a_model_that_uses_its_names(engines, parse):
    model = parse("(float[1] x, float[1] y_grad) => (float[1] y) { x_grad = Mul(x, y_grad) y = Neg(x_grad) }")
    inputs = {"x": floats(2), "y_grad": floats(3)}
    outputs, gradients = engines("ort-training", "native").vjp(model, inputs, {"y": floats(5)}, list(inputs))
    assert {key: value.item() for key, value in (outputs | gradients).items()} == {
        "y": -6,
        "x": -15,
        "y_grad": -10,
    }


def test_a_rust_panic_is_reported_by_its_cause_not_its_frames(engines, parse):
    model = parse("(float[3] x) => (float[2] y) <int64[2] pads = {-1, 0}> { y = Pad(x, pads) }")
    try:
        assert engines("tract", "lowered").run(model, {"x": floats(1, 2, 3)})["y"].tolist() == [2, 3]
    except BackendCrashError as error:  # as in tract 0.23
        assert "panicked at" in str(error)
        assert "0x" not in str(error)


@pytest.mark.parametrize("name", ["onnxruntime", "openvino", "tract"])
def test_the_shortcuts_of_large_layers_run(engines, name, parse):
    model = parse(
        "(float[512, 512] x) => (float[512, 512] y) { r = Relu(x) n = Neg(r) s = Neg(n) y = Relu(s) }"
    )
    x, dy = np.float32(np.random.default_rng(0).normal(size=(2, 512, 512)))
    gradients = engines(name, "lowered").vjp(model, {"x": x}, {"y": dy}, ["x"])[1]
    assert np.array_equal(gradients["x"], np.where(x > 0, dy, 0))
