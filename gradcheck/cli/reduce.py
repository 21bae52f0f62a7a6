"""`gradcheck reduce`."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from gradcheck.cli import _options as options
from gradcheck.errors import InputError

DEFAULT_SECONDS = 120.0
"""A failure takes about a second, or a minute on a compiler. This bounds one that hangs."""


@options.with_settings("reduce")
def command(
    context: typer.Context,
    failure: Annotated[str, options.argument("ID", "An id that fails, such as Conv/dilations/float32.")],
    config: Annotated[
        Path | None, options.argument("CONFIG", "A *.gradcheck.toml file, for its backend and cases.")
    ] = None,
    output: Annotated[
        Path,
        typer.Option("--output", "-o", metavar="DIR", help="Where to write the small case and the script."),
    ] = Path("reduced"),
    seconds: Annotated[
        float, typer.Option("--seconds", metavar="S", help="Stop shrinking after this long.")
    ] = DEFAULT_SECONDS,
) -> None:
    """Shrink a failure to its trigger, and write it as a small case and a script for a bug report.

    Of several modes, it takes the first in which the id fails.

    Exit status: 0 it was reduced, 1 it does not fail.
    """
    if not 0 < seconds < math.inf:
        raise InputError(f"--seconds must be a positive number, not {seconds:g}")
    options.get_ahead(context)
    settings = options.configure(context, config)
    from gradcheck.report.reduction import save_reduction, show_no_failure, show_reduction
    from gradcheck.suite import open_suites
    from gradcheck.suite.causes import Symptom
    from gradcheck.suite.causes.reduction import reduce_failure

    narrowed = replace(settings.unfiltered(), include=(failure.strip(),), max_opset=None, expect=())
    with open_suites(narrowed) as suites:
        if not (able := [suite for suite in suites if suite.tasks]):
            skipped = suites[0].skipped
            raise InputError(f"{failure} cannot be run: {skipped[0].why if skipped else 'not in this mode'}")
        for suite in able:
            task = suite.tasks[0]
            if suite.size > 1:
                raise InputError(f"{failure!r} matches {suite.size} ids. Name one, such as {task.ids[0]}")
            case, (pose,) = task.case, task.poses
            record = suite.examine(task, pose)
            if len(suites) > 1:
                print(f"In {suite.backend.mode} mode:")
            if Symptom.of(record.result):
                break
            show_no_failure(record, "There is nothing to reduce.")
        else:
            raise typer.Exit(1)
        options.make_folder(output)
        reduction = reduce_failure(
            case, task.dtype, pose, suite.engine, record.result, seed=settings.seed, seconds=seconds
        )
        if reduction is None:
            show_no_failure(record, "It did not fail like this a second time, so it cannot be reduced.")
            raise typer.Exit(1)
        show_reduction(record, reduction, save_reduction(suite, record, reduction, output))
