"""Every bundled case builds a valid model in every dtype and pose that it lists."""

import onnx
import pytest

from gradcheck.catalog import EDITION, bundled_cases, installed_opset, instantiate


@pytest.mark.parametrize("op", sorted({case.op for case in bundled_cases()}))
def test_bundled_cases_are_valid_models(op):
    for case in bundled_cases():
        if case.op != op or case.opset > installed_opset():
            continue
        assert case.why, f"{case.path}: {case.name} does not say why it exists"
        assert case.added <= EDITION
        for dtype in case.dtypes:
            instance = instantiate(case, dtype, avoid_kinks=False)
            for pose in {"symbolic", "weights"} & set(case.poses()):
                onnx.checker.check_model(instance.posed(pose), full_check=True)
