"""Which equal tensors are one parameter, in a file that does not declare its parameters."""

import math
import re
from collections import defaultdict
from functools import cached_property

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto

from gradcheck.graph import is_float
from gradcheck.protos import all_nodes
from gradcheck.training.copies import Array, Initializers, NodeSpec, edge, is_uniform, steps_between
from gradcheck.training.origins import INVENTED, Parameters, module_of

_UNFOLDED = "an export with do_constant_folding=False tells"


def undo_copies(model: ModelProto) -> Parameters:
    """Give each parameter one initializer, in place, from which any copies of it are computed.

    TorchScript folds a copy for each use that transposes, reshapes or slices a parameter, and then merges all
    equal tensors. Other exporters fold one for an output layer that shares the table of an embedding.
    """
    if model.producer_name == "pytorch":
        _separate_merged(model.graph)
    return _Copies(model).tie()


def _separate_merged(graph: GraphProto) -> None:
    """TorchScript writes an Identity of the first equal tensor for each of the others.

    A parameter that layers truly share is written once, and read directly by each.
    """
    tensors = {tensor.name: tensor for tensor in graph.initializer if is_float(tensor.data_type)}
    outputs = {value.name for value in graph.output}
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        if node.op_type == "Identity" and node.input[0] in tensors and node.output[0] not in outputs:
            own = graph.initializer.add()
            own.CopyFrom(tensors[node.input[0]])
            own.name = node.output[0]
            del graph.node[index]


class _Copies:
    def __init__(self, model: ModelProto) -> None:
        self._from_torch = model.producer_name == "pytorch"
        self._tensors, self._found = Initializers(model.graph), Parameters()
        self._sizes = {
            tensor.name: math.prod(tensor.dims)
            for tensor in model.graph.initializer
            if is_float(tensor.data_type)
        }
        self._tables = {node.input[0] for node in all_nodes(model.graph) if node.op_type == "Gather"}
        self._reader: dict[str, NodeProto] = {}
        """The first node that reads each value."""
        for node in all_nodes(model.graph):
            for name in node.input:
                self._reader.setdefault(name, node)

    def tie(self) -> Parameters:
        names = [name for name in self._reader if name in self._sizes and self._sizes[name] > 1]
        # A rearrangement of a tensor, or of a run of its slices, starts with an element on one of its edges.
        starts: dict[float, list[str]] = defaultdict(list)
        for name in sorted(names, key=lambda name: (self._may_be_copy(name), -self._sizes[name])):
            x = self._tensors[name]
            if not (self._may_be_copy(name) and self._tie_to_one(name, starts[float(x.flat[0])])):
                for value in {float(value) for axis in range(x.ndim) for value in edge(x, axis)}:
                    starts[value].append(name)
        return self._found

    def _may_be_copy(self, name: str) -> bool:
        return bool(INVENTED.fullmatch(name)) if self._from_torch else name not in self._tables

    def _tie_to_one(self, name: str, bases: list[str]) -> bool:
        for base in sorted(bases, key=lambda base: not self._is_same_module(base, name)):
            if (steps := self._steps(base, name)) is not None:
                self._tensors.compute(name, base, steps)
                self._found.copies[name] = base
                return True
        return False

    def _steps(self, base: str, name: str) -> list[NodeSpec] | None:
        """How one tensor is made of another, if both are the same parameter."""
        x, same_module = self._tensors[name], self._from_torch and self._is_same_module(base, name)
        if is_uniform(x):
            first, later = (self._reader[tensor].name.rpartition("/") for tensor in (base, name))
            is_second_call = same_module and first[0] != later[0] and first[2] == later[2]
            return [] if is_second_call and np.array_equal(self._tensors[base], x) else None
        if (steps := steps_between(self._tensors[base], x)) is None or same_module:
            return steps
        if not self._from_torch:
            return steps if base in self._tables and [step[0] for step in steps] == ["Transpose"] else None
        if base in self._tables or (steps and not self._has_clones):
            return steps
        return steps if self._is_shared(base, name) else None

    def _is_shared(self, base: str, name: str) -> bool:
        """Equal tensors in two modules are a shared parameter, or those of a layer and its `deepcopy`."""
        first, second = self._bias(base), self._bias(name)
        if first is not None and second is not None and not np.array_equal(first, second):
            return True
        if self._has_clones:
            return False
        if len({re.sub(r"\b\d+\b", "", module_of(self._reader[tensor])) for tensor in (base, name)}) == 1:
            self._found.guesses[name] = f"apart from {base!r}, which may be the same parameter; {_UNFOLDED}"
            return False
        self._found.guesses[base] = f"as one with {name!r}, which may be another parameter; {_UNFOLDED}"
        return True

    @cached_property
    def _has_clones(self) -> bool:
        """Whether some layers have the random values of others, as those made by `deepcopy` do."""
        named = (name for name in self._sizes if name.endswith(("weight", "bias")) and name in self._tensors)
        digests = [hash(x.tobytes()) for name in named if not is_uniform(x := self._tensors[name])]
        return len(set(digests)) < len(digests)

    def _bias(self, weight: str) -> Array | None:
        layer = self._reader[weight]
        after = self._reader.get(layer.output[0])
        names = (
            after.input if after and after.op_type == "Add" and module_of(after) == module_of(layer) else ()
        )
        return next((self._tensors[name] for name in names if name in self._tensors), None)

    def _is_same_module(self, base: str, name: str) -> bool:
        """TorchScript appends a number to a module's name in each call after the first."""
        parts = [re.escape(part) + r"(_\d+)?" for part in module_of(self._reader[base]).split(".")]
        return bool(re.fullmatch(r"\.".join(parts), module_of(self._reader[name])))
