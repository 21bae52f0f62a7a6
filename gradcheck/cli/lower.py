"""`gradcheck lower`."""

from gradcheck.cli import _options as options


def command(model: options.Model, output: options.Output, imports: options.Imports = None) -> None:
    """Replace a model's Gradient and optimizer nodes with standard operators."""
    options.check_writable(output)
    from gradcheck.autodiff import lower
    from gradcheck.graph import save_model

    options.import_all(imports)
    result = lower(model)
    save_model(result, output)
    print(f"Wrote {output}, with {len(result.graph.node)} nodes.")
