"""Shapes that NumPy would broadcast or reshape, and that the standard forbids."""

import numpy as np
import onnx
import pytest

from gradcheck import InputError
from gradcheck.oracle import Evaluator

FORBIDDEN = {
    "Attention": [(1, 2, 2, 2), (2, 2, 2, 2), (2, 2, 2, 2)],
    "BatchNormalization": [(2, 3, 2), (1,), (3,), (3,), (3,)],
    "GridSample": [(2, 1, 3, 3), (1, 2, 2, 4)],
    "InstanceNormalization": [(2, 3, 2), (3,), (1,)],
    "RoiAlign": [(1, 1, 4, 4), (2, 3), (2,)],
    "RotaryEmbedding": [(1, 1, 3, 4), (1, 1, 2), (1, 1, 2)],
    "TensorScatter": [(2, 4, 3), (2, 2, 1)],
}


@pytest.mark.parametrize("op", FORBIDDEN)
def test_sizes_that_must_agree_are_not_broadcast(op):
    feeds = {f"x{i}": np.ones(shape) for i, shape in enumerate(FORBIDDEN[op])}
    names = ", ".join(feeds)
    text = f'<ir_version: 11, opset_import: ["": 24]> g ({names}) => (y) {{ y = {op}({names}) }}'
    with pytest.raises(InputError, match="must agree"):
        Evaluator(onnx.parser.parse_model(text)).run(feeds)


def test_an_instance_without_a_spatial_axis_is_not_normalized():
    text = '<ir_version: 11, opset_import: ["": 24]> g (x, s) => (y) { y = InstanceNormalization(x, s, s) }'
    with pytest.raises(InputError, match="has rank 2"):
        Evaluator(onnx.parser.parse_model(text)).run({"x": np.ones((2, 3)), "s": np.ones(3)})
