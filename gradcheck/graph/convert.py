"""Between ONNX protos and the objects in `values`."""

import math
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterable, MutableMapping
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
from onnx import AttributeProto, GraphProto, NodeProto, TensorProto, TypeProto, helper, numpy_helper

from gradcheck.graph.values import FLOAT32, INT64, DType, Graph, Node, Owner, Type, Value
from gradcheck.protos import (
    FLOATS,
    SMALL_TENSOR,
    canonical_domain,
    find_schema,
    initializer_types,
    plain_attribute,
)

# How onnx's shape inference names the sizes that it invents.
INVENTED = "unk__"

# Entries in each cache of types, attributes or inferences. It is several times what the largest bundled case
# needs, and with tensors of at most SMALL_TENSOR elements it bounds a cache at tens of megabytes.
CACHED = 4096

ValuesByName = MutableMapping[str, Value]


class Frozen(NamedTuple):
    """An array as the key of a cache."""

    data: bytes
    dtype: DType
    shape: tuple[int, ...]

    @property
    def array(self) -> np.ndarray[Any, Any]:
        """The array again, read-only."""
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)


def frozen(value: Any) -> Hashable | None:
    """An attribute or an array as the key of a cache, or None for what is large or rare.

    Floats are left out, because 0.0 equals both -0.0 and 0.
    """
    kind = type(value)
    if kind is np.ndarray:
        plain = value.size <= SMALL_TENSOR and value.dtype.kind not in "OSU"
        return Frozen(value.tobytes(), value.dtype, value.shape) if plain else None
    if kind is list or kind is tuple:
        return tuple(value) if all(type(item) is int for item in value) else None
    if isinstance(value, np.dtype):
        return helper.np_dtype_to_tensor_dtype(value)
    return value if kind in (int, bool, str) else None


def type_from_proto(proto: TypeProto) -> Type:
    """A type as plain data."""
    return _parse_type(proto.SerializeToString())


@lru_cache(CACHED)
def _parse_type(data: bytes) -> Type:
    proto = TypeProto.FromString(data)
    kind = proto.WhichOneof("value")
    if kind == "sequence_type":
        element = type_from_proto(proto.sequence_type.elem_type)
        return forget_names(element).inside("sequence")  # Elements may differ in a size that has one name.
    if kind == "optional_type":
        return type_from_proto(proto.optional_type.elem_type).inside("optional")
    if kind is None:
        return Type()
    if kind not in ("tensor_type", "sparse_tensor_type"):
        return Type(np.dtype(object))
    tensor = getattr(proto, kind)
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type) if tensor.elem_type else None
    if not tensor.HasField("shape"):
        return Type(dtype)
    sizes = (
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in tensor.shape.dim
    )
    return Type(dtype, tuple(None if size == "?" else size for size in sizes))


def forget_names(type_: Type) -> Type:
    """The type with only those sizes that are numbers."""
    if type_.shape is None:
        return type_
    return type_._replace(shape=tuple(size if type(size) is int else None for size in type_.shape))


@lru_cache(CACHED)
def type_to_proto(type_: Type, *, invented: bool = False) -> TypeProto:
    """A type as a proto, which is shared: copy it to change it.

    Names that inference invented are left out unless `invented`.
    """
    if type_.containers:
        wrap = {"sequence": helper.make_sequence_type_proto, "optional": helper.make_optional_type_proto}
        return wrap[type_.containers[0]](type_to_proto(type_.element, invented=invented))
    if type_.dtype is None:
        return TypeProto()
    shape = type_.shape
    if shape is not None and not invented:
        shape = tuple(None if type(size) is str and size.startswith(INVENTED) else size for size in shape)
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(type_.dtype), shape)


def declared_types(graph: GraphProto) -> dict[str, TypeProto]:
    """The types that a graph states for its own values."""
    types = initializer_types(graph)
    for sparse in graph.sparse_initializer:
        types[sparse.values.name] = helper.make_tensor_type_proto(sparse.values.data_type, sparse.dims)
    for value in (*graph.value_info, *graph.output, *graph.input):
        if value.type.WhichOneof("value") and (
            value.name not in types or value.type.tensor_type.HasField("shape")
        ):
            types[value.name] = value.type
    return types


def read_graph(builder: Owner, proto: GraphProto, scope: ValuesByName, *, nested: bool = False) -> Graph:
    """A graph's objects. `scope` resolves outer names, and receives the graph's own."""
    types = {value.name: value.type for value in (*proto.value_info, *proto.output)}
    inputs = [Value(builder, type_from_proto(value.type), value.name) for value in proto.input]
    own = {value.name: declared for value, declared in zip(proto.input, inputs, strict=True)}
    scope.update(own)
    nodes = []
    for tensor in (*proto.initializer, *proto.sparse_initializer):
        sparse = not isinstance(tensor, TensorProto)
        name, elem_type = (
            (tensor.values.name, tensor.values.data_type) if sparse else (tensor.name, tensor.data_type)
        )
        if name not in own:
            scope[name] = Value(
                builder, Type(helper.tensor_dtype_to_np_dtype(elem_type), tuple(tensor.dims)), name
            )
        value = scope[name]
        if not sparse and math.prod(tensor.dims) <= SMALL_TENSOR:
            value.stored = numpy_helper.to_array(tensor)
            value.const = value.stored if nested or value.dtype not in FLOATS else None
        if nested and name not in own:
            value.node = Node("Constant", "", [], {"sparse_value" if sparse else "value": tensor}, [value])
            nodes.append(value.node)
    for source in proto.node:
        inputs_ = [scope[name] if name else None for name in source.input]
        attrs = {
            attribute.name: read_graph(builder, attribute.g, ChainMap({}, scope), nested=True)
            if attribute.type == AttributeProto.GRAPH
            else plain_attribute(attribute)
            for attribute in source.attribute
        }
        node = Node(source.op_type, canonical_domain(source.domain), inputs_, attrs, [], source.name, source)
        for name in source.output:
            output = None
            if name:
                known = type_from_proto(types[name]) if name in types else None
                output = scope[name] = Value(builder, known, name, node)
            node.outputs.append(output)
        builder.note_constants(node)
        nodes.append(node)
    return Graph(inputs, nodes, [scope[value.name] for value in proto.output], proto.name)


def constant_of(node: Node) -> np.ndarray[Any, Any] | None:
    """The value of a Constant node, if it is small and numeric."""
    ((kind, value),) = node.attrs.items()
    if isinstance(value, TensorProto):
        return numpy_helper.to_array(value) if math.prod(value.dims) <= SMALL_TENSOR else None
    if kind.startswith(("value_int", "value_float")):
        return np.array(value, INT64 if "int" in kind else FLOAT32)
    return value if isinstance(value, np.ndarray) else None


def write_nodes(builder: Owner, nodes: Iterable[Node], add: Callable[..., NodeProto]) -> None:
    """Turn nodes into protos through `add`, such as `graph.node.add`, naming the values that have no name."""
    for node in nodes:
        if node.proto is not None:
            add().CopyFrom(node.proto)
            continue
        inputs = ["" if value is None else value.name for value in node.inputs]
        first = node.outputs[0]
        if node.op_type == "Identity" and first is not None and first.name in (None, inputs[0]):
            first.name = inputs[0]
            continue
        if node.attrs and node.graphs:  # Control flow may not omit an output.
            node.outputs = [Value(builder, Type()) if value is None else value for value in node.outputs]
        for value in node.outputs:
            if value is not None and value.name is None:
                value.name = builder.fresh_name(node.op_type)
        outputs = ["" if value is None else value.name for value in node.outputs]
        proto = add(op_type=node.op_type, input=inputs, output=outputs)
        if node.domain:
            proto.domain = node.domain
        if node.name:
            proto.name = node.name
        if node.attrs:
            write_attributes(builder, node, proto)


def write_attributes(builder: Owner, node: Node, proto: NodeProto) -> None:
    """Add a node's attributes to its proto, each as the type that the schema gives it."""
    kinds = attribute_kinds(node.op_type, builder.opsets.get(node.domain, 1), node.domain)
    for name, value in node.attrs.items():
        if type(value) is Graph:
            _write_subgraph(builder, value, proto.attribute.add(name=name, type=AttributeProto.GRAPH).g, name)
        else:
            proto.MergeFromString(attribute_field(name, value, kinds.get(name)))


@cache
def attribute_kinds(op_type: str, opset: int, domain: str) -> dict[str, int]:
    """The type of each attribute in an operator's schema."""
    schema = find_schema(op_type, opset, domain)
    attributes: dict[str, Any] = schema.attributes if schema else {}
    return {name: attribute.type.value for name, attribute in attributes.items()}


def attribute_field(name: str, value: Any, kind: int | None) -> bytes:
    """A serialised node that holds nothing but this attribute, to be merged into another."""
    key = frozen(value)
    return _encode(name, value, kind) if key is None else _encode_frozen(name, key, kind)


@lru_cache(CACHED)
def _encode_frozen(name: str, key: Hashable, kind: int | None) -> bytes:
    return _encode(name, key.array if type(key) is Frozen else key, kind)


def _encode(name: str, value: Any, kind: Any) -> bytes:
    if isinstance(value, np.dtype):
        value = helper.np_dtype_to_tensor_dtype(value)
    elif isinstance(value, Type):
        value = type_to_proto(value)
    elif isinstance(value, np.ndarray):
        value = numpy_helper.from_array(value) if kind in (None, AttributeProto.TENSOR) else value.tolist()
    if kind == AttributeProto.FLOAT:
        value = float(value)
    elif kind == AttributeProto.INT:
        value = int(value)
    return NodeProto(attribute=[helper.make_attribute(name, value, attr_type=kind)]).SerializeToString()


def _write_subgraph(builder: Owner, graph: Graph, proto: GraphProto, name: str) -> None:
    proto.name = graph.name or name
    nodes = list(graph.nodes)
    outputs: list[Value] = []
    computed, read = set(nodes), {x for node in nodes for x in node.operands}
    for value in graph.outputs:  # Runtimes want each output computed here, read by nothing and listed once.
        if value.node not in computed or value in read or value in outputs:
            nodes.append(copy := Node("Identity", "", [value], {}))
            value = Value(builder, value.type, None, copy)
            copy.outputs = [value]
        outputs.append(value)
    for values, infos in ((graph.inputs, proto.input), (outputs, proto.output)):
        for value in values:
            value.name = value.name or builder.fresh_name(name)
            infos.add(name=value.name, type=type_to_proto(value.type))
    write_nodes(builder, nodes, proto.node.add)
    for node in nodes:  # Inference could not find these types again.
        if node.domain or node.op_type == "SequenceAt":
            for output in node.outputs:
                if output is not None and output.type.dtype is not None and output not in outputs:
                    proto.value_info.add(name=output.name, type=type_to_proto(output.type))
