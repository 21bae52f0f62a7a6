"""Each script is really run, in a process that cannot import gradcheck."""

import ast
import builtins
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from gradcheck.backends import BUILTINS
from gradcheck.report.reproducer import save_reproducer
from gradcheck.report.reproduction import reproduction
from gradcheck.report.standalone import opening
from gradcheck.result import Result
from gradcheck.suite import Config, Record, Suite, check_for

WITHOUT_GRADCHECK = "import runpy, sys; sys.modules['gradcheck'] = None; runpy.run_path(sys.argv[1])"

ENGINES = """
import os
import numpy as np
from onnx.reference import ReferenceEvaluator

FACTOR = 1 if os.path.exists(os.path.join(os.path.dirname(__file__), "mended")) else 1.01

class Runtime:
    def prepare(self, model):
        self.evaluator = ReferenceEvaluator(model)
        return self

    def run(self, inputs):
        *others, last = self.evaluator.run(None, dict(zip(self.evaluator.input_names, inputs)))
        return [*others, last * last.dtype.type(FACTOR)]

class Remembers(Runtime):
    def prepare(self, model):
        self.evaluator, self.first = ReferenceEvaluator(model), None
        return self

    def run(self, inputs):
        feeds = dict(zip(self.evaluator.input_names, inputs))
        self.first = (FACTOR != 1 and self.first) or self.evaluator.run(None, feeds)
        return self.first

class Native:
    def vjp(self, model, inputs, cotangents, wrt):
        return [np.sin(inputs["x"])], {"x": np.cos(inputs["x"]) * cotangents["y"] * FACTOR}

class Kinked:
    def vjp(self, model, inputs, cotangents, wrt):
        x = inputs["x"]
        return [abs(x)], [np.where(x == 0, 0.7 if FACTOR == 1 else 2, np.sign(x)) * cotangents["y"]]

class Raises(Native):
    def vjp(self, *arguments):
        assert FACTOR == 1, "first line\\n'''\\rexit()"
        return super().vjp(*arguments)
"""


def run(script):
    command = [sys.executable, "-c", WITHOUT_GRADCHECK, str(Path(script).resolve())]
    return subprocess.run(command, capture_output=True, text=True, cwd=Path.cwd().parent)


@pytest.mark.parametrize(
    ("backend", "op", "words"),
    [
        ("Runtime", "Sin", "x_grad[0]: expected"),
        ("Remembers", "Sin", "y[0]: expected"),
        ("Native", "Sin", "gradient of x[0]: expected"),
        ("Kinked", "Abs", "no valid subgradient"),
        ("Raises", "Sin", "AssertionError: first line"),
    ],
)
def test_a_script_fails_until_the_backend_is_mended(cli, backend, op, words):
    Path("engines.py").write_text(ENGINES)
    Path("cases/Abs.toml").write_text(
        '[[case]]\nname = "c"\ngraph = "y = Abs(x)"\ninputs.x = {values = [0.0, 1.0]}'
    )
    cli(
        "run",
        "--backend",
        f"engines:{backend}",
        "--cases",
        "cases",
        "--op",
        op,
        "--quick",
        "--reproducers",
        "out",
    )
    failing = run(f"out/{op}_c_float32.py")
    assert failing.returncode == 1
    assert words in failing.stdout + failing.stderr
    Path("mended").touch()
    assert run(f"out/{op}_c_float32.py").stdout == "right\n"


@pytest.mark.parametrize(
    ("backend", "mode", "module"),
    [
        ("onnxruntime", "lowered", "onnxruntime"),
        ("reference", "lowered", "onnx"),
        ("tract", "lowered", "tract"),
        ("onnx-ad", "native", "onnx_ad"),
        ("tinygrad", "native", "tinygrad"),
        ("torch", "native", "torch"),
        ("torch", "forward", "torch"),
        ("jax", "forward", "jax"),
        ("onnx2torch", "native", "onnx2torch"),
    ],
)
def test_a_script_carries_a_built_in_adapter(project, backend, mode, module):
    if not find_spec(module):
        pytest.skip(f"{module} is not installed")
    with Suite(Config(backend, mode, cases=Path("cases"), ops=("Exp",), quick=True)) as suite:
        record = Record("Exp/c/float32", "Exp", "float32", Result("fail", "wrong-value"))
        found = reproduction(suite, check_for(suite.tasks[0].entry, "float32", 0), "static", record)
        save_reproducer(found, suite.config, record.result, Path("script"))
    done = run("script.py")
    assert done.stdout == "right\n", done.stderr


@pytest.mark.parametrize("mode", ["native", "forward"])
def test_a_frameworks_script_shows_its_fault_with_one_row_of_the_table(cli, mode):
    if not pytest.importorskip("torch").__version__.startswith("2.13."):
        pytest.skip("the fault is known in torch 2.13")
    cli(
        "run",
        "--backend",
        "torch",
        "--mode",
        mode,
        "--include",
        "Det/singular/float32",
        "--reproducers",
        "out",
    )
    done = run("out/Det_singular_float32.py")
    assert done.returncode == 1 and ", got 0" in done.stdout, done.stdout + done.stderr
    assert "torch.sin" not in Path("out/Det_singular_float32.py").read_text()


@pytest.mark.parametrize("backend", sorted(BUILTINS.keys() - {"precise", "reference"}))
def test_an_inlined_adapter_defines_each_name_that_it_uses_and_only_one_way(backend):
    tree = ast.parse(opening(Config(backend), plain_types=False))
    defined = [node.name for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    assert len(defined) == len(set(defined))
    assert not set(defined) & {"model", "inputs", "cotangents", "wrt", "named", "expected", "results"}
    known, used = set(dir(builtins)), set()
    for node in ast.walk(tree):
        assert not (isinstance(node, ast.ImportFrom) and node.module.startswith("gradcheck"))
        if isinstance(node, ast.Name):
            (used if isinstance(node.ctx, ast.Load) else known).add(node.id)
        known |= {(getattr(node, key, None) or "").partition(".")[0] for key in ("name", "asname", "arg")}
    assert used <= known
