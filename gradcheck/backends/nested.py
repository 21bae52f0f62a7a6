"""A model that ends in the engine's own vjp, so that the gradient of the whole is its second derivative.

The request travels as one more node, and only a backend that nests ever sees it.
"""

from dataclasses import dataclass

import onnx
from onnx import helper

from gradcheck.protos import GradientGraph, copy_of, discard

_DOMAIN = "gradcheck.nested"


@dataclass(frozen=True)
class Inner:
    """The vjp inside the function that is differentiated."""

    cotangents: dict[str, str]
    """The input that holds each output's cotangent."""
    gradients: dict[str, str]
    """The output that holds each variable's gradient."""


def nest(model: onnx.ModelProto, like: GradientGraph) -> onnx.ModelProto:
    """The model with the further inputs and outputs of its gradient graph, and one node between them."""
    nested = copy_of(model)
    graph, source = nested.graph, like.model.graph
    graph.input.extend(value for value in source.input if value.name in like.cotangents.values())
    graph.output.extend(value for value in source.output if value.name in like.gradients.values())
    reads = [*like.gradients, *like.cotangents, *like.cotangents.values()]
    graph.node.append(helper.make_node("Vjp", reads, list(like.gradients.values()), domain=_DOMAIN))
    nested.opset_import.append(helper.make_opsetid(_DOMAIN, 1))
    return nested


def unnest(model: onnx.ModelProto) -> tuple[onnx.ModelProto, Inner | None]:
    """The inverse of `nest`. Any other model is returned as it is."""
    if not model.graph.node or (node := model.graph.node[-1]).domain != _DOMAIN:
        return model, None
    wrt, rest = node.input[: len(node.output)], node.input[len(node.output) :]
    outputs, seeds = rest[: len(rest) // 2], rest[len(rest) // 2 :]
    plain = copy_of(model)
    del plain.graph.node[-1]
    discard(plain.graph.input, lambda value: value.name in seeds)
    discard(plain.graph.output, lambda value: value.name in node.output)
    discard(plain.opset_import, lambda entry: entry.domain == _DOMAIN)
    return plain, Inner(dict(zip(outputs, seeds, strict=True)), dict(zip(wrt, node.output, strict=True)))
