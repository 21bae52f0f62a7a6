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
from gradcheck.protos import all_nodes, operator_of, required_inputs


@dataclass(frozen=True)
class KernelCheck:
    difference: str | None = None
    """That our outputs are not the kernels', so that no verdict on the gradients can be trusted."""
    note: str = ""
    """Why the kernels could not be asked."""


def against_kernels(problem: Problem, given: onnx.ModelProto, isolated: bool) -> KernelCheck:
    """Run the model as it was `given` on onnxruntime. The problem's model has the definitions written out."""
    try:
        problem.outputs  # noqa: B018
    except UnsupportedError:  # The check itself reports the operator that has no forward.
        return KernelCheck()
    defined = sorted(_operators(given) - _operators(problem.model))
    try:
        with open_backend("onnxruntime-noopt", isolated=isolated) as runtime:
            outputs = runtime.run(given, {name: problem.inputs[name] for name in required_inputs(given)})
    except REFUSALS as error:
        return KernelCheck(note=wording.kernels_not_run(defined, error))
    evidence = weigh_outputs(problem, outputs)
    ground = evidence.malformed or next((output for output in evidence.outputs if not output.cause), None)
    return KernelCheck(wording.wrong_definition(defined, ground) if ground else None)


def _operators(model: onnx.ModelProto) -> set[str]:
    return set(map(operator_of, all_nodes(model.graph, *model.functions)))
