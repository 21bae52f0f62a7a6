"""If."""

from functools import partial

from gradcheck.graph import Graph, Type, live_nodes
from gradcheck.protos import SHORTCUT
from gradcheck.rules import Builder, Gradients, Op, Value, rule
from gradcheck.rules.control.tapes import draws, recompute


@rule("If")
def if_(b: Builder, op: Op) -> Gradients:
    """An If on the same condition, whose branches are the gradients of the two branches.

    Each captured value gets its gradient from the branch that ran, and the other branch adds nothing. If the
    cotangents are inputs, and so are there already, the forward If computes the gradients itself.
    """
    operands = op.node.operands
    wrt = list(
        dict.fromkeys(x for x, want in zip(operands, op.wanted, strict=True) if want and x is not None)
    )
    branches = op.attr("then_branch"), op.attr("else_branch")

    def gradient(graph: Graph, kept: dict[Value, Value]) -> list[Value]:
        values = {x: b.alias(x) for x in wrt} | kept
        nodes = recompute(b, graph, values)
        pairs = zip(graph.outputs, op.cotangents, strict=False)
        seeds = [(values.get(y, y), b.alias(g)) for y, g in pairs if g is not None]
        found = b.backward(nodes, seeds, [values[x] for x in wrt])
        return [b.zeros_like(x) if g is None else g for x, g in zip(wrt, found, strict=True)]

    if branches[0].name == SHORTCUT:  # The condition says nothing about these further cotangents.
        gradients = gradient(branches[1], {})
    elif all(g is None or g.node is None for g in op.cotangents):
        gradients = _in_place(b, op, branches, wrt)
    else:
        pairs = branches, branches[::-1]
        gradients = b.branch(
            op.inputs[0],
            *[partial(gradient, graph, _keep_draws(b, op, graph, other)) for graph, other in pairs],
        )
    results = dict(zip(wrt, gradients, strict=True))
    return [None if x is None else results.get(x) for x in operands]


def _in_place(b: Builder, op: Op, branches: tuple[Graph, Graph], wrt: list[Value]) -> list[Value]:
    """The gradients as further outputs of the forward If, whose branches then run only once."""
    first = len(branches[0].outputs)
    for graph in branches:
        with b.inside(graph):
            pairs = zip(graph.outputs, op.cotangents, strict=False)
            found = b.backward(list(graph.nodes), [(y, g) for y, g in pairs if g is not None], wrt)
            graph.outputs += [b.zeros_like(x) if g is None else g for x, g in zip(wrt, found, strict=True)]
        graph.nodes[:] = live_nodes(graph.nodes, graph.outputs)
    return [op.require_output(first + index) for index in range(len(wrt))]


def _keep_draws(b: Builder, op: Op, graph: Graph, other: Graph) -> dict[Value, Value]:
    """Make a branch's random values outputs of the forward If. The other branch gives stand-ins."""
    kept = {}
    for value in draws(b, graph):
        kept[value] = op.require_output(len(graph.outputs))
        kept[value].known = Type(value.dtype, value.shape and (None,) * value.rank)
        graph.outputs.append(value)
        with b.inside(other):
            other.outputs.append(b.full([1] * len(value.shape or ()), 0, value))
    return kept
