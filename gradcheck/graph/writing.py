"""Writing files. Every writer comes through here, and so keeps to the same rules on what may be replaced."""

import os
import secrets
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from gradcheck import ledger
from gradcheck.errors import InputError
from gradcheck.graph.checkpoints import steps_in

STDOUT, STDERR = 1, 2

_ANY_WRITE_BIT = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH
# As many symbolic links as Linux follows in one path.
_MOST_LINKS = 40


def write_atomically(path: str | os.PathLike[str], data: bytes | str) -> None:
    """Write a file so that it holds either its old contents or all of the new. Text is UTF-8."""
    with writing(Path(path)) as file:
        file.write(data.encode(errors="backslashreplace") if isinstance(data, str) else data)


def write_together(files: Mapping[Path, bytes | str]) -> None:
    """Write files that belong together, in order. If one may not be replaced, none is written."""
    for path in files:
        with _explained(path):
            check_replaceable(path)
    for path, data in files.items():
        write_atomically(path, data)


@contextmanager
def writing(path: Path, steps: int = 0) -> Iterator[BinaryIO]:
    """A draft that takes the file's place if the block ends well, or the device or pipe itself.

    `steps` is how far along the new contents are, if they are a checkpoint.
    """
    with _explained(path):
        check_replaceable(path, steps)
        if is_stream(path):
            with _open_stream(path) as stream:
                yield stream
            return
        target = Path(os.path.realpath(path))
        draft = target.with_name(f".gradcheck-{secrets.token_hex(6)}.tmp")
        try:
            with draft.open("xb") as file:
                yield file
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


def check_replaceable(path: Path, steps: int | None = 0) -> None:
    """Refuse a file that the command reads, a read-only one, and a checkpoint of more than `steps` steps."""
    if not path.is_file():
        return
    ledger.refuse_input(path)
    if _descriptor(path) is not None:
        return
    # To root every file is writable, so the mode is asked too.
    if not (path.stat().st_mode & _ANY_WRITE_BIT and os.access(path, os.W_OK)):
        raise InputError(f"cannot write {path}: it is read-only")
    if steps is not None and (saved := steps_in(path)) > steps:
        instead = f"one after {steps:,}" if steps else "a file that training cannot go on from"
        raise InputError(
            f"cannot write {path}: it is a checkpoint after step {saved:,}, and would be replaced by "
            f"{instead}. Choose another name, or delete it first."
        )


def reserve(path: Path, *, update: bool = False) -> None:
    """Find out before the work, not after it, that its result cannot be written here.

    With `update`, the command means to read the file and then write its next version.
    """
    with _explained(path):
        if path.is_dir():
            raise InputError(f"cannot write {path}: it is a folder")
        if not is_stream(path):
            if not (folder := Path(os.path.realpath(path)).parent).is_dir():
                raise InputError(f"cannot write {path}: there is no folder {path.parent}")
            tempfile.TemporaryFile(dir=folder).close()
            ledger.enter_output(path, update=update)
        check_replaceable(path, None if update else 0)


def check_room_beside(path: Path, what: str) -> None:
    """Refuse a device or a pipe for something that needs further files in the same folder."""
    if is_stream(path):
        raise InputError(f"cannot write {path}: {what} need a file of their own beside it, so name a file")


def is_stream(path: Path) -> bool:
    """Whether it is written to and never replaced: a device, a pipe, or a descriptor of this process."""
    is_special = os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)
    return is_special or _descriptor(path) is not None


def is_standard_output(path: Path) -> bool:
    return _descriptor(path) == STDOUT


def _descriptor(path: Path) -> int | None:
    """The open descriptor that a path names, as /dev/stdout and /dev/fd/3 do.

    The file that standard output or error is redirected to counts, under any name.
    """
    descriptors, link = os.path.realpath("/dev/fd"), path
    for _ in range(_MOST_LINKS):
        if link.name.isdecimal() and os.path.realpath(link.parent) == descriptors:
            return int(link.name)
        if not os.path.islink(link):
            break
        link = link.parent / link.readlink()
    for descriptor in (STDOUT, STDERR):
        with suppress(OSError):
            if path.is_file() and os.path.samestat(path.stat(), os.fstat(descriptor)):
                return descriptor
    return None


def _open_stream(path: Path) -> BinaryIO:
    if (descriptor := _descriptor(path)) is None:
        return path.open("wb")
    sys.stdout.flush()
    # Opening it by name would empty a file that the shell has opened for appending.
    return open(descriptor, "wb", closefd=False)


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
