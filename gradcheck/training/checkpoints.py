"""Where a run of training starts, and whether a checkpoint belongs to it."""

import hashlib
import math
import re
from pathlib import Path

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

from gradcheck.autodiff import STRAIGHT_THROUGH_KEY
from gradcheck.errors import InputError
from gradcheck.graph import STEPS_KEY, entry_of, is_float, is_stream, load_model, steps_of
from gradcheck.oracle import operators_that
from gradcheck.protos import TRAINING_DOMAIN, copy_except

EPOCHS_KEY = "gradcheck.epochs"
"""The metadata entry in which `gradcheck train` counts epochs, since the batch size may change."""

ORIGIN_KEY = "gradcheck.origin"
"""The metadata entry that holds a digest of the weights before the first step."""

PROGRESS_KEYS = (STEPS_KEY, EPOCHS_KEY, ORIGIN_KEY)

_RATE_NAME = re.compile(r"learning_rate\d*")


def origin_of(model: ModelProto) -> str | None:
    """A digest of the weights that training began with. None if a checkpoint has not kept it."""
    if (kept := entry_of(model, ORIGIN_KEY)) or steps_of(model):
        return kept
    digest = hashlib.sha256()
    for tensor in model.graph.initializer:
        digest.update(_contents(tensor))
    return digest.hexdigest()


def resumable(model: ModelProto, path: Path) -> ModelProto | None:
    """The checkpoint at `path`, if it is further along than the training model `model`.

    A file that is anything but a checkpoint of that model is refused, since saving would replace it.
    """
    if is_stream(path) or not path.exists() or not path.stat().st_size:
        return None
    try:
        saved = load_model(path)
    except InputError as error:
        raise InputError(f"cannot resume from {path}, which is left as it is: {error}") from None
    if not saved.training_info or entry_of(saved, STEPS_KEY) is None:
        raise InputError(f"cannot write {path}: it is a model, and no checkpoint. Choose another name.")
    if difference := _difference(model, saved):
        raise InputError(
            f"{path} is a checkpoint of another model: {difference}. "
            "To go on with it, give it as MODEL. To start anew, name another checkpoint or delete this one."
        )
    return saved if steps_of(saved) > steps_of(model) else None


def set_learning_rate(model: ModelProto, rate: float) -> None:
    if not 0 <= rate < math.inf:
        raise InputError(f"the learning rate must be a finite number from 0 up, not {rate!r}")
    if not (tensors := _rates(model)):
        raise InputError("--learning-rate does not apply: the model's training_info stores no fixed rate")
    for tensor in tensors:
        value = np.full(tuple(tensor.dims), rate, helper.tensor_dtype_to_np_dtype(tensor.data_type))
        tensor.CopyFrom(numpy_helper.from_array(value, tensor.name))


def _rates(model: ModelProto) -> list[TensorProto]:
    """The initializers that are an optimizer's rate or are named so, unless training sets them."""
    algorithms = [info.algorithm for info in model.training_info]
    names = {
        node.input[0]
        for graph in algorithms
        for node in graph.node
        if node.domain == TRAINING_DOMAIN and node.op_type in operators_that("optimize") and node.input
    }
    names |= {
        tensor.name
        for graph in algorithms
        for tensor in graph.initializer
        if _RATE_NAME.fullmatch(tensor.name)
    }
    names -= _assigned(model)
    tensors = (tensor for graph in (model.graph, *algorithms) for tensor in graph.initializer)
    return [tensor for tensor in tensors if tensor.name in names and is_float(tensor.data_type)]


def _assigned(model: ModelProto) -> set[str]:
    bindings = ((*info.initialization_binding, *info.update_binding) for info in model.training_info)
    return {entry.key for entries in bindings for entry in entries}


def _difference(model: ModelProto, saved: ModelProto) -> str | None:
    """What sets two training models apart, other than progress and the learning rate."""
    free = _assigned(model) | _assigned(saved) | {tensor.name for tensor in _rates(model)}
    if _outline(model, free) != _outline(saved, free):
        return "its graph or its fixed weights differ"
    if _recipe(model, free) != _recipe(saved, free):
        return "it has another loss or optimizer, other settings, or other weights to train"
    if len({origin_of(model), origin_of(saved)} - {None}) > 1:
        return "it started from other weights"
    return None


def _outline(model: ModelProto, free: set[str]) -> list[object]:
    graph = model.graph
    tensors = [_summary(tensor, free) for tensor in graph.initializer]
    return [list(graph.node), list(graph.input), list(model.functions), tensors]


def _recipe(model: ModelProto, free: set[str]) -> list[object]:
    stages: list[object] = [
        (
            copy_except(info.algorithm, "initializer"),
            [_summary(tensor, free) for tensor in info.algorithm.initializer],
            list(info.update_binding),
        )
        for info in model.training_info
    ]
    return [*stages, entry_of(model, STRAIGHT_THROUGH_KEY)]


def _summary(tensor: TensorProto, free: set[str]) -> tuple[object, ...]:
    values = None if tensor.name in free else hashlib.sha256(_contents(tensor)).digest()
    return tensor.name, tensor.data_type, list(tensor.dims), values


def _contents(tensor: TensorProto) -> bytes:
    """The same whichever field of the proto holds the values."""
    if tensor.data_type == TensorProto.STRING:
        return b"\0".join(tensor.string_data)
    return tensor.raw_data or numpy_helper.from_array(numpy_helper.to_array(tensor)).raw_data
