"""A `[[sizes]]` table of a case file, and its case at other lengths. docs/cases.md describes the keys."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from string import Template
from typing import Any

import numpy as np
from msgspec.structs import asdict

from gradcheck.catalog.case import DERIVED, SIZED, Case, TensorSpec
from gradcheck.catalog.sizes.formulas import Formula, evaluate
from gradcheck.validation import Table, check_keys, choose, convert, located

LENGTHS = (67, 131, 1025)
"""Just past the usual vector loops, tiles and thread blocks, and odd, so that each leaves a remainder."""

OFFSET = 100
"""Past where exp overflows in float32, while a backward such as exp(x - y) keeps its digits."""

Lengths = Mapping[str, int]
"""By the name of an axis."""

Shape = list[Formula]


class _NewTensor(Table, frozen=True):
    shape: Shape | None = None
    type: str | None = None
    domain: str | None = None
    range: tuple[Formula, Formula] | None = None
    values: Formula | list[Formula] | None = None


class _SizesTable(Table, frozen=True):
    """The keys besides `case`."""

    axes: Lengths
    """Their usual lengths."""
    tensors: Mapping[str, Shape | _NewTensor] = {}
    """A shape keeps the way in which the tensor gets its values. A table describes it anew."""
    graph: str | None = None
    """In place of the case's, with `$axis` for a length."""
    output: Shape = []
    """A shape that changes nothing, but counts towards the size of a case."""
    label: str = ""
    """Tells apart the ids of several tables of one operator."""
    only: str | None = None
    """`SIZED` or `DERIVED`, if it gives just that kind of case."""

    lengths: Sequence[int] = LENGTHS
    longest: Lengths = {}
    """Axes that stop short of some of the lengths."""
    extra: Sequence[Lengths] = ()
    """More lengths of some axes, each of which gives a case."""
    vast: Sequence[str] = ()
    """Axes that also go past a 16-bit index."""
    large: bool = True
    """Whether all axes also grow together."""

    shortest: Lengths = {}
    """Axes that cannot be 1, as one that must hold a window cannot."""
    offset: Sequence[str] = ()
    """The inputs that share an offset."""
    offset_by: int | float = OFFSET
    lone_offset: bool = False
    """Whether a mean or a maximum is taken from each element, which leaves nothing of a lone one."""


class Sizes(_SizesTable, frozen=True, kw_only=True):
    """How the sizes of a case depend on one another, and which other cases follow from it."""

    case: Case

    def at(self, lengths: Lengths) -> Case:
        """The case with these lengths of some axes, and the usual ones of the others."""
        case, lengths = self.case, {**self.axes, **lengths}
        inputs, constants = dict(case.inputs), dict(case.constants)
        for name, entry in self.tensors.items():
            tensors = inputs if name in inputs else constants
            tensors[name] = _tensor(tensors[name], entry, lengths)
        graph = Template(self.graph).safe_substitute(lengths) if self.graph else case.graph
        return replace(case, inputs=inputs, constants=constants, graph=graph)

    def elements(self, lengths: Lengths) -> int:
        """Those of the largest shape in the table, given every axis's length."""
        shapes = (entry if isinstance(entry, list) else entry.shape or [] for entry in self.tensors.values())
        return max(math.prod(_shape(shape, lengths)) for shape in (*shapes, self.output))


def read_sizes(table: Mapping[str, Any], cases: Mapping[str, Case]) -> Sizes:
    """`cases` are the operator's, by name."""
    check_keys(table, Sizes.__struct_fields__)
    case = cases[choose(table.get("case"), cases, "case")]
    defaults = {} if "axes" in table else _broadcasting(case)
    if "label" not in table:
        defaults["offset"] = case.wrt[:1]
    written = {key: value for key, value in {**defaults, **table}.items() if key != "case"}
    for name, entry in convert(written.get("tensors", {}), dict[str, Any], "tensors").items():
        if isinstance(entry, dict):
            with located(f"tensors.{name}"):
                check_keys(entry, _NewTensor.__struct_fields__)
    sizes = Sizes(case=case, **asdict(convert(written, _SizesTable)))
    if sizes.only is not None:
        choose(sizes.only, (SIZED, DERIVED), "kind of case")
    for axes in (sizes.longest, sizes.shortest, sizes.vast, *sizes.extra):
        check_keys(axes, sizes.axes)
    check_keys(sizes.offset, case.inputs)
    check_keys(sizes.tensors, [*case.inputs, *case.constants])
    return sizes


def _broadcasting(case: Case) -> dict[str, Any]:
    """The table in which the drawn inputs line up at their last axes, and their axes of length 1 stay."""
    shapes = {name: tensor.shape for name, tensor in case.inputs.items() if tensor.is_drawn and tensor.shape}
    whole = np.broadcast_shapes(*shapes.values())

    def named(shape: tuple[int, ...]) -> Shape:
        return [f"axis{axis}" if size > 1 else 1 for axis, size in enumerate(shape, len(whole) - len(shape))]

    return {
        "axes": {f"axis{axis}": size for axis, size in enumerate(whole) if size > 1},
        "tensors": {name: named(shape) for name, shape in shapes.items()},
        "output": named(whole),
    }


def _tensor(old: TensorSpec, entry: Shape | _NewTensor, lengths: Lengths) -> TensorSpec:
    if isinstance(entry, list):
        shape = _shape(entry, lengths)
        # Literal values were chosen to keep clear of kinks, so they are repeated.
        values = None if old.is_drawn else _repeated(old.values, math.prod(shape))
        return replace(old, shape=shape, values=values, symbolic=None)
    new = TensorSpec(type=entry.type or old.type, frozen=old.frozen, beyond_spec=old.beyond_spec)
    if entry.values is not None:
        array = _literal(entry.values, entry.shape, lengths)
        return replace(new, shape=array.shape, values=array.tolist())
    bounds = None
    if entry.range:
        low, high = entry.range
        bounds = evaluate(low, lengths), evaluate(high, lengths)
    return replace(new, shape=_shape(entry.shape or [], lengths), domain=entry.domain, range=bounds)


def _shape(shape: Shape, lengths: Lengths) -> tuple[int, ...]:
    return tuple([evaluate(size, lengths) for size in shape])


def _repeated(values: Any, count: int) -> list[Any]:
    flat: list[Any] = np.ravel(values).tolist()
    return (flat * math.ceil(count / len(flat)))[:count]


def _literal(values: Formula | list[Formula], shape: Shape | None, lengths: Lengths) -> np.ndarray:
    """With a shape, the values are repeated until they fill it, and `i` counts the repeats."""
    formulas = values if isinstance(values, list) else [values]
    sizes = np.shape(values) if shape is None else _shape(shape, lengths)
    repeats = np.arange(math.prod(sizes) // len(formulas))
    names = {**lengths, "i": repeats}
    columns = [np.full(len(repeats), evaluate(formula, names)) for formula in formulas]
    return np.stack(columns, axis=-1).reshape(sizes)
