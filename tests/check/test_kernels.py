"""A definition that is another function than onnxruntime's kernel never gives a pass."""

import pytest

from gradcheck import gradcheck
from gradcheck.backends import open_backend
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


def test_the_kernels_run_in_a_worker_if_the_backend_does(monkeypatch):
    redefine(monkeypatch, lambda b, x, *, alpha: x * b.Sigmoid(x * alpha) + 0.001)
    with open_backend("onnxruntime", isolated=True) as engine:
        result = gradcheck(MODEL.format("float"), backend=engine, raise_exception=False)
    assert (result.status, "gradcheck's error" in result.message) == ("inconclusive", True)


def test_a_pass_says_so_if_onnxruntime_has_no_kernel():
    result = gradcheck(MODEL.format("bfloat16"), backend="precise")
    assert "only gradcheck's definition of com.microsoft.QuickGelu was run" in result.message
