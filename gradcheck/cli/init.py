"""`gradcheck init`."""

import codecs
import os
import re
import shlex
import sys
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gradcheck.cli import INTERRUPTED
from gradcheck.cli import _options as options
from gradcheck.errors import InputError
from gradcheck.report.text import printable

if TYPE_CHECKING:
    from gradcheck.suite import Config

SUFFIX = ".gradcheck.toml"


@options.with_settings("init")
def command(
    context: typer.Context,
    config: Annotated[
        Path | None, options.argument("CONFIG", f"The file to write. Default: BACKEND{SUFFIX}.")
    ] = None,
    update: Annotated[
        bool, typer.Option("--update", help="Refresh an existing file, keeping your comments and words.")
    ] = False,
    table: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write a starting table for an engine that does not read ONNX."),
    ] = None,
    jobs: options.Jobs = None,
    reduce_seconds: options.ReduceSeconds = None,
) -> None:
    """Run the suite and write a config that saves these flags and expects today's results."""
    given = options.given(context)
    backend, command, mode = given.get("backend"), given.get("command"), given.get("mode")
    if table:
        if config or update or given:
            raise InputError("--table only writes the table. Then: gradcheck init --backend MODULE:backend")
        _start_table(table)
        return
    options.get_ahead(context)
    flags = options.configure(context)
    path = (_existing if update else _new)(config, backend, command, flags.modes)
    options.check_writable(path, update=update)
    settings = options.configure(context, path) if update else flags
    from gradcheck.catalog import EDITION
    from gradcheck.graph import is_stream, read_text, write_atomically
    from gradcheck.report.terminal import show_baseline
    from gradcheck.suite import concerns, open_suites
    from gradcheck.suite.baseline import Baseline
    from gradcheck.suite.config_writer import TEMPLATE, refresh, split_config
    from gradcheck.validation import located

    text = read_text(path) if update else TEMPLATE
    with located(path):
        split_config(text)
    old_modes = _modes_of(path) if update and (mode or backend or command) else ()
    with open_suites(replace(settings, expect=(), suite=EDITION, unsupported="skip", path=path)) as suites:
        modes = suites[0].modes
        all_modes = list(dict.fromkeys((*old_modes, *modes)))
        if old_modes and set(old_modes).isdisjoint(modes):
            raise InputError(
                f"{path} holds the results of {' and '.join(old_modes)} mode, and this run is in "
                f"{' and '.join(modes)} mode. To have it hold both, give --mode {','.join(all_modes)}."
            )
        runs = options.run_with_progress(suites, jobs, reduce_seconds)
        if any(run.unfinished for run in runs):
            print(f"Interrupted: {path} was not written.")
            raise typer.Exit(INTERRUPTED)
        baselines = {
            run.backend.mode: Baseline(run.records, suite.retry(run))
            for suite, run in zip(suites, runs, strict=True)
        }
    folder = Path() if is_stream(path) else path.parent
    saved = {key: _saved(key, settings, folder) for key in given if key != "mode"}
    stated_mode = all_modes if len(all_modes) > 1 else all_modes[0]
    if update and (mode or len(all_modes) > len(modes)):
        saved["mode"] = stated_mode
    if not update:
        head = {"command" if command else "backend": backend, "mode": stated_mode, "suite": EDITION}
        saved = head | saved | {"unsupported": "fail"}
    elif settings.suite < EDITION:
        saved["suite"] = EDITION
    if update and (backend or command):  # Each takes the place of the other.
        saved |= dict.fromkeys(("backend", "python") if command else ("command",))
    if update:
        text = read_text(path)  # it may have been edited while the suite ran
    refreshed = refresh(
        text,
        saved,
        baselines,
        suites[0].selection.knows,
        lambda expectation: concerns(expectation, runs[0].backend),
        [other for other in all_modes if other not in modes],
    )
    write_atomically(path, _as_before(refreshed.text, path) if update else refreshed.text)
    collected = "pytest, or " if path.name.endswith(SUFFIX) else ""
    show_baseline(runs, refreshed, path, f"{collected}gradcheck run {shlex.quote(str(path))}")
    for entry in refreshed.to_reword:
        print(printable(f"{', '.join(entry.patterns)} is now {entry}. Check its `why`: {entry.why}"))
    raise typer.Exit(0 if any(run.has_pass for run in runs) else 1)


def _start_table(path: Path) -> None:
    from gradcheck.graph import write_atomically
    from gradcheck.suite.starting_table import starting_table

    if os.path.lexists(path):
        raise InputError(f"{path} exists, and is left as it is")
    if path.suffix != ".py" or not path.stem.isidentifier():
        raise InputError(
            f"a table is a Python module, so it needs a name such as my_table.py, not {path.name}"
        )
    if path.stem in sys.modules or find_spec(path.stem):
        raise InputError(f"{path.name} would hide the module {path.stem}. Try {path.stem}_table.py")
    options.check_writable(path)
    write_atomically(path, starting_table(path.stem))
    where = f" in {path.parent}" if path.parent != Path() else ""
    print(printable(f"Wrote {path}. Put your engine in place of its toy one, and run{where}:"))
    print(printable(f"  gradcheck run --backend {path.stem}:backend"))


def _default_path(backend: str | None, command: str | None, modes: Sequence[str]) -> Path:
    """A command is known by its last word that is no option, as `node engine.mjs` is.

    The modes join the name where the plain one has gone to others.
    """
    words = [Path(word.strip("'\"")).stem for word in (command or "").split() if not word.startswith("-")]
    stem = re.sub(r"[^\w-]+", "-", backend or "".join(words[-1:])).strip("-") or "engine"
    plain, with_mode = Path(stem + SUFFIX), Path("-".join([stem, *modes]) + SUFFIX)
    if modes and (set(modes).isdisjoint(_modes_of(plain)) if plain.is_file() else with_mode.is_file()):
        return with_mode
    return plain


def _new(path: Path | None, backend: str | None, command: str | None, modes: Sequence[str]) -> Path:
    from gradcheck.graph import is_stream

    if not backend and not command:
        raise InputError("name the backend to test, as in: gradcheck init --backend onnxruntime")
    path = path or _default_path(backend, command, modes)
    if os.path.lexists(path) and not is_stream(path):
        raise InputError(f"{path} exists. To refresh it and keep your comments, add --update.")
    return path


def _existing(path: Path | None, backend: str | None, command: str | None, modes: Sequence[str]) -> Path:
    from gradcheck.suite import read_config

    if path:
        return path
    if (backend or command) and (default := _default_path(backend, command, modes)).is_file():
        return default
    found = sorted(Path().glob(f"*{SUFFIX}"))
    if backend:
        configs = {candidate: read_config(candidate) for candidate in found}
        found = [file for file, config in configs.items() if config.backend == backend and not config.command]
    if modes:  # If none fits, the refusal of a lone config says why.
        found = [candidate for candidate in found if set(modes) & set(_modes_of(candidate))] or found
    if len(found) != 1:
        here = f"there are {', '.join(map(str, found))}" if found else f"no *{SUFFIX} here fits"
        raise InputError(f"name the config file to update: {here}")
    return found[0]


def _modes_of(path: Path) -> tuple[str, ...]:
    """The modes that a config states, or else the default ones of its backend."""
    from gradcheck.suite import Suite, read_config

    if (config := read_config(path)).modes:
        return config.modes
    try:
        with Suite(replace(config.unfiltered(), cases=None, expect=())) as suite:
            return suite.modes
    except InputError as error:
        raise InputError(
            f'cannot tell which mode {path} is for; add a line mode = "..." to it. {error}'
        ) from None


def _saved(key: str, settings: "Config", folder: Path) -> Any:
    value = getattr(settings, key)
    if key == "cases":
        return Path(os.path.relpath(value, folder)).as_posix()
    if key == "command":
        return [_seen_from(folder, word, is_program=not index) for index, word in enumerate(value.words)]
    return list(dict.fromkeys(value)) if isinstance(value, tuple) else value


def _seen_from(folder: Path, word: str, *, is_program: bool) -> str:
    """A config's command runs in its folder, so a word that names a file must name it from there."""
    is_path = os.path.exists(word) and not os.path.isabs(word) and (os.path.dirname(word) or not is_program)
    if not is_path or os.path.samefile(folder, "."):
        return word
    moved = Path(os.path.relpath(word, folder)).as_posix()
    return f"./{moved}" if is_program and "/" not in moved else moved


def _as_before(text: str, path: Path) -> str:
    """Keep the line endings and the byte-order mark, so that a diff shows only what changed."""
    before = path.read_bytes()
    mark = "\ufeff" if before.startswith(codecs.BOM_UTF8) else ""
    return mark + (text.replace("\n", "\r\n") if b"\r\n" in before else text)
