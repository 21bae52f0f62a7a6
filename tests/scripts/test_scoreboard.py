"""The pages of faults accuse an engine only of what has been reduced, witnessed and reproduced."""

import json
import re
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import pytest

from gradcheck.backends import BUILTINS
from gradcheck.result import Result
from gradcheck.suite import Config, Selection, Suite
from gradcheck.suite.patterns import matches

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"


@pytest.fixture
def scoring(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return lambda name: import_module(f"scoring.{name}")


@pytest.fixture
def published(scoring):
    load = scoring("findings").Findings.load
    paths = {column: DOCS / f"faults/data/{column.label}.json" for column in scoring("columns").COLUMNS}
    for column, path in paths.items():
        assert path.exists(), f"run scripts/scoreboard.py {column.backend}"
    return {column: load(path) for column, path in paths.items()}


def test_every_engine_that_we_did_not_write_has_a_column(scoring):
    built_in = {column.backend for column in scoring("columns").COLUMNS if not column.command}
    assert built_in == BUILTINS.keys() - {"precise"}


def test_a_wrong_gradient_is_shown_and_a_false_one_and_an_exception_are_not(scoring, tmp_path):
    pytest.importorskip("onnx_ad")
    ids = "Add/broadcast/float32", "Det/size-n3/float32", "Conv/empty-batch/float32"
    column, faults = scoring("columns").Column("onnx-ad", "native"), scoring("faults")
    with Suite(Config(backend="onnx-ad", mode="native", include=ids)) as suite:
        first, *others = suite.run().records
        records = [replace(first, result=Result("fail", "wrong-value")), *others]
        false, true = sorted(faults.measure(column, suite, records, tmp_path), key=lambda found: found.ids)
    assert false.ids == [ids[0]] and "second time" in false.doubt
    assert (true.kind, true.title, true.doubt) == ("wrong-gradient", "Det", "")
    assert "got 0" in true.outcome and "AssertionError" in (tmp_path / "Det_size_n3_float32.log").read_text()

    found = scoring("findings").Findings("0.3", "quick", 3, 0, [false, true], faults.refusals_in(records))
    page = scoring("fault_pages").render({column: found})["faults/onnx-ad.md"]
    shown, _, rest = page.partition("### Not shown")
    assert "### Wrong gradient: Det\n" in shown
    assert [name in shown for name in ids] == [False, True, False] and ids[0] in rest and ids[2] in rest


def test_measuring_again_drops_what_no_longer_holds_and_sets_a_convention_apart(scoring, tmp_path):
    pytest.importorskip("mlx")
    findings, script = scoring("findings"), import_module("scoreboard")
    column = scoring("columns").Column("mlx", "native")
    ids = "Add/broadcast/float32", "Cast/through-integers/float32", "Elu/large/float32"
    path = script.findings_file(column, tmp_path)
    path.parent.mkdir(parents=True)
    earlier = [findings.Finding("wrong-gradient", [name], name) for name in ids]
    findings.Findings("0.1", "quick", 1000, 0, earlier).save(path)
    script.remeasure(column, tmp_path, tmp_path)
    page = scoring("fault_pages").render({column: findings.Findings.load(path)})["faults/mlx.md"]
    faults, _, conventions = page.partition("### Conventions")
    assert "Only the ids of earlier entries were run, 3 in all" in faults and ids[0] not in page
    assert "It calls `nn.elu`." in faults and "import mlx.core" in faults
    assert ids[1] in conventions and ids[1] not in faults


@pytest.mark.skipif(not (ROOT / "examples/tfjs/node_modules").exists(), reason="run npm install in tfjs")
def test_the_requests_of_a_command_reproduce_only_while_its_answer_is_wrong(scoring, tmp_path):
    (column,) = (column for column in scoring("columns").COLUMNS if column.command)
    config = replace(column.config(), include=("Div/large-divisor/float32",))
    with Suite(config) as suite:
        (finding,) = scoring("faults").measure(column, suite, suite.run().records, tmp_path)
    assert not finding.doubt and "got 0" in finding.outcome
    folder = tmp_path / "Div_large_divisor_float32"
    (folder / "expected.json").write_text(json.dumps({"gradient of b": {"value": [0], "allowed": [0]}}))
    assert not scoring("reproducers").reproduces(folder, config, is_crash=False)


def test_the_pages_are_those_of_the_findings_and_name_no_folder_of_a_machine(scoring, published):
    pages = scoring("fault_pages").render(published)
    assert {f"faults/{page.name}" for page in DOCS.glob("faults/*.md")} == pages.keys() - {"faults.md"}
    for name, text in pages.items():
        assert (DOCS / name).read_text("utf-8") == text, "run scripts/scoreboard.py --no-run"
        assert not re.search(r"""[\s'"`(]/\w+/""", text), name


def test_every_pattern_of_a_column_or_a_convention_matches_something(scoring):
    columns, conventions = scoring("columns").COLUMNS, scoring("conventions").conventions()
    index = Selection(Config()).index
    patterns = {pattern for column in columns for pattern in column.extra}
    patterns |= {pattern for convention in conventions for pattern in convention.ids}
    assert [pattern for pattern in patterns if not index.find(pattern)] == []
    for pattern in (pattern for convention in conventions for pattern in convention.columns):
        assert any(matches(pattern, column.label) for column in columns), pattern


def test_findings_of_one_operator_or_one_function_are_one_entry(scoring):
    def finding(title, script="", kind="wrong-gradient"):
        return scoring("findings").Finding(kind, [title], "", "", title, title.split()[0], script=script)

    where, scalar, crash = finding("Where"), finding("Where with a scalar"), finding("Where", kind="crash")
    elu, selu, add = finding("Elu", "nn.elu(x)"), finding("Selu", "2 * nn.elu(x)"), finding("Add")
    entries = scoring("fault_pages").entries_of([where, elu, add, add, scalar, selu, crash])
    assert entries == [[where, scalar], [elu, selu], [replace(add, ids=["Add", "Add"])], [crash]]
