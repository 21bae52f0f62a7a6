"""Making the oracle take the backend's branches.

Rounding flips a few of a deep network's millions of Relu and MaxPool branches, and each backend draws its
own Dropout masks. With every branch pinned to the backend's, the network is smooth and the gradients agree.
"""

from collections.abc import Mapping

import onnx

from gradcheck.check.pieces import UntypedError, excerpt
from gradcheck.check.subject import Subject
from gradcheck.errors import InputError
from gradcheck.graph import all_names, used_names
from gradcheck.numeric import Array
from gradcheck.oracle import Evaluator, Value

# With fewer branches than this, inputs that keep clear of all of them are easy to find, and the judge can
# afford to treat each kink in full.
_MANY_BRANCHES = 2048


def is_deep(subject: Subject) -> bool:
    """Whether the subject has too many kinks inside to be judged without pins."""
    if not subject.is_compound or subject.function.cost < _MANY_BRANCHES:
        return False
    return sum(subject.branches[node.output[0]].size for node in _piecewise(subject)) > _MANY_BRANCHES


def _piecewise(subject: Subject) -> list[onnx.NodeProto]:
    return [node for node in subject.model.graph.node if node.output[0] in subject.branches]


def _drops(node: onnx.NodeProto, subject: Subject) -> bool:
    if node.op_type != "Dropout" or len(node.input) < 3 or not node.input[2]:
        return False
    return bool(subject.evaluator.run(subject.inputs, [node.input[2]])[node.input[2]].any())


def with_masks(subject: Subject, model: onnx.ModelProto) -> tuple[onnx.ModelProto, dict[str, str]]:
    """A pose in which every Dropout that drops has a mask output, and the masks' names by node."""
    positions = [index for index, node in enumerate(model.graph.node) if _drops(node, subject)]
    if not positions:
        return model, {}
    result, masks, taken = onnx.ModelProto(), {}, all_names(model.graph)
    result.CopyFrom(model)
    for node in (result.graph.node[index] for index in positions):
        if len(node.output) < 2 or not node.output[1]:
            name = f"{node.output[0]}_mask"
            while name in taken:
                name += "_"
            del node.output[1:]
            node.output.append(name)
        masks[node.output[0]] = node.output[1]
    return result, masks


def deciding_values(subject: Subject) -> list[str]:
    """The computed values on which branches depend."""
    nodes = [node for node in _piecewise(subject) if node.op_type != "Dropout"]
    return [name for node in nodes for name in used_names(node) if name in subject.computed]


def observed_branches(subject: Subject, observed: Mapping[str, Value]) -> dict[str, Array] | None:
    """The branches that follow from a backend's own values, or `None` if it did not show them all."""
    pins = {}
    for node in _piecewise(subject):
        if node.op_type == "Dropout":
            continue
        names, key = used_names(node), node.output[0]
        if any(name in subject.computed and name not in observed for name in names):
            return None
        values = subject.evaluator.run(subject.inputs, [x for x in names if x not in subject.computed])
        values |= {name: observed[name] for name in names if name in subject.computed}
        try:
            piece, feeds = excerpt(subject.model, [node], values, names, {})
            piece.graph.output.add(name=key)
            pins[key] = Evaluator(piece).branches(feeds)[key]
        except (InputError, UntypedError):
            return None
        if pins[key].shape != subject.branches[key].shape:
            return None
    return pins


def own_branches(subject: Subject) -> dict[str, Array]:
    """The oracle's own branches, as pins."""
    nodes = [node for node in _piecewise(subject) if node.op_type != "Dropout"]
    return {node.output[0]: subject.branches[node.output[0]] for node in nodes}
