"""The losses that `training_model` can add."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from gradcheck.errors import InputError
from gradcheck.graph import END, INT64, Type, type_from_proto, type_to_proto, value_types
from gradcheck.oracle import operators_that
from gradcheck.protos import FLOATS, canonical_domain, producers_of
from gradcheck.training.algorithm import Algorithm
from gradcheck.training.probabilities import ScoreKind, trace_scores

TARGET = "target"
LOSSES = ("cross-entropy", "mse")
ASSUMED_CLASSES_KEY = "gradcheck.assumed_classes"
"""The algorithm's metadata entry with the size of axis 1, if only a batch can rule out another axis."""

_RESHAPES = operators_that("reshape")
_MOVES = operators_that("reshape", "move", "gather")
# These change only the form in which a softmax's result is held.
_RECODINGS = (*operators_that("convert"), "Log", "Exp")
_SAY_WHICH = (
    "say which with `class_axis` or --class-axis: "
    "-1 for [batch, tokens, classes], 1 for [batch, classes, ...]"
)


@dataclass(frozen=True)
class Loss:
    """A loss, and the value of the model that it is computed from."""

    kind: str
    """One of `LOSSES`, or "output"."""
    source: str
    type: Type
    """That of the source, after the moves."""
    class_axis: int = 1
    flatten: bool = False
    """Whether the classes are all the axes from `class_axis` on."""
    ignore_index: int | None = None
    moves: tuple[NodeProto, ...] = ()
    """The nodes that rearrange a softmax's result. The loss applies them to its logits."""
    from_logits: bool = True
    assumed_classes: int | None = None


def plan_loss(
    model: ModelProto,
    loss: str,
    output: str | None,
    class_axis: int | None,
    ignore_index: int | None,
    from_logits: bool | None,
) -> Loss:
    """The model has no local functions, and an opset in which Softmax has one axis."""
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
    if from_logits is not None and loss != "cross-entropy":
        raise InputError("`from_logits` applies only to the loss 'cross-entropy'")
    if from_logits not in (None, True, False):
        raise InputError(f"`from_logits` must be True or False, not {from_logits!r}")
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
    plan = _plan_cross_entropy(model, source, types, class_axis, from_logits)
    return replace(plan, ignore_index=ignore_index)


def _plan_cross_entropy(
    model: ModelProto, output: str, types: dict[str, Type], axis: int | None, from_logits: bool | None
) -> Loss:
    found = trace_scores(model, types)
    kind, own = found.get(output, (None, None))
    if kind is ScoreKind.UNCLEAR and from_logits is None:
        raise InputError(
            f"{output!r} is computed from a softmax, but need not hold probabilities. "
            "Pass `from_logits=False` (--no-from-logits) if it does, "
            "or `from_logits=True` (--from-logits) if it holds logits"
        )
    if from_logits is None:
        from_logits = kind is not ScoreKind.PROBABILITIES
    plan = Loss("cross-entropy", output, types[output], from_logits=from_logits)
    if tail := _softmax_tail(model, output):
        softmax, *rest = tail
        logits, moves = softmax.input[0], tuple(node for node in rest if node.op_type in _MOVES)
        before = types.get(logits, Type(plan.type.dtype, None))
        plan = Loss(plan.kind, logits, plan.type._replace(dtype=before.dtype), moves=moves)
        # Where only reshapes follow, the labels have the softmax's layout, unless it ran on merged axes.
        reshaped = before.shape and all(node.op_type in _RESHAPES for node in moves)
        if reshaped and (own is None or _long_axes(before) >= _long_axes(plan.type)):
            plan, own = Loss(plan.kind, logits, before), found[softmax.output[0]].axis
    shape = plan.type.shape or ()
    rank = len(shape)
    if own is not None:
        if axis is not None and axis not in (own, own + rank):
            raise InputError(f"`class_axis` is {axis}, but the final softmax has the axis {own + rank}")
        # An image classifier ends in [N, C, 1, 1], which is [N, C] for its labels.
        axis, plan = own, replace(plan, flatten=own < -1 and set(shape[own + 1 :]) == {1})
    elif axis is None and rank > 2:
        plan = replace(plan, assumed_classes=_assume_axis_1(model, output, plan.type))
    axis = 1 if axis is None else axis
    if rank < 2 or not -rank <= axis < rank or axis % rank == 0:
        raise InputError(
            f"cross-entropy needs scores with the samples on axis 0 and the classes on another; "
            f"{plan.source!r} has rank {rank}, and the class axis is {axis % rank if own else axis}"
        )
    if shape[axis] == 1:
        raise InputError(
            f"cross-entropy over the single class of {plan.source!r} is always 0; try the loss 'mse'"
        )
    return replace(plan, class_axis=axis % rank)


def _long_axes(type_: Type) -> int:
    return sum(size != 1 for size in (type_.shape or ())[1:])


def _softmax_tail(model: ModelProto, name: str) -> list[NodeProto]:
    """The nodes from a Softmax or LogSoftmax to this value, if those after it only move or recode."""
    producers = producers_of(node for node in model.graph.node if not canonical_domain(node.domain))
    tail: list[NodeProto] = []
    while node := producers.get(name):
        tail.insert(0, node)
        if node.op_type in ("Softmax", "LogSoftmax"):
            return tail
        if node.op_type not in (*_MOVES, *_RECODINGS):
            break
        name = node.input[0]
    return []


def _assume_axis_1(model: ModelProto, output: str, type_: Type) -> int | None:
    """Refuse if labels for axis 1 would fit axis 2 as well. Where a batch has to tell, give axis 1's size."""
    shape = list(type_.shape or ())
    declared = next(type_from_proto(value.type) for value in model.graph.output if value.name == output).shape
    if declared and len(declared) == len(shape):
        shape = [size if isinstance(size, int) else said for size, said in zip(shape, declared, strict=True)]
    classes, following = shape[1:3]
    if not isinstance(classes, int) or classes == following != 1:
        sizes = ", ".join(str(size or "?") for size in shape)
        raise InputError(
            f"more than one axis of {output!r}, of shape [{sizes}], could hold the classes; {_SAY_WHICH}"
        )
    return None if isinstance(following, int) else classes


def assumed_classes(model: ModelProto) -> int | None:
    """The number of classes, if a training model took axis 1 for theirs on condition that no other fits."""
    entries = (entry for info in model.training_info for entry in info.algorithm.metadata_props)
    return next((int(entry.value) for entry in entries if entry.key == ASSUMED_CLASSES_KEY), None)


def check_class_axis(classes: int | None, feeds: Mapping[str, Any]) -> None:
    """Refuse labels that fit a second axis besides the one with the `assumed_classes`."""
    if classes and (shape := np.shape(feeds.get(TARGET, ())))[1:2] == (classes,):
        raise InputError(f"labels of shape {list(shape)} fit more than one axis of the scores; {_SAY_WHICH}")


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
    if loss.assumed_classes:
        algorithm.graph.metadata_props.add(key=ASSUMED_CLASSES_KEY, value=str(loss.assumed_classes))
    for move in loss.moves:
        logits = algorithm.node(move.op_type, [logits, *move.input[1:]], "logits_moved")
        algorithm.graph.node[-1].attribute.extend(move.attribute)
    if not loss.from_logits:
        # The softmax of these logarithms gives the probabilities back, scaled to a sum of 1.
        tiny = np.finfo(np.float16 if loss.type.dtype == np.float16 else np.float32).tiny
        least = numpy_helper.from_array(np.asarray(tiny, loss.type.dtype))
        floor = algorithm.node("Constant", [], "least_probability", value=least)
        logits = algorithm.node("Log", [algorithm.node("Max", [logits, floor], "probabilities")], "logits")
    if loss.flatten:
        sizes = helper.make_tensor("", TensorProto.INT64, [axis + 1], [0] * axis + [-1])
        flat = algorithm.node("Constant", [], "logits_shape", value=sizes)
        logits = algorithm.node("Reshape", [logits, flat], "logits_flat")
    if axis != 1:
        logits = algorithm.node("Transpose", [logits], "logits_by_class", perm=[0, axis, *others[1:]])
    return algorithm.node("SoftmaxCrossEntropyLoss", [logits, target], "loss", ignore_index=loss.ignore_index)
