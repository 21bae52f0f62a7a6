"""Lowered optimizers, and lowering inside training_info."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator

from gradcheck import InputError, Trainer, lower, training_model
from gradcheck.backends import open_backend

DOMAIN = "ai.onnx.preview.training"

# In a process of its own: onnx generates its node tests once, on import, and this takes only three families.
NODE_TESTS = """
import numpy as np, onnxruntime
from onnx.backend.test.case import node
from onnx.backend.test.case.node import adagrad, adam, momentum
from gradcheck import lower

for case in node._NodeTestCases:
    model = lower(case.model)
    assert not any(it.domain for it in (*model.graph.node, *model.opset_import))
    session = onnxruntime.InferenceSession(model.SerializeToString())
    for inputs, outputs in case.data_sets:
        feeds = {it.name: np.asarray(x) for it, x in zip(model.graph.input, inputs, strict=True)}
        for actual, expected in zip(session.run(None, feeds), outputs, strict=True):
            np.testing.assert_allclose(actual, expected, case.rtol, case.atol, case.name, strict=True)
    print(case.name)
"""


def test_lowered_optimizers_match_the_node_tests_of_onnx():
    run = subprocess.run([sys.executable, "-c", NODE_TESTS], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    kinds = ("adam", "adagrad", "momentum")
    wanted = {"test_nesterov_momentum"} | {f"test_{kind}{end}" for kind in kinds for end in ("", "_multiple")}
    assert wanted <= set(run.stdout.split())


def optimizer(op_type, roles, outputs, **attributes):
    types = {"r": (1, []), "t": (7, [])} | dict.fromkeys(roles, (11, [3]))
    names = [f"new{index}" for index in range(outputs)]
    graph = helper.make_graph(
        [helper.make_node(op_type, list(types), names, domain=DOMAIN, **attributes)],
        "g",
        [helper.make_tensor_value_info(name, *type_) for name, type_ in types.items()],
        [helper.make_tensor_value_info(name, 11, [3]) for name in names],
    )
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid(DOMAIN, 1)])


@pytest.mark.parametrize("count", [0, 1, 7])
@pytest.mark.parametrize(
    ("op_type", "roles", "attributes"),
    [
        ("Adam", "xgvh", {"alpha": 0.5, "beta": 0.75, "epsilon": 0.25, "norm_coefficient_post": 0.125}),
        ("Adagrad", "xgh", {"decay_factor": 0.5, "epsilon": 0.25}),
        ("Momentum", "xgv", {"alpha": 0.5, "beta": 0.25, "mode": "standard"}),
        ("Momentum", "xgv", {"alpha": 0.5, "beta": 0.25, "mode": "nesterov"}),
    ],
)
def test_later_steps_match_the_reference_with_a_rate_of_another_dtype(op_type, roles, attributes, count):
    model = optimizer(op_type, roles, len(roles) - 1, norm_coefficient=0.5, **attributes)
    rng = np.random.default_rng(0)
    feeds = {"r": np.array(0.5, np.float32), "t": np.array(count)} | {
        x: rng.uniform(0.5, 2, 3) for x in roles
    }
    actual = open_backend("onnxruntime").run(lower(model), feeds)
    expected = ReferenceEvaluator(model).run(None, feeds)
    np.testing.assert_allclose(list(actual.values()), expected, rtol=1e-6)


def test_a_malformed_optimizer_is_refused():
    with pytest.raises(InputError, match="Adam"):
        lower(optimizer("Adam", "xgv", 3))
    with pytest.raises(InputError, match="mode is 'fast'"):
        lower(optimizer("Momentum", "xgv", 2, alpha=0.5, beta=1.0, mode="fast", norm_coefficient=0.0))


@pytest.mark.parametrize("name", ["sgd", "momentum", "adagrad", "adam"])
def test_a_lowered_training_model_trains_the_same(build, batch, name):
    model = training_model(build(), optimizer=name, learning_rate=0.1)
    lowered = lower(model)
    onnx.checker.check_model(lowered, full_check=True)
    assert lowered.graph == model.graph
    assert not any(
        entry.domain for entry in (*lowered.training_info[0].algorithm.node, *lowered.opset_import)
    )
    first, second = Trainer(model), Trainer(lowered)
    assert [first.step(batch()) for _ in range(4)] == pytest.approx([second.step(batch()) for _ in range(4)])


def test_stages_that_share_names_are_lowered_at_an_old_opset(build, stage):
    model = build(
        "g (float[2] x) => (float[2] y) { p = Mul(x, a) y = Mul(p, b) }", {"a": (2,), "b": (2,)}, 11
    )
    for own, other, rate in (("a", "b", 0.5), ("b", "a", 0.25)):
        algorithm = f"""s () => (float loss, float[2] new) <float rate = {{{rate}}}> {{
            squares = Mul(y, y)
            loss = ReduceSum<axes = [0], keepdims = 0>(squares)
            g = {DOMAIN}.Gradient<xs = ["{own}"], zs = ["x", "{other}"], y = "loss">({own}, x, {other})
            step = Mul(g, rate)
            new = Sub({own}, step) }}"""
        start = (
            "i () => (float[2] o) { c = Constant<value = float[1,2] {1, 2}>() o = Squeeze<axes = [0]>(c) }"
        )
        stage(model, algorithm, {own: "new"}, start, {own: "o"})
    x, a, b = np.array([0.5, 0.25], np.float32), np.array([1.0, 2.0]), np.array([1.0, 2.0])
    loss = np.sum((x * a * b) ** 2)
    a = a - 0.5 * 2 * a * (x * b) ** 2
    b = b - 0.25 * 2 * b * (x * a) ** 2
    for version in (model, lower(model)):
        trainer = Trainer(version)
        assert trainer.step({"x": x}) == pytest.approx(loss)
        np.testing.assert_allclose([trainer.state()[name] for name in "ab"], [a, b], rtol=1e-6)
