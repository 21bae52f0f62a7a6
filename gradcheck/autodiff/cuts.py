"""Where a gradient stops on its way, although the variables still have a say in the outputs."""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from gradcheck.autodiff.editable import EditableModel, Named
from gradcheck.autodiff.straight import BYPASSED, is_bypass, twinned
from gradcheck.autodiff.sweep import Sweep
from gradcheck.errors import CutGradientWarning
from gradcheck.graph import BOOL, FLOAT32, Node, Value
from gradcheck.oracle import operators_that
from gradcheck.phrases import first_few

# The outputs of these depend on the shape of their input, and not on its values.
_SHAPE_READERS = operators_that("measure", "fill")
# These take integers as amounts. To all others an integer is an index or a size.
_CONVERTERS = operators_that("convert")
_MOST_LISTED = 3


class _Edge(NamedTuple):
    source: Value
    target: Value
    node: Node
    flows: bool
    """Whether a gradient goes back along it."""
    is_amount: bool
    """Whether the target is made of the source, as opposed to chosen by it."""


def warn_of_cuts(editable: EditableModel, wrt: Named, of: Named, callers: int = 1) -> str:
    """Give a `CutGradientWarning` if a gradient is cut, and return its text. The user is `callers` up.

    A cut counts if what it rounds goes into an output as an amount. One that only yields a condition or an
    index counts if it leaves a variable with no gradient at all.
    """
    edges = _from_twins(list(_edges(editable.builder, editable.nodes)))
    if all(edge.flows for edge in edges):
        return ""
    flowing = [edge for edge in edges if edge.flows]
    reached, influencing = _closure(flowing, of.values(), back=True), _closure(edges, of.values(), back=True)
    lost = [name for name, x in wrt.items() if x in influencing and x not in reached]
    amounts = _closure((edge for edge in edges if edge.is_amount), of.values(), back=True)
    varying, stranded = _closure(flowing, wrt.values()), _closure(flowing, (wrt[name] for name in lost))
    cuts: dict[str, dict[Node, None]] = defaultdict(dict)
    for source, target, node, flows, is_amount in edges:
        counts = (is_amount and source in varying and target in amounts) or (
            source in stranded and target in influencing
        )
        if counts and not flows:
            cuts[node.op_type][node] = None
    if not cuts:
        return ""
    places = [_described(list(nodes)) for nodes in cuts.values()]
    text = f"the gradient is cut at {first_few(places, _MOST_LISTED)}"
    if lost:
        text += f", so it is zero for {first_few(list(map(repr, lost)), _MOST_LISTED)}"
    else:
        text += ", so it leaves out all that passes there"
    if not BYPASSED.isdisjoint(cuts):
        text += "; straight_through=True, or --straight-through, passes an estimate through"
    warnings.warn(text, CutGradientWarning, stacklevel=2 + callers)
    return text


def _described(nodes: Sequence[Node]) -> str:
    first = nodes[0]
    which = f"node {first.name!r}" if first.name else f"that computes {first.outputs[0]}"
    return f"the {first.op_type} {which}" + (f" (one of {len(nodes)})" if len(nodes) > 1 else "")


def _from_twins(edges: Sequence[_Edge]) -> list[_Edge]:
    """With straight-through, what reads quantised integers and has no twin cuts the gradient of theirs.

    The quantiser is then never the cause.
    """
    twins = {twinned(edge.node): edge.target for edge in edges if is_bypass(edge.node)}
    return [
        edge._replace(source=twins[edge.source], flows=False, is_amount=edge.target.type.dtype != BOOL)
        if edge.source in twins
        else edge
        for edge in edges
    ]


def _edges(b: Sweep, nodes: Iterable[Node]) -> Iterator[_Edge]:
    for node in nodes:
        if node.graphs and not node.domain:
            for source, target in _links(node):
                if source is not None and target is not None:
                    yield _Edge(source, target, node, source.is_float, source.type.dtype != BOOL)
            for graph in node.graphs:
                yield from _edges(b, graph.nodes)
            continue
        passes, carriers = b.rule_for(node).kind != "zero", b.carriers(node)
        for index, x in enumerate(() if node.op_type in _SHAPE_READERS else node.operands):
            if x is None or (is_bypass(node) and index != 1) or (node.op_type == "CastLike" and index):
                continue
            for y in (y for y in node.outputs if y is not None):
                carries = x.is_float and y.is_float and carriers[index] is not None
                converts = not y.is_float or (node.op_type in _CONVERTERS and not index) or _is_narrow(x)
                is_amount = (carries or converts) and BOOL not in (x.type.dtype, y.type.dtype)
                yield _Edge(x, y, node, carries and passes, is_amount)


def _is_narrow(x: Value) -> bool:
    """Whether it holds levels of a quantiser: no operator takes an index or a size of under 32 bits."""
    return not x.is_float and x.dtype.itemsize < FLOAT32.itemsize


def _links(node: Node) -> Iterator[tuple[Value | None, Value | None]]:
    """The values that control flow hands on: into its subgraphs, around a loop, and out again."""
    is_loop = node.op_type == "Loop"
    for graph in node.graphs:
        yield from zip(node.inputs, graph.inputs, strict=False)
        yield from zip(graph.outputs[is_loop:], node.outputs, strict=False)
        if node.op_type in ("Loop", "Scan"):
            carried = graph.inputs[is_loop : len(graph.inputs) - node.attrs.get("num_scan_inputs", 0)]
            yield from zip(graph.outputs, carried, strict=False)
    if node.op_type == "If":
        yield from ((node.inputs[0], y) for y in node.outputs)


def _closure(edges: Iterable[_Edge], start: Iterable[Value], *, back: bool = False) -> set[Value]:
    following = defaultdict(list)
    for source, target, *_ in edges:
        following[target if back else source].append(source if back else target)
    found, pending = set(), list(start)
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            pending += following[value]
    return found
