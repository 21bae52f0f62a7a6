import json

import numpy as np
import onnx
import pytest

from gradcheck.catalog.feeds import read_feeds
from gradcheck.errors import InputError
from gradcheck.graph import load_model

MODEL = load_model("g (float[2] data, float[2] gain) => (float[2] y) { y = Mul(data, gain) }")
DATA, GAIN = np.float32([1, 2]), np.float32([3, 4])


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("named.npz", gain=GAIN, data=DATA.astype(">f4"))
    np.savez("in order.npz", DATA, GAIN)
    np.save("data.npy", DATA)
    np.save("other.npy", GAIN)
    (tmp_path / "both.JSON").write_text(
        json.dumps({"data": [1, 2], "gain": [3.0, 4.0]}), encoding="utf-8-sig"
    )
    (tmp_path / "test" / "test_data_set_0").mkdir(parents=True)
    for name, value in (("input_0", DATA), ("input_1", GAIN), ("output_0", DATA * GAIN)):
        onnx.save_tensor(onnx.numpy_helper.from_array(value), f"test/test_data_set_0/{name}.pb")
    onnx.save_tensor(onnx.numpy_helper.from_array(GAIN, "gain"), "tensor.pb")


@pytest.mark.parametrize(
    "sources",
    [
        ["named.npz"],
        ["in order.npz"],
        ["both.JSON"],
        ["test"],
        ["test/test_data_set_0"],
        ["data.npy", "gain=other.npy"],
        ["tensor.pb", "data.npy"],
    ],
)
def test_every_format_gives_the_same_inputs(sources):
    feeds = read_feeds(sources, MODEL)
    assert {name: list(value) for name, value in feeds.items()} == {"data": [1, 2], "gain": [3, 4]}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("other.npy", None, "say which input this is.*data, gain"),
        ("missing.npz", None, "there is no file"),
        ("gian=other.npy", None, "Did you mean 'gain'"),
        ("x.json", b'{"Data": [1, 2]}', "no input 'Data'. Did you mean 'data'"),
        ("x.json", b'{"data": [1, 2], "data": [3, 4]}', "occurs twice"),
        ("x.json", b'{"data": [1,', "not valid JSON"),
        ("x.npz", b"", "is empty"),
        ("x.npz", b"PK\x03\x04 cut short", "not a NumPy file"),
        ("x.npy", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("x.pb", b"\xff\xff\xff", "not a whole ONNX tensor"),
        ("x.csv", b"1,2", "cannot tell the format"),
    ],
)
def test_an_unusable_file_is_refused_with_its_cause(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_feeds([name], MODEL)


def test_objects_are_never_unpickled():
    np.savez("objects.npz", data=np.array([{}, None], dtype=object))
    with pytest.raises(InputError, match="never unpickled"):
        read_feeds(["objects.npz"], MODEL)
