"""Reading a whole file, as bytes or as text, or saying why it cannot be read."""

import codecs
import os
import stat
from pathlib import Path

from gradcheck import ledger
from gradcheck.errors import InputError

# Protobuf cannot read a message of 2 GiB.
MAX_PROTOBUF_BYTES = 2**31
# The report of a whole run is a few megabytes, and a batch of images as JSON is about a hundred.
MAX_TEXT_BYTES = 2**28
_CHUNK_BYTES = 2**20

# The formats besides binary and ONNX text that `onnx.save` chooses by a file's suffix.
PROTO_FORMATS = dict.fromkeys((".textproto", ".txtpb", ".prototxt", ".pbtxt"), "textproto")
PROTO_FORMATS |= dict.fromkeys((".json", ".onnxjson"), "json")


def read_bytes(path: Path, limit: int = MAX_PROTOBUF_BYTES) -> bytes:
    """The contents of a file or a pipe, if they are within `limit` and are not a Git LFS pointer."""
    too_large = InputError(f"{path} is beyond the limit of {limit >> 20:,} MiB for such a file")
    try:
        with path.open("rb") as stream:
            status = os.fstat(stream.fileno())
            if stat.S_ISCHR(status.st_mode) and not stream.isatty():
                raise InputError(f"{path} is a device, not a file")
            if status.st_size > limit:
                raise too_large
            chunks, size = [], 0
            while chunk := stream.read(max(status.st_size - size, _CHUNK_BYTES)):
                chunks.append(chunk)
                if (size := size + len(chunk)) > limit:
                    raise too_large
    except InputError:
        raise
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    data = b"".join(chunks)
    admit(path, data)
    return data


def admit(path: Path, start: bytes) -> None:
    """Take a file that begins so as an input, unless it is a Git LFS pointer or an output."""
    ledger.enter_input(path)
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer. Fetch the file itself with `git lfs pull`.")


def read_text(path: Path) -> str:
    """A text file as editors save it: UTF-8 with or without a BOM, or UTF-16 with one; any line ending."""
    data = read_bytes(path, MAX_TEXT_BYTES)
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}: line {line} is not UTF-8 text. Save the file as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
