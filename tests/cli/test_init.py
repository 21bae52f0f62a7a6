import tomllib
from dataclasses import replace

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
