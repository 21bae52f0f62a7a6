"""What a `TrainingInfoProto` means: its bindings, and the graph of one step."""

from collections.abc import Iterable

from onnx import GraphProto, ModelProto, TensorProto, TrainingInfoProto, TypeProto, helper

from gradcheck.errors import InputError
from gradcheck.protos import copy_except

# The IR version that brought `training_info` (ONNX IR specification).
TRAINING_IR = 7


def check_training_info(model: ModelProto) -> None:
    """Refuse bindings that break the specification. onnx's own checker does not read them."""
    updated: set[str] = set()
    for index, info in enumerate(model.training_info):
        where = f"training_info[{index}]"
        if info.initialization.input:
            raise InputError(f"{where}: the initialization graph may have no inputs")
        for tensor in (*info.algorithm.initializer, *info.initialization.initializer):
            if tensor.data_location == TensorProto.EXTERNAL:
                raise InputError(f"{where}: the external data of {tensor.name!r} is not loaded")
        keys = initializers_of(model, info)
        for field, sources, seen in (
            ("initialization_binding", info.initialization.output, set[str]()),
            ("update_binding", (*info.algorithm.output, *model.graph.output), updated),
        ):
            outputs = {value.name for value in sources}
            for entry in getattr(info, field):
                if entry.key not in keys:
                    raise InputError(f"{where}: {field} assigns to {entry.key!r}, which is no initializer")
                if entry.value not in outputs:
                    raise InputError(f"{where}: {field} reads {entry.value!r}, which is no graph output")
                if entry.key in seen:
                    raise InputError(f"{where}: {field} assigns to {entry.key!r} a second time")
                seen.add(entry.key)


def initializers_of(model: ModelProto, info: TrainingInfoProto) -> dict[str, TensorProto]:
    """The initializers that one stage of training can see."""
    return {tensor.name: tensor for tensor in (*model.graph.initializer, *info.algorithm.initializer)}


def tensor_type(tensor: TensorProto) -> TypeProto:
    return helper.make_tensor_type_proto(tensor.data_type, tensor.dims)


def with_graph(model: ModelProto, graph: GraphProto) -> ModelProto:
    """A model of another graph, with this one's opsets and functions."""
    result = copy_except(model, "graph", "training_info")
    result.graph.CopyFrom(graph)
    result.graph.name = graph.name or "graph"
    return result


def combined(model: ModelProto, algorithms: Iterable[GraphProto]) -> ModelProto:
    """The inference graph followed by algorithm graphs: what one step of training executes."""
    result = with_graph(model, model.graph)
    graph = result.graph
    for algorithm in algorithms:
        for field in ("node", "initializer", "sparse_initializer", "value_info"):
            getattr(graph, field).extend(getattr(algorithm, field))
        for values, more in ((graph.input, algorithm.input), (graph.output, algorithm.output)):
            listed = {value.name for value in values}
            values.extend(value for value in more if value.name not in listed)
    result.ir_version = max(result.ir_version, TRAINING_IR)
    return result
