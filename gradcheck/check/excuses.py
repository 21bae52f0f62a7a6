"""Reasons, found in the forward model alone, why no backend could be expected to agree with the oracle."""

import numpy as np
import onnx

from gradcheck.check.leaves import leaves
from gradcheck.check.pieces import describe
from gradcheck.check.subject import Subject
from gradcheck.graph import all_graphs
from gradcheck.numeric import compare_outputs, is_float
from gradcheck.numeric.noise import LEAST_JITTER
from gradcheck.oracle import Evaluator

_RANDOM = ("Random", "Bernoulli", "Multinomial")
# Operators with an infinite slope: which input has it, and at what magnitude.
_SINGULAR = {
    **dict.fromkeys(("Sqrt", "Log", "Reciprocal", "Pow"), (0, 0.0)),
    **dict.fromkeys(("Asin", "Acos", "Acosh", "Atanh"), (0, 1.0)),
    "Div": (1, 0.0),
}


def forward_excuse(subject: Subject) -> str | None:
    """Why a backend's outputs may differ from the oracle's."""
    for node in (node for graph in all_graphs(subject.model.graph) for node in graph.node):
        if node.op_type.startswith(_RANDOM):
            return f"{node.op_type} draws other numbers on each backend; try feeding its output as an input"
        name = node.output[0]
        unpinned = node.op_type == "Dropout" and name not in subject.pins
        if unpinned and any(key.endswith(name) and not x.all() for key, x in subject.branches.items()):
            return "the backend's Dropout mask cannot be seen; try training_mode = false"
    if subject.pins or not subject.is_compound:
        return None
    ideal = leaves(Evaluator(subject.model, rounded=True).run(subject.inputs, subject.of))
    alike = ideal.keys() == subject.function.outputs.keys()
    if alike and compare_outputs(subject.function, ideal, subject.precision) is None:
        return None
    name = subject.precision.name
    return f"the model overflows or loses this output in {name} on any backend; try smaller inputs"


def rounding_excuse(subject: Subject) -> str | None:
    """Whether rounding decides the outputs themselves, as in a softmax whose whole row is masked."""
    function, precision = subject.function, subject.precision
    size = shift = 0.0
    for name, moved in function.jittered(0, LEAST_JITTER).outputs.items():
        output = function.outputs[name]
        finite = np.isfinite(output) & np.isfinite(moved)
        size = max(size, np.abs(output[finite]).max(initial=0.0))
        shift = max(shift, np.abs(moved[finite] - output[finite]).max(initial=0.0))
    # Outputs that cancel to zero are all rounding too, but their gradients can still be judged.
    lost = (
        size > LEAST_JITTER and shift * max(1.0, precision.eps / LEAST_JITTER) > precision.resolution * size
    )
    if not lost:
        return None
    return f"rounding in {precision.name} decides the outputs here; try inputs without huge offsets or masks"


def nan_excuse(subject: Subject) -> str | None:
    """Whether the chain rule multiplies zero by infinity between two nodes."""
    precision, varying = subject.precision, _varying(subject)
    nodes = [node for node in subject.model.graph.node if not varying.isdisjoint(node.input)]
    names = {name for node in nodes for name in (*node.input, node.output[0]) if name}
    values = subject.evaluator.run(subject.inputs, sorted(names))
    for node in nodes:
        output, given = values.get(node.output[0]), [values.get(name) for name in node.input]
        if not isinstance(output, np.ndarray) or not is_float(output.dtype):
            continue
        finite = all(isinstance(x, np.ndarray) and is_float(x.dtype) and np.isfinite(x).all() for x in given)
        if (finite and not (np.abs(output) <= precision.largest).all()) or _is_singular(subject, node, given):
            return (
                f"the {describe(node)} overflows or has an infinite slope, and the chain rule then gives NaN "
                "on any backend; try other inputs"
            )
    return None


def _is_singular(subject: Subject, node: onnx.NodeProto, given: list[object]) -> bool:
    if node.op_type not in _SINGULAR:
        return False
    index, where = _SINGULAR[node.op_type]
    near = np.abs(np.abs(np.asarray(given[index])) - where) <= max(
        subject.precision.smallest, where * subject.precision.eps / 2
    )
    if node.op_type == "Pow":
        exponent = np.asarray(given[1])
        near = near & (exponent < 1) & (exponent != 0)
    return bool(near.any())


def selects_past_infinity(subject: Subject) -> bool:
    """Whether a Where chooses between computed branches that are not finite. 0 × inf is then a convention."""
    choices = {x for node in subject.model.graph.node if node.op_type == "Where" for x in node.input[1:]}
    values = subject.evaluator.run(subject.inputs, sorted(choices & _varying(subject) & subject.computed))
    return not all((np.abs(value) <= subject.precision.largest).all() for value in values.values())


def _varying(subject: Subject) -> set[str]:
    varying = set(subject.wrt)
    for node in subject.model.graph.node:
        if not varying.isdisjoint(node.input):
            varying.update(node.output)
    return varying
