"""From opset 18 to 21, where the standard first has the 4-bit and 16-bit integers of quantised models.

onnxruntime's own operators take those at any opset. So a model that has one may have to go this far.
"""

from collections.abc import Sequence
from typing import Any

from gradcheck.graph.builder import GraphBuilder
from gradcheck.graph.values import Node

NARROW_OPSET, NARROW_IR = 21, 10

# The operators that changed in more than their types and new options, and where.
_CHANGED = {"DFT": 20, "GridSample": 20, "GroupNormalization": 21}


def upgrade_for_narrow_types(b: GraphBuilder, nodes: Sequence[Node], opset: int) -> None:
    """Rewrite the nodes now being built, which are those of a model of an older `opset`, in place."""
    for node in list(nodes):
        for graph in node.graphs:
            with b.inside(graph):
                upgrade_for_narrow_types(b, graph.nodes, opset)
        if node.domain or opset >= _CHANGED.get(node.op_type, 0):
            continue
        node.proto = None
        with b.before(node):
            _rewrite(b, node)


def _rewrite(b: GraphBuilder, node: Node) -> None:
    inputs: list[Any] = node.inputs
    if node.op_type == "DFT":
        node.inputs = [*[*inputs, None][:2], b.constant(node.attrs.pop("axis", 1))]
    elif node.op_type == "GridSample":
        node.attrs["mode"] = node.attrs.get("mode", "bilinear").removeprefix("bi")
    else:  # Its scale and bias were given for each group, and are now for each channel.
        channels = b.dim(inputs[0], 1)
        groups = b.arange(channels) / (channels // node.attrs["num_groups"])
        node.inputs[1:] = [b.Gather(parameter, groups) for parameter in inputs[1:]]
