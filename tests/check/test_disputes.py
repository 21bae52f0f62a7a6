"""Where the standard can be read in two ways, neither reading fails, and a wrong gradient still does."""

import numpy as np
import onnx
import pytest

from gradcheck import gradcheck
from gradcheck.backends import open_backend
from gradcheck.oracle import Evaluator, OtherReading


def model(inputs, body, opset=19):
    header = f'<ir_version: 9, opset_import: ["" : {opset}]>'
    parsed = onnx.parser.parse_model(f"{header} g ({inputs}) => (y) {{ {body} }}")
    parsed.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    return onnx.shape_inference.infer_shapes(parsed)


def unsized(*args):
    """Shape inference takes a side too, so the output declares only its rank."""
    found = model(*args)
    for dim in found.graph.output[0].type.tensor_type.shape.dim:
        dim.Clear()
    return found


def quietly(*args, **options):
    return gradcheck(*args, raise_exception=False, **options)


class Instead:
    """An engine that rightly differentiates another graph: the other reading, in undisputed operators."""

    def __init__(self, other):
        self.other, self.engine = other, open_backend("onnxruntime")

    def vjp(self, _, inputs, cotangents, wrt):
        return self.engine.vjp(self.other, inputs, cotangents, wrt)


def floats(name, *values):
    return f"{name} = Constant<value_floats = {[float(value) for value in values]}>() "


def ints(name, *values):
    return f"{name} = Constant<value_ints = {list(values)}>() "


def resize(attributes, scale=None, size=None, roi=""):
    if size:
        return ints("s", 1, size) + f'y = Resize<{attributes}>(x, "{roi}", "", s)'
    return floats("s", 1, scale) + f'y = Resize<{attributes}>(x, "{roi}", s)'


ROW, NEAREST, LINEAR = "float[1, 7] x", 'mode = "nearest"', 'mode = "linear"'
CORNERS = f'{LINEAR}, coordinate_transformation_mode = "align_corners"'
CROP = f'{LINEAR}, coordinate_transformation_mode = "tf_crop_and_resize"'
HALF = floats("r", 0, 0, 1, 0.5)
BOX = "b = Constant<value = float[1, 4] {0.7, 0.6, 3.4, 3.3}>() " + ints("i", 0)
CELL = "float[1, 1, 1] x, float[1, 4, 1] w"
STATE = "r = Constant<value = float[1, 4, 1] {0, 0, 0, 0}>() c = Constant<value = float[1, 1, 1] {%s}>() "
LSTM = STATE + '"", y = LSTM<hidden_size = 1, clip = 1.0>(x, w, r, "", "", "", c)'
CLIPPED_LSTM = """
    low = Constant<value_float = -1.0>()  high = Constant<value_float = 1.0>()
    sums = Mul(w, x)  bounded = Clip(sums, low, high)
    i, o, f, g = Split<axis = 1, num_outputs = 4>(bounded)
    admit = Sigmoid(i)  show = Sigmoid(o)  keep = Sigmoid(f)  new = Tanh(g)
    kept = Mul(keep, c)  added = Mul(admit, new)  cell = Add(kept, added)
    clipped = Clip(cell, low, high)  h = Tanh(clipped)  y = Mul(show, h)"""

# The inputs, the disputed use, its other reading, and words of the message.
FLAT_BOXES = (
    "b = Constant<value = float[2, 4] {1.2, 1.3, 1.9, 1.1, 2.2, 1.6, 2.9, 2.3}>() "
    "i = Constant<value = int64[2] {0, 0}>() "
)
READINGS = {
    "nearest": (ROW, resize(NEAREST, 0.65), resize(NEAREST, size=4), "ratio of the lengths"),
    "linear": (ROW, resize(LINEAR, 1.7), resize(LINEAR, size=11), "ratio of the lengths"),
    "corners": (
        ROW,
        resize(CORNERS, 0.65),
        floats("r", 0, 0, 1, 3 / (7 * 0.65 - 1)) + resize(CROP, size=4, roi="r"),
        "fractional",
    ),
    "roi": (ROW, HALF + resize(CROP, 4, roi="r"), HALF + resize(CROP, size=14, roi="r"), "length of the roi"),
    "max": (
        "float[1, 1, 4, 5] x",
        BOX + 'y = RoiAlign<mode = "max", sampling_ratio = 2>(x, b, i)',
        BOX
        + "t = RoiAlign<output_height = 2, output_width = 2, sampling_ratio = 1>(x, b, i) "
        + "y = GlobalMaxPool(t)",
        "largest interpolated sample",
    ),
    "flat": (
        "float[1, 1, 4, 5] x",
        FLAT_BOXES + "y = RoiAlign(x, b, i)",
        FLAT_BOXES + "y = RoiAlign<sampling_ratio = 1>(x, b, i)",
        "without area",
    ),
    "clip": (CELL, LSTM % 8, STATE % 8 + CLIPPED_LSTM, "not the cell state"),
}


@pytest.mark.parametrize(("inputs", "body", "other", "words"), READINGS.values(), ids=READINGS)
def test_either_reading_is_accepted_and_a_wrong_gradient_is_not(inputs, body, other, words, times):
    disputed = unsized(inputs, body)
    assert quietly(disputed)
    result = quietly(disputed, backend=Instead(unsized(inputs, other)))
    assert result.status == "inconclusive" and result.disputed and words in result.message
    # Its outputs show which side this engine is on.
    assert quietly(disputed, backend=times(1.1)).reason == "wrong-value"


@pytest.mark.parametrize(("inputs", "body", "other", "words"), READINGS.values(), ids=READINGS)
def test_the_oracle_can_take_the_other_reading(inputs, body, other, words):
    disputed, rng = unsized(inputs, body), np.random.default_rng(0)
    shapes = {
        info.name: [dim.dim_value for dim in info.type.tensor_type.shape.dim] for info in disputed.graph.input
    }
    feeds = {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    (dispute,) = Evaluator(disputed, rounded=True).trace(feeds, ["x"], ["y"]).disputes
    expected = open_backend("onnxruntime").run(unsized(inputs, other), feeds)["y"]
    np.testing.assert_allclose(
        Evaluator(disputed).run(feeds, observer=OtherReading([dispute]))["y"], expected, atol=1e-5
    )


LINE = "float[1, 1, 6] x"
TAP = "w = Constant<value = float[1, 1, 1] {2}>() "


@pytest.mark.parametrize(
    ("backend", "inputs", "body", "words"),
    [
        ("onnxruntime", "float[1, 10] x", resize(NEAREST, 0.7), "whole in float32"),
        (
            "onnxruntime",
            LINE,
            'y = MaxPool<kernel_shape = [3], strides = [2], ceil_mode = 1, auto_pad = "VALID">(x)',
            "adds no window",
        ),
        (
            "onnxruntime",
            LINE,
            'y = AveragePool<kernel_shape = [1], strides = [3], auto_pad = "SAME_UPPER">(x)',
            "negative SAME pads",
        ),
        (
            "onnxruntime",
            LINE,
            TAP + 'y = ConvTranspose<strides = [3], auto_pad = "SAME_UPPER">(x, w)',
            "shorter",
        ),
        (
            "onnxruntime",
            "float[1, 1, 1] x",
            TAP + 'n = Constant<value = int32[1] {0}>() "", y = RNN<hidden_size = 1>(x, w, w, "", n, x)',
            "length 0",
        ),
        ("reference", ROW, resize('nearest_mode = "floor"', size=9), "which is nearest"),
        (
            "reference",
            LINE,
            "y = AveragePool<kernel_shape = [2], strides = [2], dilations = [2], ceil_mode = 1, "
            "count_include_pad = 1>(x)",
            "hangs over the pads",
        ),
    ],
)
def test_a_reference_implementation_on_the_other_side_is_not_accused(backend, inputs, body, words):
    result = quietly(unsized(inputs, body), backend=backend)
    assert result or (result.status == "inconclusive" and words in result.message), result
    assert quietly(unsized(inputs, body), backend="precise")


@pytest.mark.parametrize(
    ("inputs", "body", "wrong"),
    [
        (ROW, resize(LINEAR, 2), resize(CORNERS, 2)),
        (ROW, resize(LINEAR, 1.7), resize(CORNERS, size=11)),
        (ROW, resize(CORNERS, size=4), resize(LINEAR, size=4)),
        (ROW, resize(NEAREST, 2.01), resize('nearest_mode = "floor"', 2.01)),
        (CELL, LSTM % 0.125, LSTM % 0.25),
    ],
)
def test_an_output_that_follows_no_reading_fails(inputs, body, wrong):
    assert quietly(unsized(inputs, body), backend=Instead(unsized(inputs, wrong))).reason == "forward"


def test_outputs_that_cannot_tell_the_readings_apart_settle_nothing():
    inputs, body, other, words = READINGS["nearest"]
    result = quietly(unsized(inputs, body), {"x": np.ones((1, 7))}, backend=Instead(unsized(inputs, other)))
    assert result.status == "inconclusive" and words in result.message


def test_a_dispute_excuses_only_what_it_reaches_also_from_a_subgraph(tampered):
    def beside(body):
        branch = f"b () => (float[1, 4] t) {{ {body.replace('y =', 't =')} }}"
        text = f"""<ir_version: 9, opset_import: ["" : 19]>
        g ({ROW}, float[2] w) => (float[1, 4] y, float[2] z)
        <bool on = {{1}}> {{ y = If(on) <then_branch = {branch}, else_branch = {branch}>  z = Sin(w) }}"""
        return onnx.parser.parse_model(text)

    _, body, other, words = READINGS["nearest"]
    assert words in quietly(beside(body), backend=Instead(beside(other))).message
    wrong = tampered(lambda y, g: g.update(w=-g["w"]) if "w" in g else None)
    wrong.engine = Instead(beside(other))
    assert quietly(beside(body), backend=wrong).status == "fail"


@pytest.mark.parametrize(
    "body",
    [ints("a", -1) + "y = ReduceL2(x, a)", "y = GlobalLpPool(x)", "y = LpPool<kernel_shape = [2]>(x)"],
)
def test_nan_is_no_fault_at_a_zero_vector_and_is_one_beside_it(body, tampered):
    def putting(places, value):
        backend = tampered(lambda y, g: g["x"].put(places, value), "precise")
        return quietly(unsized("float[1, 2, 2] x", body), {"x": [[[0, 0], [0, 2]]]}, backend=backend)

    result = putting([0, 1], np.nan)
    assert (result.status, result.unjudged) == ("pass", 2)
    assert putting([0, 1, 2], np.nan).reason == "nan"
    assert putting([0], 9).reason == "wrong-value"


def test_a_users_operator_declares_its_own_disputes(register):
    _, forward = register
    forward("Twice", disputed=lambda x: "some clip it at 10" if (x > 10).any() else None)(lambda x: 2 * x)

    class Clipping:
        def vjp(self, model, inputs, cotangents, wrt):
            return {"y": 2 * inputs["x"].clip(None, 5)}, {"x": 2 * cotangents["y"] * (inputs["x"] < 5)}

    text = """<ir_version: 9, opset_import: ["" : 19, "my" : 1]>
    g (float[2] x) => (float[2] y) { y = my.Twice(x) }"""
    assert "some clip it at 10" in quietly(text, {"x": [1, 11]}, backend=Clipping()).message
    assert quietly(text, {"x": [1, 9]}, backend=Clipping()).status == "fail"


@pytest.mark.parametrize(
    ("attributes", "is_disputed"),
    [
        ("ceil_mode = 1, count_include_pad = 1", True),
        ("ceil_mode = 1, count_include_pad = 1, pads = [1, 1]", False),  # The last window is dropped.
        ("ceil_mode = 1, count_include_pad = 1, pads = [0, 1]", False),
        ("ceil_mode = 1", False),
        ("count_include_pad = 1", False),
    ],
)
def test_an_average_is_disputed_where_counted_pads_meet_an_overhang(attributes, is_disputed):
    """The standard's test of it has dilations, but nothing in its text or its reference depends on those."""
    pool = unsized("float[1, 1, 3] x", f"y = AveragePool<kernel_shape = [2], strides = [2], {attributes}>(x)")
    assert quietly(pool, backend="reference").status == ("inconclusive" if is_disputed else "pass")
    assert quietly(pool, backend="onnxruntime")
