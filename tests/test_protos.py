"""The helpers that every package shares."""

import ml_dtypes
import numpy as np
import onnx
import pytest

from gradcheck import protos
from gradcheck.errors import InputError

NESTED = """
<ir_version: 8, opset_import: ["" : 18, "local" : 1]>
g (bool flag, float[2] x) => (float[2] y) <float[2] w = {1, 2}, float[2] v = {3, 4}> {
  a = If(flag) <
    then_branch = yes () => (float[2] b) { b = Mul(x, w) },
    else_branch = no () => (float[2] c) <float[2] inner = {5, 6}> { c = Identity(v) }
  >
  [last] y = local.F(a)
}
<domain: "local", opset_import: ["" : 18]>
F (p) => (q) { q = Neg(p) }
"""


@pytest.fixture
def model():
    return onnx.parser.parse_model(NESTED)


def ordered(sources):
    return "".join(protos.in_order(list(sources), sources.get, lambda item: f"a cycle through {item}"))


def test_the_floats_are_the_four_that_carry_a_gradient():
    assert set(map(np.dtype, ("f2", "f4", "f8", ml_dtypes.bfloat16))) == protos.FLOATS
    assert {dtype.name for dtype in protos.FLOATS} == protos.FLOAT_CODES.keys()


def test_the_walk_enters_subgraphs_and_the_functions_it_is_given(model):
    nodes = protos.all_nodes(model.graph, *model.functions)
    assert [node.op_type for node in nodes] == ["If", "Mul", "Identity", "F", "Neg"]


def test_a_fresh_name_avoids_subgraphs_nodes_and_earlier_fresh_names(model):
    wishes = ["b", "inner", "last", "new", "new", "new"]
    assert list(map(protos.namer(model.graph), wishes)) == ["b2", "inner2", "last2", "new", "new2", "new3"]


def test_a_freed_initializer_is_a_required_input(model):
    protos.free_initializers(model.graph, {"w", "x"})
    assert protos.required_inputs(model) == ["flag", "x", "w"]
    assert protos.initializer_names(model.graph) == {"v"}


def test_sorting_moves_only_what_comes_too_late():
    assert ordered({"a": "", "c": "a", "b": ""}) == "acb"
    assert ordered({"a": "", "b": "dd", "c": "", "d": "a"}) == "adbc"


def test_a_cycle_is_reported_by_an_item_that_is_on_it():
    with pytest.raises(InputError, match=r"a cycle through [bc]"):
        ordered({"a": "b", "b": "c", "c": "b"})
