"""A graph as a function of an engine's arrays."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from gradcheck.backends.tables.framework import Framework
from gradcheck.backends.tables.graph import TableGraph, TableNode
from gradcheck.backends.tables.rows import Row, Tensor, call_row, require

Tensors = dict[str, Tensor]


class TableProgram:
    """`function` takes the variables in `wrt` and returns the outputs in `of`.

    It stays the same object, so an engine that compiles it may keep the result.
    """

    def __init__(
        self,
        graph: TableGraph,
        rows: Mapping[str, Row],
        framework: Framework,
        wrt: Sequence[str],
        of: Sequence[str],
    ) -> None:
        self.graph, self.wrt, self.of = graph, list(wrt), list(of)
        self._rows, self._framework = rows, framework
        self.latest: Tensors = {}
        """Of a random graph: the values in its last run, which no second run would give again."""
        self.node: TableNode | None = None
        """The one whose row is running, or has raised."""

        def function(*variables: Tensor) -> list[Tensor]:
            return self.pick(self.run(dict(zip(self.wrt, variables, strict=True))), self.of)

        self.function: Callable[..., list[Tensor]] = function

    def run(self, variables: Tensors) -> Tensors:
        """The graph's values, and the gradients of the vjp inside it if there is one."""
        if (inner := self.graph.inner) is None:
            return self.forward(variables)

        def function(*moved: Tensor) -> list[Tensor]:
            values = self.forward(variables | dict(zip(inner.gradients, moved, strict=True)))
            return self.pick(values, list(inner.cotangents))

        inputs = self.pick(variables, list(inner.gradients))
        seeds = self.pick(variables, list(inner.cotangents.values()))
        outputs, gradients = self._framework.derive("vjp", function, inputs, seeds)
        values = dict(zip(inner.cotangents, outputs, strict=True))
        for (x, name), gradient in zip(inner.gradients.items(), gradients, strict=True):
            values[name] = self.tensor(np.zeros_like(self.graph.inputs[x])) if gradient is None else gradient
        return values

    def forward(self, variables: Tensors) -> Tensors:
        values = dict(variables)
        for node in self.graph.nodes:
            inputs = [
                self._value(values, name) if name and setting is None else setting
                for name, setting in zip(node.inputs, node.settings, strict=True)
            ]
            self.node = node
            results = call_row(self._rows[node.op], node, inputs, [name in values for name in node.inputs])
            values |= {name: y for name, y in zip(node.outputs, results, strict=False) if y is not None}
        self.node, self.latest = None, values if self.graph.is_random else {}
        return values

    def tensor(self, array: np.ndarray) -> Tensor:
        """As the engine's array."""
        try:
            return self._framework.array(np.array(array))
        except (TypeError, ValueError) as error:
            raise NotImplementedError(f"it takes no array of {array.dtype}: {error}") from None

    def pick(self, values: Tensors, names: Sequence[str]) -> list[Tensor]:
        return [self._value(values, name) for name in names]

    def _value(self, values: Tensors, name: str) -> Any:
        if name in values:
            return values[name]
        for node in self.graph.nodes:
            if name in node.outputs:
                require(False, f"output number {node.outputs.index(name) + 1} of {node.op}")
        return self.tensor(self.graph.inputs[name])
