"""Hypothesis strategies for valid cases. Each other module here adds the recipes of one family."""

import pkgutil
from collections.abc import Iterable
from functools import cache
from importlib import import_module
from random import Random

from hypothesis import strategies as st
from onnx import defs

from gradcheck.catalog.case import DEFAULT_OPSET, Case
from gradcheck.catalog.reading import parse_dtype
from gradcheck.catalog.schemas import allowed_dtypes, installed_opset, standard_operators
from gradcheck.catalog.strategies.draft import OLDEST_OPSET, RECIPES, Draft
from gradcheck.catalog.strategies.graphs import GRAPHS
from gradcheck.errors import InputError
from gradcheck.phrases import suggestion

__all__ = ["cases", "families"]

GRAPH_WEIGHT = 16
"""Random graphs count as this many operators: a tenth of the cases, when nothing is selected."""

_GROUPS = {"layers": ("losses", "normalization", "random"), "windows": ("convolutions", "pools")}
"""The families that `families()` lists under one name."""

for _module in pkgutil.iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")


def families() -> dict[str, tuple[str, ...]]:
    """The operators that have a strategy, by family. The family `graphs` is that of random graphs."""
    found = _by_module()
    for group, members in _GROUPS.items():
        found[group] = tuple(sorted(op for family in members for op in found.pop(family)))
    return dict(sorted(found.items()))


def _by_module() -> dict[str, tuple[str, ...]]:
    found: dict[str, list[str]] = {}
    for op, (function, _) in sorted(RECIPES.items()):
        if op == GRAPHS or op in standard_operators():
            found.setdefault(function.__module__.rpartition(".")[2], []).append(op)
    return {family: tuple(ops) for family, ops in found.items()}


def cases(
    *ops: str, dtypes: Iterable[str] = ("float32", "float64"), max_opset: int | None = None
) -> st.SearchStrategy[Case]:
    """Small valid cases of these operators and families, or of all. Each has one dtype and one pose."""
    wanted = tuple(dict.fromkeys(map(parse_dtype, [dtypes] if isinstance(dtypes, str) else dtypes)))
    newest = installed_opset() if max_opset is None else min(max_opset, installed_opset())
    choices = []
    for name in ops or families():
        found = [(op, by_dtype) for op in _operators(name) if (by_dtype := _settings(op, wanted, newest))]
        if not found and ops:
            raise InputError(f"{name} has no case in {' or '.join(wanted)} up to opset {newest}")
        choices += found
    if not choices:
        raise InputError(f"there is no case in {' or '.join(wanted) or 'no dtype'} up to opset {newest}")
    choices += [choice for choice in choices if choice[0] == GRAPHS and not ops] * (GRAPH_WEIGHT - 1)

    def case(random: Random) -> Case:
        op, by_dtype = random.choice(choices)
        dtype, versions = random.choice(by_dtype)
        opsets = sorted(random.choice(versions), key=lambda opset: opset != DEFAULT_OPSET)
        draft = Draft(random, op, random.choice(opsets), dtype)
        RECIPES[op][0](draft)
        return draft.case()

    # Hypothesis makes and shrinks each choice of this generator. Were they strategies of their own, it would
    # follow each case with five near copies, and a run would reach far fewer operators.
    return st.randoms(use_true_random=False).map(case)


def _operators(name: str) -> tuple[str, ...]:
    by_family = families() | _by_module()
    known = {op: (op,) for members in by_family.values() for op in members} | by_family
    if matches := [key for key in known if key.lower() == name.lower()]:
        return known[name if name in known else matches[0]]
    if name in standard_operators():
        raise InputError(f"{name} has no gradient to fuzz")
    raise InputError(f"unknown operator or family {name!r}.{suggestion(name, known)}")


def _settings(op: str, dtypes: Iterable[str], newest: int) -> list[tuple[str, list[range]]]:
    """For each dtype that the operator takes, the opsets of each version that takes it."""
    found = []
    for dtype in dtypes:
        ranges = (range(span.start, min(span.stop, newest + 1)) for span in _versions(op))
        if usable := [span for span in ranges if span and dtype in allowed_dtypes([op], span.start)]:
            found.append((dtype, usable))
    return found


@cache
def _versions(op: str) -> list[range]:
    """The opsets that share each definition of the operator, with that of the default opset first."""
    opsets: dict[int, list[int]] = {}
    for opset in range(max(RECIPES[op][1], OLDEST_OPSET), installed_opset() + 1):
        if op == GRAPHS:
            opsets[opset] = [opset]
        elif defs.has(op, opset) and not (schema := defs.get_schema(op, opset)).deprecated:
            opsets.setdefault(schema.since_version, []).append(opset)
    ranges = [range(shared[0], shared[-1] + 1) for shared in opsets.values()]
    return sorted(ranges, key=lambda span: DEFAULT_OPSET not in span)
