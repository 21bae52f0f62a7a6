"""An operator's kernel, rule, cases, strategy and rows are filed under one family name."""

import ast
import inspect
from pathlib import Path

import pytest
from hypothesis import given, settings

from gradcheck.backends.adapters import frameworks
from gradcheck.catalog import bundled_cases
from gradcheck.catalog.strategies.draft import RECIPES
from gradcheck.oracle.registry import KERNELS
from gradcheck.rules import find_rule
from gradcheck.rules.registry import REVIEWED_OPSET
from gradcheck.strategies import cases, families

# Its kernel and rule are a loop's, and its strategy builds sequences.
IN_TWO_FAMILIES = {"SequenceMap": {"control", "sequence"}}


def family_of(function, package):
    """None for a function from elsewhere, as a kernel that is one of the special functions."""
    module = inspect.unwrap(getattr(function, "func", function)).__module__
    return module.partition(f"gradcheck.{package}.")[2].partition(".")[0] or None


def filed_under(op):
    found = {bundled_cases(op)[0].path.parent.name, family_of(RECIPES[op][0], "catalog.strategies")}
    if ("", op) in KERNELS:
        found.add(family_of(KERNELS["", op].function, "oracle.ops"))
    if function := find_rule(op, REVIEWED_OPSET).function:
        found.add(family_of(function, "rules"))
    return found - {None}


def test_each_operator_has_one_family():
    found = {op: filed_under(op) for ops in families().values() for op in ops if op != "graphs"}
    assert {op: names for op, names in found.items() if len(names) > 1} == IN_TWO_FAMILIES


@pytest.mark.parametrize("framework", ["torch", "jax", "mlx"])
def test_a_frameworks_rows_stand_in_their_families_and_all_reach_its_table(framework):
    """From the source, since the framework may be absent."""
    module = ast.parse(Path(frameworks.__file__).with_name(f"{framework}_rows.py").read_text())
    sections = {node.target.id: node.value for node in module.body if isinstance(node, ast.AnnAssign)}
    joined = [name.id for name in sections.pop("ROWS").values]
    assert joined == list(sections)
    for section, rows in sections.items():
        for op in RECIPES.keys() & {key.value for key in rows.keys}:
            assert filed_under(op) == {section.lower()}, op


@pytest.mark.parametrize(("family", "group"), [("pools", "windows"), ("losses", "layers")])
def test_a_family_of_a_group_can_be_fuzzed_alone(family, group):
    @settings(max_examples=10, database=None, deadline=None)
    @given(cases(family))
    def check(case):
        assert case.op in families()[group]
        assert filed_under(case.op) == {family}

    check()
