"""The mutation tool tells caught mutants from survivors, and leaves the rules as it found them."""

import sys
from importlib import import_module
from pathlib import Path

import pytest

from gradcheck.catalog import bundled_cases

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the tool's limits need POSIX")


@pytest.fixture
def tool(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    return import_module("mutation_score")


def fates(tool, function, op, names):
    """The outcome of each mutant of a function, by its kind, against some of an operator's cases."""
    source = tool.Source(import_module(f"gradcheck.rules.{function.partition('.')[0]}"))
    hunt = tool.Hunt(
        [case for case in bundled_cases() if case.op == op and case.name in names], {source.path}
    )
    found = {m.kind: hunt.run(m).outcome for m in source.mutants() if m.name.startswith(f"{function}:")}
    assert all(probe.fingerprint() == probe.original for probe in hunt.priority)
    return found


def test_a_float32_constant_is_caught_by_its_value(tool):
    assert fates(tool, "elementwise.erf", "Erf", ["matrix"])["float32 constant"] == "wrong value"


def test_a_mutant_survives_until_a_case_sets_the_attribute(tool):
    assert fates(tool, "activations.celu", "Celu", ["matrix"])["ignored attribute"] == "same graphs"
    assert fates(tool, "activations.celu", "Celu", ["alpha-opset12"])["ignored attribute"] == "wrong value"


def test_a_line_that_no_case_executes_survives(tool):
    assert set(fates(tool, "elementwise.erf", "Exp", ["matrix"]).values()) == {"not executed"}


def test_a_runaway_is_stopped(tool, monkeypatch):
    def forever():
        while True:
            pass

    monkeypatch.setattr(tool, "CPU_SECONDS", 0.05)
    assert tool.attempt([], forever) == "exception"


def test_names_do_not_depend_on_line_numbers(tool, tmp_path, monkeypatch):
    original = import_module("gradcheck.rules.elementwise")
    names = [mutant.name for mutant in tool.Source(original).mutants()]
    moved = tmp_path / "elementwise.py"
    moved.write_text("\n" * 7 + Path(original.__file__).read_text(encoding="utf-8"), encoding="utf-8")
    monkeypatch.setattr(original, "__file__", str(moved))
    assert [mutant.name for mutant in tool.Source(original).mutants()] == names
    assert len(set(names)) == len(names)
