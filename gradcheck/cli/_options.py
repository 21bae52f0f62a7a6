"""Flags and steps that several commands share."""

import math
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import wraps
from importlib.machinery import PathFinder
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Option

from gradcheck import ledger
from gradcheck.errors import InputError
from gradcheck.garbage import collecting_rarely
from gradcheck.phrases import first_few
from gradcheck.settings import BACKEND, MODES_HELP, Flag, Settings

if TYPE_CHECKING:
    from gradcheck.suite import Config, Run, Suite

_REPORTS = "Reports"
_MOST_NAMES = 8


def argument(metavar: str, text: str) -> Any:
    return Argument(metavar=metavar, help=text, show_default=False)


def _flag(name: str, metavar: str | None, panel: str | None, text: str, **more: Any) -> Any:
    return Option(name, metavar=metavar, help=text, rich_help_panel=panel, show_default=False, **more)


Model = Annotated[Path, argument("MODEL", "An .onnx, .onnxtxt, .textproto or .json file.")]
Output = Annotated[
    Path, Option("--output", "-o", metavar="OUT", help="Where to write it.", show_default=False)
]
Wrt = Annotated[
    list[str] | None,
    _flag(
        "--wrt", "NAME", None, "An input, initializer or inner value. Repeatable. Default: the float inputs."
    ),
]
Weights = Annotated[bool, _flag("--weights", None, None, "Add every differentiable float initializer.")]
STRAIGHT_THROUGH = "Pass an estimate of the gradient through rounding and quantisation."
Imports = Annotated[
    list[str] | None,
    _flag("--import", "MODULE", None, "A module that registers your own operators. Repeatable."),
]

_FLAGS = {key: setting.flag for key, setting in Settings.declared().items() if setting.flag}


def _option(flag: Flag) -> Any:
    name, _, metavar = flag.usage.partition(" ")
    return _flag(name, metavar or None, flag.panel, flag.help)


def with_settings(name: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give the command `name` the flags that `Settings` declares for it. `configure` reads their values."""
    added = {key: flag for key, flag in _FLAGS.items() if name in flag.commands}

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @wraps(command)
        def with_flags(**arguments: Any) -> None:
            command(**{key: value for key, value in arguments.items() if key not in added})

        flags = [
            Parameter(
                key,
                Parameter.KEYWORD_ONLY,
                default=None,
                annotation=Annotated[flag.takes | None, _option(flag)],
            )
            for key, flag in added.items()
        ]
        own = [
            parameter.replace(kind=Parameter.KEYWORD_ONLY)
            for parameter in signature(command).parameters.values()
        ]
        with_flags.__signature__ = Signature([*flags, *own])  # type: ignore[attr-defined]
        return with_flags

    return decorate


Backend = Annotated[str | None, _option(_FLAGS["backend"])]
Mode = Annotated[str | None, _flag("--mode", "M", BACKEND, MODES_HELP)]
Jobs = Annotated[
    int | None,
    _flag("--jobs", "N", BACKEND, "Processes. Default: one per core.", min=1, envvar="GRADCHECK_JOBS"),
]
ReduceSeconds = Annotated[
    float | None,
    _flag(
        "--reduce-seconds", "S", BACKEND, "Time for reducing failures to their causes. Default: 30.", min=0
    ),
]

Json = Annotated[Path | None, _flag("--json", "F", _REPORTS, "Write every result as JSON.")]
Junit = Annotated[Path | None, _flag("--junit", "F", _REPORTS, "Write JUnit XML.")]
Markdown = Annotated[Path | None, _flag("--markdown", "F", _REPORTS, "Write a summary in Markdown.")]
Html = Annotated[Path | None, _flag("--html", "F", _REPORTS, "Write a self-contained page.")]
Reproducers = Annotated[
    Path | None,
    _flag("--reproducers", "DIR", _REPORTS, "Save each failure as a script that needs no gradcheck."),
]


def get_ahead(context: Context) -> None:
    """For a command that runs the suite, before it loads onnx: its worker loads that meanwhile."""
    from gradcheck.backends import switch_off_telemetry
    from gradcheck.backends.isolation import launcher
    from gradcheck.backends.isolation.process import Launch, started_ahead

    _use_one_thread()
    switch_off_telemetry()
    if given(context).keys().isdisjoint(("command", "python")):
        context.with_resource(started_ahead(Launch.now("worker", launcher.arguments(), os.getcwd())))
    context.with_resource(collecting_rarely())


def _use_one_thread() -> None:
    """The graphs are tiny, so threads only fight the other jobs. This must precede the import of numpy."""
    for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"):
        os.environ.setdefault(variable, "1")


def configure(context: Context, path: Path | None = None) -> "Config":
    """The config file's settings, if there is one, with the flags that were given in their place."""
    _use_one_thread()
    from gradcheck.suite import Config, read_config

    config = read_config(path) if path else Config()
    settings = Config.read(given(context), Path())
    if "backend" in settings or "command" in settings:
        config = replace(config, command=None, python=config.python if "backend" in settings else None)
    config = replace(config, **settings | {"exclude": config.exclude + settings.get("exclude", ())})
    for file in (*_backend_files(config), *_side_files(config)):
        ledger.enter_input(file)
    return config


def _backend_files(config: "Config") -> Iterator[Path]:
    """What the backend's process will read, as far as the settings name it."""
    if config.command:
        yield from (Path(config.command.directory, word) for word in config.command.words)
        return
    if config.python:
        yield Path(config.python)
    folders = [os.getcwd(), *sys.path, os.path.abspath(config.path.parent if config.path else "")]
    for name in config.backend.partition(":")[0].split("."):
        if not (spec := PathFinder.find_spec(name, folders)):
            return
        if spec.origin:
            yield Path(spec.origin)
        folders = list(spec.submodule_search_locations or ())


def _side_files(config: "Config") -> Iterator[Path]:
    """The tensors and modules of the user's cases, which are read only when, and where, a case runs."""
    from gradcheck.catalog import read_cases

    if not config.cases:
        return
    for case in read_cases(config.cases):
        yield from (
            tensor.file for tensor in (*case.inputs.values(), *case.constants.values()) if tensor.file
        )
        yield from map(Path, case.imports)


def import_all(modules: list[str] | None) -> list[str]:
    """Import the modules of `--import`, and return them in a form that a worker process can import too."""
    from gradcheck.backends import import_module

    names = [os.path.abspath(name) if name.endswith(".py") else name for name in modules or ()]
    for name in names:
        if file := getattr(import_module(name), "__file__", None):
            ledger.enter_input(Path(file))
    return names


def listed(names: Sequence[str]) -> str:
    return first_few(names, _MOST_NAMES)


def given(context: Context) -> dict[str, Any]:
    """The settings that the command's flags give, as a config file would."""
    flags = {key: context.params.get(key) for key in _FLAGS}
    present = {
        key: value for key, value in flags.items() if value is not False and value not in (None, (), [])
    }
    return {key: list(value) if isinstance(value, tuple) else value for key, value in present.items()}


def one_mode(context: Context, config: "Config") -> "Config":
    """For a command that works in one mode."""
    if len(config.modes) > 1:
        raise InputError(
            f"{context.info_name} works in one mode at a time: choose {' or '.join(config.modes)} with --mode"
        )
    return config


def run_with_progress(
    suites: Sequence["Suite"], jobs: int | None, reduce_seconds: float | None = None
) -> list["Run"]:
    """Run each mode, and then reduce the unexpected failures. The modes share the time for that."""
    from gradcheck.report.terminal import counting, progress
    from gradcheck.suite import DEFAULT_REDUCE_SECONDS, together

    seconds = DEFAULT_REDUCE_SECONDS if reduce_seconds is None else reduce_seconds
    if math.isnan(seconds):
        raise InputError("--reduce-seconds must be a number from 0 up, not nan")
    runs: list[Run] = []
    for suite in suites:
        if any(run.unfinished for run in runs):
            runs.append(suite.not_run())
            continue
        label = f"{suite.backend.name} ({suite.backend.mode})" if len(suites) > 1 else suite.backend.name
        with progress(suite.size, label) as advance:
            runs.append(suite.run(jobs, advance))
    failing = [index for index, run in enumerate(runs) if run.unexpected]
    if failing and not any(run.unfinished for run in runs):
        for index in failing:
            share = seconds / len(failing)
            with counting(f"Reducing failures, for at most {share:g} s") as count:
                runs[index] = suites[index].reduced(runs[index], share, count)
    return together(runs)


def check_writable(*paths: Path | None, update: bool = False) -> None:
    """Reserve the command's outputs. If one is standard output, it has that to itself."""
    from gradcheck.graph import is_standard_output, reserve

    for path in filter(None, paths):
        reserve(path, update=update)
        if is_standard_output(path):
            sys.stdout = sys.stderr


def make_folder(path: Path) -> None:
    """Make sure, before the work, that there is a folder here that can be written to."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        cause = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise InputError(f"cannot write to {path}: {cause}") from None
