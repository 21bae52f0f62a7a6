"""Holding our definitions of other domains' operators against the kernels that they stand for.

The oracle and the rules read the same definition, so a wrong one would pass our own check.
"""

from dataclasses import dataclass

import onnx

from gradcheck.backends import open_backend
from gradcheck.check import wording
from gradcheck.check.answers import REFUSALS, weigh_outputs
from gradcheck.check.problem import Problem
from gradcheck.errors import UnsupportedError
from gradcheck.protos import (
    RUNTIME_DOMAIN,
    all_nodes,
    copy_of,
    operator_of,
    remove_attribute,
    required_inputs,
)


@dataclass(frozen=True)
class KernelCheck:
    difference: str | None = None
    """That our outputs are not the kernels', so that no verdict on the gradients can be trusted."""
    note: str = ""
    """Why the kernels could not be asked."""


def against_kernels(problem: Problem, given: onnx.ModelProto) -> KernelCheck:
    """Run the model as it was `given` on onnxruntime. The problem's model has the definitions written out."""
    try:
        problem.outputs  # noqa: B018
    except UnsupportedError:  # The check itself reports the operator that has no forward.
        return KernelCheck()
    defined = sorted(_operators(given) - _operators(problem.model))
    try:
        # Some of these kernels end the process, as on an empty batch.
        with open_backend("onnxruntime-noopt", isolated=True) as runtime:
            outputs = runtime.run(
                _at_full_accuracy(given), {name: problem.inputs[name] for name in required_inputs(given)}
            )
    except REFUSALS as error:
        return KernelCheck(note=wording.kernels_not_run(defined, error))
    evidence = weigh_outputs(problem, outputs)
    ground = evidence.malformed or next((output for output in evidence.outputs if not output.cause), None)
    return KernelCheck(wording.wrong_definition(defined, ground) if ground else None)


def _at_full_accuracy(model: onnx.ModelProto) -> onnx.ModelProto:
    """MatMulNBits's `accuracy_level` allows a kernel to round its input, and is no part of the function."""
    exact = copy_of(model)
    for node in all_nodes(exact.graph, *exact.functions):
        if node.domain == RUNTIME_DOMAIN:
            remove_attribute(node, "accuracy_level")
    return exact


def _operators(model: onnx.ModelProto) -> set[str]:
    return set(map(operator_of, all_nodes(model.graph, *model.functions)))
