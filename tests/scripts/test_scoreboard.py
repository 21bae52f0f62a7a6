"""The scoreboard's cross-check tells a real failure from a false one, and its list of faults is in order."""

import tomllib
from importlib import import_module
from pathlib import Path

import pytest

from gradcheck.catalog import STATIC, bundled_cases
from gradcheck.result import Result
from gradcheck.suite import Record, Task
from gradcheck.suite.selection import bundled_entries


@pytest.fixture
def columns(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    return import_module("scoring.columns")


def test_only_a_failure_that_repeats_is_confirmed(columns):
    pytest.importorskip("onnx_ad")
    accused = [
        (Record(case.op, case.op, "float32", Result("fail")), Task(case, "float32", (STATIC,)), STATIC)
        for case in bundled_cases()
        if (case.op, case.name) in (("Add", "broadcast"), ("Det", "size-n3"))
    ]
    outcomes = import_module("scoring.cross_check").cross_check(columns.Column("onnx-ad", "native"), accused)
    assert outcomes == {"Add": "not-repeated", "Det": "confirmed"}


def test_each_listed_fault_belongs_to_a_backend_and_names_a_bundled_case(columns):
    names = [f"{case.op}/{case.name}" for case in bundled_entries()]
    backends = tomllib.loads(columns.FAULTS.read_text(encoding="utf-8"))
    assert backends.keys() <= {column.backend for column in columns.COLUMNS}
    for fault in (fault for backend in backends for fault in columns.listed_faults(backend)):
        assert any(columns.matches(fault.cases[0], name) for name in names), fault
