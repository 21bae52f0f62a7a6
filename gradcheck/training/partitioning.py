"""The graph pass for partitioned gradients, as in the second stage of ZeRO.

Every rank holds all weights and a shard of the batch. Each weight has an owner, which alone gets its
gradient and keeps its optimizer state.
"""

import math
from collections.abc import Mapping
from functools import cached_property

from onnx import GraphProto, ModelProto, NodeProto, TypeProto, helper

from gradcheck.autodiff import lower
from gradcheck.errors import InputError
from gradcheck.graph import OWN_DOMAIN, all_names, extract, replace_nodes
from gradcheck.protos import (
    claim,
    copy_of,
    discard,
    make_gradient,
    named_by,
    producers_of,
    rename,
    trace,
    upstream,
)
from gradcheck.rules import Builder, Gradients, Op, rule
from gradcheck.training.coupling import refuse_coupling_operators
from gradcheck.training.stages import Stage


@rule("Replicated", domain=OWN_DOMAIN)
def replicated(b: Builder, op: Op) -> Gradients:
    """The identity on a weight that every rank holds. Its gradient is summed over the ranks, to the owner."""
    return b.op(
        "SumToOwner", op.cotangent, domain=OWN_DOMAIN, owner=op.attr("owner"), weight=op.attr("weight")
    )


def assign_owners(sizes: Mapping[str, int], ranks: int) -> dict[str, int]:
    """The largest weight first, each to the rank that has least so far."""
    loads, owners = [0] * ranks, {}
    for name in sorted(sizes, key=lambda name: -sizes[name]):
        owners[name] = rank = loads.index(min(loads))
        loads[rank] += sizes[name]
    return {name: owners[name] for name in sizes}


class Partition:
    """One step of training, divided among ranks."""

    def __init__(self, stage: Stage, ranks: int) -> None:
        _check_divisible(stage)
        refuse_coupling_operators(stage.loss_model())
        self._stage = stage
        shapes = {name: stage.variables[name].tensor_type.shape.dim for name in stage.gradients}
        sizes = {name: math.prod(dim.dim_value for dim in shape) for name, shape in shapes.items()}
        self.owners = assign_owners(sizes, ranks)
        """The rank that owns each weight."""
        taken = all_names(stage.model.graph)
        self.share = claim("batch_share", taken)
        """The input by which a rank scales its loss: for a mean, its part of the global sample count."""
        self.loss = claim("loss_share", taken)
        self._lowered = lower(self._marked(taken))
        self._sums = {
            _weight(node): node for node in self._lowered.graph.node if node.op_type == "SumToOwner"
        }
        self.parts = {weight: node.input[0] for weight, node in self._sums.items()}
        """One rank's contribution to each gradient."""
        self.sums = {weight: node.output[0] for weight, node in self._sums.items()}
        """Each whole gradient, which only its owner has."""
        producers, self._summed = producers_of(self._lowered.graph.node), {y: x for x, y in self.sums.items()}
        self._reads = {key: trace(producers, [value], self._summed) for key, value in stage.updates.items()}
        self.updaters = {key: self._updater(key) for key in stage.updates}
        """The rank that computes each variable's new value, or None if all do, as for the step count."""

    @cached_property
    def private(self) -> set[str]:
        """The variables that only their updater reads: the optimizer's state."""
        common = upstream(self._lowered.graph.node, [self.loss, *self.parts.values()]) | self.owners.keys()
        for key, names in self._reads.items():
            common |= {name for name in names if self.updaters.get(name) != self.updaters[key]}
        return {key for key, rank in self.updaters.items() if rank is not None and key not in common}

    def updates_of(self, rank: int) -> dict[str, str]:
        return {
            key: value for key, value in self._stage.updates.items() if self.updaters[key] in (rank, None)
        }

    def rank_model(self, rank: int) -> ModelProto:
        """What one rank computes, with `Replicated` and `SumToOwner` nodes where ranks meet.

        Its outputs are its share of the loss, and the gradients and new values of its own variables.
        """
        types = self._stage.variables
        own = {self.loss: self._loss_type}
        own |= {self.sums[name]: types[name] for name in self.sums if self.owners[name] == rank}
        own |= {value: types[key] for key, value in self.updates_of(rank).items()}
        # It takes part in the sums of the others too.
        model = extract(self._lowered, own | {value: types[name] for name, value in self.sums.items()})
        del model.graph.output[len(own) :]
        return model

    def backward_model(self, rank: int) -> ModelProto:
        """A rank's model up to the sums, in standard operators. It is the same for all ranks."""
        parts = {value: self._stage.variables[name] for name, value in self.parts.items()}
        return _standard(extract(self.rank_model(rank), {self.loss: self._loss_type} | parts))

    def update_model(self, rank: int) -> ModelProto:
        """A rank's model from the sums on, in standard operators."""
        types = self._stage.variables
        outputs = {value: types[key] for key, value in self.updates_of(rank).items()}
        sums = {value: types[name] for name, value in self.sums.items()}
        return _standard(extract(self.rank_model(rank), outputs, sums))

    @property
    def _loss_type(self) -> TypeProto:
        return helper.make_tensor_type_proto(
            self._stage.outputs[str(self._stage.loss)].tensor_type.elem_type, []
        )

    def _marked(self, taken: set[str]) -> ModelProto:
        """The step, with the loss scaled by the rank's share and computed from `Replicated` weights."""
        stage, model = self._stage, copy_of(self._stage.model)
        graph, loss = model.graph, str(stage.loss)
        shared = {name: claim(f"{name}_replicated", taken) for name in self.owners}
        needed = upstream(graph.node, [loss])
        forward = GraphProto(node=[node for node in graph.node if not needed.isdisjoint(node.output)])
        rest = [node for node in graph.node if needed.isdisjoint(node.output)]
        rename(forward, shared)
        marks = [
            helper.make_node("Replicated", [name], [shared[name]], domain=OWN_DOMAIN, owner=rank, weight=name)
            for name, rank in self.owners.items()
        ]
        scaling = [
            helper.make_node("ReduceSum", [loss], [summed := claim("loss_sum", taken)], keepdims=0),
            helper.make_node("Mul", [summed, self.share], [self.loss]),
        ]
        gradient = next(node for node in rest if node == stage.gradient_nodes[0])
        xs, zs = named_by(gradient, "xs"), [*named_by(gradient, "zs"), self.share]
        gradient.CopyFrom(make_gradient(xs, zs, self.loss, list(gradient.output), gradient.name))
        replace_nodes(graph, [*marks, *forward.node, *scaling, *rest])
        graph.input.append(helper.make_value_info(self.share, self._loss_type))
        graph.output.append(helper.make_value_info(self.loss, self._loss_type))
        graph.value_info.extend(
            helper.make_value_info(new, stage.variables[old]) for old, new in shared.items()
        )
        model.opset_import.append(helper.make_opsetid(OWN_DOMAIN, 1))
        return model

    def _updater(self, key: str) -> int | None:
        reads = self._reads[key]
        if samples := reads & self._stage.batch.keys():
            raise InputError(f"cannot partition: the update of {key!r} reads the batch ({min(samples)!r})")
        weights = sorted(self._summed[name] for name in reads if name in self._summed)
        if len({self.owners[name] for name in weights}) > 1:
            raise InputError(
                f"cannot partition: the update of {key!r} reads gradients that different ranks own "
                f"({', '.join(weights)}), as clipping by a global norm does"
            )
        return self.owners[weights[0]] if weights else None


def _check_divisible(stage: Stage) -> None:
    if (count := len(stage.gradient_nodes)) != 1:
        raise InputError(f"partitioning needs one Gradient node, and the step has {count}")
    (node,) = stage.gradient_nodes
    wanted = [x for x, y in zip(named_by(node, "xs"), node.output, strict=False) if y]
    if list(node.input) != named_by(node, "xs", "zs") or wanted != list(stage.gradients):
        raise InputError("partitioning needs a Gradient node that differentiates by the weights themselves")
    if named_by(node, "y") != [stage.loss]:
        raise InputError(f"partitioning needs a Gradient node of the loss, {stage.loss!r}")


def _weight(node: NodeProto) -> str:
    return next(attribute.s.decode() for attribute in node.attribute if attribute.name == "weight")


def _standard(model: ModelProto) -> ModelProto:
    for node in model.graph.node:
        if node.domain == OWN_DOMAIN:
            node.CopyFrom(helper.make_node("Identity", node.input, node.output))
    discard(model.opset_import, lambda entry: entry.domain == OWN_DOMAIN)
    return model
