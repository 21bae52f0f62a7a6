"""A fault with a known trigger comes back as one cause that names it."""

from importlib import import_module
from pathlib import Path

import pytest

pytest.importorskip("torch")


@pytest.mark.parametrize(
    "name",
    ["group-norm-rank", "pad-axes", "gemm-without-c", "returned-twice", "scatter-ties", "negative-steps"],
)
def test_a_planted_fault_is_one_cause_that_names_its_trigger(monkeypatch, name):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    planted = import_module("planted_causes")
    (title,) = planted.titles(planted.FAULTS[name], exclude=("*/sized-*",), poses=("static",))
    assert planted.FAULTS[name].words in title
