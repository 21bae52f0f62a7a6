"""A release's ids, names, arguments and flags are all still there. More may be added."""

import inspect
import json
import subprocess
import sys
from importlib.util import find_spec
from itertools import product
from pkgutil import resolve_name

import pytest
import typer

from gradcheck import cli
from gradcheck.backends import BUILTINS
from gradcheck.strategies import families
from gradcheck.suite import Config, Selection


def is_installed(module):
    """A drop-in needs its framework."""
    framework = {"gradcheck.torch": "torch", "gradcheck.jax": "jax"}.get(module)
    return not framework or find_spec(framework)


@pytest.fixture
def interface(release):
    return json.loads((release / "interface.json").read_text())


@pytest.fixture
def ids(release):
    found = set()
    for line in (release / "ids.txt").read_text().splitlines():
        parts = product(*(field.split() for field in line.split("|")))
        found |= {f"{op}/{name}/{dtype}/{pose}".removesuffix("/static") for op, dtype, pose, name in parts}
    assert {"Gemm/transB/float64/only-w", "Training/cnn-adam/float32"} < found
    return found


def test_every_id_is_still_selected_and_its_edition_has_gained_none(release, ids):
    edition = json.loads((release / "report.json").read_text())["suite"]
    tasks, skipped = Selection(Config(dtypes=("float16", "bfloat16", "float32", "float64"))).plan("lowered")
    selected = {
        name
        for task in tasks
        for name, pose in zip(task.ids, task.poses, strict=True)
        if task.case.edition(pose) <= edition
    }
    released = ids - {item.id for item in skipped}
    assert released - selected == set(), "a released id keeps its name and its edition"
    assert selected - released == set(), f"edition {edition} is released: a new case needs a later `added`"


def test_every_documented_name_still_imports(release):
    for line in (release / "documented.txt").read_text().splitlines():
        module, names = line.split(":")
        for name in names.split():
            assert not is_installed(module) or callable(resolve_name(f"{module}:{name}"))


def test_a_program_that_follows_the_manual_still_runs(release):
    done = subprocess.run([sys.executable, "user.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_every_backend_and_family_keeps_its_name(interface):
    assert set(interface["choices"]["backends"]) <= set(BUILTINS)
    assert set(interface["choices"]["families"]) <= set(families())


def test_every_call_still_binds_its_arguments_and_defaults_as_it_did(interface):
    for function, parameters in interface["signatures"].items():
        if not is_installed(function.partition(":")[0]):
            continue
        now = inspect.signature(resolve_name(function)).parameters
        for position, (name, kind, *default) in enumerate(parameters):
            where = f"{name} of {function}"
            assert name in now, where
            assert now[name].kind.name in (kind, "POSITIONAL_OR_KEYWORD"), where
            assert "POSITIONAL" not in kind or list(now).index(name) == position, where
            assert default in ([], [repr(now[name].default)]), where
        for name in now.keys() - {name for name, *_ in parameters}:
            optional = now[name].default is not now[name].empty or now[name].kind.name.startswith("VAR_")
            assert optional, f"{function} has come to need {name}"


def test_every_command_still_takes_its_arguments_and_flags(interface):
    commands = typer.main.get_command(cli._application([])).commands
    for command, parameters in interface["commands"].items():
        now = commands[command].params
        options = {
            flag: parameter
            for parameter in now
            if parameter.param_type_name == "option"
            for flag in parameter.opts
        }
        arguments = iter([parameter for parameter in now if parameter.param_type_name == "argument"])
        needed = []
        for flags, kind, required, repeatable, switch in parameters:
            for current in [next(arguments)] if kind == "argument" else [options[flag] for flag in flags]:
                assert current.multiple >= repeatable and getattr(current, "is_flag", False) == switch, (
                    command,
                    flags,
                )
                needed += [current] * required
        assert [
            parameter.name for parameter in now if parameter.required and parameter not in needed
        ] == [], command
