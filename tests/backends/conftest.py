import functools
import importlib.util
import os
import shutil
import sys
from importlib import metadata
from pathlib import Path

import onnx
import pytest

from gradcheck.backends import BUILTINS, open_backend


def is_installed(builtin):
    return any(any(metadata.distributions(name=name)) for name in builtin.distributions)


@pytest.fixture(scope="session")
def engines():
    """Opens a real engine once, or skips. One in another interpreter is named by GRADCHECK_<NAME>_PYTHON."""
    opened = []

    @functools.cache
    def engine(name, mode):
        python = None
        if BUILTINS[name].own_interpreter:
            variable = f"GRADCHECK_{name.upper().replace('-', '_')}_PYTHON"
            python = os.environ.get(variable) or pytest.skip(f"{variable} is not set")
        elif not is_installed(BUILTINS[name]):
            pytest.skip(f"{name} is not installed")
        if name.startswith("onnx2") and not importlib.util.find_spec("torch"):
            pytest.skip("torch is not installed")
        if name == "tinygrad" and not shutil.which(os.environ.get("CC", "clang")):
            pytest.skip("clang is not installed")
        opened.append(open_backend(name, mode, isolated=True, python=python, timeout=300))
        return opened[-1]

    yield engine
    for each in opened:
        each.close()


@pytest.fixture
def parse():
    def parse(text, opset=18):
        return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> g {text}')

    return parse


@pytest.fixture
def samples(monkeypatch):
    """Work in the directory of the sample backends, which is not on the path."""
    monkeypatch.chdir(Path(__file__).parent / "samples")
    monkeypatch.setattr(sys, "path", list(sys.path))
