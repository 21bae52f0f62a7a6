"""A case under construction, and the choices from which it is made.

Every choice lists its simplest option first, because that is the one towards which Hypothesis shrinks.
"""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from random import Random
from typing import Any, TypeVar

import numpy as np
from hypothesis import assume
from onnx import defs

from gradcheck.catalog.case import Case, TensorSpec
from gradcheck.catalog.schemas import allowed_dtypes, operators_in
from gradcheck.graph import allowed_types

T = TypeVar("T")
Shape = Sequence[int]
Recipe = Callable[["Draft"], object]

OLDEST_OPSET = 7
"""The first with NumPy's broadcasting, and the oldest that the oracle reads."""

NEGATIVE_AXES = 11
"""The opset from which axes and indices may count from the end."""

LARGE, SMALL = 60.0, 1e-3
"""Scales for drawn values. At 60 they reach 120, past the 88.7 at which exp overflows in float32."""

SALTS = 9999
"""A case's name holds a number up to this. Its id, and so its drawn values, follow from that name."""

# Few enough values that ties and zeros are common. They include each default kink: 0, 0.5, 1 and 3.
_ROUND_VALUES = {
    "any": (0.0, 0.0, 1.0, 1.0, -1.0, 0.5, 2.0, -3.0, 3.0),
    "nonzero": (1.0, 1.0, -1.0, 0.5, -2.0),
    "positive": (1.0, 1.0, 0.5, 2.0),
    "negative": (-1.0, -1.0, -0.5, -2.0),
    "unit": (0.0, 0.0, 0.5, -0.5),
    "above-one": (1.5, 2.0),
}
_STYLES = ("plain", "plain", "plain", "round", "round", "large", "small")
_NON_DIFFERENTIABLE = defs.OpSchema.DifferentiationCategory.NonDifferentiable

RECIPES: dict[str, tuple[Recipe, int]] = {}
"""For each operator, how to draft a case of it and the first opset at which that works."""


def recipe(*operators: str, since: int = OLDEST_OPSET) -> Callable[[Recipe], Recipe]:
    """Register a function that fills a draft with one call of any of these operators."""

    def register(function: Recipe) -> Recipe:
        RECIPES.update(dict.fromkeys(operators, (function, since)))
        return function

    return register


class Verbatim(str):
    """An attribute that is ONNX text already: a subgraph, or `$T`."""


class Draft:
    """The nodes and tensors drawn so far. Methods that add a tensor or a node return its name."""

    def __init__(self, random: Random, op: str, opset: int, dtype: str) -> None:
        self._random, self.op, self.opset, self.dtype = random, op, opset, dtype
        self.salt = self.integer(0, SALTS)
        self.style = self.pick(*(_STYLES if dtype != "float16" else _STYLES[:-2]))
        self.may_be_empty = self.rarely(8)
        self.feeds_settings = self.rarely()
        """Whether axes, shapes and the like may be inputs. They then hide ranks from later nodes."""
        self.outputs: list[str] = []
        self.inner_wrt: list[str] = []
        self.tags: set[str] = set()
        self._inputs: dict[str, TensorSpec] = {}
        self._constants: dict[str, TensorSpec] = {}
        self._lines: list[str] = []
        self._counts: dict[str, int] = {}
        self._rng = np.random.default_rng(self.salt)

    # Choices

    def integer(self, low: int, high: int) -> int:
        return low + self._random.randint(0, high - low)

    def pick(self, *options: T) -> T:
        return options[self.integer(0, len(options) - 1)]

    def maybe(self, *options: T) -> T | None:
        """None half of the time, which leaves an attribute at its default."""
        return self.pick(*options) if self.flag() else None

    def flag(self) -> bool:
        return self.rarely(2)

    def rarely(self, one_in: int = 4) -> bool:
        return self.integer(1, one_in) == one_in

    def some(self, options: Sequence[T], count: int) -> list[T]:
        """`count` of the options in any order."""
        left = list(options)
        return [left.pop(self.integer(0, len(left) - 1)) for _ in range(count)]

    def size(self, most: int = 3) -> int:
        """The length of an axis that may be empty."""
        return 0 if self.may_be_empty and self.rarely(3) else self.integer(1, most)

    def shape(self, least_rank: int = 0, most_rank: int = 3, *, empty: bool = True) -> list[int]:
        rank = self.integer(least_rank, most_rank)
        most = 4 if rank < 3 else 3 if rank == 3 else 2
        return [self.size(most) if empty else self.integer(1, most) for _ in range(rank)]

    def broadcastable(self, shape: Shape) -> list[int]:
        """A shape that broadcasts to `shape`."""
        return [1 if self.rarely(3) else size for size in shape[self.integer(0, len(shape)) * self.flag() :]]

    def signed(self, index: int, length: int) -> int:
        """An axis or an index, counted from either end where the opset allows it."""
        return index - length if self.opset >= NEGATIVE_AXES and self.rarely(3) else index

    def axis(self, rank: int) -> int:
        return self.signed(self.integer(0, rank - 1), rank)

    def axes(self, rank: int, least: int = 1) -> list[int]:
        return [self.signed(axis, rank) for axis in self.some(range(rank), self.integer(least, rank))]

    def has(self, name: str) -> bool:
        """Whether the operator has this attribute, input or output at this opset."""
        schema = _schema(self.op, self.opset)
        return name in schema.attributes or any(
            formal.name == name for formal in (*schema.inputs, *schema.outputs)
        )

    # Tensors

    def floats(
        self, shape: Shape, domain: str = "any", *, large: float = LARGE, ties: bool = True, **more: Any
    ) -> str:
        """A differentiable input. `large=1` keeps it in its domain, and `ties=False` keeps it distinct."""
        style = "plain" if self.style == "plain" or self.rarely() else self.style
        tensor = TensorSpec(tuple(shape), domain=None if domain == "any" else domain, **more)
        if style == "round" and ties:
            self.tags.add("kink")
            values = self._rng.choice(_ROUND_VALUES[domain], tuple(shape)).tolist()
            tensor = TensorSpec(tuple(shape), values=values, **more)
        elif style in ("large", "small") and large != 1:
            self.tags.add("edge")
            tensor = replace(tensor, scale=large if style == "large" else SMALL)
        return self.add(tensor)

    def optional(self, shape: Shape, domain: str = "any", **more: Any) -> str:
        """Like `floats`, or omitted."""
        return self.floats(shape, domain, **more) if self.flag() else ""

    def add(self, tensor: TensorSpec) -> str:
        name = self.name("x" if tensor.is_float else "i")
        self._inputs[name] = tensor
        return name

    def setting(self, values: Any, type: str | None = "int64", shape: Shape | None = None) -> str:
        """Literal values without a gradient, stored or fed. The type None is the dtype under test."""
        tensor = TensorSpec(np.shape(values) if shape is None else tuple(shape), type, values=values)
        if self.feeds_settings and self.flag():
            return self.add(replace(tensor, frozen=tensor.is_float, symbolic=False))
        name = self.name("c")
        self._constants[name] = tensor
        return name

    def indices(self, shape: Shape, length: int, *, signed: bool = True, type: str | None = None) -> str:
        """Indices into an axis of this length, which may repeat."""
        drawn = [self.integer(0, length - 1) for _ in range(math.prod(shape))]
        values = [self.signed(index, length) for index in drawn] if signed else drawn
        return self.data(values, shape, type or self.index_type())

    def data(self, values: Any, shape: Shape, type: str = "int64") -> str:
        """Literal integers or booleans that are fed, as a model's data is."""
        return self.add(TensorSpec(tuple(shape), type, values=values))

    def mask(self, shape: Shape) -> str:
        return self.data([self.flag() for _ in range(math.prod(shape))], shape, "bool")

    def index_type(self) -> str:
        return "int32" if self.rarely() else "int64"

    def name(self, stem: str) -> str:
        count = self._counts[stem] = self._counts.get(stem, 0) + 1
        return stem if count == 1 else f"{stem}{count}"

    # Nodes

    def node(self, *inputs: str, **settings: Any) -> str:
        """Call the operator under test."""
        return self.call(self.op, *inputs, **settings)

    def call(self, op: str, *inputs: str, **settings: Any) -> str:
        return self.multi(op, [True], *inputs, **settings)[0]

    def multi(self, op: str, wanted: Sequence[bool], *inputs: str, **settings: Any) -> list[str]:
        """Call an operator and name the `wanted` outputs.

        A setting becomes an attribute or an integer input, as the opset has it. One that is None, or that
        the opset lacks, is left out.
        """
        schema = _schema(op, self.opset)
        formal, arguments, attributes = [formal.name for formal in schema.inputs], list(inputs), []
        for key, value in settings.items():
            if value is not None and key in schema.attributes:
                attributes.append(f"{key} = {value if isinstance(value, Verbatim) else json.dumps(value)}")
            elif value is not None and key in formal:
                arguments += [""] * (formal.index(key) + 1 - len(arguments))
                arguments[formal.index(key)] = value if isinstance(value, str) else self.setting(value)
        outputs = [self.name("y") if want else "" for want in wanted]
        self._mark_beyond_spec(op, arguments, outputs)
        brackets = f"<{', '.join(attributes)}>" if attributes else ""
        self._lines.append(f"{_listed(outputs)} = {op}{brackets}({_listed(arguments)})")
        return outputs

    @contextmanager
    def subgraph(self) -> Iterator[Callable[[Sequence[str], Sequence[str]], Verbatim]]:
        """Nodes added inside go to a subgraph. Yields a function from its inputs and outputs to its text."""
        outer, self._lines = self._lines, []
        lines = self._lines

        def text(inputs: Sequence[str], outputs: Sequence[str]) -> Verbatim:
            body = "\n".join(lines).replace("\n", "\n  ")
            header = f"{self.name('body')} ({', '.join(inputs)}) => ({', '.join(outputs)})"
            return Verbatim(f"{header} {{\n  {body}\n}}")

        yield text
        self._lines = outer

    def case(self) -> Case:
        """Finish the draft with a pose, an order and the choice of the gradients that are wanted."""
        graph = "\n".join(self._lines)
        assume(self.dtype in allowed_dtypes(operators_in(graph), self.opset))
        inputs = self._inputs
        wrt = [name for name, tensor in inputs.items() if tensor.is_float and not tensor.frozen]
        if len(wrt) > 1 and self.rarely():
            for name in self.some(wrt, self.integer(1, len(wrt) - 1)):
                inputs[name] = replace(inputs[name], frozen=True)
                wrt.remove(name)
        pose = self.pick("static", "symbolic", "static", "symbolic", "weights")
        if self.rarely(8):
            self.tags.add("second-order")
        return Case(
            op=self.op,
            name=f"fuzz-{self.salt}",
            inputs=inputs,
            wrt=(*wrt, *self.inner_wrt),
            graph=graph,
            constants=self._constants,
            outputs=tuple(self.outputs),
            opset=self.opset,
            dtypes=(self.dtype,),
            pose_kinds=(pose,),
            tags=frozenset(self.tags),
        )

    def _mark_beyond_spec(self, op: str, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        """Older schemas say nothing about gradients, so the newest decides."""
        schema = _schema(op, defs.onnx_opset_version())
        for formal, name in zip(schema.inputs, inputs, strict=False):
            if name in self._inputs and self._inputs[name].is_float and _is_disowned(schema, formal):
                self._inputs[name] = replace(self._inputs[name], beyond_spec=True)
        if any(
            name and _is_disowned(schema, formal)
            for formal, name in zip(schema.outputs, outputs, strict=False)
        ):
            self.tags.add("beyond-spec")


def _is_disowned(schema: defs.OpSchema, formal: defs.OpSchema.FormalParameter) -> bool:
    return formal.differentiation_category == _NON_DIFFERENTIABLE and "tensor(float)" in allowed_types(
        schema, formal
    )


def _listed(names: Sequence[str]) -> str:
    used = max((position + 1 for position, name in enumerate(names) if name), default=0)
    return ", ".join(name or '""' for name in names[:used])


@cache
def _schema(op: str, opset: int) -> defs.OpSchema:
    return defs.get_schema(op, opset)
