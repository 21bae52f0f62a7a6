"""Which files a command reads and which it writes, so that it never writes over one that it reads.

Readers and writers enter their files here, in either order, and whichever comes second is refused.
Outside `guarding()` nothing is kept: a program may load a file in one call and save it in the next.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

from gradcheck.errors import InputError

_Key = str | tuple[int, int]


@dataclass
class _Ledger:
    inputs: dict[_Key, Path] = field(default_factory=dict)
    outputs: dict[_Key, Path] = field(default_factory=dict)
    updated: set[Path] = field(default_factory=set)
    """The outputs that are meant to be read first."""


_LEDGER: ContextVar[_Ledger | None] = ContextVar("ledger", default=None)


@contextmanager
def guarding() -> Iterator[None]:
    """The span of one command. Inside another span, it is part of that one."""
    token = _LEDGER.set(_LEDGER.get() or _Ledger())
    try:
        yield
    finally:
        _LEDGER.reset(token)


def enter_input(path: Path) -> None:
    """The command reads this file, or has another process read it."""
    if (ledger := _LEDGER.get()) and os.path.isfile(path):
        if (output := _find(ledger.outputs, path)) and output not in ledger.updated:
            raise _refusal(output, path)
        ledger.inputs |= dict.fromkeys(_keys(path), path)


def enter_output(path: Path, *, update: bool = False) -> None:
    """The command is going to write this file. With `update`, it may read it first."""
    if ledger := _LEDGER.get():
        if _find(ledger.outputs, path):
            raise InputError(f"cannot write {path}: this command also uses it for something else")
        ledger.outputs |= dict.fromkeys(_keys(path), path)
        if update:
            ledger.updated.add(path)


def refuse_input(path: Path) -> None:
    """Raise if the command has read this file, under any name."""
    if not (ledger := _LEDGER.get()) or path in ledger.updated:
        return
    if source := _find(ledger.inputs, path) or _imported(path):
        raise _refusal(path, source)


def _keys(path: Path) -> list[_Key]:
    """The real path sees through symbolic links, and the inode through hard links and letter case."""
    keys: list[_Key] = [os.path.realpath(path)]
    with suppress(OSError):
        status = path.stat()
        keys.append((status.st_dev, status.st_ino))
    return keys


def _find(entries: dict[_Key, Path], path: Path) -> Path | None:
    # The inode of a file that has been replaced may have gone to another since.
    return next((entries[key] for key in _keys(path) if key in entries and key in _keys(entries[key])), None)


def _imported(path: Path) -> Path | None:
    """Python reads its modules without telling anyone."""
    if path.resolve().suffix != ".py":
        return None
    for module in list(sys.modules.values()):
        with suppress(OSError, KeyError, TypeError):
            if path.samefile(file := vars(module)["__file__"]):
                return Path(file)
    return None


def _refusal(output: Path, source: Path) -> InputError:
    alias = "" if os.path.abspath(output) == os.path.abspath(source) else f", as {source}"
    return InputError(f"cannot write {output}: this command reads it{alias}")
