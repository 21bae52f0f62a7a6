"""`gradcheck init`."""

import codecs
import os
import re
import shlex
from dataclasses import replace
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


def command(
    context: typer.Context,
    config: Annotated[
        Path | None, options.argument("CONFIG", f"The file to write. Default: BACKEND{SUFFIX}.")
    ] = None,
    update: Annotated[
        bool, typer.Option("--update", help="Refresh an existing file, keeping your comments and words.")
    ] = False,
    backend: options.Backend = None,
    command: options.Command = None,
    mode: options.Mode = None,
    python: options.Python = None,
    timeout: options.Timeout = None,
    jobs: options.Jobs = None,
    ops: options.Ops = None,
    include: options.Include = None,
    exclude: options.Exclude = None,
    dtypes: options.Dtypes = None,
    poses: options.Poses = None,
    quick: options.Quick = False,
    source: options.Source = None,
    cases: options.Cases = None,
    seed: options.Seed = None,
    max_opset: options.MaxOpset = None,
    reduce_seconds: options.ReduceSeconds = None,
) -> None:
    """Run the suite and write a config that saves these flags and expects today's results."""
    flags = options.configure(context)
    path = (_existing if update else _new)(config, backend, command, flags.mode)
    options.check_writable(path, update=update)
    settings = options.configure(context, path) if update else flags
    from gradcheck.catalog import EDITION
    from gradcheck.catalog.reading import located, read_text
    from gradcheck.graph import write_atomically
    from gradcheck.graph.writing import is_stream
    from gradcheck.report.terminal import show_baseline
    from gradcheck.suite import Suite
    from gradcheck.suite.baseline import Baseline
    from gradcheck.suite.config_writer import TEMPLATE, refresh, split_config
    from gradcheck.suite.expectations import concerns

    text = read_text(path) if update else TEMPLATE
    with located(path):
        split_config(text)
    old_mode = _mode_of(path) if update and (mode or backend or command) else None
    with Suite(replace(settings, expect=(), suite=EDITION, unsupported="skip", path=path)) as suite:
        if old_mode not in (None, suite.backend.mode):
            raise InputError(
                f"{path} holds the results of {old_mode} mode, and this run is in {suite.backend.mode} mode. "
                "Each mode has a config of its own: leave out --update and the file's name to write one."
            )
        run = options.run_with_progress(suite, jobs, reduce_seconds)
        if run.unfinished:
            print(f"Interrupted: {path} was not written.")
            raise typer.Exit(INTERRUPTED)
        baseline = Baseline(run.records, suite.retry(run))
    folder = Path() if is_stream(path) else path.parent
    saved = {key: _saved(key, settings, folder) for key in options.given(context)}
    if not update:
        head = {"command" if command else "backend": backend, "mode": run.backend.mode, "suite": EDITION}
        saved = head | saved | {"unsupported": "fail"}
    elif settings.suite < EDITION:
        saved["suite"] = EDITION
    if update and (backend or command):  # Each takes the place of the other.
        saved |= dict.fromkeys(("backend", "python") if command else ("command",))
    if update:
        text = read_text(path)  # it may have been edited while the suite ran
    refreshed = refresh(text, saved, baseline, suite.selection.knows, lambda it: concerns(it, run.backend))
    write_atomically(path, _as_before(refreshed.text, path) if update else refreshed.text)
    collected = "pytest, or " if path.name.endswith(SUFFIX) else ""
    show_baseline(run, refreshed, path, f"{collected}gradcheck run {shlex.quote(str(path))}")
    for entry in refreshed.to_reword:
        print(printable(f"{', '.join(entry.patterns)} is now {entry}. Check its `why`: {entry.why}"))
    raise typer.Exit(0 if any(record.result for record in run.records) else 1)


def _default_path(backend: str | None, command: str | None, mode: str | None) -> Path:
    """A command is known by its last word that is no option, as `node engine.mjs` is.

    The mode joins the name where the plain one has gone to another mode.
    """
    words = [Path(word.strip("'\"")).stem for word in (command or "").split() if not word.startswith("-")]
    stem = re.sub(r"[^\w-]+", "-", backend or "".join(words[-1:])).strip("-") or "engine"
    plain, with_mode = Path(stem + SUFFIX), Path(f"{stem}-{mode}{SUFFIX}")
    if mode and (_mode_of(plain) != mode if plain.is_file() else with_mode.is_file()):
        return with_mode
    return plain


def _new(path: Path | None, backend: str | None, command: str | None, mode: str | None) -> Path:
    from gradcheck.graph.writing import is_stream

    if not backend and not command:
        raise InputError("name the backend to test, as in: gradcheck init --backend onnxruntime")
    path = path or _default_path(backend, command, mode)
    if os.path.lexists(path) and not is_stream(path):
        raise InputError(f"{path} exists. To refresh it and keep your comments, add --update.")
    return path


def _existing(path: Path | None, backend: str | None, command: str | None, mode: str | None) -> Path:
    from gradcheck.suite import read_config

    if path:
        return path
    if (backend or command) and (default := _default_path(backend, command, mode)).is_file():
        return default
    found = sorted(Path().glob(f"*{SUFFIX}"))
    if backend:
        configs = {candidate: read_config(candidate) for candidate in found}
        found = [file for file, config in configs.items() if config.backend == backend and not config.command]
    if mode:  # If none fits, the refusal of a lone config says why.
        found = [candidate for candidate in found if _mode_of(candidate) == mode] or found
    if len(found) != 1:
        here = f"there are {', '.join(map(str, found))}" if found else f"no *{SUFFIX} here fits"
        raise InputError(f"name the config file to update: {here}")
    return found[0]


def _mode_of(path: Path) -> str:
    """The mode that a config states, or else the default of its backend."""
    from gradcheck.suite import Suite, read_config

    if (config := read_config(path)).mode:
        return config.mode
    try:
        with Suite(replace(config.unfiltered(), cases=None, expect=())) as suite:
            return suite.backend.mode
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
