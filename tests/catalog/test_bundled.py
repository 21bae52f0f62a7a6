"""Every bundled case builds a valid model in every dtype and pose that it lists."""

import math

import onnx
import pytest

from gradcheck.catalog import EDITION, bundled_cases, installed_opset, instantiate, sized_cases
from gradcheck.graph.files import as_checked


@pytest.mark.parametrize("op", sorted({case.op for case in bundled_cases()}))
def test_bundled_cases_are_valid_models(op):
    for case in bundled_cases():
        if case.op != op or case.opset > installed_opset():
            continue
        assert case.why, f"{case.path}: {case.name} does not say why it exists"
        assert case.added <= EDITION
        for dtype in case.dtypes:
            drawn = instantiate(case, dtype, avoid_kinks=False)
            for pose in {"symbolic", "weights"} & set(case.poses()):
                # Static sizes went through inference when they were built, with its known faults mended.
                onnx.checker.check_model(as_checked(drawn.posed(pose)), full_check=pose == "symbolic")


SMALLER = {
    "AffineGrid": "its output is what grows",
    "Expand": "its output is what grows",
    "OneHot": "its output is what grows",
    "Range": "its output is what grows",
    "Tile": "its output is what grows",
    "Loop": "its trips grow, and the kernels in its body have their own cases",
    "Scan": "its trips grow, and the kernels in its body have their own cases",
    "NonMaxSuppression": "it compares each pair of boxes",
}


def test_every_operator_has_a_long_axis_and_a_large_input():
    shapes = {case.op: [] for case in bundled_cases() if case.op[0].isupper()}
    for case in sized_cases():
        shapes[case.op] += [tensor.shape or () for tensor in case.inputs.values()]
    assert all(shapes.values())
    smaller = {
        op
        for op, found in shapes.items()
        if max(max(shape, default=0) for shape in found) <= 1024 or max(map(math.prod, found)) <= 32768
    }
    assert smaller == SMALLER.keys()
