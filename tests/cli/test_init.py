import tomllib
from dataclasses import replace

import pytest

from gradcheck.catalog import EDITION
from gradcheck.suite import read_config


def test_init_is_green_today_red_on_a_change_and_green_again_after_update(cli, project):
    path = project / "toy-WrongSin.gradcheck.toml"
    assert cli("init", "--backend", "toy:WrongSin", "--cases", "cases", "--dtype", "fp32").status == 0
    config = tomllib.loads(path.read_text())
    (expectation,) = config.pop("expect")
    assert (expectation["status"], expectation["cases"]) == ("fail", "Sin/c/float32*")
    assert config == {
        "backend": "toy:WrongSin",
        "mode": "native",
        "suite": EDITION,
        "cases": "cases",
        "dtypes": ["float32"],
        "unsupported": "fail",
    }
    assert cli("run", path.name).status == 0

    with (project / "toy.py").open("a") as engine:
        engine.write("\nWrongSin = Right\n")
    fixed = cli("run", path.name)
    assert (fixed.status, "2 unexpected pass" in fixed.out) == (1, True)

    path.write_bytes(("# Ours.\n" + path.read_text()).replace("\n", "\r\n").encode("utf-8-sig"))
    assert "removed: Sin/c/float32*" in cli("init", "--update").out
    assert path.read_bytes().startswith(b"\xef\xbb\xbf# Ours.\r\n")
    assert tomllib.loads(path.read_text("utf-8-sig")) == config


def test_init_overwrites_nothing_and_guesses_nothing(cli, project):
    assert "name the backend" in cli("init").err
    assert "name the config file" in cli("init", "--update").err
    (project / "b.gradcheck.toml").write_text("# mine")
    assert "add --update" in cli("init", "--backend", "b").err
    assert (project / "b.gradcheck.toml").read_text() == "# mine"


def test_init_saves_the_poses_and_a_rerun_command_overrides_them(cli, project):
    assert cli("init", "--backend", "toy:Right", "--cases", "cases", "--pose", "Symbolic").status == 0
    config = read_config(project / "toy-Right.gradcheck.toml")
    assert config.poses == ("symbolic",)
    assert {line.rpartition("/")[2] for line in cli("run", str(config.path), "--list").out.split()} == {
        "symbolic"
    }
    assert "--pose static" in replace(config, poses=("static",)).command_line("float32", with_file=True)
    assert "unknown pose 'weight'. Did you mean 'weights'" in cli("run", "--pose", "weight").err


BOTH_MODES = """
class Both(Right):
    def jvp(self, model, inputs, tangents):
        outputs, gradients = self.vjp(model, inputs, {"y": tangents["x"]}, ["x"])
        return outputs, {"y": gradients["x"]}
"""


@pytest.mark.parametrize("states_its_mode", [True, False])
def test_each_mode_gets_and_keeps_a_config_of_its_own(cli, project, states_its_mode):
    with (project / "toy.py").open("a") as engine:
        engine.write(BOTH_MODES)
    flags = ["--backend", "toy:Both", "--cases", "cases/Sin.toml", "--quick"]
    reverse, forward = project / "toy-Both.gradcheck.toml", project / "toy-Both-forward.gradcheck.toml"
    cli("init", *flags)
    if not states_its_mode:
        reverse.write_text(reverse.read_text().replace('mode = "native"\n', ""))
    before = reverse.read_text()
    refused = cli("init", "--backend", "toy:Both", "--mode", "forward", "--update")
    assert refused.status == 2 and "native mode, and this run is in forward mode" in refused.err
    assert cli("init", *flags, "--mode", "forward").status == 0
    assert cli("init", "--update", "--mode", "forward", "--seed", "3").status == 0
    assert (read_config(forward).mode, read_config(forward).seed, reverse.read_text()) == (
        "forward",
        3,
        before,
    )


def test_an_update_points_at_a_why_of_the_owners_whose_status_changed(cli, project):
    entry = '[[expect]]\ncases = "Sin/*"\nstatus = "error"\nwhy = "ticket 12"\n'
    (project / "a.gradcheck.toml").write_text(
        f'backend = "toy:WrongSin"\ncases = "cases"\nquick = true\n{entry}'
    )
    assert "Sin/* is now fail. Check its `why`: ticket 12" in cli("init", "--update").out
