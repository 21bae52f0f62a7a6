"""The lines of the command protocol, which docs/protocol.md specifies."""

import base64
import binascii
import json
import math
from collections.abc import Mapping
from typing import Any

import ml_dtypes  # noqa: F401 - it gives NumPy the names of bfloat16 and the like
import numpy as np

from gradcheck.backends.isolation.process import GarbledError, shortened
from gradcheck.backends.values import Value, Values
from gradcheck.errors import UnsupportedError

VERSION = 1
START = {"kind": "start", "protocol": VERSION}
_TENSOR = '{"dtype": ..., "shape": [...], "data": ...}'


def request(kind: str, model: bytes | None, **parts: Values | list[str]) -> dict[str, Any]:
    """`model` is serialized, or None where it is left out."""
    found: dict[str, Any] = {"kind": kind} | ({} if model is None else {"model": _base64(model)})
    for key, part in parts.items():
        found[key] = (
            {name: _encoded(name, it) for name, it in part.items()} if isinstance(part, dict) else part
        )
    return found


def line_of(message: Mapping[str, Any]) -> bytes:
    return json.dumps(message).encode() + b"\n"


def message_of(line: bytes) -> dict[str, Any]:
    try:
        message = json.loads(line)
    except (ValueError, RecursionError):
        message = None
    if not isinstance(message, dict):
        advice = (
            "An answer takes one line, and holds no NaN outside strings"
            if line.lstrip().startswith(b"{")
            else "Logs belong on standard error"
        )
        raise GarbledError(f"a line that is no JSON object: {quoted(line)}. {advice}")
    return message


def values_in(answer: Mapping[str, Any], key: str) -> Values:
    """The tensors under one key of an answer."""
    if not isinstance(table := answer.get(key), dict):
        keys = shortened(", ".join(map(json.dumps, answer))) or "none"
        raise GarbledError(f'an answer without the object "{key}", of tensors by name. Its keys: {keys}')
    try:
        return {name: _decoded(it, f"{key}[{shortened(json.dumps(name))}]") for name, it in table.items()}
    except RecursionError:
        raise GarbledError(f'"{key}" with lists nested too deep') from None


def quoted(line: bytes) -> str:
    return shortened(repr(line.strip().decode(errors="replace")))


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _encoded(name: str, value: Value) -> Any:
    if value is None or isinstance(value, list):
        return value and [_encoded(name, item) for item in value]
    if isinstance(value, Mapping) or (array := np.asarray(value)).dtype.kind in "OSU":
        raise UnsupportedError(f"the command protocol has no strings or maps, which {name!r} holds")
    little = array.byteswap() if array.dtype.byteorder == ">" or not np.little_endian else array
    return {"dtype": array.dtype.name, "shape": list(array.shape), "data": _base64(little.tobytes())}


def _decoded(tensor: Any, where: str) -> Value:
    if tensor is None or isinstance(tensor, list):
        return tensor and [_decoded(item, f"{where}[{index}]") for index, item in enumerate(tensor)]
    if not isinstance(tensor, dict) or not tensor.keys() >= {"dtype", "shape", "data"}:
        raise GarbledError(f"{where} = {shortened(json.dumps(tensor))}, but a tensor is {_TENSOR}")
    name, shape = tensor["dtype"], tensor["shape"]
    dtype = np.dtype(np.sctypeDict.get(name, object) if isinstance(name, str) else object)
    if dtype.name != name or dtype.kind in "OSUMm" or not dtype.itemsize:
        given = shortened(json.dumps(name))
        raise GarbledError(f'{where} with the dtype {given}, in place of a NumPy name such as "float32"')
    if not isinstance(shape, list) or not all(type(size) is int and size >= 0 for size in shape):
        raise GarbledError(
            f"{where} with the shape {shortened(json.dumps(shape))}, which is no list of sizes"
        )
    try:
        data = base64.b64decode(tensor["data"], validate=True)
    except (binascii.Error, TypeError, ValueError):
        raise GarbledError(f'{where} with "data" that is no base64 string') from None
    if len(data) != (needed := math.prod(shape) * dtype.itemsize):
        raise GarbledError(f"{where} with {len(data)} bytes of data, but {name} {shape} takes {needed}")
    try:
        array = np.frombuffer(data, dtype).reshape(shape)
    except ValueError as error:
        raise GarbledError(f"{where} with a shape that no array can have: {error}") from None
    return array.copy() if np.little_endian else array.byteswap()
