"""A program: a few operations on matrices, and the point at which they are differentiated."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np

FLOAT64, FLOAT32, FLOAT16, BFLOAT16 = map(np.dtype, (np.float64, np.float32, np.float16, ml_dtypes.bfloat16))


def eps(dtype: np.dtype) -> float:
    return float(ml_dtypes.finfo(dtype).eps)


@dataclass(frozen=True)
class Node:
    name: str
    op: str
    operands: tuple[str, ...]
    dtype: np.dtype
    settings: Mapping[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        arguments = [*self.operands, *(f"{key}={value}" for key, value in self.settings.items())]
        return f"{self.name} = {self.op}({', '.join(arguments)})"


@dataclass
class Program:
    """Values are named. The methods that add one return its name."""

    inputs: dict[str, np.ndarray] = field(default_factory=dict)
    constants: dict[str, np.ndarray] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)

    def input(self, values: np.ndarray, dtype: np.dtype) -> str:
        name = f"x{len(self.inputs)}"
        self.inputs[name] = values.astype(dtype)
        return name

    def constant(self, values: Any, dtype: np.dtype) -> str:
        name = f"c{len(self.constants)}"
        self.constants[name] = np.atleast_2d(values).astype(dtype)
        return name

    def add(self, op: str, *operands: Any, **settings: Any) -> str:
        """An operand that is not a name becomes a constant, of the type of the last one that is."""
        dtype = self.dtype([operand for operand in operands if isinstance(operand, str)][-1])
        names = [value if isinstance(value, str) else self.constant(value, dtype) for value in operands]
        self.nodes.append(Node(f"v{len(self.nodes)}", op, tuple(names), settings.get("to", dtype), settings))
        return self.nodes[-1].name

    def dtype(self, name: str) -> np.dtype:
        return (self.inputs | self.constants | {node.name: node for node in self.nodes})[name].dtype

    def sources(self, names: Iterable[str]) -> set[str]:
        """These values, and all that they are computed from."""
        found = set(names)
        for node in reversed(self.nodes):
            if node.name in found:
                found.update(node.operands)
        return found

    def coarsest(self, name: str) -> np.dtype:
        """The coarsest type among the values behind the outputs that this input feeds."""
        behind = self.sources(output for output in self.outputs if name in self.sources([output]))
        dtypes = [self.dtype(value) for value in {name, *behind}]
        dtypes += [node.settings.get("via", node.dtype) for node in self.nodes if node.name in behind]
        return max((dtype for dtype in dtypes if dtype.kind != "b"), key=eps)

    def run(self, operations: Mapping[str, Callable[..., Any]], given: Mapping[str, Any]) -> dict[str, Any]:
        """Every value, from the inputs and constants as some library's arrays."""
        values = dict(given)
        for node in self.nodes:
            values[node.name] = operations[node.op](
                *(values[name] for name in node.operands), **node.settings
            )
        return values

    def __str__(self) -> str:
        lines = [
            f"{name}: {array.dtype}{list(array.shape)} = {array.tolist() if array.size <= 16 else '...'}"
            for name, array in (self.inputs | self.constants).items()
        ]
        return "\n".join([*lines, *map(str, self.nodes), f"return {', '.join(self.outputs)}"])
