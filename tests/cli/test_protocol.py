"""A command stands wherever a backend can, and whatever it does costs one case."""

import json
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

from gradcheck.backends import Command, open_backend
from gradcheck.backends.isolation import protocol
from gradcheck.errors import BackendError, UnsupportedError
from gradcheck.graph import load_model

WEB = Path(__file__).parents[2] / "examples" / "onnxruntime-web"
SMALL = "--cases", "cases", "--quick", "--reduce-seconds", "0"
SIN = "g (float[2] x) => (float[2] y) { y = Sin(x) }"


@pytest.fixture(autouse=True)
def _program(project):
    shutil.copy(Path(__file__).with_name("program.py"), project)


def command(*fault):
    return "--command", shlex.join([sys.executable, "program.py", *fault])


@pytest.mark.parametrize("mode", ["native", "forward"])
def test_a_command_is_judged_in_each_of_its_modes(cli, results, mode):
    right = cli("run", *command("noisy-log"), "--mode", mode, "--cases", "cases")
    assert right.status == 0 and f"toy 1.0 computes itself ({mode} mode)" in right.out
    assert cli("run", *command("sign"), "--mode", mode, *SMALL, "--json", "run.json").status == 1
    assert [result["status"] for result in results("run.json")] == ["pass", "fail", "pass"]
    assert cli(*shlex.split(results("run.json")[1]["rerun"])[1:]).status == 1


@pytest.mark.parametrize(
    ("fault", "status", "words"),
    [
        ("crash", "error", "the command died of SIGABRT"),
        ("hang", "error", "no answer within 2 s"),
        ("flood", "error", "Logs belong on standard error"),
        ("endless-answer", "error", "a line of over 100 MB"),
        ("stray", "error", "no JSON object: 'loading kernels...'"),
        ("half", "error", "exited with status 0"),
        ("pretty", "error", "An answer takes one line"),
        (
            "no-key",
            "error",
            'without the object "gradients", of tensors by name. Its keys: "outputs", "grads"',
        ),
        ("dtype", "error", 'outputs["y"] with the dtype "float"'),
        ("short", "error", "12 bytes of data, but float32 [4] takes 16"),
        ("numbers", "error", "no base64 string"),
        ("id", "error", "of another request"),
        ("error", "error", "no Sin today"),
        ("long-error", "error", "xxx and ends"),
        ("long-shape", "error", "1, 1] takes 4"),
        ("unsupported", "unsupported", "no Sin today"),
    ],
)
def test_a_bad_answer_costs_one_case_and_says_what_to_mend(cli, results, monkeypatch, fault, status, words):
    monkeypatch.setenv("GRADCHECK_WORKER_MEMORY_MB", "400")
    cli("run", *command(fault), *SMALL, "--timeout", "2" if fault == "hang" else "60", "--json", "run.json")
    before, sin, after = results("run.json")
    assert [before["status"], sin["status"], after["status"]] == ["pass", status, "pass"]
    assert words in sin["message"] and len(sin["message"]) < 8_200
    assert ("working on Sin" in sin["message"]) == (fault not in ("error", "long-error", "unsupported"))


def test_a_second_answer_is_never_taken_for_the_next_one(cli, results):
    cli("run", *command("twice"), "--cases", "cases", "--reduce-seconds", "0", "--json", "run.json")
    # Every case asks more than once.
    assert {result["status"] for result in results("run.json")} == {"error"}
    assert all("after its last answer" in result["message"] for result in results("run.json"))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--command", "no-such-program"], "is no program to run"),
        (["--command", "node 'engine.mjs"], "cannot be split into words"),
        (["--command", " "], "must be a program and its arguments"),
        (["--command", f"{sys.executable} absent.py"], "No such file"),
        (["--command", f"{sys.executable} -c 'input(); print({{}})'"], 'needs a "name", and "modes"'),
        ([*command(), "--mode", "lowered"], 'does not list "lowered"'),
        ([*command(), "--backend", "reference"], "give only one of them"),
    ],
)
def test_a_command_that_cannot_serve_is_bad_input(cli, flags, words):
    done = cli("run", *flags, *SMALL)
    assert done.status == 2 and words in done.err


def test_init_saves_a_command_that_runs_beside_its_config_under_pytest_too(cli, monkeypatch):
    Path("tests").mkdir()
    assert cli("init", "tests/toy.gradcheck.toml", *command("sign"), *SMALL).status == 0
    config = tomllib.loads(Path("tests/toy.gradcheck.toml").read_text())
    assert config["command"] == [sys.executable, "../program.py", "sign"] and "backend" not in config
    done = subprocess.run([sys.executable, "-m", "pytest", "-q", "tests"], capture_output=True, text=True)
    assert done.returncode == 0 and "2 passed, 1 xfailed" in done.stdout, done.stdout
    reduced = cli("reduce", "Sin/c/float32", "tests/toy.gradcheck.toml")
    assert reduced.status == 0 and Path("reduced/Sin_c_float32/requests.jsonl").exists()
    assert cli(*shlex.split(reduced.out.partition("Run it with: gradcheck")[2].splitlines()[0])).status in (
        0,
        1,
    )
    assert cli("init", "--update", "tests/toy.gradcheck.toml", "--backend", "toy:Right").status == 0
    assert "command" not in tomllib.loads(Path("tests/toy.gradcheck.toml").read_text())


def test_check_and_fuzz_take_a_command(cli):
    Path("sin.onnxtxt").write_text(f'<ir_version: 8, opset_import: ["" : 18]> {SIN}')
    assert cli("check", "sin.onnxtxt", *command()).status == 0
    assert cli("check", "sin.onnxtxt", *command("sign"), "--mode", "forward").status == 1
    assert cli("fuzz", *command(), "--op", "Exp", "--examples", "5").status == 0


@pytest.mark.parametrize("mode", ["native", "forward"])
def test_a_reproducer_is_lines_and_tensors_with_no_python(cli, mode):
    cli("run", *command("sign"), "--mode", mode, *SMALL, "--reproducers", "out")
    folder = Path("out/Sin_c_float32")
    assert {"model.onnx", "input_0.pb", "README.txt", "report.md"} < {path.name for path in folder.iterdir()}
    assert not list(folder.glob("*.py"))
    (expected,) = json.loads((folder / "expected.json").read_text()).values()
    seed = onnx.load_tensor(folder / f"{'cotangent' if mode == 'native' else 'tangent'}_0.pb")
    assert (onnx.numpy_helper.to_array(seed) == 1).all()
    for fault, is_right in (("sign", False), ("", True)):
        lines = (folder / "requests.jsonl").read_bytes()
        done = subprocess.run([sys.executable, "program.py", fault], input=lines, capture_output=True)
        answer = json.loads(done.stdout.splitlines()[1])
        (got,) = protocol.values_in(answer, "gradients" if mode == "native" else "tangents").values()
        assert np.all(np.abs(got - expected["value"]) <= expected["allowed"]) == is_right


ECHO = """
import json, sys
for line in sys.stdin:
    request = json.loads(line)
    open("log", "a").write(("model " if "model" in request else "") + request["kind"] + "\\n")
    x = request.get("inputs", {}).get("x", 0)
    answer = {"error": "empty"} if x == [] else {"outputs": {"y": x}}
    print(json.dumps({"name": "echo", "modes": ["lowered"]} if x == 0 else answer), flush=True)
"""


def test_values_cross_unchanged_and_a_model_is_sent_only_when_it_must_be():
    model, x = load_model(SIN), np.float32([1, 2])
    values = [np.array(1.5), np.zeros((0, 3), "f2"), np.eye(2, 3, dtype=bool).T, x.astype(ml_dtypes.bfloat16)]
    with open_backend(Command((sys.executable, "-c", ECHO))) as engine:
        for value in values:
            np.testing.assert_array_equal(engine.run(model, {"x": value})["y"], value, strict=True)
        assert engine.run(model, {"x": None}) == {"y": None}
        assert engine.run(model, {"x": [x]})["y"][0].tolist() == [1, 2]
        with pytest.raises(UnsupportedError, match="no strings"):
            engine.run(model, {"x": np.array(["a"], object)})
        with pytest.raises(BackendError, match="empty"):
            engine.run(model, {"x": []})
        engine.run(model, {"x": x})  # The program may have failed to load it.
        session = engine.prepare(model)  # A second run is judged against a model that has not run.
        session.run({"x": x}), session.run({"x": x})
    assert Path("log").read_text().splitlines() == [
        "start",
        "model run",
        *["run"] * 6,
        *["model run"] * 2,
        "run",
    ]


@pytest.mark.skipif(not (WEB / "node_modules").exists(), reason=f"run npm install in {WEB.name}")
def test_onnxruntime_web_runs_the_quick_suite_and_its_config_is_green(cli):
    flags = "--command", shlex.join(["node", str(WEB / "engine.mjs")]), "--quick", "--reduce-seconds", "0"
    assert cli("init", *flags, "--jobs", "1").status == 0
    picked = "Conv or Gemm or LSTM or Einsum or Training or Pad"
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-k", picked], capture_output=True, text=True
    )
    assert done.returncode == 0 and "run on onnxruntime-web" in done.stdout, done.stdout
    assert int(done.stdout.splitlines()[-1].split()[0]) > 150
