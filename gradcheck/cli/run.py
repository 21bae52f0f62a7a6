"""`gradcheck run`."""

from pathlib import Path
from typing import Annotated

import typer

from gradcheck.cli import INTERRUPTED
from gradcheck.cli import _options as options


@options.with_settings("run")
def command(
    context: typer.Context,
    config: Annotated[
        Path | None, options.argument("CONFIG", "A *.gradcheck.toml file. Flags override it.")
    ] = None,
    jobs: options.Jobs = None,
    reduce_seconds: options.ReduceSeconds = None,
    json: options.Json = None,
    junit: options.Junit = None,
    markdown: options.Markdown = None,
    html: options.Html = None,
    reproducers: options.Reproducers = None,
    only_list: Annotated[
        bool, typer.Option("--list", help="Print the selected ids and run nothing.")
    ] = False,
    verbose: Annotated[
        bool,
        typer.Option("--verbose", "-v", help="Explain every id that is no pass, not one for each cause."),
    ] = False,
) -> None:
    """Run the suite on a backend."""
    reports = {"json": json, "junit": junit, "markdown": markdown, "html": html}
    options.get_ahead(context)
    settings = options.configure(context, config)
    options.check_writable(*reports.values())
    from gradcheck.report.terminal import show_modes, show_reproducers
    from gradcheck.suite import open_suites

    with open_suites(settings) as suites:
        if only_list:
            ids = (name for suite in suites for task in suite.tasks for name in task.ids)
            print(*dict.fromkeys(ids), sep="\n")
            return
        if reproducers:
            options.make_folder(reproducers)
        runs = options.run_with_progress(suites, jobs, reduce_seconds)
        try:
            if any(reports.values()):
                from gradcheck.report.files import write_reports

                write_reports(runs, (), **reports)
        finally:
            show_modes(runs, verbose=verbose)
        if reproducers:
            from gradcheck.report.reproducer import save_reproducers

            for suite, run in zip(suites, runs, strict=True):
                folder = reproducers / run.backend.mode if len(runs) > 1 else reproducers
                options.make_folder(folder)
                show_reproducers(*save_reproducers(suite, run, folder), folder)
    if any(run.unfinished for run in runs):
        raise typer.Exit(INTERRUPTED)
    raise typer.Exit(0 if all(run.ok for run in runs) else 1)
