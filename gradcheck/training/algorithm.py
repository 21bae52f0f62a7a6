"""Writing the `algorithm` graph of a training model."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TrainingInfoProto, TypeProto, helper, numpy_helper

from gradcheck.protos import claim


class Algorithm:
    """A `TrainingInfoProto` in the making. Its nodes mean the same at every opset from 14 on."""

    def __init__(self, taken: set[str]) -> None:
        self.info = TrainingInfoProto()
        self.graph = self.info.algorithm
        self.graph.name = "training"
        self.taken = taken

    def name(self, wish: str) -> str:
        return claim(wish, self.taken)

    def node(self, op_type: str, inputs: Sequence[str], output: str, **attributes: Any) -> str:
        """Add a node, and return the name that its output got."""
        output = self.name(output)
        self.graph.node.append(helper.make_node(op_type, inputs, [output], **attributes))
        return output

    def initializer(self, wish: str, value: NDArray[Any] | np.generic) -> str:
        self.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name := self.name(wish)))
        return name

    def output(self, name: str, type_: TypeProto) -> None:
        self.graph.output.append(helper.make_value_info(name, type_))

    def assign(self, key: str, value: str, type_: TypeProto) -> None:
        """After each step, the initializer `key` takes `value`."""
        self.output(value, type_)
        self.info.update_binding.add(key=key, value=value)
