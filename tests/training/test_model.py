"""What `training_model` builds."""

import numpy as np
import onnx
import pytest

from gradcheck import InputError, Trainer, lower, training_model
from gradcheck.backends import open_backend

TRAINING_MODE = "n, m, v = BatchNormalization<training_mode = 1, momentum = 0.75>"


def updated(model):
    return {binding.key for binding in model.training_info[0].update_binding} & {
        t.name for t in model.graph.initializer
    }


def predict(model, x):
    return open_backend("onnxruntime").run(model, {"x": x})["y"]


def cross_entropy(logits, labels):
    """With the classes on the last axis."""
    logs = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
    return -np.take_along_axis(logs, labels[..., None], -1).mean()


@pytest.mark.parametrize(
    ("name", "op_type", "count"),
    [("sgd", "Sub", 0), ("momentum", "Momentum", 0), ("adagrad", "Adagrad", 0), ("adam", "Adam", 1)],
)
def test_the_training_graph_is_valid_onnx(build, name, op_type, count):
    source = build()
    model = training_model(source, optimizer=name)
    assert source == build()
    assert model.graph == source.graph
    (info,) = model.training_info
    assert {"Gradient", op_type} <= {node.op_type for node in info.algorithm.node}
    assert [value.name for value in info.algorithm.input] == ["target"]
    assert Trainer(model).state()["step_count"] == count
    model.graph.MergeFrom(info.algorithm)
    onnx.checker.check_model(model, full_check=True)


@pytest.mark.parametrize("backend", ["onnxruntime", "reference"])
def test_one_step_of_sgd_is_the_gradient_worked_by_hand(build, weights_of, backend):
    model = build("g (float[N,4] x) => (float[N,3] y) { y = MatMul(x, w) }", {"w": (4, 3)})
    x, target = np.arange(8.0).reshape(2, 4), np.ones((2, 3))
    w = weights_of(model)["w"]
    trainer = Trainer(training_model(model, loss="mse", optimizer="sgd", learning_rate=0.5), backend)
    assert trainer.step({"x": x, "target": target}) == pytest.approx(np.mean((x @ w - target) ** 2))
    np.testing.assert_allclose(trainer.state()["w"], w - 0.5 * x.T @ (x @ w - target) * 2 / 6, rtol=1e-5)


@pytest.mark.parametrize(
    ("opset", "shape", "tail", "options", "labels"),
    [
        (18, "N,3", "y = Identity(z)", {}, [2, 0]),
        (18, "N,3", "p = Softmax(z) y = Identity(p)", {}, [2, 0]),
        (18, "N,3", "y = LogSoftmax(z)", {}, [2, 0]),
        (9, "N,3", "y = Softmax(z)", {}, [2, 0]),
        (9, "N,3,1,1", "y = Softmax(z)", {}, [2, 0]),
        (18, "N,3,1,1", "p = Softmax<axis = 1>(z) y = Flatten(p)", {}, [2, 0]),
        (18, "N,2,3", "y = Softmax(z)", {}, [[2, 0], [1, 1]]),
        (18, "N,2,3", "y = Identity(z)", {"class_axis": -1}, [[2, 0], [1, 1]]),
    ],
)
def test_cross_entropy_is_taken_on_the_logits(build, opset, shape, tail, options, labels):
    model = build(
        f"g (float[{shape}] x) => (float[] y) {{ z = Mul(x, w) {tail} }}", {"w": np.float32([60])}, opset
    )
    x = np.random.default_rng(0).uniform(-1, 1, [2, *map(int, shape.split(",")[1:])])
    loss = Trainer(training_model(model, **options)).step({"x": x, "target": labels})
    assert loss == pytest.approx(cross_entropy(60 * x.squeeze(), np.array(labels)), rel=1e-5)


def test_an_output_may_be_the_loss_and_is_summed(build):
    model = build("g (float[2] x) => (float[2] cost) { cost = Mul(x, w) }", {"w": np.float32([3, 4])})
    trainer = Trainer(training_model(model, loss="cost", optimizer="sgd", learning_rate=1))
    assert trainer.step({"x": [1, 2]}) == 11
    assert trainer.state()["w"].tolist() == [2, 2]


@pytest.mark.parametrize(
    ("options", "trained"),
    [
        ({"train": ["w2", "b1"]}, {"w2", "b1"}),
        ({"train": "w*"}, {"w1", "w2"}),
        ({"freeze": ["*1"]}, {"w2", "b2"}),
    ],
)
def test_frozen_weights_stay_as_they_are(build, batch, weights_of, options, trained):
    trainer = Trainer(training_model(build(), **options))
    trainer.step(batch())
    before, after = weights_of(build()), weights_of(trainer.export())
    assert {name for name in before if (before[name] != after[name]).any()} == trained


def test_scalars_settings_and_unused_initializers_are_not_trained(build):
    text = "g (float[N,2] x) => (float[] y) { a = Mul(x, w) b = Mul(a, half) y = Resize(b, , scales) }"
    weights = {"w": (1,), "half": np.float32(0.5), "scales": np.float32([1, 2]), "unused": (3,)}
    assert updated(training_model(build(text, weights), loss="mse")) == {"w"}
    assert updated(training_model(build(text, weights), loss="mse", train=["half"])) == {"half"}


def test_weights_of_two_dtypes_train_together(build):
    text = "g (float[2] x) => (double[2] y) { a = Mul(x, u) b = Cast<to = 11>(a) y = Mul(b, v) }"
    for name in ("sgd", "adam"):
        trainer = Trainer(
            training_model(build(text, {"u": np.float32([1, 1]), "v": np.ones(2)}), loss="y", optimizer=name)
        )
        trainer.step({"x": [1, 1]})
        np.testing.assert_allclose([trainer.state()[key] for key in "uv"], 0.999, rtol=1e-6)


def test_inference_mode_statistics_stay_fixed(normalized):
    assert updated(training_model(normalized())) == {"w1", "b1", "w2", "b2", "scale", "shift"}


@pytest.mark.parametrize(
    ("call", "opset", "options"),
    [
        (TRAINING_MODE, 18, {}),
        ("n, m, v, sm, sv = BatchNormalization<momentum = 0.75>", 12, {}),
        ("n = BatchNormalization<momentum = 0.75>", 18, {"batch_statistics": True}),
        ("n = BatchNormalization<momentum = 0.75>", 11, {"batch_statistics": True}),
    ],
)
def test_running_statistics_follow_the_batches_and_serve_the_export(
    normalized, batch, weights_of, call, opset, options
):
    source, feeds = normalized(call, opset), batch()
    start, trainer = weights_of(source), Trainer(training_model(source, **options))
    trainer.step(feeds)
    h = feeds["x"] @ start["w1"] + start["b1"]
    now = trainer.state()
    np.testing.assert_allclose(now["mean"], 0.75 * start["mean"] + 0.25 * h.mean(0), rtol=1e-5)
    np.testing.assert_allclose(now["var"], 0.75 * start["var"] + 0.25 * h.var(0), rtol=1e-5)
    n = (feeds["x"] @ now["w1"] + now["b1"] - now["mean"]) / np.sqrt(now["var"] + 1e-5)
    expected = (n * now["scale"] + now["shift"]) @ now["w2"] + now["b2"]
    np.testing.assert_allclose(predict(trainer.export(), feeds["x"]), expected, atol=1e-5)


def test_a_statistic_that_the_exporter_merged_with_a_weight_is_not_trained(build, batch, weights_of):
    text = """g (float[N,4] x) => (float[N,4] y) {
        var = Identity(ones) y = BatchNormalization(x, ones, zeros, zeros, var) }"""
    trainer = Trainer(training_model(build(text, {"ones": np.ones(4, "f"), "zeros": np.zeros(4, "f")})))
    trainer.step(batch())
    model = trainer.export()
    scale, shift, mean, var = (weights_of(model)[name] for name in model.graph.node[-1].input[1:])
    assert (scale != 1).all() and (shift != 0).all() and (mean == 0).all() and (var == 1).all()


def test_dropout_drops_in_training_and_not_in_the_export(build, batch, weights_of):
    text = "g (float[N,4] x) => (float[N,3] y) { h = MatMul(x, w) y = Dropout(h, ratio, on) }"
    source = build(text, {"w": (4, 3), "ratio": np.float32(0.5), "on": np.True_})
    for model in (model := training_model(source, learning_rate=0), lower(model)):  # noqa: B020
        trainer, feeds = Trainer(model), batch(50)
        assert trainer.step(feeds) != trainer.step(feeds)
        expected = feeds["x"] @ weights_of(source)["w"]
        np.testing.assert_allclose(predict(trainer.export(), feeds["x"]), expected, atol=1e-6)


def test_the_models_own_names_do_not_clash_with_the_algorithms(build, batch):
    text = "g (float[N,4] x) => (float[N,3] loss) { w_grad = MatMul(x, w) loss = Add(w_grad, step_count) }"
    trainer = Trainer(training_model(build(text, {"w": (4, 3), "step_count": (3,)}), learning_rate=0.1))
    first, second = trainer.step(batch()), trainer.step(batch())
    assert 0 < second < first < 5


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"loss": "hinge"}, "unknown loss 'hinge'.*outputs are: y"),
        ({"optimizer": "lion"}, "unknown optimizer"),
        ({"learning_rate": float("nan")}, "learning rate"),
        ({"learning_rate": -1}, "learning rate"),
        ({"train": ["w11"]}, "Did you mean 'w1'"),
        ({"train": []}, "nothing to train"),
        ({"train": ["mean"]}, "running statistic"),
        ({"optimizer_options": {"gamma": 1}}, "no option 'gamma'"),
        ({"optimizer_options": {"beta": 1}}, "below 1"),
        ({"class_axis": 0}, "samples on axis 0"),
        ({"output": "h"}, "float output, not 'h'"),
    ],
)
def test_bad_arguments_are_named(normalized, options, words):
    with pytest.raises(InputError, match=words):
        training_model(normalized(TRAINING_MODE), **options)


def test_models_that_cannot_be_trained_are_refused(build):
    half = build("g (float16[2,2] x) => (float16[2,2] y) { y = Mul(x, w) }", {"w": np.ones(2, np.float16)})
    clash = build("g (float[2,2] target) => (float[2,2] y) { y = Mul(target, w) }", {"w": (2,)})
    single = build("g (float[2,1] x) => (float[2,1] y) { y = Mul(x, w) }", {"w": (1,)})
    for model, words in (
        (half, "float32 and float64"),
        (clash, "already uses that name"),
        (single, "single class"),
        (training_model(build()), "already has training_info"),
        ("g (float[2,2] x) => (float[2,2] y) { y = Relu(x) }", "depends on no weight"),
    ):
        with pytest.raises(InputError, match=words):
            training_model(model)
