"""`gradcheck grad`."""

from typing import Annotated, Any

import typer

from gradcheck.cli import _options as options
from gradcheck.errors import InputError
from gradcheck.report.text import printable

# For each function: what its new inputs and outputs are, and the further settings that it takes.
_KINDS = {
    "differentiate": ("cotangents", "gradients", ("loss", "suffix")),
    "jvp": ("tangents", "tangents", ("suffix",)),
    "jacobian": ("", "Jacobians", ()),
    "hessian": ("", "Hessians", ()),
}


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
    loss: Annotated[
        str | None, typer.Option(metavar="NAME", help="An output that is summed, and so needs no cotangent.")
    ] = None,
    jvp: Annotated[
        bool, typer.Option("--jvp", help="Tangents of the outputs, from those of the inputs.")
    ] = False,
    jacobian: Annotated[bool, typer.Option("--jacobian", help="Each output's whole Jacobian.")] = False,
    hessian: Annotated[bool, typer.Option("--hessian", help="The Hessian of one output, summed.")] = False,
    straight_through: Annotated[
        bool, typer.Option("--straight-through", help=options.STRAIGHT_THROUGH)
    ] = False,
    suffix: Annotated[
        str | None, typer.Option(help="What the new names end in. Default: _grad, or _tangent with --jvp.")
    ] = None,
    imports: options.Imports = None,
) -> None:
    """Write a model that also computes its gradients or other derivatives, in standard operators."""
    kinds = [name for name, on in {"jvp": jvp, "jacobian": jacobian, "hessian": hessian}.items() if on]
    if len(kinds) > 1:
        raise InputError(f"--{kinds[0]} and --{kinds[1]} do not go together; write a file for each")
    kind = kinds[0] if kinds else "differentiate"
    inputs, outputs, takes = _KINDS[kind]
    if kind == "hessian" and loss and not of:
        of, loss = [loss], None
    settings: dict[str, Any] = {
        key: value for key, value in {"loss": loss, "suffix": suffix}.items() if value is not None
    }
    for key in settings.keys() - takes:
        raise InputError(f"--{key} does not go with --{kind}")
    options.check_writable(output)
    from gradcheck import autodiff
    from gradcheck.graph import load_model, save_model

    options.import_all(imports)
    forward = load_model(model)
    result = getattr(autodiff, kind)(
        forward, wrt, of, weights=weights, straight_through=straight_through, **settings
    )
    save_model(result, output)
    print(f"Wrote {output}, with {len(result.graph.node)} nodes.")
    for label, side in ((inputs, "input"), (outputs, "output")):
        old = {value.name for value in getattr(forward.graph, side)}
        if names := [value.name for value in getattr(result.graph, side) if value.name not in old]:
            print(printable(f"New {side}s ({label}): {options.listed(names)}"))
