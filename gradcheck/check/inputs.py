"""A model's inputs: taking those that the caller gives, and generating the rest."""

import difflib
import math
from collections.abc import Callable, Iterator, Mapping
from itertools import count
from typing import Any

import numpy as np
import onnx

from gradcheck.backends.values import to_value
from gradcheck.check.dtypes import dtype_of
from gradcheck.check.leaves import leaves
from gradcheck.errors import InputError, UnsupportedError
from gradcheck.graph import required_inputs
from gradcheck.numeric import Array, coarsest, is_float
from gradcheck.numeric.precision import KINK_RADIUS
from gradcheck.oracle import Evaluator, LimitError, Value, near_kink

Values = dict[str, Value]

# 1 GiB of float64. Inputs of real models are a few hundred times smaller.
MOST_ELEMENTS = 2**27
# NumPy broadcasts 32 axes, and the oracle adds one of its own.
MOST_AXES = 31
# Sizes for unnamed and unset dimensions, tried until the model runs: distinct ones, which expose more
# faults; equal ones; and two that fit image networks. A first axis is a batch, and stays small.
_FIRST_SIZE, _EQUAL_SIZE, _IMAGE_SIZES = 2, 3, (32, 224)
# Domains of floats, tried until the outputs are finite: any, then those of log, asin and acosh.
_DOMAINS: tuple[Callable[[np.random.Generator, tuple[int, ...]], Array], ...] = (
    lambda rng, shape: rng.standard_normal(shape),
    lambda rng, shape: rng.uniform(0.1, 0.9, shape),
    lambda rng, shape: rng.uniform(1.2, 3.0, shape),
)
# Small inputs are drawn again while they are within a few eps of a kink. Large ones always are.
_DRAWS, _SMALL = 8, 2048
# Items in a generated sequence.
_ITEMS = 2


def take_inputs(model: onnx.ModelProto, given: object) -> Values:
    """The given inputs as arrays of the model's own types, checked against its declarations."""
    if given is None:
        return {}
    required = required_inputs(model)
    if not isinstance(given, Mapping):
        arrays = isinstance(given, list | tuple) and all(hasattr(item, "shape") for item in given)
        items = list(given) if isinstance(given, list | tuple) and (arrays or len(required) > 1) else [given]
        if len(items) != len(required):
            raise InputError(f"`inputs` should map names to arrays; the model takes {', '.join(required)}")
        given = dict(zip(required, items, strict=True))
    types = {t.name: onnx.helper.make_tensor_type_proto(t.data_type, t.dims) for t in model.graph.initializer}
    types = {info.name: info.type for info in model.graph.input} | types
    for name in given.keys() - types.keys():
        close = difflib.get_close_matches(str(name), types, n=1)
        hint = f"did you mean {close[0]!r}?" if close else f"it takes {', '.join(required) or 'none'}"
        raise InputError(f"the model has no input {name!r}; {hint}")
    return {name: _take(name, value, types[name]) for name, value in given.items()}


def _take(name: str, value: Any, type_: onnx.TypeProto) -> Value:
    if type_.HasField("optional_type"):
        return None if value is None else _take(name, value, type_.optional_type.elem_type)
    if type_.HasField("sequence_type"):
        if not isinstance(value, list | tuple):
            raise InputError(f"input {name!r} is a sequence: pass a list of arrays")
        return [_take(name, item, type_.sequence_type.elem_type) for item in value]
    array = _as_dtype(name, as_array(f"input {name!r}", value), dtype_of(type_))
    if type_.tensor_type.HasField("shape"):
        dims = type_.tensor_type.shape.dim
        if len(dims) != array.ndim or any(
            0 <= _fixed(d) != n for d, n in zip(dims, array.shape, strict=True)
        ):
            declared = ", ".join(str(_fixed(d)) if _fixed(d) >= 0 else d.dim_param or "?" for d in dims)
            raise InputError(
                f"input {name!r} has shape {list(array.shape)}, but the model takes [{declared}]"
            )
    return array


def as_array(what: str, value: Any) -> Array:
    """Anything tensor-like as an array without NaN."""
    try:
        array = np.asarray(to_value(value, copy=False))
    except (TypeError, ValueError) as error:
        raise InputError(f"{what} is not an array: {error}") from None
    if value is None or isinstance(value, Mapping):
        raise InputError(f"{what} is not an array, but {type(value).__name__}")
    _check_size(what, array.shape)
    if array.dtype.kind == "c":
        raise InputError(f"{what} is complex; pass its real and imaginary parts as floats")
    if is_float(array.dtype) and (nans := np.isnan(array)).any():
        raise InputError(f"{what} is NaN at {np.argwhere(nans)[0].tolist()}, where no gradient is defined")
    return array


def _check_size(what: str, shape: tuple[int, ...]) -> None:
    if len(shape) > MOST_AXES:
        raise InputError(f"{what} has {len(shape)} axes, more than the limit of {MOST_AXES}")
    if math.prod(shape) > MOST_ELEMENTS:
        raise InputError(f"{what} of shape {list(shape)} has more than {MOST_ELEMENTS:,} elements")


def _as_dtype(name: str, array: Array, dtype: np.dtype[Any] | None) -> Array:
    if dtype is None or array.dtype == dtype:
        return array
    if dtype.kind == "O" or array.dtype.kind in "OUS":
        if dtype.kind != "O" or array.dtype.kind not in "OUS":
            held = {"O": "text or None", "U": "text", "S": "text"}.get(array.dtype.kind, array.dtype)
            raise InputError(f"input {name!r} holds {held}, but the model takes {dtype}")
        return array.astype(object)
    with np.errstate(all="ignore"):
        cast = array.astype(dtype)
    lost = np.isfinite(array) != np.isfinite(cast) if is_float(dtype) else cast != array
    if lost.any():
        raise InputError(f"input {name!r} holds {array[lost].flat[0]}, which does not fit its type {dtype}")
    return cast


def _fixed(dim: onnx.TensorShapeProto.Dimension) -> int:
    """A dimension's size, or a negative number if it is free."""
    return dim.dim_value if dim.HasField("dim_value") else -1


def complete_inputs(model: onnx.ModelProto, given: Values, dims: Mapping[str, int], seed: int) -> Values:
    """`given`, and generated values for every other input."""
    required = set(required_inputs(model))
    infos = [info for info in model.graph.input if info.name in required]
    known = _known_sizes(infos, given, dims)
    missing = [info for info in infos if info.name not in given]
    if not missing:
        return given
    free = any(_fixed(d) < 0 and d.dim_param not in known for info in missing for d in _dims(info))
    try:
        evaluator = Evaluator(model)
    except UnsupportedError:
        return given | _Generator(model, known, None, seed).draw(missing, 0)

    errors = []
    for size in (None, _EQUAL_SIZE, *_IMAGE_SIZES) if free else (None,):
        generator = _Generator(model, known, size, seed)
        candidates = (given | generator.draw(missing, domain) for domain in _attempts())
        try:
            return _first_sound(evaluator, candidates)
        except _CannotRunError as error:
            errors.append(error)
    names = ", ".join(info.name for info in missing)
    advice = "pass them as inputs, or set their dimensions" if free else "pass them as inputs"
    raise InputError(f"the model does not run on generated values for {names} ({errors[0]}); {advice}")


class _CannotRunError(Exception):
    pass


def _attempts() -> Iterator[int]:
    return (domain for _ in range(_DRAWS) for domain in range(len(_DOMAINS)))


def _first_sound(evaluator: Evaluator, candidates: Iterator[Values]) -> Values:
    """The first inputs with finite outputs and clear of kinks, or else the best that were seen."""
    best: tuple[float, Values] = (math.inf, {})
    for attempt, inputs in enumerate(candidates):
        try:
            outputs = [y for y in leaves(evaluator.run(inputs)).values() if is_float(y.dtype)]
        except LimitError:
            raise
        except InputError as error:
            raise _CannotRunError(error) from None
        flaws: float = sum(int((~np.isfinite(y)).sum()) for y in outputs)
        tensors = leaves(inputs).values()
        small = sum(x.size for x in tensors) <= _SMALL
        if (
            not flaws
            and small
            and near_kink(evaluator, inputs, KINK_RADIUS * coarsest(x.dtype for x in tensors).eps)
        ):
            flaws = 0.5
        best = min(best, (flaws, inputs), key=lambda pair: pair[0])
        if not flaws or (not small and attempt == len(_DOMAINS) - 1):
            break
    return best[1]


def _dims(info: onnx.ValueInfoProto) -> list[onnx.TensorShapeProto.Dimension]:
    return list(_tensor_type(info.type).shape.dim)


def _tensor_type(type_: onnx.TypeProto) -> onnx.TypeProto.Tensor:
    while (kind := type_.WhichOneof("value")) in ("sequence_type", "optional_type"):
        type_ = getattr(type_, kind).elem_type
    return type_.tensor_type


def _known_sizes(infos: list[onnx.ValueInfoProto], given: Values, dims: Mapping[str, int]) -> dict[str, int]:
    names = {dim.dim_param for info in infos for dim in _dims(info)} - {""}
    for name, size in dims.items():
        if name not in names:
            raise InputError(
                f"the model has no dimension {name!r}; it has {', '.join(sorted(names)) or 'none'}"
            )
        if not isinstance(size, int) or size < 0:
            raise InputError(f"the dimension {name!r} must be a whole number, not {size!r}")
    known = dict(dims)
    for info in infos:
        if isinstance(array := given.get(info.name), np.ndarray):
            for dim, size in zip(_dims(info), array.shape, strict=False):
                if dim.dim_param not in ("", "?") and known.setdefault(dim.dim_param, size) != size:
                    other = known[dim.dim_param]
                    raise InputError(
                        f"input {info.name!r} has {dim.dim_param} = {size}, but it is {other} elsewhere"
                    )
    return known


class _Generator:
    def __init__(self, model: onnx.ModelProto, known: Mapping[str, int], size: int | None, seed: int) -> None:
        self.model, self.sizes, self.size = model, dict(known), size
        self.distinct = count(_FIRST_SIZE)
        self.rng = np.random.default_rng([seed, 0, 0, 1])

    def draw(self, infos: list[onnx.ValueInfoProto], domain: int) -> Values:
        values: Values = {}
        for info in infos:
            if "sequence_type" in (
                info.type.WhichOneof("value"),
                info.type.optional_type.elem_type.WhichOneof("value"),
            ):
                values[info.name] = [self._tensor(info, domain) for _ in range(_ITEMS)]
            else:
                values[info.name] = self._tensor(info, domain)
        return values

    def _tensor(self, info: onnx.ValueInfoProto, domain: int) -> Array:
        dtype, name = dtype_of(info.type), info.name
        if dtype is None or dtype.kind in "Oc":
            raise InputError(f"values of the type of input {name!r} cannot be generated; pass it as an input")
        shape = self._shape(info)
        _check_size(f"input {name!r}", shape)
        if "mask" in name.lower() and not is_float(dtype) and len(shape) == 2:
            return np.ones(shape, dtype)  # A padding mask: a random one could hide a whole row.
        if is_float(dtype):
            return np.asarray(_DOMAINS[domain](self.rng, shape)).astype(dtype)
        return np.asarray(self.rng.integers(self._table_size(name), size=shape)).astype(dtype)

    def _shape(self, info: onnx.ValueInfoProto) -> tuple[int, ...]:
        ranked = _tensor_type(info.type).HasField("shape")
        dims = _dims(info) if ranked else [onnx.TensorShapeProto.Dimension()] * 2
        shape = []
        for axis, dim in enumerate(dims):
            key = dim.dim_param or f"{info.name}:{axis}"
            if _fixed(dim) < 0 and key not in self.sizes:
                batch = axis == 0 and self.size in _IMAGE_SIZES
                self.sizes[key] = _FIRST_SIZE if batch else self.size or next(self.distinct)
            shape.append(_fixed(dim) if _fixed(dim) >= 0 else self.sizes[key])
        return tuple(shape)

    def _table_size(self, name: str) -> int:
        """The rows of the smallest table that an integer input indexes. Otherwise 0 and 1 are safest."""
        tables = {tensor.name: tensor.dims for tensor in self.model.graph.initializer}
        rows = [
            tables[node.input[0]][next((it.i for it in node.attribute if it.name == "axis"), 0)]
            for node in self.model.graph.node
            if node.op_type == "Gather" and node.input[1] == name and node.input[0] in tables
        ]
        return max(1, min(rows, default=2))
