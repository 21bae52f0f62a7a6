"""The rule that turns a small case into large ones. It only rewrites records, so listing them is quick."""

import bisect
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from gradcheck.catalog.case import SIZED, STATIC, Case
from gradcheck.catalog.sizes.table import Lengths, Sizes

ADDED = 2
"""The edition that first had sized cases."""

LARGE = 32_768
"""Elements. PyTorch's grain size, from which it splits work over threads; also the end of an int16 index."""

VAST = 65_537
"""Past a 16-bit index and a CUDA grid's 65,535 blocks, as a vocabulary is."""

VAST_ADDED = 3
"""The edition that first had axes of that length."""


def grow(sizes: Sizes) -> Iterator[Case]:
    """A case for each axis and length, and one in which all axes grow."""
    stem = "-".join(filter(None, (SIZED, sizes.label)))
    alone = [
        {axis: length}
        for axis in sizes.axes
        for length in sizes.lengths
        if length <= sizes.longest.get(axis, math.inf)
    ]
    for lengths in (*alone, *sizes.extra):
        name = "-".join([stem, *(f"{axis}-{length}" for axis, length in lengths.items())])
        why = f"{_words(lengths)}, where a kernel's blocks and their remainder both run"
        # Engines repack stored weights in blocks, which the shortest length already fills.
        stored = lengths in sizes.extra or max(lengths.values()) == sizes.lengths[0]
        yield _named(sizes.at(lengths), name, why, stored)
    for axis in sizes.vast:
        why = f"{_words({axis: VAST})}, which no 16-bit index reaches"
        vast = _named(sizes.at({axis: VAST}), f"{stem}-{axis}-{VAST}", why, stored=False)
        yield replace(vast, added=max(VAST_ADDED, vast.added))
    if sizes.large:
        lengths = _large(sizes)
        why = f"{_words(lengths)}: past {LARGE:,} elements, where work is split over threads"
        yield _named(sizes.at(lengths), f"{stem}-large", why, stored=True)


def _large(sizes: Sizes) -> Lengths:
    """Distinct odd lengths that are about equal, and just take a tensor past `LARGE`."""

    def lengths(step: int) -> Lengths:
        odd = zip(sizes.axes, itertools.count(2 * step + 1, 2))
        return {axis: min(length, sizes.longest.get(axis, length)) for axis, length in odd}

    return lengths(bisect.bisect_right(range(LARGE), LARGE, key=lambda step: sizes.elements(lengths(step))))


def _named(case: Case, name: str, difference: str, stored: bool) -> Case:
    return replace(
        case,
        name=name,
        why=f"The case {case.name} with {difference}.",
        dtypes=case.dtypes[:1],
        pose_kinds=(STATIC, "weights") if stored and case.stored else (STATIC,),
        stored=case.stored if stored else (),
        tags=case.tags - {"second-order"} | {SIZED},
        added=max(ADDED, case.added),
        weights_added=1,
    )


def _words(lengths: Lengths) -> str:
    return ", ".join(f"{axis} = {length:,}" for axis, length in lengths.items())
