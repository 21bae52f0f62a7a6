"""A small project: three case files, and an engine with gradients of its own, right and wrong."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from gradcheck.cli import main

ENGINE = """
import os, time
import numpy as np

class Right:
    version = "1.0"
    functions = {"Exp": (np.exp, np.exp), "Sin": (np.sin, np.cos), "Sinh": (np.sinh, np.cosh)}

    def vjp(self, model, inputs, cotangents, wrt):
        self.before(op := model.graph.node[0].op_type)
        function, slope = self.functions[op]
        return {"y": function(inputs["x"])}, {"x": cotangents["y"] * slope(inputs["x"])}

    def before(self, op):
        pass

class WrongSin(Right):
    functions = {**Right.functions, "Sin": (np.sin, lambda x: -np.cos(x))}

class Nothing(Right):
    def before(self, op):
        raise NotImplementedError(op)

class Hangs(Right):
    def before(self, op):
        if op == "Sinh":
            open(f"hanging-{os.getpid()}-{os.getppid()}", "w").close()
            time.sleep(600)
"""


@dataclass
class Invocation:
    status: int
    out: str
    err: str


@pytest.fixture
def project(tmp_path, monkeypatch):
    root = tmp_path / "my project"
    (root / "cases").mkdir(parents=True)
    (root / "toy.py").write_text(ENGINE)
    for op in ("Exp", "Sin", "Sinh"):
        (root / "cases" / f"{op}.toml").write_text(
            f'[[case]]\nname = "c"\ngraph = "y = {op}(x)"\ninputs.x = [3]'
        )
    monkeypatch.chdir(root)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delenv("GRADCHECK_JOBS", raising=False)
    return root


@pytest.fixture
def cli(project, capsys):
    def invoke(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(arguments)
        return Invocation(stop.value.code, *capsys.readouterr())

    return invoke


@pytest.fixture
def results():
    return lambda path: json.loads(Path(path).read_text())["results"]
