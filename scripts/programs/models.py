"""A program as an ONNX model."""

from collections.abc import Mapping

import numpy as np
import onnx
from onnx import helper, numpy_helper

from programs.operations import MOST_STEPS, middle
from programs.program import Node, Program

_NAMES = {"matmul": "MatMul", "maximum": "Max"}
_SORT = """{y}_k = Constant<value_ints = [{columns}]>()
           {y}_sorted, {y}_order = TopK<axis = 1, largest = 0>({0}, {y}_k)
"""
# The operations that are more than one node without attributes. `y` is the result.
_TEXTS = {
    "cast": "{y} = Cast<to = {type}>({0})",
    "autocast_matmul": """{y}_a = Cast<to = {via}>({0})
                          {y}_b = Cast<to = {via}>({1})
                          {y}_product = MatMul({y}_a, {y}_b)
                          {y} = Cast<to = {type}>({y}_product)""",
    "sum": """{y}_axes = Constant<value_ints = [1]>()
              {y} = ReduceSum({0}, {y}_axes)""",
    "max": """{y}_axes = Constant<value_ints = [1]>()
              {y} = ReduceMax({0}, {y}_axes)""",
    "clip": """{y}_low = Squeeze({1})
               {y}_high = Squeeze({2})
               {y} = Clip({0}, {y}_low, {y}_high)""",
    "sort": _SORT + "{y} = Identity({y}_sorted)",
    "median": _SORT
    + """{y}_rank = Constant<value_ints = [{middle}]>()
         {y} = Gather<axis = 1>({y}_sorted, {y}_rank)""",
    # Cramer's rule, for three unknowns.
    "solve": """{y}_column = Constant<value = bool[3, 1, 3] {{1, 0, 0, 0, 1, 0, 0, 0, 1}}>()
                {y}_replaced = Where({y}_column, {1}, {0})
                {y}_above = Det({y}_replaced)
                {y}_below = Det({0})
                {y}_flat = Div({y}_above, {y}_below)
                {y}_axes = Constant<value_ints = [1]>()
                {y} = Unsqueeze({y}_flat, {y}_axes)""",
    # A model has no custom derivative, so its gradient is that of the iteration.
    "fixed_point": """{y}_most = Constant<value_int = {most}>()
                      {y}_start = Constant<value = bool {{1}}>()
                      {y}_quarter = Constant<value = {text_type} {{0.25}}>()
                      {y}_tolerance = Constant<value = {text_type} {{{tolerance:e}}}>()
                      {y} = Loop({y}_most, {y}_start, {0}) <body = step (
                          int64 count, bool going, {text_type}{shape} old
                      ) => (bool moving, {text_type}{shape} new) {{
                          sine = Sin(old)
                          pull = Mul(sine, {y}_quarter)
                          new = Add({0}, pull)
                          change = Sub(new, old)
                          distance = Abs(change)
                          furthest = ReduceMax<keepdims = 0>(distance)
                          moving = GreaterOrEqual(furthest, {y}_tolerance)
                      }}>""",
}


def _text(node: Node, shape: tuple[int, ...]) -> str:
    """`shape` is that of the first operand."""
    if node.op not in _TEXTS:
        return f"{node.name} = {_NAMES.get(node.op, node.op.capitalize())}({', '.join(node.operands)})"
    element_type = helper.np_dtype_to_tensor_dtype(node.dtype)
    return _TEXTS[node.op].format(
        *node.operands,
        y=node.name,
        type=element_type,
        text_type=onnx.TensorProto.DataType.Name(element_type).lower(),
        via=helper.np_dtype_to_tensor_dtype(node.settings.get("via", node.dtype)),
        tolerance=node.settings.get("tolerance"),
        shape=list(shape),
        columns=shape[1],
        middle=middle(shape),
        most=MOST_STEPS,
    )


def as_model(program: Program, values: Mapping[str, np.ndarray]) -> onnx.ModelProto:
    """`values` are those of one run, and give the shapes."""

    def declared(name: str) -> onnx.ValueInfoProto:
        element_type = helper.np_dtype_to_tensor_dtype(values[name].dtype)
        return helper.make_tensor_value_info(name, element_type, values[name].shape)

    body = "\n".join(_text(node, values[node.operands[0]].shape) for node in program.nodes)
    graph = onnx.parser.parse_graph(f"program () => () {{ {body} }}")
    graph.input.extend(map(declared, program.inputs))
    graph.output.extend(map(declared, program.outputs))
    graph.initializer.extend(
        numpy_helper.from_array(array, name) for name, array in program.constants.items()
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 24)], ir_version=11)
