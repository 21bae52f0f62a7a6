"""An engine may lack a gradient that ONNX does not ask for, but may not get it wrong."""

import json
from dataclasses import replace

import numpy as np
import pytest

from gradcheck.backends import open_backend
from gradcheck.catalog import read_cases, write_cases
from gradcheck.suite import Config, Selection, Suite, check_for
from gradcheck.suite.causes.grouping import only_with_fed_weights
from gradcheck.suite.causes.reduction import as_case, reduce_failure
from gradcheck.suite.checks import CaseRunner
from gradcheck.suite.export import export

PRECISE = open_backend("precise")
OPTIONAL = [
    ("GridSample/batch", "grid"),
    ("GridSample/far-border-border-align1", "grid"),
    ("Clip/both-bounds", "low"),
    ("RNN/square", "h"),
    ("GRU/square", "h"),
    ("LSTM/square", "c"),
    ("DFT/full-inverse0-parts2", "x"),
]


class Changed:
    """A right engine, but for what it does to the derivatives by some inputs. None leaves one out."""

    def __init__(self, **changes):
        self.changes = changes

    def vjp(self, model, inputs, cotangents, wrt):
        outputs, gradients = PRECISE.vjp(model, inputs, cotangents, wrt)
        return outputs, {x: self.changes.get(x, np.array)(gradient) for x, gradient in gradients.items()}


class Clip:
    """Forward mode, with a factor on the bounds' tangents. None gives no tangent unless x has one."""

    def __init__(self, factor):
        self.factor = factor

    def jvp(self, model, inputs, tangents):
        x, low, high = inputs["x"], inputs["low"], inputs["high"]
        dx, dlow, dhigh = (tangents.get(name, 0) for name in ("x", "low", "high"))
        factor = self.factor or 0
        moved = np.where(x < low, factor * dlow, np.where(x > high, factor * dhigh, dx)).astype(x.dtype)
        is_absent = self.factor is None and "x" not in tangents
        return {"y": np.clip(x, low, high)}, {"y": None if is_absent else moved}


class FlipsTheGrid(Changed):
    def __init__(self):
        super().__init__(grid=np.negative)


def absent(gradient):
    return None


def task_of(case):
    (task,), _ = Selection(Config(include=(f"{case}/float32*",), poses=("static", "beyond"))).plan("native")
    return task


def statuses(backend, case, mode="native"):
    task = task_of(case)
    outcomes = CaseRunner(open_backend(backend, mode), 0).run(task)
    return {pose: outcome.result.status for pose, outcome in zip(task.poses, outcomes, strict=True)}


@pytest.mark.parametrize(("case", "name"), OPTIONAL)
@pytest.mark.parametrize(
    ("change", "status"),
    [(np.array, "pass"), (np.negative, "fail"), (np.zeros_like, "unsupported"), (absent, "unsupported")],
)
def test_only_the_new_poses_judge_the_gradient(case, name, change, status):
    found = statuses(Changed(**{name: change}), case)
    assert "beyond" in found
    assert found == {pose: status if pose in ("beyond", f"beyond-{name}") else "pass" for pose in found}


@pytest.mark.parametrize(
    ("factor", "status"), [(1, "pass"), (-1, "fail"), (0, "unsupported"), (None, "unsupported")]
)
def test_forward_mode_is_asked_too(factor, status):
    found = statuses(Clip(factor), "Clip/both-bounds", "forward")
    assert found == {"static": "pass", "beyond": status, "beyond-low": status, "beyond-high": status}


def test_an_absent_gradient_hides_no_wrong_one():
    assert statuses(Changed(h=absent, c=np.negative), "LSTM/square") == {
        "static": "pass",
        "beyond": "fail",
        "beyond-h": "unsupported",
        "beyond-c": "fail",
    }


@pytest.mark.parametrize("change", [np.zeros_like, absent])
def test_a_gradient_that_onnx_asks_for_is_not_excused(change):
    assert statuses(Changed(x=change), "GridSample/batch")["beyond"] == "fail"


def test_a_gradient_that_is_truly_zero_may_be_absent():
    assert set(statuses(Changed(grid=absent), "GridSample/nearest-grid").values()) == {"pass"}


def test_an_engine_without_the_gradient_fails_no_derived_case():
    tasks, _ = Selection(Config(include=("DFT/derived-*",))).plan("native")
    runner = CaseRunner(open_backend(Changed(x=np.zeros_like)), 0)
    assert {outcome.result.status for task in tasks for outcome in runner.run(task)} == {"unsupported"}
    assert not any(task.case.wiring == "shared" for task in tasks)


def test_a_pinned_config_gets_no_new_failure(monkeypatch):
    monkeypatch.setattr(Config, "open_engine", lambda *_: open_backend(FlipsTheGrid()))
    config = Config(include=("GridSample/batch/float32*",))
    with Suite(replace(config, suite=2)) as pinned, Suite(config) as unpinned:
        run = pinned.run()
        assert run.ok
        assert only_with_fed_weights(run.records) == []
        assert [record.id.rpartition("/")[2] for record in unpinned.run().unexpected] == [
            "beyond",
            "beyond-grid",
        ]


def test_quick_keeps_its_id_and_lowered_mode_has_no_such_pose():
    config = Config(include=("GridSample/square/*",), exclude=("*/float32",), quick=True)
    assert Selection(config).plan("native")[0][0].ids == ["GridSample/square/float64"]
    tasks, (skipped,) = Selection(replace(config, poses=("beyond",))).plan("lowered")
    assert not tasks and "native and forward mode" in skipped.why


def test_a_reduced_case_still_fails_and_still_excuses_zeros(tmp_path):
    case, engine = task_of("LSTM/square").case, open_backend(Changed(h=absent, c=np.negative))
    result = check_for(case, "float32", 0).examine("beyond", engine)
    candidate = as_case(reduce_failure(case, "float32", "beyond", engine, result, thorough=False), engine)
    assert candidate.pose == "beyond" and "h" not in candidate.wrt
    write_cases(tmp_path / "LSTM.toml", [candidate.case])
    check = check_for(read_cases(tmp_path)[0], "float32", 0)
    assert check.examine(candidate.pose, engine).status == "fail"
    assert check.examine(candidate.pose, open_backend(Changed(c=np.zeros_like))).status == "unsupported"


def test_an_export_names_the_optional_gradients(tmp_path):
    tests = export(Config(include=("GridSample/square/float32*",), mode="vjp"), tmp_path / "out").tests
    facts = [json.loads((tmp_path / "out" / name / "data.json").read_text()) for name in tests]
    assert [(fact["wrt"], fact.get("optional")) for fact in facts] == [
        (["x"], None),
        (["x", "grid"], ["grid"]),
        (["grid"], ["grid"]),
    ]
