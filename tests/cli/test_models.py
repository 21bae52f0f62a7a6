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


@pytest.mark.parametrize(
    ("flags", "feeds", "name", "expected"),
    [
        ("--loss y", {}, "x_grad", np.cos),
        ("--jvp", {"x_tangent": np.float32([1, 1])}, "y_tangent", np.cos),
        ("--jacobian", {}, "y_jacobian_x", lambda x: np.diag(np.cos(x))),
        ("--hessian --loss y", {}, "y_hessian_x_x", lambda x: np.diag(-np.sin(x))),
    ],
)
def test_grad_has_a_flag_for_each_derivative(cli, flags, feeds, name, expected):
    run, x = cli("grad", "sin.onnx", "-o", "out.onnx", *flags.split()), np.float32([0.5, 2])
    assert run.status == 0 and name in run.out
    np.testing.assert_allclose(
        onnxruntime.InferenceSession("out.onnx").run([name], {"x": x} | feeds)[0], expected(x), 1e-5
    )


@pytest.mark.parametrize("flags", ["--jvp --hessian", "--jacobian --loss y", "--hessian --suffix _h"])
def test_grad_refuses_flags_that_do_not_go_together(cli, flags):
    run = cli("grad", "sin.onnx", "-o", "out.onnx", *flags.split())
    assert run.status == 2 and "go " in run.err


def test_a_cut_is_one_line_of_warning(cli, project):
    (project / "round.onnxtxt").write_text(SIN.replace("Sin", "Round"))
    assert cli("grad", "round.onnxtxt", "-o", "out.onnx").err.startswith(
        "warning: the gradient is cut at the Round"
    )
    assert not cli("grad", "round.onnxtxt", "-o", "out.onnx", "--straight-through").err
    run = cli("check", "round.onnxtxt")
    assert (run.out + run.err).count("cut at the Round") == 1


@pytest.mark.parametrize("suffix", [".textproto", ".json"])
def test_the_text_formats_of_onnx_save_are_read_and_written(cli, project, suffix):
    onnx.save(onnx.load("sin.onnx"), f"sin{suffix}")
    assert (
        cli("check", f"sin{suffix}").status == cli("grad", f"sin{suffix}", "-o", f"out{suffix}").status == 0
    )
    assert onnx.load(f"out{suffix}").graph.output[-1].name == "x_grad"
    (project / f"cut{suffix}").write_text((project / f"sin{suffix}").read_text()[:70])
    run = cli("check", f"cut{suffix}")
    assert run.status == 2 and "is not an ONNX model" in run.err


def test_a_long_check_says_what_it_is_doing(cli, project, monkeypatch):
    monkeypatch.setattr("gradcheck.report.terminal.FIRST_LINE_SECONDS", 0.05)
    (project / "slow.py").write_text(
        "import time, toy\nclass Slow(toy.Right):\n    def before(self, op): time.sleep(1)"
    )
    run = cli("check", "sin.onnx", "--backend", "slow:Slow")
    assert run.status == 0 and "s: holding the backend's gradients against finite differences" in run.err
