"""How far along a checkpoint is, whether it is in memory or in a file."""

from pathlib import Path

import onnx
from google.protobuf import json_format, text_format
from google.protobuf.message import DecodeError
from onnx import ModelProto

from gradcheck.errors import InputError
from gradcheck.graph.reading import MAX_PROTOBUF_BYTES, PROTO_FORMATS

STEPS_KEY = "gradcheck.steps"
"""The metadata entry in which a checkpoint counts its steps."""


def entry_of(model: ModelProto, key: str) -> str | None:
    return next((entry.value for entry in model.metadata_props if entry.key == key), None)


def count_of(model: ModelProto, key: str) -> int | None:
    """A metadata entry that holds a count."""
    if (count := entry_of(model, key)) is not None and not count.isdecimal():
        raise InputError(f"the model's {key} is {count!r}, not a count")
    return None if count is None else int(count)


def steps_of(model: ModelProto) -> int:
    """The steps of training that a model can go on from."""
    return (count_of(model, STEPS_KEY) or 0) if model.training_info else 0


def steps_in(path: Path) -> int:
    """`steps_of` the model in a file, and 0 for any other file."""
    if path.stat().st_size > MAX_PROTOBUF_BYTES or STEPS_KEY.encode() not in (data := path.read_bytes()):
        return 0
    try:
        return steps_of(onnx.load_model_from_string(data, PROTO_FORMATS.get(path.suffix.lower(), "protobuf")))
    except (DecodeError, text_format.ParseError, json_format.ParseError, ValueError, RecursionError):
        return 0
