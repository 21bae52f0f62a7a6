"""The judge verifies tangents, Jacobians and Hessians on a case of each operator. The script takes all."""

import math
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import pytest

from gradcheck.catalog import bundled_cases, installed_opset

KINDS = ("jacobian", "jvp", "hessian")
CASES = [case for case in bundled_cases() if case.opset <= installed_opset() and not case.min_onnx]


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    return import_module("check_derivatives")


def smallest(op):
    cases = [case for case in CASES if case.op == op]
    plain = [case for case in cases if not case.tags - {"beyond-spec"}] or cases
    return min(plain, key=lambda case: sum(math.prod(tensor.shape or ()) for tensor in case.inputs.values()))


@pytest.mark.parametrize("op", sorted({case.op for case in CASES}))
def test_every_kind_of_derivative_passes(op, script):
    found = script.verdicts(smallest(op))
    assert {kind: result.status for kind, result in found.items()} == dict.fromkeys(KINDS, "pass"), found


def test_a_bfloat16_output_has_a_loss_at_any_opset(script):
    case = next(
        case for case in CASES if case.op == "Identity" and "bfloat16" in case.dtypes and not case.tags
    )
    assert script.verdicts(replace(case, dtypes=("bfloat16",)))["hessian"].status == "pass"


def test_a_wrong_rule_fails_each_kind(script, monkeypatch):
    from gradcheck.rules import registry

    assert registry.has_rule("Sinh", "")

    monkeypatch.setattr(registry, "_RULES", {key: list(rules) for key, rules in registry._RULES.items()})
    registry.slope("Sinh")(lambda b, x, y: b.Cosh(x) * 1.01)
    registry.slope("Cosh")(lambda b, x, y: b.Sinh(x) * 1.1)
    try:
        assert {
            kind: result.status for kind, result in script.verdicts(smallest("Sinh")).items()
        } == dict.fromkeys(KINDS, "fail")
    finally:
        registry.find_rule.cache_clear()
