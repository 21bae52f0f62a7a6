from dataclasses import replace
from xml.etree.ElementTree import fromstring

import pytest
from markdown_it import MarkdownIt

from gradcheck.errors import InputError
from gradcheck.report import junit, markdown
from gradcheck.report.changes import compare
from gradcheck.report.files import write_reports
from gradcheck.report.text import printable
from gradcheck.result import Result
from gradcheck.suite import Skipped


def test_junit_has_an_outcome_for_each_status(make_run, wrong):
    statuses = {
        "A/a/f": "pass",
        "A/b/f": wrong,
        "B/a/f": "error",
        "B/b/f": "unsupported",
        "C/a/f": "inconclusive",
    }
    root = fromstring(junit.render(make_run(statuses, skipped=(Skipped("D/a/f", "too new"),))))
    outcomes = [[child.tag for child in case] for case in root.iter("testcase")]
    assert outcomes == [[], ["failure"], ["error"], ["skipped"], ["failure"], ["skipped"]]
    assert [root[0].get(key) for key in ("tests", "failures", "errors", "skipped")] == ["6", "2", "1", "2"]
    assert root.find(".//failure").text.endswith("Rerun: gradcheck run --include A/b/f")


@pytest.mark.parametrize(
    ("status", "more"),
    [("unsupported", {}), ("pass", {"unfinished": 2}), ("pass", {"missing_shards": ("2/2",)})],
)
def test_junit_is_red_when_the_run_is_though_no_case_failed(make_run, status, more):
    assert fromstring(junit.render(make_run({"A/a/f": status}, **more))).get("errors") == "1"


def test_junit_counts_skipped_cases_only_where_jenkins_allows_it(make_run):
    run = make_run({"A/a/f": "pass", "A/b/f": "unsupported"})
    root = fromstring(junit.render(run, run))
    assert root.attrib == {"name": "gradcheck", "tests": "4", "failures": "0", "errors": "0"}
    assert [suite.get("skipped") for suite in root] == ["1", "1"]


def test_junit_follows_expectations(make_run, wrong):
    run = make_run({"A/a/f": "pass", "A/b/f": wrong})
    run = replace(run, records=tuple(replace(r, expected=not r.expected) for r in run.records))
    assert [case[0].tag for case in fromstring(junit.render(run)).iter("testcase")] == ["failure", "skipped"]


def test_junit_keeps_text_as_text(marked_up, markup):
    case = fromstring(junit.render(marked_up).encode()).find(".//testcase")
    assert case.get("name") == printable(markup)
    assert printable(markup) in case[0].text


def test_markdown_keeps_text_as_text(marked_up, markup, make_run):
    text = markdown.render([marked_up], [compare(make_run({}), marked_up)])
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(text)
    inline = [child for token in tokens for child in token.children or ()]
    assert {child.type for child in inline} == {"text", "strong_open", "strong_close"}
    assert "html_block" not in {token.type for token in tokens}
    assert [token.content.count(printable(markup)) for token in tokens if token.type == "fence"] == [3]
    cells = [tokens[at + 1].children[0].content for at, token in enumerate(tokens) if token.type == "td_open"]
    assert cells[-2] == printable(markup).replace("\n", " ")
    assert text.count("\n# ") == 3  # inside the fence


def test_markdown_fits_and_counts_what_it_leaves_out(make_run):
    flood = Result("error", "crash", "é" * 9000 + "the cause")
    runs = [make_run({f"Op{i}/a/f": flood for i in range(300)}, f"engine{n}") for n in range(12)]
    text = markdown.render(runs)
    assert len(text.encode()) <= markdown.MAX_BYTES
    assert text.count("Tested gradcheck's gradient graphs") == 12
    assert text.count("more did not fit") == 13
    assert text.count("the cause\nRerun: gradcheck run") == text.count("```text") >= 12


def test_a_report_that_cannot_be_written_does_not_cost_the_others(make_run, tmp_path):
    (tmp_path / "taken").mkdir()
    with pytest.raises(InputError, match="taken"):
        write_reports([make_run({"A/a/f": "pass"})], json=tmp_path / "taken", markdown=tmp_path / "a.md")
    assert "1 pass" in (tmp_path / "a.md").read_text(encoding="utf-8")
