import os
import random
from pathlib import Path

import numpy as np
import onnx
import onnx_ir
import pytest
from onnx import numpy_helper

from gradcheck import differentiate
from gradcheck.errors import InputError
from gradcheck.graph import files, load_model, save_model, value_types, write_atomically

TEXT = "g (float[N,3] x) => (float[N,3] y) { t = Relu(x)  y = Tanh(t) }"


def weighted():
    model = load_model("g (float[2,40] x, float[40,50] w) => (float[2,50] y) { y = MatMul(x, w) }")
    del model.graph.input[1]
    model.graph.initializer.append(numpy_helper.from_array(np.arange(2000, dtype="f").reshape(40, 50), "w"))
    return model


def test_a_valid_proto_is_returned_without_a_copy():
    model = load_model(TEXT)
    assert load_model(model) is model


@pytest.mark.parametrize("name", ["a model.onnx", "módel.onnxtxt"])
def test_a_saved_model_loads_again(tmp_path, name):
    save_model(load_model(TEXT), tmp_path / name)
    assert [node.op_type for node in load_model(str(tmp_path / name)).graph.node] == ["Relu", "Tanh"]


def test_text_may_have_a_byte_order_mark_and_crlf(tmp_path):
    (tmp_path / "m.onnxtxt").write_bytes(("\ufeff" + TEXT.replace("  ", "\r\n")).encode())
    assert load_model(tmp_path / "m.onnxtxt") == load_model(TEXT)


def test_an_onnx_ir_model_is_accepted():
    assert load_model(onnx_ir.from_proto(load_model(TEXT))).graph.output[0].name == "y"


def test_unsorted_nodes_are_sorted_in_a_copy():
    model = load_model(TEXT)
    model.graph.node.reverse()
    assert [node.op_type for node in load_model(model).graph.node] == ["Relu", "Tanh"]
    assert model.graph.node[0].op_type == "Tanh"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS"),
        (b"\x89PNG\r\n\x1a\n", "not an ONNX model"),
        (weighted().SerializeToString()[:500], "truncated"),
    ],
    ids=["empty", "lfs", "png", "truncated"],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, data, cause):
    (tmp_path / "m.onnx").write_bytes(data)
    with pytest.raises(InputError, match=cause):
        load_model(tmp_path / "m.onnx")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("g (float[2] x) => (float[2] y) { t = Add(x, y)  y = Neg(t) }", "cycle"),
        ("g (float[2] x) => (float[2] y) { y = Relux(x) }", "Relux"),
        ("g (float[2] x) => (float[2] y) { y = Relu(nothing) }", "nothing"),
        ("g (float[2] x, float[3] w) => (float[2] y) { y = Add(x, w) }", "shapes do not agree"),
        ("g (float[2] x, double[2] w) => (float[2] y) { y = Add(x, w) }", "types or shapes"),
        ("g (float[2] x) => (float[2] y) { y = Relu(x }", "not valid ONNX text"),
        ("g () => (y) {" + " y = If(c) <then_branch = g () => (y) {" * 5000, "nested"),
        ("no such file.onnx", "cannot read"),
        (42, "not int"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_model_is_refused_with_its_cause(source, cause):
    with pytest.raises(InputError, match=cause):
        load_model(source)


def test_weights_of_the_wrong_length_are_refused():
    model = weighted()
    model.graph.initializer[0].dims[0] = 41
    with pytest.raises(InputError, match="'w' does not fit"):
        load_model(model)


def test_damaged_models_raise_nothing_but_input_errors(tmp_path):
    model = load_model("""g (float[N,3] x, int64 n) => (float[] y)
        <float[3] w = {1, 2, 3}, int64[1] axes = {1}> {
        t = Loop(n, "", x) <body = b (int64 i, bool c, h) => (d, k) { d = Identity(c)  k = Mul(h, w) }>
        s = Softmax<axis = 1>(t)
        y = ReduceSum(s, axes) }""")
    original, draw, refused = model.SerializeToString(), random.Random(0), 0
    for _ in range(600):
        data = bytearray(original)
        data[draw.randrange(len(data))] = draw.choice([0, 1, 2, 7, 8, 127, 255, draw.randrange(256)])
        (tmp_path / "m.onnx").write_bytes(data)
        try:
            differentiate(tmp_path / "m.onnx")
        except InputError:
            refused += 1
    assert 300 < refused < 600


def test_large_weights_go_beside_the_model_and_load_again(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_INLINE_BYTES", 4000)
    model = weighted()
    save_model(model, tmp_path / "m.onnx")
    assert (tmp_path / "m.onnx.data").stat().st_size == 8000
    assert (
        load_model(tmp_path / "m.onnx").graph.initializer[0].raw_data == model.graph.initializer[0].raw_data
    )
    with pytest.raises(InputError, match="pass the model's path"):
        load_model(onnx.load(tmp_path / "m.onnx", load_external_data=False))


@pytest.mark.parametrize(
    "location", ["gone.data", "../outside.data", "sub/../../outside.data", "{}/outside.data", ""]
)
def test_external_data_must_exist_inside_the_folder(tmp_path, location):
    model = weighted()
    (tmp_path / "outside.data").write_bytes(model.graph.initializer[0].raw_data)
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], location.format(tmp_path))
    model.graph.initializer[0].ClearField("raw_data")
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(InputError, match="external data"):
        load_model(tmp_path / "in" / "m.onnx")


def linked(folder, **links):
    """Saves a model with external data in `folder`, and moves its files to where `links` say."""
    folder.mkdir(parents=True)
    onnx.save(weighted(), folder / "model", save_as_external_data=True, location="data")
    for name, hops in links.items():
        path = folder / name
        for hop in hops:
            target = Path(os.path.normpath(path.parent / hop))
            target.parent.mkdir(parents=True, exist_ok=True)
            path.rename(target)
            path.symlink_to(hop)
            path = target
    return folder / "model"


@pytest.mark.parametrize(
    "links",
    [
        {"data": ["inner/d"]},
        {"model": ["../../blobs/m"], "data": ["../../blobs/d"]},
        {"model": ["../../blobs/m"], "data": ["../../blobs/d", "../../blobs/9f/d"]},
        {"model": ["../../blobs/m", "../../blobs/01/m"], "data": ["../../blobs/d", "../../blobs/9f/d"]},
    ],
    ids=["inside", "cache", "shared data", "both shared"],
)
def test_linked_external_data_opens(tmp_path, links):
    assert load_model(linked(tmp_path / "repository" / "snapshots" / "main", **links)) == weighted()


def test_external_data_may_have_a_hard_link(tmp_path):
    path = linked(tmp_path / "in")
    os.link(tmp_path / "in" / "data", tmp_path / "backup")
    assert load_model(path) == weighted()


@pytest.mark.parametrize(
    "links",
    [{"data": ["../private"]}, {"model": ["../blobs/m"], "data": ["../blobs/d", "../private"]}],
    ids=["at once", "through the cache"],
)
def test_a_link_may_not_lead_out_of_the_folder(tmp_path, links):
    with pytest.raises(InputError, match="private, which is outside the model's folder"):
        load_model(linked(tmp_path / "repository" / "main", **links))


def test_truncated_external_data_is_named(tmp_path):
    path = linked(tmp_path / "in")
    os.truncate(tmp_path / "in" / "data", 100)
    with pytest.raises(InputError, match=r"'w' is at bytes 0 to 8,000 of .* which has 100"):
        load_model(path)


def test_external_data_of_constants_and_subgraphs_is_loaded(tmp_path):
    model = load_model("""g (bool c) => (float[2] y) { y = If(c) <
        then_branch = a () => (float[2] k) { k = Constant<value = float[2] {1, 2}>() },
        else_branch = b () => (float[2] v) <float[2] w = {3, 4}> { v = Neg(w) }> }""")
    first, second = (attribute.g for attribute in model.graph.node[0].attribute)
    for tensor in first.node[0].attribute[0].t, second.initializer[0]:
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor), tensor.name))
    inline = onnx.ModelProto.FromString(model.SerializeToString())
    onnx.save(model, tmp_path / "m", save_as_external_data=True, size_threshold=0, convert_attribute=True)
    assert model != inline == load_model(tmp_path / "m")


def test_a_failed_write_leaves_the_old_file_and_no_draft(tmp_path):
    write_atomically(tmp_path / "out", "old")
    with pytest.raises(TypeError):
        write_atomically(tmp_path / "out", object())
    assert os.listdir(tmp_path) == ["out"]
    assert (tmp_path / "out").read_text() == "old"
    with pytest.raises(InputError, match="cannot write"):
        write_atomically(tmp_path / "missing" / "out", "new")


def test_stale_annotations_do_not_override_inference():
    model = load_model("g (float[N,3] x) => (float[1,3] y) <float[1,3] t> { t = Relu(x)  y = Tanh(t) }")
    types = value_types(model)
    assert [types[name].tensor_type.shape.dim[0].dim_param for name in "ty"] == ["N", "N"]
