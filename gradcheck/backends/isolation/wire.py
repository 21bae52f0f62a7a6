"""The messages between a caller and its worker.

A message is a fixed prefix, a JSON header and raw buffers. It carries only data, and reads the same
under any numpy, onnx and Python: a pickle does neither.
"""

import json
import math
import struct
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from gradcheck.backends.weights import HUGE_ELEMENTS, split_weights, weight_count
from gradcheck.errors import UnsupportedError

Buffer = bytes | bytearray | memoryview

_MAGIC = b"GCW1"
_PREFIX = struct.Struct("<4sI")
# Up to this size, copying the parts into one buffer is cheaper than a system call for each.
_JOIN_BYTES = 2**16


class WireError(Exception):
    """What arrived is not a message."""


def encode(message: Any) -> list[Buffer]:
    """JSON scalars, lists, dicts, arrays and models, as buffers to send in order."""
    buffers: list[Buffer] = []
    tree = _flatten(message, buffers)
    sizes = [len(buffer) for buffer in buffers]
    header = json.dumps([sizes, tree]).encode()
    parts = [_PREFIX.pack(_MAGIC, len(header)) + header, *filter(len, buffers)]
    return [b"".join(parts)] if sum(sizes) < _JOIN_BYTES else parts


def receive(receive_into: Callable[[memoryview], int], size: int) -> bytearray:
    """Exactly `size` bytes from a file's `readinto`, or EOFError."""
    buffer = bytearray(size)
    rest = memoryview(buffer)
    while rest:
        if not (count := receive_into(rest)):
            raise EOFError
        rest = rest[count:]
    return buffer


def decode(read: Callable[[int], bytearray], limit: float = math.inf) -> Any:
    """The next message. `read(n)` gives exactly n bytes, and is never asked for more than `limit`.

    UnsupportedError means a dtype that this interpreter lacks. The message has then been consumed.
    """
    magic, length = _PREFIX.unpack(read(_PREFIX.size))
    if magic != _MAGIC or length > limit:
        raise WireError("stray bytes on the channel")
    try:
        sizes, tree = json.loads(read(length))
        if min(sizes, default=0) < 0 or max(sizes, default=0) > limit:
            raise ValueError("a size that no sender could hold")
        return _rebuild(tree, [read(size) for size in sizes])
    except (
        ValueError,
        TypeError,
        LookupError,
        OverflowError,
        RecursionError,
        SyntaxError,
        DecodeError,
    ) as error:
        raise WireError(f"a damaged message ({error})") from error


def _flatten(value: Any, buffers: list[Buffer]) -> Any:
    def put(buffer: Buffer) -> int:
        buffers.append(buffer)
        return len(buffers) - 1

    if isinstance(value, np.ndarray | np.generic):
        array = np.asarray(value, order="C")
        if array.dtype.kind in "OSU":
            return ["strings", array.shape, _flatten(array.ravel().tolist(), buffers)]
        if array.dtype.names:
            raise UnsupportedError(f"arrays of the structured dtype {array.dtype} cannot be exchanged")
        dtype = array.dtype.str if array.dtype.type.__module__ == "numpy" else array.dtype.name
        return ["array", array.shape, dtype, put(array.reshape(-1).view(np.uint8).data)]
    if isinstance(value, onnx.ModelProto):
        light, weights = split_weights(value) if weight_count(value) >= HUGE_ELEMENTS else (value, {})
        return ["model", put(light.SerializeToString()), [[i, put(t.raw_data)] for i, t in weights.items()]]
    if isinstance(value, Mapping):
        return ["dict", *([key, _flatten(item, buffers)] for key, item in value.items())]
    if isinstance(value, list | tuple):
        return ["list", *(_flatten(item, buffers) for item in value)]
    if isinstance(value, bytes):
        return ["bytes", put(value)]
    return value


def _rebuild(tree: Any, buffers: list[bytearray]) -> Any:
    if not isinstance(tree, list):
        return tree
    match tree:
        case ["array", shape, dtype, index]:
            return np.frombuffer(buffers[index], _dtype(dtype)).reshape(shape)
        case ["strings", shape, items]:
            return np.array(_rebuild(items, buffers), dtype=object).reshape(shape)
        case ["model", index, weights]:
            model = onnx.ModelProto.FromString(bytes(buffers[index]))
            for position, index in weights:
                model.graph.initializer[position].raw_data = bytes(buffers[index])
                buffers[index].clear()
            return model
        case ["dict", *pairs]:
            return {key: _rebuild(item, buffers) for key, item in pairs}
        case ["list", *items]:
            return [_rebuild(item, buffers) for item in items]
        case ["bytes", index]:
            return bytes(buffers[index])
    raise ValueError(f"unknown entry {tree[:1]}")


def _dtype(name: str) -> np.dtype:
    if name[0] in "<>|":
        return np.dtype(name)
    try:
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, name))
    except (ImportError, AttributeError) as error:
        raise UnsupportedError(
            f"the backend's interpreter has no {name}, which comes with ml_dtypes"
        ) from error
