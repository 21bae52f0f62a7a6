"""Flags and steps that several commands share."""

import math
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib.machinery import PathFinder
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Option

from gradcheck import ledger
from gradcheck.errors import InputError
from gradcheck.garbage import collecting_rarely
from gradcheck.phrases import first_few

if TYPE_CHECKING:
    from gradcheck.suite import Config, Run, Suite

_BACKEND = "Backend"
_SELECTION = "Selection"
_REPORTS = "Reports"
_MOST_NAMES = 8

# The parameters of a command that stand for keys of a config, in the order in which `init` saves them.
_SETTINGS = (
    *("backend", "command", "mode", "python", "timeout", "max_opset", "source", "cases"),
    *("dtypes", "poses", "ops", "include", "exclude", "quick", "seed", "shard"),
)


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

Backend = Annotated[
    str | None,
    _flag(
        "--backend",
        "B",
        _BACKEND,
        "A name from `gradcheck backends`, or MODULE or MODULE:ATTRIBUTE. Default: onnxruntime.",
    ),
]
Command = Annotated[
    str | None,
    _flag(
        "--command", "CMD", _BACKEND, 'A program that speaks the command protocol, as in "node engine.mjs".'
    ),
]
_MODES = (
    "lowered: our gradient graphs on the backend. native: its own gradients. "
    "forward: its own Jacobian-vector products."
)
Mode = Annotated[str | None, _flag("--mode", "M", _BACKEND, _MODES)]
Modes = Annotated[list[str] | None, _flag("--mode", "M", _BACKEND, f"{_MODES} Repeatable.")]
Python = Annotated[str | None, _flag("--python", "EXE", _BACKEND, "Run the backend in this interpreter.")]
Timeout = Annotated[
    float | None, _flag("--timeout", "S", _BACKEND, "Seconds for one call to the backend. Default: 60.")
]
Jobs = Annotated[
    int | None,
    _flag("--jobs", "N", _BACKEND, "Processes. Default: one per core.", min=1, envvar="GRADCHECK_JOBS"),
]
ReduceSeconds = Annotated[
    float | None,
    _flag(
        "--reduce-seconds", "S", _BACKEND, "Time for reducing failures to their causes. Default: 30.", min=0
    ),
]

Ops = Annotated[list[str] | None, _flag("--op", "OP", _SELECTION, "Only this operator. Repeatable.")]
Include = Annotated[
    list[str] | None,
    _flag("--include", "GLOB", _SELECTION, "Only ids that match, such as 'Conv/*/float32'. Repeatable."),
]
Exclude = Annotated[
    list[str] | None, _flag("--exclude", "GLOB", _SELECTION, "No ids that match. Repeatable.")
]
Dtypes = Annotated[
    list[str] | None,
    _flag(
        "--dtype",
        "T",
        _SELECTION,
        "float16, bfloat16, float32 or float64. Repeatable. Default: the last two.",
    ),
]
Poses = Annotated[
    list[str] | None,
    _flag("--pose", "P", _SELECTION, "static, symbolic, weights, only or beyond. Repeatable. Default: all."),
]
Quick = Annotated[bool, _flag("--quick", None, _SELECTION, "One dtype and one pose per case.")]
Source = Annotated[
    str | None,
    _flag("--source", "bundled|onnx", _SELECTION, "onnx: ONNX's node tests, posed as gradient cases."),
]
Cases = Annotated[str | None, _flag("--cases", "DIR", _SELECTION, "Your own case file, or a folder of them.")]
Shard = Annotated[str | None, _flag("--shard", "I/N", _SELECTION, "Part I of N, from 1/N to N/N.")]
Seed = Annotated[int | None, _flag("--seed", "N", _SELECTION, "Other inputs and cotangents. Default: 0.")]
MaxOpset = Annotated[int | None, _flag("--max-opset", "N", _SELECTION, "Skip cases that need a newer opset.")]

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
    from gradcheck.backends.isolation import launcher
    from gradcheck.backends.isolation.process import Launch, started_ahead
    from gradcheck.backends.loading import switch_off_telemetry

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
    from gradcheck.suite.config import Config, read_config, read_settings

    config = read_config(path) if path else Config()
    settings = read_settings(given(context), Path())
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

    for case in read_cases(config.cases) if config.cases else ():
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
    flags = {key: context.params.get(key) for key in _SETTINGS}
    present = {key: it for key, it in flags.items() if it is not False and it not in (None, (), [])}
    return {key: list(it) if isinstance(it, tuple) else it for key, it in present.items()}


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
    from gradcheck.suite.config import DEFAULT_REDUCE_SECONDS
    from gradcheck.suite.records import together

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
    from gradcheck.graph.writing import is_standard_output, reserve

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
