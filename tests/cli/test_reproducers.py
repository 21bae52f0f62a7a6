"""Each script is really run, in a process that cannot import gradcheck."""

import ast
import json
import os
import signal
import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import gradcheck
from gradcheck.backends.excerpt import ResultTensor
from gradcheck.numeric.precision import FLOAT32
from gradcheck.report.assertions import Close
from gradcheck.report.reproducer import save_reproducer
from gradcheck.report.reproduction import reproduction
from gradcheck.result import Result
from gradcheck.suite import Config, Record, Suite, check_for

# One process runs several scripts, since loading an engine takes longer than they do.
RUNNER = """
import json, runpy, sys
sys.modules.update(dict.fromkeys(sys.argv[1].split()))
ends = []
for script in sys.argv[2:]:
    try:
        runpy.run_path(script)
        ends.append("")
    except Exception as error:
        ends.append(f"{type(error).__name__}: {error}")
print(json.dumps(ends))
"""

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
        return [np.sin(inputs["x"])], {"x": self.gradient(np.cos(inputs["x"]), cotangents["y"])}

    def gradient(self, slope, cotangent):
        return slope * cotangent * FACTOR

class Clips(Native):
    def gradient(self, slope, cotangent):
        return slope * (cotangent if FACTOR == 1 else np.clip(cotangent, -100, 100))

class Flushes(Native):
    def gradient(self, slope, cotangent):
        return slope * cotangent * ((FACTOR == 1) | (abs(cotangent) > 1e-6))

class Widens(Native):
    def gradient(self, slope, cotangent):
        return (slope * cotangent).astype(slope.dtype if FACTOR == 1 else float)

class Kinked:
    def vjp(self, model, inputs, cotangents, wrt):
        x = inputs["x"]
        return [abs(x)], [np.where(x == 0, 0.7 if FACTOR == 1 else 2, np.sign(x)) * cotangents["y"]]

class Tied:
    def vjp(self, model, inputs, cotangents, wrt):
        shares = np.array([0.3, 0.7 if FACTOR == 1 else 1], np.float32)
        return [inputs["x"].max(keepdims=True)], [shares * cotangents["y"]]

class Raises(Native):
    def vjp(self, *arguments):
        if FACTOR != 1:
            raise ValueError("first line\\n'''\\rexit()\\n```\\n# coding: rot13")
        return super().vjp(*arguments)
"""

# An engine with a tape, whose Sin has the fault that a file names.
TAPE = """
import os, signal
import numpy as np

FAULT = open(os.path.join(os.path.dirname(__file__), "fault")).read()

class Array:
    def __init__(self, values, back=None):
        self.values, self.back, self.shape = values, back, values.shape
        self.grad = np.zeros_like(values)

    def __neg__(self):
        return Array(-self.values, lambda seed: self.backward(-seed))

    def backward(self, seed):
        self.grad = self.grad + seed
        if self.back:
            self.back(seed)

def sin(x):
    def back(seed):
        if FAULT == "crash":
            os.kill(os.getpid(), signal.SIGSEGV)
        if FAULT == "exception":
            raise ValueError("no way back")
        x.backward(seed * np.cos(x.values) * (2 if FAULT == "value" else 1))

    if FAULT == "forward crash":
        os.kill(os.getpid(), signal.SIGSEGV)
    return Array(np.sin(x.values), back)
"""
TABLE = """
import tape
from gradcheck import OperatorTable

def vjp(f, inputs, cotangents):
    outputs = f(*inputs)
    for y, seed in zip(outputs, cotangents):
        y.backward(seed.values)
    return outputs, [tape.Array(x.grad) for x in inputs]

class Sin:
    def __call__(self, x):
        return tape.sin(x)

def table(row):
    return OperatorTable({"Sin": row}, array=tape.Array, to_numpy=lambda x: x.values, vjp=vjp, nests=False)

plain, opaque = table(lambda x: -tape.sin(-x)), table(Sin())
"""


def ends(*scripts, hidden="gradcheck", python=sys.executable):
    """For each script, the exception that it raises, or "". If the process dies, its status."""
    command = [python, "-c", RUNNER, hidden, *(str(Path(script).resolve()) for script in scripts)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path.cwd().parent)
    return done.returncode or json.loads(done.stdout.splitlines()[-1])


def reproduce(cli, backend, op):
    saving = "--reduce-seconds", "0", "--reproducers", "out"
    cli(
        "run",
        "--backend",
        backend,
        "--cases",
        "cases",
        "--include",
        f"{op}/c/float32",
        "--jobs",
        "1",
        *saving,
    )
    return Path(f"out/{op}_c_float32.py")


@pytest.mark.parametrize(
    ("backend", "op", "words"),
    [
        ("Runtime", "Sin", "AssertionError: \nNot equal to tolerance"),
        ("Remembers", "Sin", "AssertionError: \nNot equal to tolerance"),
        ("Native", "Sin", "AssertionError: \nNot equal to tolerance"),
        ("Clips", "Sin", "AssertionError"),
        ("Flushes", "Sin", "AssertionError"),
        ("Widens", "Sin", "AssertionError: \nItems are not equal"),
        ("Kinked", "Abs", "AssertionError: 2.0"),
        ("Tied", "ReduceMax", "AssertionError: \nNot equal to tolerance"),
        ("Raises", "Sin", "ValueError: first line"),
    ],
)
def test_a_script_fails_until_the_backend_is_mended(cli, backend, op, words):
    Path("engines.py").write_text(ENGINES)
    Path("cases/Abs.toml").write_text(
        '[[case]]\nname = "c"\ngraph = "y = Abs(x)"\ninputs.x = {values = [0.0, 1.0]}'
    )
    Path("cases/ReduceMax.toml").write_text(
        '[[case]]\nname = "c"\ngraph = "y = ReduceMax(x)"\ninputs.x = {values = [1.0, 1.0]}'
    )
    script = reproduce(cli, f"engines:{backend}", op)
    assert ends(script)[0].startswith(words)
    Path("mended").touch()
    assert ends(script) == [""]
    report = script.with_suffix(".md").read_text()
    assert script.read_text() in report and "\r" not in report
    assert ("````text\nValueError: first line" in report) == (backend == "Raises")


@pytest.mark.parametrize(
    ("fault", "end"),
    [("value", "AssertionError"), ("exception", "ValueError"), ("crash", None), ("forward crash", None)],
)
def test_a_tables_script_has_only_the_engines_calls(cli, fault, end):
    for name, text in {"tape.py": TAPE, "table.py": TABLE, "fault": fault}.items():
        Path(name).write_text(text)
    script = reproduce(cli, "table:plain", "Sin")
    assert "tape.sin(-x)" in script.read_text()
    script = script.replace(script.name)
    command = [sys.executable, "-c", f"import sys; sys.path.append({os.getcwd()!r})\n{RUNNER}"]

    def run():
        return subprocess.run([*command, "gradcheck onnx table", script], capture_output=True, text=True)

    failing = run()
    assert failing.stdout.startswith(f'["{end}') if end else failing.returncode == -signal.SIGSEGV
    Path("fault").write_text("")
    assert run().stdout == '[""]\n'


def test_large_arrays_lie_beside_the_script(cli):
    Path("engines.py").write_text(ENGINES)
    Path("cases/Sin.toml").write_text('[[case]]\nname = "c"\ngraph = "y = Sin(x)"\ninputs.x = [300]')
    script = reproduce(cli, "engines:Native", "Sin")
    assert script.with_suffix(".npz").exists() and ends(script)[0].startswith("AssertionError")
    Path("mended").touch()
    assert ends(script) == [""]


def test_a_training_step_gets_a_script(cli):
    Path("engines.py").write_text(ENGINES)
    selection = "--include", "Training/mlp-sgd/float32", "--reduce-seconds", "0"
    cli("run", "--backend", "engines:Runtime", *selection, "--reproducers", "out")
    (script,) = Path("out").glob("*.py")
    assert ends(script)[0].startswith("AssertionError")
    Path("mended").touch()
    assert ends(script) == [""]


def test_a_row_that_cannot_be_recorded_gets_a_script_that_imports_the_table_and_says_so(cli):
    for name, text in {"tape.py": TAPE, "table.py": TABLE, "fault": "value"}.items():
        Path(name).write_text(text)
    script = reproduce(cli, "table:opaque", "Sin")
    assert "This imports the backend" in script.read_text()
    assert ends(script, hidden="")[0].startswith("AssertionError")
    Path("fault").write_text("")
    assert ends(script, hidden="") == [""]


@pytest.mark.parametrize(
    ("backend", "version", "mode", "names"),
    [
        ("mlx", "0.32.", "native", "Celu/large PRelu/kink ScatterND/ties-max Tanh/overflow-second-order"),
        ("mlx", "0.32.", "forward", "Div/large-divisor Elu/large Gemm/required-bias PRelu/kink"),
        ("torch", "2.13.", "native", "Det/singular"),
        ("torch", "2.13.", "forward", "Det/singular"),
        ("jax", "0.10.", "native", "Div/large-divisor"),
    ],
)
def test_a_frameworks_fault_fits_in_thirty_lines_of_its_own_api(project, backend, version, mode, names):
    pytest.importorskip(backend)
    ids = tuple(f"{name}/float32" for name in names.split())
    with Suite(Config(backend=backend, mode=mode, include=ids)) as suite:
        if not suite.engine.version.startswith(version):
            pytest.skip(f"the faults are known in {backend} {version}")
        scripts = []
        for task in suite.tasks:
            check, record = check_for(task.case, task.dtype, 0), suite.examine(task, "static")
            found = reproduction(suite, check, "static", record)
            scripts.append(save_reproducer(found, suite, Path(f"script{len(scripts)}")))
    assert max(len(script.read_text().splitlines()) for script in scripts) <= 30
    found = ends(*scripts, hidden="gradcheck onnx")
    assert [end.partition(":")[0] for end in found] == ["AssertionError"] * len(ids), found


@pytest.mark.parametrize(
    ("backend", "mode", "module"),
    [
        ("onnxruntime", "lowered", "onnxruntime"),
        ("reference", "lowered", "onnx"),
        ("tract", "lowered", "tract"),
        ("opencv", "lowered", "cv2"),
        ("openvino", "lowered", "openvino"),
        ("iree", "lowered", "iree"),
        ("tvm", "lowered", "tvm"),
        ("tvm", "native", "tvm"),
        ("onnx-ad", "native", "onnx_ad"),
        ("onnx-ad", "forward", "onnx_ad"),
        ("onnxsim", "native", "onnxsim"),
        ("tinygrad", "lowered", "tinygrad"),
        ("tinygrad", "native", "tinygrad"),
        ("onnx2torch", "native", "onnx2torch"),
        ("onnx2pytorch", "native", "onnx2pytorch"),
        ("ort-training", "native", None),
        ("mxnet", "native", None),
        ("singa", "native", None),
    ],
)
def test_a_built_in_engines_calls_give_its_derivative(project, backend, mode, module):
    python = None if module else os.environ.get(f"GRADCHECK_{backend.upper().replace('-', '_')}_PYTHON")
    if not (find_spec(module) if module else python):
        pytest.skip(f"{backend} is not installed")
    Path("cases/Tanh.toml").write_text('[[case]]\nname = "c"\ngraph = "y = Tanh(x)"\ninputs.x = [3]')
    config = Config(backend=backend, mode=mode, python=python, cases=Path("cases"), ops=("Tanh",), quick=True)
    with Suite(config) as suite:
        check = check_for(suite.tasks[0].case, "float32", 0)
        record = Record("Tanh/c/float32", "Tanh", "float32", Result("error", "timeout"))
        found = reproduction(suite, check, "static", record)
        seed = found.call.seeds.get("x", check.problem.cotangents["y"])
        slope = seed / np.cosh(check.problem.variables["x"]) ** 2
        tensor = {"lowered": ("output", "x_grad"), "native": ("gradient", "x"), "forward": ("tangent", "y")}
        call = replace(found.call, wanted=[ResultTensor(*tensor[mode])], is_fatal=False)
        scripts = []
        for expected in (slope, slope * 1.01):
            assertions = [Close(call.wanted[0], expected, np.full(3, 1e-4), FLOAT32)]
            posed = replace(found, call=call, assertions=assertions)
            scripts.append(save_reproducer(posed, suite, Path(f"script{len(scripts)}")))
    right, wrong = ends(*scripts, python=python or sys.executable)
    assert right == "" and wrong.startswith("AssertionError")


def test_the_calls_of_an_engine_that_may_be_absent_are_python():
    tree = ast.parse((Path(gradcheck.__file__).parent / "backends/adapters/singa.py").read_text())
    parts = [node.value.value for node in tree.body if "_SCRIPT = " in ast.unparse(node)]
    assert len(parts) == 2 and ast.parse("".join(parts))
