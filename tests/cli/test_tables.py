"""Tables from the command line: the starting file, and TensorFlow.js behind the protocol."""

import json
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pytest

from gradcheck.backends.isolation import protocol

TFJS = Path(__file__).parents[2] / "examples" / "tfjs"


def test_the_starting_table_runs_and_its_report_is_short(cli, project):
    assert cli("init", "--table", "my_table.py").status == 0
    run = cli("run", "--backend", "my_table:backend", "--quick", "--jobs", "1")
    assert run.status == 0 and len(run.out.splitlines()) < 20
    assert (
        "operators unsupported in every case" in run.out and "second derivatives were not tested" in run.out
    )


def test_every_commented_row_of_the_starting_table_is_valid(cli, project):
    cli("init", "--table", "my_table.py")
    scope = {}
    exec((project / "my_table.py").read_text().replace('    # "', '    "'), scope)
    assert len(scope["backend"].rows) > 130


@pytest.mark.parametrize(
    ("name", "words"), [("toy.py", "exists"), ("numpy.py", "would hide"), ("a-b.py", "module")]
)
def test_a_starting_table_replaces_and_hides_nothing(cli, name, words):
    refused = cli("init", "--table", name)
    assert refused.status == 2 and words in refused.err


@pytest.mark.skipif(not (TFJS / "node_modules").exists(), reason=f"run npm install in {TFJS.name}")
def test_the_tfjs_example_finds_its_faults(cli, results):
    command = shlex.join(["node", str(TFJS / "engine.mjs")])
    cli("run", "--command", command, "--quick", "--jobs", "1", "--reduce-seconds", "0", "--json", "run.json")
    found = {result["id"].removesuffix("/float32"): result for result in results("run.json")}
    wrong = (
        "CumSum/square-axis0",
        "ReduceMax/ties",
        "Pow/constant-zero",
        "Div/large-divisor",
        "Exp/second-order",
    )
    raising = "Max/broadcast", "MatMul/batch-matrix", "ReduceProd/dropped-axes"
    assert [found[name]["status"] for name in (*wrong, *raising)] == 5 * ["fail"] + 3 * ["error"]
    assert found["Sin/second-order"]["status"] == "pass" and found["Sin/second-order"]["nested"]
    # The rows compute what ONNX does. `tf.logSumExp` of nothing but -inf is NaN by itself.
    outputs = [name for name, result in found.items() if result["reason"] == "forward"]
    assert outputs == ["ReduceLogSumExp/fully-masked/float32/beyond"]
    assert len({result["op"] for result in found.values() if result["status"] == "pass"}) >= 45


@pytest.mark.skipif(not (TFJS / "node_modules").exists(), reason=f"run npm install in {TFJS.name}")
@pytest.mark.parametrize("name", ["CumSum/square-axis0", "Exp/second-order"])
def test_the_requests_of_a_reproducer_show_the_fault_of_a_program_that_takes_graphs(cli, name):
    words = ["node", str(TFJS / "engine.mjs")]
    selection = "--mode", "native", "--include", f"{name}/float32", "--reduce-seconds", "0"
    cli("run", "--command", shlex.join(words), *selection, "--reproducers", "out")
    (folder,) = Path("out").iterdir()
    done = subprocess.run(words, input=(folder / "requests.jsonl").read_bytes(), capture_output=True)
    gradients = protocol.values_in(json.loads(done.stdout.splitlines()[1]), "gradients")
    ((tensor, expected),) = json.loads((folder / "expected.json").read_text()).items()
    error = np.abs(gradients[tensor.removeprefix("gradient of ")] - expected["value"])
    assert (error > expected["allowed"]).any()
