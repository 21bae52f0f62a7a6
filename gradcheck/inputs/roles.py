"""Values to try for an input that holds sizes, axes or indices, and values that the standard forbids."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import ArrayLike

from gradcheck.numeric import Array
from gradcheck.oracle import operators_that
from gradcheck.protos import find_schema, opsets_of, required_inputs, subgraphs

# Sizes and counts that nothing fixes are in this range: cheap, but an order or a sum can be wrong.
_FEW = (2, 5)
# Exporters compute sizes and indices with these. The first input keeps its role in their output, as do all
# the inputs of a Concat.
_CARRIERS = operators_that("reshape") | {"Cast", "Expand", "Gather", "Slice"}


class Site(NamedTuple):
    """An input of a node that is about to run."""

    op_type: str
    x: Any  # the node's first input
    value: Any  # what this input holds now
    named: dict[str, Any]  # the node's attributes and inputs
    target: list[int]  # a shape that its output may be meant to have, with 0 for an open size
    rng: np.random.Generator

    def along(self, shape: ArrayLike) -> Array:
        """The sizes at the axes that the node works on, or else the last ones, with 0 for those missing."""
        if (axes := self.named.get("axes", self.named.get("axis"))) is not None:
            return np.take(shape, axes) if np.size(shape) == self.x.ndim else np.array(0)
        return np.pad(np.array(shape, int), (self.value.size, 0))[-self.value.size :]

    @property
    def lengths(self) -> Array:
        return self.along(self.x.shape)

    def aim(self, default: ArrayLike) -> Array:
        return np.where(self.along(self.target), self.along(self.target), default)

    def between(self, low: Any, high: Any) -> Array:
        return self.rng.integers(low, high, self.value.shape)


def _coordinates(s: Site) -> Array:
    sizes = s.x.shape[s.named.get("batch_dims", 0) :][: s.value.shape[-1]]
    count, places = math.prod(s.value.shape[:-1]), math.prod(sizes)
    return np.stack(np.unravel_index(s.rng.choice(places, count, replace=count > places), sizes), -1)


def _enlarged(s: Site) -> Array:
    """A multiple of the length, but for the batch and the channels, which few backends will resize."""
    return s.aim(
        s.lengths * np.where((s.along(np.arange(s.x.ndim)) < 2) & (s.x.ndim > 2), 1, s.between(*_FEW))
    )


def _scales(s: Site) -> Array:
    """Rounded up, because the length is rounded down."""
    scales = ((sizes := _enlarged(s)) / s.lengths).astype(np.float32)
    return np.where(scales * s.lengths < sizes, np.nextafter(scales, np.inf), scales)


def _pads(s: Site) -> Array:
    """Shorter than the axis by default, as a reflection needs."""
    s = s._replace(value=s.value[::2])
    total = s.aim(s.lengths + s.between(0, s.lengths.clip(1, _FEW[1]))) - s.lengths
    return np.r_[total // 2, total - total // 2]


def _steps(s: Site) -> int:
    return s.x.shape[s.named.get("time_axis", s.named.get("layout", 0))]


def _scattered(s: Site) -> Array:
    """Indices that repeat along the axis only if they must."""
    *others, count = s.value.swapaxes(s.named["axis"], -1).shape
    order = s.rng.random((*others, max(count, int(s.lengths)))).argsort()
    return (order[..., :count] % s.lengths).swapaxes(s.named["axis"], -1)


# By the names in ONNX's schemas, with the operator in front where the name alone says too little.
_ROLES: dict[str, Callable[[Site], ArrayLike]] = {
    "axes axis": lambda s: s.rng.permutation(s.x.ndim + s.value.size * (s.op_type == "Unsqueeze")),
    "steps Loop.cond": lambda s: 1,
    "ends": lambda s: max(s.x.shape),
    "pads": _pads,
    "split": lambda s: np.diff(s.lengths * np.arange(s.value.size + 1) // s.value.size),
    "Reshape.shape": lambda s: s.aim(np.where(np.arange(s.value.size) == s.aim(0).argmin(), -1, 1)),
    "Expand.shape": lambda s: s.aim(np.where(s.lengths > 1, s.lengths, s.between(*_FEW))),
    "sizes CenterCropPad.shape": _enlarged,
    "scales": _scales,
    "size dft_length image_shape output_shape ConstantOfShape.input": lambda s: s.aim(s.between(*_FEW)),
    "repeats Loop.M depth block_shape frame_length frame_step": lambda s: s.between(*_FEW),
    "TopK.K": lambda s: s.between(1, s.lengths + 1),
    "Gather.indices GatherElements.indices": lambda s: s.between(0, s.lengths),
    "Scatter.indices ScatterElements.indices": _scattered,
    "GatherND.indices ScatterND.indices": _coordinates,
    "MaxUnpool.I": lambda s: s.rng.permutation(s.value.size),
    "labels target": lambda s: s.between(0, s.x.shape[1]),
    "position batch_indices": lambda s: s.between(0, len(s.x)),
    "sequence_lens": lambda s: s.between(1, _steps(s) + 1),
    "ratio iou_threshold": lambda s: s.rng.random() / 2,
    "MaxRoiPool.rois": lambda s: np.sort(s.between(0, min(s.x.shape[2:]))) * [0, 1, 1, 1, 1],
}
ROLES = {name: propose for names, propose in _ROLES.items() for name in names.split()}


class Reader(NamedTuple):
    node: onnx.NodeProto
    formals: list[str]  # the schema's name for each input
    roles: list[tuple[str, int, str]]  # a role, its position, and an input of the model that ends up there


def readers_of(model: onnx.ModelProto) -> list[Reader]:
    """The nodes that read something, those in subgraphs included."""
    readers, opsets = [], opsets_of(model)
    carried = defaultdict(list, {name: [name] for name in required_inputs(model)})

    def visit(graph: onnx.GraphProto) -> None:
        for node in (node for node in graph.node if any(node.input) and node.output):
            inputs, schema = node.input, find_schema(node.op_type, opsets.get(node.domain, 1), node.domain)
            formals = [formal.name for formal in schema.inputs] if schema else []
            roles = [
                (role, position, source)
                for position, formal in enumerate(formals[: len(inputs)])
                for role in ROLES.keys() & {formal, f"{node.op_type}.{formal}"}
                for source in carried[inputs[position]]
            ]
            readers.append(Reader(node, formals, roles))
            passed = inputs if node.op_type == "Concat" else inputs[:1] if node.op_type in _CARRIERS else []
            carried[node.output[0]] = sorted({source for name in passed for source in carried[name]})
            for body in subgraphs(node):
                carried.update({info.name: carried[x] for info, x in zip(body.input, inputs, strict=False)})
                visit(body)

    visit(model.graph)
    return readers


def forbidden(formal: str, s: Site) -> str | None:
    """What the standard rules out about an integer input, though the oracle may compute it."""
    if formal == "B" and s.op_type in ("Div", "Mod"):
        return None if s.value.all() else "it divides an integer by zero"
    if formal == "sequence_lens":
        return None if (s.value <= _steps(s)).all() else "a length exceeds the sequence"
    if formal == "axes" and s.op_type != "Unsqueeze":
        return None if np.diff(np.sort(s.value % s.x.ndim)).all() else "its axes repeat"
    return None
