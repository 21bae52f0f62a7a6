"""Turns of phrase that messages share."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches

MAX_TEXT = 8_000
"""Characters of a backend's message: a hundred lines, which hold a compiler's error with its trace."""
MAX_LINE = 300
"""Characters of a name, or of a line that is quoted: a few rows of a terminal."""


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


def did_you_mean(name: object, known: Iterable[str]) -> str:
    """The end of a message about an unknown name. It is empty if none is near."""
    return "".join(f"; did you mean {it!r}?" for it in get_close_matches(str(name), known, n=1))
