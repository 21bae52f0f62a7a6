"""`gradcheck run`."""

from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

import typer

from gradcheck.cli import INTERRUPTED
from gradcheck.cli import _options as options


def _report(name: str, text: str) -> Any:
    return typer.Option(name, metavar="F", help=text, rich_help_panel="Reports", show_default=False)


def command(
    config: Annotated[
        Path | None,
        typer.Argument(
            metavar="CONFIG", help="A *.gradcheck.toml file. Flags override it.", show_default=False
        ),
    ] = None,
    backend: options.Backend = None,
    mode: options.Mode = None,
    python: options.Python = None,
    timeout: options.Timeout = None,
    jobs: options.Jobs = None,
    ops: options.Ops = None,
    include: options.Include = None,
    exclude: options.Exclude = None,
    dtypes: options.Dtypes = None,
    quick: options.Quick = False,
    source: options.Source = None,
    cases: options.Cases = None,
    shard: options.Shard = None,
    seed: options.Seed = None,
    max_opset: options.MaxOpset = None,
    json: Annotated[Path | None, _report("--json", "Write every result as JSON.")] = None,
    junit: Annotated[Path | None, _report("--junit", "Write JUnit XML.")] = None,
    markdown: Annotated[Path | None, _report("--markdown", "Write a summary in Markdown.")] = None,
    html: Annotated[Path | None, _report("--html", "Write a self-contained page.")] = None,
    only_list: Annotated[
        bool, typer.Option("--list", help="Print the selected ids and run nothing.")
    ] = False,
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Also explain each expected, unsupported and skipped id.")
    ] = False,
) -> None:
    """Run the suite on a backend."""
    reports = {"json": json, "junit": junit, "markdown": markdown, "html": html}
    options.check_writable(*reports.values(), keep=config)
    settings = options.configure(
        config,
        backend=backend,
        mode=mode,
        python=python,
        timeout=timeout,
        ops=ops,
        include=include,
        exclude=exclude,
        dtypes=dtypes,
        quick=quick,
        source=source,
        cases=cases,
        shard=shard,
        seed=seed,
        max_opset=max_opset,
    )
    from gradcheck.graph import write_atomically
    from gradcheck.report.terminal import show_run
    from gradcheck.suite import Suite

    renderers = {name: import_module(f"gradcheck.report.{name}").render for name in reports if reports[name]}
    with Suite(settings) as suite:
        if only_list:
            print(*(name for task in suite.tasks for name in task.ids), sep="\n")
            return
        run = options.run_with_progress(suite, jobs)
        try:
            for name, path in reports.items():
                if path:
                    write_atomically(path, renderers[name](run if name in ("json", "junit") else [run]))
        finally:
            show_run(run, verbose=verbose)
    raise typer.Exit(INTERRUPTED if run.unfinished else 0 if run.ok else 1)
