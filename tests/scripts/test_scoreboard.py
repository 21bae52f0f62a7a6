"""The page of faults accuses an engine only of what has been reduced, witnessed and reproduced."""

from dataclasses import replace
from importlib import import_module
from pathlib import Path

import pytest

from gradcheck.backends import BUILTINS
from gradcheck.result import Result
from gradcheck.suite import Config, Suite


@pytest.fixture
def scoring(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    return lambda name: import_module(f"scoring.{name}")


def test_every_engine_that_we_did_not_write_has_a_column(scoring):
    assert {column.backend for column in scoring("columns").COLUMNS} == BUILTINS.keys() - {"precise"}


def test_a_wrong_gradient_is_shown_and_a_false_one_and_an_exception_are_not(scoring, tmp_path):
    pytest.importorskip("onnx_ad")
    ids = "Add/broadcast/float32", "Det/size-n3/float32", "Conv/empty-batch/float32"
    with Suite(Config("onnx-ad", include=ids)) as suite:
        run = suite.run()
        accused = replace(run.records[0], result=Result("fail", "wrong-value"))
        run = replace(run, records=(accused, *run.records[1:]))
        false, true = sorted(scoring("faults").measure(suite, run, tmp_path), key=lambda it: it.example)
    assert false.ids == [ids[0]] and "second time" in false.doubt
    assert (true.kind, true.operators, true.needs, true.doubt) == ("wrong-gradient", ("Det",), [], "")
    assert "got 0" in true.finding and "AssertionError" in (tmp_path / "Det_size_n3_float32.log").read_text()

    columns = scoring("columns")
    page = scoring("pages").faults([columns.Score(columns.Column("onnx-ad", "native"), run, [false, true])])
    shown, _, rest = page.partition("## Does not run")
    assert "| Det |  | 1 of 1 |" in shown
    assert [name in shown for name in ids] == [False, True, False] and ids[0] in rest and ids[2] in rest
