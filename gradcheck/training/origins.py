"""What an initializer was before an exporter renamed, copied or folded it."""

import re
from collections import defaultdict
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from gradcheck.graph import is_float
from gradcheck.protos import all_nodes, discard, upstream

# The metadata that PyTorch's dynamo exporter leaves on a node, a folded value and the graph.
_SCOPES = "pkg.torch.onnx.name_scopes"
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
# The names that its two exporters give to a tensor that is no longer the parameter itself.
_INVENTED = re.compile(r"onnx::\w+|val_\d+|\d+")
# Whatever these read beside their data is a weight, whatever it holds.
_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
# The smallest penalty that masks use, which is BERT's. No trained weight comes near it.
_MASKED = -10000
# Sines and cosines of float32 or float16 obey their identity to within this.
_IDENTITY_ERROR = 1e-3


def module_paths(graph: GraphProto) -> dict[str, list[str]]:
    """For each initializer with an invented name, the dotted paths of the parameters that it stands for."""
    parameters, sources = _parameters(graph), _folded_from(graph)
    paths = defaultdict(
        list, {name: [it for it in found if it in parameters] for name, found in sources.items()}
    )
    ranks = {tensor.name: len(tensor.dims) for tensor in graph.initializer}
    for node in all_nodes(graph):
        for index, name in enumerate(node.input):
            # A table that is tied to another layer has that layer's name.
            renamed = _INVENTED.fullmatch(name) or (node.op_type == "Gather" and not index)
            if name in ranks and renamed and (module := _module_of(node)):
                is_bias = ranks[name] == 1 and (index == 2 or node.op_type == "Add")
                paths[name].append(f"{module}.{'bias' if is_bias else 'weight'}")
    return dict(paths)


def _module_of(node: NodeProto) -> str:
    if scopes := _quoted(_metadata(node, _SCOPES))[:-1]:
        return scopes[-1]
    parts: list[str] = []
    for part in node.name.split("/")[1:-1] if node.name.startswith("/") else ():
        # A member of a Sequential repeats its container's name, as in /layer1/layer1.0/conv1/Conv.
        parts[len(parts) - bool(parts and part.startswith(f"{parts[-1]}.")) :] = [part]
    return ".".join(parts)


def _metadata(proto: Any, key: str) -> str:
    return next((entry.value for entry in proto.metadata_props if entry.key == key), "")


def _quoted(text: str) -> list[str]:
    return re.findall(r"'([^']*)'", text)


def _parameters(graph: GraphProto) -> set[str]:
    return set(re.findall(r"PARAMETER target='([^']*)'", _metadata(graph, _SIGNATURE)))


def _folded_from(graph: GraphProto) -> dict[str, list[str]]:
    return {it.name: found for it in graph.value_info if (found := _quoted(_metadata(it, _FOLDED_FROM)))}


def constant_tables(graph: GraphProto) -> set[str]:
    """The float initializers that are no parameters: buffers, masks, and tables of positions.

    The dynamo exporter says which those are. In any other file, their values and their use have to tell.
    """
    parameters, sources = _parameters(graph), _folded_from(graph)
    tables = set(re.findall(r"(?:BUFFER|CONSTANT_TENSOR) target='([^']*)'", _metadata(graph, _SIGNATURE)))
    tables |= {name for name, found in sources.items() if parameters and parameters.isdisjoint(found)}
    sure = parameters | sources.keys() if parameters else set()
    sure |= {name for node in all_nodes(graph) if node.op_type in _LAYERS for name in node.input[1:]}
    waves = [name for node in graph.node if node.op_type in ("Sin", "Cos", "Shape") for name in node.output]
    direct = upstream(graph.node, [it.name for it in graph.output], waves)
    alike: dict[tuple[int, ...], dict[str, NDArray[Any]]] = defaultdict(dict)
    for tensor in graph.initializer:
        if is_float(tensor.data_type) and tensor.name not in sure and 0 not in tensor.dims and tensor.dims:
            x = numpy_helper.to_array(tensor)
            if _is_mask(x) or _is_sinusoid(x) or (tensor.name not in direct and _is_spectrum(x)):
                tables.add(tensor.name)
            elif x.ndim > 1:
                alike[x.shape][tensor.name] = x
    for group in alike.values():
        tables.update(
            name for pair in combinations(group, 2) if _are_rotation(*map(group.get, pair)) for name in pair
        )
    return tables


def _is_mask(x: NDArray[Any]) -> bool:
    if x.min() <= _MASKED and (x.min() == -np.inf or len(np.unique(x)) <= 2):
        return True
    is_square = x.ndim > 1 and x.shape[-1] == x.shape[-2] > 1
    return is_square and bool((x == np.tri(x.shape[-1], dtype=bool)).all())


def _is_sinusoid(x: NDArray[Any]) -> bool:
    """Whether each row is made of the sines and cosines of some angles, so that its mean square is a half."""
    if x.ndim < 2 or x.size == x.shape[-1] or np.abs(x).max() > 1:
        return False
    return bool(np.abs(np.square(x, dtype=np.float32).mean(-1) - 0.5).max() < _IDENTITY_ERROR)


def _is_spectrum(x: NDArray[Any]) -> bool:
    """Whether this is a vector of frequencies that fall from 1, as rotary and time embeddings have."""
    return (
        x.size == max(x.shape) > 1
        and 0 < x.flat[0] <= 1
        and bool((np.diff(x.ravel()) < 0).all() and x.min() > 0)
    )


def _are_rotation(first: Any, second: Any) -> bool:
    """Whether these are the cosines and sines of the same angles, perhaps both scaled."""
    for count in (2, first.size):  # Two elements settle nearly every pair.
        radius = np.hypot(first.ravel()[-count:], second.ravel()[-count:], dtype=np.float32)
        if not np.ptp(radius) < _IDENTITY_ERROR * radius[0]:
            return False
    return bool(np.ptp(first) and np.ptp(second))


def separate_merged_weights(model: ModelProto) -> None:
    """Undo, in place, the merging of equal parameters by PyTorch's exporter.

    It writes an Identity of the first for each of the others, so the scales of all new normalisation layers
    would train as one. A parameter that layers truly share is written once, and read directly by each.
    """
    graph = model.graph
    tensors = {tensor.name: tensor for tensor in graph.initializer if is_float(tensor.data_type)}
    outputs = {value.name for value in graph.output}
    for index in reversed(range(len(graph.node))) if model.producer_name == "pytorch" else ():
        node = graph.node[index]
        if node.op_type == "Identity" and node.input[0] in tensors and node.output[0] not in outputs:
            own = graph.initializer.add()
            own.CopyFrom(tensors[node.input[0]])
            own.name = node.output[0]
            del graph.node[index]


def tie_transposed_copies(graph: GraphProto) -> dict[str, str]:
    """Compute from an embedding table, in place, each initializer that is its transpose. Gives their tables.

    Exporters fold the Transpose of an output layer that shares the table, and the two would then drift apart.
    """
    looked_up = {node.input[0] for node in all_nodes(graph) if node.op_type == "Gather"}
    matrices = [
        tensor for tensor in graph.initializer if len(tensor.dims) == 2 and is_float(tensor.data_type)
    ]
    tied = {
        copy.name: table.name
        for table in matrices
        if table.name in looked_up
        for copy in matrices
        if copy.name not in looked_up and _is_transpose(copy, table)
    }
    for field in (graph.initializer, graph.input):
        discard(field, lambda entry: entry.name in tied)
    for name, table in tied.items():
        graph.node.insert(0, helper.make_node("Transpose", [table], [name], perm=[1, 0]))
    return tied


def _is_transpose(copy: TensorProto, table: TensorProto) -> bool:
    if copy.dims[::-1] != table.dims[:] or copy.data_type != table.data_type:
        return False
    x, y = numpy_helper.to_array(table), numpy_helper.to_array(copy)
    return np.array_equal(x, y.T) and bool((x != x.flat[:1]).any())  # Two tables of zeros are no evidence.
