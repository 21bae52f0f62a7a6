"""Which initializers are trained."""

import difflib
from fnmatch import fnmatchcase

from onnx import ModelProto, TensorProto, helper

from gradcheck.autodiff import active_values
from gradcheck.autodiff.gradients import Names
from gradcheck.errors import InputError
from gradcheck.graph import is_float
from gradcheck.training.modes import running_statistics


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


def choose_weights(model: ModelProto, loss: str, train: Names | None, freeze: Names) -> list[TensorProto]:
    """The initializers to train, in the model's order. `loss` names a value of the model."""
    tensors = {tensor.name: tensor for tensor in model.graph.initializer}
    floats = [name for name, tensor in tensors.items() if is_float(tensor.data_type)]
    active = active_values(model, floats, loss) if floats else set()
    statistics = running_statistics(model)
    usual = [name for name in floats if name in active and name not in statistics and tensors[name].dims]
    chosen = set(usual) if train is None else _matching(train, "train", list(tensors), usual)
    chosen -= _matching(freeze, "freeze", list(tensors), usual)
    if not chosen:
        cause = "`train` and `freeze` leave no weight" if usual else "the loss depends on no weight"
        raise InputError(f"there is nothing to train: {cause}. Weights are float initializers.")
    for name in sorted(chosen):
        if statistics.get(name):
            raise InputError(f"cannot train {name!r}: it is a running statistic that each step updates")
        if name not in active:
            raise InputError(f"cannot train {name!r}: the loss has no gradient for it")
        if (kind := tensors[name].data_type) not in (TensorProto.FLOAT, TensorProto.DOUBLE):
            dtype = helper.tensor_dtype_to_np_dtype(kind)
            raise InputError(f"cannot train {name!r} in {dtype}: ONNX's optimizers take float32 and float64")
    return [tensor for name, tensor in tensors.items() if name in chosen]


def _matching(patterns: Names, role: str, names: list[str], usual: list[str]) -> set[str]:
    """A name may be any initializer's. A glob pattern chooses among those that are trained by default."""
    found = set()
    for pattern in [patterns] if isinstance(patterns, str) else map(str, patterns):
        matches = [pattern] if pattern in names else [name for name in usual if fnmatchcase(name, pattern)]
        if not matches:
            close = difflib.get_close_matches(pattern, names, n=1)
            hint = f"; did you mean {close[0]!r}?" if close else ""
            raise InputError(f"`{role}` names {pattern!r}, which matches no weight of the model{hint}")
        found.update(matches)
    return found
