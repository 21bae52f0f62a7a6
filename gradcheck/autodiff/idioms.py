"""Layers that older exporters spell out, taken whole on the way back.

The forward nodes stay as they are. But the gradient of the whole reads none of their inner values, so a
runtime can fuse them, and it takes fewer passes than the chain rule through each.
"""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from gradcheck.graph import FLOAT32, Node, Value
from gradcheck.rules import is_large

# An operator with the patterns of its inputs, the name of any value, or a number.
Pattern = tuple[Any, ...] | str | float

_CENTRED = ("Sub", "x", ("ReduceMean", "x", -1))
_DEVIATION = ("Sqrt", ("Add", ("ReduceMean", ("Pow", _CENTRED, 2), -1), "epsilon"))
_LAYER_NORMALIZATION = ("Add", ("Mul", ("Div", _CENTRED, _DEVIATION), "scale"), "bias")
_GELU = ("Mul", ("Mul", "x", ("Add", ("Erf", ("Div", "x", math.sqrt(2))), 1)), 0.5)


def with_whole_layers(nodes: Sequence[Node], wanted: Collection[Value]) -> list[Node]:
    """The nodes, with one in place of each large float32 layer of which nothing wants an inner value."""
    if not any(node.op_type in ("Erf", "Sqrt") for node in nodes):
        return list(nodes)
    reads, own = Counter(x for node in nodes for x in node.operands), set(nodes)
    replaced: dict[Node, Node | None] = {}
    for node in nodes:
        y = node.outputs[0]
        if y is None or y.type.dtype != FLOAT32 or not is_large(y) or not (found := _layer(y)):
            continue
        whole, parts = found
        inside = Counter(x for part in parts for x in part.inputs)
        inner = [part.outputs[0] for part in parts - {node}]
        if parts <= own and all(reads[value] == inside[value] and value not in wanted for value in inner):
            replaced |= dict.fromkeys(parts) | {node: whole}
    return [kept for node in nodes if (kept := replaced.get(node, node)) is not None]


def _layer(y: Value) -> tuple[Node, set[Node]] | None:
    """The one node that computes `y`, and those that it stands for."""
    bound: dict[str, Value] = {}
    parts: set[Node] = set()
    if _matches(y, _GELU, bound, parts) and y.shape == bound["x"].shape:
        return Node("Gelu", "", [bound["x"]], {"approximate": "none"}, [y]), parts
    bound, parts = {}, set()
    if not _matches(y, _LAYER_NORMALIZATION, bound, parts):
        return None
    x, scale, bias, epsilon = (bound[name] for name in ("x", "scale", "bias", "epsilon"))
    if (
        epsilon.const is None
        or epsilon.shape != ()
        or not x.shape
        or not scale.shape == bias.shape == x.shape[-1:]
    ):
        return None
    return Node("LayerNormalization", "", [x, scale, bias], {"epsilon": float(epsilon.const)}, [y]), parts


def _matches(value: Value | None, pattern: Pattern, bound: dict[str, Value], parts: set[Node]) -> bool:
    if value is None:
        return False
    if isinstance(pattern, str):
        return bound.setdefault(pattern, value) is value
    if not isinstance(pattern, tuple):
        return value.const is not None and value.const.reshape(-1).tolist() == [np.float32(pattern)]
    node, (name, *inputs) = value.node, pattern
    if node is not None and node.op_type == "Identity" and not node.domain:  # The opset upgrade leaves these.
        parts.add(node)
        return _matches(node.inputs[0], pattern, bound, parts)
    if node is None or node.domain or node.op_type != name or len(node.inputs) != len(inputs):
        return False
    parts.add(node)
    return bool(node.attrs.get("keepdims", 1)) and all(
        _matches(x, operand, bound, parts) for x, operand in zip(node.inputs, inputs, strict=True)
    )
