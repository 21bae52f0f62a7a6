import json
import os
import subprocess
import sys
import unittest
from collections import defaultdict
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

from gradcheck.backends.adapters.onnxruntime import OnnxRuntime
from gradcheck.numeric import precision_of
from gradcheck.suite import checks, export, tolerances

SMALL = ("--cases", "cases", "--quick")


class Backend:
    """onnxruntime, with the last output, which is a gradient, multiplied by a factor."""

    def __init__(self, factor=1):
        self.factor = factor

    def supports_device(self, device):
        return device == "CPU"

    def prepare(self, model, device):
        self.session = OnnxRuntime().prepare(model)
        return self

    def run(self, inputs):
        *others, last = self.session.run(inputs)
        return [*others, last * last.dtype.type(self.factor)]


class FolderRunner(Runner):
    """ONNX's runner on a folder of ours, without the time that it takes to generate its own tests."""

    def __init__(self, backend, folder):
        self.backend, self._parent_module, self._test_kwargs = backend, None, {}
        self._include_patterns = self._exclude_patterns = self._xfail_patterns = set()
        self._test_items = defaultdict(dict)
        for test in load_model_tests(os.getcwd(), kind=folder):
            self._add_model_test(test, "Gradient")

    def outcome(self):
        return self.test_suite.run(unittest.TestResult())


def manifest(folder="out"):
    return json.loads(Path(folder, "manifest.json").read_text())


def contents(folder="out"):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def test_an_export_passes_onnx_s_runner_on_onnxruntime(cli):
    ops = ("Gemm", "SplitToSequence", "Optional", "second-order", "TopK")
    patterns = [f"--include={op}/*" for op in ops]
    assert cli("export", "out", "--quick", "--max-opset=21", *patterns, "--include=Training/mlp*").status == 0
    outcome = FolderRunner(Backend(), "out").outcome()
    assert outcome.failures == outcome.errors == []
    assert outcome.testsRun - len(outcome.skipped) == len(manifest()["tests"]) > 30
    assert any(name.endswith("_order2") for name in manifest()["tests"])


def test_a_fault_of_one_per_cent_fails_every_test_in_every_pose(cli):
    cli(
        "export",
        "out",
        "--include",
        "Gemm/transB/*",
        "--include",
        "Softmax/*/float32",
        "--exclude",
        "*/derived-*",
    )
    assert len(FolderRunner(Backend(1.01), "out").outcome().failures) >= len(manifest()["tests"]) - 2 > 10


def test_both_modes_have_the_oracle_s_answers_and_native_needs_no_rule(cli, monkeypatch):
    cli("export", "lowered", *SMALL)
    monkeypatch.delattr(checks, "gradient_graph")
    assert cli("export", "native", "--mode", "native", *SMALL).status == 0
    for mode in ("lowered", "native"):
        test = Path(mode, "test_Sin_c_float32")
        model = onnx.load(test / "model.onnx")
        onnx.checker.check_model(model, full_check=True)
        assert ("Gradient" in {node.op_type for node in model.graph.node}) == (mode == "native")
        x, cotangent, gradient = (
            onnx.numpy_helper.to_array(onnx.load_tensor(test / "test_data_set_0" / f"{name}.pb"))
            for name in ("input_0", "input_1", "output_1")
        )
        np.testing.assert_allclose(gradient, np.cos(x) * cotangent, rtol=1e-6)


def test_the_forward_model_comes_with_its_cotangents_and_gradients(cli):
    flags = (
        "--include",
        "Gemm/transB/float32/weights",
        "--include",
        "Training/mlp-sgd/float32",
        "--mode",
        "vjp",
    )
    assert cli("export", "out", *flags).status == cli("export", "out", *flags).status == 0
    test = Path("out/test_Gemm_transB_float32_weights")
    model, facts = onnx.load(test / "model.onnx"), json.loads((test / "data.json").read_text())
    data = {path.stem: onnx.load_tensor(path) for path in (test / "test_data_set_0").iterdir()}
    assert [node.op_type for node in model.graph.node] == ["Gemm"]
    assert [data[f"gradient_{index}"].name for index in (0, 1)] == facts["wrt"][:2] == ["x", "w"]
    x, cotangent, gradient = (
        onnx.numpy_helper.to_array(data[stem]) for stem in ("input_0", "cotangent_0", "gradient_1")
    )
    np.testing.assert_allclose(cotangent.T @ x, gradient, facts["rtol"], facts["atol"])
    assert FolderRunner(Backend(), "out").outcome().wasSuccessful()
    assert [item["why"] for item in manifest()["left_out"]] == [export.TRAINING]


def test_onnx_test_runner_finds_the_tolerances_in_config_txt(cli):
    cli("export", "out", *SMALL)
    facts = json.loads(Path("out/test_Sin_c_float32/data.json").read_text())
    lines = Path("out/test_Sin_c_float32/config.txt").read_text().splitlines()
    assert {key: float(value) for key, value in (line.split(":") for line in lines)} == {
        "per_sample_tolerance": facts["atol"],
        "relative_per_sample_tolerance": facts["rtol"],
    }


def test_cases_without_one_answer_are_left_out_and_counted(cli):
    Path("cases/Abs.toml").write_text(
        '[[case]]\nname = "c"\ngraph = "y = Abs(x)"\ninputs.x = {values = [0.0, 1.0]}'
    )
    Path("cases/Add.toml").write_text(
        '[[case]]\nname = "c"\ngraph = "r = RandomUniformLike(x)\\ny = Add(x, r)"\ninputs.x = [2]'
    )
    done = cli("export", "out", *SMALL)
    reasons = {item["id"]: item["why"] for item in manifest()["left_out"]}
    assert reasons == {"Abs/c/float32": export.KINK, "Add/c/float32": export.RANDOM}
    assert f"1 left out: {export.KINK}" in done.out
    assert cli("export", "none", *SMALL, "--op", "Abs").status == 2
    assert not Path("none").exists()


def test_tolerances_cover_each_allowance_or_there_are_none():
    precision, values = precision_of("float32"), np.array([1e-9, 0.0, 3e-8])
    rtol, atol = tolerances.fit([(values, np.full(3, 1e-13))], precision)
    assert (atol + rtol * values >= 1e-13).all()
    assert (atol + rtol * values < 1e-11).all()
    cancelled = np.array([0.0, 1.0]), np.full(2, 1e-6)
    assert tolerances.fit([(values, np.full(3, 1e-13)), cancelled], precision) is None


def test_a_second_export_replaces_the_first_and_nothing_else(cli):
    Path("out/mine").mkdir(parents=True)
    Path("out/notes.txt").write_text("keep")
    cli("export", "out", *SMALL)
    assert cli("export", "out", *SMALL, "--op", "Exp").status == 0
    assert sorted(os.listdir("out")) == ["manifest.json", "mine", "notes.txt", "test_Exp_c_float32"]


@pytest.mark.parametrize(
    "mine", ["manifest.json", "test_Exp_c_float32/notes.txt", "test_Sin_c_float32/data.json"]
)
def test_an_export_that_would_lose_a_file_is_refused(cli, mine):
    cli("export", "out", *SMALL, "--op", "Exp")
    Path("out", mine).parent.mkdir(exist_ok=True)
    Path("out", mine).write_text("{}")
    before = contents()
    assert cli("export", "out", *SMALL).status == 2
    assert contents() == before


def test_an_interrupted_export_leaves_the_earlier_one(cli, monkeypatch):
    cli("export", "out", *SMALL, "--seed", "1")
    before, rename = contents(), Path.rename

    def interrupted(source, target):
        if source.parts[-2:] == ("new", "manifest.json"):
            raise KeyboardInterrupt
        return rename(source, target)

    monkeypatch.setattr(Path, "rename", interrupted)
    assert cli("export", "out", *SMALL).status == 130
    assert contents() == before


KILLED = """
import os, pathlib, sys
from gradcheck.cli import main

def rename(source, target, left=[int(sys.argv[1])], rename=pathlib.Path.rename):
    left[0] -= 1
    return rename(source, target) if left[0] else os._exit(9)

pathlib.Path.rename = rename
main(sys.argv[2:])
"""


@pytest.mark.parametrize("move", [1, 3, 7])
def test_an_export_clears_up_after_one_that_was_killed(cli, move):
    cli("export", "out", *SMALL)
    Path("out", "notes.txt").write_text("mine")
    before = contents()
    assert subprocess.run([sys.executable, "-c", KILLED, str(move), "export", "out", *SMALL]).returncode == 9
    assert any(Path("out").glob(".gradcheck-*"))
    assert cli("export", "out", *SMALL).status == 0
    assert contents() == before
