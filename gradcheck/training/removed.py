"""Putting back the calls that PyTorch's dynamo exporter removed, together with their parameters.

It removes a product with a scalar parameter that is 1, a sum with one that is 0, and the second of two equal
layers that read the same value. What remains is the parameter in the signature, and the name of the call
among the arguments of the next.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from onnx import GraphProto, NodeProto, helper

from gradcheck.graph import all_names, sort_nodes, type_from_proto
from gradcheck.protos import claim, copy_of, discard, producers_of, rename, trace
from gradcheck.training.copies import Initializers
from gradcheck.training.origins import ExportedCall, call_of, module_of, record_place
from gradcheck.training.uses import MOVES, Uses, leaf, stem

# For each call that a scalar can make idle, its operator and that scalar.
_NEUTRAL = {"mul": ("Mul", 1), "div": ("Div", 1), "add": ("Add", 0), "sub": ("Sub", 0)}
_LAYER_LEAVES = ("weight", "bias")


class _Gap(NamedTuple):
    """A place that may have read the result of a removed call."""

    value: str
    """What it reads now."""
    node: NodeProto | None
    """None for an output of the graph."""
    position: int
    call: str = ""
    """The name of the removed call, if that is known."""


def restore_removed(graph: GraphProto) -> None:
    """Works in place, as far as the unused parameters and the gaps pair off."""
    if (uses := Uses(graph)).unused():
        _Twins(graph, uses).restore()
        _restore_splits(graph)
        sort_nodes(graph)
        _restore_scalars(graph, Uses(graph))
        sort_nodes(graph)


def lost_parameters(uses: Uses) -> list[str]:
    """The parameters that the file lacks, but for layers that the model seems never to have called."""
    unused, kept = uses.unused(), {stem(name) for name in uses.surviving}
    any_gone = any(stem(name) in _NEUTRAL or stem(name) in kept - MOVES for name in uses.gone())
    # A bias of zeros leaves no trace in a layer that a normalisation was folded into.
    used = set(uses.signature.parameters) - set(unused)
    return [
        path
        for path in unused
        if (any_gone or not leaf(path).startswith(_LAYER_LEAVES))
        and re.sub(r"\bbias$", "weight", path) not in used
    ]


def _gaps(graph: GraphProto, uses: Uses) -> Iterator[_Gap]:
    """Where a node reads another result than its call names, and where an output is not the one declared."""
    gone = uses.gone()
    made_by = {name: call.name for node in graph.node if (call := call_of(node)) for name in node.output}
    made_by |= {value.name: value.name for value in graph.input}
    for call, nodes in ((call, nodes) for call, nodes in uses.calls.items() if call):
        places = [_Gap(name, node, index) for node in nodes for index, name in enumerate(node.input)]
        strangers = [
            gap for gap in places if made_by.get(gap.value, call.name) not in (call.name, *call.arguments)
        ]
        missing = gone.intersection(call.arguments)
        if len(missing) == len({gap.value for gap in strangers}) == 1:
            yield from (gap._replace(call=min(missing)) for gap in strangers)
        elif len(nodes) == 1 and len(places) == len(call.arguments):
            for name, gap in zip(call.arguments, places, strict=True):
                if name in gone and gap.value in made_by:
                    yield gap._replace(call=name)
        else:
            yield from strangers
    for index, (name, value) in enumerate(zip(uses.signature.outputs, graph.output, strict=False)):
        if name in gone:
            yield _Gap(value.name, None, index, name)


def _fill(graph: GraphProto, gap: _Gap, result: str) -> None:
    if gap.node:
        gap.node.input[gap.position] = result
        return
    # An output keeps its name, so the two values swap theirs.
    outputs = [value.name for value in graph.output]
    discard(graph.value_info, lambda value: value.name == result)
    rename(graph, {gap.value: result, result: gap.value})
    for value, name in zip(graph.output, outputs, strict=True):
        value.name = name


def _restore_scalars(graph: GraphProto, uses: Uses) -> None:
    scalars = [path for path in uses.unused() if not leaf(path).startswith(_LAYER_LEAVES)]
    idle = defaultdict(list)
    for gap in _gaps(graph, uses):
        if stem(gap.call) in _NEUTRAL:
            idle[gap.call].append(gap)
    arguments = {path: name for name, path in uses.signature.stored.items()}
    types = {value.name: value.type for value in (*graph.input, *graph.value_info, *graph.output)}
    if len(idle) != len(scalars):
        return
    for (name, gaps), path in zip(idle.items(), scalars, strict=True):
        source, (op_type, neutral) = gaps[0].value, _NEUTRAL[stem(name)]
        if source in types:
            scalar = Initializers(graph).add(path, np.array(neutral, type_from_proto(types[source]).dtype))
            graph.node.append(
                helper.make_node(op_type, [source, scalar], [result := claim(name, all_names(graph))])
            )
            record_place(
                graph.node[-1],
                path.rpartition(".")[0],
                ExportedCall(name, stem(name), (arguments[path],)),
            )
            for gap in gaps:
                _fill(graph, gap, result)


class _Twins:
    """Copies a module's nodes for its twin: one with parameters of the same names, some of them unused."""

    def __init__(self, graph: GraphProto, uses: Uses) -> None:
        self._graph, self._uses, self._unused = graph, uses, set(uses.unused())
        self._arguments = {path: name for name, path in uses.signature.stored.items()}
        self._producers, self._taken = producers_of(graph.node), all_names(graph)
        self._parts = {name for node in _splits(graph) for name in node.output}
        self._members: dict[str, set[str]] = defaultdict(set)
        for path in uses.signature.parameters:
            for module in _prefixes(path)[:-1]:
                self._members[module].add(path.removeprefix(module))
        self._bereft = list(
            dict.fromkeys(module for path in uses.unused() for module in _prefixes(path)[:-1])
        )
        self._copies: dict[str, dict[str, str]] = defaultdict(dict)
        """For each twin, its copy of each value."""
        self._named: dict[str, str] = {}
        """The removed call that each twin gives the result of, for readers outside it."""

    def restore(self) -> None:
        for gap in list(_gaps(self._graph, self._uses)):
            for module, twin in self._pairs(gap):
                if nodes := self._nodes_behind(gap.value, module, twin):
                    self._copy(nodes, module, twin, gap)
                    _fill(self._graph, gap, self._copies[twin][gap.value])
                    break

    def _pairs(self, gap: _Gap) -> Iterator[tuple[str, str]]:
        """The modules that made what a gap reads, each with a twin that may have been meant."""
        maker = self._producers.get(gap.value)
        if not maker or not (call := call_of(maker)):
            return
        around = _prefixes(module_of(gap.node)) if gap.node else []
        for module in (module for module in _prefixes(module_of(maker)) if module not in around):
            twins = [
                twin
                for twin in self._bereft
                if twin != module and self._members[twin] == self._members[module]
            ]
            yield from ((module, twin) for twin in twins if twin in around)
            if stem(gap.call) == stem(call.name) and not set(twins).intersection(around):
                yield from ((module, twin) for twin in twins if self._named.get(twin, gap.call) == gap.call)

    def _nodes_behind(self, value: str, module: str, twin: str) -> list[NodeProto]:
        """Those of the module that compute a value, if the twin has yet to use its parameters for them."""
        inside = {
            name: node for name, node in self._producers.items() if module in _prefixes(module_of(node))
        }
        behind = trace(inside, [value])
        nodes = list({id(node): node for name, node in inside.items() if name in behind}.values())
        names = (name for node in nodes if (call := call_of(node)) for name in call.arguments)
        paths = set(map(self._uses.signature.stored.get, names)).intersection(self._uses.signature.parameters)
        wanted = {twin + path.removeprefix(module) for path in paths if path}
        return nodes if wanted <= self._unused and (wanted or behind & self._parts) else []

    def _copy(self, nodes: list[NodeProto], module: str, twin: str, gap: _Gap) -> None:
        names, last = self._copies[twin], call_of(self._producers[gap.value])
        self._named.setdefault(twin, gap.call)
        for node in [copy_of(node) for node in nodes if node.output[0] not in names]:
            names |= {name: claim(f"{name}_twin", self._taken) for name in node.output if name}
            node.name = ""
            node.input[:] = [names.get(name, name) for name in node.input]
            node.output[:] = [names.get(name, name) for name in node.output]
            if call := call_of(node):
                stored = self._uses.signature.stored
                paths = {
                    name: twin + stored[name].removeprefix(module)
                    for name in call.arguments
                    if name in stored
                }
                arguments = tuple(self._arguments.get(paths.get(name, ""), name) for name in call.arguments)
                call = ExportedCall(
                    gap.call if call == last and gap.call else f"{call.name}_0", call.operator, arguments
                )
            record_place(node, twin + module_of(node).removeprefix(module), call)
            self._graph.node.append(node)


def _prefixes(path: str) -> list[str]:
    """`a`, `a.b` and `a.b.c`."""
    parts = path.split(".") if path else []
    return [".".join(parts[: count + 1]) for count in range(len(parts))]


def _splits(graph: GraphProto) -> list[NodeProto]:
    """The exporter leaves no notes on the Split of a parameter, such as attention's projection."""
    stored = {tensor.name for tensor in graph.initializer}
    return [
        node
        for node in graph.node
        if node.op_type == "Split" and node.input[0] in stored and not module_of(node)
    ]


def _restore_splits(graph: GraphProto) -> None:
    """Give each module that reads the parts of a merged parameter a Split of its own."""
    taken = all_names(graph)
    for split in _splits(graph):
        readers = defaultdict(list)
        for node in graph.node:
            if not set(split.output).isdisjoint(node.input):
                readers[module_of(node)].append(node)
        for index, (module, nodes) in enumerate(readers.items()):
            own = split
            if index:
                own = graph.node.add()
                own.CopyFrom(split)
                names = {name: claim(f"{name}_twin", taken) for name in split.output}
                own.name, own.output[:] = "", list(names.values())
                for node in nodes:
                    node.input[:] = [names.get(name, name) for name in node.input]
            record_place(own, module, None)
