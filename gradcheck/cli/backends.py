"""`gradcheck backends`."""

from importlib import metadata


def command() -> None:
    """Show which backends are installed, and how to get the rest."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    from gradcheck.backends import BUILTINS, ENTRY_POINT_GROUP, Builtin

    table = Table("Backend", "Installed", "Modes", "What it is", box=None, pad_edge=False)
    for column in table.columns[:-1]:
        column.no_wrap = True
    extras: list[Builtin] = []
    apart: list[Builtin] = []
    for builtin in BUILTINS.values():
        version = _version(builtin.distributions)
        if version is None:
            (apart if builtin.own_interpreter else extras).append(builtin)
        absent = Text("--python" if builtin.own_interpreter else "no", "dim")
        state = Text(version, "green") if version else absent
        table.add_row(builtin.name, state, ", ".join(builtin.modes), builtin.summary)
    for entry in metadata.entry_points(group=ENTRY_POINT_GROUP):
        if entry.name not in BUILTINS:
            state = Text(entry.dist.version if entry.dist else "yes", "green")
            table.add_row(Text(entry.name), state, "", Text(entry.value))

    console = Console(highlight=False, markup=False)
    console.print(table)
    for heading, missing in (
        ("To install, in a clone of gradcheck:", extras),
        ("These need an environment of their own, whose interpreter you name with --python:", apart),
    ):
        if missing:
            console.print(f"\n{heading}")
        for builtin in missing:
            console.print(f"  {builtin.name:<14}{builtin.install}", soft_wrap=True)
    console.print("\nThe first mode is the default. Your own backend is --backend module[:attribute].")


def _version(distributions: tuple[str, ...]) -> str | None:
    """From package metadata: importing the engines would take seconds, and one might crash."""
    for name in distributions:
        try:
            return metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return None
