"""Holding the values that a caller gives to the types that a model declares."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from gradcheck.backends.values import RuntimeValue, to_value
from gradcheck.errors import InputError
from gradcheck.graph import INVENTED, Type
from gradcheck.numeric import Array, is_float_dtype
from gradcheck.phrases import did_you_mean

RuntimeValues = dict[str, RuntimeValue]


class ShapeError(InputError):
    """The input `name` does not have its declared shape."""

    name: str


def conform(feeds: Mapping[str, Any], types: Mapping[str, Type], required: Collection[str]) -> RuntimeValues:
    """The feeds as arrays of their declared types. Any may be left out."""
    for name in feeds.keys() - types.keys():
        hint = did_you_mean(name, types) or f" It takes {', '.join(required) or 'none'}"
        raise InputError(f"the model has no input {name!r}.{hint}")
    values = {name: _conform(name, value, types[name]) for name, value in feeds.items()}
    named_sizes(values, types, {})
    return values


def named_sizes(
    values: Mapping[str, RuntimeValue], types: Mapping[str, Type], dims: Mapping[str, int]
) -> dict[str, int]:
    """`dims`, and the sizes that the values give to symbolic dimensions."""
    found = {symbol: (size, "`dims`") for symbol, size in dims.items()}
    for name, type_ in types.items():
        for symbol, size in zip(type_.shape or (), getattr(values.get(name), "shape", ()), strict=False):
            if isinstance(symbol, str):
                first, origin = found.setdefault(symbol, (size, repr(name)))
                if size != first and not symbol.startswith(INVENTED):
                    raise InputError(f"the size {symbol} is {first} in {origin} but {size} in {name!r}")
    return {symbol: size for symbol, (size, _) in found.items()}


def to_array(what: str, value: Any) -> Array:
    """Anything tensor-like as an array that holds neither NaN nor complex numbers."""
    if value is None or isinstance(value, Mapping):
        raise InputError(f"{what} is not an array, but {type(value).__name__}")
    try:
        array = np.asarray(to_value(value, copy=False))
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{what} is not an array: {error}") from None
    if array.dtype.kind == "c":
        raise InputError(f"{what} is complex; pass its real and imaginary parts as floats")
    if (nans := np.asarray(array != array)).any():
        raise InputError(f"{what} is NaN at {np.argwhere(nans)[0].tolist()}, where no gradient is defined")
    return array


def _conform(name: str, value: Any, type_: Type) -> RuntimeValue:
    if type_.containers[:1] == ("optional",):
        return None if value is None else _conform(name, value, type_.element)
    if type_.containers:
        if not isinstance(value, list | tuple):
            raise InputError(f"input {name!r} is a sequence: pass a list of arrays")
        return [_conform(name, item, type_.element) for item in value]
    array = _cast(name, to_array(f"input {name!r}", value), type_.dtype)
    if (shape := type_.shape) is not None and (
        len(shape) != array.ndim
        or any(isinstance(want, int) and want != size for want, size in zip(shape, array.shape, strict=True))
    ):
        declared = ", ".join("?" if size is None else str(size) for size in shape)
        error = ShapeError(f"input {name!r} has shape {list(array.shape)}, but the model takes [{declared}]")
        error.name = name
        raise error
    return array


def _cast(name: str, array: Array, dtype: np.dtype[Any] | None) -> Array:
    if dtype is None or array.dtype == dtype:
        return array
    if (text := array.dtype.kind in "OUS") != (dtype.kind == "O"):
        raise InputError(
            f"input {name!r} holds {'text' if text else array.dtype}, but the model takes {dtype}"
        )
    with np.errstate(all="ignore"):
        cast = array.astype(dtype)
    lost = np.isfinite(array) != np.isfinite(cast) if is_float_dtype(dtype) else cast != array
    if lost.any():
        raise InputError(f"input {name!r} holds {array[lost].flat[0]}, which does not fit its type {dtype}")
    return cast
