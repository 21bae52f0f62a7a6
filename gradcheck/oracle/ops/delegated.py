"""Operators on strings, integers and categories, which run on onnx.reference."""

from typing import Any

import onnx

from gradcheck.graph.definitions import DEFINITIONS
from gradcheck.oracle.compiler import NodeInfo
from gradcheck.oracle.delegate import on_reference
from gradcheck.oracle.registry import kernel
from gradcheck.oracle.values import Value
from gradcheck.protos import ML_DOMAIN


@kernel(
    "ConvInteger",
    "DequantizePacked",
    "ImageDecoder",
    "MatMulInteger",
    "MelWeightMatrix",
    "QLinearConv",
    "QLinearMatMul",
    "RegexFullMatch",
    "StringConcat",
    "StringNormalizer",
    "StringSplit",
    "TfIdfVectorizer",
    pointwise=True,
    raw=True,
    discrete=True,
)
@kernel(
    *{
        schema.name
        for schema in onnx.defs.get_all_schemas()
        if schema.domain == ML_DOMAIN and (ML_DOMAIN, schema.name) not in DEFINITIONS
    },
    domain=ML_DOMAIN,
    pointwise=True,
    raw=True,
)
def delegated(*inputs: Value, node: NodeInfo, **_: Any) -> tuple[Value, ...]:
    return on_reference(node.proto, node.compiler.opsets, inputs)
