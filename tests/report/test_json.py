import json
import math

import pytest

from gradcheck.errors import InputError
from gradcheck.report import json as report
from gradcheck.report.terminal import show_run
from gradcheck.result import Mismatch, Result
from gradcheck.suite import BackendInfo, Record, Run, Skipped
from gradcheck.suite.causes.grouping import causes_of
from gradcheck.suite.causes.requirements import Kind, Requirement, Trigger

MISMATCH = Mismatch(
    "w", (1,), 2.0, 1e-6, math.inf, "a flipped sign", (2,), (math.nan, 2.0), (0, 1e-6), (1, math.inf)
)
FAILURE = Result("fail", "nan", "w[1] is [bold]inf\x1b[2J\nsecond line", MISMATCH, 3, 1, "Gemm_0")
RUN = Run(
    BackendInfo("engine", "1.0", "native"),
    (
        Record("Gemm/a/float32", "Gemm", "float32", Result("pass", judged=4)),
        Record(
            "Gemm/b/float32",
            "Gemm",
            "float32",
            FAILURE,
            False,
            False,
            "Expected error.",
            "g {}",
            "gradcheck run",
        ),
        Record(
            "Relu/a/float64",
            "Relu",
            "float64",
            Result("error", "crash"),
            True,
            True,
            "old bug",
            rerun="again",
        ),
    ),
    (Skipped("Gelu/a/float32", "needs a newer opset"),),
    seed=3,
    shard=(1, 2),
    seconds=1.5,
)


def test_a_run_survives_the_report(tmp_path):
    (tmp_path / "r.json").write_text(report.render(RUN))
    loaded = report.load(tmp_path / "r.json")
    assert report.render(loaded) == report.render(RUN)
    assert (loaded.records[0], loaded.records[2], loaded.skipped) == (
        RUN.records[0],
        RUN.records[2],
        RUN.skipped,
    )
    assert loaded.records[1].result.message == FAILURE.message
    assert loaded.records[1].result.mismatch.actual == math.inf


def test_the_report_is_strict_json_in_the_published_form():
    document = json.loads(report.render(RUN), parse_constant=pytest.fail)
    assert (document["format"], document["backend"]) == (
        1,
        {"name": "engine", "version": "1.0", "mode": "native"},
    )
    required = {"id": "Gemm/a/float32", "op": "Gemm", "dtype": "float32", "status": "pass", "reason": None}
    assert document["results"][0] == {**required, "message": "", "expected": True, "judged": 4}
    assert document["results"][1]["message"].endswith("\nRerun: gradcheck run")


@pytest.mark.parametrize("text", ["", "[]", '{"format": 2}', '{"format": 1}', report.render(RUN)[:-40]])
def test_other_files_are_refused(tmp_path, text):
    (tmp_path / "r.json").write_text(text)
    with pytest.raises(InputError, match="is not a gradcheck report"):
        report.load(tmp_path / "r.json")


def test_the_terminal_shows_a_backends_text_as_text(capsys):
    show_run(RUN)
    output = capsys.readouterr().out
    assert r"w[1] is [bold]inf\x1b[2J" in output
    assert "Known defect: old bug" in output
    assert "1 skipped: needs a newer opset" in output
    assert "the gradients that engine 1.0 computes itself" in output
    assert "1 pass, 1 fail, 1 known, 1 skipped in 1.5 s. 1 not as expected." in output


def with_trigger():
    conditions = Requirement(Kind.SETTING, "mode", "edge"), Requirement(Kind.RANK_FROM, bound=3)
    trigger = Trigger(("Pad",), conditions, "wrong-value", untested=(Requirement(Kind.NO_INPUT, "axes"),))
    result = Result("fail", "wrong-value", order=2, nested=True, condition="huge")
    record = Record("Pad/a/float32", "Pad", "float32", result, False, trigger=trigger)
    return Run(BackendInfo("engine", "1", "native"), (record,))


def test_a_trigger_and_the_way_of_asking_survive_the_report(tmp_path):
    (tmp_path / "run.json").write_text(report.render(with_trigger()))
    assert report.load(tmp_path / "run.json") == with_trigger()


def test_a_condition_that_was_stored_as_words_keeps_them(tmp_path):
    document = json.loads(report.render(with_trigger()))
    stored = {"words": "mode = {}", "value": "edge", "minor": False}
    document["results"][0]["trigger"] = {"operators": ["Pad"], "conditions": [stored], "reason": "nan"}
    (tmp_path / "run.json").write_text(json.dumps(document))
    (cause,) = causes_of(report.load(tmp_path / "run.json").records)
    assert cause.title.startswith("Pad with mode = edge:")
