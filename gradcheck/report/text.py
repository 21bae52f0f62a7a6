"""Results as plain text, in which whatever came from a backend, a model or a file stays text."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gradcheck.result import Result
    from gradcheck.suite import Record

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
"""Controls, line separators, marks that reverse the direction of text, and what XML forbids."""


def printable(text: str) -> str:
    """Text from a backend or a model, with the characters that would steer a terminal spelled out."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def describe(record: Record) -> str:
    """All that there is to say about a record, as plain text."""
    return printable("\n".join(filter(None, (f"{record.id}: {verdict(record.result)}", details(record)))))


def details(record: Record) -> str:
    label = "Known defect: " if record.known else "As expected: " if record.expected else ""
    return "\n".join(filter(None, (record.note and label + record.note, purpose(record), record.message)))


def purpose(record: Record) -> str:
    """What the case is there to catch, which is often the diagnosis."""
    return record.why and f"Why this case: {record.why}"


def verdict(result: Result) -> str:
    return f"{result.status} ({result.reason})" if result.reason else result.status
