"""The messages between a caller and a backend's process: the command protocol of docs/protocol.md.

A Python worker's messages also have a list under "attached". Its buffers follow the line as raw bytes, and
an index into it stands wherever a command has base64. They may hold strings, maps and models of any size.
All is plain data, and reads the same under any numpy, onnx and Python: a pickle does neither.
"""

import base64
import binascii
import functools
import io
import json
import math
from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any, TypeGuard

import numpy as np
import onnx

from gradcheck.backends.nested import Inner
from gradcheck.backends.values import RuntimeValue, RuntimeValues, to_value
from gradcheck.backends.weights import HUGE_ELEMENTS, split_weights, weight_count
from gradcheck.errors import BackendError, GarbledError, UnsupportedError
from gradcheck.phrases import bounded, bounded_line

Message = dict[str, Any]
Buffer = bytes | bytearray | memoryview

VERSION = 1
START = {"kind": "start", "protocol": VERSION}
_TENSOR = '{"dtype": ..., "shape": [...], "data": ...}'
# Up to this size, copying the parts into one buffer is cheaper than a system call for each.
_JOIN_BYTES = 2**16


def request(
    kind: str, model: bytes | None, inner: Inner | None = None, **parts: RuntimeValues | list[str]
) -> Message:
    """For a command. `model` is serialized, or None where it is left out."""
    message: Message = {"kind": kind}
    if model is not None:
        message["model"] = _packed(model, None)
    if inner:
        message["inner"] = asdict(inner)
    return with_parts(message, **parts)


def with_parts(message: Message, **parts: RuntimeValues | list[str]) -> Message:
    """The message, after these tables of values and lists of names have been put into it."""
    attached = message.get("attached")
    for key, part in parts.items():
        if isinstance(part, dict):
            message[key] = {name: _encoded(name, value, attached) for name, value in part.items()}
        else:
            message[key] = part
    return message


def values_in(message: Message, key: str) -> RuntimeValues:
    """The tensors under one key of a message."""
    if not isinstance(table := message.get(key), dict):
        keys = bounded_line(", ".join(map(json.dumps, message))) or "none"
        raise GarbledError(f'an answer without the object "{key}", of tensors by name. Its keys: {keys}')
    try:
        return {name: _decoded(value, message.get("attached"), key, name) for name, value in table.items()}
    except RecursionError:
        raise GarbledError(f'"{key}" with lists nested too deep') from None


def attach_model(message: Message, model: onnx.ModelProto) -> None:
    """Weights that protobuf might not hold travel beside it, each with its place among the initializers."""
    light, weights = split_weights(model) if weight_count(model) >= HUGE_ELEMENTS else (model, {})
    attached = message["attached"]
    message["model"] = _packed(light.SerializeToString(), attached)
    message["weights"] = [[place, _packed(tensor.raw_data, attached)] for place, tensor in weights.items()]


def attached_model(message: Message) -> onnx.ModelProto:
    attached = message["attached"]
    model = onnx.ModelProto.FromString(bytes(attached[message["model"]]))
    for place, index in message["weights"]:
        model.graph.initializer[place].raw_data = bytes(attached[index])
        attached[index].clear()
    return model


def refusal_in(answer: Message) -> Exception | None:
    for key, error in (("unsupported", UnsupportedError), ("error", BackendError)):
        if answer.get(key) not in (None, False):
            return error(bounded(str(answer[key]).strip()) or f"it answered {key} and gave no reason")
    return None


def send(message: Message, write: Callable[[Buffer], object]) -> None:
    """It empties "attached", so that a large model is freed here while it piles up at the other end."""
    if (attached := message.get("attached")) is None:
        write(line_of(message))
        return
    sizes = list(map(len, attached))
    attached.insert(0, line_of(message | {"attached": sizes}))
    if sum(sizes) < _JOIN_BYTES:
        attached[:] = [b"".join(attached)]
    while attached:
        write(attached.pop(0))


def read_attached(message: Message, stream: io.BufferedIOBase, limit: float = math.inf) -> None:
    """Put the buffers that follow a message's line in place of their sizes. None may exceed `limit`."""
    sizes = message.get("attached")
    if not _are_sizes(sizes) or max(sizes, default=0) > limit:
        raise GarbledError(f"a line that is no message of a worker: {quoted(line_of(message))}")
    for index, size in enumerate(sizes):
        sizes[index] = bytearray(size)
        if stream.readinto(sizes[index]) < size:
            raise EOFError


def line_of(message: Mapping[str, Any]) -> bytes:
    return json.dumps(message).encode() + b"\n"


def message_of(line: bytes) -> Message:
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


def quoted(line: bytes) -> str:
    return bounded_line(repr(line.strip().decode(errors="replace")))


def _packed(data: Buffer, attached: list[Buffer] | None) -> str | int:
    if attached is None:
        return base64.b64encode(data).decode()
    attached.append(data)
    return len(attached) - 1


def _encoded(name: str, value: RuntimeValue, attached: list[Buffer] | None) -> Any:
    if type(value) is not np.ndarray or value.dtype.kind == "O":
        value = to_value(value, copy=False)
    if value is None or isinstance(value, list):
        return value and [_encoded(name, item, attached) for item in value]
    if isinstance(value, dict) or value.dtype.kind in "OSU":
        if attached is None:
            raise UnsupportedError(f"the command protocol has no strings or maps, which {name!r} holds")
        if isinstance(value, dict):
            return {"map": [[key, _encoded(name, item, attached)] for key, item in value.items()]}
        items = value.ravel().tolist()
        texts = [_packed(item, attached) if isinstance(item, bytes) else item for item in items]
        return {"strings": texts, "shape": value.shape}
    if value.dtype.names:
        raise UnsupportedError(f"arrays of the structured dtype {value.dtype} cannot be exchanged")
    little = value.byteswap() if value.dtype.byteorder == ">" or not np.little_endian else value
    data = _packed(little.ravel().view(np.uint8).data, attached)
    return {"dtype": _name_of(value.dtype), "shape": value.shape, "data": data}


def _decoded(tensor: Any, attached: list[bytearray] | None, key: str, *path: object) -> RuntimeValue:
    if tensor is None or isinstance(tensor, list):
        return tensor and [_decoded(item, attached, key, *path, index) for index, item in enumerate(tensor)]
    try:
        if attached is None or not isinstance(tensor, dict) or "dtype" in tensor:
            return _array(tensor, attached)
        if "map" in tensor:
            return {name: _decoded(item, attached, key, *path, name) for name, item in tensor["map"]}
        items = [bytes(attached[item]) if isinstance(item, int) else item for item in tensor["strings"]]
        return np.array(items, dtype=object).reshape(tensor["shape"])
    except (GarbledError, LookupError, TypeError, ValueError) as error:
        fault = error if isinstance(error, GarbledError) else f"in a damaged form ({error})"
        raise GarbledError(f"{key}{''.join(f'[{_shown(step)}]' for step in path)} {fault}") from None


def _array(tensor: Any, attached: list[bytearray] | None) -> np.ndarray:
    """The message of its GarbledError follows the tensor's name."""
    if not isinstance(tensor, dict) or not tensor.keys() >= {"dtype", "shape", "data"}:
        raise GarbledError(f"= {_shown(tensor)}, but a tensor is {_TENSOR}")
    name, shape = tensor["dtype"], tensor["shape"]
    if not isinstance(name, str) or (dtype := _dtype_named(name)) is None:
        raise GarbledError(f'with the dtype {_shown(name)}, in place of a NumPy name such as "float32"')
    if not _are_sizes(shape):
        raise GarbledError(f"with the shape {_shown(shape)}, which is no list of sizes")
    data = _from_base64(tensor["data"]) if attached is None else attached[tensor["data"]]
    if len(data) != (needed := math.prod(shape) * dtype.itemsize):
        raise GarbledError(f"with {len(data)} bytes of data, but {name} {_shown(shape)} takes {needed}")
    try:
        array = np.frombuffer(data, dtype).reshape(shape)
    except ValueError as error:
        raise GarbledError(f"with a shape that no array can have: {error}") from None
    return array if np.little_endian else array.byteswap()


def _from_base64(text: Any) -> bytearray:
    try:
        return bytearray(base64.b64decode(text, validate=True))
    except (binascii.Error, TypeError, ValueError):
        raise GarbledError('with "data" that is no base64 string') from None


def _are_sizes(sizes: Any) -> TypeGuard[list[Any]]:
    return isinstance(sizes, list) and all(type(size) is int and size >= 0 for size in sizes)


@functools.cache  # NumPy spells a name out anew each time, which takes longer than encoding a small array.
def _name_of(dtype: np.dtype) -> str:
    return dtype.name


@functools.lru_cache
def _dtype_named(name: str) -> np.dtype | None:
    if name not in np.sctypeDict:
        try:
            import ml_dtypes  # noqa: F401 - it gives NumPy the names of bfloat16 and the like
        except ImportError as error:
            raise UnsupportedError(
                f"the backend's interpreter has no {name}, which comes with ml_dtypes"
            ) from error
    dtype = np.dtype(np.sctypeDict.get(name, object))
    return dtype if dtype.name == name and dtype.kind not in "OSUMm" and dtype.itemsize else None


def _shown(value: object) -> str:
    return bounded_line(json.dumps(value))
