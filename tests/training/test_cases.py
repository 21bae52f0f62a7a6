"""The Training cases pass a right backend, and fail its wrong twins."""

from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest

from gradcheck import lower
from gradcheck.backends import open_backend
from gradcheck.catalog.training import TrainingCase, training_cases
from gradcheck.suite import check_for
from gradcheck.suite.config import Config
from gradcheck.suite.export import export
from gradcheck.suite.selection import all_bundled_cases


def check(name, dtype="float32"):
    return check_for(TrainingCase(*name.split("-")), dtype, 0)


class Tampered:
    """onnxruntime, with `change(old, new)` applied to the outputs of each run."""

    def __init__(self, change):
        self.change = change

    def prepare(self, model):
        session = open_backend("onnxruntime").prepare(model)

        def run(inputs):
            old = dict(zip((value.name for value in model.graph.input), inputs, strict=True))
            new = session.run(old)
            return list((new | self.change(old, new)).values())

        return SimpleNamespace(run=run)


class OwnGradients:
    def __init__(self, factor):
        self.factor = factor

    def vjp(self, *arguments):
        outputs, gradients = open_backend("precise").vjp(*arguments)
        return outputs, {name: value * self.factor for name, value in gradients.items()}


def longer(name, factor):
    """The step of one weight, times a factor."""
    return lambda old, new: {f"{name}_new": old[name] + (new[f"{name}_new"] - old[name]) * factor}


@pytest.mark.parametrize("case", training_cases(), ids=lambda case: case.name)
def test_right_backends_pass(case):
    assert case in all_bundled_cases()
    for backend, dtype in (("onnxruntime", "float32"), ("precise", "float64")):
        result = check(case.name, dtype).examine("static", open_backend(backend))
        assert result and result.judged > 100 and not result.unjudged, result


@pytest.mark.parametrize(
    ("name", "change", "reason", "words"),
    [
        ("mlp-adam", lambda _, new: {"w1_grad": new["w1_grad"] * 1.01}, "wrong-value", "gradient of w1"),
        (
            "cnn-adam",
            lambda _, new: {"bias_grad": new["bias_grad"] + 0.01},
            "wrong-value",
            "gradient of bias",
        ),
        ("mlp-sgd", lambda _, new: {"loss": new["loss"] * 1.01}, "forward", "loss"),
        ("mlp-sgd", longer("w2", 1.001), "wrong-value", "the new w2"),
        ("mlp-momentum", longer("w2", 1.001), "wrong-value", "the new w2"),
        ("cnn-adagrad", longer("kernel", 1.001), "wrong-value", "the new kernel"),
        ("cnn-adam", longer("kernel", 1.001), "wrong-value", "the new kernel"),
        ("transformer-adam", longer("embedding", 1.001), "wrong-value", "the new embedding"),
        (
            "mlp-adam",
            lambda _, new: {"b1_squares_new": new["b1_squares_new"] * 1.0001},
            "wrong-value",
            "b1_sq",
        ),
        ("mlp-adam", lambda old, _: {"step_count_new": old["step_count"]}, "wrong-value", "step_count"),
        ("mlp-adam", lambda _, new: {"b2_new": new["b2_new"].astype(float)}, "dtype", "the new b2"),
        ("mlp-adam", lambda _, new: {"b2_new": new["b2_new"] * np.nan}, "nan", "the new b2"),
        ("mlp-momentum", lambda _, new: {"b2_velocity_new": new["b2_grad"]}, "wrong-value", "step 2 of 3"),
        ("cnn-sgd", lambda _, new: {"var_next": new["var_next"] * 1.01}, "forward", "running statistic"),
    ],
)
def test_wrong_twins_fail(name, change, reason, words):
    result = check(name).examine("static", open_backend(Tampered(change)))
    assert (result.status, result.reason) == ("fail", reason) and words in result.message, result


def test_adam_with_its_epsilon_where_pytorch_has_it_fails():
    def change(old, new):
        count = float(old["step_count"])
        root = np.sqrt(new["w1_squares_new"] / (1 - 0.999**count))
        return {"w1_new": old["w1"] - 0.1 * new["w1_velocity_new"] / (1 - 0.9**count) / (root + 1e-6)}

    assert check("mlp-adam").examine("static", open_backend(Tampered(change))).reason == "wrong-value"


def test_a_step_made_of_rounding_noise_passes():
    seen = []

    def watch(old, new):
        seen.append((abs(new["bias_grad"]).max(), abs(new["bias_new"] - old["bias"]).max()))
        return {}

    assert check("cnn-adagrad").examine("static", open_backend(Tampered(watch)))
    gradient, step = np.max(seen, axis=0)
    assert gradient < 1e-6 and step > 1e-4


def test_an_engine_with_its_own_gradients_is_judged_on_them():
    result = check("cnn-adam").examine("static", open_backend(OwnGradients(1)))
    assert result and "only the gradients were judged" in result.message
    assert check("cnn-adam").examine("static", open_backend(OwnGradients(1.01))).reason == "wrong-value"


def test_a_backend_that_runs_the_training_operators_itself_is_judged_on_its_optimizer():
    def backend(factor):
        def prepare(model):
            for node in model.graph.node:
                for attribute in node.attribute:
                    if attribute.name == "alpha" and node.op_type == "Momentum":
                        attribute.f *= factor
            return Tampered(lambda old, new: {}).prepare(lower(model))

        return open_backend(SimpleNamespace(prepare=prepare), "native")

    result = check("mlp-momentum").examine("static", backend(1))
    assert result and not result.message
    assert "step 2 of 3: the new" in check("mlp-momentum").examine("static", backend(1.01)).message


@pytest.mark.parametrize("name", ["mlp-sgd", "cnn-adam", "cnn-adagrad", "transformer-momentum"])
def test_the_plain_step_holds_a_right_runtime_and_would_show_one_percent(name):
    step = check(name).graph_test("static", 1, "lowered")
    session = onnxruntime.InferenceSession(step.graph.model.SerializeToString())
    results = session.run(list(step.expected), step.inputs)
    assert len(results) == len(step.graph.model.graph.output)
    for (output, expected), actual in zip(step.expected.items(), results, strict=True):
        assert (abs(actual - expected) <= step.allowed[output]).all(), output
        assert step.allowed[output].max() < 1e-3, output
    for weight, gradient in step.graph.gradients.items():
        if weight != "bias":  # Its gradient is zero.
            assert (0.01 * abs(step.expected[gradient]) > step.allowed[gradient]).any(), weight
            moved = step.expected[f"{weight}_new"] - step.inputs[weight]
            assert (0.01 * abs(moved) > step.allowed[f"{weight}_new"]).any(), weight


def test_exported_tests_keep_the_optimizers_outputs(tmp_path):
    tests = export(Config(include=("Training/*-ada*/float32",)), tmp_path / "out").tests
    assert len(tests) == 6
    for name in tests:
        outputs = onnx.load(tmp_path / "out" / name / "model.onnx").graph.output
        assert any(value.name.endswith("_squares_new") for value in outputs), name
