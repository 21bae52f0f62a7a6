"""The rule that turns a small case into large ones. It only rewrites records, so listing them is quick."""

import bisect
import inspect
import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from gradcheck.catalog.case import SIZED, STATIC, Case, Tensor

ADDED = 2
"""The edition that first had sized cases."""

LENGTHS = (67, 131, 1025)
"""Just past the usual vector loops, tiles and thread blocks, and odd, so that each leaves a remainder."""

LARGE = 32_768
"""Elements. PyTorch's grain size, from which it splits work over threads; also the end of an int16 index."""

VAST = 65_537
"""Past a 16-bit index and a CUDA grid's 65,535 blocks, as a vocabulary is."""

VAST_ADDED = 3
"""The edition that first had axes of that length."""

OUTPUT = "output"
"""The key of a shape that changes nothing, but counts towards the size of a case."""

GRAPH = "graph"
"""The key of another text for the graph."""

Changes = Mapping[str, Any]
"""By a tensor's name: a new shape as a tuple, new values, or a `Tensor`. By an attribute's: its value."""


@dataclass(frozen=True)
class Growth:
    """How the sizes of a case depend on one another."""

    source: str
    """A pattern for the `Op/name` of the cases to start from."""
    changes: Callable[..., Changes] | None = None
    """Its parameters are the axes, with their usual lengths as defaults. None: the axes of broadcasting."""
    label: str = ""
    """Tells apart the ids of several growths of one operator."""
    lengths: tuple[int, ...] = LENGTHS
    longest: Mapping[str, int] = field(default_factory=dict)
    """Axes that stop short of some of the lengths."""
    shortest: Mapping[str, int] = field(default_factory=dict)
    """Axes that cannot be 1, as one that must hold a window cannot."""
    shrinks: Callable[..., Changes] | None = None
    """What the derived cases take in place of `changes`, if that leaves nothing to measure at length 1."""
    large: bool = True
    """Whether all axes also grow together, until a tensor is past `LARGE`."""
    extra: tuple[Mapping[str, int], ...] = ()
    """More lengths of some axes, each of which gives a case."""
    vast: tuple[str, ...] = ()
    """Axes that also get the length `VAST`."""


def grow(case: Case, growth: Growth) -> Iterator[Case]:
    """A case for each axis and length, and one in which all axes grow."""
    usual, changes = axes_of(case, growth.changes)
    longest = {axis: growth.longest.get(axis, math.inf) for axis in usual}
    stem = "-".join(filter(None, (SIZED, growth.label)))
    alone = [{axis: length} for axis in usual for length in growth.lengths if length <= longest[axis]]
    for lengths in (*alone, *growth.extra):
        name = "-".join([stem, *(f"{axis}-{length}" for axis, length in lengths.items())])
        why = f"{case.name} with {_words(lengths)}, where a kernel's blocks and their remainder both run."
        # Engines repack stored weights in blocks, which the shortest length already fills.
        stored = lengths in growth.extra or max(lengths.values()) == growth.lengths[0]
        yield _changed(case, changes(**usual | dict(lengths)), name, why, stored)
    for axis in growth.vast:
        why = f"{case.name} with {_words({axis: VAST})}, which no 16-bit index reaches."
        vast = _changed(case, changes(**usual | {axis: VAST}), f"{stem}-{axis}-{VAST}", why, stored=False)
        yield replace(vast, added=max(VAST_ADDED, case.added))
    if growth.large:
        lengths = _large(longest, changes)
        why = (
            f"{case.name} with {_words(lengths)}: past {LARGE:,} elements, where work is split over threads."
        )
        yield _changed(case, changes(**lengths), f"{stem}-large", why, stored=True)


def axes_of(
    case: Case, changes: Callable[..., Changes] | None
) -> tuple[dict[str, int], Callable[..., Changes]]:
    """The usual length of each axis, and what other lengths change."""
    if not changes:
        return _broadcast_axes(case)
    parameters = inspect.signature(changes).parameters
    return {axis: parameter.default for axis, parameter in parameters.items()}, changes


def _broadcast_axes(case: Case) -> tuple[dict[str, int], Callable[..., Changes]]:
    """The drawn inputs line up at their last axes, and their axes of length 1 stay."""
    shapes = {name: it.shape for name, it in case.inputs.items() if it.is_drawn and it.shape}
    whole = np.broadcast_shapes(*shapes.values())

    def changes(**lengths: int) -> Changes:
        grown = [lengths.get(f"axis{axis}", 1) for axis in range(len(whole))]
        return {
            name: tuple(1 if old == 1 else new for old, new in zip(shape, grown[-len(shape) :], strict=True))
            for name, shape in {**shapes, OUTPUT: whole}.items()
        }

    return {f"axis{axis}": length for axis, length in enumerate(whole) if length > 1}, changes


def _large(longest: Mapping[str, float], changes: Callable[..., Changes]) -> dict[str, int]:
    """Distinct odd lengths that are about equal, and just take a tensor past `LARGE`."""

    def lengths(step: int) -> dict[str, int]:
        odd = itertools.count(2 * step + 1, 2)
        return {axis: int(min(next(odd), most)) for axis, most in longest.items()}

    def size(step: int) -> int:
        shapes = (it.shape if isinstance(it, Tensor) else it for it in changes(**lengths(step)).values())
        return max(math.prod(shape) for shape in shapes if isinstance(shape, tuple))

    # Doubling first keeps the search from building index lists far longer than those that it ends with.
    high = next(2**power for power in range(1, LARGE.bit_length()) if size(2**power) > LARGE)
    return lengths(bisect.bisect_right(range(high), LARGE, lo=high // 2, key=size))


def resized(case: Case, changes: Changes) -> Case:
    """The case with other tensors and attributes, and all else as it was."""
    inputs, constants, graph = dict(case.inputs), dict(case.constants), case.graph
    for key, change in changes.items():
        if tensors := next((it for it in (inputs, constants) if key in it), None):
            tensors[key] = _tensor(tensors[key], change)
        elif key == GRAPH:
            graph = change
        elif key != OUTPUT:
            graph, found = re.subn(rf"\b{key} = (\[.*?\]|[-\d.]+)", f"{key} = {change}", graph or "")
            assert found, f"{case.op}/{case.name} has no tensor or attribute {key}"
    return replace(case, inputs=inputs, constants=constants, graph=graph)


def _changed(case: Case, changes: Changes, name: str, why: str, stored: bool) -> Case:
    return replace(
        resized(case, changes),
        name=name,
        why=f"The case {why}",
        dtypes=case.dtypes[:1],
        pose_kinds=(STATIC, "weights") if stored and case.stored else (STATIC,),
        stored=case.stored if stored else (),
        tags=case.tags - {"second-order"} | {SIZED},
        added=max(ADDED, case.added),
        weights_added=1,
    )


def _tensor(old: Tensor, change: Any) -> Tensor:
    if isinstance(change, Tensor):
        return replace(change, frozen=old.frozen, beyond_spec=old.beyond_spec)
    if not isinstance(change, tuple):
        return replace(old, shape=np.shape(change), values=change, symbolic=None)
    # Literal values were chosen to keep clear of kinks, so they are repeated.
    values = None if old.is_drawn else np.resize(old.values, math.prod(change)).tolist()
    return replace(old, shape=change, values=values, symbolic=None)


def _words(lengths: Mapping[str, int]) -> str:
    return ", ".join(f"{axis} = {length:,}" for axis, length in lengths.items())
