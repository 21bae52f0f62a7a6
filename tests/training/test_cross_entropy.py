"""Cross-entropy is that of the model's own probabilities, over the right axis."""

import numpy as np
import pytest

from gradcheck import InputError, Trainer, training_model

HEADER = '<ir_version: 8, opset_import: ["": 18, "my": 1]>'
CONSTANTS = """float[3] w = {2, 2, 2}, int64[1] last = {-1}, int64 end = {-1}, float half = {0.5},
    float tiny = {1e-7}, float one = {1}, float scale = {0.004}, bool yes = {1}, int64[2] rows = {-1, 3},
    int64[3] tokens = {-1, 3, 3}, float[3] priors = {3, 3, 3}"""
X = np.random.default_rng(0).normal(size=(3, 3, 3)).astype(np.float32)
LABELS = np.array([[0, 1, 2], [1, 0, 0], [2, 2, 1]])


def model(tail, given="N,3", result=None, functions=""):
    signature = f"(float[{given}] x) => (float[{result or given}] y)"
    return f"{HEADER} g {signature} <{CONSTANTS}> {{ z = Mul(x, w) {tail} }} {functions}"


def softmax(z):
    return np.exp(z) / np.exp(z).sum(-1, keepdims=True)


def entropy(probabilities, labels):
    return -np.log(np.take_along_axis(probabilities, labels[..., None], -1)).mean()


def first_loss(text, x, labels, **settings):
    return Trainer(training_model(text, train="w", **settings)).step({"x": x, "target": labels})


BRANCH = "{0}_branch = {0} () => (float[N,3] {0}_y) {{ {0}_y = Softmax(z) }}"


@pytest.mark.parametrize(
    "tail",
    [
        "p = Softmax(z) h = Cast<to = 10>(p) y = Cast<to = 1>(h)",
        "t = Transpose(z) p = Softmax<axis = 0>(t) y = Transpose(p)",
        "p = Softmax(z) y = Log(p)",
        "p = LogSoftmax(z) y = Exp(p)",
        "p = Softmax(z) y = Clip(p, tiny, one)",
        "p = Softmax(z) y = Div(p, half)",
        "p = Softmax(z) y = Add(p, tiny)",
        "p = Softmax(z) y = Dropout(p)",
        "p = Softmax(z) m = Mul(p, priors) s = ReduceSum(m, last) y = Div(m, s)",
        "p = Softmax(z) q = QuantizeLinear(p, scale) y = DequantizeLinear(q, scale)",
        "e = Exp(z) s = ReduceSum(e, last) y = Div(e, s)",
        "s = ReduceLogSumExp(z, last) d = Sub(z, s) y = Exp(d)",
        f"y = If<{BRANCH.format('then')}, {BRANCH.format('else')}>(yes)",
        "y = my.Head(z)",
    ],
)
def test_no_second_softmax_follows_the_first(tail):
    head = (
        '<domain: "my", opset_import: ["": 18]> Head (a) => (b) { b = Softmax(a) }' if "my." in tail else ""
    )
    loss = first_loss(model(tail, functions=head), X[0], LABELS[0])
    assert loss == pytest.approx(entropy(softmax(2 * X[0]), LABELS[0]), rel=1e-5)


def test_moved_logits_survive_a_probability_that_underflows():
    text = model("t = Transpose(z) p = Softmax<axis = 0>(t) y = Transpose(p)")
    assert first_loss(text, np.float32([[100, 0, -100]]), [2]) == pytest.approx(400)


@pytest.mark.parametrize(
    ("tail", "result", "pick"),
    [
        ("p = Softmax(z) y = Transpose<perm = [0, 2, 1]>(p)", "N,3,3", slice(None)),
        ("p = Softmax(z) y = Gather<axis = 1>(p, end)", "N,3", -1),
        ("f = Reshape(z, rows) p = Softmax(f) y = Reshape(p, tokens)", "N,3,3", slice(None)),
    ],
)
def test_the_class_axis_follows_the_softmax(tail, result, pick):
    loss = first_loss(model(tail, "N,3,3", result), X, LABELS[:, pick])
    assert loss == pytest.approx(entropy(softmax(2 * X)[:, pick], LABELS[:, pick]), rel=1e-5)


def test_an_ensemble_is_judged_by_its_mean_probability():
    loss = first_loss(model("p = Softmax(z) q = Softmax(x) y = Mean(p, q)"), X[0], LABELS[0])
    assert loss == pytest.approx(entropy((softmax(2 * X[0]) + softmax(X[0])) / 2, LABELS[0]), rel=1e-5)


def test_a_sigmoid_beside_its_complement_holds_probabilities():
    text = model(
        "s = ReduceSum(z, last) p = Sigmoid(s) q = Sub(one, p) y = Concat<axis = 1>(q, p)", result="N,2"
    )
    expected = entropy(softmax(2 * X[0].sum(1, keepdims=True) * [0, 1]), LABELS[1])
    assert first_loss(text, X[0], LABELS[1]) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("tail", "logits"),
    [
        ("p = Softmax(x) y = Mul(p, z)", softmax(X[0]) * 2 * X[0]),
        ("p = Softmax(z) y = MatMul(p, x)", softmax(2 * X[0]) @ X[0]),
    ],
)
def test_a_gate_or_attention_is_no_final_softmax(tail, logits):
    assert first_loss(model(tail), X[0], LABELS[0]) == pytest.approx(
        entropy(softmax(logits), LABELS[0]), rel=1e-5
    )


def test_an_output_that_need_not_hold_probabilities_is_left_to_the_caller():
    text, p = model("p = Softmax(z) y = Tanh(p)"), np.tanh(softmax(2 * X[0]))
    with pytest.raises(InputError, match="from_logits=False"):
        training_model(text)
    for from_logits, expected in ((False, p / p.sum(1, keepdims=True)), (True, softmax(p))):
        loss = first_loss(text, X[0], LABELS[0], from_logits=from_logits)
        assert loss == pytest.approx(entropy(expected, LABELS[0]), rel=1e-5)


@pytest.mark.parametrize("shape", ["B,T,3", "B,3,3"])
def test_two_axes_that_both_fit_need_the_class_axis(shape):
    text = model("y = Identity(z)", shape)
    with pytest.raises(InputError, match=r"more than one axis.*`class_axis`"):
        training_model(text)
    for axis, scores in ((-1, X), (1, X.swapaxes(1, 2))):
        loss = first_loss(text, X, LABELS, class_axis=axis)
        assert loss == pytest.approx(entropy(softmax(2 * scores), LABELS), rel=1e-5)


def test_a_batch_that_fits_two_axes_is_refused_also_after_a_checkpoint(build):
    source = build("g (float[B,3,T] x) => (float[B,3,T] y) { y = Mul(x, w) }", {"w": np.full((3, 1), 2, "f")})
    trainer = Trainer(Trainer(training_model(source)).checkpoint())
    loss = trainer.evaluate({"x": X[..., :2], "target": LABELS[:, :2]})
    assert loss == pytest.approx(entropy(softmax(2 * X[..., :2].swapaxes(1, 2)), LABELS[:, :2]), rel=1e-5)
    with pytest.raises(InputError, match=r"more than one axis.*`class_axis`"):
        trainer.step({"x": X, "target": LABELS})
    Trainer(training_model(source, class_axis=1)).step({"x": X, "target": LABELS})
