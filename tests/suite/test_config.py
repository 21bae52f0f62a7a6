import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from gradcheck.errors import InputError
from gradcheck.result import Result
from gradcheck.settings import SELECTION, Flag, setting
from gradcheck.suite import BackendInfo, Config, Expectation, expectations, read_config
from gradcheck.suite.expectations import Expectations
from gradcheck.suite.patterns import IdIndex, literal
from gradcheck.validation import Positive

BACKEND = 'backend = "b"\n'
PASS, UNSUPPORTED = Result("pass"), Result("unsupported")
WRONG, NAN = Result("fail", "wrong-value"), Result("fail", "nan")


def test_a_config_from_windows_with_loose_spellings_is_understood(tmp_path):
    path = tmp_path / "my config.gradcheck.toml"
    text = (
        f'{BACKEND}mode = "Native"\ndtypes = ["fp32", "Double"]\ninclude = "Conv/*"\ncases = "meine Fälle"\n'
        '[[expect]]\ncases = "Conv/*"\nstatus = "FAIL"\nwhy = "naïve"\n'
    )
    path.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert read_config(path) == Config(
        backend="b",
        mode="native",
        dtypes=("float32", "float64"),
        include=("Conv/*",),
        cases=tmp_path / "meine Fälle",
        expect=(Expectation(("Conv/*",), "fail", why="naïve"),),
        path=path,
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "there is no backend"),
        (f"{BACKEND}max-opset = 3", "unknown key 'max-opset'. Did you mean 'max_opset'"),
        (f'{BACKEND}max_opset = "21"', "max_opset must be a whole number, not '21'"),
        (f'{BACKEND}dtypes = ["int8"]', "unknown dtype 'int8'. Choose from"),
        (f"{BACKEND}timeout = nan", "positive number"),
        (f'{BACKEND}[expect]\ncases = "*"', "double brackets"),
        (f'{BACKEND}[[expect]]\ncases = "*"', "number 1: the key status is missing"),
        (f'{BACKEND}[[expect]]\ncases = "*"\nstatus = "xfail"', "Did you mean 'fail'"),
        (f'{BACKEND}[[expect]]\ncases = "*"\nstatus = "fail"\nreason = "crash"', "never has the reason"),
        (f'{BACKEND}[[expect]]\ncases = "*"\nstatus = "fail"\nmode = "native"', "mode belongs above"),
        ('[[case]]\nname = "c"', "this is a case file"),
        ("backend = \u201cb\u201d", "typographic quotes"),
        ('backend =\u00a0"b"', "non-breaking space"),
        ('python = "C:\\Users\\me"', "single quotes"),
    ],
)
def test_a_mistake_in_a_config_is_named(tmp_path, text, message):
    (tmp_path / "c.toml").write_text(text, encoding="utf-8")
    with pytest.raises(InputError, match=rf"c\.toml.*{message}"):
        read_config(tmp_path / "c.toml")


def test_a_star_crosses_slashes_and_operators_match_in_any_case():
    ids = ["Conv/a/float32", "Conv/a/float32/only-w[0]", "ConvTranspose/a/float32", "Gemm/transB/float64"]
    index = IdIndex(ids)
    assert index.find("Conv/*") == index.find("conv/*") == ids[:2]
    assert index.find("*/float32") == [ids[0], ids[2]]
    assert index.find("*Transpose*") == [ids[2]]
    assert index.find(literal(ids[1])) == [ids[1]]
    assert index.hint("Gemm/transB") == " Did you mean 'Gemm/transB/*'?"
    assert index.hint("Gemm/tarnsB/*") == " Did you mean 'transB'?"


def rule(result, *expect, added=1, backend=("b", "1.0", "lowered"), **settings):
    book = Expectations(Config(expect=expect, **settings), BackendInfo(*backend), IdIndex(["Op/c/float32"]))
    return book.rule("Op/c/float32", added, result)


@pytest.mark.parametrize(
    ("expectation", "accepted"),
    [
        (None, [PASS, UNSUPPORTED]),
        (Expectation(("Op/*",), "fail"), [WRONG, NAN]),
        (Expectation(("Op/*",), "fail", "nan"), [NAN]),
        (Expectation(("Op/*",), "fail", "nan", strict=False), [PASS, UNSUPPORTED, NAN]),
        (Expectation(("Op/*",), "unsupported"), [UNSUPPORTED]),
        (Expectation(("Op/*",), "pass"), [PASS]),
    ],
)
def test_an_expectation_accepts_exactly_its_status(expectation, accepted):
    results = [PASS, UNSUPPORTED, WRONG, NAN, Result("error", "crash"), Result("inconclusive")]
    assert [r for r in results if rule(r, *filter(None, [expectation])).expected] == accepted


def test_unsupported_can_be_made_to_fail_unless_listed():
    assert not rule(UNSUPPORTED, unsupported="fail").expected
    assert rule(UNSUPPORTED, Expectation(("*",), "unsupported"), unsupported="fail").expected


def test_cases_newer_than_the_config_fail_nothing():
    assert rule(WRONG, added=2, suite=1).expected
    assert not rule(WRONG, added=2, suite=2).expected


def test_a_known_defect_excuses_only_its_backend_version_and_verdict(tmp_path, monkeypatch):
    (tmp_path / "b.toml").write_text(
        'backends = ["b"]\n[[expect]]\nversions = "<1.1"\n'
        'cases = "Op/*"\nstatus = "fail"\nreason = "nan"\nwhy = "w"'
    )
    monkeypatch.setattr(expectations, "KNOWN_DEFECTS", tmp_path)
    assert rule(NAN) == expectations.Ruling(True, "w", known=True, cause="w")
    assert rule(PASS) == expectations.Ruling(True)
    assert not rule(WRONG).expected
    for other in [("b", "1.1", "lowered"), ("c", "1.0", "lowered"), ("b", "1.0", "native")]:
        assert not rule(NAN, backend=other).expected


def test_a_declared_setting_is_read_and_joins_the_rerun_command():
    @dataclass(frozen=True)
    class Longer(Config):
        repeats: int = setting(1, Positive, Flag("--repeats N", int, SELECTION, ("run",), ""), rerun=str)

    config = Longer(**Longer.read({"repeats": 3}, Path()))
    assert config.command_line("float32") == "gradcheck run --backend onnxruntime --repeats 3"
    assert Longer().command_line("float32") == "gradcheck run --backend onnxruntime"
    with pytest.raises(InputError, match="repeats must be at least 1, not 0"):
        Longer.read({"repeats": 0}, Path())


def test_the_flags_are_known_before_numpy_loads():
    code = "import sys, gradcheck.cli.run; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
