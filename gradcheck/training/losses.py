"""The losses that `training_model` can add."""

from dataclasses import dataclass, replace
from numbers import Integral

from onnx import ModelProto, NodeProto, TensorProto, helper

from gradcheck.errors import InputError
from gradcheck.graph import END, Type, opsets_of, value_types
from gradcheck.graph.convert import type_from_proto, type_to_proto
from gradcheck.graph.values import INT64
from gradcheck.protos import FLOATS, canonical_domain, producers_of
from gradcheck.training.algorithm import Algorithm

TARGET = "target"
LOSSES = ("cross-entropy", "mse")

# Before this opset, Softmax works on all axes from `axis` on, taken together.
_SINGLE_AXIS_SOFTMAX = 13
_RESHAPES = ("Identity", "Flatten", "Reshape", "Squeeze")


@dataclass(frozen=True)
class Loss:
    """A loss, and the value of the model that it is computed from."""

    kind: str
    """One of `LOSSES`, or "output"."""
    source: str
    type: Type
    class_axis: int = 1
    flatten: bool = False
    """Whether the classes are all the axes from `class_axis` on."""
    ignore_index: int | None = None


def plan_loss(
    model: ModelProto, loss: str, output: str | None, class_axis: int | None, ignore_index: int | None
) -> Loss:
    types = {name: type_from_proto(type_) for name, type_ in value_types(model).items()}
    outputs = [
        value.name
        for value in model.graph.output
        if (found := types.get(value.name)) and found.dtype in FLOATS and not found.containers
    ]
    listed = f"The model's float outputs are: {', '.join(outputs) or 'none'}"
    for name, value in {"class_axis": class_axis, "ignore_index": ignore_index}.items():
        if value is not None and loss != "cross-entropy":
            raise InputError(f"`{name}` applies only to the loss 'cross-entropy'")
        if value is not None and not (isinstance(value, Integral) and abs(int(value)) <= END):
            raise InputError(f"`{name}` must be a whole number, not {value!r}")
    if loss not in LOSSES:
        if loss not in outputs:
            raise InputError(f"unknown loss {loss!r}: choose {', '.join(LOSSES)} or an output. {listed}")
        if output is not None:
            raise InputError("`output` applies only to the losses 'cross-entropy' and 'mse'")
        return Loss("output", loss, types[loss])
    if not outputs or output not in (None, *outputs):
        raise InputError(f"the loss needs a float output{f', not {output!r}' if output else ''}. {listed}")
    source = output or outputs[0]
    if types[source].shape is None:
        raise InputError(f"the rank of {source!r} is unknown; declare its shape (sizes may be symbolic)")
    if loss == "mse":
        return Loss(loss, source, types[source])
    return replace(_plan_cross_entropy(model, source, types, class_axis), ignore_index=ignore_index)


def _plan_cross_entropy(model: ModelProto, output: str, types: dict[str, Type], axis: int | None) -> Loss:
    source, type_, flatten = output, types[output], False
    if softmax := _final_softmax(model, output):
        flatten = opsets_of(model).get("", _SINGLE_AXIS_SOFTMAX) < _SINGLE_AXIS_SOFTMAX
        own = next((it.i for it in softmax.attribute if it.name == "axis"), 1 if flatten else -1)
        source = softmax.input[0]
        if source not in types or (shape := types[source].shape) is None:
            raise InputError(f"the rank of {source!r} is unknown; declare its shape (sizes may be symbolic)")
        own %= len(shape)
        if axis is not None and axis not in (own, own - len(shape)):
            raise InputError(f"`class_axis` is {axis}, but the final {softmax.op_type} has the axis {own}")
        # An image classifier ends in [N, C, 1, 1], which is [N, C] for its labels.
        flatten = (flatten or all(size == 1 for size in shape[own + 1 :])) and own < len(shape) - 1
        type_, axis = types[source], own
    rank = len(type_.shape or ())
    axis = 1 if axis is None else axis
    if rank < 2 or not -rank <= axis < rank or axis % rank == 0:
        raise InputError(
            f"cross-entropy needs scores with the samples on axis 0 and the classes on another; "
            f"{source!r} has rank {rank}, and the class axis is {axis}"
        )
    if not flatten and (type_.shape or ())[axis] == 1:
        raise InputError(f"cross-entropy over the single class of {source!r} is always 0; try the loss 'mse'")
    return Loss("cross-entropy", source, type_, axis % rank, flatten)


def _final_softmax(model: ModelProto, name: str) -> NodeProto | None:
    producers = producers_of(node for node in model.graph.node if not canonical_domain(node.domain))
    while name in producers and producers[name].op_type in _RESHAPES:
        name = producers[name].input[0]
    node = producers.get(name)
    return node if node is not None and node.op_type in ("Softmax", "LogSoftmax") else None


def add_loss(algorithm: Algorithm, loss: Loss, source: str) -> str:
    """Add the scalar loss of `source`, which stands for `loss.source`, as the first output."""
    if loss.kind == "output":
        name = algorithm.node("ReduceSum", [source], "loss", keepdims=0)
    elif TARGET in algorithm.taken:
        raise InputError(f"the loss needs an input named {TARGET!r}, but the model already uses that name")
    else:
        name = (_mean_squared_error if loss.kind == "mse" else _cross_entropy)(algorithm, loss, source)
    algorithm.output(name, type_to_proto(Type(loss.type.dtype, ())))
    return name


def _add_target(algorithm: Algorithm, type_: Type) -> str:
    algorithm.graph.input.append(helper.make_value_info(algorithm.name(TARGET), type_to_proto(type_)))
    return TARGET


def _mean_squared_error(algorithm: Algorithm, loss: Loss, prediction: str) -> str:
    target = _add_target(algorithm, loss.type)
    if not all(isinstance(size, int) for size in loss.type.shape or ()):
        # A target with too few elements must fail, where Sub alone would broadcast it.
        shape = algorithm.node("Shape", [prediction], "prediction_shape")
        target = algorithm.node("Reshape", [target, shape], "target_shaped")
    error = algorithm.node("Sub", [prediction, target], "error")
    squared = algorithm.node("Mul", [error, error], "squared")
    return algorithm.node("ReduceMean", [squared], "loss", keepdims=0)


def _cross_entropy(algorithm: Algorithm, loss: Loss, logits: str) -> str:
    shape, axis = loss.type.shape or (), loss.class_axis
    others = [index for index in range(axis if loss.flatten else len(shape)) if index != axis]
    target = _add_target(algorithm, Type(INT64, tuple(shape[index] for index in others)))
    if loss.flatten:
        sizes = helper.make_tensor("", TensorProto.INT64, [axis + 1], [0] * axis + [-1])
        flat = algorithm.node("Constant", [], "logits_shape", value=sizes)
        logits = algorithm.node("Reshape", [logits, flat], "logits_flat")
    if axis != 1:
        logits = algorithm.node("Transpose", [logits], "logits_by_class", perm=[0, axis, *others[1:]])
    return algorithm.node("SoftmaxCrossEntropyLoss", [logits, target], "loss", ignore_index=loss.ignore_index)
