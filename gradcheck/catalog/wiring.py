"""Other nodes around a case's graph, as a real model would have them."""

from collections.abc import Callable

import onnx
from onnx import helper

from gradcheck.catalog.case import Case
from gradcheck.protos import FLOAT_CODES, namer


def wire(case: Case, graph: onnx.GraphProto) -> None:
    """Add the nodes and outputs of `case.wiring` to a graph whose inputs and outputs are typed."""
    if case.wiring:
        _WIRINGS[case.wiring](case, graph)


def _shared(case: Case, graph: onnx.GraphProto) -> None:
    """The square comes first, so its backward reads the input last. So does the transpose's forward."""
    fresh = namer(graph)
    for info in graph.input:
        if info.name in case.shared:
            square, transposed = fresh(f"{info.name}_squared"), fresh(f"{info.name}_transposed")
            graph.node.insert(0, helper.make_node("Mul", [info.name, info.name], [square]))
            graph.node.append(helper.make_node("Transpose", [info.name], [transposed]))
            tensor = info.type.tensor_type
            shape = [dimension.dim_value for dimension in tensor.shape.dim]
            graph.output.append(helper.make_value_info(square, info.type))
            graph.output.append(helper.make_tensor_value_info(transposed, tensor.elem_type, shape[::-1]))


def _summed(case: Case, graph: onnx.GraphProto) -> None:
    fresh = namer(graph)
    for info in _float_outputs(graph):
        total = fresh(f"{info.name}_sum")
        graph.node.append(helper.make_node("ReduceSum", [info.name], [total], keepdims=0))
        info.CopyFrom(helper.make_tensor_value_info(total, info.type.tensor_type.elem_type, []))


def _twice(case: Case, graph: onnx.GraphProto) -> None:
    """Cotangents go by name, so the value needs a second one. An engine's Identity returns the same array."""
    fresh = namer(graph)
    for info in _float_outputs(graph):
        again = fresh(f"{info.name}_again")
        graph.node.append(helper.make_node("Identity", [info.name], [again]))
        graph.output.append(helper.make_value_info(again, info.type))


def _float_outputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    return [info for info in graph.output if info.type.tensor_type.elem_type in FLOAT_CODES.values()]


_WIRINGS: dict[str, Callable[[Case, onnx.GraphProto], None]] = {
    "shared": _shared,
    "summed": _summed,
    "twice": _twice,
}
