"""Training trains what the user means."""

import warnings
from copy import deepcopy

import numpy as np
import onnx
import onnxruntime
import pytest

from gradcheck import CutGradientWarning, GuessedWeightsWarning, InputError, Trainer, training_model

ROUNDED = (
    "g (float[N,4] x) => (float[N,3] y) { s = Mul(w, ten) r = Round(s) q = Div(r, ten) y = MatMul(x, q) }"
)


def size(model, **settings):
    return sum(np.prod(shape) for shape in Trainer(training_model(model, **settings)).weights.values())


@pytest.mark.parametrize("dynamo", [False, True])
def test_an_export_trains_pytorchs_parameters_and_no_table(dynamo, language_model, exported):
    import torch

    module, ids = language_model
    path, layer = (
        exported(module, ids, dynamo),
        sum(parameter.numel() for parameter in module.layers[1].parameters()),
    )
    assert size(path, class_axis=-1) == sum(parameter.numel() for parameter in module.parameters())
    assert (
        size(path, class_axis=-1, train=["layers.1.*"])
        == size(path, class_axis=-1, train="layers.1")
        == layer
    )
    assert size(path, class_axis=-1, train="layers.*", freeze="*.qkv.weight") == 2 * (layer - 16 * 48)
    assert size(path, class_axis=-1, train="head.weight") == size(path, class_axis=-1, train="embed.*") == 320

    target = torch.where(ids > 14, -100, ids.roll(1, 1))
    settings = {
        "optimizer": "sgd",
        "learning_rate": 0.5,
        "class_axis": -1,
        "ignore_index": -100,
        "max_norm": 0.3,
    }
    trainer, twin = Trainer(training_model(path, **settings)), deepcopy(module)
    optimizer = torch.optim.SGD(twin.parameters(), 0.5)
    for _ in range(4):
        optimizer.zero_grad()
        (loss := torch.nn.functional.cross_entropy(twin(ids).mT, target)).backward()
        assert torch.nn.utils.clip_grad_norm_(twin.parameters(), 0.3) > 0.3
        optimizer.step()
        assert trainer.step({"x": ids.numpy(), "target": target.numpy()}) == pytest.approx(
            loss.item(), rel=1e-4
        )
    (scores,) = onnxruntime.InferenceSession(trainer.export().SerializeToString()).run(
        None, {"x": ids.numpy()}
    )
    np.testing.assert_allclose(scores, twin(ids).detach(), 1e-3, 1e-3)


def test_a_convolution_with_a_folded_normalisation_keeps_its_path(image_model, exported):
    assert size(exported(*image_model), train="0.0.*") == 8 * 27 + 8


def test_a_table_is_trained_if_it_is_named_in_full(build):
    angles = np.float32(np.arange(12).reshape(3, 4))
    text = "g (float[3,4] x) => (float[3,4] y) { a = Mul(x, c) b = Mul(x, s) y = Sum(a, b, w) }"
    model = build(text, {"c": np.cos(angles), "s": np.sin(angles), "w": (3, 4)})
    assert list(Trainer(training_model(model)).weights) == ["w"]
    assert list(Trainer(training_model(model, train=["*", "c"])).weights) == ["c", "w"]


def test_rounding_warns_and_the_estimate_trains_through_it(build, batch, tmp_path):
    model, feeds = build(ROUNDED, {"w": (4, 3), "ten": np.float32(10)}), batch(30)
    with pytest.warns(CutGradientWarning, match="Round .* zero for 'w'") as caught:
        stuck = Trainer(training_model(model, learning_rate=0.1))
    assert caught[0].filename == __file__ and stuck.step(feeds) == stuck.step(feeds)
    Trainer(training_model(model, learning_rate=0.1, straight_through=True)).save(tmp_path / "saved.onnx")
    resumed = Trainer(tmp_path / "saved.onnx")
    losses = [resumed.step(feeds) for _ in range(20)]
    assert losses[-1] < 0.8 * losses[0] and not resumed.export().metadata_props


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_step_whose_loss_is_not_finite_changes_nothing(ranks, build, batch):
    trainer = Trainer(training_model(build(), loss="mse"), ranks=ranks)
    good = batch() | {"target": np.zeros((7, 3), np.float32)}
    trainer.step(good)
    before = trainer.state()
    with pytest.raises(FloatingPointError, match="the loss is inf"):
        trainer.step(good | {"target": np.full((7, 3), 1e30, np.float32)})
    assert trainer.steps == 1 and all(
        np.array_equal(value, before[name]) for name, value in trainer.state().items()
    )


def test_a_gradient_that_is_not_finite_spoils_no_weight(build):
    model = build("g (float[2] x) => (float[2] y) { p = Mul(x, w) y = Sqrt(p) }", {"w": np.float32([0, 1])})
    trainer = Trainer(training_model(model, loss="y"))
    with pytest.raises(InputError, match="the new 'w' would not be finite"):
        trainer.step({"x": np.ones(2, np.float32)})
    assert trainer.state()["w"].tolist() == [0, 1]


@pytest.mark.parametrize("batch_statistics", [False, True])
def test_evaluate_gives_the_exported_models_loss_and_changes_nothing(batch_statistics, normalized, batch):
    trainer, feeds = Trainer(training_model(normalized(), batch_statistics=batch_statistics)), batch()
    trainer.step(feeds)
    before, loss = trainer.state(), trainer.evaluate(feeds)
    assert all(np.array_equal(value, before[name]) for name, value in trainer.state().items())
    assert loss == pytest.approx(Trainer(training_model(trainer.export())).step(feeds), rel=1e-6)


def test_external_data_inside_training_info_is_loaded(build, batch, tmp_path):
    model = training_model(build())
    expected = Trainer(model).step(batch())
    for tensor in model.training_info[0].algorithm.initializer:
        (tmp_path / tensor.name).write_bytes(tensor.raw_data)
        onnx.external_data_helper.set_external_data(tensor, tensor.name)
        tensor.ClearField("raw_data")
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    assert Trainer(tmp_path / "model.onnx").step(batch()) == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_norm": 0}, "above 0"),
        ({"loss": "mse", "ignore_index": 0}, "only to"),
        ({"ignore_index": 0.5}, "whole"),
    ],
)
def test_bad_settings_are_refused(settings, message, build):
    with pytest.raises(InputError, match=message):
        training_model(build(), **settings)


@pytest.mark.parametrize("opset", [9, 18])
@pytest.mark.filterwarnings("error::gradcheck.GuessedWeightsWarning")
def test_weights_in_constant_nodes_train_as_initializers_do(opset, build, batch):
    plain, held = build(opset=opset), build(opset=opset)
    for tensor in held.graph.initializer:
        held.graph.node.insert(0, onnx.helper.make_node("Constant", [], [tensor.name], value=tensor))
    del held.graph.initializer[:]
    first, second = (Trainer(training_model(model, learning_rate=0.1)) for model in (plain, held))
    assert [first.step(batch()) for _ in range(3)] == [second.step(batch()) for _ in range(3)]
    assert second.weights == first.weights


def test_weights_inside_branches_train_apart_though_they_share_a_name():
    branch = (
        "{0}_branch = {0} () => (float[2] r) {{ w = Constant<value_floats = [{1}, {1}]>() r = Mul(x, w) }}"
    )
    branches = f"{branch.format('then', 1.0)}, {branch.format('else', 2.0)}"
    text = f"g (float[2] x, bool c) => (float[2] y) {{ y = If<{branches}>(c) }}"
    trainer = Trainer(training_model(text, loss="y", optimizer="sgd", learning_rate=0.25))
    losses = [trainer.step({"x": [1, 1], "c": c}) for c in (True, True, False, False)]
    assert losses == [2, 1.5, 4, 3.5]


def test_a_scalar_of_a_plain_file_is_left_with_a_warning_unless_it_belongs_to_a_formula():
    text = """g (float[N,2] x) => (float[N,2] y) <float[2,2] w = {1, 2, 3, 4}, float root = {1.41421356}> {
        t = Constant<value_float = 3.0>() h = MatMul(x, w) s = Div(h, root) e = Erf(s) y = Mul(e, t) }"""
    with warnings.catch_warnings(action="error"):
        assert list(Trainer(training_model(text)).weights) == ["w"]
        assert list(Trainer(training_model(text, train=["*", "t"])).weights) == ["w", "t"]
    stored = text.replace("t = Constant<value_float = 3.0>()", "").replace(
        "<float[", "<float t = {3}, float["
    )
    with pytest.warns(GuessedWeightsWarning, match=r"not trained: 't' \((.|\n)*train=\['\*', 't'\]"):
        assert list(Trainer(training_model(stored)).weights) == ["w"]


def test_a_constant_vector_that_two_layers_read_may_have_been_merged(build):
    text = "g (float[N,4] x) => (float[N,4] y) { h = Gemm(x, w1, b) y = Gemm(h, w2, b) }"
    with pytest.warns(GuessedWeightsWarning, match="trained: 'b' .as one for several layers"):
        training_model(build(text, {"w1": (4, 4), "w2": (4, 4), "b": np.zeros(4, "f")}))
    with warnings.catch_warnings(action="error"):
        training_model(build(text, {"w1": (4, 4), "w2": (4, 4), "b": (4,)}))
