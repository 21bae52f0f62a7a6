"""What the adapters share."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from gradcheck.backends.values import Value

# The ways in which engines say, in plain words, that they lack something.
_ADMISSION = (
    r"\bunsupported\b|\bunimplemented\b|(?:\bnot|n't|\bcannot)(?: yet| currently| be)? (?:support|implemented)"
    r"|\bonly (?:\w+ )?support|\bsupports? only\b"
    r"|\bonly\b[^.\n]*\b(?:is|are)(?: currently)? (?:supported|implemented)"
)


@dataclass(frozen=True)
class Prepared:
    """What `prepare` returns."""

    run: Callable[[Sequence[Value]], Sequence[Value]]


def admits(message: str, *patterns: str) -> bool:
    """Whether an engine's message says that it lacks something. `patterns` are its own idioms for that."""
    return re.search("|".join((_ADMISSION, *patterns)), message, re.IGNORECASE) is not None


@contextmanager
def refusals(*patterns: str) -> Iterator[None]:
    """Turn exceptions in which the engine admits a gap into NotImplementedError."""
    try:
        yield
    except (NotImplementedError, TypeError):  # Python's "unsupported operand type" is a plain bug
        raise
    except Exception as error:
        if admits(str(error), *patterns):
            raise NotImplementedError(str(error)) from error
        raise
