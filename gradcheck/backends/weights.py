"""The initializers of a model: how large they are, and copies of the model with others or none."""

import math
from collections.abc import Collection, Mapping

import onnx
from onnx import numpy_helper

from gradcheck.backends.values import RuntimeValue
from gradcheck.protos import SMALL_TENSOR, copy_except, copy_of, free_initializers

PROTOBUF_BYTES = 2**31
"""Protobuf cannot serialise this much."""
# At 8 bytes each, this many elements are half of that.
HUGE_ELEMENTS = 2**27


def weight_count(model: onnx.ModelProto) -> int:
    return sum(math.prod(tensor.dims) for tensor in model.graph.initializer)


def weight_bytes(model: onnx.ModelProto) -> int:
    """From the shapes alone: asking protobuf for a tensor's size copies its data."""
    types = onnx.TensorProto
    sizes = {types.DOUBLE: 8, types.INT64: 8, types.FLOAT16: 2, types.BFLOAT16: 2}
    return sum(math.prod(t.dims) * sizes.get(t.data_type, 4) for t in model.graph.initializer)


def with_initializers(model: onnx.ModelProto, values: Mapping[str, RuntimeValue]) -> onnx.ModelProto:
    """A copy in which the named initializers have other values."""
    model = copy_of(model)
    for tensor in model.graph.initializer:
        if tensor.name in values:
            tensor.CopyFrom(numpy_helper.from_array(values[tensor.name], tensor.name))
    return model


def as_inputs(
    model: onnx.ModelProto, names: Collection[str]
) -> tuple[onnx.ModelProto, dict[str, RuntimeValue]]:
    """A copy in which the named initializers are required inputs, and the values that they had."""
    model = copy_of(model)
    values = {t.name: numpy_helper.to_array(t).copy() for t in model.graph.initializer if t.name in names}
    free_initializers(model.graph, values)
    return model, values


def split_weights(model: onnx.ModelProto) -> tuple[onnx.ModelProto, dict[int, onnx.TensorProto]]:
    """A copy whose large initializers have no data, and the originals by their position."""
    light = copy_except(model, "graph")
    light.graph.CopyFrom(copy_except(model.graph, "initializer"))
    weights = {}
    for index, tensor in enumerate(model.graph.initializer):
        if tensor.HasField("raw_data") and math.prod(tensor.dims) > SMALL_TENSOR:
            light.graph.initializer.add(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims)
            weights[index] = tensor
        else:
            light.graph.initializer.append(tensor)
    return light, weights
