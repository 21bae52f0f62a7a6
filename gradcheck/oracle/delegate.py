"""Running one node on onnx.reference, for operators with no float mathematics of interest."""

from collections.abc import Mapping, Sequence

import onnx

from gradcheck.oracle.values import Value


def on_reference(
    node: onnx.NodeProto, opsets: Mapping[str, int], inputs: Sequence[Value]
) -> tuple[Value, ...]:
    from onnx.reference import ReferenceEvaluator  # slow to import, and seldom needed

    feeds = {name: x for name, x in zip(node.input, inputs, strict=False) if name}
    outputs = [name for name in node.output if name]
    untyped = onnx.helper.make_empty_tensor_value_info
    graph = onnx.helper.make_graph([node], "node", [*map(untyped, feeds)], [*map(untyped, outputs)])
    results = dict(zip(outputs, ReferenceEvaluator(graph, opsets=dict(opsets)).run(None, feeds), strict=True))
    return tuple(results.get(name) for name in node.output)
