"""The inputs that a caller left out: their shapes, and values drawn without a look at the graph."""

import math
from collections.abc import Mapping

import numpy as np
import onnx

from gradcheck.errors import InputError
from gradcheck.graph import Type, required_inputs, type_from_proto
from gradcheck.inputs.given import named_sizes
from gradcheck.numeric import Array, is_float_dtype
from gradcheck.oracle import RuntimeValue

# 1 GiB of float64. Inputs of real models are a few hundred times smaller.
MOST_ELEMENTS = 2**27
# NumPy broadcasts 32 axes, and the oracle adds one of its own.
MOST_AXES = 31
# Domains of floats: any, then those of log, asin and acosh.
DOMAINS = (None, (0.1, 0.9), (1.2, 3.0))
# Items in a sequence, axes of an unknown rank and the first free size: the fewest that have an order.
_FEWEST = 2


def check_size(what: str, shape: tuple[int, ...]) -> None:
    if len(shape) > MOST_AXES:
        raise InputError(f"{what} has {len(shape)} axes, more than the limit of {MOST_AXES}")
    if math.prod(shape) > MOST_ELEMENTS:
        raise InputError(f"{what} of shape {list(shape)} has more than {MOST_ELEMENTS:,} elements")


class MissingInputs:
    """The required inputs that were not given."""

    def __init__(
        self, model: onnx.ModelProto, given: Mapping[str, RuntimeValue], dims: Mapping[str, int], seed: int
    ) -> None:
        required = set(required_inputs(model))
        types = {info.name: _declared(info.type) for info in model.graph.input if info.name in required}
        symbols = {size for type_ in types.values() for size in type_.shape or () if isinstance(size, str)}
        for name, size in dims.items():
            if name not in symbols:
                raise InputError(
                    f"the model has no dimension {name!r}; it has {', '.join(sorted(symbols)) or 'none'}"
                )
            if not isinstance(size, int) or size < 0:
                raise InputError(f"the dimension {name!r} must be a whole number, not {size!r}")
        self.known, self.rng = named_sizes(given, types, dims), np.random.default_rng([seed, 0, 0, 1])
        self.types = {name: type_ for name, type_ in types.items() if name not in given}
        self.floats = [
            name
            for name, type_ in self.types.items()
            if type_.dtype is not None and is_float_dtype(type_.dtype)
        ]
        self.shapes: dict[str, list[int | str]] = {}  # with a key for each size that is free
        for name, type_ in self.types.items():
            sizes = enumerate([None] * _FEWEST if type_.shape is None else type_.shape)
            self.shapes[name] = [
                n if isinstance(n, int) else self.known.get(n or "", n or f"{name}:{i}") for i, n in sizes
            ]

    def sizes(self, equal: int = 0) -> dict[str, int]:
        """For the free dimensions: distinct ones, which expose more faults, or equal but for the batch."""
        keys = dict.fromkeys(n for shape in self.shapes.values() for n in shape if isinstance(n, str))
        batch = {shape[0] for shape in self.shapes.values() if shape}
        sizes = {key: _FEWEST if key in batch and equal > _FEWEST + 1 else equal for key in keys}
        return sizes if equal else {key: size for size, key in enumerate(keys, _FEWEST)}

    def shape(self, name: str, sizes: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(sizes[n] if isinstance(n, str) else n for n in self.shapes[name])

    def elements(self, sizes: Mapping[str, int]) -> int:
        return sum(math.prod(self.shape(name, sizes)) for name in self.shapes)

    def draw(self, name: str, sizes: Mapping[str, int], domain: int) -> RuntimeValue:
        if "sequence" in self.types[name].containers:
            return [self._tensor(name, self.shape(name, sizes), domain) for _ in range(_FEWEST)]
        return self._tensor(name, self.shape(name, sizes), domain)

    def _tensor(self, name: str, shape: tuple[int, ...], domain: int) -> Array:
        if (dtype := self.types[name].dtype) is None or dtype.kind in "Oc":
            raise InputError(f"values of the type of input {name!r} cannot be generated; pass it as an input")
        check_size(f"input {name!r}", shape)
        if is_float_dtype(dtype):
            bounds = DOMAINS[domain]
            return (self.rng.uniform(*bounds, shape) if bounds else self.rng.standard_normal(shape)).astype(
                dtype
            )
        if "mask" in name.lower() and len(shape) == 2:
            return np.ones(shape, dtype)  # A padding mask: a random one could hide a whole row.
        return self.rng.integers(domain, domain + 2, shape).astype(dtype)


def _declared(proto: onnx.TypeProto) -> Type:
    """Unlike `type_from_proto`, this keeps the names of sizes inside a sequence."""
    if (kind := proto.WhichOneof("value")) in ("sequence_type", "optional_type"):
        return _declared(getattr(proto, kind).elem_type).inside(kind.removesuffix("_type"))
    return type_from_proto(proto)
