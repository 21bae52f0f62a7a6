"""`gradcheck run`."""

from pathlib import Path
from typing import Annotated

import typer

from gradcheck.cli import INTERRUPTED
from gradcheck.cli import _options as options


def command(
    context: typer.Context,
    config: Annotated[
        Path | None, options.argument("CONFIG", "A *.gradcheck.toml file. Flags override it.")
    ] = None,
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
    shard: options.Shard = None,
    seed: options.Seed = None,
    max_opset: options.MaxOpset = None,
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
    settings = options.configure(context, config)
    options.check_writable(*reports.values())
    from gradcheck.report.files import write_reports
    from gradcheck.report.terminal import show_reproducers, show_run
    from gradcheck.suite import Suite

    with Suite(settings) as suite:
        if only_list:
            print(*(name for task in suite.tasks for name in task.ids), sep="\n")
            return
        if reproducers:
            options.make_folder(reproducers)
        run = options.run_with_progress(suite, jobs, reduce_seconds)
        try:
            write_reports([run], (), **reports)
        finally:
            show_run(run, verbose=verbose)
        if reproducers:
            from gradcheck.report.reproducer import save_reproducers

            show_reproducers(*save_reproducers(suite, run, reproducers), reproducers)
    raise typer.Exit(INTERRUPTED if run.unfinished else 0 if run.ok else 1)
