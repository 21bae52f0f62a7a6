"""The commands that take a model: check, grad and lower."""

import numpy as np
import onnx
import onnxruntime
import pytest

SIN = '<ir_version: 8, opset_import: ["" : 18]> g (float[N] x) => (float[N] y) { y = Sin(x) }'


@pytest.fixture(autouse=True)
def model(project):
    onnx.save(onnx.parser.parse_model(SIN), "sin.onnx")


def test_check_passes_a_right_gradient(cli):
    run = cli("check", "sin.onnx", "--dim", "N=7")
    assert (run.status, run.out.splitlines()[0]) == (0, "pass: 7 gradient elements judged")
    assert "run on onnxruntime" in run.out


def test_check_judges_a_backend_at_the_given_inputs(cli, project):
    (project / "in.json").write_text('{"x": [0]}')
    run = cli("check", "sin.onnx", "--inputs", "in.json", "--backend", "toy:WrongSin")
    assert run.status == 1
    assert "fail (wrong-value)" in run.out
    assert "x[0] (input value 0)" in run.out


def test_grad_writes_a_model_that_computes_the_gradient(cli):
    assert cli("grad", "sin.onnx", "-o", "grad.onnx").status == 0
    x = np.float32([0.5, 2])
    (gradient,) = onnxruntime.InferenceSession("grad.onnx").run(["x_grad"], {"x": x, "y_grad": x})
    np.testing.assert_allclose(gradient, x * np.cos(x), rtol=1e-5)


def test_lower_writes_a_model_that_onnxruntime_runs(cli, project):
    (project / "train.onnxtxt").write_text(
        '<ir_version: 8, opset_import: ["" : 18, "ai.onnx.preview.training" : 1]> g (float x) => (float dx) {'
        ' y = Mul(x, x)  dx = ai.onnx.preview.training.Gradient<xs = ["x"], y = "y">(x) }'
    )
    assert cli("lower", "train.onnxtxt", "-o", "out.onnx").status == 0
    assert onnxruntime.InferenceSession("out.onnx").run(None, {"x": np.array(3, np.float32)}) == [6]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["check", "toy.py"], "not an ONNX model"),
        (["check", "sin.onnx", "--dim", "N"], "NAME=N"),
        (["grad", "sin.onnx", "-o", "out.onnx", "--wrt", "z"], "'z'"),
        (["grad", "sin.onnx", "-o", "sin.onnx/out.onnx"], "cannot write"),
        (["lower", "missing.onnx", "-o", "out.onnx"], "cannot read"),
    ],
)
def test_bad_input_writes_nothing(cli, project, arguments, message):
    run = cli(*arguments)
    assert run.status == 2
    assert message in run.err
    assert not (project / "out.onnx").exists()
