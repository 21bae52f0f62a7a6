"""Cases at real sizes, derived from the bundled ones. docs/cases.md describes them."""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from functools import cache
from itertools import groupby

from gradcheck.catalog.case import SIZED, Case
from gradcheck.catalog.reader import bundled_cases
from gradcheck.catalog.sizes.axes import GROWTHS
from gradcheck.catalog.sizes.growth import Growth, grow

_CURRENT_OPSET = 13
"""The last opset that changed what many operators mean, such as Softmax's axis."""


@cache
def sized_cases(op: str | None = None) -> tuple[Case, ...]:
    """The cases that are derived from `bundled_cases(op)`."""
    return tuple(sized for case, growth in sources(op) for sized in grow(case, growth))


@cache
def sources(op: str | None = None) -> tuple[tuple[Case, Growth], ...]:
    """The bundled cases that others are derived from, each with its axes."""
    by_op = groupby(bundled_cases(op), lambda case: case.op)
    return tuple(source for name, cases in by_op for source in _sources(name, list(cases)))


def _sources(op: str, cases: Sequence[Case]) -> Iterator[tuple[Case, Growth]]:
    """Unless a growth without a label names one of its cases, an operator's first grows by broadcasting."""
    cases = sorted(
        (case for case in cases if SIZED not in case.tags and "kink" not in case.tags),
        key=lambda case: (case.added, case.opset < _CURRENT_OPSET),
    )
    found: dict[str, tuple[Case, Growth]] = {}
    for growth in GROWTHS:
        operators, _, pattern = growth.source.partition("/")
        named = (case for case in cases if fnmatchcase(case.name, pattern))
        if (op in operators.split() or operators == "*") and (case := next(named, None)):
            found.setdefault(growth.label, (case, growth))
    if op[0].isupper():  # The others are families of graphs.
        found.setdefault("", (cases[0], Growth(op)))
    yield from found.values()
