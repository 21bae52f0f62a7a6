"""Models and arrays as exporters and frameworks leave them work with every command."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

from gradcheck import Trainer, training_model
from gradcheck.graph import load_model

INPUT, WEIGHT, HIDDEN, OUTPUT = "input:0", "dense/kernel 1", 'a="b"\\c', "sortie é"
X, W = np.float32([[0.5, -1], [0.25, 2]]), np.float32([0.3, -0.2])


def untidy(shape=("batch size", 2)):
    """Odd names, nodes in the wrong order, and a weight that is listed as an input."""
    nodes = [helper.make_node("Sin", [HIDDEN], [OUTPUT]), helper.make_node("Mul", [INPUT, WEIGHT], [HIDDEN])]
    x, w, y = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, dims)
        for name, dims in ((INPUT, shape), (WEIGHT, [2]), (OUTPUT, shape))
    )
    graph = helper.make_graph(nodes, "my graph", [w, x], [y], [numpy_helper.from_array(W, WEIGHT)])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7)


@pytest.fixture(params=[("batch size", 2), None], ids=["symbolic", "unknown-rank"])
def model(request, project):
    onnx.save(untidy(request.param), "my model.onnx")
    np.savez("my data.npz", **{INPUT: X, "target": np.sin(X)})
    return "my model.onnx"


def run(path, feeds):
    return onnxruntime.InferenceSession(load_model(path).SerializeToString()).run(None, feeds)


def test_check_judges_it(cli, model):
    np.save("my x.npy", np.asfortranarray(X, np.float64))
    done = cli("check", model, "--inputs", f"{INPUT}=my x.npy", "--weights")
    assert (done.status, done.out.splitlines()[0]) == (0, "pass: 6 gradient elements judged")


@pytest.mark.parametrize("output", ["my gradient.onnx", "my gradient.onnxtxt"])
def test_grad_differentiates_it(cli, model, output):
    assert cli("grad", model, "-o", output, "--wrt", WEIGHT).status == 0
    _, gradient = run(output, {INPUT: X, f"{OUTPUT}_grad": np.ones_like(X)})
    np.testing.assert_allclose(gradient, (X * np.cos(X * W)).sum(0), rtol=1e-5)


def test_lower_keeps_its_meaning(cli, model):
    assert cli("lower", model, "-o", "my copy.onnx").status == 0
    np.testing.assert_allclose(run("my copy.onnx", {INPUT: X})[0], np.sin(X * W), rtol=1e-5)


@pytest.mark.parametrize("model", [("batch size", 2)], indirect=True)
def test_train_fits_it(cli, model):
    settings = ["--loss", "mse", "--learning-rate", "0.05", "--epochs", "200"]
    assert cli("train", model, "--data", "my data.npz", "-o", "my fit.onnx", *settings).status == 0
    np.testing.assert_allclose(run(Path("my fit.onnx"), {INPUT: X})[0], np.sin(X), atol=0.02)


@pytest.mark.parametrize("model", [None], indirect=True)
def test_train_asks_for_a_rank_that_it_cannot_infer(cli, model):
    done = cli("train", model, "--data", "my data.npz", "-o", "my fit.onnx", "--loss", "mse")
    assert done.status == 2
    assert f"the rank of {OUTPUT!r} is unknown" in done.err


@pytest.mark.parametrize(
    "form",
    [
        lambda x: x.tolist(),
        lambda x: np.broadcast_to(np.asfortranarray(x), x.shape),
        lambda x: pytest.importorskip("torch").tensor(x, requires_grad=True),
        lambda x: pytest.importorskip("jax.numpy").asarray(x),
    ],
    ids=["list", "read-only", "torch", "jax"],
)
def test_a_training_step_takes_a_batch_in_any_form(form):
    loss = Trainer(training_model(untidy(), loss="mse")).step({INPUT: form(X), "target": form(X)})
    assert loss == pytest.approx(((np.sin(X * W) - X) ** 2).mean(), rel=1e-5)
