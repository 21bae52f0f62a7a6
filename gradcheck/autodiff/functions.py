"""Operators that are differentiated through the function body in their schema."""

from collections.abc import Iterable
from typing import Any

import onnx

from gradcheck.errors import MissingRuleError
from gradcheck.graph import Value, find_schema, read_graph, subgraphs, type_to_proto, write_attributes
from gradcheck.rules import Builder, Gradients, Op


def through_function_body(b: Builder, op: Op) -> Gradients:
    """The gradients of the operator's body, which is recomputed as far as they need it."""
    function = _body(b, op)

    def forward(*inputs: Value | None) -> list[Value | None]:
        scope = {name: x for name, x in zip(function.input, inputs, strict=False) if x is not None}
        absent = set(function.input) - set(scope)
        for node in function.node:
            node.input[:] = ["" if name in absent else name for name in node.input]
        graph = read_graph(b, onnx.GraphProto(node=function.node), scope)
        values: dict[Value, Value] = {}
        for source in graph.nodes:
            if source.graphs or len(source.outputs) != 1 or source.op_type == "Constant":
                b.replay([source], values, same_types=False)
            elif (output := source.outputs[0]) is not None:
                given = [None if x is None else values.get(x, x) for x in source.inputs]
                if source.op_type == "CastLike" and given[0] is not None and given[1] is not None:
                    values[output] = b.cast(given[0], given[1])
                else:
                    values[output] = b.op(source.op_type, *given, domain=source.domain, **source.attrs)
        results = [
            values.get(scope[name], scope[name]) if name in scope else None for name in function.output
        ]
        for result, declared in zip(results, op.outputs, strict=False):
            if result is not None and declared is not None and result.node is not None:
                b.hint(result, declared.shape)
        return results

    return op.through(forward)


def _body(b: Builder, op: Op) -> onnx.FunctionProto:
    node = op.node
    opset = b.opsets[node.domain]
    schema: Any = find_schema(node.op_type, opset, node.domain)
    call = onnx.NodeProto(
        op_type=node.op_type,
        domain=node.domain,
        input=["" if x is None else f"in{index}" for index, x in enumerate(node.inputs)],
        output=["" if y is None else f"out{index}" for index, y in enumerate(node.outputs)],
    )
    write_attributes(b, node, call)
    if schema.has_context_dependent_function:
        version = _nearest(schema.context_dependent_function_opset_versions, b.opset)
        types = [b"" if x is None else type_to_proto(x.type).SerializeToString() for x in node.inputs]
        try:
            data = schema.get_context_dependent_function_with_opset_version(
                version, call.SerializeToString(), types
            )
        except (ValueError, RuntimeError) as error:
            raise MissingRuleError(f"onnx has no function body for this {node.op_type}: {error}") from None
    else:
        data = schema.get_function_with_opset_version(_nearest(schema.function_opset_versions, b.opset))
    function = onnx.FunctionProto.FromString(data)
    if not function.node:
        raise MissingRuleError(f"onnx has no function body for {node.op_type} with these inputs")
    given = {a.name: a.default_value for a in schema.attributes.values() if a.default_value.type}
    _bind(function.node, given | {attribute.name: attribute for attribute in call.attribute})
    return function


def _nearest(versions: list[int], opset: int) -> int:
    return max((version for version in versions if version <= opset), default=min(versions))


def _bind(nodes: Iterable[onnx.NodeProto], given: dict[str, onnx.AttributeProto]) -> None:
    """Replace references to the call's attributes with their values."""
    for node in nodes:
        for attribute in [a for a in node.attribute if a.ref_attr_name]:
            if attribute.ref_attr_name in given:
                name = attribute.name
                attribute.CopyFrom(given[attribute.ref_attr_name])
                attribute.name = name
            else:
                node.attribute.remove(attribute)
        for graph in subgraphs(node):
            _bind(graph.node, given)
