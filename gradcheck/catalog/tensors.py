"""Reading the description of one input or constant."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from gradcheck.catalog.case import FLOAT_TYPES, INTEGER_TYPES, TensorSpec
from gradcheck.catalog.reading import parse_type
from gradcheck.catalog.values import DOMAINS, float_info, numpy_type
from gradcheck.errors import InputError
from gradcheck.validation import Table, Words, choose, convert, words

MAX_ELEMENTS = 1 << 27
"""1 GiB in float64: above any tensor that the oracle can work on, and refused before memory runs out."""

MAX_RANK = 31
"""NumPy 1 allows 32 axes, and the oracle adds one."""

_LIMITS = {t: (float(float_info(t).smallest_subnormal), float(float_info(t).max)) for t in FLOAT_TYPES}


class _Constant(Table, frozen=True):
    shape: list[Any] | None = None
    type: str | None = None
    domain: str | None = None
    range: list[int | float] | None = None
    scale: int | float = 1.0
    values: Any = None
    file: str | None = None


class _Input(_Constant, frozen=True):
    frozen: bool = False
    tags: Words = []
    symbolic: list[Any] | bool | None = None


def read_input(entry: object, folder: Path) -> TensorSpec:
    """A bare list is a shape."""
    if not isinstance(entry, list | dict):
        raise InputError(f"expected a shape such as [2, 3], or {{ values = {entry!r} }}")
    table = convert(entry if isinstance(entry, dict) else {"shape": entry}, _Input)
    tensor = _read(table, folder)
    tags = [choose(tag, ["beyond-spec"], "tag") for tag in words(table.tags)]
    symbolic = _symbolic(table.symbolic, tensor.shape)
    return replace(tensor, frozen=table.frozen, beyond_spec=bool(tags), symbolic=symbolic)


def read_constant(entry: object, folder: Path) -> TensorSpec:
    """A bare list or number is the values."""
    return _read(convert(entry if isinstance(entry, dict) else {"values": entry}, _Constant), folder)


def side_file(name: str, folder: Path) -> Path:
    """A file that a case names. It must lie in the case file's folder or below."""
    text = name.replace("\\", "/")
    if "\0" in text or not (folder / text).resolve().is_relative_to(folder.resolve()):
        raise InputError(f"{text!r} is outside the folder of the case file")
    if not (folder / text).is_file():
        raise InputError(f"there is no file {folder / text}")
    return (folder / text).resolve()


def fits(tensor: TensorSpec, dtype: str) -> bool:
    """Whether the numbers that the case spells out survive in `dtype`, neither overflowing nor vanishing."""
    if tensor.type is not None or tensor.file:
        return True
    if tensor.is_drawn:
        bounds = tensor.range or DOMAINS[tensor.domain or "any"][-1]
        numbers = [max(map(abs, bounds)) * tensor.scale]
    else:
        numbers = _leaves(tensor.values)
    smallest, largest = _LIMITS[dtype]
    return all(smallest <= abs(x) <= largest for x in numbers if x and math.isfinite(x))


def _read(table: _Constant, folder: Path) -> TensorSpec:
    sources = [key for key in ("values", "file", "domain", "range") if getattr(table, key) is not None]
    if len(sources) > 1:
        raise InputError(f"{sources[0]} and {sources[1]} cannot be combined")
    shape = None if table.shape is None else _shape(table.shape)
    element = None if table.type in (None, "$T") else parse_type(table.type)
    if table.values is not None:
        shape, element = _literal(table.values, shape, element, typed=table.type is not None)
    elif shape is None and table.file is None:
        raise InputError("needs a shape, values or a file")
    tensor = TensorSpec(
        shape=shape,
        type=element,
        domain=None if table.domain is None else choose(table.domain, DOMAINS, "domain"),
        range=None if table.range is None else _range(table.range),
        scale=_finite(table.scale, "scale"),
        values=table.values,
        file=None if table.file is None else side_file(table.file, folder),
    )
    _check_drawing(tensor)
    return tensor


def _check_drawing(tensor: TensorSpec) -> None:
    if (tensor.scale != 1 or tensor.domain) and not (tensor.is_drawn and tensor.is_float):
        raise InputError("domain and scale apply only to floats that are drawn")
    if tensor.is_drawn and tensor.type in INTEGER_TYPES:
        if tensor.range is None:
            raise InputError("an integer tensor needs values or a range")
        _check_integers(list(tensor.range), tensor.type)
    shape = tensor.shape or ()
    if tensor.domain == "invertible" and (len(shape) < 2 or shape[-1] != shape[-2]):
        raise InputError("the domain invertible needs square matrices")


def _shape(sizes: list[Any]) -> tuple[int, ...]:
    if not all(type(size) is int and size >= 0 for size in sizes):
        raise InputError(f"{sizes} is not a shape. For literal values write {{ values = {sizes} }}.")
    if len(sizes) > MAX_RANK or math.prod(size or 1 for size in sizes) > MAX_ELEMENTS:
        raise InputError(
            f"the shape {sizes} is past the limit of {MAX_ELEMENTS:,} elements or {MAX_RANK} axes"
        )
    return tuple(sizes)


def _literal(
    values: Any, shape: tuple[int, ...] | None, element: str | None, typed: bool
) -> tuple[tuple[int, ...], str | None]:
    """The shape and type of literal values. Unless it is given, their spelling decides the type."""
    leaves = _leaves(values)
    kinds = set(map(type, leaves))
    if not kinds <= {int, float, bool}:
        raise InputError("values must be numbers or booleans, without quotes")
    if not typed and float not in kinds:
        # An empty list has no spelling: alone it is an empty list of axes, with a shape an empty tensor.
        element = "bool" if kinds == {bool} else None if not leaves and shape else "int64"
    _check_integers([x for x in leaves if element in INTEGER_TYPES or type(x) is int], element)
    try:
        written = np.shape(values)
    except ValueError:
        raise InputError("the rows of values differ in length") from None
    if shape is not None and len(leaves) not in (1, math.prod(shape)):
        raise InputError(f"{len(leaves)} values do not fill the shape {list(shape)}")
    return _shape(list(written)) if shape is None else shape, element


def _check_integers(numbers: list[Any], element: str | None) -> None:
    name = element if element in INTEGER_TYPES else "int64"
    info = np.iinfo(numpy_type(name)) if numbers else None
    for number in numbers:
        if info and not (info.min <= number <= info.max and number == int(number)):
            raise InputError(f"{number} is not a value of {name}")


def _leaves(values: Any) -> list[Any]:
    return [leaf for item in values for leaf in _leaves(item)] if isinstance(values, list) else [values]


def _finite(number: float, what: str) -> float:
    if not abs(number) <= _LIMITS["float64"][1]:
        raise InputError(f"{what} must be a finite number, not {number!r}")
    return number


def _range(written: list[float]) -> tuple[float, float]:
    bounds = [_finite(bound, "a bound of range") for bound in written]
    if len(bounds) != 2 or bounds[0] > bounds[1]:
        raise InputError(f"range must be [low, high], not {written}")
    return bounds[0], bounds[1]


def _symbolic(
    sizes: list[Any] | bool | None, shape: tuple[int, ...] | None
) -> tuple[int | str, ...] | bool | None:
    if not isinstance(sizes, list):
        return sizes
    if shape is None or len(sizes) != len(shape):
        raise InputError("symbolic needs a shape, and one name or size for each of its axes")
    if not all((isinstance(s, str) and s) or s == size for s, size in zip(sizes, shape, strict=True)):
        raise InputError(f"symbolic = {sizes} contradicts the shape {list(shape)}")
    return tuple(s if isinstance(s, str) else size for s, size in zip(sizes, shape, strict=True))
