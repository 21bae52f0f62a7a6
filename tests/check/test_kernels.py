"""A definition that is another function than onnxruntime's kernel never gives a pass."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper, parser

from gradcheck import gradcheck
from gradcheck.graph.definitions import DEFINITIONS
from gradcheck.graph.definitions.registry import Definition

MODEL = """<opset_import: ["" : 18, "com.microsoft" : 1]>
g ({0}[3,4] x) => ({0}[3,4] y) {{ t = Tanh(x)  y = com.microsoft.QuickGelu<alpha = 1.5>(t) }}"""


def redefine(monkeypatch, function):
    monkeypatch.setitem(DEFINITIONS, ("com.microsoft", "QuickGelu"), Definition(function, True))


def test_a_right_definition_passes_without_a_word():
    assert gradcheck(MODEL.format("float")).message == ""


@pytest.mark.parametrize("backend", ["onnxruntime", "precise"])
def test_a_definition_that_ignores_an_attribute_is_called_our_error(monkeypatch, backend):
    redefine(monkeypatch, lambda b, x, *, alpha: x * b.Sigmoid(x * 1.702))
    result = gradcheck(MODEL.format("float"), backend=backend, raise_exception=False)
    assert result.status == "inconclusive"
    assert "definition of com.microsoft.QuickGelu is not the function" in result.message
    assert "gradcheck's error" in result.message


def test_a_small_offset_in_a_definition_shows_too(monkeypatch):
    redefine(monkeypatch, lambda b, x, *, alpha: x * b.Sigmoid(x * alpha) + 0.001)
    result = gradcheck(MODEL.format("float"), raise_exception=False)
    assert (result.status, "gradcheck's error" in result.message) == ("inconclusive", True)


def test_a_kernel_that_may_round_its_input_is_still_our_function():
    model = parser.parse_model("""<ir_version: 10, opset_import: ["" : 18, "com.microsoft" : 1]>
        g (float[3,32] x) => (float[3,4] y) <float[4] s = {0.1, 0.2, 0.3, 0.4}> {
        y = com.microsoft.MatMulNBits<K = 32, N = 4, bits = 4, block_size = 32, accuracy_level = 4>
            (x, w, s) }""")
    packed = np.random.default_rng(0).integers(256, size=(4, 1, 16), dtype=np.uint8)
    model.graph.initializer.append(numpy_helper.from_array(packed, "w"))
    assert gradcheck(model).message == ""


def test_four_bit_weights_in_an_older_file_are_read_as_onnxruntime_reads_them():
    model = parser.parse_model("""<ir_version: 8, opset_import: ["" : 21]>
        g (float[2] x) => (float[2] y) <float s = {0.5}> { w = DequantizeLinear(q, s)  y = Mul(x, w) }""")
    model.graph.initializer.append(helper.make_tensor("q", TensorProto.INT4, [2], [3, -2]))
    assert gradcheck(model).judged == 2


def test_a_pass_says_so_if_onnxruntime_has_no_kernel():
    result = gradcheck(MODEL.format("bfloat16"), backend="precise")
    assert "only gradcheck's definition of com.microsoft.QuickGelu was run" in result.message
