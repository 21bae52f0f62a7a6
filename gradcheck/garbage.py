"""Less time in Python's garbage collector, for a process that does nothing but run the suite."""

import atexit
import gc
from collections.abc import Iterator
from contextlib import contextmanager

_YOUNG_OBJECTS = 20_000
"""Allocations between collections. At Python's 700, collecting takes a twentieth of a run."""


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """The process also skips the collections at its exit, which take as long as a few cases."""
    before = gc.get_threshold()
    gc.set_threshold(_YOUNG_OBJECTS)
    atexit.unregister(gc.freeze)
    atexit.register(gc.freeze)
    try:
        yield
    finally:
        gc.set_threshold(*before)
