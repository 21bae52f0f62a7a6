"""Reading a model's inputs from the files that people have them in."""

import json
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from onnx import numpy_helper

from gradcheck.errors import InputError
from gradcheck.graph import admit, read_bytes, read_text, required_inputs
from gradcheck.phrases import suggestion
from gradcheck.validation import located

_POSITIONAL = re.compile(r"(?:input|arr)_(\d+)")
_FORMATS = ".npz, .npy, .pb, .json or a test_data_set folder"
# An archive is refused if it unpacks past both. Deflate shrinks real data 2-20 times, and zeros 1,000 times.
MAX_UNPACKED_BYTES, MAX_COMPRESSION = 2**30, 100


def read_feeds(sources: Sequence[str], model: onnx.ModelProto) -> dict[str, Any]:
    """Values by input name. A source is a file, a folder, or `NAME=FILE` for a file of one tensor."""
    required = required_inputs(model)
    known = [*required, *(tensor.name for tensor in model.graph.initializer)]
    feeds: dict[str, Any] = {}
    for source in sources:
        name, path = _split(source, known)
        for file in _files(path):
            found = _read(file, name, required, model)
            with located(file):
                if name and len(found) != 1:
                    raise InputError(f"it holds {len(found)} tensors, so it cannot stand for {name} alone")
                for labels, value in found:
                    target = name or _target(labels, known, required, alone=len(found) == 1)
                    if target in feeds:
                        raise InputError(f"the input {target} is given twice")
                    feeds[target] = value
    return feeds


def read_arrays(path: Path) -> dict[str, NDArray[Any]]:
    """The arrays of an `.npz` file by name, or an `.npy` file's under "". Nothing is unpickled."""
    try:
        with path.open("rb") as stream:
            admit(path, start := stream.read(24))
            if not start.startswith((b"\x93NUMPY", b"PK")):
                raise InputError(f"{path} is {'not a NumPy file' if start else 'empty'}")
            if start.startswith(b"PK"):
                _check_unpacked_size(path)
            stream.seek(0)
            stored = np.load(stream, allow_pickle=False)
            arrays = {"": stored} if isinstance(stored, np.ndarray) else dict(stored)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    except Exception as error:  # numpy, zipfile, zlib and tokenize each have errors of their own
        cause = "it holds Python objects, which are never unpickled" if "pickle" in str(error) else error
        raise InputError(f"{path} is not a NumPy file of numbers: {cause}") from None
    for name, array in arrays.items():
        if not isinstance(array, np.ndarray) or array.dtype.kind not in "biuf":
            raise InputError(f"{path}: {name or 'it'} is not an array of real numbers")
    return {name: array.astype(array.dtype.newbyteorder("="), copy=False) for name, array in arrays.items()}


def _check_unpacked_size(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:  # It never gives more bytes than a member declares.
        size = sum(member.file_size for member in archive.infolist())
    if size > max(MAX_UNPACKED_BYTES, MAX_COMPRESSION * path.stat().st_size):
        raise InputError(
            f"{path} unpacks to {size >> 20:,} MiB, beyond the limit of {MAX_COMPRESSION} times its size. "
            "If that is meant, save it with numpy.savez, which does not compress."
        )


def _split(source: str, known: Sequence[str]) -> tuple[str | None, Path]:
    name, equals, rest = source.partition("=")
    if not equals or Path(source).exists() or not (name in known or Path(rest).is_file()):
        return None, Path(source).expanduser()
    if name not in known:
        raise InputError(f"the model has no input {name!r}.{suggestion(name, known)}")
    return name, Path(rest).expanduser()


def _files(path: Path) -> list[Path]:
    if not path.exists():
        raise InputError(f"there is no file or folder {path}")
    if not path.is_dir():
        return [path]
    if (path / "test_data_set_0").is_dir():
        path = path / "test_data_set_0"
    files = sorted(path.glob("input_*.pb")) or sorted(path.glob("*.npy"))
    if not files:
        raise InputError(f"{path} holds no input_<N>.pb or .npy files")
    return files


def _read(
    path: Path, name: str | None, required: Sequence[str], model: onnx.ModelProto
) -> list[tuple[tuple[str, ...], Any]]:
    """Each value with the labels that may say which input it is. An empty label means that it has none."""
    suffix = path.suffix.lower()
    if suffix in (".npz", ".npy", ".json"):
        document = _json(path) if suffix == ".json" else read_arrays(path)
        items = document.items() if isinstance(document, dict) else [("", document)]
        return [((key,) if key else ("", path.stem), value) for key, value in items]
    if suffix != ".pb":
        raise InputError(f"cannot tell the format of {path}: inputs are read from {_FORMATS}")
    guess = name or _by_position(path.stem, required)
    is_sequence = any(i.name == guess and i.type.HasField("sequence_type") for i in model.graph.input)
    stored_name, value = _protobuf(path, is_sequence)
    return [(("", stored_name, path.stem), value)]


def _target(labels: Sequence[str], known: Sequence[str], required: Sequence[str], alone: bool) -> str:
    for label in labels:
        if label in known:
            return label
    for label in labels:
        if name := _by_position(label, required):
            return name
    if labels[0]:
        raise InputError(f"the model has no input {labels[0]!r}.{suggestion(labels[0], required)}")
    if alone and len(required) == 1:
        return required[0]
    raise InputError(
        f"say which input this is, as in --inputs NAME=FILE. The model has: {', '.join(required)}"
    )


def _by_position(label: str, required: Sequence[str]) -> str | None:
    match = _POSITIONAL.fullmatch(label)
    return required[int(match[1])] if match and int(match[1]) < len(required) else None


def _json(path: Path) -> Any:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(dict(pairs)) < len(pairs):
            raise ValueError("a name occurs twice")
        return dict(pairs)

    text = read_text(path)
    try:
        return json.loads(text, object_pairs_hook=without_repeats)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None


def _protobuf(path: Path, is_sequence: bool) -> tuple[str, Any]:
    data = read_bytes(path)
    try:
        proto: Any = (onnx.SequenceProto if is_sequence else onnx.TensorProto).FromString(data)
        tensors = proto.tensor_values if is_sequence else [proto]
        if any(tensor.data_location == onnx.TensorProto.EXTERNAL for tensor in tensors):
            raise ValueError("its data is in another file")
        arrays = [numpy_helper.to_array(tensor) for tensor in tensors]
    except (DecodeError, ValueError, TypeError, KeyError, MemoryError) as error:
        raise InputError(f"{path} is not a whole ONNX tensor: {error}") from None
    return proto.name, arrays if is_sequence else arrays[0]
