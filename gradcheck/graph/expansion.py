"""Putting standard operators in the place of those that have a definition."""

from collections.abc import Callable, Sequence

from onnx import ModelProto

from gradcheck.errors import InputError
from gradcheck.graph.builder import GraphBuilder
from gradcheck.graph.definitions import DEFINITIONS
from gradcheck.graph.definitions.registry import Definition
from gradcheck.graph.values import Graph, Node, Type, live_nodes
from gradcheck.protos import (
    LAYOUT_DOMAINS,
    RUNTIME_DOMAIN,
    all_nodes,
    canonical_domain,
    is_unofficial,
    opsets_of,
)

Kept = Callable[[str, str], bool]
"""Whether the operator with this name and domain stays as it is, because the user has described it."""

# onnx's checker lets through nodes with, say, an axis out of range. These are what reading one then raises.
MALFORMED = (AttributeError, LookupError, ValueError, ZeroDivisionError)


def _is_laid_out(name: str, domain: str) -> bool:
    is_channels_last = name.startswith("Nhwc") or name == "QLinearConv"
    return domain in LAYOUT_DOMAINS or (domain == RUNTIME_DOMAIN and is_channels_last)


def opset_of_definitions(model: ModelProto, kept: Kept) -> int:
    """The oldest opset that the definitions of the model's operators can be written in, or else 0."""
    used = {(node.domain, node.op_type) for node in all_nodes(model.graph)} & DEFINITIONS.keys()
    return max(
        (DEFINITIONS[domain, name].opset for domain, name in used if not kept(name, domain)), default=0
    )


def needs_expansion(model: ModelProto, kept: Kept) -> bool:
    """Whether the model has an operator that is replaced or refused."""
    opset, local = (
        opsets_of(model).get("", 1),
        {(function.domain, function.name) for function in model.functions},
    )
    for node in all_nodes(model.graph, *model.functions):
        domain, name = canonical_domain(node.domain), node.op_type
        if (domain, name) in DEFINITIONS or _is_laid_out(name, domain):
            if (domain, name) not in local and not kept(name, domain):
                return True
        elif is_unofficial(node, opset):
            return True
    return False


class Expansion:
    """Replaces nodes by their definitions. One in a form that its definition lacks stays."""

    def __init__(self, builder: GraphBuilder, kept: Kept) -> None:
        self._b, self._kept = builder, kept
        self.refusals: dict[tuple[str, str], str] = {}
        """By domain and name: why an operator has stayed."""

    def types(self, node: Node) -> Sequence[Type] | None:
        """Those of a node's outputs, if it has a definition. Nothing is emitted."""
        if (definition := self._definition(node)) is None:
            return None
        try:
            with self._b.inside(Graph([], [], [])):
                return [result.type for result in definition.emit(self._b, node)]
        except (*MALFORMED, TypeError):
            return None

    def emit(self, nodes: Sequence[Node]) -> None:
        """Emit the nodes again, whose types are settled. Their outputs stay the same values."""
        b = self._b
        for node in nodes:
            for graph in node.graphs:
                with b.rewriting(graph) as inner:
                    self.emit(inner)
            if (definition := self._definition(node)) is None or not self._replace(node, definition):
                b.nodes.append(node)

    def _replace(self, node: Node, definition: Definition) -> bool:
        b, part = self._b, Graph([], [], [])
        try:
            with b.inside(part):
                for output, result in zip(node.outputs, definition.emit(b, node), strict=False):
                    if output is not None:
                        if result.shape is not None:  # Or else the model's declaration tells the rank.
                            output.known = None
                        # The last node writes the output itself: onnxruntime has no Identity for 4 bits.
                        is_last = result.node in part.nodes[-1:] and result.name is None
                        b.define(output, result if is_last else b.alias(result))
        except (*MALFORMED, TypeError) as error:
            malformed = f"its attributes do not fit its inputs: {error!r}"
            self.refusals[node.domain, node.op_type] = (
                str(error) if isinstance(error, InputError) else malformed
            )
            return False
        outputs = [y for y in node.outputs if y is not None]
        for index, inner in enumerate(live_nodes(part.nodes, outputs)):
            inner.name = f"{node.name or outputs[0].name}/{node.op_type}.{index}"
            b.nodes.append(inner)
        return True

    def _definition(self, node: Node) -> Definition | None:
        if self._kept(node.op_type, node.domain):
            return None
        if _is_laid_out(node.op_type, node.domain):
            raise InputError(
                f"{node.domain}.{node.op_type} is tied to the memory layout of one processor; use the "
                "unoptimised file, or one saved at onnxruntime's extended level"
            )
        return DEFINITIONS.get((node.domain, node.op_type))
