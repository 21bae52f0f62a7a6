"""What ships beside the bundled cases: ONNX's node tests, and the known defects."""

import pytest

from gradcheck.catalog.node_tests import node_test_cases
from gradcheck.suite import Config, Suite
from gradcheck.suite.expectations import known_defects


def test_each_node_test_is_posed_or_has_a_reason():
    cases, left_out = node_test_cases()
    posed = {f"{case.op}/{case.name}": case for case in cases}
    assert not posed.keys() & left_out.keys()
    assert "no output of type" in left_out["ArgMax/onnx-test_argmax_keepdims_example"]
    assert "random" in left_out["Dropout/onnx-test_training_dropout"]
    assert posed["Resize/onnx-test_resize_upsample_scales_linear"].wrt == ("X",)
    clip = posed["Clip/onnx-test_clip"]
    assert (clip.scored(), clip.scored(native=True)) == (("x", "min", "max"), ("x",))


def test_node_tests_pass_and_those_left_out_are_counted():
    with Suite(Config(backend="precise", source="onnx", ops=("Add",))) as suite:
        run = suite.run()
    assert run.ok
    assert "Add/onnx-test_add_bcast/float32" in [record.id for record in run.records]
    assert "Add/onnx-test_add_uint8" in [item.id for item in run.skipped]


@pytest.mark.parametrize("backend", ["onnxruntime", "reference"])
def test_known_defects_name_cases_that_exist(backend):
    with Suite(Config(backend=backend)) as suite:
        patterns = [pattern for defect in known_defects(suite.backend) for pattern in defect.patterns]
        assert [p for p in patterns if "/onnx-" not in p and not suite.selection.knows(p)] == []
