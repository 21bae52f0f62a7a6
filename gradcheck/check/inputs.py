"""The arguments `inputs` and `dims` of a check."""

from collections.abc import Mapping
from typing import Any

import onnx

from gradcheck.errors import InputError, UnsupportedError
from gradcheck.graph import required_inputs, type_from_proto
from gradcheck.inputs import RuntimeValues, conform, to_array
from gradcheck.inputs.missing import MissingInputs, check_size
from gradcheck.inputs.search import Search
from gradcheck.numeric import Array
from gradcheck.oracle import tensors_of
from gradcheck.protos import initializer_types


def take_inputs(model: onnx.ModelProto, given: object) -> RuntimeValues:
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
    types = {info.name: info.type for info in model.graph.input} | initializer_types(model.graph)
    values = conform(given, {name: type_from_proto(type_) for name, type_ in types.items()}, required)
    for name, value in values.items():
        for x in tensors_of(value):
            check_size(f"input {name!r}", x.shape)
    return values


def as_array(what: str, value: Any) -> Array:
    """Anything tensor-like as an array without NaN, of a size that can be checked."""
    array = to_array(what, value)
    check_size(what, array.shape)
    return array


def complete_inputs(
    model: onnx.ModelProto, given: RuntimeValues, dims: Mapping[str, int], seed: int
) -> RuntimeValues:
    """`given`, and generated values for every other input."""
    missing = MissingInputs(model, given, dims, seed)
    try:
        return Search(model, given, missing).inputs() if missing.types else given
    except UnsupportedError:  # The check itself reports the operator that has no forward.
        return given | {name: missing.draw(name, missing.sizes(), 0) for name in missing.types}
