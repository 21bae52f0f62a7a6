"""An upgraded model gives the outputs that onnxruntime gives for the original."""

import numpy as np
import onnxruntime
import pytest

from gradcheck.autodiff.editable import EditableModel
from gradcheck.graph import load_model, opsets_of


def floats(*values):
    return f"Constant<value = float[{len(values)}] {{{', '.join(map(str, values))}}}>()"


def resize(attributes, scales=(), sizes=None):
    given = f"n = Constant<value = int64[4] {{{sizes}}}>()" if sizes else ""
    return (
        f"e = {floats()} s = {floats(*scales)} {given} y = Resize<{attributes}>(x, e, s{', n' * bool(sizes)})"
    )


def statistics(shape):
    count = int(np.prod(shape))
    values = ", ".join(str(0.5 + index / count) for index in range(count))
    return f"p = Constant<value = float{list(shape)} {{{values}}}>()"


HALF = 'coordinate_transformation_mode = "tf_half_pixel_for_nn"'
GRAPHS = [
    (7, "float", 'y = Upsample<scales = [1.0, 1.0, 2.0, 1.5]>(x)'),
    (9, "float", f's = {floats(1, 1, 2, 1.5)} y = Upsample<mode = "linear">(x, s)'),
    (10, "float", f"s = {floats(1, 1, 0.6, 0.7)} y = Resize(x, s)"),
    (10, "float", f"s = {floats(1, 1, 0.6, 1.7)} y = Resize(x, s)"),
    (10, "float", f"t = {floats(1, 1, 0.6, 1.7)} s = Abs(t) y = Resize(x, s)"),
    (10, "float", f's = {floats(1, 1, 0.6, 1.7)} y = Resize<mode = "linear">(x, s)'),
    (11, "float", resize('mode = "cubic"', sizes="2, 3, 7, 3")),
    (11, "float", resize(f'{HALF}, nearest_mode = "floor"', sizes="2, 3, 3, 7")),
    (11, "float", resize(f'{HALF}, nearest_mode = "ceil"', (1, 1, 1.7, 0.6))),
    (11, "float", resize(f'{HALF}, mode = "linear"', (1, 1, 1.7, 0.6))),
    (7, "float", "y = Clip<min = -0.5, max = 0.25>(x)"),
    (10, "float", "y = Clip<max = 0.25>(x)"),
    (10, "float", "y = Pad<pads = [0, 1, 2, 0, 0, 0, -1, 1], value = 1.5>(x)"),
    (7, "float", 'y = Pad<pads = [0, 0, 2, 0, 0, 0, 1, 1], mode = "reflect">(x)'),
    (7, "float", f"{statistics((3, 4, 5))} y = BatchNormalization<spatial = 0>(x, p, p, p, p)"),
    (9, "float", f"{statistics((3,))} y = BatchNormalization<epsilon = 0.1>(x, p, p, p, p)"),
    (9, "double", "y = Slice<starts = [1, -3], ends = [100, -1], axes = [1, 3]>(x)"),
    (9, "double", "y = Slice<starts = [1], ends = [2]>(x)"),
    (9, "float", "y, i = TopK<k = 2, axis = 2>(x)"),
    (9, "float", "v, i = TopK<k = 2>(x) n = Neg(v) y = Scatter<axis = 3>(x, i, n)"),
    (7, "float", "y = Dropout<ratio = 0.3>(x)"),
    (11, "double", "y = Softmax(x)"),
    (11, "double", "y = LogSoftmax<axis = -2>(x)"),
    (12, "float", "y = Hardmax<axis = 0>(x)"),
    (11, "double", "a, y = Split<axis = 3, split = [1, 4]>(x)"),
    (13, "double", "a, y = Split<axis = 2>(x)"),
    (11, "double", "a = Unsqueeze<axes = [0, -1]>(x) y = Squeeze<axes = [0]>(a)"),
    (12, "double", "a = ReduceSum<axes = [1]>(x) y = Squeeze(a)"),
    (17, "double", "y = ReduceMean<axes = [-1, 0], keepdims = 0>(x)"),
    (13, "float", "y = ReduceL2(x)"),
    (10, "float", "r = Constant<value = float[1,4] {0.5, 0.2, 3, 2.5}>() i = Constant<value = int64[1] {1}>()"
     " y = RoiAlign<output_height = 2, output_width = 2>(x, r, i)"),
    (11, "float", "c = Constant<value = bool {1}>() y = If(c) <"
     "then_branch = a () => (float[] p) { p = Softmax(x) },"
     " else_branch = b () => (float[] q) { q = ReduceMax<axes = [1]>(x) }>"),
    (8, "float", "n = Constant<value = int64[2] {3, 2}>() y = Scan(n, x) <num_scan_inputs = 1,"
     " directions = [1], body = b (float[] row) => (float[] out) { out = Neg(row) }>"),
    (6, "float", "a = Relu(x) y = Tanh(a)"),
]  # fmt: skip


def model_of(opset, dtype, body, shape="2,3,4,5"):
    return load_model(f'<opset_import: ["" : {opset}]> g ({dtype}[{shape}] x) => ({dtype}[] y) {{ {body} }}')


def upgraded(model):
    result = EditableModel(model).write()
    assert opsets_of(result) == {"": 18}
    return load_model(result)


def run(model, x):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(["y"], {"x": x})[0]


@pytest.mark.parametrize("shape", ["2,3,4,5", "N,3,H,W"])
@pytest.mark.parametrize(("opset", "dtype", "body"), GRAPHS)
def test_the_upgrade_keeps_the_outputs(opset, dtype, body, shape):
    x = np.random.default_rng(0).normal(size=(2, 3, 4, 5)).astype(dtype[0])
    original = model_of(max(opset, 7), dtype, body, shape)
    actual = run(upgraded(model_of(opset, dtype, body, shape)), x)
    np.testing.assert_allclose(actual, run(original, x), rtol=1e-6, atol=1e-6, strict=True)


@pytest.mark.parametrize("dtype", ["double", "float16"])
def test_attributes_that_became_inputs_take_the_dtype_of_the_data(dtype):
    x = np.linspace(-1, 1, 5).astype(dtype)
    model = model_of(10, dtype, "c = Clip<min = -0.25>(x) y = Pad<pads = [1, 0], value = 2.0>(c)", "5")
    np.testing.assert_array_equal(
        run(upgraded(model), x), np.array([2, -0.25, -0.25, 0, 0.5, 1], dtype), strict=True
    )


def test_a_newer_opset_is_left_alone():
    assert opsets_of(EditableModel(model_of(21, "float", "y = Relu(x)")).write()) == {"": 21}
