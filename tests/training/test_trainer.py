"""Running, saving and resuming."""

import math
from pathlib import Path

import numpy as np
import onnx
import pytest

from gradcheck import InputError, Trainer, training_model

SCALE = "g (float[2] x) => (float[2] y) { y = Mul(x, w) }"


@pytest.mark.parametrize("name", ["sgd", "momentum", "adagrad", "adam"])
def test_a_saved_run_resumes_bit_for_bit(normalized, batch, tmp_path, name):
    trainer = Trainer(training_model(normalized(), optimizer=name, learning_rate=0.1, batch_statistics=True))
    for seed in range(3):
        trainer.step(batch(seed=seed))
    trainer.save(tmp_path / "saved.onnx")
    resumed = Trainer(tmp_path / "saved.onnx")
    assert resumed.steps == 3
    for seed in range(3, 6):
        assert resumed.step(batch(seed=seed)) == trainer.step(batch(seed=seed))
    assert resumed.checkpoint() == trainer.checkpoint()


def test_a_checkpoint_of_the_first_release_still_resumes():
    """The file is the text form of a checkpoint of y = x w, after one step of Momentum from w = [1, 2]."""
    model = onnx.load(Path(__file__).with_name("checkpoint.textproto"))
    trainer = Trainer(model)
    assert trainer.steps == 1
    assert trainer.step({"x": [1, 1], "target": [0, 0]}) == pytest.approx((0.5**2 + 1**2) / 2)
    np.testing.assert_allclose(
        trainer.state()["w"], [0.5 - 0.5 * (0.9 + 0.5), 1 - 0.5 * (1.8 + 1)], rtol=1e-6
    )


def test_the_export_is_the_plain_model_with_new_weights(build, batch, weights_of, tmp_path):
    model = training_model(build())
    before = model.SerializeToString()
    trainer = Trainer(model)
    trainer.step(batch())
    exported = trainer.export(tmp_path / "out.onnx")
    onnx.checker.check_model(tmp_path / "out.onnx", full_check=True)
    assert model.SerializeToString() == before
    assert not exported.training_info and [opset.domain for opset in exported.opset_import] == [""]
    assert exported.graph.node == model.graph.node
    assert all((value == trainer.state()[name]).all() for name, value in weights_of(exported).items())


def test_the_learning_rate_may_be_fed(build, batch):
    fed = Trainer(training_model(build(), learning_rate=1))
    stored = Trainer(training_model(build(), learning_rate=0.125))
    fed.step(batch() | {"learning_rate": 0.125})
    stored.step(batch())
    np.testing.assert_allclose(fed.state()["w1"], stored.state()["w1"], rtol=1e-6)


def test_initialization_runs_once_and_not_again_on_resuming(build, stage):
    model = stage(
        build(SCALE, {"w": np.float32([9, 9])}),
        """a () => (float[2] new, float total) <float gain = {0}> {
            new = Mul(y, gain) total = ReduceSum<keepdims = 0>(y) }""",
        {"w": "new"},
        """i () => (float[2] w0, float g0) {
            w0 = Constant<value = float[2] {1, 2}>() g0 = Constant<value = float {3}>() }""",
        {"w": "w0", "gain": "g0"},
    )
    trainer = Trainer(model)
    assert trainer.step({"x": [1, 1]}) == 3
    resumed = Trainer(trainer.checkpoint())
    assert resumed.step({"x": [1, 1]}) == 9
    assert resumed.state()["w"].tolist() == [9, 18]


def test_bindings_are_simultaneous_and_may_read_the_inference_graph(build, stage):
    algorithm = "a () => (float[2] old) <float[2] last = {0, 0}> { old = Identity(w) }"
    trainer = Trainer(stage(build(SCALE, {"w": np.float32([1, 2])}), algorithm, {"w": "y", "last": "old"}))
    assert math.isnan(trainer.step({"x": [2, 2]}))
    trainer.step({"x": [2, 2]})
    assert {name: value.tolist() for name, value in trainer.state().items()} == {"w": [4, 8], "last": [2, 4]}


@pytest.mark.parametrize(
    ("updates", "starts", "words"),
    [
        ({"x": "new"}, None, "assigns to 'x', which is no initializer"),
        ({"w": "inner"}, None, "reads 'inner', which is no graph output"),
        ({"w": "new"}, {"w": "w0"}, "initialization_binding reads 'w0'"),
        ({"w": "sum"}, None, r"'w' is float32\[2\], but .* float32\[1\]"),
    ],
)
def test_bad_bindings_are_named(build, stage, updates, starts, words):
    algorithm = "a () => (float[2] new, float[1] sum) { inner = Neg(y) new = Neg(inner) sum = ReduceSum(y) }"
    with pytest.raises(InputError, match=words):
        Trainer(stage(build(SCALE, {"w": (2,)}), algorithm, updates, starts=starts)).step({"x": [1, 1]})


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"target": None}, "no value for 'target'. A step takes: x, target"),
        ({"labels": [0]}, "no input 'labels'"),
        ({"w1": np.zeros((4, 5))}, "training updates it"),
        ({"x": np.zeros((7, 5))}, r"shape \[7, 5\], but the model takes \[N, 4\]"),
        ({"x": np.zeros((6, 4))}, "N is 6 in 'x' but 7 in 'target'"),
        ({"x": np.full((7, 4), np.nan)}, r"x\[0, 0\] is NaN"),
        ({"x": np.full((7, 4), 1e300)}, "1e.300, which does not fit"),
        ({"x": "text"}, "holds text, but the model takes float32"),
        ({"x": [[1], [1, 2]]}, "not an array"),
        ({"target": np.eye(3)[[0] * 7]}, "one class index for each sample"),
        ({"target": np.full(7, 0.5)}, "0.5, which does not fit"),
        ({"target": np.full(7, 3)}, "label 3, but the classes run from 0 to 2"),
        ({"target": np.full(7, -1)}, "label -1"),
        ({"x": np.zeros((0, 4)), "target": []}, "empty"),
    ],
)
def test_a_bad_batch_is_named_and_changes_nothing(build, batch, change, words):
    trainer = Trainer(training_model(build()))
    before = trainer.checkpoint()
    with pytest.raises(InputError, match=words):
        trainer.step({name: value for name, value in (batch() | change).items() if value is not None})
    assert trainer.checkpoint() == before


def test_labels_may_stand_in_a_column_and_single_targets_in_a_vector(build, batch):
    trainer, feeds = Trainer(training_model(build())), batch()
    assert trainer.evaluate(feeds | {"target": feeds["target"][:, None]}) == trainer.evaluate(feeds)
    line = build("g (float[N,4] x) => (float[N,1] y) { y = MatMul(x, w) }", {"w": np.ones((4, 1), "f")})
    expected = np.mean((feeds["x"].sum(1) - feeds["target"]) ** 2)
    assert Trainer(training_model(line, loss="mse")).evaluate(feeds) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("name", ["saved.onnx", "saved.textproto", "saved.json"])
def test_a_checkpoint_gives_way_only_to_one_that_is_as_far_along(build, batch, tmp_path, name):
    ahead, behind, path = Trainer(training_model(build())), Trainer(training_model(build())), tmp_path / name
    ahead.step(batch())
    ahead.save(path)
    for write in behind.save, ahead.export:
        with pytest.raises(InputError, match="a checkpoint after step 1"):
            write(path)
    resumed = Trainer(path)
    resumed.step(batch())
    resumed.save(path)
    resumed.save(path)
    assert Trainer(path).steps == 2


def test_a_plain_model_and_a_text_checkpoint_are_refused(build, tmp_path):
    with pytest.raises(InputError, match="no training_info"):
        Trainer(build())
    with pytest.raises(InputError, match="text cannot hold training_info"):
        Trainer(training_model(build())).save(tmp_path / "saved.onnxtxt")
