"""The one search for the node at fault. Its callers say what it means for a node to fail."""

from collections.abc import Callable, Iterable, Sequence

import onnx

from gradcheck.check.problem import RuntimeValues
from gradcheck.oracle import Call, Evaluator
from gradcheck.protos import output_names


def calls_of(
    model: onnx.ModelProto, feeds: RuntimeValues, wrt: Sequence[str] = (), of: Sequence[str] | None = None
) -> list[Call]:
    """Each run of a node that reads anything, at any depth, with a right backend's values."""
    trace = Evaluator(model, rounded=True).trace(
        feeds, wrt, output_names(model) if of is None else of, keep=True
    )
    return [call for call in trace.calls if call.inputs]


def node_at_fault(
    suspects: Iterable[Call],
    calls: Sequence[Call],
    fails: Callable[[Call], bool],
    fails_inside: Callable[[Call], bool] | None = None,
) -> list[Call]:
    """The first suspect that fails, followed into its subgraphs or its function among `calls`.

    It gives the innermost node that fails and then those that hold it, or nothing.
    """
    for call in suspects:
        if fails(call):
            return [*node_at_fault(call.children(calls), calls, fails_inside or fails), call]
    return []
