"""Each loader that we wrote either reads a damaged file or refuses it by name. Nothing else comes out.

The damage is seeded. GRADCHECK_FUZZ_ROUNDS=20000 makes a longer search.
"""

import copy
import io
import json
import os
import random
import re
import tomllib
from contextlib import suppress

import numpy as np
import onnx
import pytest
import tomlkit

from gradcheck import InputError, Result, differentiate, lower
from gradcheck.backends.isolation import protocol
from gradcheck.catalog import instantiate, read_cases
from gradcheck.catalog.feeds import read_feeds
from gradcheck.check.inputs import complete_inputs, take_inputs
from gradcheck.errors import GarbledError
from gradcheck.graph import load_model
from gradcheck.report import html, junit, markdown
from gradcheck.report import json as report
from gradcheck.report.terminal import show_run
from gradcheck.result import Mismatch
from gradcheck.suite import BackendInfo, Record, Run, Skipped, read_config

ROUNDS = int(os.environ.get("GRADCHECK_FUZZ_ROUNDS", "250"))
ODD_VALUES = [0, -1, 2**63, 0.5, 1e308, float("nan"), float("inf"), True, "", "x", "*", "[", "\0", "é", "1/0"]
ODD_VALUES += [[], [[]], [0], [-1, 2**40], [1, "a"], [[1], 2], {}, {"": {}}, [{}]]
ODD_WORDS = [b"0", b"-1", b"9" * 30, b"1e999", b'""', b"x", b"y", b"int64", b"string", b"seq(", b"]", b"\xff"]

TEXT = """<ir_version: 8, opset_import: ["" : 18]>
g (float[N, 2] x, int64[2] rows, bool flag) => (float[2, 2] y) <float[2, 2] w = {1, 2, 3, 4}> {
    picked = Gather<axis = 0>(x, rows)
    h = Gemm<alpha = 0.5, transB = 1>(picked, w)
    y = If(flag) <then_branch = a () => (p) { p = Softmax<axis = 1>(h) },
        else_branch = b () => (q) { q = Relu(h) }>
}"""
MODEL = load_model(TEXT)
FEEDS = {"x": np.float32([[1, 2], [3, 4]]), "rows": np.int64([1, 0]), "flag": np.array(True)}
CONFIG = """
backend = "precise"
mode = "lowered"
suite = 1
max_opset = 21
dtypes = ["float32"]
include = ["Conv/*"]
exclude = []
timeout = 1.5
seed = 3
unsupported = "skip"
[[expect]]
cases = "Conv/*"
status = "fail"
reason = "nan"
strict = false
why = "pads"
"""
CASES = """
[[case]]
name = "rows"
each.axis = [0, 1]
opset = [13, 18]
tags = ["edge"]
graph = "z = Gather<axis = $axis>(x, i) y = Mul(z, w)"
inputs.x = { shape = [2, 2], range = [1, 2], scale = 2, symbolic = ["N", 2] }
inputs.w = { values = [1.5, 2.5], shape = [2] }
constants.i = [1, 0]
"""


def damaged_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at, length = rng.randrange(len(data)), rng.choice([0, 1, 1, 1, 4])
        data[at : at + length] = rng.randbytes(rng.choice([length, length, length, 1]))
    return bytes(data[: rng.randrange(len(data))] if rng.random() < 0.1 else data)


def damaged_words(data, rng):
    parts = re.split(rb"(\w+)", data)
    parts[rng.randrange(1, len(parts), 2)] = rng.choice([*ODD_WORDS, *parts[1::2]])
    return b"".join(parts)


def damaged_tree(document, rng, odd=ODD_VALUES):
    """One entry, at any depth, is replaced or dropped."""
    document = copy.deepcopy(document)
    parents, places = [document], []
    for parent in parents:
        for key, child in parent.items() if isinstance(parent, dict) else enumerate(parent):
            places.append((parent, key))
            if isinstance(child, dict | list):
                parents.append(child)
    parent, key = rng.choice(places)
    if rng.random() < 0.1:
        del parent[key]
    else:
        parent[key] = rng.choice(odd)
    return document


def damaged_json(data, rng):
    return json.dumps(damaged_tree(json.loads(data), rng, [*ODD_VALUES, None, "\ud800"])).encode()


def damaged_toml(data, rng):
    return tomlkit.dumps(damaged_tree(tomllib.loads(data.decode()), rng)).encode()


def saved(save, *arrays, **named):
    save(stream := io.BytesIO(), *arrays, **named)
    return stream.getvalue()


def sample_report():
    mismatch = Mismatch(name="x", index=(1,), shape=(2,), expected=1.0, allowed=0.1, actual=2.0, pattern=None)
    records = (
        Record("Sin/a/float32", "Sin", "float32", Result("pass", judged=2), True),
        Record(
            "Sin/b/float32", "Sin", "float32", Result("fail", "nan", "NaN", mismatch), False, rerun="again"
        ),
    )
    run = Run(
        BackendInfo("toy", "1", "native"), records, (Skipped("Sin/c/float32", "too new"),), shard=(1, 2)
    )
    return report.render(run).encode()


def use_model(path):
    model = load_model(path)
    with suppress(InputError):
        complete_inputs(model, {}, {}, seed=0)
    differentiate(lower(model))


def use_feeds(path):
    take_inputs(MODEL, read_feeds([str(path)], MODEL))


def use_cases(path):
    case = read_cases(path)[0]
    instantiate(case, case.dtypes[0], avoid_kinks=False).posed("symbolic")


def use_report(path):
    run = report.load(path)
    report.render(run)
    junit.render(run)
    markdown.render([run])
    html.render([run])
    show_run(run)


SAMPLES = {
    "model.onnx": (MODEL.SerializeToString(), use_model, [damaged_bytes]),
    "model.onnxtxt": (TEXT.encode(), use_model, [damaged_words, damaged_words, damaged_bytes]),
    "inputs.json": (
        json.dumps({k: x.tolist() for k, x in FEEDS.items()}).encode(),
        use_feeds,
        [damaged_json],
    ),
    "inputs.npz": (saved(np.savez_compressed, **FEEDS), use_feeds, [damaged_bytes]),
    "x.npy": (saved(np.save, FEEDS["x"]), use_feeds, [damaged_bytes, damaged_words]),
    "x.pb": (onnx.numpy_helper.from_array(FEEDS["x"], "x").SerializeToString(), use_feeds, [damaged_bytes]),
    "a.gradcheck.toml": (CONFIG.encode(), read_config, [damaged_toml, damaged_toml, damaged_bytes]),
    "Gather.toml": (CASES.encode(), use_cases, [damaged_toml, damaged_words]),
    "report.json": (sample_report(), use_report, [damaged_json]),
}


@pytest.mark.parametrize("name", SAMPLES)
def test_a_damaged_file_is_read_or_refused(tmp_path, name):
    data, use, damages = SAMPLES[name]
    path, rng = tmp_path / name, random.Random(name)
    path.write_bytes(data)
    use(path)
    refused = 0
    for _ in range(ROUNDS):
        path.write_bytes(rng.choice(damages)(data, rng))
        try:
            use(path)
        except InputError:
            refused += 1
        except Exception as error:
            error.add_note(f"{name} held {path.read_bytes()!r}")
            raise
    assert refused > ROUNDS / 10


def test_a_damaged_message_from_a_worker_is_read_or_refused():
    values = FEEDS | {"text": np.array(["a", b"b"], object), "map": {1: [np.ones(1)]}}
    sent = io.BytesIO()
    protocol.send(protocol.with_parts({"attached": []}, outputs=values), sent.write)
    line, _, buffers = sent.getvalue().partition(b"\n")
    rng, refused = random.Random(0), 0
    for _ in range(4 * ROUNDS):
        reframed = rng.choice([damaged_json, damaged_words])(line, rng) + b"\n" + buffers
        stream = io.BytesIO(rng.choice([reframed, damaged_bytes(sent.getvalue(), rng)]))
        try:
            message = protocol.message_of(stream.readline())
            protocol.read_attached(message, stream, 2**20)
            protocol.values_in(message, "outputs")
        except (GarbledError, EOFError):
            refused += 1
    assert refused > ROUNDS
