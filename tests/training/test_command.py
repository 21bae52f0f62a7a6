"""`gradcheck train`."""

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
        ({"x": np.zeros((99, 4)), "target": [0] * 98 + [7]}, "label 7"),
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
