"""The float types in which a model computes."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from onnx import helper

from gradcheck.graph import all_graphs, find_schema, is_float, opsets_of, value_types

# Attributes that give the type of a result, or the type in which a node computes.
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "stash_type", "softmax_precision")


def dtype_of(type_: onnx.TypeProto) -> np.dtype[Any] | None:
    """The element type of a tensor, or of the tensors in a sequence or an optional."""
    while (kind := type_.WhichOneof("value")) in ("sequence_type", "optional_type"):
        type_ = getattr(type_, kind).elem_type
    code = type_.tensor_type.elem_type
    return np.dtype(helper.tensor_dtype_to_np_dtype(code)) if code else None


class Types:
    """The dtypes of a model's values. Inference runs only if a value does not declare its own."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._model = model
        self._declared = {
            info.name: dtype_of(info.type) for info in (*model.graph.output, *model.graph.input)
        } | {t.name: np.dtype(helper.tensor_dtype_to_np_dtype(t.data_type)) for t in model.graph.initializer}

    @cached_property
    def _inferred(self) -> Mapping[str, onnx.TypeProto]:
        return value_types(self._model)

    def __getitem__(self, name: str) -> np.dtype[Any] | None:
        if (dtype := self._declared.get(name)) is not None:
            return dtype
        return dtype_of(self._inferred[name]) if name in self._inferred else None

    def interior(self) -> Iterator[np.dtype[Any]]:
        """The float types that nodes convert to, or are told to compute in."""
        opsets = opsets_of(self._model)
        for node in self._nodes():
            schema = find_schema(node.op_type, opsets.get(node.domain, 1), node.domain)
            stash = schema.attributes.get("stash_type") if schema else None
            codes = {"stash_type": stash.default_value.i} if stash else {}
            codes |= {it.name: it.i for it in node.attribute if it.name in _TYPE_ATTRIBUTES}
            for code in filter(is_float, codes.values()):
                yield np.dtype(helper.tensor_dtype_to_np_dtype(code))
            if node.op_type in ("Cast", "CastLike") and (dtype := self._computed(node)) is not None:
                yield dtype

    def _computed(self, cast: onnx.NodeProto) -> np.dtype[Any] | None:
        """The type of a cast's target or source, whichever rounds: an input or a constant is exact."""
        if cast.op_type == "CastLike" and (dtype := self[cast.output[0]]) is not None and dtype.itemsize < 8:
            return dtype
        return self[cast.input[0]] if cast.input[0] in self._arithmetic else None

    @cached_property
    def _arithmetic(self) -> set[str]:
        return {y for node in self._model.graph.node if node.op_type != "Constant" for y in node.output}

    def _nodes(self) -> Iterable[onnx.NodeProto]:
        graphs = [self._model.graph, *(onnx.GraphProto(node=f.node) for f in self._model.functions)]
        return (node for root in graphs for graph in all_graphs(root) for node in graph.node)
