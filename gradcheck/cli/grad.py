"""`gradcheck grad`."""

from typing import Annotated

import typer

from gradcheck.cli import _options as options
from gradcheck.report.text import printable


def command(
    model: options.Model,
    output: options.Output,
    wrt: options.Wrt = None,
    of: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="An output to differentiate. Repeatable. Default: the float outputs."
        ),
    ] = None,
    weights: options.Weights = False,
    suffix: Annotated[str, typer.Option(help="What the new inputs' and outputs' names end in.")] = "_grad",
    imports: options.Imports = None,
) -> None:
    """Write a model that also computes its gradients, in standard operators."""
    options.check_writable(output)
    from gradcheck.autodiff import differentiate
    from gradcheck.graph import load_model, save_model

    options.import_all(imports)
    forward = load_model(model)
    result = differentiate(forward, wrt, of, weights=weights, suffix=suffix)
    save_model(result, output)
    print(f"Wrote {output}, with {len(result.graph.node)} nodes.")
    for label, side in (("New inputs (cotangents)", "input"), ("New outputs (gradients)", "output")):
        old = {value.name for value in getattr(forward.graph, side)}
        names = [value.name for value in getattr(result.graph, side) if value.name not in old]
        more = f" and {len(names) - 8} more" if len(names) > 8 else ""
        print(printable(f"{label}: {', '.join(names[:8])}{more}"))
