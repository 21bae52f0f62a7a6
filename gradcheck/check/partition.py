"""The conformance check for partitioned gradients."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from gradcheck.autodiff import STRAIGHT_THROUGH_KEY
from gradcheck.backends import Engine, open_backend
from gradcheck.check import pinning
from gradcheck.check.answers import REFUSALS, read_answer, weigh
from gradcheck.check.evidence import Evidence
from gradcheck.check.pieces import exposing
from gradcheck.check.training import loss_problem
from gradcheck.check.verdict import decide
from gradcheck.errors import GradcheckError
from gradcheck.graph import ModelSource, with_graph
from gradcheck.protos import copy_except, discard
from gradcheck.result import Result
from gradcheck.training import (
    CouplingError,
    FeedValidator,
    Group,
    Partitioned,
    initialize,
    load_training_model,
    open_group,
    stages_of,
    stop_dropout,
    variables_of,
)


def check_partition(
    training_model: ModelSource,
    feeds: Mapping[str, Any],
    *,
    ranks: int | Group | None = None,
    backend: object = "onnxruntime",
    seed: int = 0,
    raise_exception: bool = True,
) -> Result:
    """Check that the owners' gradients together are the finite-difference gradient of the whole batch.

    `ranks` is as for `Trainer`, and may be a group with a reduction of your own. Dropout is turned off.
    A model that couples the samples of a batch is `inconclusive`, and `Result.node` is the node that does.
    """
    group = open_group(ranks)
    owners: Mapping[str, int] = {}
    node = None
    with open_backend(backend, "lowered") as engine:
        try:
            evidence, owners = _gather(training_model, feeds, group, engine, seed)
        except CouplingError as error:
            evidence, node = Evidence(invalid=str(error)), error.node
        except REFUSALS as error:
            evidence = Evidence(refusal=error)
    result = replace(decide(evidence), node=node)
    if result.mismatch and result.mismatch.name in owners:
        where = f"rank {owners[result.mismatch.name]} of {group.size} owns this gradient"
        result = replace(result, message=f"{result.message}\n{where}")
    if raise_exception and not result:
        raise GradcheckError(result)
    return result


def _gather(
    source: ModelSource, feeds: Mapping[str, Any], group: Group, engine: Engine, seed: int
) -> tuple[Evidence, Mapping[str, int]]:
    """The evidence, and the rank that owns each gradient."""
    with group.together():
        model = copy_except(load_training_model(source))
        # An estimate is not the slope that differences measure.
        discard(model.metadata_props, lambda entry: entry.key == STRAIGHT_THROUGH_KEY)
    initialize(model, engine, group)
    with group.together():
        stop_dropout(model)
        for info in model.training_info:
            stop_dropout(holder := with_graph(model, info.algorithm))
            info.algorithm.CopyFrom(holder.graph)
        steps, state = stages_of(model), variables_of(model)
        checked = FeedValidator(model, steps).check(feeds)
    runner = Partitioned(steps, state, engine, group)
    loss, own = runner.gradients(checked)
    owners, step = runner.plan.owners, steps[0]
    gradients = {}
    for name, owner in owners.items():  # No rank sums a gradient that is zero by construction.
        mine = np.asarray(own.get(name, np.zeros_like(state[name])))
        gradients[name] = group.broadcast(mine, owner)

    problem = loss_problem(step, step.loss_model(), state | checked, seed)
    if deciding := pinning.deciding_values(problem):
        seen = engine.run(exposing(problem.model, deciding), problem.inputs)
        problem = pinning.following(problem, seen, {})
    answer = read_answer(problem, {str(step.loss): np.asarray(loss)}, gradients, problem.wrt)
    return weigh(problem, answer, problem.wrt), owners
