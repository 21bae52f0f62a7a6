"""`gradcheck export`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from gradcheck.cli import _options as options


@options.with_settings("export")
def command(
    context: typer.Context,
    folder: Annotated[Path, options.argument("DIR", "Where to write them.")],
    layout: Annotated[
        str,
        typer.Option(
            "--mode",
            metavar="M",
            help="lowered: standard operators only. native: Gradient nodes. "
            "vjp: the forward model, with cotangents and gradients beside it.",
        ),
    ] = "lowered",
    jobs: options.Jobs = None,
) -> None:
    """Write the cases as ONNX backend tests, for a runner in any language."""
    config = replace(options.configure(context), mode=layout)
    from gradcheck.report.terminal import counting, show_export
    from gradcheck.suite.export import export

    with counting("Exporting") as advance:
        written = export(config, folder, jobs, advance)
    show_export(written, folder, layout)
