"""`gradcheck fuzz`."""

import math
import os
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gradcheck.cli import INTERRUPTED
from gradcheck.cli import _options as options
from gradcheck.errors import InputError
from gradcheck.report.text import verdict

if TYPE_CHECKING:
    from gradcheck.suite.fuzz import Example

DEFAULT_SECONDS = 60.0


@options.with_settings("fuzz")
def command(
    context: typer.Context,
    config: Annotated[
        Path | None,
        options.argument("CONFIG", "A *.gradcheck.toml file, whose expected failures are stepped over."),
    ] = None,
    mode: options.Mode = None,
    seconds: Annotated[
        float | None,
        typer.Option(metavar="N", help="Stop after this long. Default: 60, unless --examples is given."),
    ] = None,
    examples: Annotated[int | None, typer.Option(metavar="N", min=1, help="Stop after this many.")] = None,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="FILE", help="A new file for a failure. Default: OP.fuzz.toml."
        ),
    ] = None,
    keep_going: Annotated[
        bool, typer.Option("--keep-going", help="Go on after a failure, and report each new cause once.")
    ] = False,
) -> None:
    """Try random cases on a backend, and save the smallest that fails in a new way."""
    if seconds is not None and not 0 < seconds < math.inf:
        raise InputError(f"--seconds must be a positive number, not {seconds:g}")
    settings = options.one_mode(context, options.configure(context, config))
    if output and _is_taken(output):
        raise InputError(f"{output} exists already, and fuzzing never overwrites a file")
    options.check_writable(output or _unused(Path("failure.fuzz.toml")))
    from gradcheck.report.fuzz import progress, show_campaign, show_failure, show_saved
    from gradcheck.suite.fuzz import fuzz

    with progress() as advance:
        seconds = seconds or (None if examples else DEFAULT_SECONDS)
        campaign = fuzz(
            settings, seconds=seconds, examples=examples, on_example=advance, keep_going=keep_going
        )
    # The seed chose the cases. Their inputs were drawn with the default one.
    again = replace(settings, source=None, seed=0)
    for failure in campaign.failures:
        show_failure(failure)
        path = _save(failure, output or Path(f"{failure.case.op}.fuzz.toml"), campaign.backend.name)
        show_saved(path, replace(again, cases=path).command_line(failure.case.dtypes[0]))
    show_campaign(campaign)
    raise typer.Exit(INTERRUPTED if campaign.interrupted else 0 if campaign.ok else 1)


def _save(failure: "Example", wanted: Path, backend: str) -> Path:
    from gradcheck.catalog import write_cases

    path = _unused(wanted)
    write_cases(path, [replace(failure.case, why=f"Found by fuzzing {backend}: {verdict(failure.result)}.")])
    return path


def _unused(path: Path) -> Path:
    """The path, or if that is taken the first of `stem-2`, `stem-3`, ... that is not."""
    numbered = (path if n == 1 else path.with_stem(f"{path.stem}-{n}") for n in count(1))
    return next(candidate for candidate in numbered if not _is_taken(candidate))


def _is_taken(path: Path) -> bool:
    from gradcheck.graph import is_stream

    return os.path.lexists(path) and not is_stream(path)
