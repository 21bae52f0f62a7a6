"""`gradcheck check`."""

import math
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from gradcheck.cli import _options as options
from gradcheck.errors import CutGradientWarning, InputError


@options.with_settings("check")
def command(
    context: typer.Context,
    model: options.Model,
    inputs: Annotated[
        list[str] | None,
        typer.Option(
            metavar="F",
            help=".npz, .npy, .pb, JSON, a test_data_set folder, or NAME=FILE. Repeatable. "
            "Inputs that are not given are generated.",
        ),
    ] = None,
    wrt: options.Wrt = None,
    weights: options.Weights = False,
    dim: Annotated[
        list[str] | None, typer.Option(metavar="NAME=N", help="The size of a symbolic dimension. Repeatable.")
    ] = None,
    order: Annotated[
        int, typer.Option(metavar="N", min=1, max=2, help="2 also checks second derivatives.")
    ] = 1,
    seed: Annotated[int, typer.Option(metavar="N", min=0, help="Other inputs and cotangents.")] = 0,
    save_case: Annotated[
        Path | None,
        typer.Option(
            metavar="F",
            help="The case file in which to save a node at fault. Default: MODEL.failure.toml, here.",
        ),
    ] = None,
    imports: options.Imports = None,
    mode: options.Mode = None,
    timeout: Annotated[
        float | None,
        typer.Option(metavar="S", help="Seconds for one call. Default: no limit.", rich_help_panel="Backend"),
    ] = None,
) -> None:
    """Check the gradients of one model."""
    dims = dict(map(_dimension, dim or ()))
    options.check_writable(save_case)
    from gradcheck.catalog import read_feeds
    from gradcheck.check.api import gradcheck
    from gradcheck.graph import load_model
    from gradcheck.report.terminal import activity, show_result
    from gradcheck.suite import BackendInfo

    config = options.one_mode(context, options.configure(context))
    modules = options.import_all(imports)
    loaded = load_model(model)
    feeds = read_feeds(inputs or (), loaded)
    with replace(config, timeout=config.timeout if timeout else math.inf).open_engine(modules) as engine:
        warnings.simplefilter("ignore", CutGradientWarning)  # The verdict's message has it.
        with activity(f"Checking {model.name}"):
            result = gradcheck(
                loaded,
                feeds,
                wrt=wrt,
                weights=weights,
                backend=engine,
                order=order,
                seed=seed,
                dims=dims,
                save_case=save_case or f"{model.stem}.failure.toml",
                raise_exception=False,
            )
        show_result(result, BackendInfo.of(engine).whose_gradients)
    raise typer.Exit(0 if result else 1)


def _dimension(text: str) -> tuple[str, int]:
    name, _, size = (part.strip() for part in text.rpartition("="))
    if not name or not size.isdecimal():
        raise InputError(f"--dim is written NAME=N, such as batch=2, not {text!r}")
    return name, int(size)
