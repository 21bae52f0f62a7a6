"""One config, run and report for several modes."""

import json
import subprocess
import sys
import tomllib
from xml.etree import ElementTree

import pytest

ENGINES = """
class Both(Right):
    default_modes = ("native", "forward")
    forward = Right()

    def jvp(self, model, inputs, tangents):
        outputs, gradients = self.forward.vjp(model, inputs, {"y": tangents["x"]}, ["x"])
        return outputs, {"y": gradients["x"]}

class WrongForward(Both):
    forward = WrongSin()

class WrongBoth(WrongForward, WrongSin):
    pass

class NoForward(Both):
    forward = Nothing()

class OnlySin(Right):
    def before(self, op):
        if op != "Sin":
            raise NotImplementedError(f"no row for {op}")

class Table(OnlySin, Both):
    forward = OnlySin()
"""
QUICK = ("--cases", "cases", "--quick", "--reduce-seconds", "0")
HEAD = 'backend = "toy:WrongForward"\ncases = "cases"\nquick = true\n'


@pytest.fixture(autouse=True)
def engines(project):
    with (project / "toy.py").open("a") as file:
        file.write(ENGINES)


def test_every_default_mode_runs_and_every_report_names_it(cli, project):
    files = ("--json", "r.json", "--junit", "r.xml", "--markdown", "r.md", "--html", "r.html")
    done = cli("run", "--backend", "toy:WrongForward", *QUICK, *files, "--reproducers", "out")
    assert done.status == 1
    assert done.out.startswith("toy:WrongForward 1.0, native mode\n")
    assert "In forward mode: 1 not as expected." in done.out and "--mode forward" in done.out
    report = json.loads((project / "r.json").read_text())
    assert (report["format"], list(report["modes"]), len(report["results"])) == (2, ["native", "forward"], 6)
    wrong = [(result["mode"], result["id"]) for result in report["results"] if not result["expected"]]
    assert wrong == [("forward", "Sin/c/float32")]
    assert [suite.get("failures") for suite in ElementTree.parse(project / "r.xml").getroot()] == ["0", "1"]
    assert "native and forward mode" in (project / "r.md").read_text().splitlines()[0]
    assert "1.0, native and forward mode</h1>" in (project / "r.html").read_text()
    assert [path.parent.name for path in (project / "out").rglob("*.py")] == ["forward"]

    assert cli("report", "r.json", "--json", "again.json").status == 1
    assert json.loads((project / "again.json").read_text()) == report
    report["results"][0]["mode"] = "lowered"
    (project / "r.json").write_text(json.dumps(report))
    assert "r.json is not a gradcheck report: unknown mode 'lowered'" in cli("report", "r.json").err


def test_a_mode_with_nothing_to_pass_is_told_and_fails_nothing_unless_it_runs_alone(cli):
    done = cli("run", "--backend", "toy:NoForward", *QUICK, "--json", "r.json")
    assert (done.status, "Nothing passed in this mode." in done.out) == (0, True)
    assert cli("report", "r.json").status == 0
    assert cli("run", "--backend", "toy:NoForward", *QUICK, "--mode", "forward").status == 1


def test_a_mode_that_the_backend_lacks_is_refused_before_any_runs(cli):
    done = cli("run", "--backend", "toy:Right", *QUICK, "--mode", "native", "--mode", "forward")
    assert (done.status, done.out, "has no jvp" in done.err) == (2, "", True)


def test_init_shares_an_expectation_between_modes_until_they_differ(cli, project):
    path = project / "a.gradcheck.toml"
    assert cli("init", path.name, "--backend", "toy:WrongBoth", *QUICK).status == 0
    config = tomllib.loads(path.read_text())
    assert (config["mode"], ["modes" in entry for entry in config["expect"]]) == (
        ["native", "forward"],
        [False],
    )
    with (project / "toy.py").open("a") as file:
        file.write("\nWrongBoth = WrongForward\n")
    assert cli("init", "--update", "--mode", "native").status == 0
    config = tomllib.loads(path.read_text())
    assert (config["mode"], config["expect"][0]["modes"]) == (["native", "forward"], ["forward"])
    assert cli("run", path.name).status == 0


def test_reduce_takes_the_mode_in_which_the_id_fails(cli, project):
    (project / "a.gradcheck.toml").write_text(HEAD)
    done = cli("reduce", "Sin/c/float32", "a.gradcheck.toml")
    assert (done.status, "In forward mode:\nSin/c/float32: fail" in done.out) == (0, True)


def test_pytest_has_an_item_for_each_mode(project):
    expect = '[[expect]]\ncases = "Sin/*"\nmodes = ["forward"]\nstatus = "fail"'
    (project / "a.gradcheck.toml").write_text(f'{HEAD}mode = ["native", "forward"]\n{expect}')
    command = [sys.executable, "-m", "pytest", "-v", "-p", "no:hypothesispytest"]
    out = subprocess.run(command, capture_output=True, text=True).stdout
    assert "::Sin/c/float32[native] PASSED" in out and "::Sin/c/float32[forward] XFAIL" in out
    assert "(native mode)" in out and "(forward mode)" in out


def test_operators_of_which_nothing_runs_take_one_line_and_one_expectation(cli, project):
    done = cli("run", "--backend", "toy:Table", "--cases", "cases", "--markdown", "r.md", "--html", "r.html")
    line = "2 operators unsupported in every case: Exp, Sinh."
    for text in (done.out, (project / "r.md").read_text()):
        assert line in text and "Exp" not in text.replace(line, "")
    assert line in (project / "r.html").read_text()
    cli("init", "a.gradcheck.toml", "--backend", "toy:Table", *QUICK)
    (entry,) = tomllib.loads((project / "a.gradcheck.toml").read_text())["expect"]
    assert (len(entry["cases"]), entry["status"], "modes" in entry) == (2, "unsupported", False)
