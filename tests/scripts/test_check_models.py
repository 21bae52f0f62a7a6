"""The script that checks a folder of models counts every outcome, and fails on a false one."""

import os
import signal
from importlib import import_module
from pathlib import Path

import pytest

from gradcheck import Result

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="the script forks"),
    pytest.mark.filterwarnings("ignore:.*fork"),
]


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    return import_module("check_models")


def write(folder, name, op="Sin", dtype="float"):
    (folder / f"{name}.onnxtxt").write_text(f"g ({dtype}[3] x) => ({dtype}[3] y) {{ y = {op}(x) }}")


def counts(text):
    (_, *statuses), *rows = (line.strip("| ").split(" | ") for line in text.splitlines() if line[:2] == "| ")
    return {row[0]: {s: int(n) for s, n in zip(statuses, row[1:], strict=True) if int(n)} for row in rows}


def test_right_gradients_pass_wrong_ones_fail_and_zeros_are_counted_apart(script, tmp_path, capsys):
    write(tmp_path, "sine")
    write(tmp_path, "half", dtype="float16")
    write(tmp_path, "flat", "Floor")
    (tmp_path / "damaged.onnx").write_text("no model")
    assert script.main([str(tmp_path), "--jobs", "2"]) == 0
    text, wrong = capsys.readouterr().out, {"fail": 2, "zero": 1, "refused": 1}
    assert counts(text) == {"right": {"pass": 3, "refused": 1}, "scaled": wrong, "flipped": wrong}
    assert "damaged.onnx: right: refused" in text
    assert "sine" not in text


@pytest.mark.parametrize(("status", "line"), [("pass", "flipped: pass"), ("fail", "right: fail")])
def test_a_miss_or_a_false_alarm_fails_the_run(script, tmp_path, capsys, monkeypatch, status, line):
    write(tmp_path, "sine")
    monkeypatch.setattr(script, "gradcheck", lambda *_, **__: Result(status))
    assert script.main([str(tmp_path)]) == 1
    assert f"sine.onnxtxt: {line}" in capsys.readouterr().out


@pytest.mark.parametrize(("ending", "why"), [("SIGKILL", "crashed"), ("SIGALRM", "no verdict in 300 s")])
def test_a_crash_or_a_timeout_costs_only_its_own_model(script, tmp_path, capsys, monkeypatch, ending, why):
    write(tmp_path, "fatal")
    write(tmp_path, "sine")
    real = script.gradcheck

    def gradcheck(path, **options):
        if path.stem == "fatal":
            signal.raise_signal(getattr(signal, ending))
        return real(path, **options)

    monkeypatch.setattr(script, "gradcheck", gradcheck)
    assert script.main([str(tmp_path)]) == 1
    text = capsys.readouterr().out
    assert f"fatal.onnxtxt: right: broken: {why}" in text
    assert counts(text)["right"] == {"pass": 1, "broken": 1}
