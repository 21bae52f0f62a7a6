"""Triggers in words."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from gradcheck.phrases import without_middle
from gradcheck.suite.causes.requirements import Kind, Requirement, Trigger, shared_requirements

MOST_NAMED = 4
"""Operators, or values of one attribute, in a title. More would not fit its line."""

MAX_HEADLINE = 200
"""Characters of an exception in a title: two lines of a terminal."""


def describe(triggers: Sequence[Trigger]) -> str:
    """`Conv and MaxPool with strides above 1`: their operators, and the requirements that they share."""
    shared = [in_words(forms) for forms in shared_requirements(triggers)]
    where = ", in gradcheck's gradient graphs" if all(trigger.emitted for trigger in triggers) else ""
    return _operators(triggers) + (f" with {_listed(shared)}" if shared else "") + where


def _operators(triggers: Sequence[Trigger]) -> str:
    """Of two sets of operators that fail together, the smaller says more."""
    counts = Counter(trigger.operators for trigger in triggers)
    least = [ops for ops, _ in counts.most_common() if not any(set(other) < set(ops) for other in counts)]
    names = [" + ".join(ops[:MOST_NAMED]) + (" + ..." if len(ops) > MOST_NAMED else "") for ops in least]
    if len(names) > MOST_NAMED:
        names[MOST_NAMED - 1 :] = [f"{len(names) - MOST_NAMED + 1} more operators"]
    return _listed(names) or "Any operator"


def in_words(forms: Sequence[Requirement]) -> str:
    """One requirement, with the values that it takes in some failures and the least of their bounds."""
    first = min(forms, key=lambda form: form.bound)
    if first.kind is Kind.RANK and any(form != first for form in forms):
        first = replace(first, kind=Kind.RANK_FROM)
    values = list(dict.fromkeys(form.value for form in forms))
    if all(value.isdecimal() for value in values):
        values.sort(key=int)
        if len(values) >= MOST_NAMED:
            values = [f"{values[0]} to {values[-1]}"]
    if len(values) >= MOST_NAMED:
        values[MOST_NAMED - 2 :] = ["others"]
    return str(replace(first, value=_listed(values, "or")))


def shortened(line: str) -> str:
    return without_middle(line, MAX_HEADLINE)


def _listed(items: Sequence[str], word: str = "and") -> str:
    return f"{', '.join(items[:-1])} {word} {items[-1]}" if len(items) > 1 else "".join(items)
