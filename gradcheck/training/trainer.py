"""`Trainer`: runs a model's `training_info` on a backend."""

import math
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

from gradcheck.autodiff import STRAIGHT_THROUGH_KEY, lower
from gradcheck.backends import Engine, open_backend
from gradcheck.errors import InputError
from gradcheck.graph import (
    MAX_INLINE_BYTES,
    STEPS_KEY,
    ModelSource,
    Type,
    check_training_info,
    initializers_of,
    load_model,
    save_model,
    steps_of,
    with_graph,
)
from gradcheck.protos import copy_except, copy_of, discard
from gradcheck.training.checkpoints import EPOCHS_KEY, ORIGIN_KEY, PROGRESS_KEYS, origin_of
from gradcheck.training.feeds import FeedValidator
from gradcheck.training.groups import Group, open_group
from gradcheck.training.modes import switch_to_inference
from gradcheck.training.running import SelectiveSession, Stepper, TrainingState, Unpartitioned, assigned
from gradcheck.training.stages import stages_of

FilePath = str | os.PathLike[str]


class Trainer:
    """Trains a model that has `training_info`, on any backend that runs standard operators.

    `ranks` partitions the gradients among that many ranks in this process. Under `mpiexec` each process is
    one rank unless `ranks` is 1, and all of them must make the same calls with the same batches.
    """

    def __init__(
        self,
        training_model: ModelSource,
        backend: object = "onnxruntime",
        *,
        ranks: int | Group | None = None,
    ) -> None:
        self._group = group = open_group(ranks)
        with group.together():
            model = copy_of(load_training_model(training_model))
            self.steps = steps_of(model)
            """How many steps have been taken, those before a checkpoint included."""
            self._origin = origin_of(model)
            discard(model.metadata_props, lambda entry: entry.key in PROGRESS_KEYS)
            self._engine = open_backend(backend, "lowered")
        initialize(model, self._engine, group)
        with group.together():
            if not (stages := stages_of(model)):
                raise InputError("the model's training_info has no algorithm: a step would do nothing")
            self._validator = FeedValidator(model, stages)
            self.has_loss = any(stage.loss for stage in stages)
            """Whether the algorithm computes a loss. Without one, `step` returns NaN."""
            state = variables_of(model)
            self.weights = {name: state[name].shape for stage in stages for name in stage.gradients}
            """The shape of each variable that gets a gradient."""
            self._loss_model = next((stage.loss_model() for stage in stages if stage.loss), None)
            self._evaluation: SelectiveSession | None = None
        for tensor in _variable_tensors(model):  # From here on the stepper alone holds their values.
            tensor.CopyFrom(TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims))
        self._model = copy_of(model)  # Protobuf frees memory only with the whole message.
        self._stepper: Stepper
        if group.size == 1:
            self._stepper = Unpartitioned(stages, state, self._engine)
        else:
            from gradcheck.training.ranks import Partitioned

            self._stepper = Partitioned(stages, state, self._engine, group)

    @property
    def inputs(self) -> Mapping[str, Type]:
        """The `dtype` and `shape` of everything that a step must be fed."""
        return dict(self._validator.required)

    @property
    def rank(self) -> int:
        """This process's rank under `mpiexec`, and otherwise 0."""
        return self._group.local[0]

    def check(self, feeds: Mapping[str, Any]) -> None:
        """Raise the `InputError` that a step would for these feeds, without taking one."""
        self._validator.check(feeds)

    def step(self, feeds: Mapping[str, Any]) -> float:
        """Train on one batch, and return its loss before the update.

        A step that raises changes nothing. A loss or a new value that is not finite is a `NotFiniteError`.
        """
        with self._group.together():
            checked = self._validator.check(feeds)
        loss = self._stepper.step(checked)
        self.steps += 1
        return loss

    def evaluate(self, feeds: Mapping[str, Any]) -> float:
        """The loss of one batch, with no update. As in `export`, Dropout is off and statistics are fixed."""
        with self._group.together():
            checked = self._validator.check(feeds)
        state = self._stepper.state()
        with self._group.together():
            if self._evaluation is None:
                if self._loss_model is None:
                    raise InputError("the model's algorithm computes no loss to evaluate")
                switch_to_inference(self._loss_model)
                self._evaluation = SelectiveSession(self._engine, lower(self._loss_model))
            (loss,) = self._evaluation.run({**checked, **state}).values()
        return float(np.sum(np.asarray(loss, np.float64)))

    def state(self) -> TrainingState:
        """A copy of every initializer that training changes: weights, statistics and optimizer state."""
        return {name: value.copy() for name, value in self._stepper.state().items()}

    def checkpoint(self) -> ModelProto:
        """The training model as it now stands. A `Trainer` of it goes on where this one is."""
        model, state = copy_of(self._model), self._stepper.state()
        for tensor in _variable_tensors(model):
            _store(tensor, state[tensor.name])
        model.metadata_props.add(key=STEPS_KEY, value=str(self.steps))
        if self._origin:
            model.metadata_props.add(key=ORIGIN_KEY, value=self._origin)
        return model

    def save(self, path: FilePath, *, epochs: int | None = None) -> None:
        """Write `checkpoint()` atomically, unless a later one is there. Under `mpiexec`, rank 0 writes.

        `epochs` is how many are complete, for `gradcheck train` to go on from.
        """
        model = self.checkpoint()
        if epochs is not None:
            model.metadata_props.add(key=EPOCHS_KEY, value=str(epochs))
        graphs = [model.graph, *(info.algorithm for info in model.training_info)]
        if sum(_size(tensor) for graph in graphs for tensor in graph.initializer) > MAX_INLINE_BYTES:
            raise InputError(f"cannot write {path}: weights and optimizer state exceed protobuf's 2 GB")
        self._write(model, path)

    def export(self, path: FilePath | None = None) -> ModelProto:
        """The trained inference model, which is also written to `path` if that is given.

        BatchNormalization uses its running statistics in it, and Dropout is off.
        """
        model, state = copy_except(self._model, "training_info"), self._stepper.state()
        for tensor in model.graph.initializer:
            if tensor.name in state:
                _store(tensor, state[tensor.name])
        switch_to_inference(model)
        model = lower(model)
        discard(model.metadata_props, lambda entry: entry.key == STRAIGHT_THROUGH_KEY)
        if path is not None:
            self._write(model, path)
        return model

    def _write(self, model: ModelProto, path: FilePath) -> None:
        with self._group.together():
            if self.rank == 0:
                save_model(model, path)


def load_training_model(source: ModelSource) -> ModelProto:
    model = load_model(source)
    if not model.training_info:
        raise InputError("the model has no training_info; add it with gradcheck.training_model(model)")
    check_training_info(model)
    return model


def initialize(model: ModelProto, engine: Engine, group: Group) -> None:
    """Run the initialization graphs, and put their results in their place. All ranks take rank 0's."""
    for info in model.training_info:
        if info.initialization_binding:
            tensors, values = initializers_of(model, info), {}
            with group.together():
                results = engine.run(lower(with_graph(model, info.initialization)), {})
                for entry in info.initialization_binding:
                    old = _load(tensors[entry.key])
                    values[entry.key] = assigned(entry.key, old, results.get(entry.value))
            for key, value in values.items():
                _store(tensors[key], group.broadcast(value, 0))
        info.ClearField("initialization")
        info.ClearField("initialization_binding")


def variables_of(model: ModelProto) -> TrainingState:
    """The stored value of each initializer that training changes."""
    return {tensor.name: _load(tensor) for tensor in _variable_tensors(model)}


def _variable_tensors(model: ModelProto) -> Iterator[TensorProto]:
    for info in model.training_info:
        tensors = initializers_of(model, info)
        yield from (tensors[entry.key] for entry in info.update_binding)


def _load(tensor: TensorProto) -> Any:
    try:
        return numpy_helper.to_array(tensor)
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(f"the initializer {tensor.name!r} is not valid: {error}") from None


def _store(tensor: TensorProto, value: Any) -> None:
    tensor.CopyFrom(numpy_helper.from_array(value, tensor.name))


def _size(tensor: TensorProto) -> int:
    return math.prod(tensor.dims) * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
