"""The graph as plain Python objects: cheap to make, and turned into protos only if they stay live."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
import onnx
from numpy.typing import NDArray

from gradcheck.errors import InputError
from gradcheck.protos import FLOATS

# A size, the name of a size (equal names are equal sizes), or nothing known.
Dim: TypeAlias = int | str | None
Shape: TypeAlias = tuple[Dim, ...]
DType: TypeAlias = np.dtype[Any]
Operand: TypeAlias = "Value | float | NDArray[Any]"

BOOL: DType = np.dtype(np.bool_)
INT64: DType = np.dtype(np.int64)
FLOAT32: DType = np.dtype(np.float32)


class Type(NamedTuple):
    """A tensor's type, inside `containers` such as ("optional", "sequence"), outermost first."""

    dtype: DType | None = None
    shape: Shape | None = None
    containers: tuple[str, ...] = ()

    def inside(self, container: str) -> Type:
        """The type of a sequence or an optional of this type."""
        return Type(self.dtype, self.shape, (container, *self.containers))

    @property
    def element(self) -> Type:
        """The type of what this sequence or optional holds."""
        return Type(self.dtype, self.shape, self.containers[1:])


class Owner(Protocol):
    """What values, and the code that reads and writes them, ask of the builder that they belong to."""

    opsets: dict[str, int]

    def op(self, op_type: str, /, *inputs: Any) -> Value: ...
    def infer(self, value: Value) -> Type: ...
    def note_constants(self, node: Node) -> None: ...
    def fresh_name(self, stem: str) -> str: ...


def _operator(op_type: str, *, reflected: bool = False) -> Callable[[Value, Operand], Value]:
    """A method for one of Python's binary operators."""
    if reflected:
        return lambda self, other: self.builder.op(op_type, other, self)
    return lambda self, other: self.builder.op(op_type, self, other)


class Value:
    """One edge of a graph. Arithmetic, comparisons and `& | ~` add nodes; `==` is identity.

    `const` is the value where it is fixed. `stored` is also set for small float initializers, which training
    may change: read it only for settings such as Resize's scales. `items` are the sizes in a shape vector.
    """

    __slots__ = ("builder", "const", "items", "known", "name", "node", "stored")
    __array_ufunc__ = None  # Makes `np.float32(2) * value` reach `__rmul__`.

    def __init__(
        self, builder: Owner, known: Type | None = None, name: str | None = None, node: Node | None = None
    ) -> None:
        self.builder = builder
        self.known = known
        self.name = name
        self.node = node
        self.const: NDArray[Any] | None = None
        self.stored: NDArray[Any] | None = None
        self.items: Shape | None = None

    @property
    def type(self) -> Type:
        """The type, inferred on first use."""
        return self.known or self.builder.infer(self)

    @property
    def dtype(self) -> DType:
        """The element type."""
        if (dtype := self.type.dtype) is None:
            raise InputError(f"the element type of {self} is unknown; declare it in the model's value_info")
        return dtype

    @property
    def shape(self) -> Shape | None:
        """The sizes as far as they are known, or None if not even the rank is."""
        return self.type.shape

    @property
    def static_shape(self) -> tuple[int, ...] | None:
        """The shape, if every size is a number."""
        shape = self.type.shape
        return None if shape is None or any(type(size) is not int for size in shape) else shape  # type: ignore[return-value]

    @property
    def rank(self) -> int:
        """The number of axes. A rule that asks for it cannot serve a value of unknown rank."""
        if (shape := self.type.shape) is None:
            raise InputError(f"the rank of {self} is unknown; declare its shape (sizes may be symbolic)")
        return len(shape)

    @property
    def is_float(self) -> bool:
        """Whether the value can carry a gradient. One of unknown type might."""
        dtype = self.type.dtype
        return dtype is None or dtype in FLOATS

    def __repr__(self) -> str:
        return repr(self.name) if self.name else f"an output of {self.node.op_type if self.node else '?'}"

    def __bool__(self) -> bool:
        raise TypeError("a Value has no truth before run time; test `is None`, or select with Where")

    def __add__(self, other: Operand) -> Value:
        return self if _is(other, 0) else self.builder.op("Add", self, other)

    def __sub__(self, other: Operand) -> Value:
        return self if _is(other, 0) else self.builder.op("Sub", self, other)

    def __mul__(self, other: Operand) -> Value:
        return self if _is(other, 1) else self.builder.op("Mul", self, other)

    def __truediv__(self, other: Operand) -> Value:
        return self if _is(other, 1) else self.builder.op("Div", self, other)

    def __floordiv__(self, other: Operand) -> Value:
        return self if _is(other, 1) else (self - self % other) / other  # ONNX's Div rounds toward zero.

    def __rfloordiv__(self, other: Operand) -> Value:
        return (other - self.__rmod__(other)) / self

    def __pow__(self, other: Operand) -> Value:
        return (
            self * self if _is(other, 2) else self if _is(other, 1) else self.builder.op("Pow", self, other)
        )

    def __neg__(self) -> Value:
        return self.builder.op("Neg", self)

    def __abs__(self) -> Value:
        return self.builder.op("Abs", self)

    def __invert__(self) -> Value:
        return self.builder.op("Not", self)

    __radd__ = __add__
    __rmul__ = __mul__
    __rsub__ = _operator("Sub", reflected=True)
    __rtruediv__ = _operator("Div", reflected=True)
    __mod__ = _operator("Mod")
    __rmod__ = _operator("Mod", reflected=True)
    __matmul__ = _operator("MatMul")
    __rmatmul__ = _operator("MatMul", reflected=True)
    __lt__ = _operator("Less")
    __le__ = _operator("LessOrEqual")
    __gt__ = _operator("Greater")
    __ge__ = _operator("GreaterOrEqual")
    __and__ = _operator("And")
    __or__ = _operator("Or")


def _is(operand: object, number: int) -> bool:
    return isinstance(operand, int | float) and operand == number


@dataclass(slots=True, eq=False, repr=False)
class Node:
    """One operator call. `proto` is the model's own node, for as long as this one still equals it."""

    op_type: str
    domain: str
    inputs: list[Value | None]
    attrs: dict[str, Any]
    outputs: list[Value | None] = field(default_factory=list)
    name: str = ""
    proto: onnx.NodeProto | None = None

    @property
    def graphs(self) -> list[Graph]:
        """The subgraphs among the attributes."""
        return [attr for attr in self.attrs.values() if type(attr) is Graph]

    @property
    def operands(self) -> list[Value | None]:
        """The inputs, then the outer values that the subgraphs read."""
        if not self.attrs or not (graphs := self.graphs):
            return self.inputs
        return [*self.inputs, *dict.fromkeys(value for graph in graphs for value in graph.captured)]


@dataclass(slots=True, eq=False, repr=False)
class Graph:
    """A list of nodes in order, with its inputs and outputs."""

    inputs: list[Value]
    nodes: list[Node]
    outputs: list[Value]
    name: str = ""

    @property
    def captured(self) -> list[Value]:
        """The values of enclosing graphs that this one reads."""
        own = {None, *self.inputs, *(value for node in self.nodes for value in node.outputs)}
        read = (*(value for node in self.nodes for value in node.operands), *self.outputs)
        return [value for value in dict.fromkeys(read) if value is not None and value not in own]


def live_nodes(nodes: Sequence[Node], outputs: Iterable[Value], given: Iterable[Value] = ()) -> list[Node]:
    """The nodes needed to compute `outputs` when the values in `given` are at hand."""
    have = {None, *given}
    needed: set[Value | None] = {value for value in outputs if value not in have}
    live = []
    for node in reversed(nodes):
        if not needed.isdisjoint(node.outputs):
            live.append(node)
            needed.update([value for value in node.operands if value not in have])
    return live[::-1]
