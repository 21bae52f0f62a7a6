"""What no command may replace, and what it writes to in place."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

from gradcheck import InputError, Trainer, training_model
from gradcheck.catalog import case_from_model, write_cases
from gradcheck.graph import files, load_model, save_model, write_atomically

pytestmark = pytest.mark.skipif(os.name == "nt", reason="needs links, pipes and /dev")

RUN = "run --backend toy:Right --cases cases --quick"
TRAIN = "train model.onnx --data data.npz --loss mse"
X = np.ones((2, 300), np.float32)


@pytest.fixture(autouse=True)
def inputs(project):
    model = load_model("g (float[N,300] x) => (float[N,300] y) { y = Mul(x, x) }")
    model.graph.node[0].input[1] = "w"
    model.graph.initializer.append(onnx.numpy_helper.from_array(X[0], "w"))
    onnx.save(model, "model.onnx", save_as_external_data=True, location="out.onnx.data")
    np.savez("data.npz", x=X, target=X)
    np.save("cases/x.npy", X)
    Path("cases/Exp.toml").write_text('[[case]]\nname = "c"\ngraph = "y = Exp(x)"\ninputs.x.file = "x.npy"')
    Path("a.gradcheck.toml").write_text('backend = "toy:Right"\ncases = "cases"')
    Path("soft.onnx").symlink_to("model.onnx")
    os.link("model.onnx", "hard.onnx")


def snapshot():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file() and path.suffix != ".pyc"}


@pytest.fixture
def refusal(cli):
    def refuse(words):
        before, run = snapshot(), cli(*words.split())
        assert (run.status, run.out) == (2, "") and snapshot() == before
        return run.err

    return refuse


@pytest.mark.parametrize(
    "words",
    [
        "grad model.onnx -o model.onnx",
        "grad model.onnx -o cases/../model.onnx",
        "grad model.onnx -o soft.onnx",
        "grad soft.onnx -o hard.onnx",
        "lower model.onnx -o out.onnx.data",
        "ops Sin --import toy.py -o toy.py",
        "check model.onnx --save-case out.onnx.data",
        "check model.onnx --inputs data.npz --save-case data.npz",
        f"{TRAIN} -o model.onnx",
        f"{TRAIN} -o data.npz",
        f"{RUN} --json cases/Sin.toml",
        f"{RUN} --op Sin --html cases/x.npy",
        f"{RUN} --junit toy.py",
        "run --command toy.py --json toy.py",
        "run a.gradcheck.toml --markdown a.gradcheck.toml",
        "run a.gradcheck.toml --markdown cases/Exp.toml",
        "report data.npz --html data.npz",
    ],
)
def test_no_command_replaces_a_file_that_it_reads(refusal, words):
    assert "this command reads it" in refusal(words)


def test_large_weights_do_not_replace_the_inputs_or_go_beside_a_pipe(refusal, monkeypatch):
    monkeypatch.setattr(files, "MAX_INLINE_BYTES", 1000)
    assert "out.onnx.data: this command reads it" in refusal("grad model.onnx -o out.onnx")
    os.mkfifo("pipe")
    assert "a file of their own" in refusal("grad model.onnx -o pipe")


@pytest.mark.parametrize(
    "words",
    [
        "grad model.onnx -o a.gradcheck.toml",
        f"{RUN} --json a.gradcheck.toml",
        f"{TRAIN} -o out.onnx --checkpoint a.gradcheck.toml",
        "init --update",
    ],
)
def test_no_command_replaces_a_read_only_file(refusal, words):
    Path("a.gradcheck.toml").chmod(0o444)
    assert "it is read-only" in refusal(words)


@pytest.mark.parametrize("words", ["lower model.onnx -o saved.onnx", f"{RUN} --json saved.onnx"])
def test_no_command_replaces_a_checkpoint(refusal, words):
    trainer = Trainer(training_model("model.onnx", loss="mse"))
    trainer.step({"x": X, "target": X})
    trainer.save("saved.onnx")
    assert "a checkpoint after step 1" in refusal(words)


def test_an_export_replaces_no_read_only_file_and_no_input(cli, refusal):
    words = "export out --mode vjp --cases cases --op Sin --quick"
    assert cli(*words.split()).status == 0
    (model,) = Path("out").glob("*/model.onnx")
    Path("Sin.toml").write_text(f'[[case]]\nname = "c"\nmodel = "{model}"\ninputs.x = [3]')
    assert "this command reads it" in refusal("export out --cases Sin.toml")
    model.chmod(0o444)
    assert "it is read-only" in refusal(words)


def test_a_program_may_save_what_it_loaded_but_not_over_a_read_only_file():
    save_model(load_model("model.onnx"), "model.onnx")
    Path("model.onnx").chmod(0o444)
    with pytest.raises(InputError, match="read-only"):
        write_atomically("soft.onnx", "")
    assert onnx.load("model.onnx", load_external_data=False).graph.initializer[0].raw_data


def test_a_case_file_that_is_refused_leaves_no_side_file():
    case = case_from_model(load_model("model.onnx"), {"x": X}, ["x"], op="Mul", name="large")
    Path("a.gradcheck.toml").chmod(0o444)
    os.mkfifo("pipe")
    before = snapshot()
    for path, cause in ("a.gradcheck.toml", "read-only"), ("pipe", "a file of their own"):
        with pytest.raises(InputError, match=cause):
            write_cases(path, [case])
    assert snapshot() == before


def test_a_pipe_is_written_to():
    os.mkfifo("pipe")
    with ThreadPoolExecutor() as pool:
        writing = pool.submit(save_model, model := load_model("model.onnx"), "pipe")
        assert onnx.load("pipe") == model and writing.result() is None
    assert Path("pipe").is_fifo()


def shell(line):
    return subprocess.run(["sh", "-c", f'"$0" -m gradcheck {line}', sys.executable], capture_output=True)


@pytest.mark.parametrize("ending", ["/dev/stdout >> log", "/dev/fd/3 3>> log", "log >> log"])
def test_a_file_that_the_shell_opened_is_appended_to(ending):
    Path("log").write_text("earlier\n")
    assert shell(f"{RUN} --json {ending}").returncode == 0
    first, _, report = Path("log").read_text().partition("\n")
    assert first == "earlier" and len(json.loads(report)["results"]) == 3


def test_a_model_on_standard_output_has_it_to_itself():
    done = shell("grad model.onnx -o /dev/stdout")
    assert [value.name for value in onnx.load_from_string(done.stdout).graph.output] == ["y", "x_grad"]
    assert b"Wrote" in done.stderr
