import json
from pathlib import Path

import pytest


def write(path, results, name="engine", version="1", **more):
    """A report with only the keys that the format requires."""
    entries = [
        {"id": f"{op}/c/float32", "op": op, "dtype": "float32", "status": status, "reason": None}
        | {"message": "", "expected": status != "fail"}
        for op, status in results.items()
    ]
    backend = {"name": name, "version": version, "mode": "lowered"}
    Path(path).write_text(json.dumps({"format": 1, "backend": backend, "results": entries, **more}))


def test_merged_shards_are_the_whole_run(cli, results):
    run = ("run", "--backend", "toy:WrongSin", "--cases", "cases")
    cli(*run, "--json", "whole.json", "--html", "r.html", "--markdown", "r.md", "--junit", "r.xml")
    assert all("Sin/c/float32" in Path(name).read_text() for name in ("r.html", "r.md", "r.xml"))
    for index in "12":
        cli(*run, "--shard", f"{index}/2", "--json", f"{index}.json")
    assert cli("report", "2.json", "1.json", "--json", "merged.json").status == 1
    assert results("merged.json") == results("whole.json")


def test_a_missing_shard_fails_the_report_and_is_remembered(cli):
    write("1.json", {"A": "pass"}, shard=[1, 3])
    write("3.json", {"C": "pass"}, shard=[3, 3])
    for arguments in (("1.json", "3.json", "--json", "m.json"), ("m.json",)):
        done = cli("report", *arguments)
        assert done.status == 1
        assert "no report for shard 2/3" in done.out


@pytest.mark.parametrize(
    ("op", "more", "words"),
    [
        ("A", {"shard": [1, 2]}, "shard 1/2 is given twice"),
        ("B", {"shard": [2, 3]}, "number of shards is 2 and 3"),
        ("B", {"shard": [2, 2], "seed": 1}, "seed is 0 and 1"),
        ("A", {"shard": [2, 2]}, "both have A/c/float32"),
        ("B", {"shard": [3, 2]}, "cannot be"),
        ("B", {"name": "other"}, "--json holds one run"),
    ],
)
def test_reports_that_are_not_one_run_are_refused(cli, op, more, words):
    write("1.json", {"A": "pass"}, shard=[1, 2])
    write("2.json", {op: "pass"}, **more)
    done = cli("report", "1.json", "2.json", "--json", "m.json")
    assert (done.status, Path("m.json").exists()) == (2, False)
    assert words in done.err


def test_minimal_reports_stand_side_by_side_in_every_format(cli):
    write("a.json", {"Gemm": "pass"}, "alpha")
    write("b.json", {"Gemm": "unsupported", "Conv": "pass"}, "[beta]")
    done = cli("report", "a.json", "b.json", "--html", "r.html", "--markdown", "r.md", "--junit", "r.xml")
    assert done.status == 0
    assert "[beta] 1 (lowered)" in done.out
    assert "| Gemm | 1 pass | 1 unsupported |" in Path("r.md").read_text()
    assert all("alpha" in Path(name).read_text() for name in ("r.html", "r.xml"))


@pytest.mark.parametrize("arguments", [("old.json", "new.json"), ("new.json", "--baseline", "old.json")])
def test_two_runs_of_a_backend_show_what_changed(cli, arguments):
    write("old.json", {"A": "pass", "B": "fail", "C": "pass", "D": "pass"})
    write("new.json", {"A": "unsupported", "B": "pass", "C": "pass", "E": "pass"}, version="2")
    done = cli("report", *arguments)
    assert done.status == 1
    assert "A/c/float32: pass -> unsupported" in done.out
    assert "1 regressed, 1 fixed, 1 added, 1 removed." in done.out
    write("new.json", {"A": "pass", "B": "pass"}, version="2")
    assert cli("report", *arguments).status == 0


def test_a_report_never_overwrites_its_input(cli):
    write("a.json", {"A": "pass"})
    assert cli("report", "a.json", "--html", "a.json").status == 2
    assert cli("report", "a.json").status == 0
