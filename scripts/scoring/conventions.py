"""The differences that an engine means to have. They are listed in conventions.toml."""

import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from gradcheck.suite.patterns import matches


@dataclass(frozen=True)
class Convention:
    columns: Sequence[str]
    """Patterns over the labels of columns."""
    ids: Sequence[str]
    choice: str
    source: str


@cache
def conventions() -> list[Convention]:
    tables = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))["convention"]
    return [Convention(**table) for table in tables]


def convention_of(label: str, case_id: str) -> Convention | None:
    for convention in conventions():
        is_meant = any(matches(pattern, label) for pattern in convention.columns)
        if is_meant and any(matches(pattern, case_id) for pattern in convention.ids):
            return convention
    return None
