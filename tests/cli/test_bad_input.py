"""Whatever the command, bad input gets one line that names the cause, and status 2."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

from gradcheck.catalog import feeds
from gradcheck.graph import load_model

SCALE = "g (float[N, 2] x) => (float[N, 2] y) <float[2] w = {2, 3}> { y = Mul(x, w) }"
COMMANDS = {
    "check": [],
    "grad": ["-o", "out.onnx"],
    "lower": ["-o", "out.onnx"],
    "train": ["-o", "out.onnx", "--data", "data.npz", "--loss", "mse"],
}
X = np.float32([[1, 2], [3, 4]])


def whole():
    return load_model(SCALE).SerializeToString()


def stored_at(location):
    model = load_model(SCALE)
    weight = model.graph.initializer[0]
    weight.ClearField("float_data")
    weight.data_location = onnx.TensorProto.EXTERNAL
    weight.external_data.add(key="location", value=location)
    return model.SerializeToString()


def text(nodes, header="", inputs="float[2] x"):
    return f"{header} g ({inputs}) => (float[2] y) {{ {nodes} }}".encode()


BAD_MODELS = {
    "truncated.onnx": (whole()[:40], "truncated"),
    "empty.onnx": (b"", "is empty"),
    "page.onnx": (b"<!doctype html><title>Not found</title>", "not an ONNX model"),
    "pointer.onnx": (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "pointer.onnxtxt": (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "missing-data.onnx": (stored_at("weights.bin"), "weights.bin"),
    "outside.onnx": (stored_at("../outside.bin"), "cannot load the external data"),
    "cycle.onnxtxt": (text("y = Add(x, z) z = Sin(y)"), "cycle"),
    "typo.onnxtxt": (text("y = Sine(x)"), "Sine"),
    "shapes.onnxtxt": (text("y = Add(x, z)", inputs="float[2] x, float[3] z"), "shapes do not agree"),
    "future.onnxtxt": (text("y = Sin(x)", '<opset_import: ["" : 999]>'), "opset 999"),
    "nested.onnxtxt": (b"g () => () " + b"{ y = If(c) <then_branch = g () => () " * 5000, "more than 28"),
    "latin.onnxtxt": (b"\n# caf\xe9\n" + text("y = Sin(x)"), "line 2 is not UTF-8"),
}


@pytest.fixture(autouse=True)
def files(project):
    Path("scale.onnx").write_bytes(whole())
    np.savez("data.npz", x=X, target=X)
    (project.parent / "outside.bin").write_bytes(bytes(8))


@pytest.fixture
def refusal(cli):
    def refuse(*arguments):
        before = set(Path().iterdir())
        run = cli(*arguments)
        assert (run.status, run.out, run.err.count("\n")) == (2, "", 1)
        assert set(Path().iterdir()) == before
        return run.err

    return refuse


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("name", BAD_MODELS)
def test_a_bad_model_is_refused(refusal, command, name):
    content, cause = BAD_MODELS[name]
    Path(name).write_bytes(content)
    assert cause in refusal(command, name, *COMMANDS[command])


@pytest.mark.parametrize("command", ["grad", "lower", "train"])
@pytest.mark.parametrize(("output", "cause"), [("no/out.onnx", "no folder"), ("cases", "it is a folder")])
def test_an_unwritable_output_is_refused(refusal, command, output, cause):
    assert cause in refusal(command, "scale.onnx", *COMMANDS[command], "-o", output)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_disk_is_named(refusal):
    assert "No space left" in refusal("grad", "scale.onnx", "-o", "/dev/full")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"x": [[1, 2, 3]]}', "has shape [1, 3], but the model takes [N, 2]"),
        ('{"x": [[1, NaN]]}', "NaN at [0, 1]"),
        ('{"x": [[1, null]]}', "None"),
        ('{"x": [["1", "2"]]}', "holds text"),
    ],
)
def test_unfit_inputs_are_refused(refusal, content, cause):
    Path("in.json").write_text(content)
    assert cause in refusal("check", "scale.onnx", "--inputs", "in.json")


@pytest.mark.parametrize(("x", "cause"), [(X[:, :1], "shape"), (X * np.nan, "NaN")])
def test_unfit_training_data_is_refused(refusal, x, cause):
    np.savez("data.npz", x=x, target=X)
    assert cause in refusal("train", "scale.onnx", *COMMANDS["train"])


def test_an_archive_that_unpacks_to_too_much_is_refused_unless_it_is_that_large(refusal, monkeypatch):
    monkeypatch.setattr(feeds, "MAX_UNPACKED_BYTES", 2**16)
    np.savez_compressed("data.npz", x=np.zeros(2**18))
    assert "unpacks to 2 MiB" in refusal("check", "scale.onnx", "--inputs", "data.npz")
    np.savez("data.npz", x=np.zeros(2**18))
    assert feeds.read_arrays(Path("data.npz"))["x"].size == 2**18


def test_an_array_that_only_claims_to_be_huge_is_refused(refusal):
    with zipfile.ZipFile("data.npz", "w") as archive, archive.open("x.npy", "w") as member:
        np.lib.format.write_array_header_1_0(
            member, {"descr": "<f8", "fortran_order": False, "shape": (2**50,)}
        )
    assert "data.npz is not a NumPy file" in refusal("check", "scale.onnx", "--inputs", "data.npz")


@pytest.mark.parametrize(("command", "name"), [("check", "weights.onnx"), ("run", "big.gradcheck.toml")])
def test_a_file_that_is_too_large_is_refused_unread(refusal, command, name):
    with open(name, "wb") as sparse:
        sparse.truncate(2**32)
    assert "beyond the limit" in refusal(command, name)


@pytest.mark.skipif(os.name == "nt", reason="needs /dev/zero")
def test_an_endless_device_is_refused(refusal):
    assert "is a device" in refusal("run", "/dev/zero")


def test_an_input_with_too_many_axes_is_refused(refusal):
    Path("axes.onnxtxt").write_text(f"g (float[{','.join('1' * 70)}] x) => (y) {{ y = Sin(x) }}")
    assert "70 axes" in refusal("check", "axes.onnxtxt")


@pytest.mark.skipif(sys.platform != "linux", reason="caps the address space")
@pytest.mark.parametrize(("rows", "cause"), [(10**9, "beyond the limit"), (10**8, "Unable to allocate")])
def test_a_tiny_model_that_computes_a_huge_tensor_is_refused_under_a_memory_cap(rows, cause):
    nodes = f"s = Constant<value_ints = [{rows}, 2]>() z = Expand(x, s) e = Exp(z)"
    Path("huge.onnxtxt").write_text(f"g (float[2] x) => (y) {{ {nodes} y = ReduceSum(e) }}")
    capped = ["sh", "-c", 'ulimit -d 1000000 && exec "$@"', "sh", sys.executable, "-m", "gradcheck"]
    done = subprocess.run([*capped, "check", "huge.onnxtxt"], capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert cause in done.stderr


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_text_model_from_windows_is_no_bad_input(cli, encoding):
    Path("mon modèle.onnxtxt").write_text(f"# Größe\n{SCALE}\n", encoding, newline="\r\n")
    assert cli("grad", "mon modèle.onnxtxt", "-o", "a b.onnx").status == 0
    assert [value.name for value in onnx.load("a b.onnx").graph.output] == ["y", "x_grad"]
