"""What has been shown of each column's failures. The pages of faults are written from these files alone."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from gradcheck.graph import write_atomically


@dataclass(frozen=True)
class Finding:
    """One cause of wrong answers or crashes. Unless `doubt` says why not, its example has been shown."""

    kind: str
    ids: Sequence[str]
    example: str
    doubt: str = ""
    title: str = ""
    """The operators of the reduced case, and the conditions that it cannot do without."""
    operators: str = ""
    """The first part of the title."""
    case: str = ""
    outcome: str = ""
    """The expected and the actual value, or how the process ended."""
    script: str = ""
    """Of a table: the engine's own calls."""


@dataclass(frozen=True)
class Refusal:
    """One kind of exception or refusal."""

    count: int
    example: str
    words: str


@dataclass(frozen=True)
class Findings:
    version: str
    """Of the engine."""
    scope: Literal["quick", "published"]
    """Whether the column's cases were run, or only the ids of its earlier entries."""
    cases: int
    """How many ids that was."""
    extra: int
    """How many more were run, from outside the quick suite."""
    entries: Sequence[Finding]
    refusals: Sequence[Refusal] = ()

    def save(self, path: Path) -> None:
        write_atomically(path, json.dumps(asdict(self), indent=1) + "\n")

    @classmethod
    def load(cls, path: Path) -> "Findings":
        stored = json.loads(path.read_bytes())
        stored["entries"] = [Finding(**entry) for entry in stored["entries"]]
        stored["refusals"] = [Refusal(**refusal) for refusal in stored["refusals"]]
        return cls(**stored)
