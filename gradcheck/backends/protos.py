"""Questions about a model, and small edits to a copy, with nothing but onnx."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import onnx
from onnx import helper, numpy_helper

from gradcheck.backends.values import Value

# Protobuf cannot serialise 2 GiB. At 8 bytes each, this many elements are half of that.
HUGE_ELEMENTS = 2**27
# Smaller initializers may be shapes or axes, which shape inference has to find inside the model.
_WEIGHT_ELEMENTS = 1024


def input_names(model: onnx.ModelProto) -> list[str]:
    """The inputs without initializers, in the order in which ONNX's backend API takes them."""
    graph = model.graph
    given = {t.name for t in graph.initializer} | {t.values.name for t in graph.sparse_initializer}
    return [value.name for value in graph.input if value.name not in given]


def output_names(model: onnx.ModelProto) -> list[str]:
    return [value.name for value in model.graph.output]


def copy_of(model: onnx.ModelProto) -> onnx.ModelProto:
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    return copy


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    """Every node, those inside subgraphs included."""
    for node in graph.node:
        yield node
        for body in subgraphs(node):
            yield from all_nodes(body)


def namer(graph: onnx.GraphProto) -> Callable[[str], str]:
    """Gives names that nothing in the graph has yet."""
    taken = {value.name for value in graph.input} | {tensor.name for tensor in graph.initializer}
    for node in all_nodes(graph):
        taken.update(node.input, node.output, [node.name])

    def fresh(name: str) -> str:
        while name in taken:
            name += "_"
        taken.add(name)
        return name

    return fresh


def weight_count(model: onnx.ModelProto) -> int:
    return sum(math.prod(tensor.dims) for tensor in model.graph.initializer)


def weight_bytes(model: onnx.ModelProto) -> int:
    """From the shapes alone: asking protobuf for a tensor's size copies its data."""
    types = onnx.TensorProto
    sizes = {types.DOUBLE: 8, types.INT64: 8, types.FLOAT16: 2, types.BFLOAT16: 2}
    return sum(math.prod(t.dims) * sizes.get(t.data_type, 4) for t in model.graph.initializer)


def with_initializers(model: onnx.ModelProto, values: Mapping[str, Value]) -> onnx.ModelProto:
    """A copy in which the named initializers have other values."""
    model = copy_of(model)
    for tensor in model.graph.initializer:
        if tensor.name in values:
            tensor.CopyFrom(numpy_helper.from_array(values[tensor.name], tensor.name))
    return model


def as_inputs(model: onnx.ModelProto, names: Collection[str]) -> tuple[onnx.ModelProto, dict[str, Value]]:
    """A copy in which the named initializers are required inputs, and the values that they had."""
    model = copy_of(model)
    graph = model.graph
    declared = {value.name for value in graph.input}
    values = {}
    for tensor in graph.initializer:
        if tensor.name in names:
            values[tensor.name] = numpy_helper.to_array(tensor).copy()
            if tensor.name not in declared:
                graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name in values:
            del graph.initializer[index]
    return model, values


def without_weights(model: onnx.ModelProto) -> tuple[onnx.ModelProto, dict[int, onnx.TensorProto]]:
    """A copy whose large initializers have no data, and the originals by their position."""
    light = onnx.ModelProto()
    _copy_fields(model, light, but="graph")
    _copy_fields(model.graph, light.graph, but="initializer")
    weights = {}
    for index, tensor in enumerate(model.graph.initializer):
        if tensor.HasField("raw_data") and math.prod(tensor.dims) > _WEIGHT_ELEMENTS:
            light.graph.initializer.add(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims)
            weights[index] = tensor
        else:
            light.graph.initializer.append(tensor)
    return light, weights


def _copy_fields(source: Any, target: Any, *, but: str) -> None:
    target.MergeFrom(type(source)(**{f.name: value for f, value in source.ListFields() if f.name != but}))
