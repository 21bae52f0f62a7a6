"""The command line. Each public module here is a command, and defines it as the function `command`."""

import pkgutil
import signal
import sys
import warnings
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib import import_module
from typing import Annotated, NoReturn

import typer

from gradcheck import __version__, ledger
from gradcheck.errors import InputError
from gradcheck.report.text import printable

__all__ = ["main"]

BAD_INPUT = 2
INTERRUPTED = 130
"""128 + SIGINT, as shells report it."""

_FIRST = ("run", "reduce", "init", "check", "grad", "lower")


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    # A cancelled CI job gets the same partial report and clean-up as Ctrl-C.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        # `check_writable` may send the messages to standard error. That ends with the command.
        with ledger.guarding(), redirect_stdout(sys.stdout), warnings.catch_warnings():
            warnings.showwarning = _show_warning
            _application(arguments)(arguments, prog_name="gradcheck")
    except InputError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(BAD_INPUT)
    except MemoryError as error:
        print(f"error: out of memory. {error}".rstrip(), file=sys.stderr)
        sys.exit(BAD_INPUT)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    finally:
        signal.signal(signal.SIGTERM, previous)
    sys.exit(0)


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    print(f"warning: {printable(str(message))}", file=sys.stderr)


def _application(arguments: Sequence[str]) -> typer.Typer:
    application = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    application.callback()(_top_level)
    names = [module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_")]
    names.sort(key=lambda name: _FIRST.index(name) if name in _FIRST else len(_FIRST))
    for name in arguments[:1] if arguments and arguments[0] in names else names:
        application.command(name)(import_module(f"{__name__}.{name}").command)
    return application


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"gradcheck {__version__}")
        raise typer.Exit


def _top_level(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """The conformance suite for gradients of ONNX operators.

    Exit status: 0 all as expected, 1 something was not, 2 bad usage or input.
    """
