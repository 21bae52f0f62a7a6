import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest

TOY = ("run", "--cases", "cases", "--backend")


def test_bundled_cases_pass_on_onnxruntime_by_default(cli, results):
    run = cli("run", "--op", "gemm", "--include", "*/transB/*", "--json", "out.json")
    assert run.status == 0
    assert re.search(r"Gemm +5 pass +5 pass", run.out)
    assert "gradcheck's gradient graphs, run on onnxruntime" in run.out
    assert results("out.json")[0]["id"] == "Gemm/transB/float32"


def test_a_failure_comes_with_a_command_that_gives_the_same_failure(cli, results):
    run = cli(*TOY, "toy:WrongSin", "--seed", "7", "--dtype", "half", "--json", "all.json")
    assert run.status == 1
    assert "Sin/c/float16: fail (wrong-value)" in run.out
    assert "the gradients that toy:WrongSin 1.0 computes itself" in run.out
    command = shlex.split(re.search(r"Rerun: (.*)", run.out)[1])
    assert cli(*command[1:], "--json", "one.json").status == 1
    assert results("one.json") == [r for r in results("all.json") if r["id"] == "Sin/c/float16"]


def test_results_depend_on_neither_jobs_nor_shards(cli, results):
    cli(*TOY, "toy:WrongSin", "--jobs", "1", "--json", "serial.json")
    cli(*TOY, "toy:WrongSin", "--jobs", "2", "--json", "parallel.json")
    cli(*TOY, "toy:WrongSin", "--shard", "2/2", "--json", "shard.json")
    serial, shard = results("serial.json"), results("shard.json")
    assert results("parallel.json") == serial
    assert len(shard) == 4
    assert all(result in serial for result in shard)


def test_a_run_in_which_nothing_passes_fails(cli):
    run = cli(*TOY, "toy:Nothing")
    assert (run.status, "12 unsupported" in run.out, "Nothing passed" in run.out) == (1, True, True)


def test_a_case_file_brings_its_own_operator(cli, project):
    (project / "own").mkdir()
    (project / "own" / "Cube.toml").write_text(
        'imports = ["cubes"]\n[[case]]\nname = "c"\ngraph = "y = suite.test.Cube(x)"\ninputs.x = [3]'
    )
    (project / "own" / "cubes.py").write_text(CUBES)
    run = cli("run", "--cases", "own", "--backend", "precise")
    assert (run.status, "4 pass in" in run.out) == (0, True), run


def test_the_death_of_one_of_our_own_processes_costs_only_its_case(cli, project, results):
    (project / "cases" / "Fatal.toml").write_text(
        'imports = ["fatal"]\n[[case]]\nname = "c"\ndtypes = ["float32"]\ninputs.x = []\n'
        'model = "g (float x) => (float y) { y = suite.test.Fatal(x) }"'
    )
    (project / "cases" / "fatal.py").write_text(
        'import os, gradcheck\ngradcheck.forward("Fatal", domain="suite.test")(lambda x: os._exit(9))'
    )
    assert cli(*TOY, "toy:Right", "--jobs", "2", "--json", "out.json").status == 1
    (lost,) = [result for result in results("out.json") if result["status"] != "pass"]
    assert (lost["id"], lost["status"], len(results("out.json"))) == ("Fatal/c/float32", "inconclusive", 13)
    assert "ended with status 9" in lost["message"]


CUBES = """
from gradcheck import forward, rule

@forward("Cube", domain="suite.test")
def cube(x):
    return x**3

@rule("Cube", domain="suite.test")
def cube_rule(b, op):
    (x,) = op.inputs
    return (op.cotangent * 3 * x * x,)
"""


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("jobs", "sign"), [(1, signal.SIGINT), (2, signal.SIGINT), (2, signal.SIGKILL)])
def test_stopping_a_run_leaves_no_process_and_after_ctrl_c_a_report(project, jobs, sign):
    command = [
        sys.executable,
        "-m",
        "gradcheck",
        *TOY,
        "toy:Hangs",
        "--jobs",
        str(jobs),
        "--json",
        "out.json",
    ]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            wait_until(lambda: len(list(project.glob("hanging-*"))) == jobs)
            (os.killpg if sign == signal.SIGINT else os.kill)(process.pid, sign)
            output = process.communicate(timeout=60)[0]
        finally:
            process.kill()
    pids = [int(pid) for path in project.glob("hanging-*") for pid in path.name.split("-")[1:]]
    wait_until(lambda: not any(map(alive, pids)))
    assert "Traceback" not in output
    if sign == signal.SIGINT:
        report = json.loads((project / "out.json").read_text())
        assert (process.returncode, len(report["results"]), report["unfinished"]) == (130, 8, 4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--json", "no folder/out.json"], "there is no folder no folder"),
        (["--json", "cases"], "it is a folder"),
        (["--json", "out", "--html", "out"], "also uses it"),
        (["--shard", "0/2"], "I from 1 to N"),
        (["--dtype", "float8"], "unknown dtype"),
        (["--mode", "nativ"], "Did you mean 'native'"),
        (["--op", "sinn"], "Did you mean 'Sin'"),
        (["--timeout", "0"], "positive number"),
        (["--backend", "onnxrutime"], "Did you mean 'onnxruntime'"),
        (["missing.gradcheck.toml"], "cannot read missing.gradcheck.toml"),
        (["cases"], "use --cases"),
    ],
)
def test_bad_input_gets_one_line_and_status_2(cli, arguments, message):
    run = cli("run", "--cases", "cases", *arguments)
    assert (run.status, run.out, run.err.count("\n")) == (2, "", 1)
    assert message in run.err


def test_a_broken_case_stops_the_run_before_it_starts(cli, project):
    (project / "cases" / "Tan.toml").write_text(
        '[[case]]\nname = "c"\ngraph = "y = Tan(x, x)"\ninputs.x = [3]'
    )
    run = cli(*TOY, "toy:Right")
    assert (run.status, run.out) == (2, "")
    assert "Tan.toml: case 'c': the graph is not valid" in run.err


def test_junit_has_the_time_of_each_case(cli):
    slow = "import time, toy\nclass Slow(toy.Right):\n    def before(self, op):\n        time.sleep(0.01)"
    Path("slow.py").write_text(slow)
    cli(*TOY, "slow:Slow", "--quick", "--junit", "out.xml")
    assert [float(element.get("time")) > 0 for element in ElementTree.parse("out.xml").iter("testcase")] == [
        True
    ] * 3
