"""Turns of phrase that messages share."""

from collections.abc import Collection, Iterable, Sequence

MAX_TEXT = 8_000
"""Characters of a backend's message: a hundred lines, which hold a compiler's error with its trace."""
MAX_LINE = 300
"""Characters of a name, or of a line that is quoted: a few rows of a terminal."""
_LIKENESS = 0.65
"""Of a typo to its word. One wrong letter in three gives 0.67."""
_MOST_CHOICES = 16
"""Words that fit in two rows of a terminal."""


def first_few(items: Sequence[str], most: int) -> str:
    """`a, b and 3 more`."""
    more = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(items[:most]) + more


def without_middle(text: str, most: int) -> str:
    """About `most` characters of a flood of text, whose cause often comes last."""
    return text if len(text) <= most else f"{text[: most // 2]} ... {text[-(most // 2) :]}"


def bounded(text: str) -> str:
    """A backend's message, as it enters. All that is made from it later can then quote it whole."""
    return without_middle(text, MAX_TEXT)


def bounded_line(text: str) -> str:
    return without_middle(text, MAX_LINE)


def did_you_mean(word: object, known: Iterable[str]) -> str:
    """A sentence with the nearest known word, in any letter case. It is empty if none is near."""
    from difflib import get_close_matches

    folded = {name.casefold(): name for name in known}
    near = get_close_matches(str(word).casefold(), folded, n=1, cutoff=_LIKENESS)
    return f" Did you mean {folded[near[0]]!r}?" if near else ""


def suggestion(word: object, known: Collection[str]) -> str:
    """`did_you_mean`, or failing that a sentence with all the known words if they are few."""
    choices = f" Choose from: {', '.join(known)}." if 0 < len(known) <= _MOST_CHOICES else ""
    return did_you_mean(word, known) or choices
