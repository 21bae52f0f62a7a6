import sys
from pathlib import Path

import onnx
import pytest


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
