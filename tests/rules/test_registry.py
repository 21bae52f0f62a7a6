import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import gradcheck
from gradcheck import differentiate
from gradcheck.autodiff import operator_support
from gradcheck.backends import open_backend
from gradcheck.errors import InputError, MissingRuleError
from gradcheck.rules import differentiable_inputs, find_rule, registry


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    find_rule("Add", 18)
    monkeypatch.setattr(registry, "_RULES", {key: list(rules) for key, rules in registry._RULES.items()})
    find_rule.cache_clear()
    yield
    find_rule.cache_clear()


def custom(name, version=1, functions=""):
    header = f'<opset_import: ["" : 18, "test.rules" : {version}]>'
    return f"{header} g (double[3] x) => (double[3] y) {{ y = test.rules.{name}(x) }} {functions}"


def test_every_standard_operator_is_accounted_for_with_a_text():
    operators = [support for support in operator_support(registry.REVIEWED_OPSET) if not support.domain]
    assert [support.name for support in operators if support.kind == "missing" or not support.text] == []


def test_every_operator_that_the_standard_calls_differentiable_has_a_gradient():
    tag = onnx.defs.OpSchema.DifferentiationCategory.Differentiable
    tagged = {
        schema.name
        for schema in onnx.defs.get_all_schemas()
        if not schema.domain and any(formal.differentiation_category == tag for formal in schema.inputs)
    }
    assert [a.name for a in operator_support() if a.name in tagged and a.kind == "none"] == []


def test_an_operator_that_a_later_onnx_adds_has_no_rule_yet():
    schema = onnx.defs.OpSchema("Novelty", "", 18)
    onnx.defs.register_schema(schema)
    try:
        labels = {support.name: support.label for support in operator_support()}
    finally:
        onnx.defs.deregister_schema("Novelty", 18, "")
    assert (labels["Novelty"], labels["Add"]) == ("no rule yet", "rule")


def test_a_definition_newer_than_the_rules_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(registry, "REVIEWED_OPSET", 21)
    with pytest.raises(MissingRuleError, match=r"Sin .*version 22"):
        differentiate('<opset_import: ["" : 22]> g (float[2] x) => (float[2] y) { y = Sin(x) }')


def test_a_users_rule_is_applied_within_its_versions_and_checked():
    @gradcheck.rule("Cube", domain="test.rules", until=2)
    def cube(b, op):
        """dX = 3 dY X^2."""
        return 3 * op.cotangent * op.inputs[0] ** 2

    gradcheck.forward("Cube", domain="test.rules")(lambda x: x**3)
    assert gradcheck.gradcheck(custom("Cube"), backend="precise", order=1)
    assert operator_support()[-1].full_name == "test.rules.Cube"
    with pytest.raises(MissingRuleError, match="version 3"):
        differentiate(custom("Cube", 3))


def test_a_rule_for_a_local_function_is_used_in_place_of_its_body():
    gradcheck.rule("Snap", domain="test.rules")(lambda b, op: op.cotangent)
    function = '<domain: "test.rules", opset_import: ["" : 18]> Snap (a) => (c) { c = Round(a) }'
    with open_backend("onnxruntime") as engine:
        found = engine.run(
            differentiate(custom("Snap", 1, function)), {"x": np.full(3, 0.7), "y_grad": np.full(3, 2.0)}
        )
    assert (found["y"].tolist(), found["x_grad"].tolist()) == ([1, 1, 1], [2, 2, 2])


def test_a_rule_that_returns_no_value_is_refused():
    gradcheck.rule("Lazy", domain="test.rules")(lambda b, op: 1.0)
    with pytest.raises(InputError, match="must return"):
        differentiate(custom("Lazy"))


def test_an_operator_without_a_rule_is_differentiated_through_its_body():
    for name in ("Mish", "LogSoftmax", "ReduceL1"):
        del registry._RULES["", name]
    assert find_rule("Mish", 18).kind == "body"
    text = "g (double[N,3] x) => (double[] y) { a = Mish(x) b = LogSoftmax<axis=0>(a) y = ReduceL1(b) }"
    assert gradcheck.gradcheck(text, {"x": np.arange(6.0).reshape(2, 3) / 3}, backend="precise", order=2)


def test_settings_and_indices_are_not_differentiable_inputs():
    assert differentiable_inputs(onnx.helper.make_node("Resize", ["x", "", "scales"], ["y"]), 18) == [0]
    assert differentiable_inputs(onnx.helper.make_node("Where", ["c", "a", "b"], ["y"]), 18) == [1, 2]
    assert differentiable_inputs(onnx.helper.make_node("Greater", ["a", "b"], ["y"]), 18) == []


def test_the_operator_page_is_current():
    script = Path(__file__).parents[2] / "scripts" / "operator_docs.py"
    assert subprocess.run([sys.executable, script, "--check"], check=False).returncode == 0
