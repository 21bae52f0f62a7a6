"""Which parameter each use of an initializer stands for, in a file from PyTorch's dynamo exporter.

That exporter merges all small tensors that are equal, whether parameters, buffers or literals. Each node
still quotes the call that it came from, with the names of its arguments.
"""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from onnx import GraphProto, NodeProto, numpy_helper

from gradcheck.graph import is_float
from gradcheck.oracle import operators_that
from gradcheck.protos import all_nodes
from gradcheck.training.copies import is_uniform
from gradcheck.training.origins import ExportedCall, call_of, folded_from, module_of, signature_of

TRANSPOSITIONS = frozenset(("t", "numpy_t", "m_t", "transpose", "permute", "swapaxes", "movedim", "flip"))
PARTS = frozenset(("slice", "select", "narrow", "getitem", "split", "split_with_sizes", "chunk", "unbind"))
REPEATS = frozenset(("expand", "expand_as", "broadcast_to", "repeat", "tile", "repeat_interleave"))
MOVES = TRANSPOSITIONS | PARTS | {
    *("view", "_unsafe_view", "view_as", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"),
    *("clone", "contiguous", "alias", "to", "_to_copy", "type_as", "dropout", "lift_fresh_copy"),
}  # fmt: skip
"""The calls that only rearrange a tensor, by the stem of their results' names."""

# What the inputs W, R and B of a recurrent operator are made of.
_RECURRENT = {1: "weight_ih", 2: "weight_hh", 3: "bias_[ih]h"}
# The names that stand for no call of the model's own: a step inside a translation, or a literal.
_INTERNAL = frozenset(("val", "scalar_tensor_default", "convert_element_type_default"))


@dataclass(frozen=True)
class Origin:
    """What a tensor was made of. A constant has no parameters."""

    parameters: tuple[str, ...] = ()
    calls: frozenset[str] = frozenset()
    """The stems of the names of the calls that were folded into it."""
    has_buffer: bool = False


@dataclass
class Use:
    node: NodeProto
    index: int
    name: str
    origin: Origin | None = None


def stem(name: str) -> str:
    """A call's result is named after its operator, with a number to tell it from others."""
    return re.sub(r"_\d+$", "", name)


class Uses:
    """Every use of a float initializer, each with its origin."""

    def __init__(self, graph: GraphProto) -> None:
        self.signature = signature_of(graph)
        self._parameters = dict.fromkeys(self.signature.parameters)
        self._buffers = set(self.signature.stored.values()) - self._parameters.keys()
        self._folded = folded_from(graph)
        self._tensors = {tensor.name: tensor for tensor in graph.initializer if is_float(tensor.data_type)}
        self.all: list[Use] = []
        self.calls: dict[ExportedCall | None, list[NodeProto]] = defaultdict(list)
        by_call: dict[ExportedCall | None, list[Use]] = defaultdict(list)
        for node in all_nodes(graph):
            self.calls[call := call_of(node)].append(node)
            uses = [Use(node, index, name) for index, name in enumerate(node.input) if name in self._tensors]
            self.all += uses
            by_call[call] += uses
        self.surviving = {call.name for call in self.calls if call} | {value.name for value in graph.input}
        for call, uses in by_call.items():
            if call:
                self._match(call, uses)
        self._place_the_rest()

    def own_origin(self, name: str) -> Origin:
        """That of the first tensor with these values, which gave the initializer its name."""
        if name in self._parameters:
            return Origin((name,))
        sources = [name, *self._folded.get(name, ())]
        others = (
            source for source in sources if source not in self._parameters and source not in self._buffers
        )
        calls = {stem(source) for source in others if "." not in source}  # Only our own copies have a dot.
        parameters = tuple(source for source in sources if source in self._parameters)
        if calls - MOVES - _INTERNAL == {"zeros", "linear"}:  # A recurrent cell's first state gives its bias.
            parameters = tuple(path for path in parameters if leaf(path).startswith("bias"))
            calls = (calls & {"slice", "split", "chunk"}) | {"expand"}
        is_filled = stem(name).endswith("_like") or stem(name).startswith("new_")
        if not parameters or is_filled:
            return Origin(has_buffer=not self._buffers.isdisjoint(sources))
        return Origin(parameters, frozenset(calls - _INTERNAL), not self._buffers.isdisjoint(sources))

    def _match(self, call: ExportedCall, uses: list[Use]) -> None:
        """Pair the uses in a call's nodes with its arguments."""
        stored = [self.signature.stored[name] for name in call.arguments if name in self.signature.stored]
        for use in uses:
            if not {use.name, *self._folded.get(use.name, ())}.isdisjoint(self._vanished(call, use)):
                use.origin = self.own_origin(use.name)
        if recurrent := [node for node in self.calls[call] if node.op_type in operators_that("recur")]:
            for use in (use for use in uses if use.node in recurrent and use.index in _RECURRENT):
                pattern = rf"{_RECURRENT[use.index]}(_l{recurrent.index(use.node)}(_reverse)?)?$"
                if paths := tuple(sorted(path for path in stored if re.search(pattern, path))):
                    use.origin = Origin(paths)
            stored = [path for path in stored if not re.search("|".join(_RECURRENT.values()), path)]
        open_uses = [
            use for use in uses if use.origin is None and use.node.op_type not in ("Shape", "CastLike")
        ]
        if "batch_norm" in call.operator and self.calls[call][0].op_type.startswith(("Conv", "Gemm")):
            # The normalisation was folded into the layer before it, whose tensors now stand for both.
            for use in (use for use in open_uses if use.index):
                own = [path for path in stored if path in self._parameters][use.index - 1 : use.index]
                layer = () if own and self._is_uniform(use.name) else self.own_origin(use.name).parameters
                use.origin = Origin((*layer, *own) or (f"{call.name}.{use.index}",))
            return
        for use, path in self._pairs(open_uses, stored):
            use.origin = Origin((path,)) if path in self._parameters else Origin()

    def _pairs(self, uses: list[Use], paths: list[str]) -> list[tuple[Use, str]]:
        """By position, unless that would part a tensor from the argument that it is named after."""
        named = [
            (use, path)
            for use in uses
            for path in paths
            if path in (use.name, *self._folded.get(use.name, ()))
        ]
        pairs = self._by_position(uses, paths)
        if {(use.name, path) for use, path in named} <= {(use.name, path) for use, path in pairs}:
            return pairs
        other_uses = [use for use in uses if all(use is not known for known, _ in named)]
        other_paths = [path for path in paths if all(path != known for _, known in named)]
        return named + self._by_position(other_uses, other_paths)

    def _by_position(self, uses: list[Use], paths: list[str]) -> list[tuple[Use, str]]:
        """A translation's own constants are scalars, or come first, or stand in for an absent bias."""
        if len(arrays := [use for use in uses if self._tensors[use.name].dims]) >= len(paths):
            uses = arrays
        if len(uses) > len(paths) > 0 and not paths[-1].endswith("weight"):
            uses = uses[-len(paths) :]
        return list(zip(uses, paths, strict=False))

    def _place_the_rest(self) -> None:
        """A use that no argument explains is a literal, or was folded and then merged with another."""
        unused, given = self.unused(), dict[tuple[str, ...], str | None]()
        readers: dict[str, list[Use]] = defaultdict(list)
        for use in self.all:
            readers[use.name].append(use)
        for use in (use for use in self.all if not use.origin):
            own, call, others = self.own_origin(use.name), call_of(use.node), readers[use.name]
            # The initializer is named after one of its uses.
            is_owner = len(others) == 1 or (others[0] is use and all(other.origin != own for other in others))
            folded = self._folded_arguments(call, use, own) if call and not is_owner else ()
            is_foreign = not call and not any(
                path.startswith(f"{module_of(use.node)}.") for path in own.parameters
            )
            key = (use.name, *(folded or [module_of(use.node)]))
            if (folded or (is_foreign and module_of(use.node))) and key not in given:
                given[key] = self._nearest(use, own, unused, given.values())
            if (folded or is_foreign) and (path := given.get(key)):
                use.origin = replace(own, parameters=(path,), calls=own.calls.union(map(stem, folded)))
            elif is_owner or folded or not call or not self._is_uniform(use.name):
                use.origin = own
            else:
                use.origin = Origin()

    def _folded_arguments(self, call: ExportedCall, use: Use, own: Origin) -> tuple[str, ...]:
        """Those that a use may stand for. A view of a computed value may vanish too, beside a literal."""
        is_scalar = math.prod(self._tensors[use.name].dims) == 1
        if (is_scalar and not own.calls) or (len(self.calls[call]) > 1 and not own.parameters):
            return ()
        stems = MOVES - {"dropout"} | REPEATS | own.calls
        return tuple(name for name in self._vanished(call, use) if stem(name) in stems)

    def _nearest(
        self, use: Use, own: Origin, unused: Sequence[str], given: Collection[str | None]
    ) -> str | None:
        """The unused parameter that a merged use most likely stands for: one of the node's own module."""
        scope, leaves = f"{module_of(use.node)}.".lstrip("."), {leaf(path) for path in own.parameters}
        # Only a copied layer has the random values of another, and it has the same names.
        any_name = self._is_uniform(use.name) and not own.has_buffer
        near = [
            path
            for path in unused
            if (any_name or leaf(path) in leaves)
            and (path.startswith(scope) or scope.startswith(path.removesuffix(leaf(path))))
        ]
        shared = {path: min(scope.count("."), path.count(".")) for path in near}
        return min(
            near, key=lambda path: (-shared[path], path in given, leaf(path) not in leaves), default=None
        )

    def unused(self) -> list[str]:
        """The parameters that no use stands for, without the second names of tied ones."""
        seen = {path for use in self.all if use.origin for path in use.origin.parameters}
        seen |= {path for use in self.all for path in self.own_origin(use.name).parameters}
        seen |= {path for sources in self._folded.values() for path in sources}
        for call, nodes in self.calls.items():
            for path in filter(None, map(self.signature.stored.get, call.arguments if call else ())):
                seen |= {path, f"{module_of(nodes[0])}.{leaf(path)}"}
        return [path for path in self._parameters if path not in seen]

    def gone(self) -> set[str]:
        """The calls that were removed without being folded."""
        names = {name for call in self.calls if call for name in self._vanished(call)}
        folded = {name for result, sources in self._folded.items() for name in (result, *sources)}
        return names.union(self.signature.outputs) - folded - self.surviving

    def _vanished(self, call: ExportedCall, use: Use | None = None) -> list[str]:
        """The arguments that no node computes: they were folded, or changed nothing."""
        names = call.arguments
        if use and use.node.op_type == "Concat" and len(use.node.input) == len(names):
            names = (names[use.index],)
        return [name for name in names if name not in self.surviving and name not in self.signature.stored]

    def _is_uniform(self, name: str) -> bool:
        return is_uniform(numpy_helper.to_array(self._tensors[name]))


def leaf(path: str) -> str:
    return path.rpartition(".")[2]
