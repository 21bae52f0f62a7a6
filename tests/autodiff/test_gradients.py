import sys

import numpy as np
import onnx
import pytest
from onnx import helper

from gradcheck import differentiate, gradcheck
from gradcheck.autodiff import active_values, default_of, default_wrt, gradient_graph
from gradcheck.backends import open_backend
from gradcheck.errors import InputError, MissingRuleError
from gradcheck.graph import load_model

LAYER = """g (float[2,3] x, int64[2] ids) => (float[2,2] y, int64[2] best)
    <float[3,2] w = {1, 2, 3, 4, 5, 6}, float[2] bias = {1, -1}, float[2] spare = {0, 0}> {
    t = Gemm(x, w, bias)  y = Tanh(t)  best = ArgMax<keepdims = 0>(y) }"""


def names(values):
    return [value.name for value in values]


def run(model, **feeds):
    with open_backend("onnxruntime") as engine:
        return engine.run(model, {name: np.asarray(value) for name, value in feeds.items()})


def test_inputs_and_outputs_are_kept_and_appended_to():
    source = load_model(LAYER)
    before = source.SerializeToString()
    model = differentiate(source, weights=True)
    assert names(model.graph.input) == ["x", "ids", "y_grad"]
    assert names(model.graph.output) == ["y", "best", "x_grad", "w_grad", "bias_grad"]
    assert model.graph.node[:3] == source.graph.node[:]
    assert (model.ir_version, model.opset_import) == (source.ir_version, source.opset_import)
    assert source.SerializeToString() == before
    onnx.checker.check_model(model, full_check=True)


def test_only_wanted_gradients_are_built():
    assert [node.op_type for node in differentiate(LAYER, "bias").graph.node].count("Gemm") == 1


def test_the_defaults_and_the_active_path():
    assert default_wrt(LAYER) == ["x"]
    assert default_wrt(LAYER, inputs=False, weights=True) == ["w", "bias"]
    assert default_of(LAYER) == ["y"]
    assert active_values(LAYER, ["w"], ["y"]) == {"w", "t", "y"}


def test_an_intermediate_value_has_a_gradient_and_passes_it_on():
    model = differentiate(
        "g (double x) => (double y) { t = Mul(x, x)  y = Mul(t, t) }", ["t", "x"], suffix="'"
    )
    found = run(model, x=3.0, **{"y'": 0.5})
    assert (found["t'"], found["x'"]) == (9, 54)


def test_an_unused_input_gets_zeros_and_two_inputs_may_share_a_gradient():
    model = differentiate("g (double[2] a, double[2] b, double[N] c) => (double[2] y) { y = Add(a, b) }")
    found = run(model, a=[1.0, 2.0], b=[3.0, 4.0], c=[1.0] * 3, y_grad=[5.0, 6.0])
    assert [found[f"{name}_grad"].tolist() for name in "abc"] == [[5, 6], [5, 6], [0, 0, 0]]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"wrt": ["bais"]}, "Did you mean 'bias'"),
        ({"wrt": ["ids"]}, "holds int64"),
        ({"of": ["best"]}, "holds int64"),
        ({"wrt": []}, "nothing to differentiate"),
        ({"suffix": ""}, "another `suffix`"),
    ],
)
def test_bad_arguments_are_refused_with_their_cause(arguments, cause):
    with pytest.raises(InputError, match=cause):
        differentiate(LAYER, **arguments)


def test_a_gradient_graph_is_differentiated_again_under_free_names():
    first = differentiate("g (double x) => (double y) { y = Sin(x) }")
    second = gradient_graph(first, ["x"], ["x_grad"])
    found = run(second.model, x=0.5, y_grad=1.0, **{second.cotangents["x_grad"]: 1.0})
    assert found[second.gradients["x"]] == pytest.approx(-np.sin(0.5))


def test_a_setting_is_no_default_variable_and_gets_no_silent_zero():
    text = 'g (float[1,1,2,2] x, float[4] scales) => (float[] y) { y = Resize(x, "", scales) }'
    assert default_wrt(text) == ["x"]
    with pytest.raises(InputError, match="only a setting of Resize"):
        differentiate(text, ["scales"])


def test_every_missing_rule_on_the_path_is_named_and_no_other():
    text = """<opset_import: ["" : 18, "my" : 1]> g (float[2] x, float[2] c, bool f) => (float[2] y) {
        a = my.First(x)  k = my.Aside(c)
        b = If(f) <then_branch = t () => (float[2] p) { p = my.Second(a) },
                   else_branch = e () => (float[2] q) { q = Neg(x) }>
        y = Add(b, k) }"""
    with pytest.raises(MissingRuleError, match=r"my\.First.*my\.Second") as error:
        differentiate(text, ["x"])
    assert "Aside" not in str(error.value)


def test_a_static_gradient_graph_holds_no_shape_node():
    model = differentiate("""g (float[2,3,4] x, float[4,5] w, float[3,1] c, int64[6] ids) => (float[] y)
        <int64[1] one = {1}, int64[1] three = {3}, int64[2] flat = {-1, 5}> {
        a = MatMul(x, w)  b = Div(a, c)  d = Slice(b, one, three, one)  e = Concat<axis = 1>(d, b)
        f = Reshape(e, flat)  h = Gather(f, ids)  m = ReduceMean(h, one)
        p = ReduceProd(h)  y = Max(m, p) }""")
    assert not {"Shape", "Size"} & {node.op_type for node in model.graph.node}


def test_a_broadcast_size_absorbs_its_operands():
    text = "g (float[N] x, float[M] c) => (float[] y) { a = Add(x, c)  b = Add(a, c)  y = Add(b, a) }"
    assert [node.op_type for node in differentiate(text, "x").graph.node].count("ReduceSum") == 1


def test_a_chain_far_deeper_than_the_recursion_limit_is_differentiated():
    length = 3 * sys.getrecursionlimit() + 1
    nodes = [helper.make_node("Neg", [f"v{i}"], [f"v{i + 1}"]) for i in range(length)]
    ends = ([helper.make_tensor_value_info(f"v{i}", onnx.TensorProto.DOUBLE, None)] for i in (0, length))
    model = helper.make_model(
        helper.make_graph(nodes, "g", *ends), opset_imports=[helper.make_opsetid("", 18)]
    )
    assert len(differentiate(model).graph.node) == 2 * length


@pytest.mark.parametrize(
    ("body", "left", "right"),
    [
        *[
            ("y = MatMul(a, b)", *pair)
            for pair in [([3], [3]), ([2, 3], [3]), ([3], [2, 3, 4]), ([2, 1, 4, 3], [5, 3, 2])]
        ],
        ("y = Mul(a, b)", [2, 1, 3], [4, 1]),
        ("i = Constant<value_ints = [1, 1, -1]>() t = Gather<axis = -2>(a, i) y = Mul(t, b)", [2, 4, 3], []),
        ("i = Constant<value_ints = [-1]>() t = ReduceMean<keepdims = 0>(a, i) y = Mul(t, b)", [2, 3], [1]),
        ("t = Softmax(a) y = Concat<axis = -1>(t, b)", [2, 3], [2, 1]),
    ],
)
def test_inputs_of_unknown_rank_are_differentiated(body, left, right):
    draw = np.random.default_rng(0)
    inputs = {"a": np.array(draw.normal(size=left)), "b": np.array(draw.normal(size=right))}
    assert gradcheck(f"g (double[] a, double[] b) => (double[] y) {{ {body} }}", inputs)


def test_sizes_that_differ_between_the_elements_of_a_sequence_are_not_taken_for_equal():
    model = differentiate("""g (seq(double[N]) s) => (double[] y) <int64 zero = {0}, int64 one = {1}> {
        a = SequenceAt(s, zero)  b = SequenceAt(s, one)  y = Add(a, b) }""")
    with open_backend("precise") as engine:
        found = engine.run(model, {"s": [np.ones(1), np.ones(3)], "y_grad": np.array([1.0, 2.0, 4.0])})
    assert [part.tolist() for part in found["s_grad"]] == [[7], [1, 2, 4]]
