"""What the operators' schemas say about a case, found without building its model."""

import re
from collections.abc import Collection
from functools import cache

from onnx import TensorProto, defs

from gradcheck.catalog.case import DEFAULT_OPSET, FLOAT_TYPES
from gradcheck.graph import allowed_types, code_in
from gradcheck.graph.definitions import DEFINITIONS
from gradcheck.protos import FLOAT_CODES, find_schema

ONNX_TYPE_NAMES = {name: TensorProto.DataType.Name(code).lower() for name, code in FLOAT_CODES.items()}

_CALL = re.compile(r"=\s*([A-Z]\w*)\s*(?:<|\((?![^()]*\)\s*=>))")


def installed_opset() -> int:
    """The newest opset that the installed onnx knows."""
    return defs.onnx_opset_version()


@cache
def standard_operators() -> frozenset[str]:
    return frozenset(schema.name for schema in defs.get_all_schemas() if schema.domain == "")


def operators_in(text: str) -> frozenset[str]:
    """The standard operators that ONNX text calls, in subgraphs and functions too."""
    return frozenset(name for name in _CALL.findall(code_in(text)) if ("", name) not in DEFINITIONS)


@cache
def first_opset(operator: str) -> int | None:
    """The default opset, or the operator's first if that is later. None if onnx does not know it."""
    known = [v for v in range(DEFAULT_OPSET, installed_opset() + 1) if find_schema(operator, v) is not None]
    current = (v for v in known if not defs.get_schema(operator, v).deprecated)
    return next(current, known[0] if known else None)


def allowed_dtypes(operators: Collection[str], opset: int) -> tuple[str, ...]:
    """The float types that all these operators take."""
    return tuple(dtype for dtype in FLOAT_TYPES if all(dtype in _takes(op, opset) for op in operators))


@cache
def _takes(operator: str, opset: int) -> tuple[str, ...]:
    schema = find_schema(operator, opset)
    if schema is None:
        return FLOAT_TYPES
    # The first parameter that can be a float carries the data; later ones may be scales of a fixed type.
    for parameter in (*schema.inputs, *schema.outputs):
        types = "".join(allowed_types(schema, parameter))
        if taken := tuple(dtype for dtype in FLOAT_TYPES if f"({ONNX_TYPE_NAMES[dtype]})" in types):
            return taken
    return FLOAT_TYPES
