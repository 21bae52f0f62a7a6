"""A cut gradient is never silent, and the straight-through estimate passes it."""

import warnings

import numpy as np
import onnxruntime
import pytest

import gradcheck
from gradcheck import CutGradientWarning, InputError, differentiate, jacobian, jvp
from gradcheck.errors import MissingRuleError

X = np.float32([-20, -1.26, 0.04, 3, 12.74, 12.76])
PAIR = "q = QuantizeLinear(x, scale, zero)  y = DequantizeLinear(q, scale, zero)"
IN_A_LOOP = """n = Constant<value = int64 {2}>()
    y = Loop(n, "", x) <body = b (int64 i, bool go, float[6] old) => (bool on, float[6] new) {
        on = Identity(go)  whole = Round(old)  new = Add(whole, whole)
    }>"""


def model(nodes, opset=21):
    return f"""<opset_import: ["" : {opset}]> g (float[6] x) => (float[] y)
        <float scale = {{0.1}}, int8 zero = {{0}}, int64[2] rows = {{2, 3}}> {{ {nodes} }}"""


def run(graph, **feeds):
    assert [entry.domain for entry in graph.opset_import] == [""]
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(graph.SerializeToString(), options).run(None, feeds)


@pytest.mark.parametrize(
    ("nodes", "operator"),
    [
        ("y = Round(x)", "Round"),
        ("r = Floor(x)  y = Add(r, x)", "Floor"),
        (PAIR, "QuantizeLinear"),
        ("q, s, z = DynamicQuantizeLinear(x)  y = DequantizeLinear(q, s, z)", "DynamicQuantizeLinear"),
        ("i = Cast<to = 7>(x)  y = Cast<to = 1>(i)", "Cast"),
        ("p = Greater(x, scale)  y = Cast<to = 1>(p)", "Greater"),
        (IN_A_LOOP, "Round"),
    ],
)
def test_a_cut_is_named(nodes, operator):
    with pytest.warns(CutGradientWarning, match=f"cut at the {operator} ") as caught:
        differentiate(model(nodes))
    assert caught[0].filename == __file__
    with pytest.warns(CutGradientWarning, match=operator):
        result = gradcheck.gradcheck(model(nodes), {"x": X / 7}, raise_exception=False)
    assert f"warning: the gradient is cut at the {operator} " in result.message


@pytest.mark.parametrize(
    "nodes",
    [
        "p = Greater(x, scale)  m = Cast<to = 1>(p)  y = Mul(x, m)",
        "i = ArgMax(x)  y = Gather(x, i)",
        "f = Floor(x)  i = Cast<to = 7>(f)  y = Gather(x, i)",
        "s = Shape(x)  f = Cast<to = 1>(s)  r = Floor(f)  y = Div(x, r)",
        "unused = Round(x)  y = Sin(x)",
    ],
)
def test_masks_indices_and_sizes_are_no_cuts(nodes):
    with warnings.catch_warnings(action="error"):
        assert differentiate(model(nodes))


@pytest.mark.parametrize(
    ("nodes", "slopes"),
    [
        ("a = Round(x)  b = Floor(a)  y = Ceil(b)", 1),
        (PAIR, [0, 1, 1, 1, 1, 0]),
        ("q = QuantizeLinear(x, scale)  y = DequantizeLinear(q, scale)", [0, 0, 1, 1, 1, 1]),
        (
            PAIR.replace(
                "y = DequantizeLinear(q", "r = Reshape(q, rows)  t = Transpose(r)  y = DequantizeLinear(t"
            ),
            [0, 1, 1, 1, 1, 0],
        ),
        ("q, s, z = DynamicQuantizeLinear(x)  y = DequantizeLinear(q, s, z)", 1),
        (IN_A_LOOP, 4),
    ],
)
@pytest.mark.parametrize("opset", [13, 21])
def test_the_estimate_passes_inside_the_range_and_changes_no_output(nodes, slopes, opset):
    with warnings.catch_warnings(action="error"):
        estimate = differentiate(model(nodes, opset), loss="y", straight_through=True)
    y, gradient = run(estimate, x=X)
    np.testing.assert_allclose(gradient, np.broadcast_to(slopes, 6), 1e-6)
    with pytest.warns(CutGradientWarning):
        assert np.array_equal(y, run(differentiate(model(nodes, opset), loss="y"), x=X)[0])


def between_quantisers(nodes, has_residual):
    """`nodes` make `p` of the integers `q`, and may read the floats `x` and the int64 `first`."""
    return f"""<opset_import: ["" : 21, "com.microsoft" : 1, "mine" : 1]> g (float[6] x) => (float[6] y)
        <float scale = {{0.1}}, uint8 zero = {{100}}, int64 first = {{0}}, uint8[2] table = {{3, 4}}> {{
        q = QuantizeLinear(x, scale, zero)  {nodes}  r = DequantizeLinear(p, scale, zero)
        y = {"Add(r, x)" if has_residual else "Identity(r)"}
    }}"""


@pytest.mark.parametrize("has_residual", [False, True])
@pytest.mark.parametrize(
    ("nodes", "operator"),
    [
        ("p = BitwiseAnd(q, zero)", "BitwiseAnd"),
        ("s = SequenceConstruct(q)  p = SequenceAt(s, first)", "SequenceConstruct"),
        ("i = Cast<to = 7>(q)  p = Gather(table, i)", "Gather"),
        ("d = DequantizeLinear(q, scale)  s = Sign(d)  p = QuantizeLinear(s, scale, zero)", "Sign"),
        (
            """p = Loop(first, "", q) <body = b (int64 i, bool go, uint8[6] old) => (bool on, uint8[6] new) {
                on = Identity(go)  new = Identity(old) }>""",
            "Loop",
        ),
    ],
)
def test_what_the_estimate_cannot_follow_is_named_in_place_of_the_quantiser(nodes, operator, has_residual):
    with pytest.warns(CutGradientWarning, match=f"cut at the {operator} that computes '.', so") as caught:
        differentiate(between_quantisers(nodes, has_residual), straight_through=True)
    assert "straight" not in str(caught[0].message)


@pytest.mark.parametrize("has_residual", [False, True])
@pytest.mark.parametrize(
    ("nodes", "reason"),
    [
        ("p = mine.Shuffle(q)", "mine.Shuffle"),
        (
            "p = com.microsoft.QLinearSigmoid<gain = 2>(q, scale, zero, scale, zero)",
            "QLinearSigmoid .*'gain'",
        ),
    ],
)
def test_the_estimate_refuses_integers_in_an_operator_without_a_rule(nodes, reason, has_residual):
    with pytest.raises(MissingRuleError, match=reason):
        differentiate(between_quantisers(nodes, has_residual), straight_through=True)


def test_an_operator_without_a_rule_may_read_integers_beside_the_gradients_way():
    text = between_quantisers("aside = mine.Shuffle(q)  p = Identity(q)", False)
    with warnings.catch_warnings(action="error"):
        estimate = differentiate(text, straight_through=True)
    assert [node.op_type for node in estimate.graph.node if node.domain] == ["Shuffle"]


def test_the_other_derivatives_take_the_estimate_too():
    inside = np.float32([0, 1, 1, 1, 1, 0])
    np.testing.assert_allclose(
        run(jacobian(model(PAIR), straight_through=True), x=X)[1], np.diag(inside), 1e-6
    )
    np.testing.assert_allclose(
        run(jvp(model(PAIR), straight_through=True), x=X, x_tangent=X)[1], inside * X, 1e-6
    )


@pytest.mark.parametrize("axis", [0, -1])
def test_scales_for_each_slice_agree_with_pytorchs_fake_quantisation(axis):
    torch = pytest.importorskip("torch")
    x, scale = torch.randn(4, 4, generator=torch.manual_seed(0)) * 3, torch.tensor([0.01, 0.02, 0.05, 0.1])
    zero, tensors = torch.tensor([0.0, 10, -20, 100]), [x.requires_grad_(), scale.requires_grad_()]
    y = torch._fake_quantize_learnable_per_channel_affine(x, scale, zero, axis % 2, -128, 127, 1.0)
    text = f"""g (float[4,4] x, float[4] s) => (float[4,4] y) <int8[4] z = {{0, 10, -20, 100}}> {{
        q = QuantizeLinear<axis = {axis}>(x, s, z)  y = DequantizeLinear<axis = {axis}>(q, s, z) }}"""
    ours = run(
        differentiate(text, loss="y", straight_through=True), x=x.detach().numpy(), s=scale.detach().numpy()
    )
    for mine, theirs in zip(ours[1:], torch.autograd.grad(y.sum(), tensors), strict=True):
        np.testing.assert_allclose(mine, theirs, 1e-4, 1e-4)


def test_a_rule_that_would_never_run_is_refused():
    with pytest.raises(InputError, match=r"QuantizeLinear would never run.*straight_through"):
        gradcheck.rule("QuantizeLinear")(lambda b, op: op.cotangent)
