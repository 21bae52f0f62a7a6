"""The example in docs/training.md does what the page says."""

import re
from pathlib import Path

import pytest


def test_the_digits_example_passes_95_percent(tmp_path, monkeypatch):
    pytest.importorskip("sklearn")
    page = (Path(__file__).parents[2] / "docs" / "training.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0], names)
    assert names["accuracy"] > 0.95
