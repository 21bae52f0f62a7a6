"""Operators on strings, integers and categories, which run on onnx.reference."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx

from gradcheck.graph.definitions import DEFINITIONS
from gradcheck.oracle.compiler import NodeInfo
from gradcheck.oracle.registry import kernel
from gradcheck.oracle.values import RuntimeValue
from gradcheck.protos import ML_DOMAIN


def on_reference(
    node: onnx.NodeProto, opsets: Mapping[str, int], inputs: Sequence[RuntimeValue]
) -> tuple[RuntimeValue, ...]:
    from onnx.reference import ReferenceEvaluator  # slow to import, and seldom needed

    feeds = {name: x for name, x in zip(node.input, inputs, strict=False) if name}
    outputs = [name for name in node.output if name]
    untyped = onnx.helper.make_empty_tensor_value_info
    graph = onnx.helper.make_graph([node], "node", [*map(untyped, feeds)], [*map(untyped, outputs)])
    results = dict(zip(outputs, ReferenceEvaluator(graph, opsets=dict(opsets)).run(None, feeds), strict=True))
    return tuple(results.get(name) for name in node.output)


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
def delegated(*inputs: RuntimeValue, node: NodeInfo, **_: Any) -> tuple[RuntimeValue, ...]:
    return on_reference(node.proto, node.compiler.opsets, inputs)
