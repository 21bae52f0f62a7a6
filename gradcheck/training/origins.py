"""What PyTorch's exporters say about an initializer that they renamed, copied or folded."""

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from onnx import GraphProto, NodeProto, helper

from gradcheck.protos import all_nodes, discard

# The metadata that the dynamo exporter leaves on a node, a folded value and the graph.
_SCOPES = "pkg.torch.onnx.name_scopes"
_CALL = "pkg.torch.onnx.fx_node"
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"

INVENTED = re.compile(r"onnx::\w+|val_\d+|\d+")
"""The names that the two exporters give to a tensor that is no longer the parameter itself."""


@dataclass
class Parameters:
    """What a model trains by default, and how sure that is."""

    taken: set[str] = field(default_factory=set)
    guesses: dict[str, str] = field(default_factory=dict)
    """The reason for doubt about each tensor that was taken or left on a guess."""
    lost: list[str] = field(default_factory=list)
    """The parameters that the file declares and that its exporter removed."""
    copies: dict[str, str] = field(default_factory=dict)
    """Each former initializer that is now computed, with the one that it is computed from."""


class ExportedSignature(NamedTuple):
    """The inputs and outputs of the program that the dynamo exporter translated."""

    stored: dict[str, str]
    """The dotted path of each parameter and buffer, by its name in calls."""
    parameters: list[str]
    outputs: list[str]


class ExportedCall(NamedTuple):
    """The call in that program which a node is a part of."""

    name: str
    operator: str
    arguments: tuple[str, ...]
    """The names of its tensors, in order."""


def signature_of(graph: GraphProto) -> ExportedSignature:
    text = _metadata(graph, _SIGNATURE)
    entries = re.findall(r"(\w+): (PARAMETER|BUFFER|CONSTANT_TENSOR) target='([^']*)'", text)
    parameters = [path for _, kind, path in entries if kind == "PARAMETER"]
    return ExportedSignature(
        {name: path for name, _, path in entries}, parameters, re.findall(r"(\w+): USER_OUTPUT", text)
    )


def call_of(node: NodeProto) -> ExportedCall | None:
    match = re.match(
        r"%(\w+) .*?target=(?:torch\.ops\.\w+\.)?(\w+)[^\]]*\](.*)", _metadata(node, _CALL), re.DOTALL
    )
    return match and ExportedCall(match[1], match[2], tuple(re.findall(r"%(\w+)", match[3])))


def record_place(node: NodeProto, module: str, call: ExportedCall | None) -> None:
    """Note in the exporter's way which module and call a new node belongs to, in place of all other notes."""
    del node.metadata_props[:]
    node.metadata_props.add(key=_SCOPES, value=repr([module, node.op_type]))
    if call:
        arguments = ", ".join(f"%{name}" for name in call.arguments)
        node.metadata_props.add(key=_CALL, value=f"%{call.name} = call[target={call.operator}]({arguments})")


def folded_from(graph: GraphProto) -> dict[str, list[str]]:
    """The names of all that went into each value that the dynamo exporter folded."""
    return {
        value.name: found for value in graph.value_info if (found := _quoted(_metadata(value, _FOLDED_FROM)))
    }


def record_sources(graph: GraphProto, name: str, sources: list[str]) -> None:
    """Note in the exporter's way what a new initializer stands for, so that a saved model still says so."""
    discard(graph.value_info, lambda value: value.name == name)
    tensor = next(tensor for tensor in reversed(graph.initializer) if tensor.name == name)
    graph.value_info.append(helper.make_tensor_value_info(name, tensor.data_type, tensor.dims))
    graph.value_info[-1].metadata_props.add(key=_FOLDED_FROM, value=repr(sources))


def module_paths(graph: GraphProto, computed: Collection[str] = ()) -> dict[str, list[str]]:
    """For each initializer with an invented name, the dotted paths of the parameters that it stands for.

    `computed` are further values that were such initializers.
    """
    parameters = set(signature_of(graph).parameters)
    folded = {
        name: [path for path in found if path in parameters] for name, found in folded_from(graph).items()
    }
    paths = defaultdict(list, folded)
    ranks = dict.fromkeys(computed, 2) | {tensor.name: len(tensor.dims) for tensor in graph.initializer}
    for node in all_nodes(graph):
        for index, name in enumerate(node.input):
            # A table that is tied to another layer has that layer's name.
            renamed = INVENTED.fullmatch(name) or (node.op_type == "Gather" and not index)
            if name in ranks and renamed and (module := module_of(node)):
                is_bias = ranks[name] == 1 and (index == 2 or node.op_type == "Add")
                path = f"{module}.{'bias' if is_bias else 'weight'}"
                if path in parameters or not parameters:
                    paths[name].append(path)
    return dict(paths)


def module_of(node: NodeProto) -> str:
    """The dotted path of the module whose `forward` made a node."""
    if scopes := _quoted(_metadata(node, _SCOPES))[:-1]:
        return scopes[-1]
    parts: list[str] = []
    if node.name.startswith("/"):
        for part in node.name.split("/")[1:-1]:
            # A member of a Sequential repeats its container's name, as in /layer1/layer1.0/conv1/Conv.
            parts[len(parts) - bool(parts and part.startswith(f"{parts[-1]}.")) :] = [part]
    return ".".join(parts)


def _metadata(proto: Any, key: str) -> str:
    return next((entry.value for entry in proto.metadata_props if entry.key == key), "")


def _quoted(text: str) -> list[str]:
    return re.findall(r"'([^']*)'", text)
