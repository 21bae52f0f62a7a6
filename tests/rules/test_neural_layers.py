"""What the case files cannot say about normalisations, losses, Dropout, recurrences and attention."""

import numpy as np
import onnx
import onnxruntime
import pytest

from gradcheck import differentiate, gradcheck
from gradcheck.errors import InputError


def model(text, opset=18):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}]> {text}')


def run(forward, wrt=None, **feeds):
    graph = differentiate(forward, wrt)
    session = onnxruntime.InferenceSession(graph.SerializeToString())
    return dict(zip((y.name for y in graph.graph.output), session.run(None, feeds), strict=True))


def draw(*shape):
    return np.random.default_rng(shape).uniform(-1, 1, shape).astype(np.float32)


def test_a_confident_prediction_keeps_its_tiny_gradient():
    forward = model("g (float[1,3] x, int64[1] t) => (float y) { y = SoftmaxCrossEntropyLoss(x, t) }")
    found = run(forward, x=np.float32([[30, 0, 0]]), t=np.int64([0]), y_grad=np.ones((), np.float32))
    np.testing.assert_allclose(found["x_grad"], np.exp(-30) * np.array([[-2, 1, 1]]), rtol=1e-5)


@pytest.mark.parametrize("loss", ["NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"])
def test_a_mean_over_only_ignored_samples_does_not_poison_the_gradients(loss):
    forward = model(
        f"g (float[2,3] x, int64[2] t, float[3] w) => (float y) {{ y = {loss}<ignore_index = -1>(x, t, w) }}"
    )
    found = run(forward, x=draw(2, 3), t=np.int64([-1, -1]), w=draw(3), y_grad=np.ones((), np.float32))
    np.testing.assert_array_equal(found["x_grad"], np.zeros((2, 3)))
    np.testing.assert_array_equal(found["w_grad"], np.zeros(3))


def test_dropout_uses_the_mask_of_the_same_run():
    forward = model(
        "g (float[200] x) => (float[200] y) <float r = {0.75}, bool on = {1}> { y = Dropout(x, r, on) }"
    )
    ones = np.ones(200, np.float32)
    found = run(forward, x=ones, y_grad=ones)
    assert set(found["y"]) == {0, 4}
    np.testing.assert_array_equal(found["x_grad"], found["y"])


def test_statistics_of_more_elements_than_float16_can_count():
    forward = model(
        "g (float16[1,70000] x, float16[1] s) => (float16[1,70000] y) { y = LayerNormalization(x, s) }"
    )
    x = draw(1, 70000).astype(np.float16)
    found = run(forward, "x", x=x, s=np.float16([1]), y_grad=x + np.float16(1))
    # Neither a shift nor a stretch of the input changes the output, and the cotangent is just those two.
    assert np.abs(found["x_grad"]).max() < 2e-3


def test_the_old_mean_variance_normalization_has_the_epsilon_of_its_body():
    forward = model("g (float[4] x) => (float[4] y) { y = MeanVarianceNormalization<axes = [0]>(x) }")
    assert gradcheck(forward, {"x": draw(4) * np.float32(1e-8)}, backend="precise")


@pytest.mark.parametrize("order", [1, 2])
def test_a_vector_of_zeros_gets_no_gradient_from_its_norm(order):
    forward = model(f"g (float[3] x) => (float[3] y) {{ y = LpNormalization<p = {order}>(x) }}")
    found = run(forward, x=np.zeros(3, np.float32), y_grad=draw(3))
    np.testing.assert_array_equal(found["x_grad"], np.zeros(3))
    first = differentiate(forward, suffix="_first")
    found = run(first, "x", x=np.zeros(3, np.float32), y_first=draw(3), y_grad=draw(3), x_first_grad=draw(3))
    np.testing.assert_array_equal(found["x_grad"], np.zeros(3))


@pytest.mark.parametrize(
    ("inputs", "node"),
    [
        ("float[#,2,3] x, float[1,8,3] w, float[1,8,2] r", "y = LSTM<hidden_size = 2>(x, w, r)"),
        (
            "float[1,#,4] x",
            'y, s = LinearAttention<q_num_heads = 2, kv_num_heads = 2, update_rule = "linear">(x, x, x)',
        ),
        ("float[1,2,#] x, float[2,1,#] w", "y, s = CausalConvWithState(x, w)"),
        ("float[4,2] x, float[#,2,3] w, int64[4,2] i", "y = GroupedMatMul(x, w, i)"),
    ],
)
def test_the_graph_does_not_grow_with_the_tensors(inputs, node):
    def operators(size):
        forward = model(f"g ({inputs.replace('#', str(size))}) => (float[] y) {{ {node} }}", 29)
        return [n.op_type for n in differentiate(forward).graph.node if n.op_type != "Constant"]

    assert operators(5000) == operators(10000)


@pytest.mark.parametrize(
    ("shape", "others", "node"),
    [
        (
            (3, 2, 2),
            "float[2] s, float[2] b",
            "z, m, v = BatchNormalization<training_mode = 1>(u, s, b, b, s)",
        ),
        ((2, 4, 3), "float[4] s, float[4] b", "z = GroupNormalization<num_groups = 2>(u, s, b)"),
        ((2, 2, 3), "float[3] s", "z = RMSNormalization<axis = 1>(u, s)"),
        ((2, 3), "", "z = LpNormalization(u)"),
        ((2, 3), "", "z = MeanVarianceNormalization<axes: ints = []>(u)"),
        ((1, 4, 2), "", "z = LRN<size = 2, alpha = 1.0>(u)"),
        ((2, 3), "", "t = Constant<value_ints = [2, 0]>()  z = SoftmaxCrossEntropyLoss(u, t)"),
        ((3, 2, 1), "float[1,3,1] w, float[1,3,1] r", "z = GRU<hidden_size = 1>(u, w, r)"),
        ((1, 2, 3, 2), "", "z = Attention<is_causal = 1>(u, u, u)"),
        ((1, 3, 4), "", "z = Attention<q_num_heads = 2, kv_num_heads = 2>(u, u, u)"),
        ((3, 3), "float[1,2,3,2] q", "z = Attention(q, q, q, u)"),
        ((1, 2, 3, 2), "float[1,3,1] c, float[1,3,1] s", "z = RotaryEmbedding(u, c, s)"),
        ((1, 3, 4), "float[1,3,1] c, float[1,3,1] s", "z = RotaryEmbedding<num_heads = 2>(u, c, s)"),
        (
            (1, 3, 2),
            "",
            'z, s = LinearAttention<q_num_heads = 1, kv_num_heads = 1, update_rule = "linear">(u, u, u)',
        ),
        ((1, 2, 3), "float[2,1,2] w", "z, s = CausalConvWithState(u, w)"),
    ],
)
def test_an_input_of_unknown_rank(shape, others, node):
    inputs = ", ".join(filter(None, ["float[N] x, int64[R] shape", others]))
    forward = model(
        f"g ({inputs}) => (float[?,?] y) {{ u = Reshape(x, shape)  {node}  y = Flatten<axis = 0>(z) }}", 29
    )
    assert gradcheck(forward, {"x": draw(*shape).ravel(), "shape": np.int64(shape)}, backend="precise")


RECURRENT = "float[2,1,1] x, float[1,3,1] w, float[1,3,1] r"


@pytest.mark.parametrize(
    ("inputs", "node", "cause"),
    [
        ("float[2,3] x", "y = LpNormalization<p = 3>(x)", "p is 3"),
        ("float[2,3] x, int64[2] t", 'y = NegativeLogLikelihoodLoss<reduction = "max">(x, t)', "'max'"),
        (RECURRENT, 'y = GRU<activations = ["Sigmoid", "Gelu"]>(x, w, r)', "'Gelu'"),
        (RECURRENT, 'y = GRU<activations = ["Sigmoid"]>(x, w, r)', "needs 2 activations"),
        (RECURRENT, 'y = GRU<direction = "sideways">(x, w, r)', "direction"),
        ("float[1,1,2,2] x", 'y, "", "", s = Attention<qk_matmul_output_mode = 4>(x, x, x)', "mode is 4"),
        ("float[1,2,2] x, float[1,2,1] c", "y = RotaryEmbedding(x, c, c)", "num_heads"),
        ("float[1,2,2] x", "y, s = LinearAttention<q_num_heads = 1, kv_num_heads = 1>(x, x, x)", "decay"),
        ("float[1,1,2] x", 'y, s = CausalConvWithState<activation = "relu">(x, x)', "relu"),
    ],
)
def test_an_undefined_setting_is_refused_by_name(inputs, node, cause):
    with pytest.raises(InputError, match=cause):
        differentiate(model(f"g ({inputs}) => (float[] y) {{ {node} }}", 29))
