"""`gradcheck report`."""

from pathlib import Path
from typing import Annotated

import typer

from gradcheck.cli import _options as options
from gradcheck.errors import InputError


def command(
    reports: Annotated[list[Path], options.argument("JSON...", "Reports from `gradcheck run --json`.")],
    baselines: Annotated[
        list[Path] | None,
        typer.Option(
            "--baseline",
            metavar="JSON",
            help="An earlier report to compare with. Repeatable, for shards and backends.",
            show_default=False,
        ),
    ] = None,
    json: options.Json = None,
    junit: options.Junit = None,
    markdown: options.Markdown = None,
    html: options.Html = None,
) -> None:
    """Merge shards, put backends side by side, and show what changed between two runs."""
    options.check_writable(json, junit, markdown, html)
    from gradcheck.report import changes, terminal
    from gradcheck.report.files import write_reports
    from gradcheck.report.json import are_modes_of_one_run
    from gradcheck.report.merge import load_runs
    from gradcheck.report.summary import labels

    runs = load_runs(reports)
    if json and not are_modes_of_one_run(runs):
        raise InputError(
            f"--json holds one run, in any modes, and these are {len(runs)}: {'; '.join(labels(runs))}"
        )
    comparisons = changes.comparisons(runs, load_runs(baselines or ()))
    write_reports(runs, comparisons, json=json, junit=junit, markdown=markdown, html=html)
    if are_modes_of_one_run(runs):
        terminal.show_modes(runs)
    else:
        terminal.show_runs(runs)
    for comparison in comparisons:
        terminal.show_changes(comparison)
    superseded = {id(comparison.before) for comparison in comparisons}
    ok = all(run.ok for run in runs if id(run) not in superseded)
    raise typer.Exit(0 if ok and not any(comparison.regressed for comparison in comparisons) else 1)
