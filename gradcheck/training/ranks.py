"""Training with partitioned gradients: the ranks of this process, and their exchanges with the others."""

from collections.abc import Mapping, Sequence

import numpy as np
from onnx import helper

from gradcheck.backends import Engine, RuntimeValue
from gradcheck.errors import InputError
from gradcheck.training.coupling import LossReduction, find_reduction
from gradcheck.training.groups import Array, Group
from gradcheck.training.partitioning import Partition
from gradcheck.training.running import SelectiveSession, TrainingState, assigned, require_finite
from gradcheck.training.stages import Stage


class Partitioned:
    """Every process is given the whole batch, and each rank takes its shard of it."""

    def __init__(self, stages: Sequence[Stage], state: TrainingState, engine: Engine, group: Group) -> None:
        self._group = group
        self._reduction: LossReduction | None = None
        with group.together():
            if len(stages) != 1:
                raise InputError(f"partitioning needs one stage of training, and the model has {len(stages)}")
            (stage,) = stages
            self.plan = plan = Partition(stage, group.size)
            self._forward = stage.loss_model()
            loss_type = self._forward.graph.output[0].type
            self._dtype = helper.tensor_dtype_to_np_dtype(loss_type.tensor_type.elem_type)
            self._sharded = _batched_inputs(stage)
            self._backward = SelectiveSession(engine, plan.backward_model(group.local[0]))
            self._updates = {
                rank: SelectiveSession(engine, plan.update_model(rank))
                for rank in group.local
                if plan.updates_of(rank)
            }
        self._forms = {name: (value.shape, value.dtype) for name, value in state.items()}
        self._common = {name: value for name, value in state.items() if name not in plan.private}
        self.private = {
            rank: {name: state[name] for name in plan.private if plan.updaters[name] == rank}
            for rank in group.local
        }
        """The optimizer state of each local rank."""

    def gradients(self, feeds: Mapping[str, RuntimeValue]) -> tuple[float, TrainingState]:
        """The loss of the whole batch, and the gradients of the weights that local ranks own."""
        group, plan = self._group, self.plan
        with group.together():
            count = self._count(feeds)
            if self._reduction is None and count > 1:
                values = {**self._common, **feeds}
                self._reduction = find_reduction(self._forward, values, self._sharded, plan.owners)
            results = {rank: self._contribution(feeds, count, rank) for rank in group.local}
        first = int(group.broadcast(np.array(count), 0))
        with group.together():
            if count != first:
                raise InputError(
                    f"rank 0 was given {first} samples and this rank {count}; each takes the whole batch"
                )
        gradients = {}
        for weight, name in plan.parts.items():
            whole = group.reduce(
                {rank: outputs[name] for rank, outputs in results.items()}, plan.owners[weight]
            )
            if whole is not None:
                gradients[weight] = whole
        # Broadcasts alone, so that a faulty `reduce` shows as what it is: a wrong gradient.
        losses = (
            np.array(results[r][plan.loss] if r in results else 0, np.float64) for r in range(group.size)
        )
        return float(sum(group.broadcast(loss, rank) for rank, loss in enumerate(losses))), gradients

    def step(self, feeds: Mapping[str, RuntimeValue]) -> float:
        group, plan = self._group, self.plan
        loss, gradients = self.gradients(feeds)
        common, private = dict(self._common), {rank: dict(private) for rank, private in self.private.items()}
        with group.together():
            require_finite(loss, {}, {})
            for rank, session in self._updates.items():
                own = {
                    plan.sums[name]: gradient
                    for name, gradient in gradients.items()
                    if plan.owners[name] == rank
                }
                results = session.run({**feeds, **self._common, **self.private[rank], **own})
                for key, value in plan.updates_of(rank).items():
                    store = private[rank] if key in plan.private else common
                    store[key] = assigned(key, store[key], results.get(value))
                require_finite(None, self.private[rank], private[rank])
            require_finite(None, self._common, common)
        for key, updater in plan.updaters.items():
            if updater is not None and key not in plan.private:
                common[key] = group.broadcast(common[key], updater)
        self._common, self.private = common, private
        return loss

    def state(self) -> TrainingState:
        """All variables, gathered from their owners."""
        state = {}
        for name, form in self._forms.items():
            if (rank := self.plan.updaters[name]) is None or name in self._common:
                state[name] = self._common[name]
            else:
                mine = self.private[rank][name] if rank in self.private else np.empty(*form)
                state[name] = self._group.broadcast(mine, rank)
        return state

    def _count(self, feeds: Mapping[str, RuntimeValue]) -> int:
        lengths = {name: len(feeds[name]) for name in self._sharded}
        if len(set(lengths.values())) > 1:
            listed = ", ".join(f"{length} in {name!r}" for name, length in lengths.items())
            raise InputError(f"cannot shard the batch along axis 0, which has the size {listed}")
        return lengths[self._sharded[0]]

    def _contribution(self, feeds: Mapping[str, RuntimeValue], count: int, rank: int) -> Mapping[str, Array]:
        """One rank's share of the loss and of each gradient."""
        plan, size = self.plan, self._group.size
        start, stop = count * rank // size, count * (rank + 1) // size
        if start == stop:
            zeros = {name: np.zeros(*self._forms[weight]) for weight, name in plan.parts.items()}
            return {plan.loss: np.zeros(()), **zeros}
        shard = {name: feeds[name][start:stop] for name in self._sharded}
        share = np.array(1 if self._reduction == "sum" else (stop - start) / count, self._dtype)
        results = self._backward.run({**feeds, **shard, **self._common, plan.share: share})
        for weight, name in plan.parts.items():  # MPI would read past a buffer of another size.
            assigned(f"the gradient of {weight}", self._common[weight], results.get(name))
        return results


def _batched_inputs(stage: Stage) -> list[str]:
    """The inputs whose first size is symbolic. The others go whole to every rank."""
    names = [name for name, type_ in stage.batch.items() if type_.tensor_type.shape.dim[0].dim_value <= 0]
    if not names:
        raise InputError("cannot partition: no input has a symbolic size on axis 0, so a shard would not fit")
    return names
