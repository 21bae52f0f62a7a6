"""The files that a release wrote still open, and still do their work."""

import json
import shlex
import subprocess
import sys
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest

from gradcheck import Trainer, lower
from gradcheck.backends import open_backend
from gradcheck.catalog import instantiate, read_cases

HERE = Path(__file__).parent

# Another onnxruntime may round differently, and Adam's first steps carry that into the weights.
FLOAT32_DRIFT = {"rtol": 1e-4, "atol": 1e-6}


EXPORTS = [(path.parents[1], path.parent.name) for path in sorted(HERE.glob("*/*/manifest.json"))]


def having(name):
    return sorted(path.parent for path in HERE.glob(f"*/{name}"))


def read(path):
    return json.loads(Path(path).read_text())


def verdicts(path):
    return {result["id"]: (result["status"], result["reason"]) for result in read(path)["results"]}


def statuses():
    return Counter(result["status"] for result in read("report.json")["results"])


def holds(new, old):
    """Whether the JSON `new` says all that `old` does. Its objects may have more keys."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


def test_the_config_runs_and_its_expectations_hold(cli):
    assert cli("run toy.gradcheck.toml --json now.json") == 0
    assert verdicts("now.json") == verdicts("report.json")


def test_the_config_still_notices_a_fixed_fault(cli):
    engine = Path("toy.py")
    engine.write_text(engine.read_text().replace("-np.cos(x)", "np.cos(x)"))
    assert cli("run toy.gradcheck.toml") == 1
    assert cli("init --update toy.gradcheck.toml") == 0
    assert "of-Sin/" not in Path("toy.gradcheck.toml").read_text()
    assert cli("run toy.gradcheck.toml") == 0


def test_pytest_collects_the_config(release):
    done = subprocess.run([sys.executable, "-m", "pytest", "-q"], capture_output=True, text=True)
    count = statuses()
    summary = (
        f"{count['pass']} passed, {count['unsupported']} skipped, {count['fail'] + count['error']} xfailed"
    )
    assert done.returncode == 0 and summary in done.stdout, done.stdout


def test_the_report_converts_to_every_format_and_loses_nothing(cli):
    assert cli("report report.json --json again.json --junit r.xml --markdown r.md --html r.html") == 1
    old = read("report.json")
    del old["gradcheck"]
    assert holds(read("again.json"), old)
    junit = ElementTree.parse("r.xml")
    counts = [len(junit.findall(f".//{tag}")) for tag in ("testcase", "failure", "error", "skipped")]
    count = statuses()
    assert counts == [count.total(), count["fail"], count["error"], count["unsupported"]]
    for page in (Path("r.md").read_text("utf-8"), Path("r.html").read_text("utf-8")):
        for words in ("unary/of-Sin/float32", "the sign is flipped", "got nan", "no kernel for Tan"):
            assert words in page
    assert "y = Sin (x)" in Path("r.html").read_text("utf-8")


def test_the_report_serves_as_a_baseline(cli, capsys):
    assert cli("run toy.gradcheck.toml --json now.json") == 0
    assert cli("report now.json --baseline report.json") == 0
    assert cli("run toy.gradcheck.toml --backend precise --mode lowered --json right.json") == 1
    Path("fixed.json").write_text(json.dumps(read("right.json") | {"backend": read("now.json")["backend"]}))
    capsys.readouterr()
    cli("report fixed.json --baseline report.json")
    assert f"{statuses().total() - statuses()['pass']} fixed" in capsys.readouterr().out


def test_the_rerun_command_of_a_failure_gives_that_failure(cli):
    failure = next(result for result in read("report.json")["results"] if result["reason"] == "wrong-value")
    assert cli(failure["rerun"].removeprefix("gradcheck ") + " --json now.json") == 1
    (now,) = read("now.json")["results"]
    assert (now["id"], now["reason"]) == (failure["id"], "wrong-value")
    # The same id and seed draw the same inputs and cotangents.
    old, new = failure["mismatch"]["actual_values"], now["mismatch"]["actual_values"]
    np.testing.assert_allclose(new, old, **FLOAT32_DRIFT)


def test_the_saved_cases_hold_their_inputs_and_pass(cli):
    literal, side_file = (instantiate(case, "float32").inputs for case in read_cases(Path("saved")))
    np.testing.assert_array_equal(literal["x"], np.load("batch.npz")["x"])
    np.testing.assert_array_equal(side_file["x"], np.load(next(Path("saved").glob("*.npy"))))
    assert cli("run --cases saved/network.toml --json now.json") == 0
    assert verdicts("now.json") == {
        f"Net/{name}/float32{pose}": ("pass", None)
        for name in ("literal", "side-file")
        for pose in ("", "/symbolic", "/weights", "/only-x", "/only-w")
    }


def first_requests(log):
    """The first of each kind, without what is free to change: its number, its model's bytes, its tangents."""
    first = {}
    for line in Path(log).read_text().splitlines():
        request = json.loads(line)["request"]
        for tangent in request.get("tangents", {}).values():
            tangent["data"] = len(tangent["data"])
        first.setdefault(request["kind"], request | dict.fromkeys(request.keys() & {"id", "model"}))
    return first


def stored(test, kind, count):
    files = [test / "test_data_set_0" / f"{kind}_{position}.pb" for position in range(count)]
    return [onnx.numpy_helper.to_array(onnx.load_tensor(file)) for file in files]


@pytest.mark.parametrize("mode", ["lowered", "native"])
def test_the_exported_tests_pass_within_their_own_tolerances(release, mode):
    tests = [Path(mode, name) for name in read(f"{mode}/manifest.json")["tests"]]
    assert len(tests) == 2
    for test in tests:
        model, data = lower(test / "model.onnx"), read(test / "data.json")
        weights = {tensor.name for tensor in model.graph.initializer}
        names = [info.name for info in model.graph.input if info.name not in weights]
        with open_backend("precise") as engine:
            outputs = engine.run(model, dict(zip(names, stored(test, "input", len(names)), strict=True)))
        for output, expected in zip(model.graph.output, stored(test, "output", len(outputs)), strict=True):
            np.testing.assert_allclose(outputs[output.name], expected, data["rtol"], data["atol"])


@pytest.mark.parametrize("mode", ["native", "forward"])
@pytest.mark.parametrize("release", having("program.py"), indirect=True, ids=lambda folder: folder.name)
def test_a_program_of_the_command_protocol_is_asked_as_before_and_gets_the_same_verdicts(cli, mode):
    command = shlex.join([sys.executable, "program.py", "now.jsonl"])
    flags = f"--mode {mode} --cases cases --dtype float32 --pose static --reduce-seconds 0"
    assert cli(f"run --command {shlex.quote(command)} {flags} --json now.json") == 1
    assert verdicts("now.json") == verdicts(f"{mode}.json")
    old, new = first_requests(f"{mode}.jsonl"), first_requests("now.jsonl")
    assert new.keys() == old.keys() and len(old) == 2
    assert holds(new, old)


@pytest.mark.parametrize(
    ("release", "mode"), EXPORTS, indirect=["release"], ids=lambda value: Path(value).name
)
def test_a_new_export_replaces_the_old_one_in_the_same_layout(cli, mode):
    manifest, files = read(f"{mode}/manifest.json"), set(Path(mode).rglob("*"))
    kept = "test_Gemm_transB_float32_weights"
    data = read(f"{mode}/{kept}/data.json")
    assert cli(f"export {mode} --mode {mode} --include {manifest['tests'][kept]}") == 0
    added = {Path(mode, kept, "config.txt")}
    assert set(Path(mode).rglob("*")) == {path for path in files if "Training" not in str(path)} | added
    assert read(f"{mode}/manifest.json").keys() >= manifest.keys()
    now = read(f"{mode}/{kept}/data.json")
    assert holds(now, data | {"rtol": now["rtol"], "atol": now["atol"]})


@pytest.mark.parametrize(("model", "steps"), [("training.onnx", 0), ("checkpoint.onnx", 2)])
def test_training_goes_on_as_it_would_have(release, model, steps):
    trainer, batch, trained = Trainer(model), dict(np.load("batch.npz")), dict(np.load("trained.npz"))
    assert trainer.steps == steps
    losses = trained.pop("losses")[steps:]
    np.testing.assert_allclose([trainer.step(batch) for _ in losses], losses, **FLOAT32_DRIFT)
    assert trainer.state().keys() == trained.keys()
    for name, value in trainer.state().items():
        np.testing.assert_allclose(value, trained[name], **FLOAT32_DRIFT)


def test_the_command_resumes_the_checkpoint(cli, capsys):
    assert cli("train checkpoint.onnx --data batch.npz -o out.onnx --epochs 2") == 0
    assert "after 4 steps" in capsys.readouterr().out
    weights = {
        tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in onnx.load("out.onnx").graph.initializer
    }
    np.testing.assert_allclose(weights["w"], np.load("trained.npz")["w"], **FLOAT32_DRIFT)
