"""Cases at real sizes, derived from the bundled ones. docs/cases.md describes them."""

from functools import cache

from gradcheck.catalog.case import DERIVED, SIZED, Case
from gradcheck.catalog.reader import bundled_cases, bundled_documents, bundled_operators
from gradcheck.catalog.sizes.growth import grow
from gradcheck.catalog.sizes.table import Sizes, read_sizes
from gradcheck.validation import located

_CURRENT_OPSET = 13
"""The last opset that changed what many operators mean, such as Softmax's axis."""


@cache
def sized_cases(op: str | None = None) -> tuple[Case, ...]:
    """The cases that are derived from `bundled_cases(op)`."""
    return tuple(case for sizes in bundled_sizes(op) if sizes.only != DERIVED for case in grow(sizes))


@cache
def bundled_sizes(op: str | None = None) -> tuple[Sizes, ...]:
    """The `[[sizes]]` tables. Unless one has no label, the first case grows by broadcasting."""
    if op is None:
        return tuple(sizes for name in bundled_operators() for sizes in bundled_sizes(name))
    cases = {case.name: case for case in bundled_cases(op)}
    found: list[Sizes] = []
    for path, document in bundled_documents(op).items():
        with located(f"{path}: sizes"):
            found += [read_sizes(table, cases) for table in document.get("sizes", [])]
    is_standard = op[0].isupper()  # The others have a domain, or are graphs of several operators.
    if is_standard and all(sizes.label for sizes in found):
        plain = (case for case in cases.values() if case.tags.isdisjoint((SIZED, "kink")))
        first = min(plain, key=lambda case: (case.added, case.opset < _CURRENT_OPSET))
        found.append(read_sizes({"case": first.name}, cases))
    return tuple(found)
