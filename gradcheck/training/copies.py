"""Turning an initializer that an exporter folded back into a computation from its parameter."""

from collections.abc import Iterator, Sequence
from itertools import permutations
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, NodeProto, helper, numpy_helper

from gradcheck.graph import all_names
from gradcheck.protos import claim, discard

Array = NDArray[Any]
NodeSpec = tuple[str, Sequence[Array], dict[str, Any]]
"""An operator, its inputs after the first, and its attributes."""

# The axes of a tensor of higher rank have too many orders to try.
_MOST_AXES = 5


def is_uniform(x: Array) -> bool:
    """Such values are no evidence: any two new normalisation layers have the same."""
    return not x.size or bool((x == x.flat[0]).all())


def edge(x: Array, axis: int) -> Array:
    """The elements whose index is 0 on all other axes."""
    return np.moveaxis(x, axis, -1)[(0,) * (x.ndim - 1)]


def steps_between(base: Array, copy: Array) -> list[NodeSpec] | None:
    """How `copy` is a rearrangement of `base` or of a run of its slices, if it is one."""
    if base.dtype != copy.dtype or not 0 < copy.size <= base.size or base.ndim > _MOST_AXES:
        return None
    for part, steps in _parts(base, copy):
        # Where the values allow several orders, one that gives the shape is likelier than a reshape.
        orders = sorted(
            permutations(range(part.ndim)), key=lambda order: part.transpose(order).shape != copy.shape
        )
        for order in orders:
            moved = part.transpose(order)
            if moved.flat[min(1, copy.size - 1)] == copy.flat[min(1, copy.size - 1)] and np.array_equal(
                moved.reshape(copy.shape), copy
            ):
                if order != tuple(range(part.ndim)):
                    steps.append(("Transpose", [], {"perm": order}))
                if moved.shape != copy.shape:
                    steps.append(("Reshape", [np.array(copy.shape, np.int64)], {}))
                return steps
    return None


def _parts(base: Array, copy: Array) -> Iterator[tuple[Array, list[NodeSpec]]]:
    """The runs of slices that have the size and the first element of `copy`."""
    if base.size == copy.size:
        yield base, []
        return
    for axis, size in enumerate(base.shape):
        length, rest = divmod(copy.size, base.size // size)
        firsts = edge(base, axis)[: size - length + 1]
        if rest:
            continue
        for start in np.flatnonzero(firsts == copy.flat[0]):
            rows = np.arange(start, start + length, dtype=np.int64)
            yield base.take(rows, axis), [("Gather", [rows], {"axis": axis})]


def without_repeats(x: Array) -> tuple[Array, list[NodeSpec]] | None:
    """The distinct rows of a tensor that was looked up or tiled, and how it is made of them."""
    choices = []
    for axis in (axis for axis, size in enumerate(x.shape) if size > 1):
        moved = np.moveaxis(x, axis, -1)
        rows, places = np.unique(moved.reshape(-1, x.shape[axis]), axis=0, return_inverse=True)
        order = np.argsort([*(other for other in range(x.ndim) if other != axis), axis]).tolist()
        lookup: NodeSpec = ("Gather", [places.reshape(moved.shape[:-1]).astype(np.int64)], {})
        choices.append((rows, [lookup, ("Transpose", [], {"perm": order})]))
    values, places = np.unique(x, return_inverse=True)
    # A few equal values among thousands are chance.
    if values.size < 0.9 * min((rows.size for rows, _ in choices), default=0):
        return values, [("Gather", [places.reshape(x.shape).astype(np.int64)], {})]
    best = min(choices, key=lambda choice: choice[0].size, default=None)
    return best if best and best[0].size < x.size else None


class Initializers:
    """Edits the initializers of a graph in place. New nodes mean the same at every opset from 8 on."""

    def __init__(self, graph: GraphProto) -> None:
        self._graph, self._taken = graph, all_names(graph)
        self._tensors = {tensor.name: tensor for tensor in graph.initializer}

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def __getitem__(self, name: str) -> Array:
        return numpy_helper.to_array(self._tensors[name])

    def add(self, wish: str, value: Array) -> str:
        """Returns the name that the new initializer got."""
        name = claim(wish, self._taken)
        self._graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
        self._tensors[name] = self._graph.initializer[-1]
        return name

    def compute(self, name: str, base: str, steps: Sequence[NodeSpec]) -> None:
        """Replace an initializer with nodes that compute it from another. They go first, unsorted."""
        for field in (self._graph.initializer, self._graph.input):
            discard(field, lambda entry: entry.name == name)
        del self._tensors[name]
        nodes: list[NodeProto] = []
        # An Identity would pass for TorchScript's mark of two parameters that are merely equal.
        for op_type, operands, attributes in steps or [("Cast", [], {"to": self._tensors[base].data_type})]:
            settings = [claim(f"{name}_operand", self._taken) for _ in operands]
            for setting, value in zip(settings, operands, strict=True):
                nodes.append(
                    helper.make_node("Constant", [], [setting], value=numpy_helper.from_array(value))
                )
            inputs, base = [base, *settings], claim(f"{name}_{op_type.lower()}", self._taken)
            nodes.append(helper.make_node(op_type, inputs, [base], **attributes))
        nodes[-1].output[0] = name
        for node in reversed(nodes):
            self._graph.node.insert(0, node)
