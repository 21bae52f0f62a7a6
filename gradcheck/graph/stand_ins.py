"""Shape inference around the operators for which onnx's own is wrong."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import onnx
from onnx import GraphProto, ModelProto, NodeProto, helper

from gradcheck.graph.values import Dim, Node, Type
from gradcheck.protos import all_graphs, canonical_domain, subgraphs

# Prefix of the values that exist only during inference.
_TEMPORARY = "stand-in:"
# The inputs and axes from which an Attention output takes its last size. onnx reads a symbolic one as 0.
_ATTENTION_SOURCES = {0: [(2, -1)], 3: [(1, -2), (4, -2)]}


def infer_with_stand_ins(model: ModelProto, infer: Callable[[ModelProto], ModelProto]) -> ModelProto:
    """`infer(model)`, without false sizes from Attention and the false answers that `stand_in` avoids."""
    if not any(_is(node, "Attention") or stand_in(node) is not node for node in _nodes(model.graph)):
        return infer(model)
    copy = ModelProto()
    copy.CopyFrom(model)
    for node in _nodes(copy.graph):
        if (other := stand_in(node)) is not node:
            node.CopyFrom(other)
    # A false size can look static to the next Attention, so this goes on until none is left.
    while _forget_false_sizes(copy, onnx.shape_inference.infer_shapes(copy, data_prop=True)):
        pass
    result = infer(copy)
    _restore(result.graph, model.graph)
    return result


def stand_in(node: NodeProto) -> NodeProto:
    """A node with the same output types, which onnx infers rightly. For most nodes, the node itself."""
    if _is(node, "MeanVarianceNormalization"):
        # Before opset 29 it is inferred from a function body that needs float32 and explicit axes.
        return helper.make_node("Identity", node.input, node.output, node.name)
    if not (_is(node, "Squeeze") or _is(node, "ConvTranspose")):
        return node
    given = {it.name: helper.get_attribute_value(it) for it in node.attribute if not it.ref_attr_name}
    if node.op_type == "Squeeze" and given.get("axes", []) != sorted(given.get("axes", [])):
        # Before opset 11, onnx overlooks the axes that are out of order.
        return helper.make_node("Squeeze", node.input, node.output, node.name, axes=sorted(given["axes"]))
    same = given.get("auto_pad") in (b"SAME_UPPER", b"SAME_LOWER") and "output_shape" not in given
    if same and any(given.get("output_padding", ())) and (strides := given.get("strides")):
        # SAME multiplies each size by its stride, as this kernel does. onnx adds output_padding to that.
        attributes = {"group": given.get("group"), "strides": strides, "kernel_shape": strides}
        return helper.make_node("ConvTranspose", node.input, node.output, node.name, **attributes)
    return node


def without_false_sizes(node: Node, types: list[Type]) -> list[Type]:
    """The same repair, for the types that onnx inferred for the outputs of a single node."""
    for index, sources in (
        _ATTENTION_SOURCES.items() if node.op_type == "Attention" and not node.domain else ()
    ):
        shapes = [(x.shape, axis) for i, axis in sources for x in node.inputs[i : i + 1] if x is not None]
        if index < len(types) and (shape := types[index].shape) and not _static(shapes):
            types[index] = types[index]._replace(shape=(*shape[:-1], None))
    return types


def _static(sizes: Iterable[tuple[Sequence[Dim] | None, int]]) -> bool:
    return all(shape is not None and len(shape) > 2 and type(shape[axis]) is int for shape, axis in sizes)


def _is(node: NodeProto, op_type: str) -> bool:
    return node.op_type == op_type and not canonical_domain(node.domain)


def _nodes(graph: GraphProto) -> Iterator[NodeProto]:
    return (node for inner in all_graphs(graph) for node in inner.node)


def _forget_false_sizes(model: ModelProto, inferred: ModelProto) -> bool:
    """Pass each output with a false last size through nodes that make that size unknown."""
    sizes: dict[str, list[int | None]] = {}
    for graph in all_graphs(inferred.graph):
        sizes |= {tensor.name: list(tensor.dims) for tensor in graph.initializer}
        for value in (*graph.input, *graph.value_info, *graph.output):
            dims = value.type.tensor_type.shape.dim
            sizes[value.name] = [dim.dim_value if dim.HasField("dim_value") else None for dim in dims]
    changed = False
    for graph in list(all_graphs(model.graph)):
        for position, node in reversed(list(enumerate(graph.node))):
            for index, sources in _ATTENTION_SOURCES.items() if _is(node, "Attention") else ():
                name = node.output[index] if index < len(node.output) else ""
                shapes = [(sizes.get(x, []), axis) for i, axis in sources for x in node.input[i : i + 1] if x]
                if _static(shapes) or name.startswith(_TEMPORARY) or (sizes.get(name) or [None])[-1] is None:
                    continue
                node.output[index] = raw = f"{_TEMPORARY}{name}"
                for added in reversed(_forgetting(raw, name)):
                    graph.node.insert(position + 1, added)
                changed = True
    return changed


def _forgetting(source: str, target: str) -> list[NodeProto]:
    """A Gather of an unknown number of elements along the last axis. Compress itself takes no bfloat16."""
    every, keep, some = (f"{source}:{part}" for part in ("every", "keep", "some"))
    flag = helper.make_tensor("", onnx.TensorProto.BOOL, [1], [True])
    return [
        helper.make_node("Constant", [], [every], value_ints=[0]),
        helper.make_node("Constant", [], [keep], value=flag),
        helper.make_node("Compress", [every, keep], [some], axis=0),
        helper.make_node("Gather", [source, some], [target], axis=-1),
    ]


def _restore(graph: GraphProto, original: GraphProto) -> None:
    """Put the original nodes back, keeping the inferred types."""
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        if not _is(node, "Attention") and any(x.startswith(_TEMPORARY) for x in (*node.input, *node.output)):
            del graph.node[index]
    for index in reversed(range(len(graph.value_info))):
        if graph.value_info[index].name.startswith(_TEMPORARY):
            del graph.value_info[index]
    for node, source in zip(graph.node, original.node, strict=True):
        if _is(source, "Attention") or stand_in(source) is not source:
            node.CopyFrom(source)
        for inner, inner_source in zip(subgraphs(node), subgraphs(source), strict=True):
            _restore(inner, inner_source)
