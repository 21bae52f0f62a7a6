"""Tangent graphs, Jacobians, Hessians and losses."""

import numpy as np
import onnx
import onnxruntime
import pytest

from gradcheck import InputError, differentiate, hessian, jacobian, jvp
from gradcheck.oracle import Evaluator
from gradcheck.protos import all_nodes, output_names, required_inputs

TWO = """g (double[N,3] x, double[3,K] w) => (double[N,K] y, double s) {
    h = MatMul(x, w)
    y = Sin(h)
    s = ReduceSumSquare<keepdims = 0>(y)
}"""


def session(model):
    onnx.checker.check_model(model, full_check=True)
    assert not any(node.domain for node in all_nodes(model.graph))
    running = onnxruntime.InferenceSession(model.SerializeToString())
    return lambda feeds: dict(zip(output_names(model), running.run(None, feeds), strict=True))


@pytest.mark.parametrize(("n", "k"), [(1, 1), (2, 9), (9, 9), (0, 2)])
def test_one_graph_serves_every_size_by_rows_or_by_columns(n, k):
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(n, 3)), rng.normal(size=(3, k))
    found = session(jacobian(TWO))({"x": x, "w": w})
    assert list(found) == ["y", "s", "y_jacobian_x", "y_jacobian_w", "s_jacobian_x", "s_jacobian_w"]
    slope = np.cos(x @ w)
    np.testing.assert_allclose(
        found["y_jacobian_x"], np.einsum("nk,nm,jk->nkmj", slope, np.eye(n), w), atol=1e-12
    )
    np.testing.assert_allclose(found["s_jacobian_w"], x.T @ np.sin(2 * x @ w), atol=1e-12)
    curvature = session(hessian(TWO, of="s"))({"x": x, "w": w})
    expected = np.einsum("nk,ni,nj,kl->ikjl", 2 * np.cos(2 * x @ w), x, x, np.eye(k))
    np.testing.assert_allclose(curvature["s_hessian_w_w"], expected, atol=1e-12)
    assert curvature["s_hessian_x_w"].shape == (n, 3, 3, k)


@pytest.mark.parametrize(("inputs", "outputs"), [(2, 50), (50, 2)])
def test_a_jacobian_takes_as_many_trips_as_its_shorter_side(inputs, outputs):
    model = jacobian(
        f"g (float[{inputs}] x, float[{inputs},{outputs}] w) => (float[{outputs}] y) {{ y = MatMul(x, w) }}",
        "x",
    )
    (loop,) = (node for node in model.graph.node if node.op_type == "Loop")
    assert Evaluator(model).run({}, loop.input[:1])[loop.input[0]] == 2


def test_tangents_are_appended_under_their_names():
    x, w = np.ones((2, 3)), np.full((3, 1), 0.5)
    model = jvp(TWO, wrt="w", of="y")
    assert required_inputs(model) == ["x", "w", "w_tangent"]
    found = session(model)({"x": x, "w": w, "w_tangent": np.ones((3, 1))})
    assert list(found) == ["y", "s", "y_tangent"]
    np.testing.assert_allclose(found["y_tangent"], np.full((2, 1), 3 * np.cos(1.5)))


def test_a_loss_is_summed_and_needs_no_cotangent():
    x, w = np.ones((2, 3)), np.full((3, 1), 0.5)
    found = session(differentiate(TWO, "w", loss="y"))({"x": x, "w": w})
    np.testing.assert_allclose(found["w_grad"], np.full((3, 1), 2 * np.cos(1.5)))
    beside = session(differentiate(TWO, "w", of="s", loss="y"))({"x": x, "w": w, "s_grad": np.array(2.0)})
    np.testing.assert_allclose(beside["w_grad"], found["w_grad"] + 4 * np.sin(3))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: hessian(TWO), "name one of y, s"),
        (lambda: differentiate(TWO, loss="t"), "`loss` names 't'"),
        (lambda: jvp("g (float[2] x) => (float[2] x_tangent) { x_tangent = Neg(x) }"), "another `suffix`"),
        (
            lambda: jacobian("g (float[2] x) => (seq(float[2]) y) { y = SequenceConstruct(x) }"),
            "'y' is not a tensor",
        ),
    ],
)
def test_a_bad_question_is_refused(call, message):
    with pytest.raises(InputError, match=message):
        call()
