"""Whether a loss can be put together from the losses of a batch's shards."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from onnx import ModelProto, NodeProto

from gradcheck.backends import RuntimeValue
from gradcheck.errors import InputError, UnsupportedError
from gradcheck.graph import used_names
from gradcheck.oracle import Evaluator
from gradcheck.protos import all_nodes, copy_of, uses_batch_statistics
from gradcheck.training.modes import stop_dropout

LossReduction = Literal["mean", "sum"]

# The probe splits this many samples into one and the rest, so that a mean of means shows too.
_PROBED_SAMPLES = 4
# The oracle works in float64, where another order of summation moves a value by far less than this.
_AGREEMENT = 1e-9
# The probe moves the weights by this much, because a layer that starts at zero hides all before it.
_NUDGE = 0.01


class CouplingError(InputError):
    """An operator makes one sample's loss depend on the others, so the batch cannot be sharded."""

    def __init__(self, node: NodeProto, how: str) -> None:
        self.node = node.name or node.output[0]
        super().__init__(
            f"cannot partition: the {node.op_type} that computes {node.output[0]!r} couples the samples of a "
            f"batch: {how}"
        )


def refuse_coupling_operators(model: ModelProto) -> None:
    """Refuse the operators that couple a batch by their definition, whatever one batch may show."""
    for node in all_nodes(model.graph, *model.functions):
        if uses_batch_statistics(node):
            raise CouplingError(node, "in training mode it normalises by the batch's statistics")
        if node.op_type in ("SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss"):
            attributes = {attribute.name: attribute for attribute in node.attribute}
            mean = "reduction" not in attributes or attributes["reduction"].s == b"mean"
            if mean and (any(node.input[2:]) or "ignore_index" in attributes):
                raise CouplingError(node, "its mean divides by a total that depends on the labels")


def find_reduction(
    model: ModelProto, values: Mapping[str, RuntimeValue], sharded: Collection[str], weights: Collection[str]
) -> LossReduction:
    """Whether the model's one output is a mean or a sum over the samples, by trying a few of them.

    `sharded` names the values that have two or more samples on axis 0.
    """
    model, rng = copy_of(model), np.random.default_rng(0)
    stop_dropout(model)
    feeds = {value.name: values[value.name] for value in model.graph.input if value.name in values}
    for name in sorted(feeds.keys() & weights):
        feeds[name] = feeds[name] + rng.uniform(0, _NUDGE, feeds[name].shape).astype(feeds[name].dtype)
    count = min(_PROBED_SAMPLES, *(len(values[name]) for name in sharded))
    cuts = slice(count), slice(1), slice(1, count)
    batches = [{name: x[cut] if name in sharded else x for name, x in feeds.items()} for cut in cuts]
    loss = model.graph.output[0].name
    try:
        evaluator = Evaluator(model)
        whole, first, rest = (np.sum(evaluator.run(batch, [loss])[loss]) for batch in batches)
    except (InputError, UnsupportedError) as error:
        raise InputError(f"cannot partition: the loss cannot be computed on a shard: {error}") from None
    if not np.isfinite([whole, first, rest]).all():
        raise InputError("cannot partition: the loss of the first samples is not finite")
    allowed = _AGREEMENT * (abs(first) + abs(rest))
    mean = abs((first + rest * (count - 1)) / count - whole) <= allowed
    if not mean and abs(first + rest - whole) > allowed:
        node = _first_coupling(model, evaluator, batches)
        raise CouplingError(node, "the loss of a batch is neither the mean nor the sum of its shards' losses")
    # A mean over a mask passes for a plain one as long as the probed samples have equally long masks.
    if divisors := _divisors_from_data(model, sharded):
        runs = [evaluator.run(batch, list(divisors)) for batch in batches]
        for name, node in divisors.items():
            if not _divides(*(run[name] for run in runs)):
                raise CouplingError(node, "it divides by a total that depends on all the samples' values")
    return "mean" if mean else "sum"


def _divisors_from_data(model: ModelProto, sharded: Collection[str]) -> dict[str, NodeProto]:
    """The divisors that depend on the samples' values, and not just on their number."""
    varying, found = set(sharded), {}
    for node in model.graph.node:
        if node.op_type not in ("Shape", "Size") and not varying.isdisjoint(used_names(node)):
            varying.update(node.output)
        if node.op_type in ("Div", "Reciprocal") and node.input[-1] in varying:
            found[node.input[-1]] = node
    return found


def _first_coupling(
    model: ModelProto, evaluator: Evaluator, batches: Sequence[dict[str, RuntimeValue]]
) -> NodeProto:
    """The first node whose values on the shards are not its values on the whole batch."""
    names = [name for node in model.graph.node for name in node.output if name]
    runs = [evaluator.run(batch, names) for batch in batches]
    for node in model.graph.node:
        if not all(_divides(*(run[name] for run in runs)) for name in node.output if name):
            return node
    return model.graph.node[-1]


def _divides(whole: Any, *shards: Any) -> bool:
    if not isinstance(whole, np.ndarray) or whole.dtype.kind != "f":
        return True
    if all(shard.shape == whole.shape for shard in shards):
        pairs = [(shard, whole) for shard in shards]
    else:  # Sorting makes it no matter on which axis the samples lie.
        pairs = [(np.sort(np.concatenate(shards, axis=None)), np.sort(whole, axis=None))]
    allowed = _AGREEMENT * np.abs(whole[np.isfinite(whole)]).max(initial=0)
    return all(a.shape == b.shape and np.allclose(a, b, 0, allowed, equal_nan=True) for a, b in pairs)
