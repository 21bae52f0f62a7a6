"""Sample models for the oracle's tests: ONNX's node tests, and seeded sweeps over attributes and opsets."""

import itertools
import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx
import pytest
from onnx import helper


@dataclass(frozen=True)
class Sample:
    name: str
    model: onnx.ModelProto
    feeds: dict
    stored: list | None = None  # the outputs that come with a node test


def _value(x):
    if isinstance(x, onnx.TensorProto):
        return onnx.numpy_helper.to_array(x)
    if isinstance(x, list):
        return [_value(item) for item in x]
    return x if x is None else np.asarray(x)


@pytest.fixture(scope="session")
def node_tests() -> list[Sample]:
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tests = load_model_tests(kind="node")
    return [
        Sample(
            test.name,
            test.model,
            {i.name: _value(x) for i, x in zip(test.model.graph.input, inputs, strict=True)},
            _value(list(outputs)),
        )
        for test in tests
        for inputs, outputs in test.data_sets
    ]


@pytest.fixture(scope="session")
def parse():
    """A model from the text of its graph, and of any functions after it."""

    def build(text: str, opset: int = 18) -> onnx.ModelProto:
        return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}, "my" : 1]> {text}')

    return build


RNG = np.random.default_rng(0)


def pick(*options):
    return options[RNG.integers(len(options))]


def some(low: int, high: int, count: int) -> list[int]:
    return RNG.integers(low, high + 1, count).tolist()


def uniform(low: float, high: float, *shape: int) -> np.ndarray:
    return RNG.uniform(low, high, shape).astype(np.float32)


def node(op: str, opset: int, *inputs, outputs: int = 1, **attributes) -> Sample:
    """One node. An input is a shape (a tuple) to fill at random, literal values, or None."""
    feeds = {}
    for index, x in enumerate(inputs):
        if x is not None:
            x = RNG.standard_normal(x) if isinstance(x, tuple) else np.asarray(x)
            feeds[f"x{index}"] = x.astype(np.float32) if x.dtype == np.float64 else x
    names = [f"y{index}" for index in range(outputs)]
    proto = helper.make_node(
        op, ["" if x is None else f"x{i}" for i, x in enumerate(inputs)], names, **attributes
    )
    infos = [
        helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for k, x in feeds.items()
    ]
    graph = helper.make_graph(
        [proto], op, infos, [helper.make_empty_tensor_value_info(name) for name in names]
    )
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)])
    described = [x.tolist() if x.size <= 8 and x.dtype.kind == "i" else x.shape for x in feeds.values()]
    return Sample(f"{op}-{opset} {attributes} {described}", model, feeds)


def old_forms() -> Iterator[Sample]:
    x = (2, 3, 4)
    yield node("Clip", 7, x, min=-0.3)
    yield node("Clip", 7, x, min=-0.3, max=0.2)
    yield node("Clip", 13, x, 0.5, -0.5)
    yield node("Pad", 7, x, pads=[0, 1, -1, 1, 0, 2], value=1.5)
    yield node("Slice", 9, x, starts=[1, -3], ends=[9, -1], axes=[1, 2])
    yield node("Slice", 13, x, [-9], [-99], [2], [-1])
    yield node("Squeeze", 11, (1, 3, 1), axes=[-1])
    yield node("Squeeze", 7, (1, 3, 1))
    yield node("Unsqueeze", 11, x, axes=[-1, 0])
    yield node("Split", 11, x, axis=-1, split=[1, 3], outputs=2)
    yield node("Split", 7, x, axis=2, outputs=2)
    yield node("TopK", 9, x, k=2, axis=1, outputs=2)
    yield node("Scatter", 9, (3, 2), [[2, 0]], (1, 2))
    yield node("Dropout", 7, x, ratio=0.3)
    yield node("Dropout", 10, x, ratio=0.3)
    yield node("Upsample", 7, (1, 2, 3, 2), scales=[1.0, 1.0, 2.0, 1.5], mode="linear")
    yield node("Upsample", 9, (1, 2, 3, 2), [1.0, 1.0, 2.5, 1.5])
    yield node("BatchNormalization", 7, x, (3, 4), (3, 4), (3, 4), uniform(1, 2, 3, 4), spatial=0)
    yield node("BatchNormalization", 9, x, (3,), (3,), (3,), uniform(1, 2, 3))
    yield node("BatchNormalization", 15, x, (3,), (3,), (3,), uniform(1, 2, 3), training_mode=1, outputs=3)
    yield node("MeanVarianceNormalization", 9, (2, 3, 2, 2))
    yield node("RoiAlign", 10, (1, 2, 5, 6), [[0.3, 0.4, 4.2, 3.1]], [0], output_height=2)
    yield node("Gemm", 7, (3, 2), (4, 3), (4,), transA=1, transB=1, alpha=0.3, beta=-2.0)
    for op in ("Softmax", "LogSoftmax", "Hardmax"):
        yield node(op, 11, x)
        yield node(op, 13, x, axis=1)
    for kind in ("L1", "L2", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare"):
        yield node(f"Reduce{kind}", 11, x, axes=[-1, 0], keepdims=0)
        yield node(f"Reduce{kind}", 18, x, noop_with_empty_axes=1)
    for mode in ("nearest", "linear"):
        yield node("Resize", 10, (1, 1, 5, 7), [1.0, 1.0, 0.625, 1.75], mode=mode)
    for mode in ("constant", "edge", "reflect", "wrap"):
        yield node("Pad", 19, (4, 5), [2, -1, -1, 2], mode=mode)
    for inverse, onesided, parts in ((0, 0, 1), (0, 1, 1), (1, 0, 2)):
        yield node("DFT", 17, (2, 5, 3, parts), pick(4, 7), inverse=inverse, onesided=onesided)
    yield node("STFT", 17, (2, 11, 1), 3, (4,))
    yield node("STFT", 17, (2, 11, 1), 2, None, 5, onesided=0)
    for equation, shapes in {
        "ii": [(3, 3)],
        "Ba,aA->AB": [(2, 3), (3, 4)],
        "...ij,...jk->...ik": [(2, 1, 2, 3), (2, 4, 3, 2)],
        "i...i,j->j...": [(2, 3, 2), (4,)],
    }.items():
        yield node("Einsum", 12, *shapes, equation=equation)
    for a, b in (
        ((3,), (3,)),
        ((3,), (2, 3, 4)),
        ((2, 4, 3), (3,)),
        ((2, 1, 4, 3), (5, 3, 2)),
        ((2, 3), (1, 1, 3, 2)),
    ):
        yield node("MatMul", 13, a, b)
    for reduction in ("add", "mul", "max", "min"):
        yield node(
            "ScatterElements", 18, (3, 4), [[0, -4, 1], [2, 2, 2]], (2, 3), axis=1, reduction=reduction
        )
        yield node("ScatterND", 18, x, [[1, -1], [0, 0], [1, 2]], (3, 4), reduction=reduction)
    yield node("Det", 11, (2, 4, 4))
    yield node("LRN", 13, (2, 5, 2, 2), size=3, alpha=0.7)


def windows() -> Iterator[Sample]:
    for _ in range(40):
        rank, group = pick(1, 2, 3), pick(1, 2)
        sizes, kernel = some(5, 7, rank), some(2, 3, rank)
        geometry = {"strides": some(1, 2, rank), "dilations": some(1, 2, rank), "pads": some(0, 1, 2 * rank)}
        if RNG.random() < 0.3:
            geometry = {"strides": geometry["strides"], "auto_pad": pick("SAME_UPPER", "SAME_LOWER", "VALID")}
        x = (2, 2 * group, *sizes)
        yield node("Conv", 11, x, (3 * group, 2, *kernel), (3 * group,), group=group, **geometry)
        extra = pick({}, {"output_padding": [stride - 1 for stride in geometry["strides"]]})
        if "pads" in geometry and RNG.random() < 0.3:
            extra = {
                "output_shape": [
                    (n - 1) * stride + 1 for n, stride in zip(sizes, geometry["strides"], strict=True)
                ]
            }
        yield node(
            "ConvTranspose", 11, x, (2 * group, 3, *kernel), (3 * group,), group=group, **geometry, **extra
        )
        pool = {"kernel_shape": kernel, "ceil_mode": pick(0, 1) if "pads" in geometry else 0, **geometry}
        yield node("MaxPool", 22, x, storage_order=pick(0, 1), outputs=2, **pool)
        yield node("AveragePool", 22, x, count_include_pad=pick(0, 1), **pool)
        yield node("LpPool", 22, x, p=pick(1, 2, 3), **pool)
    for groups in (1, 2):
        offsets, mask = (2, groups * 12, 4, 3), (2, groups * 6, 4, 3)
        geometry = {"group": 2, "offset_group": groups, "pads": [1, 0, 0, 1]}
        yield node("DeformConv", 19, (2, 4, 4, 4), (2, 2, 2, 3), offsets, (2,), mask, **geometry)
    yield node("Col2Im", 18, (2, 8, 6), [4, 4], [2, 2], strides=[2, 1], dilations=[1, 2], pads=[1, 0, 1, 0])


def resampling() -> Iterator[Sample]:
    transformations = (
        "half_pixel",
        "half_pixel_symmetric",
        "pytorch_half_pixel",
        "align_corners",
        "asymmetric",
    )
    for mode, transformation, _ in itertools.product(
        ("nearest", "linear", "cubic"), (*transformations, "tf_crop_and_resize"), range(6)
    ):
        attributes = {"mode": mode, "coordinate_transformation_mode": transformation}
        if mode == "nearest":
            attributes["nearest_mode"] = pick("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
        else:
            attributes |= pick({}, {"antialias": 1})
        if mode == "cubic":
            attributes |= {"exclude_outside": pick(0, 1), "cubic_coeff_a": pick(-0.5, -0.75)}
        roi = None
        if transformation not in transformations:
            roi, attributes["extrapolation_value"] = [0, 0, 0.13, -0.21, 1, 1, 0.82, 1.17], 2.5
        target = pick(
            ([1, 1, pick(0.625, 1.75), pick(0.375, 2.25)],), (None, [1, 2, pick(1, 2, 8), pick(4, 8)])
        )
        yield node("Resize", 19, (1, 2, 5, 7), roi, *target, **attributes)
    yield node(
        "Resize",
        11,
        (1, 1, 5, 4),
        (0,),
        [1, 1, 1.75, 0.75],
        coordinate_transformation_mode="tf_half_pixel_for_nn",
    )
    for mode, padding, corners in itertools.product(
        ("linear", "nearest", "cubic"), ("zeros", "border", "reflection"), (0, 1)
    ):
        attributes = {"mode": mode, "padding_mode": padding, "align_corners": corners}
        yield node("GridSample", 20, (2, 2, 4, 5), uniform(-3.5, 3.5, 2, 5, 6, 2), **attributes)
        if mode != "cubic":
            yield node("GridSample", 20, (1, 2, 3, 2, 4), uniform(-2, 2, 1, 2, 3, 2, 3), **attributes)
    for corners in (0, 1):
        yield node("AffineGrid", 20, (2, 2, 3), [2, 1, 3, 4], align_corners=corners)
        yield node("AffineGrid", 20, (2, 3, 4), [2, 1, 2, 3, 4], align_corners=corners)
    rois = [[0.3, 0.9, 7.2, 5.1], [-4.1, -1.3, 3.3, 14.9], [2.2, 2.1, 2.7, 2.4]]
    for mode, shift, ratio in itertools.product(("avg", "max"), ("half_pixel", "output_half_pixel"), (0, 2)):
        attributes = {"mode": mode, "coordinate_transformation_mode": shift, "sampling_ratio": ratio}
        yield node(
            "RoiAlign",
            16,
            (2, 2, 5, 6),
            rois,
            [1, 0, 1],
            output_height=2,
            output_width=3,
            spatial_scale=0.75,
            **attributes,
        )
    yield node(
        "MaxRoiPool",
        7,
        (2, 2, 5, 6),
        [[i % 2, *roi] for i, roi in enumerate(rois)],
        pooled_shape=[2, 3],
        spatial_scale=0.75,
    )


def recurrences() -> Iterator[Sample]:
    cells = (("RNN", 1, 1), ("GRU", 3, 2), ("LSTM", 4, 3))
    for (op, gates, functions), direction, _ in itertools.product(
        cells, ("forward", "reverse", "bidirectional"), range(5)
    ):
        count, hidden = 1 + (direction == "bidirectional"), 2
        inputs = [(4, 3, 3), (count, gates * hidden, 3), (count, gates * hidden, hidden)]
        inputs += [
            pick(None, (count, 2 * gates * hidden)),
            pick(None, np.int32([4, 1, 3])),
            (count, 3, hidden),
        ]
        attributes = {"direction": direction, "hidden_size": hidden} | pick({}, {"clip": 0.8})
        if RNG.random() < 0.5:
            name = pick("Affine", "ScaledTanh", "HardSigmoid")
            parameters = {
                key: uniform(0.2, 0.6, count * functions).tolist()
                for key in ("activation_alpha", "activation_beta")
            }
            attributes |= {"activations": [name] * count * functions, **parameters}
        if op == "GRU":
            attributes["linear_before_reset"] = pick(0, 1)
        if op == "LSTM":
            inputs += [(count, 3, hidden), pick(None, (count, 3 * hidden))]
            attributes["input_forget"] = pick(0, 1)
        yield node(op, 14, *inputs, outputs=3 if op == "LSTM" else 2, **attributes)


@pytest.fixture(scope="session")
def sweeps() -> list[Sample]:
    return [*old_forms(), *windows(), *resampling(), *recurrences()]


@pytest.fixture(scope="session")
def small_samples(node_tests, sweeps) -> list[Sample]:
    """Those with few enough elements to evaluate many times, without the expanded twins of node tests."""
    return [
        sample
        for sample in (*node_tests, *sweeps)
        if "_expanded" not in sample.name
        and not sample.name.startswith("test_image_decoder")
        and sum(math.prod(getattr(x, "shape", ())) for x in sample.feeds.values()) < 3000
    ]
