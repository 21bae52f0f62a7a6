"""Counting the work of a draw, and stopping one whose generated sizes or values make it too large.

What a model computes whatever is drawn is its own cost, which only the oracle's limits bound.
"""

import weakref
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import onnx

from gradcheck.oracle import (
    ELEMENT_LIMIT,
    KERNELS,
    MAX_ELEMENTS,
    Array,
    Frame,
    Observer,
    RuntimeValue,
    Step,
    TooMuchError,
    tensors_of,
)
from gradcheck.protos import all_nodes, canonical_domain, subgraphs

# Work is counted in elements. Calling a kernel takes about as long as its work on this many.
_NODE_WORK = 2**13
# What a draw may add to the model's own cost: seconds of work, and twice a ResNet-152's on two images.
MOST_ADDED = 2**28
# The largest tensor that it may add (256 MiB of float64). Two of these may be held at a time.
_MOST_TENSOR = 2**25
# Both limits grow in proportion once the model's own tensors are larger than this.
_LARGE = _MOST_TENSOR // 8


class Dependence:
    """Which nodes have a cost that depends on which inputs. Each node needs a name of its own."""

    def __init__(self, graph: onnx.GraphProto) -> None:
        # From the "value" or the "size" of a tensor, or the "cost" of a node, to what that decides.
        self._decides: dict[tuple[str, str], list[tuple[str, str]]] = defaultdict(list)
        for node in all_nodes(graph):
            self._add(node)

    def nodes(self, aspect: str, inputs: Iterable[str]) -> set[str]:
        """Those whose cost depends on the "value" or on the "size" of these inputs."""
        reached = {(aspect, name) for name in inputs}
        pending = list(reached)
        while pending:
            found = set(self._decides.get(pending.pop(), ())) - reached
            reached |= found
            pending += found
        return {name for kind, name in reached if kind == "cost"}

    def _add(self, node: onnx.NodeProto) -> None:
        decides, cost, outputs = self._decides, ("cost", node.name), list(filter(None, node.output))
        kernel = KERNELS.get((canonical_domain(node.domain), node.op_type))
        decides[cost] += [(aspect, name) for name in outputs for aspect in ("size", "value")]
        for position, name in enumerate(node.input):
            decides["size", name].append(cost)
            if kernel and position in kernel.sizing:
                decides["value", name].append(cost)
            if node.op_type not in ("Shape", "Size"):
                decides["value", name] += [("value", output) for output in outputs]
        for body in subgraphs(node):
            inputs, results = [info.name for info in body.input], [info.name for info in body.output]
            decides[cost] += [("cost", inner.name) for inner in body.node if inner.name]
            pairs = [*zip(inputs[::-1], node.input[::-1], strict=False)]
            if node.op_type == "Loop":  # The body takes the trip's number too, and gives a condition first.
                if any(node.input[1:2]) and results:
                    decides["value", results[0]].append(cost)
                pairs += zip(inputs[1:], results, strict=False)
            else:
                pairs += zip(inputs, results, strict=False)
            pairs += zip(node.output[::-1], results[::-1], strict=False)
            for target, source in pairs:
                if source and target:
                    for aspect in ("size", "value"):
                        decides[aspect, source].append((aspect, target))


def _call_work(frame: Frame, step: Step) -> int:
    return _NODE_WORK + sum(x.size for x in tensors_of(step.arguments(frame)))


@dataclass(eq=False)
class Meter(Observer):
    """Watches `runs` evaluations of one draw. It sets `ELEMENT_LIMIT`, which the caller restores."""

    nodes: Collection[str]  # the names of those to count
    by_values: Collection[str]  # those whose cost depends on generated values
    by_sizes: Collection[str]  # those whose cost depends on guessed sizes
    most_by_values: int
    fed: int  # the elements of the largest input
    runs: int = 1
    work: int = 0  # in all
    added: int = 0  # by the nodes of either kind
    added_by_values: int = 0

    def __post_init__(self) -> None:
        self._scale, self._held = max(1, self.fed // _LARGE), 0
        self._alive: set[int] = set()

    def before(self, frame: Frame, step: Step) -> None:
        if step.proto.name in self.nodes:
            self.work += _call_work(frame, step)
            ELEMENT_LIMIT.set(_MOST_TENSOR * self._scale if self._is_added(step) else MAX_ELEMENTS)

    def see(self, frame: Frame, step: Step, results: Sequence[RuntimeValue]) -> Sequence[RuntimeValue]:
        tensors = tensors_of(results)
        if not self._is_added(step):
            if step.proto.name in self.nodes:
                self._scale = max([self._scale, *(y.size // _LARGE for y in tensors)])
            return results
        # Outside loops, a draw changes neither how many kernels are called nor how often weights are read.
        work = sum(y.size for y in tensors) + (_call_work(frame, step) if frame.trips else 0)
        self.added += work
        self.added_by_values += work if step.proto.name in self.by_values else 0
        for y in tensors:
            self._hold(y)
        if self._held > 2 * _MOST_TENSOR * self._scale:
            raise TooMuchError("it needs too much memory for generated inputs")
        times = self.runs * self._scale
        if self.added > MOST_ADDED * times or self.added_by_values > self.most_by_values * times:
            raise TooMuchError("it takes too much work for generated inputs")
        return results

    def _is_added(self, step: Step) -> bool:
        return step.proto.name in self.by_values or step.proto.name in self.by_sizes

    def _hold(self, y: Array) -> None:
        if id(y) not in self._alive:
            self._alive.add(id(y))
            self._held += y.size
            weakref.finalize(y, self._release, id(y), y.size)

    def _release(self, identity: int, size: int) -> None:
        self._alive.remove(identity)
        self._held -= size
