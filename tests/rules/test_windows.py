"""The window and resampling rules on random nodes, and what the bundled cases leave to convention."""

import numpy as np
import onnx.parser
import pytest
from onnx import helper, numpy_helper

from gradcheck import differentiate, gradcheck
from gradcheck.backends import open_backend
from gradcheck.oracle import Evaluator
from gradcheck.rules import parts

# Random nodes for each operator. Odd seeds have symbolic sizes, and settings that arrive at run time.
SEEDS = 12
# Central differences in float64 along one direction: the step, and an error well above their noise.
STEP, TOLERANCE = 1e-7, 1e-5


def _geometry(rng, rank, *, auto=True):
    """Attributes, a kernel, and image sizes that hold at least one window."""
    kernel, strides, dilations = (rng.integers(1, top, rank) for top in (4, 4, 3))
    attrs = {"strides": strides, "dilations": dilations}
    if auto and rng.random() < 0.4:
        attrs["auto_pad"] = rng.choice(["SAME_UPPER", "SAME_LOWER", "VALID"])
    else:
        attrs["pads"] = rng.integers(0, np.tile(kernel, 2))
    return attrs, kernel, (kernel - 1) * dilations + rng.integers(1, 5, rank)


def _counts(attrs, kernel, sizes):
    room = sizes + attrs["pads"].reshape(2, -1).sum(0) - (kernel - 1) * attrs["dilations"] - 1
    return room // attrs["strides"] + 1


def _conv(rng, name):
    rank, group = rng.integers(1, 4, 2)
    attrs, kernel, sizes = _geometry(rng, rank, auto=name != "DeformConv")
    attrs["group"] = group
    w, bias = rng.normal(size=(3 * group, 2, *kernel)), rng.normal(size=3 * group)
    x = rng.normal(size=(2, 2 * group, *sizes))
    if name == "Conv":
        return attrs, [x, w, bias]
    if name == "ConvTranspose":
        attrs["output_padding"] = rng.integers(0, attrs["strides"])
        return attrs, [rng.normal(size=(2, 3 * group, *sizes + 2)), w, rng.normal(size=2 * group)]
    attrs["offset_group"] = sets = rng.choice([1, 2, 2 * group])
    taps, counts = sets * kernel.prod(), _counts(attrs, kernel, sizes)
    offsets, mask = (rng.normal(size=(2, taps * n, *counts)) for n in (rank, 1))
    return attrs, [x, w, offsets, bias, mask]


def _col2im(rng, _):
    attrs, kernel, sizes = _geometry(rng, rng.integers(2, 4), auto=False)
    return attrs, [
        rng.normal(size=(2, 3 * kernel.prod(), _counts(attrs, kernel, sizes).prod())),
        sizes,
        kernel,
    ]


def _pool(rng, name):
    attrs, kernel, sizes = _geometry(rng, rng.integers(1, 4))
    attrs |= {"kernel_shape": kernel, "ceil_mode": rng.integers(2) if "pads" in attrs else 0}
    if name == "AveragePool":
        attrs["count_include_pad"] = rng.integers(2)
    if name == "LpPool":
        attrs["p"] = rng.integers(1, 5)
    return attrs, [rng.normal(size=(2, 3, *sizes))]


def _resize(rng, _):
    transformations = [
        "half_pixel",
        "half_pixel_symmetric",
        "pytorch_half_pixel",
        "align_corners",
        "asymmetric",
    ]
    attrs = {
        "mode": rng.choice(["nearest", "linear", "cubic"]),
        "coordinate_transformation_mode": rng.choice([*transformations, "tf_crop_and_resize"]),
        "nearest_mode": rng.choice(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]),
        "axes": [[2, 3], [-1, -2], [2]][rng.integers(3)],
    }
    if attrs["mode"] != "nearest":
        attrs |= {"antialias": rng.integers(2), "exclude_outside": rng.integers(2), "cubic_coeff_a": -0.6}
    count = len(attrs["axes"])
    inputs = [rng.normal(size=(1, 2, *rng.integers(4, 8, 2))), None]
    if attrs["coordinate_transformation_mode"] == "tf_crop_and_resize":
        inputs[1] = np.float32(np.repeat([0.05, 0.9], count) + rng.uniform(-0.3, 0.3, 2 * count))
    elif rng.random() < 0.5:
        return attrs, [*inputs, np.float32(rng.uniform(0.3, 2.2, count))]
    attrs["keep_aspect_ratio_policy"] = rng.choice(["stretch", "not_larger", "not_smaller"])
    return attrs, [*inputs, None, rng.integers(1, 11, count)]


def _grid_sample(rng, _):
    rank = rng.integers(1, 4)
    attrs = {
        "mode": rng.choice(["nearest", "linear", "cubic"]),
        "padding_mode": rng.choice(["zeros", "border", "reflection"]),
        "align_corners": rng.integers(2),
    }
    x = rng.normal(size=(2, 3, *rng.integers(1, 5, rank)))
    return attrs, [x, 1.5 * rng.normal(size=(2, *rng.integers(1, 4, rank), rank))]


def _affine_grid(rng, _):
    rank = rng.integers(2, 4)
    size = np.array([2, 3, *rng.integers(2, 5, rank)])
    return {"align_corners": rng.integers(2)}, [rng.normal(size=(2, rank, rank + 1)), size]


def _regions(rng, name):
    x, owners, bins = rng.normal(size=(2, 2, 5, 6)), rng.integers(2, size=3), rng.integers(1, 4, 2)
    corners = rng.uniform(-3, 5, (3, 2))
    boxes = np.hstack([corners, corners + rng.uniform(0.1, 7, (3, 2))])
    attrs = {"spatial_scale": rng.choice([1.0, 0.75])}
    if name == "MaxRoiPool":
        return attrs | {"pooled_shape": bins}, [x, np.column_stack([owners, boxes])]
    attrs |= {
        "output_height": bins[0],
        "output_width": bins[1],
        "sampling_ratio": rng.integers(3),
        "mode": rng.choice(["avg", "max"]),
        "coordinate_transformation_mode": rng.choice(["half_pixel", "output_half_pixel"]),
    }
    return attrs, [x, boxes, owners]


DRAW = {
    **dict.fromkeys(["Conv", "ConvTranspose", "DeformConv"], _conv),
    **dict.fromkeys(["MaxPool", "AveragePool", "LpPool"], _pool),
    **dict.fromkeys(["RoiAlign", "MaxRoiPool"], _regions),
    "Col2Im": _col2im,
    "Resize": _resize,
    "GridSample": _grid_sample,
    "AffineGrid": _affine_grid,
}


def _model(name, attrs, arrays, *, symbolic):
    """One node and its feeds. The settings are inputs if `symbolic`, and else initializers."""
    names = ["" if array is None else f"in{index}" for index, array in enumerate(arrays)]
    node = helper.make_node(name, names, ["y"], **{key: np.asarray(v).tolist() for key, v in attrs.items()})
    feeds, inputs, stored = {}, [], []
    for key, array in zip(names, arrays, strict=True):
        if array is None:
            continue
        data = array.dtype == np.float64
        if not data and not symbolic:
            stored.append(numpy_helper.from_array(array, key))
            continue
        feeds[key] = np.float32(array) if data else array
        shape = [f"{key}_{axis}" for axis in range(array.ndim)] if data and symbolic else array.shape
        inputs.append(
            helper.make_tensor_value_info(key, helper.np_dtype_to_tensor_dtype(feeds[key].dtype), shape)
        )
    graph = helper.make_graph([node], name, inputs, [helper.make_tensor_value_info("y", 1, None)], stored)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 22)], ir_version=10), feeds


@pytest.mark.parametrize("copies", [parts.MOST_COPIES, 1], ids=["whole", "in-parts"])
@pytest.mark.parametrize("name", DRAW)
def test_random_nodes_match_central_differences(name, copies, monkeypatch):
    monkeypatch.setattr(parts, "MOST_COPIES", copies)
    for seed in range(SEEDS):
        rng = np.random.default_rng(seed)
        attrs, arrays = DRAW[name](rng, name)
        model, feeds = _model(name, attrs, arrays, symbolic=seed % 2)
        floats = {f"in{i}": x for i, x in enumerate(arrays) if x is not None and x.dtype == np.float64}
        feeds |= floats
        forward = Evaluator(model)
        g = rng.normal(size=forward.run(feeds)["y"].shape)
        wrt = ["in0"] if name == "MaxRoiPool" else list(floats)
        gradients = Evaluator(differentiate(model, wrt)).run(feeds | {"y_grad": g})
        for key in wrt:
            direction = rng.normal(size=feeds[key].shape)
            up, down = (forward.run(feeds | {key: feeds[key] + h * direction})["y"] for h in (STEP, -STEP))
            expected = pytest.approx(np.vdot(up - down, g) / (2 * STEP), rel=TOLERANCE, abs=TOLERANCE)
            assert gradients[f"{key}_grad"].shape == direction.shape
            assert np.vdot(gradients[f"{key}_grad"], direction) == expected, (seed, key, attrs)


def _text(inputs, body, opset=19):
    return f'<ir_version: 9, opset_import: ["" : {opset}]> g ({inputs}) => (y) {{ {body} }}'


def _gradient(body, x, g, backend="onnxruntime", dtype=np.float32):
    x = np.array(x, dtype)
    kind = {"float32": "float"}.get(x.dtype.name, x.dtype.name)
    model = differentiate(_text(f"{kind}{list(x.shape)} x", body), ["x"])
    with open_backend(backend) as engine:
        return engine.run(model, {"x": x, "y_grad": np.array(g, dtype)})["x_grad"].ravel().tolist()


@pytest.mark.parametrize(
    "body",
    [
        "y = MaxPool<kernel_shape = [2, 2]>(x)",
        "y = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 0, 0, 1]>(x)",
        "y = GlobalMaxPool(x)",
        "r = Constant<value = float[1, 5] {0, 0, 0, 1, 1}>()  y = MaxRoiPool<pooled_shape = [1, 1]>(x, r)",
    ],
)
def test_ties_are_shared_evenly(body):
    assert _gradient(body, [[[[0, -1], [0, 0]]]], [[[[6]]]]) == [2, 0, 2, 2]


def test_an_infinite_cotangent_reaches_only_the_largest_element():
    assert _gradient("y = MaxPool<kernel_shape = [2]>(x)", [[[1, 2, 3]]], [[[np.inf, 1]]]) == [0, np.inf, 1]


def test_what_overhangs_the_pad_is_not_averaged():
    attrs = "kernel_shape = [3], strides = [3], pads = [1, 1], ceil_mode = 1, count_include_pad = 1"
    body = f"y = AveragePool<{attrs}>(x)"
    assert _gradient(body, [[[1, 2, 3]]], [[[3, 8]]]) == [1, 1, 4]


def test_a_float16_norm_survives_powers_that_overflow():
    body = "y = LpPool<kernel_shape = [2], p = 4>(x)"
    assert _gradient(body, [[[-1000, 0]]], [[[1]]], "precise", np.float16) == [-1, 0]


def test_output_padding_may_exceed_the_stride():
    body = "y = ConvTranspose<dilations = [3], output_padding = [2]>(x, w)"
    assert gradcheck(_text("double[2, 2, 4] x, double[2, 3, 2] w", body), backend="precise")


@pytest.mark.parametrize(
    "body",
    [
        "y = Conv<strides = [2, 1]>(x, w)",
        "y = ConvTranspose<group = 2>(x, w)",
        "y = MaxPool<kernel_shape = [2, 2]>(x)",
        "y = AveragePool<kernel_shape = [2, 2]>(x)",
        "y = GlobalAveragePool(x)",
        "y = GlobalMaxPool(x)",
        "y = GridSample(x, w)",
    ],
)
def test_an_image_of_unknown_rank_is_differentiated(body):
    text = _text("float[] x, float[2, 2, 2, 2] w", body).replace("(y)", "(float[] y)")
    inputs = {"x": np.random.default_rng(0).normal(size=(2, 2, 3, 4)).astype(np.float32)}
    assert gradcheck(onnx.parser.parse_model(text), inputs, wrt=["x"])


@pytest.mark.parametrize(
    "body",
    [
        "y = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(x, w)",
        "y = MaxPool<kernel_shape = [3, 3], strides = [2, 2]>(x)",
        "y = AveragePool<kernel_shape = [3, 3]>(x)",
        's = Constant<value = float[4] {1, 1, 2, 2}>()  y = Resize<mode = "linear">(x, "", s)',
    ],
)
def test_a_static_gradient_graph_is_small_and_reads_no_shape(body):
    model = differentiate(_text("float[8, 4, 2000, 2000] x, float[4, 4, 3, 3] w", body))
    assert model.ByteSize() < 20_000
    assert "Shape" not in {node.op_type for node in model.graph.node}
