import os
import subprocess
import sys
from xml.etree import ElementTree

CONFIG = 'cases = "cases"\ndtypes = ["float32"]\n'


def pytest_in(folder, *arguments):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:hypothesispytest", *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    return done.returncode, done.stdout


def test_each_id_is_an_item_that_can_be_selected_and_rerun(project):
    (project / "toy.gradcheck.toml").write_text(f'backend = "toy:WrongSin"\n{CONFIG}')
    status, out = pytest_in(project, "-n", "2")
    assert (status, "2 failed, 4 passed" in out) == (1, True)
    assert "Rerun: gradcheck run --backend toy:WrongSin" in out
    assert "the gradients that toy:WrongSin 1.0 computes itself" in out
    assert "1 failed" in pytest_in(project, "--lf", "-k", "symbolic")[1]
    status, out = pytest_in(project, "toy.gradcheck.toml::Exp/c/float32")
    assert (status, "1 passed in" in out) == (0, True)


def test_expectations_are_strict_and_the_backend_is_found_beside_the_config(project):
    expect = '[[expect]]\ncases = ["Sin/*", "Exp/c/float32"]\nstatus = "fail"\nwhy = "a sign"'
    (project / "toy.gradcheck.toml").write_text(f'backend = "toy:WrongSin"\n{CONFIG}{expect}')
    status, out = pytest_in(project.parent)
    assert (status, "1 failed, 3 passed, 2 xfailed" in out) == (1, True)
    assert "Expected fail: a sign. If it is fixed" in out


def test_runxfail_shows_expected_and_known_failures_as_failures(project):
    expect = '[[expect]]\ncases = ["Sin/*"]\nstatus = "fail"\nwhy = "a sign"'
    (project / "toy.gradcheck.toml").write_text(f'backend = "toy:WrongSin"\n{CONFIG}{expect}')
    (project / "known.gradcheck.toml").write_text(
        'backend = "onnxruntime"\ninclude = ["LRN/window-size2/float32"]'
    )
    status, out = pytest_in(project, "--runxfail")
    assert (status, "3 failed, 4 passed" in out) == (1, True)
    assert "As expected: a sign" in out and "Known defect: " in out and "gradient of x" in out


def test_a_junit_case_holds_only_its_outcome_as_jenkins_requires(project):
    (project / "toy.gradcheck.toml").write_text(f'backend = "toy:WrongSin"\n{CONFIG}')
    pytest_in(project, "--junitxml", "r.xml")
    cases = ElementTree.parse(project / "r.xml").iter("testcase")
    assert sorted([child.tag for child in case] for case in cases) == [[]] * 4 + [["failure"]] * 2


def test_a_file_in_which_nothing_passes_fails_the_run(project):
    (project / "toy.gradcheck.toml").write_text(f'backend = "toy:Nothing"\n{CONFIG}')
    status, out = pytest_in(project)
    assert (status, "6 skipped" in out, "Nothing passed" in out) == (1, True, True)
    silent = [sys.executable, "-m", "pytest", "-p", "no:hypothesispytest", "-p", "no:terminal"]
    assert subprocess.run(silent, cwd=project).returncode == 1


def test_a_bad_config_is_a_collection_error_without_a_traceback(project):
    (project / "toy.gradcheck.toml").write_text('bakend = "toy"')
    status, out = pytest_in(project)
    assert (status, "Did you mean 'backend'" in out, "InputError" in out) == (2, True, False)


def test_telemetry_is_off_by_the_time_that_an_engine_loads(project, monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    (project / "shy.py").write_text(
        "import os\nfrom toy import Right\nassert os.environ['ORT_DISABLE_TELEMETRY']"
    )
    (project / "shy.gradcheck.toml").write_text(f'backend = "shy:Right"\n{CONFIG}')
    assert pytest_in(project)[0] == 0


def test_other_projects_load_nothing_heavy_and_keep_their_environment(tmp_path, monkeypatch):
    for name in [name for name in os.environ if "TELEMETRY" in name]:
        monkeypatch.delenv(name)
    (tmp_path / "test_it.py").write_text(
        "import os, sys\ndef test_it():\n    assert 'gradcheck.pytest_plugin' in sys.modules\n"
        "    assert not any('TELEMETRY' in name for name in os.environ)\n"
        "    assert not {'numpy', 'onnx', 'rich', 'typer', 'gradcheck.suite'} & set(sys.modules)"
    )
    status, out = pytest_in(tmp_path)
    assert (status, "gradcheck" in out) == (0, False)
