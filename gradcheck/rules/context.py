"""What a rule is given: the builder, and the operator call with its cotangents."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from gradcheck.graph import GraphBuilder, Node, Value, find_schema
from gradcheck.protos import default_attributes


@dataclass(frozen=True)
class Update:
    """A gradient that is zero but for a small part: `add(total)` gives the total with it added."""

    add: Callable[[Value], Value]


# One gradient per input, in order. None, or a list that ends early, means zero.
Gradients: TypeAlias = Value | Sequence[Value | None] | None


class Builder(GraphBuilder, ABC):
    """A graph builder that can also differentiate what it builds."""

    @abstractmethod
    def varying(self, nodes: Iterable[Node], wrt: Iterable[Value]) -> set[Value]:
        """The values that depend differentiably on `wrt`."""

    @abstractmethod
    def reaching(self, nodes: Sequence[Node], of: Iterable[Value]) -> set[Value]:
        """The values on which `of` depend differentiably."""

    @abstractmethod
    def backward(
        self,
        nodes: Sequence[Node],
        seeds: Sequence[tuple[Value, Value | None]],
        wrt: Sequence[Value],
        independent: Collection[Value] = (),
    ) -> list[Value | None]:
        """The gradients for `wrt` through `nodes`, from pairs of a value and its cotangent."""

    def vjp(
        self,
        function: Callable[..., Value | Sequence[Value | None]],
        inputs: Sequence[Value | None],
        cotangents: Sequence[Value | None],
        wanted: Sequence[bool] | None = None,
    ) -> list[Value | None]:
        """The gradients of `function(*inputs)`, a forward computation written with this builder.

        Whatever part of that computation the gradients do not need is dropped.
        """
        wanted = [True] * len(inputs) if wanted is None else wanted
        variables = {
            index: self.alias(x)
            for index, x in enumerate(inputs)
            if x is not None and wanted[index] and x.is_float
        }
        start = len(self.nodes)
        result = function(*(variables.get(index, x) for index, x in enumerate(inputs)))
        outputs = [result] if isinstance(result, Value) else result
        seeds = [(y, g) for y, g in zip(outputs, cotangents, strict=False) if y is not None]
        found = dict(
            zip(variables, self.backward(self.nodes[start:], seeds, [*variables.values()]), strict=True)
        )
        return [found.get(index) for index in range(len(inputs))]

    def pullback(self, function: Callable[[Value], Value], x: Value, cotangent: Value) -> Value:
        """`vjp` for a function of one value."""
        (gradient,) = self.vjp(function, [x], [cotangent])
        return self.zeros_like(x) if gradient is None else gradient


class Op:
    """One call of an operator on the way back. At least one output has a cotangent.

    An omitted input or output is None in `inputs` and `outputs`. A cotangent that is None is zero.
    """

    __slots__ = ("_builder", "cotangents", "inputs", "node", "outputs", "wanted")

    def __init__(
        self, builder: Builder, node: Node, cotangents: list[Value | None], wanted: list[bool]
    ) -> None:
        self._builder = builder
        self.node = node
        self.inputs: list[Value] = node.inputs  # type: ignore[assignment]
        self.outputs: list[Value] = node.outputs  # type: ignore[assignment]
        self.cotangents = cotangents
        self.wanted = wanted

    @property
    def name(self) -> str:
        """The operator's name."""
        return self.node.op_type

    @property
    def version(self) -> int:
        """The version of the operator's definition that is in force."""
        opset = self._builder.opsets[self.node.domain]
        schema = find_schema(self.name, opset, self.node.domain)
        return schema.since_version if schema else opset

    @property
    def attrs(self) -> dict[str, Any]:
        """The attributes, with the schema's defaults filled in. Text is `str`."""
        node = self.node
        return {**default_attributes(self.name, self._builder.opsets[node.domain], node.domain), **node.attrs}

    def attr(self, name: str, default: Any = None) -> Any:
        """One attribute, the schema's default for it, or else `default`."""
        return self.attrs.get(name, default)

    def input(self, index: int) -> Value | None:
        """An optional input."""
        return self.inputs[index] if index < len(self.inputs) else None

    def wants(self, index: int) -> bool:
        """Whether the gradient for an input will be used."""
        return index < len(self.wanted) and self.wanted[index]

    @property
    def output(self) -> Value:
        """The first output."""
        return self.outputs[0]

    @property
    def cotangent(self) -> Value:
        """The first output's cotangent."""
        return self.dense_cotangent(0)

    def cotangent_of(self, index: int) -> Value | None:
        """The cotangent of an optional output."""
        return self.cotangents[index] if index < len(self.cotangents) else None

    def dense_cotangent(self, index: int) -> Value:
        """An output's cotangent, as zeros if it has none."""
        found = self.cotangents[index]
        return self._builder.zeros_like(self.outputs[index]) if found is None else found

    def require_output(self, index: int) -> Value:
        """An optional output such as Dropout's mask, added to the forward node if it was omitted."""
        return self._builder.require_output(self.node, index)

    def through(self, forward: Callable[..., Value | Sequence[Value | None]]) -> list[Value | None]:
        """The gradients of `forward(*inputs)`, which computes this operator from simpler ones."""
        return self._builder.vjp(forward, self.inputs, self.cotangents, self.wanted)
