"""`gradcheck train`."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from gradcheck import Trainer, training_model
from gradcheck.cli import main


@pytest.fixture
def train(build, batch, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(build(), "model.onnx")
    x = batch(50)["x"]
    np.savez("data.npz", x=x, target=x[:, :3].argmax(1))

    def invoke(words):
        with pytest.raises(SystemExit) as stop:
            main(["train", "--data", "data.npz", *words.split()])
        return stop.value.code, *capsys.readouterr()

    return invoke


def zeros_with(value):
    x = np.zeros((99, 4))
    x[77, 2] = value
    return x


def contents(name):
    return Path(name).read_bytes()


def test_it_lowers_the_loss_and_writes_the_inference_model(train, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    status, out, err = train("model.onnx -o out.onnx --epochs 5 --learning-rate 0.05")
    losses = [float(line.split()[-1]) for line in out.splitlines() if line.startswith("epoch")]
    assert status == 0 and len(losses) == 5 and losses[-1] < 0.8 * losses[0]
    assert "10/10" in err
    assert not onnx.load("out.onnx").training_info


def test_resuming_from_a_checkpoint_gives_the_same_model(train):
    train("model.onnx -o whole.onnx --epochs 3 --batch-size 8")
    train("model.onnx -o part.onnx --epochs 1 --batch-size 8 --checkpoint saved.onnx")
    assert train("saved.onnx -o rest.onnx --epochs 2 --batch-size 8")[0] == 0
    assert Path("rest.onnx").read_bytes() == Path("whole.onnx").read_bytes() != Path("part.onnx").read_bytes()
    status, _, err = train("saved.onnx -o out.onnx --optimizer sgd")
    assert status == 2 and "--optimizer does not apply" in err


def test_a_repeated_command_finishes_the_run_and_then_has_nothing_to_do(train):
    job = "model.onnx -o out.onnx --batch-size 8 --learning-rate 0.01 --checkpoint saved.onnx --epochs"
    train("model.onnx -o whole.onnx --batch-size 8 --learning-rate 0.01 --epochs 3")
    # A restarted job is another process, with sets in another order.
    first = [sys.executable, "-m", "gradcheck", "train", "--data", "data.npz", *job.split(), "1"]
    subprocess.run(first, check=True, env=os.environ | {"PYTHONHASHSEED": "1"})
    status, out, _ = train(f"{job} 3")
    assert status == 0 and "after epoch 1: 2 more to go.\nepoch 2/3" in out
    assert contents("out.onnx") == contents("whole.onnx")
    saved = contents("saved.onnx")
    for epochs in 3, 1:
        Path("out.onnx").unlink()
        assert "nothing to train" in train(f"{job} {epochs}")[1]
        assert (contents("saved.onnx"), contents("out.onnx")) == (saved, contents("whole.onnx"))


def test_a_restart_with_another_batch_size_counts_the_same_epochs(train):
    train("model.onnx -o out.onnx --checkpoint saved.onnx --epochs 2 --batch-size 5")
    _, out, _ = train("model.onnx -o out.onnx --checkpoint saved.onnx --epochs 3 --batch-size 25")
    assert "epoch 3/3" in out and "after 22 steps" in out


def test_a_checkpoint_as_the_model_gets_that_many_more_epochs(train):
    train("model.onnx -o out.onnx --checkpoint saved.onnx --epochs 2")
    for _ in range(2):
        assert "after 6 steps" in train("saved.onnx -o out.onnx --checkpoint later.onnx --epochs 1")[1]
    assert train("saved.onnx -o out.onnx --checkpoint saved.onnx --epochs 3")[0] == 0
    assert Trainer("saved.onnx").steps == 10


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("relu.onnx -o out.onnx --checkpoint saved.onnx", "its graph"),
        ("out.onnx -o again.onnx --checkpoint saved.onnx", "started from other weights"),
        ("model.onnx -o out.onnx --checkpoint saved.onnx --optimizer sgd", "another loss or optimizer"),
        ("model.onnx -o out.onnx --checkpoint saved.onnx --max-norm 1", "other settings"),
        ("model.onnx -o out.onnx --checkpoint model.onnx", "no checkpoint"),
        ("model.onnx -o out.onnx --checkpoint data.npz", "left as it is"),
        ("model.onnx -o out.onnx --checkpoint out.onnx", "also uses it"),
        ("model.onnx -o saved.onnx", "a checkpoint after step 2"),
    ],
)
def test_a_file_that_is_not_this_runs_checkpoint_is_left_alone(train, words, cause):
    model = onnx.load("model.onnx")
    model.graph.node[1].op_type = "Relu"
    onnx.save(model, "relu.onnx")
    train("model.onnx -o out.onnx --checkpoint saved.onnx --epochs 1")
    before = {name: contents(name) for name in os.listdir()}
    status, out, err = train(words)
    assert (status, out) == (2, "") and cause in err
    assert {name: contents(name) for name in os.listdir()} == before


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_a_resumed_run_takes_a_new_learning_rate_and_keeps_it(train, weights_of, optimizer):
    job = f"model.onnx --optimizer {optimizer} -o out.onnx --batch-size 50 --checkpoint saved.onnx"
    train(f"{job} --epochs 1")
    by_hand = Trainer("saved.onnx")
    train("saved.onnx -o named.onnx --batch-size 50 --epochs 2 --learning-rate 0.5")
    train(f"{job} --epochs 2 --learning-rate 0.5")
    train(f"{job} --epochs 3")
    for _ in range(2):
        by_hand.step({**np.load("data.npz"), "learning_rate": 0.5})
    assert contents("out.onnx") == contents("named.onnx")
    for name, value in weights_of(onnx.load("out.onnx")).items():
        np.testing.assert_allclose(value, by_hand.state()[name], atol=1e-5)
    assert "from 0 up" in train("saved.onnx -o out.onnx --learning-rate -1")[2]


def test_an_infinity_in_a_mask_is_no_bad_data(train, build):
    text = """g (float[N,4] x, float[N,4] mask) => (float[N,3] y) {
        h = Mul(x, v) s = Add(h, mask) p = Softmax(s) y = MatMul(p, w) }"""
    onnx.save(build(text, {"v": (4,), "w": (4, 3)}), "model.onnx")
    np.savez("data.npz", x=np.ones((99, 4)), mask=zeros_with(-np.inf), target=[0] * 99)
    assert train("model.onnx -o out.onnx --epochs 1")[0] == 0
    np.savez("data.npz", x=zeros_with(np.inf), mask=zeros_with(-np.inf), target=[0] * 99)
    assert "x[77, 2] is inf" in train("model.onnx -o out.onnx")[2]


def test_a_token_beyond_the_embedding_is_named(train, build):
    text = "g (int64[N,4] x) => (float[N,12] y) { e = Gather(table, x) y = Flatten(e) }"
    onnx.save(build(text, {"table": (10, 3)}), "model.onnx")
    np.savez("data.npz", x=zeros_with(10), target=[0] * 99)
    status, out, err = train("model.onnx -o out.onnx")
    assert (status, out) == (2, "") and "x[77, 2] is 10, but it indexes a table of 10" in err


def test_a_fixed_batch_size_is_followed(train, build):
    onnx.save(build("g (float[8,4] x) => (float[8,3] y) { y = MatMul(x, w) }", {"w": (4, 3)}), "fixed.onnx")
    _, out, _ = train("fixed.onnx -o out.onnx --epochs 1")
    assert "leaves out 2 samples" in out and "after 6 steps" in out
    assert "fixed at 8" in train("fixed.onnx -o out.onnx --batch-size 4")[2]


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"x": np.zeros((3, 4)), "y": [0, 1, 2]}, "no array 'target'; the file holds 'x', 'y'"),
        ({"x": np.zeros((3, 4)), "target": [0, 1]}, "3 in 'x', 2 in 'target'"),
        ({"x": np.zeros((99, 4)), "target": [0] * 98 + [7]}, "target[98] is the label 7"),
        ({"x": np.zeros((99, 4)), "target": [[0]] * 98 + [[7]]}, "target[98, 0] is the label 7"),
        ({"x": np.zeros((99, 4)), "target": [0] * 40 + [0.5] * 59}, "target[40] is 0.5, which does not fit"),
        ({"x": zeros_with(np.nan), "target": [0] * 99}, "data.npz: x[77, 2] is NaN"),
        ({"x": zeros_with(np.inf), "target": [0] * 99}, "x[77, 2] is inf"),
        ({"x": zeros_with(-np.inf), "target": [0] * 99}, "x[77, 2] is -inf"),
        ({"x": zeros_with(1e300), "target": [0] * 99}, "x[77, 2] is 1e+300, which does not fit"),
        ({"x": np.zeros((99, 5)), "target": [0] * 99}, "'x' has shape [99, 5]"),
        ({"x": np.zeros((0, 4)), "target": []}, "0 samples"),
    ],
)
def test_bad_data_is_refused_before_any_step(train, arrays, words):
    np.savez("data.npz", **arrays)
    status, out, err = train("model.onnx -o out.onnx")
    assert (status, out) == (2, "") and words in err
    assert not Path("out.onnx").exists()


def test_a_run_that_diverges_writes_nothing(train, batch):
    np.savez("data.npz", x=batch(50)["x"], target=np.ones((50, 3)))
    status, _, err = train("model.onnx -o out.onnx --loss mse --optimizer sgd --learning-rate 1e9")
    assert status == 1 and "lower learning rate" in err
    assert not Path("out.onnx").exists()


def test_it_prints_what_it_trains_and_the_loss_of_a_validation_file(train, batch):
    np.savez("held.npz", **batch(9, seed=1))
    status, out, _ = train("model.onnx -o out.onnx --epochs 1 --train *2 --validation held.npz --max-norm 1")
    assert status == 0 and out.startswith("Training 2 of 4 tensors, with 18 of 43 values:\n  w2 [5, 3]\n")
    expected = Trainer(training_model("out.onnx")).evaluate(batch(9, seed=1))
    assert float(out.split("validation loss ")[1].split()[0]) == pytest.approx(expected, rel=1e-5)


def test_a_bad_validation_file_is_refused_before_the_first_step(train):
    np.savez("held.npz", x=np.zeros((3, 4)))
    status, out, err = train("model.onnx -o out.onnx --validation held.npz")
    assert (status, out) == (2, "") and "held.npz" in err and "'target'" in err
