"""Patterns over ids: `*` stands for any text, `/` included."""

import bisect
import fnmatch
import re
from collections.abc import Iterable
from functools import cache

from gradcheck.phrases import suggestion

_WILDCARD = re.compile(r"[*?\[]")


@cache
def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(fnmatch.translate(pattern))


def _folded(text: str) -> str:
    """The operator may be written in any letter case. The rest of an id is exact."""
    op, slash, rest = text.partition("/")
    return text if "*" in op else op.lower() + slash + rest


def matches(pattern: str, case_id: str) -> bool:
    match = _compiled(pattern).match
    return bool(pattern == case_id or match(case_id) or _compiled(_folded(pattern)).match(_folded(case_id)))


def literal(text: str) -> str:
    """The pattern that matches only this text."""
    return _WILDCARD.sub(lambda match: f"[{match[0]}]", text)


class IdIndex:
    """Ids sorted so that thousands of patterns can be matched against thousands of them."""

    def __init__(self, ids: Iterable[str]) -> None:
        self._entries = sorted((case_id.lower(), case_id) for case_id in ids)

    def find(self, pattern: str) -> list[str]:
        prefix = _WILDCARD.split(pattern, maxsplit=1)[0].lower()
        start = bisect.bisect_left(self._entries, (prefix,))
        stop = bisect.bisect_left(self._entries, (prefix + "\U0010ffff",))
        return [case_id for _, case_id in self._entries[start:stop] if matches(pattern, case_id)]

    def hint(self, pattern: str) -> str:
        """What a pattern that matches nothing may have meant."""
        for repaired in (f"{pattern.rstrip('/')}/*", pattern.removesuffix("/*"), f"*/{pattern}/*"):
            if self.find(repaired):
                return f" Did you mean {repaired!r}?"
        parts = pattern.split("/")
        for depth, part in enumerate(parts):
            stem = "/".join(parts[: depth + 1])
            if not _WILDCARD.search(part) and not self.find(stem) and not self.find(f"{stem}/*"):
                siblings = [found.split("/") for found in self.find("/".join([*parts[:depth], "*"]))]
                return suggestion(part, sorted({found[depth] for found in siblings if len(found) > depth}))
        return " Ids look like Op/name/dtype[/pose]; `gradcheck run --list` prints them."
