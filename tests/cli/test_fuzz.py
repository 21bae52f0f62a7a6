"""`gradcheck fuzz`, on engines with a fault that only some cases show."""

import math
import os
import shlex

import pytest

from gradcheck.catalog import read_cases
from gradcheck.suite import Config, checks
from gradcheck.suite.fuzz import fuzz

ENGINE = """
import os
import numpy as np

class Right:
    def vjp(self, model, inputs, cotangents, wrt):
        if model.graph.node[0].op_type != "Sin" or len(model.graph.node) > 1:
            raise NotImplementedError
        x = inputs["x"]
        return {"y": np.sin(x)}, {"x": self.spoil(cotangents["y"] * np.cos(x))}

    def spoil(self, gradient):
        return gradient

class Transposes(Right):
    def spoil(self, gradient):
        return gradient.T.reshape(gradient.shape)

class Crashes(Right):
    def spoil(self, gradient):
        return os._exit(1) if gradient.ndim else gradient
"""


@pytest.fixture(autouse=True)
def _engine(project, monkeypatch):
    monkeypatch.setattr("gradcheck.suite.fuzz.SHRINK_SECONDS", math.inf)  # however slow the machine
    (project / "sine.py").write_text(ENGINE)


def created(project):
    return set(os.listdir(project)) - {"cases", "toy.py", "sine.py", "__pycache__"}


def test_a_fault_is_found_shrunk_and_saved_as_a_case_that_fails_again(cli, project):
    (project / "Sin.fuzz.toml").write_text("mine")
    found = cli("fuzz", "--backend", "sine:Transposes", "--op", "Sin", "--examples", "200")
    assert found.status == 1
    assert "1 fail" in found.out
    assert created(project) == {"Sin.fuzz.toml", "Sin.fuzz-2.toml"}
    assert (project / "Sin.fuzz.toml").read_text() == "mine"
    (case,) = read_cases(project / "Sin.fuzz-2.toml")
    assert (case.opset, case.dtypes) == (18, ("float32",))
    assert case.inputs["x"].shape == (2, 2)

    again = cli(*shlex.split(found.out.rpartition("with: gradcheck")[2].splitlines()[0]))
    headline, detail = (
        next(line for line in found.out.splitlines() if word in line) for word in ("Sin/", "expected")
    )
    assert again.status == 1
    assert headline == f"Sin/{case.name}/float32: fail (wrong-value)"
    assert headline in again.out
    assert detail.strip() in again.out


def test_a_crash_is_a_failure_and_goes_to_the_named_file(cli, project):
    found = cli("fuzz", "--backend", "sine:Crashes", "--op", "Sin", "--examples", "50", "-o", "crash.toml")
    assert found.status == 1
    assert "error (crash)" in found.out
    assert read_cases(project / "crash.toml")[0].inputs["x"].shape == (1,)


def test_a_right_backend_passes_and_leaves_nothing_behind(cli, project):
    result = cli("fuzz", "--backend", "sine:Right", "--op", "Sin", "--op", "Cos", "--examples", "30")
    assert result.status == 0
    assert "30 examples" in result.out
    assert " pass, " in result.out
    assert " unsupported" in result.out
    assert not created(project)


def test_a_run_in_which_nothing_passes_fails(cli):
    result = cli("fuzz", "--backend", "sine:Right", "--op", "Cos", "--seconds", "0.2")
    assert result.status == 1
    assert "Nothing passed" in result.out


def test_our_own_rules_pass_and_a_seed_repeats_its_cases():
    def ids(seed, examples):
        seen = []
        campaign = fuzz(Config(backend="precise", seed=seed), examples=examples, on_example=seen.append)
        assert campaign.ok, campaign.failure
        return [example.id for example in seen]

    first = ids(1, 150)
    assert len(first) == 150
    assert ids(1, 20) == first[:20] != ids(2, 20)


def test_a_fault_of_gradcheck_itself_ends_the_run_without_blaming_the_backend(monkeypatch):
    monkeypatch.setattr(checks, "instantiate", lambda *_: 1 / 0)
    campaign = fuzz(Config(backend="sine:Right", ops=("Sin",)), examples=5)
    assert not campaign.ok
    assert campaign.counts == {"inconclusive": 1}
    assert "gradcheck itself failed" in campaign.failure.result.message


def test_an_interrupt_keeps_the_counts():
    def interrupt(example):
        raise KeyboardInterrupt

    campaign = fuzz(Config(backend="sine:Right", ops=("Sin",)), on_example=interrupt)
    assert (campaign.interrupted, campaign.counts) == (True, {"pass": 1})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-o", "toy.py"], "toy.py exists already"),
        (["-o", "nowhere/case.toml"], "there is no folder"),
        (["--seconds", "0"], "positive number"),
        (["--op", "Sni"], "unknown operator or family"),
        (["--backend", "precise", "--max-opset", "13"], "lowered mode needs opset 18"),
        (
            ["--backend", "sine:Right", "--op", "Floor"],
            "none of these cases has a gradient that ONNX requires",
        ),
    ],
)
def test_bad_usage_is_refused(cli, project, arguments, message):
    result = cli("fuzz", *arguments)
    assert result.status == 2
    assert message in result.err
    assert not created(project)
